"""Tests compatibility with the behavior of the real Cloud Storage service."""

import gzip
import os
from pathlib import Path

import google.auth.credentials
import google.auth.exceptions
import pytest

import tpukit
from tests.dataset.helpers import read_directory_tree, upload_object
from tests.support import process
from tpukit import TpukitError
from tpukit.storage import open_storage

pytestmark = pytest.mark.usefixtures("no_tensorflow")


def test_public_data_is_readable_in_colab_before_sign_in(gcs, bucket, monkeypatch, caplog):
    class SignedOutCredentials(google.auth.credentials.Credentials):
        def refresh(self, request):
            raise google.auth.exceptions.RefreshError("s3cret")

    upload_object(bucket, "data/a", b"a")
    monkeypatch.setenv("COLAB_RELEASE_TAG", "1")
    monkeypatch.setattr(
        "tpukit.storage.gcs.get_credentials_and_project", lambda: (SignedOutCredentials(), None)
    )
    local_path = tpukit.prepare_dataset(f"gs://{bucket}/data")
    assert read_directory_tree(local_path) == {"a": b"a"}
    with pytest.raises(TpukitError, match="authenticate_user") as exception_info:
        tpukit.prepare_dataset(local_path, bucket, force=True)
    assert "s3cret" not in f"{caplog.text} {exception_info.getrepr(style='native')}"
    gcs.fault_hook = lambda *_: 401
    with pytest.raises(TpukitError, match=r"not public.*authenticate_user"):
        tpukit.list_files(f"gs://{bucket}/data")


def test_staging_is_incremental_with_customer_managed_keys(gcs, write_files):
    gcs.create_bucket("keyed", encryption={"defaultKmsKeyName": "key"})
    files = {"a": b"a", "large": os.urandom(5 << 20)}
    tpukit.prepare_dataset(write_files(files), "keyed", force=True)
    gcs.requests.clear()
    url = tpukit.prepare_dataset(write_files({"b": b"b"}), "keyed", force=True)
    assert gcs.count_uploaded_bytes() < 1000
    assert read_directory_tree(tpukit.prepare_dataset(url)) == files | {"b": b"b"}


def test_gzip_encoded_object_is_decompressed_and_downloaded_once(gcs, bucket):
    content = os.urandom(3 << 20).hex().encode()
    upload_object(bucket, "data/a.csv", gzip.compress(content, 1), "gzip")
    upload_object(bucket, "data/b.gz", compressed := gzip.compress(b"b"))
    local_path = tpukit.prepare_dataset(f"gs://{bucket}/data")
    assert read_directory_tree(local_path) == {"a.csv": content, "b.gz": compressed}
    gcs.requests.clear()
    assert (tpukit.prepare_dataset(f"gs://{bucket}/data"), len(gcs.requests)) == (local_path, 1)


def test_download_with_checksum_mismatch_is_rejected(gcs, bucket):
    url = upload_object(bucket, "a", b"a")
    gcs.storage.objects[bucket]["a"]["crc32c"] = "AAAAAA=="
    with pytest.raises(TpukitError, match="changed while"):
        tpukit.prepare_dataset(url)


@pytest.mark.parametrize("status", [401, 403])
def test_single_object_is_readable_without_list_permission(gcs, bucket, status):
    url = upload_object(bucket, "data/a [1].npy", b"a")
    gcs.fault_hook = lambda _, path: "/o?" in path and status
    assert tpukit.list_files(url) == [url]
    assert Path(tpukit.prepare_dataset(url)).read_bytes() == b"a"
    with pytest.raises(TpukitError, match=r"not public|Access denied"):
        tpukit.list_files(f"gs://{bucket}/data")


@pytest.mark.parametrize("size_bytes", [3 << 20, (3 << 20) + 1, 6 << 20, 7_000_000])
def test_upload_succeeds_when_service_stores_partial_chunks(
    gcs, bucket, write_files, read_bucket_files, size_bytes
):
    gcs.max_chunk_bytes, data = 1 << 20, os.urandom(size_bytes)
    chunks = [data[offset : offset + 700_000] for offset in range(0, size_bytes, 700_000)]
    assert open_storage(f"gs://{bucket}").create("a", chunks) == size_bytes
    open_storage(f"gs://{bucket}").replace("b", write_files({"b": data}) / "b")
    assert gcs.read_object(bucket, "a") == gcs.read_object(bucket, "b") == data
    assert read_bucket_files(tpukit.prepare_dataset("flowers", bucket, force=True)) == {"b": data}


HTTP_ERRORS = [
    (400, "Bucket is a requester pays bucket but no user project provided.", "--billing-project"),
    (403, "The billing account for the owning project is disabled in state closed", "billing on"),
    (403, "Provided scope(s) are not authorized", "access scope"),
    (
        403,
        "Object 'a' is subject to bucket's retention policy and cannot be deleted",
        "Use a bucket",
    ),
    (403, "Request is prohibited by organization's policy", "403"),
    (400, "The specified location constraint is invalid", "400"),
]


@pytest.mark.parametrize(("status", "reason", "expected_hint"), HTTP_ERRORS)
def test_http_error_includes_service_reason_and_hint(
    gcs, bucket, write_files, status, reason, expected_hint
):
    url, storage = upload_object(bucket, "a", b"a"), open_storage(f"gs://{bucket}")
    for path_fragment, operation in [
        ("/o", storage.list),
        ("/o", lambda: storage.open("a")),
        ("/o", lambda: storage.create("b", [b"b"])),
        ("upload_id", lambda: storage.create("b", [bytes(4 << 20)])),
        ("/o", lambda: tpukit.list_files(url)),
        ("alt=media", lambda: tpukit.prepare_dataset(url)),
        ("/upload", lambda: tpukit.prepare_dataset(write_files({"a": b"a"}), bucket, force=True)),
    ]:
        gcs.fault_hook = lambda _, path, path_fragment=path_fragment: (
            path_fragment in path and (status, reason)
        )
        with pytest.raises((OSError, TpukitError)) as exception_info:
            operation()
        assert reason.rstrip(".") in str(exception_info.value)
        assert expected_hint in str(exception_info.value)
        assert "upload_id" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("settings", "can_read_settings", "expected_interval_seconds"),
    [
        ({}, True, 5),
        ({}, False, 250),
        ({"softDeletePolicy": {"retentionDurationSeconds": "1209600"}}, True, 500),
        ({"versioning": {"enabled": True}}, True, 250),
    ],
)
def test_auto_save_interval_increases_if_bucket_retains_deleted_objects(
    gcs, bucket, read_stderr, settings, can_read_settings, expected_interval_seconds
):
    gcs.create_bucket(name := f"{bucket}-2", **settings)
    gcs.fault_hook = lambda *_: not can_read_settings and 403
    assert [open_storage(f"gs://{name}/{run}").get_min_save_interval(10**9) for run in "ab"] == [
        expected_interval_seconds
    ] * 2
    assert read_stderr().count("--clear-soft-delete") == (expected_interval_seconds > 5)


def test_forked_loaders_work_after_staging(gcs, bucket, write_files):
    pytest.importorskip("jax")
    write_files({"a": b"a"})
    stdout, _ = process.run_python(
        """
import multiprocessing, os, sys
os.environ["KERAS_BACKEND"] = "jax"
import keras, numpy as np, tpukit
multiprocessing.set_start_method("fork")
url = tpukit.prepare_dataset("flowers", sys.argv[1], force=True)

class FileCountDataset(keras.utils.PyDataset):
    num_batches = 4

    def __getitem__(self, index):
        return (np.full((2, 1), len(tpukit.list_files(url)), "float32"),) * 2

model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
dataset = FileCountDataset(workers=2, use_multiprocessing=True)
print(model.fit(dataset, epochs=2, verbose=0, callbacks=[tpukit.SafeCheckpoint("run")]).epoch)
""",
        bucket,
    )
    assert stdout == "[0, 1]\n"
