"""Tests extraction of real-world archive formats and rejection of invalid archives."""

import io
import os
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpukit
from tests.dataset.helpers import read_directory_tree, upload_object
from tpukit import TpukitError, cli
from tpukit.dataset import extract, local_files, range_reader

FILES = {"daisy/1.jpg": b"d1", "rose é [1]/1.jpg": os.urandom(3000), "tulip": None, "none": b""}
FILES["scans/.zarray"] = b"{}"
ARCHIVE_FORMATS = "zip", "tar", "tar.gz", "tar.bz2", "tar.xz"


def build_archive(files, archive_format="zip"):
    """Returns an archive of `files`, where `None` is a directory and a string is a symlink."""
    buffer = io.BytesIO()
    if archive_format == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in files.items():
                header = zipfile.ZipInfo(name + "/" * (data is None))
                header.external_attr = (stat.S_IFLNK << 16) * isinstance(data, str)
                archive.writestr(header, data or b"", zipfile.ZIP_DEFLATED)
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode=f"w:{archive_format[4:]}") as archive:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            if isinstance(data, bytes):
                header.size = len(data)
            else:
                header.type, header.linkname = (
                    tarfile.SYMTYPE if data else tarfile.DIRTYPE,
                    data or "",
                )
            archive.addfile(header, io.BytesIO(data) if header.size else None)
    return buffer.getvalue()


@pytest.fixture
def extract_archive(write_files):
    def write_and_extract(data, name="My flowers.zip", **kwargs):
        path = write_files({name: data}, "drive/MyDrive") / name
        return tpukit.prepare_dataset(path, extract=True, **kwargs)

    return write_and_extract


@pytest.fixture
def assert_rejected(extract_archive, working_directory):
    def check_rejection(data, expected_message):
        with pytest.raises(TpukitError, match=expected_message):
            extract_archive(data)
        assert [path.name for path in working_directory.rglob("*") if path.is_file()] == [
            "My flowers.zip"
        ]

    return check_rejection


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
def test_each_format_is_extracted_and_second_call_reads_nothing(
    extract_archive, archive_format, monkeypatch, small_ranges
):
    assert (
        read_directory_tree(
            output_directory := extract_archive(
                build_archive(FILES, archive_format), f"a.{archive_format}"
            )
        )
        == FILES
    )
    assert os.path.isfile(tpukit.prepare_dataset(f"drive/MyDrive/a.{archive_format}"))
    monkeypatch.setattr(os, "pread", pytest.fail)
    assert (
        tpukit.prepare_dataset(f"drive/MyDrive/a.{archive_format}", extract=True)
        == output_directory
    )


def test_new_archive_or_modified_output_is_extracted_again(extract_archive):
    first_directory = extract_archive(build_archive(FILES))
    os.renames(f"{first_directory}/daisy/1.jpg", f"{first_directory}/val/1.jpg")
    assert (
        read_directory_tree(tpukit.prepare_dataset("drive/MyDrive/My flowers.zip", extract=True))
        == FILES
    )
    assert read_directory_tree(extract_archive(build_archive({"a": b"a"}))) == {"a": b"a"}
    assert Path(first_directory, "val/1.jpg").exists()


@pytest.mark.parametrize("encoding", [None, "gzip"])
def test_archive_is_extracted_from_bucket_and_staged_to_bucket(
    gcs, bucket, read_bucket_files, encoding, capsys
):
    url = upload_object(bucket, "a[1].tgz", build_archive(FILES, "tar.gz"), encoding)
    assert read_directory_tree(tpukit.prepare_dataset(url, extract=True)) == FILES
    assert cli.main(["stage", url, "--extract", "--bucket", bucket]) == 0
    staged_url = capsys.readouterr().out.strip()
    assert read_bucket_files(staged_url) == {
        name + "/" * (data is None): data or b"" for name, data in FILES.items()
    }
    gcs.requests.clear()
    assert tpukit.prepare_dataset(url, bucket, force=True, extract=True) == staged_url
    assert not any("alt=media" in path or method != "GET" for method, path, _ in gcs.requests)


def build_zip_without_encoding_flag(name, encoding):
    """Returns a zip whose only member `name` uses `encoding` without declaring that encoding."""
    encoded_name = name.encode(encoding)
    return build_archive({"x" * len(encoded_name): b"1"}).replace(
        b"x" * len(encoded_name), encoded_name
    )


def test_windows_and_macos_names_are_decoded_and_metadata_is_skipped(extract_archive):
    assert read_directory_tree(
        extract_archive(build_zip_without_encoding_flag("été\\café.jpg", "cp437"))
    ) == {"été/café.jpg": b"1"}
    assert read_directory_tree(
        extract_archive(build_zip_without_encoding_flag("été/花.jpg", "utf-8"))
    ) == {"été/花.jpg": b"1"}
    os_metadata_files = dict.fromkeys(
        ["__MACOSX/daisy/._1.jpg", "daisy/.DS_Store", "./._none"], b"x"
    )
    for archive_format in ARCHIVE_FORMATS[:2]:
        assert (
            read_directory_tree(
                extract_archive(
                    build_archive(FILES | os_metadata_files | {".": None}, archive_format)
                )
            )
            == FILES
        )


def test_multipart_streamed_zip64_download_from_drive_is_merged(write_files):
    for index in 1, 2:
        chunks = []
        pipe = SimpleNamespace(
            write=lambda data, output=chunks: output.append(data) or len(data), flush=int
        )
        with (
            zipfile.ZipFile(pipe, "w") as archive,
            archive.open(f"pets/{index}", "w", force_zip64=True) as file,
        ):
            file.write(b"x")
        write_files({f"pets-00{index}.zip": b"".join(chunks)}, "downloads")
    merged_directory = tpukit.prepare_dataset("downloads/pets-*.zip", extract=True)
    assert read_directory_tree(merged_directory) == {"pets/1": b"x", "pets/2": b"x"}
    directories = tpukit.prepare_dataset(tpukit.list_files("downloads"), extract=True)
    assert list(map(read_directory_tree, directories)) == [{"pets/1": b"x"}, {"pets/2": b"x"}]
    shutil.copy("downloads/pets-001.zip", "downloads/pets-003.zip")
    with pytest.raises(TpukitError, match="Two archives"):
        tpukit.prepare_dataset("downloads/pets-*.zip", extract=True)


def test_tar_that_ends_with_zip_is_detected_as_tar(extract_archive):
    files = {"a.npz": build_archive({"x.npy": b"x"})}
    assert read_directory_tree(extract_archive(build_archive(files, "tar"))) == files


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS[:2])
def test_symlinks_are_extracted_as_copies(extract_archive, archive_format):
    links = {"val": "a", "a/z": "y", "a/y": "x", "a/up": "..", "a/x": b"x", "a/empty": None}
    output_directory = extract_archive(build_archive(links, archive_format))
    expected = {"x": b"x", "y": b"x", "z": b"x", "empty": None}
    assert read_directory_tree(output_directory) == {
        f"{parent}/{name}": data for parent in ("a", "val") for name, data in expected.items()
    }
    assert not any(path.is_symlink() for path in Path(output_directory).rglob("*"))


def test_hard_link_is_extracted_as_independent_file(write_files, extract_archive):
    os.link(write_files({"a/x": b"x"}) / "a/x", "flowers/a/y")
    output_directory = extract_archive(
        Path(shutil.make_archive("archive", "gztar", "flowers")).read_bytes()
    )
    Path(output_directory, "a/x").write_bytes(b"!")
    assert read_directory_tree(output_directory) == {"a/x": b"!", "a/y": b"x"}


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS[:2])
@pytest.mark.parametrize(
    "member",
    [
        {"../x": b"x"},
        {"a/../../x": b"x"},
        {"/x": b"x"},
        {"C:/x": b"x"},
        {"x": "../.."},
        {"x": "/a"},
    ],
)
def test_member_outside_output_directory_is_rejected(assert_rejected, archive_format, member):
    assert_rejected(build_archive(FILES | member, archive_format), "points outside")


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
def test_truncated_archive_is_rejected(assert_rejected, archive_format):
    archive_data = build_archive({"a": b"a", "b": os.urandom(3000)}, archive_format)
    for size_bytes in (
        0,
        3,
        1024,
        1100,
        2000,
        *[len(archive_data) - 3] * (archive_format != "tar"),
    ):
        assert_rejected(archive_data[:size_bytes], "is truncated")


def test_invalid_or_oversized_archives_are_rejected(assert_rejected, monkeypatch):
    def build_modified_zip(offset, value):
        data = bytearray(build_archive({"a": b"a"}))
        data[data.index(b"PK\1\2") + offset] = value
        return bytes(data)

    assert_rejected(build_modified_zip(8, 1), "encrypted")
    assert_rejected(build_modified_zip(10, 98), "unsupported method 98")
    assert_rejected(build_modified_zip(16, 0), "or corrupt")
    assert_rejected(b"<html>Sign in</html>" * 99, "not a zip or tar")
    assert_rejected(build_archive({"..\\x": b"x"}), "points outside")
    assert_rejected(build_archive({".DS_Store": b"x"}), "contains no files")
    assert_rejected(build_archive({"a": b"x", "a/b": b"x"}), "a file and a directory")
    assert_rejected(build_archive({"a" * 300: b"x"}), "too long")
    assert_rejected(build_archive({"a": "b", "a/x": b"x", "b/y": b"y"}), "a file and a directory")
    assert_rejected(build_archive({"a/x": b"1", "a\\x": b"2"}), "would be extracted to one file")
    assert_rejected(build_archive({"x": b"1", "./x": b"2"}, "tar"), "'x' and './x'")
    assert_rejected(build_archive({"a/b": "..", "c": "a/b/..", "x": b"x"}), "'c', which points")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e6))
    for archive_format in "zip", "tar.gz":
        assert_rejected(
            build_archive(FILES | {"zeros": bytes(2_000_000)}, archive_format), "don't fit"
        )
    monkeypatch.setattr(local_files, "MAX_FILES", 3)
    assert_rejected(build_archive(FILES), "over 3 files")
    with pytest.raises(TpukitError, match="is a directory"):
        tpukit.prepare_dataset("drive", extract=True)


@given(st.lists(st.tuples(st.integers(0, 2100), st.integers(0, 99))))
def test_range_reader_returns_correct_bytes_after_seeks(small_ranges, reads):
    data = bytes(range(250)) * 8
    with io.BufferedReader(
        range_reader.RangeReader(lambda start, stop: data[start:stop], len(data)), 7
    ) as file:
        for start, size_bytes in reads[:8]:
            file.seek(start)
            assert file.read(size_bytes) == data[start : start + size_bytes]


def test_tar_replaced_in_bucket_during_read_is_rejected(gcs, bucket):
    def replace_object(_, path):
        if "alt=media" in path:
            gcs.fault_hook = lambda *_: None
            upload_object(bucket, "a.tar", build_archive({"a": b"new"}, "tar"))

    url, gcs.fault_hook = (
        upload_object(bucket, "a.tar", build_archive({"a": b"old"}, "tar")),
        replace_object,
    )
    with pytest.raises(TpukitError, match="changed while"):
        tpukit.prepare_dataset(url, extract=True)


def test_only_matching_members_are_extracted_and_counted(write_files, monkeypatch):
    data = build_archive({"run/1.json": b"1", "images/large": os.urandom(200_000)})
    path = write_files({"_output_.zip": data}) / "_output_.zip"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    directory = extract.extract_members(path, r"\.json$")
    assert read_directory_tree(directory) == {"run/1.json": b"1"}
    assert read_directory_tree(extract.extract_members(path, "absent")) == {}
    monkeypatch.setattr(os, "pread", pytest.fail)
    assert extract.extract_members(path, r"\.json$") == directory
