"""Runs one test suite against all storage backends and their wrappers."""

import errno
import os
import stat

import numpy as np
import pytest

from tests.support import gcs as emulator_module
from tpukit import TpukitError
from tpukit.checkpoint.store.failover import FailoverStorage
from tpukit.storage import open_storage
from tpukit.storage.base import ChunkIterable
from tpukit.storage.paths import resolve_local_path, split_gcs_url


@pytest.fixture(params=["unwrapped", "retrying", "failover"])
def storage(request, directory):
    retrying_storage = open_storage(directory)
    failover_storage = FailoverStorage(retrying_storage)
    return {"unwrapped": retrying_storage.wrapped_storage, "retrying": retrying_storage}.get(
        request.param, failover_storage
    )


def read_file(storage, name):
    with storage.open(name) as file:
        return file.read()


@pytest.mark.parametrize("size_bytes", [0, 5, 8 << 20, (17 << 20) + 1])
def test_created_file_has_expected_contents_and_size(storage, size_bytes):
    data = np.random.default_rng(0).integers(256, size=size_bytes, dtype="uint8")
    assert storage.create("a", np.array_split(data, 5)) == size_bytes
    assert read_file(storage, "a") == data.tobytes()
    assert storage.list().file_sizes == {"a": size_bytes}


def test_create_rejects_existing_name_and_preserves_contents(storage):
    storage.create("a", [b"first"])
    with pytest.raises(FileExistsError):
        storage.create("a", [b"second"])
    assert read_file(storage, "a") == b"first"
    assert storage.list().file_sizes == {"a": 5}


@pytest.mark.parametrize("data", [b"", b"ab", b"abcdef"])
def test_header_is_the_start_of_the_file(storage, data):
    storage.create("a", [data])
    assert storage.read_header("a", 4) == data[:4]
    with pytest.raises(FileNotFoundError):
        storage.read_header("missing", 4)


def test_interrupted_write_leaves_no_file(storage):
    def generate_chunks():
        yield b"x" * (9 << 20)
        raise OSError(errno.EIO, "interrupted")

    with pytest.raises(OSError, match="interrupted"):
        storage.create("a", ChunkIterable(generate_chunks))
    assert storage.list().file_sizes == {}


def test_missing_path_lists_empty_ignores_delete_and_fails_open(storage):
    assert storage.list() == ({}, [])
    storage.delete("a")
    with pytest.raises(FileNotFoundError):
        storage.open("a")


def test_file_names_are_not_glob_patterns(storage):
    for name in ("a1", "a[1]", "é #?"):
        storage.create(name, [b"x"])
    storage.delete("a[1]")
    assert sorted(storage.list().file_sizes) == ["a1", "é #?"]


def test_paginated_listing_is_complete_and_separates_directories(storage, monkeypatch):
    monkeypatch.setattr(emulator_module, "PAGE_SIZE", 2)
    for index in range(5):
        storage.create(str(index), [b"x"])
    storage.get_child("sub").create("inner", [b"x"])
    assert storage.list() == (dict.fromkeys("01234", 1), ["sub"])


def test_user_provided_paths_and_urls_are_normalized(working_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(working_directory))
    directory = working_directory / "drive/MyDrive/cafe\u0301 [1]"
    directory.mkdir(parents=True)
    for location in (
        "~/drive/My Drive/caf\u00e9 [1]/",
        directory.as_uri(),
        f"drive/../drive/MyDrive/{directory.name}",
    ):
        assert resolve_local_path(location) == directory
    assert split_gcs_url("gs://lab/a b/") == split_gcs_url("lab/a b") == ("lab", "a b")


@pytest.mark.parametrize(
    "location", ["", None, 3, "az://a/b", "s3://", "gs://", "gs://Not A Bucket/x"]
)
def test_invalid_location_is_rejected(location):
    with pytest.raises(TpukitError):
        open_storage(location)


def test_file_is_synced_before_commit_and_directory_after(working_directory, monkeypatch):
    def record_fsync(descriptor):
        file_stat = os.fstat(descriptor)
        fsync_calls.append(
            (
                stat.S_ISDIR(file_stat.st_mode) or file_stat.st_size,
                (working_directory / "run/a").exists(),
            )
        )

    fsync_calls = []
    monkeypatch.setattr(os, "fsync", record_fsync)
    open_storage("run").create("a", [b"12345"])
    assert fsync_calls == [(5, False), (True, True)]


@pytest.mark.parametrize("size_bytes", [5, 4 << 20])
def test_upload_corrupted_in_transit_is_retried(gcs, bucket, size_bytes):
    gcs.corrupt_upload_count = 1
    open_storage(f"gs://{bucket}").create("a", [b"x" * size_bytes])
    assert (gcs.corrupt_upload_count, gcs.read_object(bucket, "a") == b"x" * size_bytes) == (
        0,
        True,
    )


def test_download_checksum_mismatch_is_reported_as_transfer_error(gcs, bucket):
    (storage := open_storage(f"gs://{bucket}")).create("a", [b"x"])
    gcs.storage.objects[bucket]["a"]["crc32c"] = "AAAAAA=="
    with pytest.raises(OSError, match="corrupted in transit"):
        storage.open("a")
