"""A FUSE filesystem that emulates the Google Drive mount in Colab.

    python -m tests.support.drive BACKING_DIRECTORY MOUNT_POINT DELAY_SECONDS

Links are unsupported, and deleted files move to BACKING_DIRECTORY/.Trash. Reads and writes fail
with EIO while BACKING_DIRECTORY/.quota exists. BACKING_DIRECTORY/.capacity contains the capacity
in bytes. Killing the process disconnects the mount, and operations then fail with ENOTCONN.
"""

import contextlib
import errno
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from tests.support import process


def can_mount_fuse():
    try:
        import mfusepy  # noqa: F401
    except OSError:
        return False
    return os.access("/dev/fuse", os.W_OK) and process.can_mount()


@contextlib.contextmanager
def mount_fake_drive(backing_directory, mount_point, delay_seconds=0.0):
    """Mounts `backing_directory` at `mount_point` and yields the server process.

    `delay_seconds` is added to each file operation.
    """
    for directory in (backing_directory / "MyDrive", backing_directory / ".Trash", mount_point):
        directory.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", __name__, backing_directory, mount_point, str(delay_seconds)]
    server = subprocess.Popen(command, cwd=process.ROOT)
    try:
        while not os.path.ismount(mount_point):
            assert server.poll() is None, f"The FUSE server exited before mounting {mount_point}"
            time.sleep(0.02)
        yield server
    finally:
        server.kill()
        server.wait()
        subprocess.run(["fusermount3", "-uz", mount_point], check=True)


def suspend_server(pid):
    """Stops the server `pid`, and returns once none of its threads can accept another call."""
    (server := psutil.Process(pid)).suspend()
    for thread in server.threads():
        with contextlib.suppress(psutil.NoSuchProcess):
            while psutil.Process(thread.id).status() != psutil.STATUS_STOPPED:
                time.sleep(0.001)


def serve_filesystem(backing_directory, mount_point, delay_seconds):
    import mfusepy

    def resolve_path(path):
        time.sleep(delay_seconds)
        return backing_directory / path.lstrip("/")

    def check_quota():
        time.sleep(delay_seconds)
        if (backing_directory / ".quota").exists():
            raise OSError(errno.EIO, "quota")

    class FakeDriveOperations(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            file_stat = os.lstat(resolve_path(path))
            times = {
                f"st_{letter}time": getattr(file_stat, f"st_{letter}time_ns") for letter in "amc"
            }
            return times | {
                key: getattr(file_stat, key) for key in ("st_mode", "st_size", "st_nlink")
            }

        def readdir(self, path, fh):
            entries = os.scandir(resolve_path(path))
            return [
                ".",
                "..",
                *((entry.name, {"st_mode": entry.stat().st_mode}, 0) for entry in entries),
            ]

        def mkdir(self, path, mode):
            os.mkdir(resolve_path(path), mode)

        def create(self, path, mode, flags=None):
            return os.open(resolve_path(path), os.O_RDWR | os.O_CREAT, mode)

        def open(self, path, flags):
            return os.open(resolve_path(path), flags)

        def read(self, path, size, offset, fh):
            check_quota()
            return os.pread(fh, size, offset)

        def write(self, path, data, offset, fh):
            check_quota()
            with contextlib.suppress(FileNotFoundError):
                capacity_bytes = int((backing_directory / ".capacity").read_text())
                used_bytes = sum(file.stat().st_size for file in backing_directory.glob("*/**/*.*"))
                if len(data) + used_bytes > capacity_bytes:
                    raise OSError(errno.ENOSPC, "full")
            return os.pwrite(fh, data, offset)

        def release(self, path, fh):
            os.close(fh)

        def truncate(self, path, length, fh=None):
            os.truncate(resolve_path(path), length)

        def rename(self, old_path, new_path):
            os.rename(resolve_path(old_path), resolve_path(new_path))

        def unlink(self, path):
            os.rename(resolve_path(path), backing_directory / ".Trash" / uuid.uuid4().hex)

        def link(self, target, source):
            raise OSError(errno.ENOTSUP, "no links")

        symlink = link

    mfusepy.FUSE(
        FakeDriveOperations(),
        str(mount_point),
        foreground=True,
        max_threads=100,
        max_idle_threads=100,
    )


if __name__ == "__main__":
    serve_filesystem(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
