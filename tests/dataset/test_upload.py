"""Tests that staging uploads only the missing files and verifies every upload."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import tpukit
from tests.support import drive, process
from tpukit import TpukitError, console
from tpukit.dataset import hash_cache, upload
from tpukit.storage import gcs_objects

FILES = {f"{name}.bin": name.encode() * 5000 for name in "abc"}


@pytest.fixture
def stage_dataset(bucket, gcs):
    def clear_requests_and_stage(source):
        gcs.requests.clear()
        return tpukit.prepare_dataset(source, bucket, force=True)

    return clear_requests_and_stage


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 100)
    monkeypatch.setattr(upload, "SMALL_FILE_BYTES", 10)


def count_uploads(gcs):
    return sum(path.startswith("/upload/") for _, path, _ in gcs.requests)


def test_each_change_creates_new_url_and_uploads_only_changed_files(
    write_files, stage_dataset, gcs, read_bucket_files
):
    directory = write_files(FILES)
    first_url = stage_dataset(directory)
    urls = {first_url}

    def assert_change_staged(expected_upload_count):
        urls.add(url := stage_dataset(directory))
        assert read_bucket_files(url) == {
            file.name: file.read_bytes() for file in directory.iterdir()
        }
        assert count_uploads(gcs) == expected_upload_count

    original_stat = (directory / "a.bin").stat()
    (directory / "a.bin").write_bytes(b"A" * 5000)
    os.utime(directory / "a.bin", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert_change_staged(expected_upload_count=1)
    (directory / "d.bin").write_bytes(b"d")
    assert_change_staged(expected_upload_count=1)
    (directory / "b.bin").unlink()
    assert_change_staged(expected_upload_count=0)
    (directory / "c.bin").rename(directory / "e.bin")
    assert_change_staged(expected_upload_count=0)
    assert (len(urls), read_bucket_files(first_url)) == (5, FILES)


def test_unchanged_file_is_not_rehashed_and_new_vm_uploads_nothing(
    write_files, stage_dataset, gcs, working_directory
):
    directory = write_files(FILES)
    first_url = stage_dataset(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hash_cache, "hash_file", pytest.fail)
        assert stage_dataset(directory) == first_url
    shutil.rmtree(working_directory / ".cache")
    assert (
        stage_dataset(shutil.copytree(directory, working_directory / "vm/flowers")),
        count_uploads(gcs),
    ) == (
        first_url,
        0,
    )


def test_large_files_are_uploaded_in_parts_and_parts_are_deleted(
    write_files, stage_dataset, gcs, bucket, read_bucket_files, small_parts
):
    files = {"many": os.urandom(100 * 70 + 1), "even": os.urandom(200), "medium": os.urandom(50)}
    files["duplicate"] = files["even"]
    assert read_bucket_files(stage_dataset(write_files(files))) == files
    assert len(gcs.list_object_names(bucket)) == 4


def test_killed_upload_resumes(write_files, stage_dataset, gcs, bucket, read_bucket_files):
    files = FILES | {"large": os.urandom(2 * upload.PART_BYTES + 1)}
    directory = write_files(files)
    code = "import sys, tpukit; tpukit.prepare_dataset(*sys.argv[1:], force=True)"
    with process.start_python(code, directory, bucket) as child_process:
        gcs.fault_hook = lambda _, path: "/compose" in path and (child_process.kill() or 503)
        assert child_process.wait() == -signal.SIGKILL
    gcs.fault_hook = lambda *_: None
    assert read_bucket_files(stage_dataset(directory)) == files
    assert (count_uploads(gcs), len(gcs.list_object_names(bucket))) == (0, 4)


def test_objects_corrupted_in_transit_are_uploaded_again(
    write_files, stage_dataset, read_bucket_files, monkeypatch, small_parts
):
    original_create_object, corrupted_names = gcs_objects.BucketClient.create_object, set()

    def corrupt_first_upload(self, name, data, sha256):
        is_first = name not in corrupted_names
        corrupted_names.add(name)
        original_create_object(self, name, data[::-1] if is_first else data, sha256)

    monkeypatch.setattr(gcs_objects.BucketClient, "create_object", corrupt_first_upload)
    files = {"small": b"abc", "large": os.urandom(250)}
    assert read_bucket_files(stage_dataset(write_files(files))) == files


def test_missing_object_is_repaired_and_foreign_object_is_rejected(
    write_files, stage_dataset, bucket, read_bucket_files
):
    url = stage_dataset(directory := write_files(FILES))
    prefix = url.split("/", 3)[3]
    gcs_objects.BucketClient(bucket).delete_object(f"{prefix}/a.bin")
    assert read_bucket_files(stage_dataset(directory)) == FILES
    gcs_objects.BucketClient(bucket).create_object(f"{prefix}/foreign.bin", b"x", "")
    with pytest.raises(TpukitError, match=r"foreign\.bin"):
        stage_dataset(directory)


@pytest.mark.parametrize("size_bytes", [5, 500])
@pytest.mark.parametrize("function_name", ["pread", "list_objects"])
def test_file_modified_during_read_is_detected(
    write_files, stage_dataset, monkeypatch, small_parts, size_bytes, function_name
):
    directory = write_files({"a": b"a" * size_bytes})
    owner = os if function_name == "pread" else gcs_objects.BucketClient
    original_function = getattr(owner, function_name)

    def modify_file_and_call(*args):
        time.sleep(0.02)
        (directory / "a").write_bytes(b"b" * size_bytes)
        return original_function(*args)

    monkeypatch.setattr(owner, function_name, modify_file_and_call)
    with pytest.raises(TpukitError, match="changed while it was being read"):
        stage_dataset(directory)


def test_concurrent_staging_produces_one_copy(
    write_files, gcs, bucket, read_bucket_files, small_parts
):
    files = FILES | {"large": os.urandom(9000)}
    directory = write_files(files)
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(tpukit.prepare_dataset, directory, bucket, force=True) for _ in range(3)
        ]
    [url] = {future.result() for future in futures}
    assert (read_bucket_files(url), len(gcs.list_object_names(bucket))) == (files, 4)


def test_transient_errors_and_dropped_responses_are_retried(
    write_files, stage_dataset, gcs, read_bucket_files
):
    statuses, dropped_responses = [429, 503], [True]
    gcs.fault_hook = lambda method, _: method == "POST" and statuses and statuses.pop()
    gcs.should_drop_response = lambda method, _: (
        method == "POST" and dropped_responses and dropped_responses.pop()
    )
    assert read_bucket_files(stage_dataset(write_files(FILES))) == FILES
    assert statuses == dropped_responses == []


def test_expired_token_is_refreshed_behind_proxy(
    write_files, stage_dataset, gcs, read_bucket_files, monkeypatch
):
    from google.auth.credentials import Credentials

    class RotatingCredentials(Credentials):
        tokens = iter(["old"])

        def refresh(self, request):
            self.token = next(self.tokens, "new")

    monkeypatch.setattr(
        "tpukit.storage.gcs.get_credentials_and_project", lambda: (RotatingCredentials(), "project")
    )
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")  # Forces HTTPS through the emulator's proxy.
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", gcs.env["CURL_CA_BUNDLE"])
    gcs.fault_hook = lambda *_: gcs.last_authorization != "Bearer new" and 401
    assert read_bucket_files(stage_dataset(write_files(FILES))) == FILES


def test_private_bucket_fails_without_retries_for_anonymous_user(gcs, bucket):
    gcs.fault_hook = lambda *_: 401
    with pytest.raises(TpukitError, match=r"not public\. Sign in"):
        tpukit.list_files(f"gs://{bucket}/data")
    assert len(gcs.requests) == 2  # One prefix listing and one object lookup.


def test_gcsfs_reads_staged_objects(write_files, stage_dataset):
    from gcsfs.core import GCSFileSystem

    files = {"a é.bin": b"ends with\r", "b": os.urandom(upload.PART_BYTES + 1)}
    url, reader = (
        stage_dataset(write_files(files)),
        GCSFileSystem(token="anon", skip_instance_cache=True),
    )
    assert {name: reader.cat_file(f"{url}/{name}") for name in files} == files


def test_permission_error_names_required_role(write_files, stage_dataset, gcs):
    gcs.fault_hook = lambda method, _: method == "POST" and 403
    with pytest.raises(TpukitError, match=r"403.*objectAdmin"):
        stage_dataset(write_files(FILES))


@pytest.mark.skipif(
    not drive.can_mount_fuse(), reason="this machine can't mount FUSE (install fuse3)"
)
def test_drive_eio_is_retried(
    write_files, stage_dataset, read_bucket_files, working_directory, monkeypatch
):
    import threading

    monkeypatch.setenv("TPUKIT_RETRY_SECONDS", "20")
    write_files(FILES, "cloud/MyDrive/flowers")
    (working_directory / "cloud/.quota").touch()
    with drive.mount_fake_drive(working_directory / "cloud", working_directory / "drive"):
        with pytest.raises(OSError, match="Input/output"):
            (working_directory / "drive/MyDrive/flowers/a.bin").read_bytes()
        threading.Timer(0.5, (working_directory / "cloud/.quota").unlink).start()
        assert read_bucket_files(stage_dataset("drive/MyDrive/flowers")) == FILES


def test_reusing_staged_copy_extends_expiration(write_files, stage_dataset, gcs, bucket):
    stage_dataset(directory := write_files(FILES))
    objects = gcs.storage.objects[bucket].values()
    for resource in objects:
        resource["customTime"] = gcs_objects.format_timestamp(
            datetime.now(UTC) - timedelta(days=29)
        )
    stage_dataset(directory)
    yesterday = gcs_objects.format_timestamp(datetime.now(UTC) - timedelta(days=1))
    assert [resource["customTime"] > yesterday for resource in objects] == [True] * 3


@pytest.mark.parametrize(
    ("bucket_name", "denied_methods", "is_renewed"),
    [
        (f"tpukit-{'0' * 20}", ["PATCH"], True),
        (f"tpukit-{'0' * 20}", ["PATCH", "POST"], False),
        ("without-expiry", ["PATCH"], False),
    ],
)
def test_old_copy_is_usable_by_account_that_cannot_patch(
    gcs, write_files, read_bucket_files, read_stderr, bucket_name, denied_methods, is_renewed
):
    gcs.create_bucket(bucket_name)
    url = tpukit.prepare_dataset(write_files(FILES), bucket_name, force=True)
    objects = gcs.storage.objects[bucket_name].values()
    for resource in objects:
        resource["customTime"] = "2020-01-01T00:00:00Z"
    scope_error = 403, "Provided scope(s) are not authorized"
    gcs.fault_hook = lambda method, path: method in denied_methods and scope_error
    assert tpukit.prepare_dataset("flowers", bucket_name, force=True) == url
    assert {resource["customTime"] > "2021" for resource in objects} == {is_renewed}
    assert ("may expire" in read_stderr()) == ("POST" in denied_methods)
    assert read_bucket_files(url) == FILES


def test_default_project_bucket_is_created_once(write_files, gcs, monkeypatch, read_stderr):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "lab")
    monkeypatch.setenv("TPU_ZONE", "europe-west4-a")
    gcs.create_bucket("tpukit-lab")  # A plausible name that tpukit did not create.
    url = tpukit.prepare_dataset(write_files(FILES), force=True)
    name = url.split("/")[2]
    assert f"gcloud storage rm --recursive gs://{name}" in read_stderr()
    assert tpukit.prepare_dataset("flowers", force=True) == url
    assert sorted(gcs.storage.buckets) == sorted([name, "tpukit-lab"])

    bucket_resource = gcs.storage.buckets[name]
    assert (len(name), bucket_resource["location"]) == (27, "europe-west4")
    assert bucket_resource["iamConfiguration"]["publicAccessPrevention"] == "enforced"
    assert bucket_resource["iamConfiguration"]["uniformBucketLevelAccess"]["enabled"]
    assert int(bucket_resource["softDeletePolicy"]["retentionDurationSeconds"]) == 0
    [rule] = bucket_resource["lifecycle"]["rule"]
    assert rule["condition"] == {"daysSinceCustomTime": 30, "matchesPrefix": ["tpukit-datasets/"]}
    assert url.startswith(f"gs://{name}/tpukit-datasets/")
    assert not any("/iam" in path or "/acl" in path for _, path, _ in gcs.requests)


def test_progress_bar_shows_bytes_rate_and_eta_and_non_tty_gets_one_line(
    write_files, stage_dataset, read_stderr, monkeypatch
):
    stage_dataset(write_files(FILES))
    assert read_stderr().count("\n") == 1
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with console.make_progress_bar("Staging", 2_000_000) as progress_bar:
        progress_bar.update(1_000_000)
        assert "1.00M/2.00M [00:00<" in str(progress_bar)
        assert "B/s" in str(progress_bar)
