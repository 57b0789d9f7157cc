import numpy as np
import pytest

import tpukit
from tpukit import TpukitError

FILES = {"a.tfrec": b"one", "sub/b é [1]#?.tfrec": b"two", "empty": b""}


def test_local_path_is_unchanged_without_remote_worker(write_files, gcs):
    directory = write_files(FILES)
    assert tpukit.prepare_dataset(directory, "some-bucket") == str(directory)
    assert gcs.requests == []


def test_directory_is_staged_once(write_files, gcs, bucket, read_bucket_files, monkeypatch):
    monkeypatch.setenv("COLAB_TPU_ADDR", "127.0.0.1:9")
    monkeypatch.setenv("TPUKIT_BUCKET", bucket)
    directory = write_files(FILES)
    staged_url = tpukit.prepare_dataset(directory)
    assert staged_url.startswith(f"gs://{bucket}/")
    assert read_bucket_files(staged_url) == FILES
    gcs.requests.clear()
    assert tpukit.prepare_dataset(directory) == staged_url
    assert {method for method, _, _ in gcs.requests} == {"GET"}


def test_upload_preserves_trailing_control_bytes(write_files, bucket, read_bucket_files):
    files = {f"{byte}.bin": b"\r\n--" + bytes([byte]) for byte in range(16)}
    assert (
        read_bucket_files(tpukit.prepare_dataset(write_files(files), bucket, force=True)) == files
    )


def test_list_files_returns_same_names_for_disk_and_bucket(write_files, bucket):
    directory = write_files(FILES)
    staged_url = tpukit.prepare_dataset(directory, f"gs://{bucket}/my data/", force=True)
    for root in (directory, staged_url):
        assert tpukit.list_files(root) == [f"{root}/{name}" for name in sorted(FILES)]
        assert tpukit.list_files(f"{root}/*.tfrec") == [f"{root}/a.tfrec"]
        assert len(tpukit.list_files(f"{root}/**/*.tfrec")) == 2
        for name in FILES:
            assert tpukit.list_files(f"{root}/{name}") == [f"{root}/{name}"]
        with pytest.raises(TpukitError, match="nothing"):
            tpukit.list_files(f"{root}/nothing")


@pytest.mark.parametrize("force", [False, True])
def test_errors_name_missing_path_and_empty_directory(write_files, force):
    write_files({".DS_Store": b""})
    with pytest.raises(TpukitError, match=r"(?s)flower does not exist.*Did you mean .*flowers"):
        tpukit.prepare_dataset("flower", force=force)
    with pytest.raises(TpukitError, match="flowers is empty"):
        tpukit.prepare_dataset("flowers", force=force)
    with pytest.raises(TpukitError, match=r"(?s)not mounted.*drive\.mount"):
        tpukit.prepare_dataset("drive/MyDrive/flowers", force=force)


def test_missing_bucket_error_includes_hint(write_files, gcs):
    with pytest.raises(TpukitError, match=r"(?s)GOOGLE_CLOUD_PROJECT.*TPUKIT_BUCKET"):
        tpukit.prepare_dataset(write_files(FILES), force=True)
    with pytest.raises(TpukitError, match="buckets create gs://absent"):
        tpukit.prepare_dataset(write_files(FILES), "absent", force=True)


@pytest.mark.parametrize(
    ("variable", "expected_hint"),
    [
        ("COLAB_RELEASE_TAG", "authenticate_user"),
        ("KAGGLE_KERNEL_RUN_TYPE", "UserSecretsClient"),
        ("UNRELATED", "gcloud auth application-default login"),
    ],
)
def test_missing_credentials_error_includes_platform_hint(
    write_files, monkeypatch, variable, expected_hint
):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(TpukitError, match=expected_hint):
        tpukit.prepare_dataset(write_files(FILES), "some-bucket", force=True)


def test_zero_dimensional_array_is_rejected_with_type_name():
    with pytest.raises(tpukit.TpukitError, match="got a ndarray"):
        tpukit.prepare_dataset(np.array("a"))
