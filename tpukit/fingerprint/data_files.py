"""Finds the files that the data names or opens, and adds their contents to its fingerprint."""

import collections
import functools
import heapq
import os
import re
import sys
import traceback
from types import CodeType

from tpukit.checkpoint.runs.default_directory import DEFAULT_DIRECTORY_NAME
from tpukit.dataset import copy_registry
from tpukit.fingerprint import file_contents, file_events
from tpukit.fingerprint.comparison import Fields, FingerprintSection
from tpukit.hashing import hash_value

FILES_PREFIX = "files:"  # begins the key of each field about files
MIN_DATA_FILE_COUNT = 8  # Beside this many files of one type, fewer of another type are outputs.
MAX_SINGLE_FILE_COUNT = 16
_PATH_PATTERN = re.compile(r"[^\0\n]{1,1024}")
_OUTPUT_SUFFIXES = ".keras", ".log", ".weights.h5", ".py", ".pyc", ".ipynb", "-cache"
_SYSTEM_PREFIXES = sys.prefix + "/", sys.base_prefix + "/", "/proc/", "/sys/", "/dev/", "/etc/"


class DataFiles:
    """The files of one input.

    `strings` are those that its code and settings have. Each may be a file, a directory, or the
    constant prefix of a pattern. `code_objects` are the functions whose reads are monitored.
    """

    def __init__(self, strings: set[str], code_objects: set[CodeType]) -> None:
        self.has_opened_other_files = False
        self._code_objects = code_objects
        self._listings = {
            prefix: _list_files(prefix) for prefix in filter(None, map(_find_prefix, strings))
        }
        self._paths_by_name = collections.defaultdict(list)
        for prefix, paths in self._listings.items():
            for path in paths or []:
                relative_path, basename = path.removeprefix(prefix), os.path.basename(path)
                for name in {relative_path, basename, basename.rpartition(".")[0]} - {""}:
                    self._paths_by_name[name].append((prefix, path))
        self._joined_paths: set[tuple[str, str]] = set()
        self._named_paths: set[str] = set()
        self._groups: dict[str, set[str]] = {}
        self._written_keys: set[str] = set()
        self._written_paths: set[str] = set()
        self._add_named_paths(strings)
        # A file that the code names may be its log, so each has a field that can be dropped.
        single_paths = [path for path in self._named_paths if os.path.isfile(path)]
        is_few = len(single_paths) <= MAX_SINGLE_FILE_COUNT
        self._single_paths = {_make_group_key(path, ""): path for path in single_paths if is_few}
        self._named_paths -= set(self._single_paths.values())
        self._initial_mtimes = self._read_mtimes()

    def _read_mtimes(self) -> dict[str, int]:
        return {
            key: os.stat(path).st_mtime_ns
            for key, path in self._single_paths.items()
            if not file_contents.is_on_drive(path) and os.path.exists(path)
        }

    def observe_strings(self, strings: set[str]) -> None:
        """Adds the files that `strings`, from the rows of the data, name."""
        sample = self._add_named_paths(strings)
        if any("/" in name and os.path.isdir(name) for name in heapq.nsmallest(4, sample)):
            for name in filter(_PATH_PATTERN.fullmatch, strings):
                self._named_paths.update(_list_files(name.rstrip("/") + "/") or [])

    def _add_named_paths(self, strings: set[str]) -> list[str]:
        """Adds the files that `strings` name, and returns the sample of them that it looked for."""
        for name in strings if self._paths_by_name else ():
            self._joined_paths.update(self._paths_by_name.get(name.lstrip("/"), ()))
        # Checking a sample is enough to distinguish paths from natural language.
        sample = list(strings) if len(strings) <= 256 else heapq.nsmallest(16, strings)
        sample = list(filter(_PATH_PATTERN.fullmatch, sample))
        if any(
            name.startswith(file_contents.URL_PREFIXES)
            or copy_registry.find_copy(name)
            or os.path.isfile(name)
            for name in sample
        ):
            self._named_paths.update(filter(_PATH_PATTERN.fullmatch, strings))
        return sample

    def add_digests(self, section: FingerprintSection, label: str) -> None:
        """Adds the contents of the files to `section`, and starts monitoring opened files."""
        self._groups = {"named": self._named_paths | {path for _, path in self._joined_paths}}
        self._groups |= {key: {path} for key, path in self._single_paths.items()}
        joined_counts = collections.Counter(prefix for prefix, _ in self._joined_paths)
        is_complete = True
        for prefix, paths in sorted(self._listings.items()):
            if paths is None:
                is_complete &= any(p != prefix and p.startswith(prefix) for p in self._named_paths)
            elif joined_counts[prefix] < MIN_DATA_FILE_COUNT:  # The code lists or formats them.
                for suffix, group in _group_by_suffix(paths).items():
                    self._groups[_make_group_key(prefix, suffix)] = group
        for group_key, group in self._groups.items():
            for digests in file_contents.hash_files(group):
                is_complete &= digests.mtime_digest is not None
                fields = {f"{FILES_PREFIX}{group_key}:{k}": v for k, v in digests.fields.items()}
                section.fields |= fields
                section.labels |= dict.fromkeys(fields, f"the files of the {label}")
                if digests.mtime_digest:
                    section.mtimes = hash_value([section.mtimes, digests.mtime_digest])
        section.uncompared += [f"all files of the {label}"] * (not is_complete)
        if self._code_objects or self._listings or self._single_paths:
            file_events.add_listener(self)

    def drop_output_fields(self, fields: Fields) -> Fields:
        """Returns `fields` without those that cover files that training has written."""
        mtimes = self._read_mtimes()  # Another process, or code in C, may have written one.
        output_keys = self._written_keys | {
            key
            for key, path in self._single_paths.items()
            if mtimes.get(key) != self._initial_mtimes.get(key)
            or os.path.abspath(path) in self._written_paths
        }
        prefixes = tuple(f"{FILES_PREFIX}{key}:" for key in output_keys)
        return {key: value for key, value in fields.items() if not key.startswith(prefixes)}

    def record_access(self, path: str, access: file_events.FileAccess) -> None:
        """Records that the calling code has modified `path`, or reads it."""
        path = os.path.abspath(path)
        if access != "read":
            for prefix in self._listings:
                if path.startswith(os.path.abspath(prefix)):
                    self._written_keys.add(_make_group_key(prefix, os.path.splitext(path)[1]))
            self._written_paths.add(path)
            return
        frames = (frame for frame, _ in traceback.walk_stack(None))
        if not self.has_opened_other_files and any(f.f_code in self._code_objects for f in frames):
            self.has_opened_other_files = path not in self._absolute_paths and not (
                path in self._written_paths
                or path.startswith(_SYSTEM_PREFIXES)
                or path.endswith(_OUTPUT_SUFFIXES)
            )

    @functools.cached_property
    def _absolute_paths(self) -> set[str]:
        return {os.path.abspath(path) for group in self._groups.values() for path in group}


def _make_group_key(prefix: str, suffix: str) -> str:
    return hash_value([copy_registry.restore_source_paths(prefix), suffix])[1:]


def _find_prefix(string: str) -> str | None:
    """Returns the prefix of the paths that `string` can name, or None if it is not a path."""
    if not (_PATH_PATTERN.fullmatch(string) and re.search(r"\w", string)):
        return None
    copy, name = copy_registry.find_copy(string) or (None, "")
    is_file = name in copy.checksums if copy else os.path.isfile(string)
    if is_file:
        return None
    if os.path.isdir(string) or (copy and not name):
        return string.rstrip("/") + "/"
    directory, basename = os.path.split(re.split(r"[*?{%]", string)[0])
    is_directory = copy or (re.search(r"\w", directory) and os.path.isdir(directory))
    return f"{directory}/{basename}" if is_directory else None


def _list_files(prefix: str) -> list[str] | None:
    """Returns the files whose paths begin with `prefix`, or None if listing them would be slow."""
    directory, basename = prefix.rsplit("/", 1)
    if copy_and_name := copy_registry.find_copy(directory):
        copy, name = copy_and_name
        start = f"{name}/" if name else ""
        names = (n.removeprefix(start) for n in copy.checksums if n.startswith(start + basename))
        return [f"{directory}/{relative_name}" for relative_name in names]
    if file_contents.is_on_drive(directory):
        return None
    paths: list[str] = []
    for parent, directories, files in os.walk(directory):
        directories[:] = [
            name
            for name in directories
            if name[0] != "." and name != DEFAULT_DIRECTORY_NAME and not name.startswith("run-")
            if f"{parent}/{name}".startswith(prefix) and not os.path.ismount(f"{parent}/{name}")
        ]
        paths += (path for name in files if (path := f"{parent}/{name}").startswith(prefix))
        if len(paths) > file_contents.MAX_FILE_COUNT:
            return None
    return paths


def _group_by_suffix(paths: list[str]) -> dict[str, set[str]]:
    """Returns the data files among `paths` by suffix, without the likely outputs among them."""
    groups = collections.defaultdict(set)
    for path in paths:
        if not path.endswith(_OUTPUT_SUFFIXES):
            groups[os.path.splitext(path)[1]].add(path)
    return {s: group for s, group in groups.items() if len(group) >= MIN_DATA_FILE_COUNT} or groups
