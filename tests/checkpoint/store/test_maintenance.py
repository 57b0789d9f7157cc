"""No checkpoint is lost at script exit, on a full disk, in an outage or when a cell is rerun."""

import errno
import gc
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

import tpukit
from tests.checkpoint.helpers import (
    list_file_names,
    list_steps,
    make_tree,
    restore_latest_step,
    rewrite_file,
    save_steps,
)
from tests.support import drive, process
from tpukit import TpukitError, environment
from tpukit.checkpoint.store import maintenance
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore
from tpukit.checkpoint.store.pending_uploads import get_fallback_path
from tpukit.cli import clean
from tpukit.errors import UsageError
from tpukit.storage import open_storage

SAVE_SCRIPT = """
import numpy as np, tpukit
checkpoints = tpukit.Checkpointer("run")
for step in (1, 2, 3):
    checkpoints.save(step, {"w": np.full((3, 5), step, "float32"), "step": step})
"""


@pytest.mark.parametrize(("last_statement", "exit_code"), [("", 0), ("1 / 0", 1)])
def test_last_save_completes_when_script_exits_without_close(last_statement, exit_code):
    delay_code = """
import time
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore
refresh_listing = CheckpointStore._refresh_listing
CheckpointStore._refresh_listing = lambda self: time.sleep(0.2) or refresh_listing(self)
"""
    process.run_python(delay_code + SAVE_SCRIPT + last_statement, expected_exit_code=exit_code)
    assert restore_latest_step("run") == 3


def test_signal_is_deferred_until_close_completes(faults):
    steps_at_signal = []
    previous_handler = signal.signal(
        signal.SIGTERM, lambda *_: steps_at_signal.append(list_steps("run"))
    )

    def send_sigterm(phase, operation, url):
        if phase == "before" and url.endswith("safetensors"):
            threading.Event().wait(0.2)
            os.kill(os.getpid(), signal.SIGTERM)

    faults.hook = send_sigterm
    try:
        save_steps("run", 1)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert steps_at_signal == [[1]]


def test_new_checkpointer_replaces_old_one_and_keeps_run_locked(read_stderr):
    old_checkpointer = tpukit.Checkpointer("run")
    old_checkpointer.save(10, make_tree(10))
    with tpukit.Checkpointer("run") as new_checkpointer:
        new_checkpointer.save(11, make_tree(11))
        del old_checkpointer
        gc.collect()
        later_script = SAVE_SCRIPT.replace("(1, 2, 3)", "[12]")
        assert "Another process" in process.run_python(later_script, expected_exit_code=1)[1]
    assert list_steps("run") == [10, 11]
    assert "holds step 10" in read_stderr()


def test_full_storage_evicts_checkpoints_but_keeps_latest_and_best(directory, faults, read_stderr):
    def raise_if_full(phase, operation, url):
        is_write = (phase, operation) == ("before", "create") and url.startswith(directory)
        if is_write and url.endswith("safetensors") and len(list_file_names(directory)) >= 6:
            raise OSError(errno.ENOSPC, "full")

    faults.hook = raise_if_full
    with tpukit.Checkpointer(directory, keep=5) as checkpointer:
        for step in range(1, 9):
            checkpointer.save(step, make_tree(step), score=abs(step - 2))
    assert (list_steps(directory), list_file_names(get_fallback_path(directory))) == ([2, 7, 8], [])
    assert read_stderr().count("is full") == 1


def test_full_storage_reports_usage_when_no_checkpoint_is_evictable(
    working_directory, faults, read_stderr
):
    root = working_directory / "my runs"
    save_steps(root / "run-0001-0123456789ab", 1)
    with tpukit.Checkpointer(run_directory := root / "run-0002-0123456789ab") as checkpointer:
        checkpointer.save(1, make_tree(1))
        checkpointer.wait()
        faults.inject_error(str(root), ["create"], errno.ENOSPC)
        checkpointer.save(2, make_tree(2))
    assert f"in 2 runs. `tpukit clean '{root}'`" in read_stderr()
    assert (len(list_file_names(run_directory)), list_steps(run_directory)) == (2, [1, 2])


def save_during_outage(directory, faults):
    with tpukit.Checkpointer(directory) as checkpointer:
        checkpointer.save(1, make_tree(1))
        checkpointer.wait()
        faults.inject_error(directory, ["create"], errno.EACCES)
        checkpointer.save(2, make_tree(2))
    faults.clear()


def test_pending_files_are_uploaded_by_next_writer_of_any_run(
    directory, faults, monkeypatch, working_directory
):
    save_during_outage(directory, faults)
    save_steps("another", 1)
    assert clean.find_deletion_candidates(None, False) == []
    monkeypatch.setenv("TPUKIT_CACHE_DIR", str(working_directory / "new machine"))
    assert restore_latest_step(directory) == 2


@pytest.mark.parametrize("is_cleaned", [False, True])
def test_pending_files_do_not_recreate_deleted_run(directory, faults, read_stderr, is_cleaned):
    save_during_outage(directory, faults)
    for name in list_file_names(directory):
        open_storage(directory).delete(name)
    assert (restore_latest_step(directory), list_file_names(directory)) == (None, [])
    assert "no longer exists" in read_stderr()
    if is_cleaned:
        [candidate] = clean.find_deletion_candidates(None, False)
        candidate.delete_fn()
        assert list_file_names(get_fallback_path(directory)) == []
    save_steps(directory, 7)
    assert (list_steps(directory), list_file_names(get_fallback_path(directory))) == ([7], [])


def test_save_after_lost_mount_does_not_recreate_the_directory(working_directory, read_stderr):
    with tpukit.Checkpointer("mount/run") as checkpointer:
        checkpointer.save(1, make_tree(1))
        checkpointer.wait()
        os.rename("mount", "unmounted")
        checkpointer._store.divert_if_missing()
        checkpointer.save(2, make_tree(2))
    assert (os.path.exists("mount"), "no longer exists" in read_stderr()) == (False, True)
    os.rename("unmounted", "mount")
    maintenance.upload_pending_files()
    shutil.rmtree(working_directory / ".cache")
    assert list_steps("mount/run") == [1, 2]


def test_writer_waits_for_maintenance_in_another_process():
    with CheckpointStore(open_storage("run")).acquire_local_lock():
        writer = process.start_python(SAVE_SCRIPT)
        while writer.poll() is None and f" {writer.pid} " not in "".join(
            line for line in Path("/proc/locks").read_text().splitlines() if "->" in line
        ):
            threading.Event().wait(0.05)
    assert (writer.communicate()[1], restore_latest_step("run")) == ("", 3)


def test_unwritable_default_cache_is_replaced_by_private_directory(working_directory, monkeypatch):
    monkeypatch.delenv("TPUKIT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/cache")
    cache_directories = []
    for name in "unused", "taken":
        (parent := working_directory / name).mkdir()
        if name == "taken":
            (parent / f"tpukit-{os.getuid()}").symlink_to(working_directory)
        monkeypatch.setattr("tempfile.tempdir", str(parent))
        save_steps(f"{name} run", 1)
        cache_directories.append(environment.get_cache_directory())
    assert cache_directories[0].name == f"tpukit-{os.getuid()}"
    assert [path.lstat().st_mode for path in cache_directories] == [0o40700] * 2


def test_unwritable_explicit_cache_is_named_in_the_error(monkeypatch):
    monkeypatch.setenv("TPUKIT_CACHE_DIR", "/dev/null/cache")
    with pytest.raises(TpukitError, match="TPUKIT_CACHE_DIR"):
        save_steps("run", 1)


def test_truncated_manifest_is_retained_as_long_as_valid_one(directory):
    save_steps(directory, 1, 2)
    rewrite_file(directory, "000002.json", lambda data: b"")
    save_steps(directory, 3, 4)
    assert "000002.json" in list_file_names(directory)
    save_steps(directory, 5)
    assert (list_steps(directory), len(list_file_names(directory))) == ([3, 4, 5], 6)


FOREIGN_FILES = {
    "20270101.json": b'{"lr": 0.1}',
    "000002.json": b'{"format": 7}',
    "000001-0badf00d-0.safetensors": b"the user's own weights",
    "000001.json.0badf00d.partial": b"a download",
}


def test_foreign_files_with_checkpoint_names_are_preserved(directory):
    storage = open_storage(directory)
    for name, data in FOREIGN_FILES.items():
        storage.create(name, [data])
    assert restore_latest_step(directory) is None
    with tpukit.Checkpointer(directory, keep=2) as checkpointer:
        for step in range(1, 6):
            checkpointer.save(step, make_tree(step))
            checkpointer.wait()
            storage.create(f"{step:03}000.json", [b"{}" * (step % 2)])
    assert (list_steps(directory), len(list_file_names(directory))) == (
        [4, 5],
        4 + 5 + len(FOREIGN_FILES),
    )
    assert FOREIGN_FILES.keys() < set(list_file_names(directory))


def test_restore_raises_when_only_manifest_is_empty(working_directory):
    (working_directory / "000009.json").touch()
    with pytest.raises(TpukitError, match="No checkpoint"):
        restore_latest_step(working_directory)


@pytest.mark.parametrize(
    "malformed_url",
    [" gs://b/r", '"gs://b/r"', "gs:b/r", r"gs:\\b\r", "gs//b", "GS://b", "gcs://b", "/x/gs:/b"],
)
def test_malformed_gcs_url_is_rejected(working_directory, malformed_url):
    with pytest.raises(UsageError, match="gs://my-bucket"):
        tpukit.Checkpointer(malformed_url)
    assert open_storage("logs:1/gs").url == str(working_directory / "logs:1/gs")


def test_symlink_to_drive_is_treated_as_drive(working_directory):
    (working_directory / "link").symlink_to(working_directory / "MyDrive")
    with pytest.raises(TpukitError, match="not mounted"):
        save_steps("link/run", 1)
    (working_directory / "MyDrive").mkdir()
    assert (
        open_storage("link/run").get_min_save_interval(0)
        == open_storage("MyDrive/run").get_min_save_interval(0)
        == 60
    )
    assert environment.is_on_unmounted_drive(Path("/gdrive/runs"))


@pytest.mark.skipif(
    not drive.can_mount_fuse(), reason="this machine can't mount FUSE (install fuse3)"
)
def test_drive_timeout_causes_failover(working_directory, read_stderr):
    directory = working_directory / "mount/MyDrive/run"
    with drive.mount_fake_drive(working_directory / "cloud", working_directory / "mount") as server:
        with tpukit.Checkpointer(directory) as checkpointer:
            checkpointer.save(1, make_tree(1))
            checkpointer.wait()
            drive.suspend_server(server.pid)
            checkpointer.save(2, make_tree(2))
        assert "on the mount timed out" in read_stderr()
        assert list_steps(get_fallback_path(str(directory))) == [2]
        server.send_signal(signal.SIGCONT)
        threading.Event().wait(0.5)
        save_steps("another", 1)
    shutil.rmtree(working_directory / ".cache")
    assert restore_latest_step(working_directory / "cloud/MyDrive/run") == 2


def test_run_with_corrupt_latest_checkpoint_is_not_pruned(directory):
    save_steps(directory, 1, 2, 3)
    last_array_file = max(
        name for name in list_file_names(directory) if name.endswith(".safetensors")
    )
    rewrite_file(directory, last_array_file, lambda data: data[:-1] + b"\1")
    maintenance.try_prune_run(CheckpointStore(open_storage(directory)))
    assert restore_latest_step(directory) == 2
