"""Tests S3 against SeaweedFS, mostly through a proxy with Hugging Face's restrictions."""

import errno
import itertools
import json
import os
import shutil
import socket
import tempfile
import traceback
from pathlib import Path

import numpy as np
import pytest
from botocore.exceptions import ClientError

import tpukit
from tests.checkpoint.helpers import list_file_names, list_steps, restore_latest_step, save_steps
from tests.dataset.helpers import read_directory_tree
from tests.support import process
from tests.support.s3 import KEYS, create_client, find_free_ports
from tpukit import TpukitError, cli
from tpukit.storage import open_storage, s3

pytestmark = pytest.mark.version_independent

MIN_PART_BYTES = 5 << 20
LARGE_DATA = np.random.default_rng(0).bytes(2 * MIN_PART_BYTES + 1)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", MIN_PART_BYTES)


def read_file(storage, name):
    with storage.open(name) as file:
        return file.read()


def make_error_body(code, message=""):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


def test_checkpoints_follow_the_gateway_rules(gateway, s3_url, small_parts, read_stderr):
    directory = f"{s3_url}//my run [1] é/"
    with tpukit.Checkpointer(directory, keep=1) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, np.frombuffer(LARGE_DATA, "uint8") + step)
    np.testing.assert_equal(
        tpukit.Checkpointer(directory).restore(), (2, np.frombuffer(LARGE_DATA, "uint8") + 2)
    )
    assert (len(list_file_names(directory)), read_stderr()) == (2, "")
    assert cli.main(["verify", directory]) == 0
    assert any("partNumber=3" in path for _, path, _ in gateway.requests)


def test_gateway_rejects_the_default_checksums_of_boto3(gateway):
    with pytest.raises(ClientError, match="501"):
        create_client(gateway.endpoint_url).put_object(Bucket="tests", Key="a", Body=b"a")
    assert gateway.violations.pop() == "checksum"


@pytest.mark.parametrize("name", ["000001.json", "a.safetensors"])
def test_large_file_is_never_overwritten(gateway, s3_url, small_parts, name):
    (storage := open_storage(s3_url)).create(name, [LARGE_DATA])
    is_conditional = "If-None-Match" in gateway.requests[-1][2]
    with pytest.raises(FileExistsError):
        storage.create(name, [LARGE_DATA[::-1]])
    assert (read_file(storage, name) == LARGE_DATA, is_conditional) == (True, name.endswith("json"))


def test_failed_part_is_sent_again_alone(gateway, s3_url, small_parts):
    faults = iter([(503, make_error_body("SlowDown"))])
    gateway.fault_hook = lambda method, path: "partNumber=2" in path and next(faults, None)
    (storage := open_storage(s3_url)).create("a", [LARGE_DATA])
    assert sum(method == "PUT" for method, _, _ in gateway.requests) == 4
    assert read_file(storage, "a") == LARGE_DATA


@pytest.mark.parametrize("name", ["000001.json", "a.safetensors"])
def test_congested_upload_outlasts_the_connect_timeout(
    gateway, s3_url, small_parts, monkeypatch, name
):
    monkeypatch.setattr("tpukit.storage.s3_client.CONNECT_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    gateway.read_delay_seconds = 0.2
    assert open_storage(s3_url).wrapped_storage.create(name, [LARGE_DATA]) == len(LARGE_DATA)


def test_failed_upload_is_aborted(gateway, s3_url, small_parts):
    gateway.fault_hook = lambda method, path: method == "PUT" and (403, make_error_body("Quota"))
    with pytest.raises(OSError, match="Free some space") as exception_info:
        open_storage(s3_url).create("a", [LARGE_DATA])
    assert (exception_info.value.errno, gateway.requests[-1][0]) == (errno.EDQUOT, "DELETE")


def test_dropped_response_to_manifest_is_not_a_second_writer(gateway, s3_url):
    drop_decisions = iter([True])
    gateway.should_drop_response = lambda method, path: (
        method == "PUT" and path.endswith("000001.json") and next(drop_decisions, False)
    )
    save_steps(s3_url, 1)
    assert (restore_latest_step(s3_url), next(drop_decisions, None)) == (1, None)


def test_automatic_saves_stay_within_the_request_quota(gateway, s3_url):
    with tpukit.Checkpointer(s3_url, keep=1) as checkpointer:
        for step in (1, 2):
            gateway.requests.clear()
            checkpointer.save(step, np.full(s3.PART_BYTES, step, "uint8"))
            checkpointer.wait()
        request_count = len(gateway.requests)
    saves_per_window = 300 / open_storage(s3_url).get_min_save_interval(s3.PART_BYTES)
    assert request_count * saves_per_window < 600


def test_header_is_read_with_one_ranged_request(gateway, s3_url):
    (storage := open_storage(s3_url)).create("a", [b"0123456789"])
    gateway.requests.clear()
    assert storage.read_header("a", 4) == b"0123"
    assert [headers["Range"] for _, _, headers in gateway.requests] == ["bytes=0-3"]


def test_large_save_completes_when_script_exits_without_close(s3_url):
    script = """
import sys, numpy as np, tpukit
checkpointer = tpukit.Checkpointer(sys.argv[1])
checkpointer.save(1, np.ones(17 << 20, "uint8"))
"""
    process.run_python(script, s3_url, env={"TPUKIT_CACHE_DIR": "other machine"})
    assert list_steps(s3_url) == [1]


def test_full_temporary_directory_evicts_no_checkpoint(s3_url, monkeypatch, read_stderr):
    with tpukit.Checkpointer(s3_url) as checkpointer, monkeypatch.context() as patch:
        for step in (1, 2):
            checkpointer.save(step, np.zeros(1))
        checkpointer.wait()
        patch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "w+b"))  # noqa: SIM115
        checkpointer.save(3, np.zeros(1 << 20))
        checkpointer.wait()
    assert ("set TMPDIR" in read_stderr(), list_steps(s3_url)) == (True, [1, 2, 3])


@pytest.mark.parametrize(
    ("variables", "expected_hint"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong-s3cret"}, "Check AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": "wrong-s3cret"}, "Check AWS_ACCESS_KEY_ID"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "Set both AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "No S3 key is set"),
        ({"AWS_ACCESS_KEY_ID": "s3cret\n", "AWS_MAX_ATTEMPTS": "1"}, "Check AWS_ACCESS_KEY_ID"),
        ({"AWS_ENDPOINT_URL": "localhost/student"}, "must begin with https://"),
        ({"AWS_ENDPOINT_URL": "http://me:s3cret@CLOSED", "AWS_MAX_ATTEMPTS": "1"}, "the internet"),
        ({"TPUKIT_CHECKPOINT_DIR": "s3://absent/run"}, "Create the bucket"),
        ({"TPUKIT_CHECKPOINT_DIR": "s3://me:s3cret/1@tests/run"}, "s3://my-bucket/prefix"),
    ],
)
def test_wrong_setting_is_reported_without_retries_or_secrets(
    s3_url, monkeypatch, capsys, faults, variables, expected_hint
):
    monkeypatch.setenv("TPUKIT_RETRY_SECONDS", "60")
    for name, value in ({"TPUKIT_CHECKPOINT_DIR": s3_url} | variables).items():
        monkeypatch.setenv(name, value.replace("CLOSED", f"127.0.0.1:{find_free_ports(1)[0]}"))
    attempts = []
    faults.hook = lambda phase, operation, url: url.startswith("s3:") and attempts.append(url)
    with pytest.raises(TpukitError, match=expected_hint) as exception_info:
        save_steps(os.environ["TPUKIT_CHECKPOINT_DIR"], 1)
    assert len(attempts) <= 1
    assert cli.main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert expected_hint in report
    output = "".join([report, *traceback.format_exception(exception_info.value)])
    assert not [secret for secret in ("s3cret", *KEYS.values()) if secret in output]


def test_doctor_reads_the_bucket_and_writes_nothing(gateway, s3_url, monkeypatch, capsys):
    monkeypatch.setenv("TPUKIT_CHECKPOINT_DIR", s3_url)
    cli.main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["checkpoints"] == {"found": f"{s3_url} (readable)", "fix": None}
    assert [method for method, _, _ in gateway.requests] == ["GET"]


@pytest.mark.parametrize("body", [b"<html><body>Sign in</body></html>", b"not XML"])
def test_web_page_is_not_an_empty_bucket(gateway, s3_url, monkeypatch, body):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    gateway.fault_hook = lambda method, path: (200, body)
    with pytest.raises(TpukitError, match="AWS_ENDPOINT_URL"):
        restore_latest_step(s3_url)


def test_without_a_key_no_metadata_server_is_queried_and_nothing_is_written(
    gateway, s3_url, monkeypatch
):
    for name in (*KEYS, "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as metadata_server:
        port = metadata_server.getsockname()[1]
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{port}")
        with pytest.raises(PermissionError, match="No S3 key is set"):
            open_storage(s3_url).create("a", [b"a"])
        metadata_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            metadata_server.accept()
    assert gateway.requests == []


def test_bucket_is_public_if_it_answers_an_unsigned_listing(gateway, s3_url):
    assert not open_storage(s3_url).is_public()
    listing = b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
    gateway.fault_hook = lambda method, path: (200, listing)
    assert open_storage(s3_url).is_public()
    assert not any("Authorization" in headers for _, _, headers in gateway.requests)


def test_missing_boto3_is_reported_with_the_install_command():
    script = """
import sys; sys.modules["boto3"] = None
import tpukit
tpukit.Checkpointer("s3://tests/run")
"""
    stderr = process.run_python(script, expected_exit_code=1)[1]
    assert "StorageError: An s3:// URL needs boto3" in stderr
    assert "pip install boto3" in stderr


def upload_files(url, files):
    for name, content in files.items():
        directory, _, basename = f"{url}/{name}".rpartition("/")
        (storage := open_storage(directory)).delete(basename)
        storage.create(basename, [content])


def test_dataset_is_copied_once_and_again_when_changed(gateway, s3_url):
    files = {"a[1].txt": b"a", "empty": b"", "sub é/large": LARGE_DATA[: 3 << 20]}
    upload_files(url := f"{s3_url}/data", files)
    assert read_directory_tree(path := tpukit.prepare_dataset(url)) == files
    assert tpukit.list_files(f"{url}/*.txt") == [f"{url}/a[1].txt"]
    gateway.requests.clear()
    assert (tpukit.prepare_dataset(url), len(gateway.requests)) == (path, 1)
    upload_files(url, {"a[1].txt": b"b"})
    assert Path(tpukit.prepare_dataset([f"{url}/a[1].txt"])[0]).read_bytes() == b"b"
    assert read_directory_tree(tpukit.prepare_dataset(url)) == files | {"a[1].txt": b"b"}


def test_dataset_replaced_during_download_is_rejected(gateway, s3_url, s3_server):
    def replace_object(method, path):
        if path.endswith("/large") and next(request_indexes) == 1:
            key = f"{s3_url.rpartition('/')[2]}/large"
            s3_server.put_object(Bucket="tests", Key=key, Body=bytes(3 << 20))

    upload_files(s3_url, {"large": LARGE_DATA[: 3 << 20]})
    request_indexes = itertools.count()
    gateway.fault_hook = replace_object
    with pytest.raises(TpukitError, match="changed"):
        tpukit.prepare_dataset(s3_url)


def test_archive_is_extracted_and_staged_for_a_remote_worker(s3_url, gcs, bucket):
    Path("data").mkdir()
    Path("data/a").write_bytes(b"a")
    upload_files(s3_url, {"data.zip": Path(shutil.make_archive("a", "zip", "data")).read_bytes()})
    path = tpukit.prepare_dataset(f"{s3_url}/data.zip", extract=True)
    assert read_directory_tree(path) == {"a": b"a"}
    staged_url = tpukit.prepare_dataset(f"{s3_url}/data.zip", bucket, force=True)
    assert [f"gs://{bucket}/{name}" for name in gcs.list_object_names(bucket)] == [staged_url]
    with pytest.raises(TpukitError, match="reads only Cloud Storage"):
        tpukit.prepare_dataset("data", s3_url, force=True)


def test_dataset_that_exceeds_local_disk_is_an_error(s3_url, monkeypatch):
    upload_files(s3_url, {"a": b"a"})
    monkeypatch.setattr("tpukit.dataset.local_cache.get_available_bytes", lambda: 0)
    with pytest.raises(TpukitError, match="TPUKIT_CACHE_DIR"):
        tpukit.prepare_dataset(s3_url)
