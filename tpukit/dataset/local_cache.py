"""Manages copies of datasets on local disk.

A copy is built in a temporary directory, committed atomically, and never written by tpukit again.
If the user modifies a copy, that copy belongs to the user and the next call creates a new one.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from tpukit import environment
from tpukit.console import log_info
from tpukit.dataset import copy_registry, local_files
from tpukit.dataset.glob_patterns import is_hidden
from tpukit.dataset.selection import make_label
from tpukit.errors import DatasetError
from tpukit.storage.base import compute_size_and_checksum, read_file_chunks

RESERVED_BYTES, RESERVED_FRACTION = 2 << 30, 0.1  # Disk space kept free for checkpoints.
TEMPORARY_DIRECTORY_NAME, RECORDS_DIRECTORY_NAME = ".drafts", ".records"


class CachedCopy(NamedTuple):
    """Records the files and empty directories that tpukit wrote under `root`."""

    root: str
    files: dict[str, tuple[int, int, int]]  # Maps a name to (size_bytes, marker_mtime, crc32c).
    empty_directories: list[str]

    def is_file_unmodified(self, name: str) -> bool:
        """Returns whether the file `name` still has its recorded size and mtime."""
        return _get_size_and_mtime(f"{self.root}/{name}") == tuple(self.files[name][:2])

    def list_directories(self) -> set[str]:
        """Returns the relative names of all directories in the copy, with `""` for the root."""
        return {
            "",
            *self.empty_directories,
            *local_files.get_parent_directories([*self.files, *self.empty_directories]),
        }

    def is_unmodified(self) -> bool:
        """Returns whether the copy is unchanged, apart from added hidden files."""
        expected_names = self.list_directories().union(self.files)
        try:
            has_added_entries = any(
                f"{directory}/{name}".lstrip("/") not in expected_names and not is_hidden(name)
                for directory in self.list_directories()
                for name in os.listdir(f"{self.root}/{directory}")
            )
        except OSError:
            return False
        return not has_added_entries and all(map(self.is_file_unmodified, self.files))

    def register_copy(self, source: str) -> str:
        """Logs and registers `root` as a copy of `source`, and returns `root`."""
        log_info(f"Reading {len(self.files):,} files from a copy on local disk, at {self.root}")
        return copy_registry.register_copy(
            self.root, source, {name: entry[2] for name, entry in self.files.items()}
        )


def get_cache_directory() -> Path:
    """Returns the directory that contains the dataset copies."""
    return environment.get_cache_directory() / "datasets"


def get_available_bytes() -> float:
    """Returns the disk space available for an optional copy, after the checkpoint reserve.

    A copy is optional if the data can also be read in place.
    """
    usage = shutil.disk_usage(get_cache_directory())
    reserved_bytes = max(RESERVED_BYTES, min(usage.total * RESERVED_FRACTION, 10 * RESERVED_BYTES))
    return max(0, usage.free - reserved_bytes)


class TemporaryCopy:
    """Builds an uncommitted copy under `root`, where an interrupted attempt's files are reusable.

    A file's `fingerprint` identifies the contents of its source file, and `source_hash` identifies
    the whole source.
    """

    def __init__(self, label: str, root: Path, source_hash: str) -> None:
        self.root = str(root)
        self.files: dict[str, tuple[int, int, int]] = {}  # As in `CachedCopy`.
        self._label, self._source_hash = label, source_hash
        self._created_directories: set[str] = set()

    def find_committed_copy(self) -> CachedCopy | None:
        """Returns an unmodified committed copy of the same source, or `None`."""
        copies = list(_iterate_cached_copies(f"{self._label}-*@{self._source_hash}"))
        if unmodified_copy := next(filter(CachedCopy.is_unmodified, copies), None):
            return unmodified_copy
        if modified_roots := [copy.root for copy in copies if os.path.isdir(copy.root)]:
            log_info(
                f"{modified_roots[0]} was changed after it was copied. "
                "Keeping that directory and creating a new copy."
            )
        return None

    def find_cached_roots(self, fingerprints: dict[str, str]) -> dict[str, str]:
        """Maps each name in `fingerprints` that is already cached to the root of that copy."""
        cached_roots: dict[str, str] = {}
        candidate_roots = [Path(self.root), *get_cache_directory().glob(f"{self._label}-*")]
        for root in map(str, filter(Path.is_dir, candidate_roots)):
            for name in fingerprints.keys() - cached_roots.keys():
                size_bytes, mtime = _get_size_and_mtime(f"{root}/{name}") or (0, None)
                if mtime == _compute_marker_mtime(name, fingerprints[name], size_bytes):
                    cached_roots[name] = root
        return cached_roots

    def write_file(self, name: str, fingerprint: str, chunks: Iterable[Any]) -> None:
        """Writes `chunks` to the file `name`, and encodes `fingerprint` in the file's mtime."""
        if (parent := name.rpartition("/")[0]) not in self._created_directories:
            os.makedirs(f"{self.root}/{parent}", exist_ok=True)
            self._created_directories.add(parent)
        size_bytes = checksum = 0
        # A file object would add a third to the time for a small file.
        descriptor = os.open(f"{self.root}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            for chunk in chunks:
                size_bytes += len(chunk)
                checksum = google_crc32c.extend(checksum, chunk)
                while len(chunk):
                    chunk = chunk[os.write(descriptor, chunk) :]
            marker_mtime = _compute_marker_mtime(name, fingerprint, size_bytes)
            os.utime(descriptor, (marker_mtime, marker_mtime))
        finally:
            os.close(descriptor)
        self.files[name] = size_bytes, marker_mtime, checksum

    def reuse_file(self, name: str, fingerprint: str, root: str) -> None:
        """Adds the file `name` with `fingerprint`, which `find_cached_roots` found under `root`."""
        chunks = read_file_chunks(f"{root}/{name}")
        if root != self.root:
            self.write_file(name, fingerprint, chunks)
            return
        size_bytes, checksum = compute_size_and_checksum(chunks)
        self.files[name] = (
            size_bytes,
            _compute_marker_mtime(name, fingerprint, size_bytes),
            checksum,
        )

    def commit_copy(self, empty_directories: Sequence[str]) -> CachedCopy:
        """Creates `empty_directories`, then renames the copy to a content-derived name."""
        files, empty_directories = dict(sorted(self.files.items())), list(empty_directories)
        # An interrupted attempt may have left other files and directories.
        for parent, _, names in os.walk(self.root, topdown=False):
            for name in names:
                if f"{parent}/{name}"[len(self.root) + 1 :] not in files:
                    os.unlink(f"{parent}/{name}")
            _remove_empty_directories([parent])
        for name in ("", *empty_directories):
            os.makedirs(f"{self.root}/{name}", exist_ok=True)
        contents = [
            (name, size_bytes, checksum) for name, (size_bytes, _, checksum) in files.items()
        ]
        content_hash = _hash_value([contents, empty_directories])
        candidate_roots = (
            get_cache_directory() / f"{self._label}-{_hash_value([content_hash, index])}"
            for index in itertools.count()
        )
        root = next(path for path in candidate_roots if not os.path.lexists(path))
        for stale_record in _list_records(f"{root.name}@*"):
            stale_record.unlink()
        record = Path(f"{self.root}.json")
        record.write_text(json.dumps([files, empty_directories]))
        record.replace(root.parent / RECORDS_DIRECTORY_NAME / f"{root.name}@{self._source_hash}")
        os.rename(self.root, root)
        return CachedCopy(str(root), files, empty_directories)

    def discard(self) -> None:
        """Deletes the temporary directory and its contents."""
        shutil.rmtree(self.root, ignore_errors=True)
        self._created_directories.clear()


@contextlib.contextmanager
def open_temporary_copy(label: str, source_fingerprint: object) -> Iterator[TemporaryCopy]:
    """Yields the temporary copy for `label` while holding an exclusive interprocess lock.

    `source_fingerprint` must change whenever the source data changes.
    """
    with _translate_write_errors():
        work_directory = get_cache_directory() / TEMPORARY_DIRECTORY_NAME / label
        work_directory.mkdir(parents=True, exist_ok=True)
        (get_cache_directory() / RECORDS_DIRECTORY_NAME).mkdir(exist_ok=True)
        lock_descriptor = os.open(work_directory, os.O_RDONLY)
        try:
            fcntl.flock(lock_descriptor, fcntl.LOCK_EX)
            yield TemporaryCopy(label, work_directory / "copy", _hash_value(source_fingerprint))
        finally:
            # Unlock explicitly: a process forked in the meantime would otherwise keep the lock.
            fcntl.flock(lock_descriptor, fcntl.LOCK_UN)
            os.close(lock_descriptor)


def create_glob_safe_symlink(root: Path) -> str:
    """Returns a symlink to `root`, a directory whose path would be parsed as a glob pattern."""
    link = _get_symlink_path(root)
    with _translate_write_errors(), contextlib.suppress(FileExistsError):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(root)
    return copy_registry.register_copy(str(link), str(root), {})


def list_managed_files() -> dict[str, int]:
    """Maps the path of each unmodified file that tpukit wrote to its size in bytes."""
    committed_files = {
        f"{copy.root}/{name}": entry[0]
        for copy in _iterate_cached_copies()
        for name, entry in copy.files.items()
        if copy.is_file_unmodified(name)
    }
    temporary_files = {
        f"{parent}/{name}": os.path.getsize(f"{parent}/{name}")
        for parent, _, names in os.walk(get_cache_directory() / TEMPORARY_DIRECTORY_NAME)
        for name in names
    }
    links = filter(Path.is_symlink, environment.get_cache_directory().glob("links/*"))
    managed_links = {str(link): 0 for link in links if link == _get_symlink_path(link.readlink())}
    return committed_files | temporary_files | managed_links


def delete_managed_files(paths: list[str]) -> None:
    """Deletes `paths`, all copy records, and each copy directory that has no user files."""
    for path in paths:
        os.unlink(path)
    for copy in list(_iterate_cached_copies()):
        _remove_empty_directories(os.path.join(copy.root, name) for name in copy.list_directories())
    for record in _list_records("*@*"):
        record.unlink()


def _list_records(pattern: str) -> list[Path]:
    """Returns the records whose name, `<copy name>@<source hash>`, matches `pattern`."""
    return list((get_cache_directory() / RECORDS_DIRECTORY_NAME).glob(pattern))


def _iterate_cached_copies(pattern: str = "*@*") -> Iterator[CachedCopy]:
    """Yields each copy whose record name matches `pattern`."""
    for record in _list_records(pattern):
        # A power failure can leave a record empty.
        with contextlib.suppress(FileNotFoundError, ValueError):
            yield CachedCopy(
                str(get_cache_directory() / record.name.partition("@")[0]),
                *json.loads(record.read_text()),
            )


def _compute_marker_mtime(name: str, fingerprint: str, size_bytes: int) -> int:
    """Returns a past mtime derived from `name`, `fingerprint` and `size_bytes`.

    Each file has a distinct mtime, so both a write and a replacement by another file are detected.
    """
    return (
        500_000_000 + int(_hash_value(f"{name} {fingerprint} {size_bytes}"), 16) % 500_000_000 * 2
    )


def _get_size_and_mtime(path: str) -> tuple[int, float] | None:
    """Returns the size in bytes and the mtime of `path`, or `None` if `path` does not exist."""
    try:
        stat_result = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return stat_result.st_size, stat_result.st_mtime


def _hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


def _remove_empty_directories(directories: Iterable[str]) -> None:
    """Removes each of `directories` that is empty, children before parents."""
    for directory in sorted(directories, reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(directory)


def _get_symlink_path(root: Path) -> Path:
    """Returns the path of the glob-safe symlink for `root`."""
    name = f"{make_label(root.name)}-{hashlib.sha256(bytes(root)).hexdigest()[:20]}"
    return environment.get_cache_directory() / "links" / name


@contextlib.contextmanager
def _translate_write_errors() -> Iterator[None]:
    """Converts an `OSError` from writing to the cache to a `DatasetError` with a hint."""
    try:
        yield
    except OSError as error:
        raise DatasetError(
            f"Can't write to {environment.get_cache_directory()}: {error.strerror or error}.\n"
            "Free some space there, or set TPUKIT_CACHE_DIR to another directory."
        ) from error
