"""Resolves a local path or glob pattern to the files that the path selects."""

import collections
import contextlib
import difflib
import errno
import functools
import itertools
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, override

from tpukit import environment, parallel
from tpukit.console import log_info_once, log_warning
from tpukit.dataset import kaggle
from tpukit.dataset.glob_patterns import is_glob_match, is_glob_pattern, is_hidden
from tpukit.dataset.range_reader import ReadRangeFn
from tpukit.dataset.selection import Selection, join_path, make_file_changed_error
from tpukit.errors import DatasetError
from tpukit.storage.retry import call_with_retries

SLOW_DRIVE_SECONDS = 180
MAX_FILES = 2_000_000
MAX_FILE_BYTES = 5 << 40  # The object size limit of Cloud Storage.

_GOOGLE_DOCUMENT_SUFFIX = re.compile(r"\.g[a-z]{3,}$")  # Such as .gdoc, .gsheet and .gslides.


class FileStat(NamedTuple):
    """Holds the `stat` fields that detect a change to a file."""

    name: str
    size_bytes: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def from_stat_result(cls, name: str, stat_result: os.stat_result) -> "FileStat":
        """Returns the `FileStat` of the file `name` from `stat_result`."""
        return cls(name, stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns)

    @property
    def fingerprint(self) -> str:
        """Returns a string that changes whenever the file changes."""
        return f"{self.size_bytes} {self.mtime_ns} {self.ctime_ns}"


class FileSelection(Selection):
    """Holds the selected files of a local directory, which may be on a mount."""

    @functools.cached_property
    def stats(self) -> dict[str, FileStat]:
        """Returns the `FileStat` of each file by name, as of the first use of this property."""
        stat_file = functools.partial(_stat_regular_file, self.root)
        names = interleave_by_directory(self.names)
        # The `stat` call accounts for about a third of the total latency per file.
        files = list(map_small_files(self.root, stat_file, names, time_fraction=1 / 3))
        _wait_for_timestamp_tick(files)
        return {file.name: file for file in files}

    @override
    def get_size_bytes(self, name: str) -> int:
        return self.stats[name].size_bytes

    @override
    def get_fingerprints(self) -> dict[str, str]:
        return {
            name: f"{self.get_path(name)} {self.stats[name].fingerprint}" for name in self.names
        }

    @override
    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[tuple[ReadRangeFn, int]]:
        def read_range(start: int, stop: int) -> bytes:
            data = _read_with_retries(path, os.pread, descriptor, stop - start, start)
            if not data and start < stop:
                raise make_file_changed_error(path)
            return data if len(data) == stop - start else data + read_range(start + len(data), stop)

        path, expected = self.get_path(name), self.stats[name]
        descriptor = _read_with_retries(path, os.open, path, os.O_RDONLY)
        try:
            yield read_range, expected.size_bytes
            stat_result = _read_with_retries(path, os.fstat, descriptor)
        finally:
            os.close(descriptor)
        if FileStat.from_stat_result(name, stat_result) != expected:
            raise make_file_changed_error(path)


def _wait_for_timestamp_tick(files: list[FileStat]) -> None:
    """Sleeps until the ctime of each of `files` is at least one file system clock tick old.

    An edit within the same tick would not change the file's timestamps.
    """
    current_time_ns, delay_ns = time.time_ns(), 0
    for file in files:
        tick_ns = 10_000_000 if file.ctime_ns % 1_000_000_000 else 2_000_000_000
        if abs(current_time_ns - file.ctime_ns) < tick_ns:
            delay_ns = max(delay_ns, file.ctime_ns + tick_ns - current_time_ns)
    time.sleep(delay_ns / 1e9)


def find_common_root(files: Iterable[Path]) -> Path:
    """Returns the deepest directory above the parent directories of all `files`.

    The name of a file's parent directory is often its class label, and must be preserved. The
    result is never above the root of a Drive or of a Kaggle input that contains all `files`.
    """
    parents = {file.parent for file in files}
    common_path = Path(os.path.commonpath(parents))
    is_mount = environment.find_drive_root(common_path) == common_path or kaggle.is_input_root(
        common_path
    )
    return common_path.parent if common_path in parents and not is_mount else common_path


def _read_with_retries[T](path: str, operation: Callable[..., T], *args: object) -> T:
    """Returns `operation(*args)`, which reads `path`, or raises `DatasetError`."""
    try:
        return call_with_retries(functools.partial(operation, *args))
    except OSError as error:
        raise _make_read_error(path, error) from error


def _make_read_error(path: object, error: OSError) -> DatasetError:
    """Returns a `DatasetError` for `error` on `path`, with a hint for the likely cause."""
    failed_path = Path(error.filename or str(path))
    hint = "Check that it can be read, then run this again."
    if error.errno == errno.ENOTSUP:
        hint = "If it is a Google Workspace document, download it as CSV, and use that file."
    elif environment.find_drive_root(failed_path):
        hint = (
            "Drive returns this error when its mount is disconnected, its quota is exceeded, or a "
            "directory has over about 10,000 entries. Remount Drive or split the directory, and "
            "run this again."
        )
    return DatasetError(f"Can't read {failed_path}: {error.strerror or error}.\n{hint}")


def stat_if_exists(path: str | Path) -> os.stat_result | None:
    """Returns `os.stat(path)`, or `None` only if `path` is known not to exist."""
    try:
        return call_with_retries(lambda: os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise _make_read_error(path, error) from error


def select_path(
    path: Path, first_only: bool = False, include_hidden: bool = False
) -> FileSelection:
    """Returns the files that `path` selects as a file, a directory or a glob pattern.

    A path that exists is never interpreted as a pattern. `first_only` stops after one file,
    and `include_hidden` also selects the hidden files in a directory.
    """
    root = next(candidate for candidate in (path, *path.parents) if stat_if_exists(candidate))
    pattern = path.relative_to(root).parts
    if root.is_file() and not pattern:
        return FileSelection(str(root.parent), [root.name], root.name)
    if not root.is_dir() or (pattern and not is_glob_pattern("/".join(pattern))):
        raise _make_missing_path_error(path, root)
    directories: list[str] = []
    matching_names = _walk_matching_files(str(root), pattern, directories, include_hidden)
    names = list(itertools.islice(matching_names, 1 if first_only else None))
    if documents := [name for name in names if _is_google_document(root, name)]:
        names = list(set(names).difference(documents))
        log_warning(
            f"Skipping {len(documents):,} Google Workspace documents, such as "
            f"{documents[0]}: they can't be opened as files. To use one, download it as CSV."
        )
    if not names and (pattern or environment.is_on_unmounted_drive(path)):
        raise _make_missing_path_error(path, root)
    if not names:
        raise DatasetError(
            f"{path} is empty, apart from hidden files.\n"
            "Check the path, and that the upload or the extraction has finished."
        )
    empty_directories = find_empty_directories(directories, names)
    return FileSelection(str(root), sorted(names), "/".join(pattern), empty_directories)


def get_parent_directories(names: Iterable[str]) -> set[str]:
    """Returns all ancestor directories of the relative paths in `names`."""
    parents: set[str] = set()
    for name in names:
        while (name := name.rpartition("/")[0]) and name not in parents:
            parents.add(name)
    return parents


def find_empty_directories(directories: Sequence[str], files: Iterable[str]) -> list[str]:
    """Returns the sorted `directories` that contain neither a subdirectory nor any of `files`."""
    return sorted(set(directories) - get_parent_directories(itertools.chain(directories, files)))


def _is_google_document(root: Path, name: str) -> bool:
    """Returns whether `name` under `root` is a Google Workspace document that cannot be opened."""
    if _GOOGLE_DOCUMENT_SUFFIX.search(name):
        try:
            os.close(os.open(root / name, os.O_RDONLY))
        except OSError as error:
            return error.errno == errno.ENOTSUP
    return False


def select_files(paths: Sequence[Path], root: Path) -> FileSelection:
    """Returns a selection of the files at `paths`, named relative to `root`.

    Raises `DatasetError` unless each of `paths` is a regular file.
    """
    check_file_count(len(paths), root)
    selection = FileSelection(str(root), sorted({str(path.relative_to(root)) for path in paths}))
    selection.stats  # noqa: B018  # The first access checks each file.
    return selection


class _Directory(NamedTuple):
    """Identifies a directory in a traversal."""

    name: str  # The path relative to the root of the traversal.
    real_paths: tuple[str, ...]  # Of each directory from the root down to this one.


def _walk_matching_files(
    root: str, pattern: Sequence[str], matched_directories: list[str], include_hidden: bool
) -> Iterator[str]:
    """Yields the file names under `root` that match `pattern`, and fills `matched_directories`.

    The traversal is breadth-first, because listing directories concurrently hides most of Drive's
    latency.
    """

    def is_selected(name: str, allow_partial: bool) -> bool:
        if pattern:
            return is_glob_match(name.split("/"), pattern, allow_partial)
        return include_hidden or not is_hidden(name.rpartition("/")[2])

    def scan_directory(parent: _Directory) -> tuple[list[_Directory], list[str], list[str]]:
        subdirectories, file_names, broken_links = [], [], []
        for entry in list(os.scandir(join_path(root, parent.name))):
            name = f"{parent.name}/{entry.name}".lstrip("/")
            if not is_selected(name, allow_partial=True):
                continue
            if entry.is_dir():
                real_path = os.path.join(parent.real_paths[-1], entry.name)
                real_path = os.path.realpath(real_path) if entry.is_symlink() else real_path
                # Skip a symlink to an ancestor directory, which would form a cycle.
                if not any(Path(path).is_relative_to(real_path) for path in parent.real_paths):
                    subdirectories.append(_Directory(name, (*parent.real_paths, real_path)))
            elif not pattern or is_selected(name, allow_partial=False):
                if entry.is_file():
                    file_names.append(name)
                elif entry.is_symlink():
                    broken_links.append(name)
        return subdirectories, file_names, broken_links

    directories = [_Directory("", (os.path.realpath(root),))]
    entry_count = 0
    while directories:
        listings = parallel.map_adaptively(
            lambda parent: _read_with_retries(join_path(root, parent.name), scan_directory, parent),
            directories,
        )
        directories = []
        for subdirectories, file_names, broken_links in listings:
            directories += subdirectories
            entry_count += len(subdirectories) + len(file_names)
            check_file_count(entry_count, root)
            yield from file_names
            for name in broken_links:
                yield _stat_regular_file(root, name).name  # Raises the error for this link.
        matched_directories += (
            name for name, _ in directories if is_glob_match(name.split("/"), pattern)
        )


def interleave_by_directory(names: Iterable[str]) -> list[str]:
    """Returns `names` in round-robin order across their parent directories.

    A mount may serialize lookups within a directory, so this order increases concurrency.
    """
    counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    return sorted(names, key=lambda name: next(counters[name.rpartition("/")[0]]))


def map_small_files[T](
    root: str, operation: Callable[[str], T], names: Sequence[str], time_fraction: float = 1
) -> Iterator[T]:
    """Yields the result of `operation` for each of `names`, which are small files under `root`.

    If Drive is slow, a hint recommends an archive. `time_fraction` is the fraction of the files'
    total processing time that `operation` accounts for.
    """
    is_on_drive = "://" not in root and environment.find_drive_root(Path(root))
    start_time = time.monotonic()
    for completed_count, result in enumerate(parallel.map_adaptively(operation, names), 1):
        elapsed_seconds = time.monotonic() - start_time
        if (
            is_on_drive
            and elapsed_seconds > SLOW_DRIVE_SECONDS / 30
            and elapsed_seconds * len(names) / completed_count > SLOW_DRIVE_SECONDS * time_fraction
        ):
            log_info_once(
                "Drive is slow with many files, and these will take several minutes. One archive "
                'of them is far faster: tpukit.prepare_dataset("data.zip", extract=True)'
            )
        yield result


def _stat_regular_file(root: str, name: str) -> FileStat:
    """Returns the `FileStat` of `name` under `root`, which must be a regular file."""
    path = join_path(root, name)
    stat_result = stat_if_exists(path)
    if stat_result is None and os.path.islink(path):
        raise DatasetError(f"{path} is a link to a file that doesn't exist. Fix or remove it.")
    if stat_result is None or not stat.S_ISREG(stat_result.st_mode):
        raise _make_missing_path_error(Path(path), Path(root))
    if stat_result.st_size > MAX_FILE_BYTES:
        raise DatasetError(f"{path} is over the limit of 5 TiB for one file. Split it.")
    return FileStat.from_stat_result(name, stat_result)


def check_file_count(file_count: int, root: object) -> None:
    """Raises `DatasetError` if the `file_count` under `root` exceeds `MAX_FILES`."""
    if file_count > MAX_FILES:
        raise DatasetError(
            f"{root} contains over {MAX_FILES:,} files and directories, which is tpukit's limit.\n"
            "Pass a smaller directory, or pack the files into TFRecords."
        )


def _make_missing_path_error(path: Path, existing_ancestor: Path) -> DatasetError:
    """Returns the error for a missing `path`, suggesting a similar name in `existing_ancestor`."""
    if environment.is_on_unmounted_drive(path):
        return DatasetError(
            f"{path} is on Google Drive, which is not mounted.\n"
            f"Mount it with: {environment.MOUNT_DRIVE_SNIPPET}"
        )
    if os.path.exists(path):
        return DatasetError(
            f"{path} is neither a file nor a directory. Pass a regular file or a directory."
        )
    problem = "matches no file" if is_glob_pattern(path.name) else "does not exist"
    hint = f"Check the spelling. The nearest path that exists is {existing_ancestor}."
    with contextlib.suppress(OSError):
        missing_name = path.relative_to(existing_ancestor).parts[0]
        for suggestion in difflib.get_close_matches(
            missing_name, os.listdir(existing_ancestor), n=1
        ):
            hint = f"Did you mean {existing_ancestor / suggestion}?"
    return DatasetError(f"{path} {problem}.\n{hint}")
