"""Tests that a local copy matches its source, even if the previous copy was modified."""

import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import tpukit
from tests.dataset.helpers import read_directory_tree
from tpukit import TpukitError, console
from tpukit.dataset import local_files

FILES = {"cat/1.txt": b"0", "cat/2.txt": b"1", "dog/1.txt": b"1", "dog/large": os.urandom(999)}


@pytest.fixture
def source(write_files, small_ranges):
    return write_files(FILES, "drive/MyDrive/pets")


@pytest.fixture
def opened_names(monkeypatch):
    """Returns a list that records the name of each file opened in the source."""
    names, original_open = [], local_files.FileSelection.open
    record_open = lambda self, name: names.append(name) or original_open(self, name)  # noqa: E731
    monkeypatch.setattr(local_files.FileSelection, "open", record_open)
    return names


def test_copy_is_immutable_and_only_changed_files_are_read(source, working_directory, opened_names):
    first_copy = tpukit.prepare_dataset(source)
    assert first_copy.startswith(str(working_directory / ".cache"))
    opened_names.clear()
    assert tpukit.prepare_dataset(source) == first_copy
    (source / "cat/1.txt").write_bytes(b"2")
    second_copy = tpukit.prepare_dataset(source)
    assert (read_directory_tree(first_copy), read_directory_tree(second_copy)) == (
        FILES,
        FILES | {"cat/1.txt": b"2"},
    )
    assert opened_names == ["cat/1.txt"]
    shutil.rmtree(working_directory / ".cache")
    assert tpukit.prepare_dataset(source) == second_copy


def swap_files(copy):
    for old_name, new_name in ("1.txt", "x"), ("2.txt", "1.txt"), ("x", "2.txt"):
        os.rename(copy / "cat" / old_name, copy / "cat" / new_name)


CHANGES = {
    "edited": lambda copy: (copy / "cat/2.txt").write_bytes(b"0"),
    "overwritten with copied mtime": lambda copy: shutil.copy2(
        copy / "cat/1.txt", copy / "cat/2.txt"
    ),
    "swapped": swap_files,
    "moved": lambda copy: os.renames(copy / "cat/1.txt", copy / "val/cat/1.txt"),
    "added": lambda copy: (copy / "dog/3.txt").write_bytes(b"3"),
    "directory added": lambda copy: (copy / "bird").mkdir(),
    "removed": lambda copy: (copy / "dog/1.txt").unlink(),
    "directory removed": lambda copy: shutil.rmtree(copy / "dog"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_modified_copy_is_preserved_and_new_copy_is_created(source, change, read_stderr):
    CHANGES[change](first_copy := Path(tpukit.prepare_dataset(source)))
    modified_contents = read_directory_tree(first_copy)
    second_copy = tpukit.prepare_dataset(source)
    assert (read_directory_tree(second_copy), read_directory_tree(first_copy)) == (
        FILES,
        modified_contents,
    )
    assert f"{first_copy} was changed" in read_stderr()
    assert tpukit.prepare_dataset(source) == second_copy


def test_identical_files_are_copied_independently(source):
    copy = Path(tpukit.prepare_dataset(source))
    (copy / "cat/2.txt").write_bytes(b"0")
    assert read_directory_tree(copy) == FILES | {"cat/2.txt": b"0"}


def test_notebook_metadata_does_not_invalidate_copy(source):
    Path(copy := tpukit.prepare_dataset(source), "cat/.ipynb_checkpoints").mkdir()
    assert tpukit.prepare_dataset(source) == copy


def test_empty_class_directory_is_preserved_in_cache_and_bucket(
    source, write_files, bucket, gcs, no_tensorflow
):
    previous_url = tpukit.prepare_dataset(source, bucket, force=True)
    write_files({"bird/deep/.DS_Store": b""}, source)
    expected = FILES | {"bird/deep": None}
    assert read_directory_tree(tpukit.prepare_dataset(source)) == expected
    assert (staged_url := tpukit.prepare_dataset(source, bucket, force=True)) != previous_url
    assert f"{staged_url}/bird/deep/".split("/", 3)[3] in gcs.list_object_names(bucket)
    assert read_directory_tree(tpukit.prepare_dataset(staged_url)) == expected
    assert len(tpukit.list_files(staged_url)) == len(FILES)


def test_interrupted_copy_resumes(source, opened_names, monkeypatch, working_directory):
    def pread_with_errors(descriptor, *args, original_pread=os.pread):
        if os.fstat(descriptor).st_size > 1:
            raise OSError(errno.EIO, "Input/output error")
        return original_pread(descriptor, *args)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", pread_with_errors)
        with pytest.raises(TpukitError, match="Remount"):
            tpukit.prepare_dataset(source)
    opened_names.clear()
    (source / "cat/1.txt").unlink()
    assert read_directory_tree(tpukit.prepare_dataset(source)) == read_directory_tree(source)
    assert opened_names == ["dog/large"]


def test_concurrent_calls_share_one_copy(source):
    with ThreadPoolExecutor() as pool:
        [copy] = set(pool.map(tpukit.prepare_dataset, [source] * 3))
    assert read_directory_tree(copy) == FILES


def test_google_workspace_documents_are_skipped(source, write_files, monkeypatch, read_stderr):
    def open_with_errors(path, *args, original_open=os.open, **kwargs):
        if path and Path(path) == source / "labels.gsheet":
            raise OSError(errno.ENOTSUP, "Operation not supported", str(path))
        return original_open(path, *args, **kwargs)

    write_files({"labels.gsheet": b"x", "map.geojson": b"{}"}, source)
    monkeypatch.setattr(os, "open", open_with_errors)
    assert read_directory_tree(tpukit.prepare_dataset(source)) == FILES | {"map.geojson": b"{}"}
    assert "labels.gsheet" in read_stderr()
    with pytest.raises(TpukitError, match="download it as CSV"):
        tpukit.prepare_dataset(source / "labels.gsheet")


def test_slow_drive_reads_log_one_hint_to_use_archive(source, monkeypatch, read_stderr):
    console.log_info_once.cache_clear()
    tpukit.prepare_dataset(source / "cat")
    assert "archive" not in read_stderr()
    monkeypatch.setattr(local_files, "SLOW_DRIVE_SECONDS", 0.003)
    monkeypatch.setattr(
        local_files, "stat_if_exists", lambda path: time.sleep(0.01) or os.stat(path)
    )
    tpukit.prepare_dataset(source)
    assert read_stderr().count("extract=True") == 1


def test_data_stays_on_drive_if_copy_would_use_checkpoint_reserve(source, monkeypatch, read_stderr):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1e11, free=1e9))
    assert tpukit.prepare_dataset(source) == str(source)
    assert "Leaving the data" in read_stderr()


def test_bucket_is_copied_only_without_tensorflow(source, bucket, gcs, monkeypatch):
    (source / "empty #1").touch()
    url = tpukit.prepare_dataset(source, bucket, force=True)
    monkeypatch.setattr("tpukit.dataset.stager.find_spec", lambda name: "found")
    assert tpukit.prepare_dataset(url) == url
    monkeypatch.setattr("tpukit.dataset.stager.find_spec", lambda name: None)
    assert read_directory_tree(local_path := tpukit.prepare_dataset(url)) == read_directory_tree(
        source
    )
    gcs.requests.clear()
    assert (tpukit.prepare_dataset(url), len(gcs.requests)) == (local_path, 1)
    assert Path(tpukit.prepare_dataset(f"{url}/cat/2.txt")).read_bytes() == b"1"


def test_file_is_read_only_after_timestamp_tick(write_files, monkeypatch):
    def record_pread(descriptor, *args, original_pread=os.pread):
        ages_ns.append(time.time_ns() - os.fstat(descriptor).st_ctime_ns)
        return original_pread(descriptor, *args)

    ages_ns = []
    monkeypatch.setattr(os, "pread", record_pread)
    for index in range(5):
        tpukit.prepare_dataset(write_files({"a": b"%d" % index}, "MyDrive/fresh"))
    assert len(ages_ns) == 5
    assert min(ages_ns) >= 10_000_000
