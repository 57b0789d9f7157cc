"""Implements `Storage` for a directory on a local disk or a Google Drive mount."""

import contextlib
import errno
import functools
import io
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, override

from tpukit import environment
from tpukit.storage import timeout
from tpukit.storage.base import Chunk, DirectoryListing, Storage, read_file_chunks

# Half of Drive's upload quota of 750 GB per account per day.
DRIVE_BYTES_PER_SECOND = 4e6
# Extra time before a timeout: Drive must download uncached data, and syncs large files slowly.
FETCH_TIMEOUT_SECONDS, SYNC_BYTES_PER_SECOND = 300, 20e6


class LocalStorage(Storage):
    """Accesses the directory `path` without retries.

    On Google Drive, a call raises `OSError` after `timeout_seconds`.
    """

    def __init__(
        self, path: Path, timeout_seconds: float = 20, drive_root: Path | None = None
    ) -> None:
        self.path, self.url, self._timeout_seconds = path, str(path), timeout_seconds
        self._drive_root = drive_root or environment.find_drive_root(path)
        self.max_concurrent_transfers = 1 if self._drive_root else 2
        self._is_listing_cached = False

    @override
    def get_child(self, name: str) -> "LocalStorage":
        return LocalStorage(self.path / name, self._timeout_seconds, self._drive_root)

    @override
    def get_parent(self) -> "LocalStorage":
        return LocalStorage(self.path.parent, self._timeout_seconds, self._drive_root)

    @override
    def list(self) -> DirectoryListing:
        def scan_directory() -> DirectoryListing:
            listing = DirectoryListing({}, [])
            with contextlib.suppress(FileNotFoundError):
                for entry in list(os.scandir(self.path)):
                    with contextlib.suppress(FileNotFoundError):  # Deleted during the scan.
                        if entry.is_dir():
                            listing.directories.append(entry.name)
                        elif entry.is_file():
                            listing.file_sizes[entry.name] = entry.stat().st_size
            return listing

        directory_listing = self._run_with_mount_check(
            scan_directory, 0 if self._is_listing_cached else FETCH_TIMEOUT_SECONDS
        )
        self._is_listing_cached = True
        return directory_listing

    @override
    def create(self, name: str, chunks: Iterable[Chunk]) -> int:
        return self._write_atomically(name, chunks, self._commit_new_file)

    @override
    def replace(self, name: str, source: Path) -> None:
        self._write_atomically(name, read_file_chunks(source), os.replace)

    def _write_atomically(
        self, name: str, chunks: Iterable[Chunk], commit_file: Callable[[Path, Path], None]
    ) -> int:
        """Writes `chunks` to a temporary file, commits it as `name`, and returns its size.

        `commit_file` receives the temporary and final paths. Each file call is dispatched
        separately, so that a write that timed out never continues in the background.
        """
        partial_path, size_bytes = self.path / f"{name}.{secrets.token_hex(4)}.partial", 0
        file = self._run_with_mount_check(lambda: self._open_new_file(partial_path))
        try:
            for chunk in chunks:
                size_bytes += self._run_with_timeout(functools.partial(file.write, chunk))
            self._run_with_timeout(
                lambda: _sync_and_close(file), size_bytes / SYNC_BYTES_PER_SECOND
            )
            self._run_with_mount_check(lambda: commit_file(partial_path, self.path / name))
        except BaseException:
            with contextlib.suppress(OSError):
                self._run_with_timeout(file.close)
            with contextlib.suppress(OSError):
                self.delete(partial_path.name)
            raise
        return size_bytes

    def _open_new_file(self, path: Path) -> Any:
        """Creates the directory if necessary, and opens `path` for exclusive writing."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            raise NotADirectoryError(
                errno.ENOTDIR, "The path is a file, not a directory", self.url
            ) from None
        return open(path, "xb")

    @override
    def open(self, name: str) -> Any:
        file = self._run_with_mount_check(
            lambda: (self.path / name).open("rb"), FETCH_TIMEOUT_SECONDS
        )
        return _TimeoutReader(file, self._run_with_timeout) if self._drive_root else file

    @override
    def delete(self, name: str) -> None:
        def delete_file() -> None:
            with contextlib.suppress(FileNotFoundError):
                if self._drive_root and not path.is_symlink():
                    # Drive's trash would keep the contents and count them against the quota.
                    os.truncate(path, 0)
                path.unlink()

        path = self.path / name
        self._run_with_mount_check(delete_file)

    @override
    def get_free_bytes(self) -> float:
        candidate_paths = self.path, *self.path.parents
        usage = self._run_with_mount_check(
            lambda: shutil.disk_usage(next(filter(Path.exists, candidate_paths)))
        )
        return usage.free if usage.total else math.inf  # Some mounts report no capacity.

    @override
    def get_min_save_interval(self, size_bytes: int) -> float:
        return max(60, size_bytes / DRIVE_BYTES_PER_SECOND) if self._drive_root else 1

    def _commit_new_file(self, partial_path: Path, final_path: Path) -> None:
        """Moves `partial_path` to `final_path`, or raises `FileExistsError` if that path exists."""
        try:
            if self._drive_root:
                raise OSError(errno.ENOTSUP, "Drive does not support hard links")
            os.link(partial_path, final_path)  # Unlike a rename, fails if the target exists.
        except OSError:
            if os.path.lexists(final_path):
                raise FileExistsError(errno.EEXIST, "File exists", str(final_path)) from None
            partial_path.rename(final_path)
        else:
            partial_path.unlink()
        with contextlib.suppress(OSError):  # Not every file system can fsync a directory.
            directory_descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(directory_descriptor)
            finally:
                os.close(directory_descriptor)

    def _run_with_timeout[T](self, operation: Callable[[], T], extra_seconds: float = 0) -> T:
        """Runs `operation`; on Drive, it times out after the usual timeout plus `extra_seconds`."""
        if not self._drive_root:
            return operation()
        return timeout.get_mount_executor(self._drive_root).run_with_timeout(
            operation, self._timeout_seconds + extra_seconds
        )

    def _run_with_mount_check[T](self, operation: Callable[[], T], extra_seconds: float = 0) -> T:
        """Runs `operation` as `_run_with_timeout` does, checking the Drive mount before and after.

        While Drive is unmounted, its paths appear empty and accept writes that are lost with
        the VM.
        """

        def run_checked_operation() -> T:
            self._check_drive_mounted()
            try:
                return operation()
            finally:
                self._check_drive_mounted()

        return self._run_with_timeout(run_checked_operation, extra_seconds)

    def _check_drive_mounted(self) -> None:
        """Raises `OSError` if the directory is on Google Drive and Drive is not mounted."""
        if self._drive_root and environment.is_on_unmounted_drive(self._drive_root):
            hint = f"Mount it with: {environment.MOUNT_DRIVE_SNIPPET}"
            raise OSError(errno.ENODEV, f"Google Drive is not mounted. {hint}")


def _sync_and_close(file: Any) -> None:
    with file:
        file.flush()
        os.fsync(file.fileno())


class _TimeoutReader(io.RawIOBase):
    """Performs every call on `file` through `run_with_timeout`."""

    def __init__(self, file: Any, run_with_timeout: Callable[..., Any]) -> None:
        self._file, self._run_with_timeout = file, run_with_timeout

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._run_with_timeout(lambda: self._file.seek(offset, whence))

    @override
    def readinto(self, buffer: Any) -> int:
        extra_seconds = FETCH_TIMEOUT_SECONDS + len(buffer) / DRIVE_BYTES_PER_SECOND
        return self._run_with_timeout(lambda: self._file.readinto(buffer), extra_seconds)

    @override
    def close(self) -> None:
        if not self.closed:
            super().close()
            self._run_with_timeout(self._file.close)
