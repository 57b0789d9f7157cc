"""Reads the members of a zip archive.

`zipfile` only parses the central directory here. It lacks Deflate64, and some of its versions
decompress bzip2 and LZMA with no limit on memory.
"""

import bz2
import contextlib
import functools
import io
import itertools
import lzma
import os
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from tpukit.dataset.archive_member import (
    CHUNK_BYTES,
    MAX_PATH_LENGTH,
    ArchiveMember,
    import_zstd,
    read_exactly,
)
from tpukit.dataset.range_reader import ReadRangeFn
from tpukit.errors import DatasetError

MAX_TRAILING_BYTES = 16 << 20
_MAX_COMMENT_BYTES = 0xFFFF
_LOCAL_HEADER = struct.Struct("<4s22x2H")  # The signature, and the sizes of two variable fields.
_LOCAL_SIGNATURE, _END_SIGNATURE = b"PK\3\4", b"PK\5\6"
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
_DEFLATE64, _ZSTD = 9, 93
_UNIX_SYSTEM = 3
# Text in another code page rarely decodes to a kana beside another kana or a kanji.
_JAPANESE_PATTERN = re.compile("[ぁ-ヿ][ぁ-ヿ一-鿿]|[一-鿿][ぁ-ヿ]")


def find_archive_end(name: str, read_range: ReadRangeFn, size_bytes: int) -> int:
    """Returns the size at which `zipfile` finds the end record of `name`, despite trailing data."""
    for tail_bytes in (_MAX_COMMENT_BYTES, MAX_TRAILING_BYTES) if size_bytes else ():
        tail = read_range(start := max(0, size_bytes - tail_bytes), size_bytes)
        if (index := tail.rfind(_END_SIGNATURE)) >= 0:
            if tail[index + 5 : index + 6] == b"\0" and tail[index + 4]:  # The disk number.
                raise DatasetError(
                    f"{name} is the last part of a split zip, after its .z01 file.\n"
                    "Join the parts first: zip -s 0 LAST_PART.zip --out joined.zip"
                )
            return min(size_bytes, start + index + _MAX_COMMENT_BYTES)
    raise zipfile.BadZipFile("No end record")


def list_members(name: str, file: Any, first_block: bytes) -> list[ArchiveMember]:
    """Returns the members of the zip `name` in `file`, which begins with `first_block`."""
    entries = sorted(zipfile.ZipFile(file).infolist(), key=lambda entry: entry.header_offset)
    if first_block.startswith(_LOCAL_SIGNATURE) and entries and entries[0].header_offset:
        raise zipfile.BadZipFile("The end record belongs to a zip that is nested in this one")
    for entry, next_entry in itertools.pairwise(entries):
        if entry.header_offset + entry.compress_size >= next_entry.header_offset:
            raise zipfile.BadZipFile(f"{entry.filename} overlaps {next_entry.filename}")
    if any(entry.flag_bits & _ENCRYPTED_FLAG for entry in entries):
        raise DatasetError(f"{name} is encrypted.\nZip it again with no password.")
    members = []
    for entry, member_name in zip(entries, _decode_names(entries), strict=True):
        read_chunks = functools.partial(_read_member_chunks, name, file, entry)
        mode = entry.external_attr >> 16
        if member_name.endswith("/") or (stat.S_ISDIR(mode) and not entry.file_size):
            members.append(ArchiveMember(member_name, "directory"))
        elif stat.S_ISLNK(mode) and entry.file_size <= MAX_PATH_LENGTH:
            target = os.fsdecode(b"".join(read_chunks()))
            members.append(ArchiveMember(member_name, "symlink", link_target=target))
        else:
            members.append(ArchiveMember(member_name, "file", entry.file_size, read_chunks))
    return members


def _decode_names(entries: list[zipfile.ZipInfo]) -> Iterator[str]:
    """Yields the path of each of `entries`, with forward slashes.

    macOS and Linux write UTF-8 without declaring it, and Windows writes its local code page.
    """
    raw_names = {
        entry: entry.filename.encode("cp437")
        for entry in entries
        if not (entry.filename.isascii() or entry.flag_bits & _UTF8_FLAG)
        and entry.filename == entry.orig_filename  # Otherwise an extra field has the Unicode name.
    }
    is_japanese = _is_cp932(b"/".join(raw_names.values()))
    has_forward_slashes = any("/" in entry.filename for entry in raw_names)
    for entry in entries:
        name = entry.filename
        if raw_name := raw_names.get(entry):
            segments = map(_decode_segment, raw_name.split(b"/"))
            name = raw_name.decode("cp932") if is_japanese else "/".join(segments)
        # Some Windows programs separate directories with backslashes. But a backslash is valid in
        # a Unix name, and is the second byte of some characters in East Asian code pages.
        is_unix_name = entry.create_system == _UNIX_SYSTEM and stat.S_IFMT(
            entry.external_attr >> 16
        )
        is_literal = is_unix_name or "/" in name or (raw_name and has_forward_slashes)
        yield name if is_literal else name.replace("\\", "/")


def _is_cp932(raw_text: bytes) -> bool:
    """Returns whether `raw_text` is Japanese in the code page of Windows, and not UTF-8."""
    with contextlib.suppress(UnicodeDecodeError):
        is_utf8 = raw_text.decode(errors="ignore").encode() == raw_text
        return not is_utf8 and bool(_JAPANESE_PATTERN.search(raw_text.decode("cp932")))
    return False


def _decode_segment(raw_segment: bytes) -> str:
    """Decodes `raw_segment` as UTF-8, or else as CP437, which keeps distinct names distinct."""
    try:
        return raw_segment.decode()
    except UnicodeDecodeError:
        return raw_segment.decode("cp437")


def _read_member_chunks(name: str, file: Any, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yields the contents of `entry` in the zip `name`, and verifies their size and checksum."""
    file.seek(entry.header_offset)
    signature, *field_sizes_bytes = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    if signature != _LOCAL_SIGNATURE:
        raise zipfile.BadZipFile(f"{entry.filename} has no header")
    file.seek(sum(field_sizes_bytes), io.SEEK_CUR)
    remaining_bytes = entry.file_size
    checksum = 0
    for chunk in _decompress_member(name, file, entry):
        # The declared size has been checked against the free disk space, so it is never exceeded.
        chunk = chunk[:remaining_bytes]
        remaining_bytes -= len(chunk)
        checksum = zlib.crc32(chunk, checksum)
        yield chunk
        if not remaining_bytes:
            break
    if remaining_bytes or checksum != entry.CRC:
        raise zipfile.BadZipFile(f"Bad CRC-32 for {entry.filename}")


def _decompress_member(name: str, file: Any, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    """Returns the decompressed chunks of `entry`, whose data is next in `file`, the zip `name`."""
    read_input = functools.partial(read_exactly, file, entry.compress_size)
    # The two Deflate decoders get inputs that expand to 32 MiB at most.
    if entry.compress_type == zipfile.ZIP_STORED:
        return read_input()
    if entry.compress_type == zipfile.ZIP_DEFLATED:
        return map(zlib.decompressobj(-zlib.MAX_WBITS).decompress, read_input(32 << 10))
    if entry.compress_type == _DEFLATE64:
        import inflate64

        return map(inflate64.Inflater().inflate, read_input(1 << 10))
    if entry.compress_type == zipfile.ZIP_BZIP2:
        return _decompress_chunks(bz2.BZ2Decompressor(), read_input())
    if entry.compress_type == _ZSTD:
        return _decompress_chunks(import_zstd().ZstdDecompressor(), read_input())
    if entry.compress_type == zipfile.ZIP_LZMA:
        # A .lzma header is the 5 bytes of properties, and a size that is unknown here.
        header = file.read(9)[4:] + b"\xff" * 8
        chunks = itertools.chain([header], read_exactly(file, entry.compress_size - 9))
        return _decompress_chunks(lzma.LZMADecompressor(lzma.FORMAT_ALONE), chunks)
    raise DatasetError(
        f"{name} compresses {entry.filename} with the unsupported method {entry.compress_type}.\n"
        "Recreate the archive with Deflate, which is the default method."
    )


def _decompress_chunks(decompressor: Any, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields the output of `decompressor` for `chunks`, in chunks of at most `CHUNK_BYTES`."""
    for chunk in chunks:
        yield decompressor.decompress(chunk, CHUNK_BYTES)
        while not (decompressor.needs_input or decompressor.eof):
            yield decompressor.decompress(b"", CHUNK_BYTES)
