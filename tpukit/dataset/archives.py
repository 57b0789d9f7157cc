"""Detects the format of an archive, and reads the members of a tar."""

import bz2
import contextlib
import gzip
import lzma
import posixpath
import re
import struct
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from tpukit.console import log_warning
from tpukit.dataset import range_reader, zip_reader
from tpukit.dataset.archive_member import CHUNK_BYTES, ArchiveMember, import_zstd, read_exactly
from tpukit.errors import DatasetError

# `tarfile` holds a member's headers in memory. These are the limits for one member and on average.
MAX_HEADER_BYTES, MAX_MEAN_HEADER_BYTES = 8 << 20, 16 << 10
MAX_TRAILER_BYTES = 64 << 20  # How much is read after a tar's end marker.

_CORRUPT_ARCHIVE_ERRORS: tuple[type[Exception], ...] = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    NotImplementedError,
    OSError,
    RecursionError,
    ValueError,
)
if sys.version_info >= (3, 14):
    _CORRUPT_ARCHIVE_ERRORS += (import_zstd().ZstdError,)

_STREAM_OPENERS_BY_MAGIC: dict[tuple[bytes, ...], Callable[[Any], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    (b"BZh",): bz2.open,
    (b"\xfd7zXZ", b"\x5d\0\0"): lzma.open,
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): lambda file: import_zstd().open(file),
}
_GNU_DIRECTORY_TYPE, _GNU_VOLUME_LABEL_TYPE = b"D", b"V"


class ArchiveReader:
    """Reads the zip or tar archive `name` of `size_bytes` through `read_range`.

    `members` yields the members in storage order. Of a zip, it yields only those whose names match
    the regular expression `zip_member_pattern`.
    """

    def __init__(
        self,
        name: str,
        read_range: range_reader.ReadRangeFn,
        size_bytes: int,
        zip_member_pattern: str = "",
    ) -> None:
        self.name, self.size_bytes, self._read_range = name, size_bytes, read_range
        first_block = read_range(0, min(size_bytes, tarfile.BLOCKSIZE)) if size_bytes else b""
        # A zip is recognized last: it may have any prefix, and a tar may end with an .npz member.
        open_stream = _find_tar_stream_opener(first_block)
        self.is_zip = open_stream is None
        if open_stream:
            self.file = range_reader.open_ranges(read_range, size_bytes)
            self.members = self._iterate_tar_members(open_stream)
            return
        with translate_archive_errors(name):
            end_offset = zip_reader.find_archive_end(name, read_range, size_bytes)
            self.file = range_reader.open_ranges(read_range, end_offset)
            members = zip_reader.list_members(name, self.file, first_block)
        self.members = (member for member in members if re.search(zip_member_pattern, member.name))

    def create_second_reader(self) -> "ArchiveReader":
        """Returns an independent reader of the same archive, which starts at the first member."""
        return ArchiveReader(self.name, self._read_range, self.size_bytes)

    def _iterate_tar_members(self, open_stream: Callable[[Any], Any]) -> Iterator[ArchiveMember]:
        """Yields the members of the tar in `open_stream(file)`, and verifies that it's complete."""
        with translate_archive_errors(self.name), open_stream(self.file) as stream:
            header_stream: Any = _HeaderStream(stream)
            tar_file: Any = tarfile.TarFile(fileobj=header_stream)
            sizes_by_name_hash: dict[int, int] = {}  # The names themselves may be very long.
            while header := tar_file.next():
                tar_file.members.clear()  # `tarfile` would keep every header in memory.
                # An incremental GNU archive has timestamps where `tarfile` reads a name prefix.
                if header_stream.last_block[257:265] == tarfile.GNU_MAGIC:
                    timestamp = header_stream.last_block[345:].partition(b"\0")[0].decode("latin1")
                    header.name = header.name.removeprefix(timestamp and f"{timestamp}/")
                header_stream.raise_limit()
                if header.islnk():  # A hard link is extracted as a copy of its target.
                    target = posixpath.normpath(header.linkname)
                    is_self_link = target == posixpath.normpath(header.name)
                    header.size = 0 if is_self_link else sizes_by_name_hash.get(hash(target), 0)
                if header.size:
                    sizes_by_name_hash[hash(posixpath.normpath(header.name))] = header.size
                yield _describe_tar_member(stream, header)
            # `tarfile` treats truncation or an invalid header as the end of the archive. A
            # compressed stream needs no end marker, because its checksum shows that it's complete.
            is_cut_off = stream is self.file and len(header_stream.last_block) < tarfile.BLOCKSIZE
            if is_cut_off or header_stream.last_block.strip(b"\0"):
                raise EOFError("No valid end-of-archive marker")
            self._read_tar_trailer(stream)

    def _read_tar_trailer(self, stream: Any) -> None:
        """Reads `stream` past the end marker, so that the decompressor verifies its checksum."""
        has_ignored_members = False
        try:
            for _ in range(MAX_TRAILER_BYTES // CHUNK_BYTES):
                has_ignored_members |= b"\0ustar" in stream.read(CHUNK_BYTES)
        except gzip.BadGzipFile as error:
            if not str(error).startswith("Not a gzipped file"):  # Bytes after a valid stream.
                raise
        if has_ignored_members:
            log_warning(
                f"{self.name} has more members after its end marker, which are not extracted. "
                "If it is a concatenation of archives, extract it with: tar --ignore-zeros"
            )


class _HeaderStream:
    """Wraps a tar's `stream`, to limit the size of headers and to expose the `last_block` read."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._remaining_bytes = MAX_HEADER_BYTES
        self.seek, self.tell = stream.seek, stream.tell
        self.last_block = b""

    def read(self, size_bytes: int) -> bytes:
        """Returns the next `size_bytes`, or raises `tarfile.TarError` if they exceed the limit."""
        if not 0 <= size_bytes <= self._remaining_bytes:
            raise tarfile.TarError("A member's header is too large")
        self._remaining_bytes -= size_bytes
        self.last_block = self._stream.read(size_bytes)
        return self.last_block

    def raise_limit(self) -> None:
        """Allows for the headers of one more member."""
        self._remaining_bytes = min(self._remaining_bytes + MAX_MEAN_HEADER_BYTES, MAX_HEADER_BYTES)


def _find_tar_stream_opener(first_block: bytes) -> Callable[[Any], Any] | None:
    """Returns the function that opens a tar that begins with `first_block`, or None for no tar."""
    with contextlib.suppress(tarfile.HeaderError):
        tarfile.TarInfo.frombuf(first_block, "utf-8", "surrogateescape")
        return contextlib.nullcontext
    openers = _STREAM_OPENERS_BY_MAGIC.items()
    return next((opener for magic, opener in openers if first_block.startswith(magic)), None)


def _describe_tar_member(stream: Any, header: Any) -> ArchiveMember:
    """Returns the member that `header` describes, whose contents are next in `stream`."""

    def read_chunks() -> Iterator[bytes]:
        position = 0
        extents = [(0, header.size)] if header.sparse is None else header.sparse
        for offset, size_bytes in [*extents, (header.size, 0)]:
            if not size_bytes and offset < position:
                continue  # An unused slot of a sparse file's map.
            if not position <= offset <= offset + size_bytes <= header.size:
                raise tarfile.TarError(f"{header.name} has an invalid sparse map")
            for start in range(position, offset, CHUNK_BYTES):
                yield bytes(min(CHUNK_BYTES, offset - start))
            yield from read_exactly(stream, size_bytes)
            position = offset + size_bytes

    if header.size < 0:
        raise tarfile.TarError(f"{header.name} has a negative size")
    if header.isdir() or header.type == _GNU_DIRECTORY_TYPE:
        return ArchiveMember(header.name, "directory", header.size)
    if header.issym():
        return ArchiveMember(header.name, "symlink", link_target=header.linkname)
    if header.islnk():
        return ArchiveMember(header.name, "hard link", header.size, link_target=header.linkname)
    if header.isdev() or header.type == _GNU_VOLUME_LABEL_TYPE:
        return ArchiveMember(header.name, "special", header.size)
    return ArchiveMember(header.name, "file", header.size, read_chunks)


@contextlib.contextmanager
def translate_archive_errors(name: str) -> Iterator[None]:
    """Converts an error from parsing or decompressing the archive `name` to `DatasetError`."""
    try:
        yield
    except _CORRUPT_ARCHIVE_ERRORS as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise DatasetError(
            f"{name} is truncated or corrupt, or is not a zip or tar archive ({cause}).\n"
            "Wait until its upload has finished, or upload it again. The supported formats "
            "are zip and tar (uncompressed, gz, bz2, xz or zst)."
        ) from error
    except MemoryError as error:
        raise DatasetError(
            f"Decompressing {name} requires more memory than is available.\n"
            "Recreate the archive with a lower compression level."
        ) from error
