"""Compares extraction with `unzip` and `tar`, on archives that the real programs create."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import tpukit
from tests.dataset.helpers import read_directory_tree
from tests.dataset.test_archives import build_archive
from tpukit import TpukitError
from tpukit.dataset import archive_links, local_cache, local_files

FILES = {
    "data/cat/1.jpg": os.urandom(40_000) * 5,  # Only Deflate64 has matches at this distance.
    "data/rosé [1]/花.txt": b"text " * 1000,
    "data/scans.zarr/.zarray": b"{}",
    "data/.cache/__pycache__/a": b"a",
    "data/back\\slash": b"b",
    "data/empty": b"",
    f"data/{'long' * 40}/{'name' * 40}": b"long",
}
ZSTD_MARK = pytest.mark.skipif(sys.version_info < (3, 14), reason="zstd requires Python 3.14")


def run_shell(command, directory):
    """Runs `command` in `directory`, or skips the test if one of its programs is missing."""
    for program in {"zip", "unzip", "7zz", "zstd", "xz", "bzip2"} & set(command.split()):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    if "tar " in command and b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("GNU tar is not installed")
    Path(directory).mkdir(exist_ok=True)
    environ = os.environ | {"LC_ALL": "C.UTF-8"}
    subprocess.run(command, shell=True, cwd=directory, env=environ, check=True)


def extract_bytes(data):
    Path("archive").write_bytes(data)
    return read_directory_tree(tpukit.prepare_dataset("archive", extract=True))


@pytest.fixture
def source_directory(write_files):
    directory = write_files(FILES, "source")
    (directory / "data/no images").mkdir()
    (directory / "data/link.jpg").symlink_to("cat/1.jpg")
    os.link(directory / "data/cat/1.jpg", directory / "data/cat/2.jpg")
    with open(directory / "data/sparse", "wb") as file:
        for offset in range(100_000, 700_000, 100_000):
            file.seek(offset)
            file.write(b"x")
        file.truncate(800_000)
    return directory


@pytest.mark.parametrize(
    "command",
    [
        "zip -qry a.zip data",
        "zip -qr -0 -fz a.zip data",
        "zip -qr -Z bzip2 a.zip data",
        "zip -qr - data | cat > a.zip",
        "zip -qr -s 10m a.zip data",
        "zip -qr b.zip data && (echo '#!/bin/sh'; cat b.zip) > a.zip",
        "zip -qr b.zip data && (echo '#!/bin/sh'; cat b.zip) > a.zip && zip -qA a.zip",
        "zip -qr a.zip data && echo trailer >> a.zip",
        "7zz a -bso0 -tzip a.zip data",
        "7zz a -bso0 -tzip -mm=Deflate64 a.zip data",
    ],
)
def test_zip_is_extracted_like_unzip(source_directory, command):
    run_shell(command, source_directory)
    run_shell("unzip -q ../source/a.zip || [ $? = 1 ]", "expected")  # 1 is a warning.
    expected = read_directory_tree("expected")
    assert FILES.items() <= expected.items()
    assert extract_bytes((source_directory / "a.zip").read_bytes()) == expected


@pytest.mark.parametrize("method", ["LZMA", "LZMA:eos=off"])
def test_lzma_zip_is_extracted_like_7zip(source_directory, method):
    run_shell(f"7zz a -bso0 -tzip -mm={method} a.zip data", source_directory)
    run_shell("7zz x -bso0 ../source/a.zip", "expected")
    assert extract_bytes(Path("source/a.zip").read_bytes()) == read_directory_tree("expected")


@pytest.mark.parametrize(
    "command",
    [
        "tar cf ../a . && mv ../a a",
        "find data | tar czf a -T -",
        "find data | tar czf a --hard-dereference -T -",
        "tar cSf a --format=gnu --label=volume data",
        "tar cSf a --format=posix data",
        "tar cf a --listed-incremental=snapshot data",
        "tar cf a data && echo new > data/empty && tar rf a data/empty",
        "tar cf a data && echo trailer >> a",
        "tar czf a data && echo trailer >> a",
        "tar c data | bzip2 > a",
        "tar c data | xz -0 > a",
        pytest.param("tar c data | zstd -q > a", marks=ZSTD_MARK),
        "7zz a -bso0 -ttar a.tar data && mv a.tar a",
    ],
)
def test_tar_is_extracted_like_gnu_tar(source_directory, command):
    run_shell(command, source_directory)
    # gzip reports trailing bytes as a failure, after tar has extracted everything.
    run_shell("tar xf ../source/a || true", "expected")
    expected = read_directory_tree("expected")
    assert FILES.keys() <= expected.keys()
    assert extract_bytes((source_directory / "a").read_bytes()) == expected


@ZSTD_MARK
def test_zstd_zip_is_extracted():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("a", data := b"abc" * 1_000_000)
    assert extract_bytes(buffer.getvalue()) == {"a": data}


def test_legacy_lzma_tar_is_extracted():
    data = lzma.compress(build_archive({"a": b"a"}, "tar"), lzma.FORMAT_ALONE)
    assert extract_bytes(data) == {"a": b"a"}


def test_root_entry_and_long_trailer_are_ignored():
    assert extract_bytes(build_archive({"": None, "a/b": b"1"}) + bytes(200_000)) == {"a/b": b"1"}


def test_truncated_zip_is_not_mistaken_for_nested_zip():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.npz", build_archive({"x.npy": b"x"}))
    with pytest.raises(TpukitError, match="is truncated"):
        extract_bytes(buffer.getvalue()[:-30])


def test_split_zip_error_gives_join_command(source_directory):
    run_shell("zip -qr -0 -s 64k a.zip data", source_directory)
    with pytest.raises(TpukitError, match="zip -s 0"):
        tpukit.prepare_dataset("source/a.zip", extract=True)


def test_concatenated_tar_warns_of_ignored_members(read_stderr):
    data = build_archive({"a": b"a"}, "tar") + build_archive({"b": b"b"}, "tar")
    assert extract_bytes(data) == {"a": b"a"}
    assert "--ignore-zeros" in read_stderr()


def test_tar_with_corrupt_header_or_checksum_is_rejected():
    data = build_archive({"a": b"a", "b": b"b"}, "tar")
    for corrupt_data in data[:1024] + b"!" + data[1025:], gzip.compress(data)[:-8] + bytes(8):
        with pytest.raises(TpukitError, match="corrupt"):
            extract_bytes(corrupt_data)


@pytest.mark.parametrize(
    ("names", "encoding", "is_decoded"),
    [
        (["ソファ/1.jpg", "ソース/1.jpg", "表.csv"], "cp932", True),
        (["ソファ\\1.jpg", "ソース\\1.jpg"], "cp932", True),
        (["gâteau\\1.jpg", "café\\1.jpg"], "cp437", True),
        (["許功/1.jpg", "許蓋/1.jpg", "功.csv"], "big5", False),
    ],
)
def test_code_page_names_keep_their_directories(names, encoding, is_decoded):
    raw_names = {chr(65 + i) * len(n.encode(encoding)): n for i, n in enumerate(names)}
    data = build_archive(dict.fromkeys(raw_names, b"1"))
    for placeholder, name in raw_names.items():
        data = data.replace(placeholder.encode(), name.encode(encoding))
    expected = {
        name.replace("\\", "/") if is_decoded else name.encode(encoding).decode("cp437")
        for name in names
    }
    assert extract_bytes(data).keys() == expected


def test_missing_part_of_drive_download_is_named(write_files):
    stem = "pets-20270108T004600Z-1"
    write_files({f"{stem}-00{n}.zip": build_archive({str(n): b"x"}) for n in (2, 4)}, "parts")
    with pytest.raises(TpukitError, match=f"lacks {stem}-001.zip, {stem}-003.zip"):
        tpukit.prepare_dataset("parts/*.zip", extract=True)
    assert os.listdir(tpukit.prepare_dataset(f"parts/{stem}-002.zip", extract=True)) == ["2"]


@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_symlinks_resolve_through_directories_and_dangling_ones_are_skipped(
    archive_format, read_stderr
):
    members = {"a/b/x": b"x", "a/y": b"y", "b": "a/b", "via": "b/x", "up": "b/../y"}
    members |= {"c/dangling": "missing", "loop1": "loop2", "loop2": "loop1"}
    members |= {"p/q": "../q", "p/1": b"1", "q/p": "../p"}
    assert extract_bytes(build_archive(members, archive_format)) == {
        **dict.fromkeys(["a/b/x", "b/x", "via"], b"x"),
        **dict.fromkeys(["a/y", "up"], b"y"),
        **dict.fromkeys(["p/1", "q/p/1"], b"1"),
        **dict.fromkeys(["c", "p/q"]),
    }
    assert "3 symlinks with no target" in read_stderr()


def test_symlink_resolution_cost_is_linear():
    def count_trace_events(link_count):
        files = {f"real/{index}/x" for index in range(link_count)}
        links = {f"links/{index}": f"../real/{index}" for index in range(link_count)}
        events, previous_profiler = [], sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            copies = list(archive_links.LinkResolver(files, [], links).iterate_copies())
        finally:
            sys.setprofile(previous_profiler)
        assert len(copies) == 2 * link_count
        return len(events)

    assert count_trace_events(1000) < 11 * count_trace_events(100)


def test_symlink_bomb_is_rejected_before_any_copy(monkeypatch):
    members = {f"{level}/{name}": f"../{level + 1}" for level in range(30) for name in "ab"}
    monkeypatch.setattr(local_files, "MAX_FILES", 10_000)
    monkeypatch.setattr("tpukit.dataset.extract.read_file_chunks", pytest.fail)
    with pytest.raises(TpukitError, match="over 10,000 files"):
        extract_bytes(build_archive(members | {"30/x": b"x"}))


def build_zip_with_understated_size():
    """Returns a bzip2 zip whose member expands to 64 MiB, and declares 10 bytes."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a", bytes(64 << 20))
    data = bytearray(buffer.getvalue())
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 10)
    return data


def build_zip_with_overlapping_members():
    data = bytearray(build_archive({"a": b"x", "b": b"x"}))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 42, 0)
    return data


def build_tar_with_size(name, member_type, size_bytes):
    """Returns a tar.bz2 of one header that declares `size_bytes`, and 256 MiB of zeros."""
    header = tarfile.TarInfo(name)
    header.type, header.size = member_type, size_bytes
    return bz2.compress(header.tobuf(tarfile.GNU_FORMAT)) + bz2.compress(bytes(1 << 20)) * 256


@pytest.mark.parametrize(
    ("build_bomb", "message"),
    [
        (build_zip_with_understated_size, "Bad CRC"),
        (build_zip_with_overlapping_members, "a overlaps b"),
        (lambda: build_tar_with_size("a", tarfile.GNUTYPE_LONGNAME, 200 << 20), "too large"),
        (lambda: build_tar_with_size("a", tarfile.XHDTYPE, 200 << 20), "too large"),
        (lambda: build_tar_with_size(".DS_Store", tarfile.REGTYPE, 1 << 60), "don't fit"),
    ],
)
def test_decompression_bomb_is_rejected_in_bounded_memory(build_bomb, message):
    data = build_bomb()
    tracemalloc.start()
    try:
        with pytest.raises(TpukitError, match=message):
            extract_bytes(data)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


def build_tar_headers(count, size_bytes=0, **fields):
    """Returns `count` tar members of `size_bytes` zeros each, without an end marker."""
    members = []
    for index in range(count):
        header = tarfile.TarInfo(f"{index}")
        header.size = size_bytes
        for name, value in fields.items():
            setattr(header, name, value)
        members.append(header.tobuf() + bytes(size_bytes))
    return b"".join(members)


def build_deeply_nested_archive(archive_format):
    return build_archive({f"{i}/{'d/' * 49}x": b"" for i in range(200)}, archive_format)


RANDOM_MEMBER = build_archive({"random": os.urandom(2 << 20)}, "tar")[: 512 + (2 << 20)]
OVERSIZED_ARCHIVES = {
    "many members": lambda: gzip.compress(build_tar_headers(5001)),
    "many members, uncompressed": lambda: build_tar_headers(5001) + bytes(1024),
    "many members after real data": lambda: gzip.compress(RANDOM_MEMBER + build_tar_headers(5001)),
    "many bytes": lambda: gzip.compress(build_tar_headers(220, 1 << 18), 1),
    "many hard links": lambda: gzip.compress(
        RANDOM_MEMBER + build_tar_headers(50, type=tarfile.LNKTYPE, linkname="random")
    ),
    "unlisted directories in a tar": lambda: build_deeply_nested_archive("tar.gz"),
    "unlisted directories in a zip": lambda: build_deeply_nested_archive("zip"),
}


@pytest.mark.parametrize("name", OVERSIZED_ARCHIVES)
def test_oversized_archive_is_rejected_before_much_is_written(name, monkeypatch):
    def record_write(self, file_name, *args, write_file=local_cache.TemporaryCopy.write_file):
        write_file(self, file_name, *args)
        written_sizes_bytes.append(self.files[file_name][0])

    written_sizes_bytes = []
    monkeypatch.setattr(local_cache.TemporaryCopy, "write_file", record_write)
    monkeypatch.setattr(local_files, "MAX_FILES", 5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50e6))
    with pytest.raises(TpukitError, match=r"don't fit|over 5,000 files"):
        extract_bytes(OVERSIZED_ARCHIVES[name]())
    assert len(written_sizes_bytes) < 50
    assert sum(written_sizes_bytes) < 5e6
    assert not any(path.is_file() for path in local_cache.get_cache_directory().rglob("*"))


def test_tar_that_nearly_reaches_the_limits_is_extracted(monkeypatch):
    monkeypatch.setattr(local_files, "MAX_FILES", 100)
    expected = dict.fromkeys(map(str, range(100)), bytes(512))
    assert extract_bytes(gzip.compress(build_tar_headers(100, 512))) == expected
