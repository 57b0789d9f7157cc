"""Checks saving under real kernel faults: a full disk, a memory limit and a failing mount."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tpukit
from tests.checkpoint.helpers import list_steps, make_tree, restore_latest_step
from tests.support import drive, process
from tpukit import environment


def save_until_disk_full():
    with tpukit.Checkpointer("small/run", keep=9) as checkpointer:
        for step in range(1, 6):
            checkpointer.save(step, np.full(100_000, step))
    assert tpukit.Checkpointer("small/run").restore()[1][0] == 5
    assert list_steps("small/run") == [4, 5]
    assert len(os.listdir("small/run")) == 4


@pytest.mark.skipif(not process.can_mount(), reason="this machine can't mount a tmpfs")
def test_full_disk_evicts_old_checkpoints(working_directory):
    (working_directory / "small").mkdir()
    mount_command = 'mount -t tmpfs -o size=2m none small && exec "$@"'
    prefix = "unshare", "--map-root-user", "--mount", "sh", "-c", mount_command, "-"
    _, stderr = process.call_in_subprocess(save_until_disk_full, prefix=prefix)
    assert stderr.count("is full") == 1


def save_with_memory_limit():
    import resource

    import psutil

    tree = [np.full(1 << 20, index, "float64") for index in range(60)]  # 480 MB
    with tpukit.Checkpointer("warm") as checkpointer:
        checkpointer.save(0, tree[:4])
    limit_bytes = psutil.Process().memory_info().data + (136 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
    with pytest.raises(MemoryError):
        [array.copy() for array in tree]

    class Variable:
        def __init__(self, array):
            self.array, self.dtype, self.shape = array, array.dtype, array.shape

        def assign(self, value):
            self.array[:] = value

    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(1, tree)
        for array in tree:
            array[:] = -1
        checkpointer.restore(into=[Variable(array) for array in tree])
    assert [array[-1] for array in tree] == list(range(60))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
def test_save_and_restore_stream_arrays_under_memory_limit():
    _, stderr = process.call_in_subprocess(save_with_memory_limit)
    shutil.rmtree("run")
    assert "doesn't fit in memory" in stderr


@pytest.mark.skipif(
    not drive.can_mount_fuse(), reason="this machine can't mount FUSE (install fuse3)"
)
def test_failover_survives_drive_quota_error_and_disconnect(
    working_directory, monkeypatch, read_stderr
):
    backing_directory, mount_path = working_directory / "cloud", working_directory / "content/drive"
    monkeypatch.setattr(environment, "DRIVE_MOUNTS", (mount_path,))
    directory = mount_path / "MyDrive/Colab Notebooks/run"
    checkpointer = tpukit.Checkpointer(directory, keep=2)

    def save_and_wait(*steps):
        for step in steps:
            checkpointer.save(step, make_tree(step))
            checkpointer.wait()

    with drive.mount_fake_drive(backing_directory, mount_path) as server:
        save_and_wait(1, 2, 3)
        (backing_directory / ".quota").touch()
        save_and_wait(4)
        assert "Input/output error" in read_stderr()
        (backing_directory / ".quota").unlink()
        save_and_wait(5)
        assert list_steps(backing_directory / "MyDrive/Colab Notebooks/run") == [4, 5]
        server.kill()
        server.wait()
        with pytest.raises(OSError, match="not connected"):
            os.listdir(mount_path)
        save_and_wait(6)
    save_and_wait(7)
    assert os.listdir(mount_path) == []  # a directory here would block the next mount
    with drive.mount_fake_drive(backing_directory, mount_path):
        checkpointer.close()
    assert restore_latest_step(backing_directory / "MyDrive/Colab Notebooks/run") == 7
    assert {path.stat().st_size for path in Path(backing_directory, ".Trash").iterdir()} == {0}
