"""Defines the archive member type, and the helpers that the zip and tar readers share."""

import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from tpukit.errors import DatasetError

CHUNK_BYTES = 1 << 20
MAX_PATH_LENGTH = 4096


class ArchiveMember(NamedTuple):
    """Describes one file, directory, link or special file, such as a FIFO, in an archive.

    `link_target` is relative to the parent directory of a symlink, and relative to the archive
    root for a hard link.
    """

    name: str
    member_type: Literal["file", "directory", "symlink", "hard link", "special"]
    size_bytes: int = 0
    read_chunks: Callable[[], Iterator[bytes]] = lambda: iter(())
    link_target: str = ""


def read_exactly(file: Any, size_bytes: int, chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """Yields the next `size_bytes` of `file` in chunks of `chunk_bytes`, or raises `EOFError`."""
    while size_bytes > 0:
        if not (chunk := file.read(min(size_bytes, chunk_bytes))):
            raise EOFError("Unexpected end of data")
        size_bytes -= len(chunk)
        yield chunk


def import_zstd() -> Any:
    """Returns the standard library's zstd module, or raises `DatasetError` before Python 3.14."""
    if sys.version_info < (3, 14):
        raise DatasetError(
            "The archive is compressed with zstd, which requires Python 3.14 or later.\n"
            "Recreate it as a regular zip or a .tar.gz, or decompress a .tar.zst with: zstd -d"
        )
    return importlib.import_module("compression.zstd")
