"""Retries storage operations that fail with transient errors."""

import contextlib
import errno
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, override

from tpukit import environment
from tpukit.storage.base import (
    Chunk,
    DirectoryListing,
    SeekableReader,
    Storage,
    compute_size_and_checksum,
    iter_file_chunks,
)

_PERMANENT_ERRNOS = {
    errno.EACCES,
    errno.EDQUOT,
    errno.EEXIST,
    errno.EISDIR,
    errno.EINVAL,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENODEV,
    errno.ENOENT,
    errno.ENOSPC,
    errno.ENOTDIR,
    errno.ENOTSUP,
    errno.EPERM,
    errno.EROFS,
    errno.ETIME,  # The operation has already used its full timeout.
}


def call_with_retries[T](operation: Callable[[], T], retry_seconds: float | None = None) -> T:
    """Returns the result of `operation`, retrying transient errors for up to `retry_seconds`.

    Re-raises the last error of `operation` if that error is permanent or the time has elapsed.
    """
    try:  # The retry period starts at the first failure, however long the first attempt took.
        return operation()
    except OSError as error:
        retry_seconds = environment.get_retry_seconds() if retry_seconds is None else retry_seconds
        if not (retry_seconds and _is_retryable(error)):
            raise
    # Imported lazily, because this import takes a third of a CLI command's run time.
    from google.api_core.exceptions import RetryError
    from google.api_core.retry import Retry

    retry_policy = Retry(
        _is_retryable, initial=min(0.1, retry_seconds / 300), maximum=5, timeout=retry_seconds
    )
    try:
        return retry_policy(operation)()
    except RetryError as error:
        raise error.cause from None


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno not in _PERMANENT_ERRNOS


class RetryingStorage(Storage):
    """Retries every operation of `storage`, including reads, for up to `retry_seconds`."""

    def __init__(self, storage: Storage, retry_seconds: float) -> None:
        self.wrapped_storage, self.retry_seconds = storage, retry_seconds
        self.url, self.max_concurrent_transfers = storage.url, storage.max_concurrent_transfers

    @override
    def get_child(self, name: str) -> "RetryingStorage":
        return RetryingStorage(self.wrapped_storage.get_child(name), self.retry_seconds)

    @override
    def get_parent(self) -> "RetryingStorage":
        return RetryingStorage(self.wrapped_storage.get_parent(), self.retry_seconds)

    @override
    def list(self) -> DirectoryListing:
        return call_with_retries(self.wrapped_storage.list, self.retry_seconds)

    @override
    def create(self, name: str, chunks: Iterable[Chunk]) -> int:
        """Creates `name` from `chunks`, and also succeeds if an identical file already exists.

        An identical file means that an earlier attempt succeeded but its response was lost.
        """
        if iter(chunks) is chunks:
            raise TypeError("chunks must be re-iterable to allow retries. Got an iterator.")
        try:
            return call_with_retries(
                lambda: self.wrapped_storage.create(name, chunks), self.retry_seconds
            )
        except FileExistsError:
            with self.open(name) as existing_file:
                if compute_size_and_checksum(iter_file_chunks(existing_file)) != (
                    expected := compute_size_and_checksum(chunks)
                ):
                    raise
            return expected.size_bytes

    @override
    def replace(self, name: str, source: Path) -> None:
        call_with_retries(lambda: self.wrapped_storage.replace(name, source), self.retry_seconds)

    @override
    def open(self, name: str) -> Any:
        return _RetryingReader(lambda: self.wrapped_storage.open(name), self.retry_seconds)

    @override
    def read_header(self, name: str, size_bytes: int) -> bytes:
        return call_with_retries(
            lambda: self.wrapped_storage.read_header(name, size_bytes), self.retry_seconds
        )

    @override
    def delete(self, name: str) -> None:
        call_with_retries(lambda: self.wrapped_storage.delete(name), self.retry_seconds)

    @override
    def is_public(self) -> bool:
        return call_with_retries(self.wrapped_storage.is_public, self.retry_seconds)

    @override
    def get_free_bytes(self) -> float:
        return call_with_retries(self.wrapped_storage.get_free_bytes, self.retry_seconds)

    @override
    def get_min_save_interval(self, size_bytes: int) -> float:
        return self.wrapped_storage.get_min_save_interval(size_bytes)


class _RetryingReader(SeekableReader):
    """Retries a failed read for up to `retry_seconds`, reopening the file with `open_file`.

    A file handle is invalid after its file system is remounted.
    """

    _file: Any = None

    def __init__(self, open_file: Callable[[], Any], retry_seconds: float) -> None:
        self._open_file, self._retry_seconds = open_file, retry_seconds
        self._file = call_with_retries(open_file, retry_seconds)

    @override
    def readinto(self, buffer: Any) -> int:
        def attempt_read() -> int:
            try:
                self._file = self._file or self._open_file()
                self._file.seek(self._position)
                return self._file.readinto(buffer)
            except OSError:
                self._close_file()
                raise

        byte_count = call_with_retries(attempt_read, self._retry_seconds)
        self._position += byte_count
        return byte_count

    @override
    def close(self) -> None:
        self._close_file()
        super().close()

    def _close_file(self) -> None:
        """Closes the current file handle, ignoring errors from a disconnected mount."""
        file, self._file = self._file, None
        with contextlib.suppress(OSError):
            if file:
                file.close()
