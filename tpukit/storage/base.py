"""Defines the storage interface that a checkpoint store requires."""

import contextlib
import errno
import functools
import io
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, override

import google_crc32c
import numpy as np

Chunk = Any  # Bytes or a flat uint8 array: google-crc32c 1.8 does not accept a memoryview.

CHUNK_BYTES = 4 << 20


class DirectoryListing(NamedTuple):
    """Lists the files and subdirectories of one directory."""

    file_sizes: dict[str, int]  # Maps each file name to its size in bytes.
    directories: list[str]


class Storage(ABC):
    """Provides access to one directory, and reports every failure as an `OSError`."""

    url: str
    max_concurrent_transfers = 1  # More concurrent transfers do not improve throughput.

    @abstractmethod
    def get_child(self, name: str) -> "Storage":
        """Returns the storage for the subdirectory `name`."""

    @abstractmethod
    def get_parent(self) -> "Storage":
        """Returns the storage for the parent directory."""

    @abstractmethod
    def list(self) -> DirectoryListing:
        """Returns the listing, which is empty only for a directory known to be empty or missing."""

    @abstractmethod
    def create(self, name: str, chunks: Iterable[Chunk]) -> int:
        """Atomically creates the file `name` from `chunks`, and returns its size in bytes.

        Raises `FileExistsError` instead of replacing an existing file.
        """

    @abstractmethod
    def replace(self, name: str, source: Path) -> None:
        """Atomically creates or replaces the file `name` with a copy of the local file `source`."""

    @abstractmethod
    def open(self, name: str) -> Any:
        """Opens `name` as a seekable binary file on this machine, which the caller must close."""

    def read_header(self, name: str, size_bytes: int) -> bytes:
        """Returns up to `size_bytes` from the start of `name`, without fetching the rest."""
        with self.open(name) as file:
            return file.read(size_bytes)

    @abstractmethod
    def delete(self, name: str) -> None:
        """Deletes the file `name`, if it exists."""

    def is_public(self) -> bool:
        """Returns whether anyone can list this directory without credentials."""
        return False

    def get_free_bytes(self) -> float:
        """Returns the free space in bytes, or infinity if unknown."""
        return math.inf

    @abstractmethod
    def get_min_save_interval(self, size_bytes: int) -> float:
        """Returns the minimum seconds between automatic saves of `size_bytes`."""


class SeekableReader(io.RawIOBase):
    """Tracks the `_position` of a read-only file, whose subclass reads from that position."""

    _position = 0
    _size_bytes: int  # Required only for a seek from the end.

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self._position if whence == io.SEEK_CUR else self._size_bytes
        if offset < 0:
            raise OSError("The file is too short")
        self._position = offset
        return offset


class SizeAndChecksum(NamedTuple):
    """Holds the size and CRC32C of a file's contents."""

    size_bytes: int = 0
    crc32c: int = 0

    def with_chunk(self, chunk: Chunk) -> "SizeAndChecksum":
        """Returns the size and checksum after appending `chunk`."""
        return SizeAndChecksum(
            self.size_bytes + len(chunk), google_crc32c.extend(self.crc32c, chunk)
        )


class ChunkIterable:
    """Calls `chunk_factory` on every iteration, so that a failed write can be retried.

    `size_and_checksum` covers the chunks yielded by the most recent iteration.
    """

    def __init__(self, chunk_factory: Callable[[], Iterable[Chunk]]) -> None:
        self._chunk_factory, self.size_and_checksum = chunk_factory, SizeAndChecksum()

    def __iter__(self) -> Iterator[Chunk]:
        self.size_and_checksum = SizeAndChecksum()
        for chunk in self._chunk_factory():
            self.size_and_checksum = self.size_and_checksum.with_chunk(chunk)
            yield chunk


def compute_size_and_checksum(chunks: Iterable[Chunk]) -> SizeAndChecksum:
    """Returns the total size and CRC32C of `chunks`."""
    return functools.reduce(SizeAndChecksum.with_chunk, chunks, SizeAndChecksum())


def iter_file_chunks(file: Any) -> Iterator[Chunk]:
    """Yields the contents of `file` from offset 0, in chunks that fit in the CPU cache."""
    file.seek(0)
    while byte_count := file.readinto(buffer := np.empty(CHUNK_BYTES // 4, np.uint8)):
        yield buffer[:byte_count]


def read_file_chunks(path: str | Path) -> Iterator[Chunk]:
    """Yields the contents of the local file `path`, in chunks that fit in the CPU cache."""
    with open(path, "rb") as file:
        yield from iter_file_chunks(file)


@contextlib.contextmanager
def open_temporary_file(max_memory_bytes: int) -> Iterator[Any]:
    """Yields a temporary file without a name, and closes the file only if the block raises.

    The contents move from memory to disk when they exceed `max_memory_bytes`.
    """
    file = tempfile.SpooledTemporaryFile(max_memory_bytes)  # noqa: SIM115
    try:
        yield file
    except BaseException as error:
        with contextlib.suppress(OSError):
            file.close()
        # The store would respond to ENOSPC by evicting checkpoints from the bucket.
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            message = f"{tempfile.gettempdir()} is full. Free some space there, or set TMPDIR"
            raise OSError(errno.ENODEV, message) from None
        raise
