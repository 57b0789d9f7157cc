"""Checks the invariants in docs/format.md, in order, on both storage backends."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tpukit
from tests.checkpoint.helpers import (
    list_file_names,
    list_steps,
    make_tree,
    restore_latest_step,
    rewrite_file,
    save_steps,
)
from tests.support import process
from tpukit import TpukitError
from tpukit.checkpoint.format import arrays, manifest
from tpukit.errors import ConcurrentWriterError
from tpukit.storage import open_storage


def flip_bit(data, bit_index=None):
    bit_index = len(data) * 8 - 20 if bit_index is None else bit_index
    return (
        data[: bit_index // 8]
        + bytes([data[bit_index // 8] ^ 1 << bit_index % 8])
        + data[bit_index // 8 + 1 :]
    )


def make_manifest_updater(**overrides):
    def update_fields(data):
        fields = json.loads(data)
        del fields["crc32c"]
        return manifest.encode_json(fields | overrides)

    return update_fields


def test_files_are_written_once_and_manifest_is_created_last_and_deleted_first(directory, faults):
    events = []
    faults.hook = lambda phase, *event: phase == "after" and events.append(event)
    save_steps(directory, 1, 1, keep=1)
    operations = [
        (operation, name.rpartition(".")[2]) for operation, name in events if "partial" not in name
    ]
    save_operations = [("create", "safetensors"), ("create", "json")]
    assert operations == [
        *save_operations,
        *save_operations,
        ("delete", "json"),
        ("delete", "safetensors"),
    ]
    assert len(set(events)) == len(events)


def test_array_files_without_manifest_are_ignored(directory):
    assert restore_latest_step(directory) is None
    save_steps(directory, 1, 2)
    rewrite_file(directory, "000002.json", lambda data: None)
    assert (list_steps(directory), restore_latest_step(directory)) == ([1], 1)


def test_checkpoint_order_ignores_mtime_and_step(working_directory):
    save_steps("run", 9, 2)
    for path in Path("run").glob("000001*"):
        os.utime(path, (time.time() + 9999,) * 2)
    assert (list_steps("run"), restore_latest_step("run")) == ([9, 2], 2)


CORRUPTIONS = {
    "truncated": lambda data: data[:-9],
    "empty": lambda data: b"",
    "bit flip": flip_bit,
    "deleted": lambda data: None,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("file_index", [-2, -1], ids=["arrays", "manifest"])
def test_corrupt_checkpoint_is_reported_and_skipped(directory, read_stderr, corruption, file_index):
    save_steps(directory, 1, 2)
    name = list_file_names(directory)[file_index]
    rewrite_file(directory, name, CORRUPTIONS[corruption])
    assert restore_latest_step(directory) == 1
    assert name in read_stderr() or (corruption, file_index) == ("deleted", -1)
    save_steps(directory, 3)
    assert restore_latest_step(directory) == 3


def test_every_bit_flip_in_manifest_is_detected():
    save_steps("run", 1)
    data = Path("run/000001.json").read_bytes()
    for bit_index in range(len(data) * 8):
        with pytest.raises(manifest.CorruptCheckpointError):
            manifest.decode_manifest(flip_bit(data, bit_index), "000001.json")


def test_restore_raises_and_keeps_files_when_all_checkpoints_are_corrupt(directory):
    save_steps(directory, 1, 2)
    original_names = list_file_names(directory)
    for name in original_names[::2]:
        rewrite_file(directory, name, flip_bit)
    with pytest.raises(
        TpukitError, match=rf"(?s){original_names[2]}.*{original_names[0]}.*another name="
    ):
        restore_latest_step(directory)
    assert list_file_names(directory) == original_names


@pytest.mark.parametrize("operation", ["list", "open"])
def test_read_error_is_retried_then_raised(directory, faults, operation):
    save_steps(directory, 1, 2)
    faults.inject_error(directory, [operation], max_failures=2)
    assert restore_latest_step(directory) == 2
    faults.inject_error(directory, [operation])
    with pytest.raises(TpukitError, match="did not start from zero"):
        restore_latest_step(directory)


@pytest.mark.parametrize(
    "file_fields",
    [
        {"name": "../secret.safetensors", "size": 6},
        {"name": "/etc/hostname", "size": 6},
        {"name": "000002-00000000-0.safetensors", "size": 10**18},
        {"name": "000002-00000000-0.safetensors", "size": -1},
        {"name": 7, "size": "big"},
    ],
    ids=str,
)
def test_manifest_with_invalid_file_entry_is_rejected(working_directory, read_stderr, file_fields):
    (working_directory / "secret.safetensors").write_text("secret")
    save_steps("run", 1, 2)
    rewrite_file("run", "000002.json", make_manifest_updater(files=[file_fields | {"crc32c": 0}]))
    assert restore_latest_step("run") == 1
    assert "invalid file name, size" in read_stderr()
    save_steps("run", 3, 4, keep=1)
    assert (working_directory / "secret.safetensors").read_text() == "secret"


def test_header_with_oversized_array_is_rejected(working_directory):
    import google_crc32c

    save_steps("run", 1)
    header = json.dumps({"tree/w": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4]}})
    data = len(header).to_bytes(8, "little") + header.encode() + bytes(4)
    name = list_file_names("run")[0]
    rewrite_file("run", name, lambda _: data)
    file_fields = {"name": name, "size": len(data), "crc32c": google_crc32c.value(data)}
    rewrite_file("run", "000001.json", make_manifest_updater(files=[file_fields]))
    with pytest.raises(TpukitError, match="header"):
        restore_latest_step("run")


def test_pruning_deletes_only_managed_files(directory):
    storage = open_storage(directory)
    foreign_files = ["1.json", "model.safetensors", "notes.txt"]
    for name in foreign_files:
        storage.create(name, [b"x"])
    # Simulate an array file left by a killed save.
    storage.create("000001-0badf00d-0.safetensors", [arrays.encode_header({})])
    save_steps(directory, 1, 2, 3, 4, keep=2)
    assert list_steps(directory) == [3, 4]
    assert list_file_names(directory)[4:] == foreign_files


def test_diverged_run_keeps_last_finite_checkpoint(directory):
    with tpukit.Checkpointer(directory, keep=2) as checkpointer:
        for step, value in enumerate([1, 2, np.nan, np.inf, np.nan, np.nan]):
            checkpointer.save(step, [np.array([0.0, value])])
    assert list_steps(directory) == [1, 4, 5]


def test_lock_rejects_second_local_writer_until_first_is_killed(directory):
    code = """
import os, sys, tpukit
checkpoints = tpukit.Checkpointer(sys.argv[1])
checkpoints.save(1, {})
checkpoints.wait()
if not os.fork():  # the child outlives its parent, like a data worker
    sys.stdin.read()
    os._exit(0)
print(flush=True)
sys.stdin.read()
"""
    with process.start_python(code, directory, stdin=-1) as first_writer:
        first_writer.stdout.readline()
        with pytest.raises(ConcurrentWriterError):
            save_steps(directory, 2)
        first_writer.send_signal(signal.SIGKILL)
        first_writer.wait()
        save_steps(directory, 3)
    assert list_steps(directory) == [1, 3]


@pytest.mark.parametrize("save_count", [1, 6])
def test_second_writer_on_another_machine_is_detected(
    directory, monkeypatch, working_directory, save_count
):
    stale_writer = tpukit.Checkpointer(directory)
    stale_writer.save(1, make_tree(1))
    stale_writer.wait()
    monkeypatch.setenv("TPUKIT_CACHE_DIR", str(working_directory / "other machine"))
    save_steps(directory, *range(2, 2 + save_count))
    original_names = list_file_names(directory)
    stale_writer.save(99, make_tree(99))
    with pytest.raises(ConcurrentWriterError):
        stale_writer.close()
    assert (list_file_names(directory), restore_latest_step(directory)) == (
        original_names,
        1 + save_count,
    )


def test_arrays_load_without_tpukit_and_moved_read_only_directory_restores(working_directory):
    save_steps("run", 7)
    [array_path] = Path("run").glob("*.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(array_path), {"tree/w": make_tree(7)["w"]})
    assert str(working_directory) not in Path("run/000001.json").read_text()
    moved_directory = Path(shutil.move("run", "moved"))
    moved_directory.chmod(0o555)
    original_mtime_ns = moved_directory.stat().st_mtime_ns
    assert (list_steps(moved_directory), restore_latest_step(moved_directory)) == ([7], 7)
    assert moved_directory.stat().st_mtime_ns == original_mtime_ns
    moved_directory.chmod(0o755)


def test_newer_format_version_is_rejected_with_upgrade_hint(directory):
    save_steps(directory, 1, 2)
    rewrite_file(directory, "000002.json", make_manifest_updater(format=99))
    for action in (restore_latest_step, list_steps, lambda directory: save_steps(directory, 3)):
        with pytest.raises(TpukitError, match=r"(?s)format version 99.*Upgrade"):
            action(directory)
