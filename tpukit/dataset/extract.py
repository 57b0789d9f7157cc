"""Extracts zip and tar archives into the local cache."""

import collections
import dataclasses
import errno
import os
import posixpath
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from tpukit.console import format_count, log_info, log_warning, make_progress_bar
from tpukit.dataset import local_cache, local_files
from tpukit.dataset.archive_links import LinkEscapeError, LinkResolver
from tpukit.dataset.archive_member import MAX_PATH_LENGTH, ArchiveMember
from tpukit.dataset.archives import ArchiveReader, translate_archive_errors
from tpukit.dataset.extraction_budget import ExtractionBudget
from tpukit.dataset.local_cache import CachedCopy, TemporaryCopy
from tpukit.dataset.selection import Selection, make_label
from tpukit.errors import DatasetError, UsageError
from tpukit.storage.base import read_file_chunks

# An archive cannot be read in place, so extraction may use nearly all free disk space.
MAX_FREE_SPACE_FRACTION = 0.95
# Increment this when an archive extracts to other files, so that no earlier copy is reused.
EXTRACTION_VERSION = 2
_OS_METADATA_PATTERN = re.compile(
    r"(^|/)(__MACOSX|\.DS_Store|\._[^/]+|\.Spotlight-V100|\.Trashes|\.fseventsd|Thumbs\.db"
    r"|desktop\.ini)(/|$)"
)
_ESCAPING_PATH_PATTERN = re.compile(r"/|\.\.(/|$)|[A-Za-z]:/")
# Drive names the parts of a download like photos-20270108T004600Z-1-001.zip.
_DRIVE_PART_PATTERN = re.compile(r"(.*-\d{8}T\d{6}Z(?:-\d+)?)-(\d{3})\.zip")
_NAME_ERRORS_BY_ERRNO = {
    errno.ENAMETOOLONG: "whose name is too long for this file system"
} | dict.fromkeys(
    (errno.EEXIST, errno.EISDIR, errno.ENOTDIR), "where a file and a directory have the same name"
)


def extract_archives(archives: Selection) -> str:
    """Extracts `archives`, and returns the output directory.

    All archives share one directory, because Drive splits a large download into several.
    """
    if not archives.relative_pattern:
        raise UsageError(
            f"{archives.root} is a directory, but extract requires an archive.\n"
            "Pass the path of the zip or tar file, or omit extract."
        )
    source_path = archives.get_path(archives.relative_pattern)
    if archives.names != [archives.relative_pattern]:
        _check_drive_parts(source_path, archives.names)
    copy = _find_or_extract(archives)
    top_level_names = {name.partition("/")[0] for name in (*copy.files, *copy.empty_directories)}
    root = copy.register_copy(source_path)
    if len(top_level_names) == 1 and (top_level_name := top_level_names.pop()) not in copy.files:
        log_info(f"As in the archive, all files are in the subdirectory {top_level_name}")
    return root


def extract_members(archive_path: Path, member_pattern: str) -> Path:
    """Extracts the members of the zip `archive_path` that match the regex `member_pattern`.

    Returns the output directory, which is empty if no member matches.
    """
    return Path(_find_or_extract(local_files.select_path(archive_path), member_pattern).root)


def _find_or_extract(archives: Selection, member_pattern: str = "") -> CachedCopy:
    """Returns a cached or new copy of the members of `archives` that match `member_pattern`."""
    label = make_label(posixpath.basename(archives.relative_pattern).partition(".")[0])
    fingerprints = [value + member_pattern for value in archives.get_fingerprints().values()]
    with local_cache.open_temporary_copy(label, [EXTRACTION_VERSION, fingerprints]) as output:
        extractor = _ArchiveExtractor(archives, member_pattern, fingerprints[0], output)
        return output.find_committed_copy() or extractor.extract_all()


def _check_drive_parts(source_path: str, names: list[str]) -> None:
    """Raises `DatasetError` if the part numbers of a Drive download in `names` have a gap."""
    numbers_by_download = collections.defaultdict(set)
    for name in names:
        if match := _DRIVE_PART_PATTERN.fullmatch(posixpath.basename(name)):
            numbers_by_download[match[1]].add(int(match[2]))
    if missing_names := [
        f"{download}-{number:03}.zip"
        for download, numbers in numbers_by_download.items()
        for number in range(1, max(numbers))
        if number not in numbers
    ]:
        raise DatasetError(
            f"{source_path} matches a download from Drive that lacks {', '.join(missing_names)}.\n"
            "Download it again. If Drive sent a large file outside the zips under that number, "
            "rename the zips to part-1.zip, part-2.zip and so on."
        )


class _ArchiveExtractor:
    """Extracts the members of `archives` that match `member_pattern` into `output`.

    Each link is extracted as a copy of its target, so no member can be written through a link.
    """

    def __init__(
        self, archives: Selection, member_pattern: str, fingerprint: str, output: TemporaryCopy
    ) -> None:
        self.archives, self.member_pattern = archives, member_pattern
        self.output, self.fingerprint = output, fingerprint
        self.source_path = archives.get_path(archives.relative_pattern)
        self.directories: set[str] = set()
        self.link_targets: dict[str, str] = {}
        # The archive and the member name that each file or symlink comes from.
        self.origins: dict[str, tuple[str, str]] = {}
        self.replaced_names: set[str] = set()

    def extract_all(self) -> CachedCopy:
        """Extracts the archives and returns the committed copy, leaving no files on failure."""
        self.output.discard()
        free_bytes = shutil.disk_usage(local_cache.get_cache_directory()).free
        budget = ExtractionBudget(self.source_path, free_bytes * MAX_FREE_SPACE_FRACTION)
        # The members of an archive take at least its own size, unless some are filtered out.
        minimum_bytes = sum(map(self.archives.get_size_bytes, self.archives.names))
        dataclasses.replace(budget).reserve_space(0 if self.member_pattern else minimum_bytes)
        try:
            for name in self.archives.names:
                with self.archives.open(name) as (read_range, size_bytes):
                    path = self.archives.get_path(name)
                    archive = ArchiveReader(path, read_range, size_bytes, self.member_pattern)
                    self._extract_archive(archive, budget)
            if self.link_targets:
                self._dereference_symlinks(budget)
            if not self.output.files and not self.member_pattern:
                raise DatasetError(f"{self.source_path} contains no files, apart from OS metadata.")
            if self.replaced_names:
                log_warning(
                    f"{self.source_path} has several versions of "
                    f"{format_count(len(self.replaced_names), 'file')}, such as "
                    f"{min(self.replaced_names)}. As with tar, the last version was extracted."
                )
            return self.output.commit_copy(
                local_files.find_empty_directories(list(self.directories), self.output.files)
            )
        except LinkEscapeError as error:
            raise self._make_escape_error(str(error)) from None
        except OSError as error:
            if error.errno not in _NAME_ERRORS_BY_ERRNO:
                raise
            name = os.path.relpath(error.filename, self.output.root)
            raise self._make_name_error(name, error.errno) from error
        finally:
            self.output.discard()

    def _extract_archive(self, archive: ArchiveReader, budget: ExtractionBudget) -> None:
        """Extracts the members of `archive`, and counts them against `budget`."""

        def read_chunks(member: ArchiveMember) -> Iterator[bytes]:
            with translate_archive_errors(archive.name):
                for chunk in member.read_chunks():
                    yield chunk
                    progress_bar.update(archive.file.tell() - progress_bar.n)

        description = f"Extracting {posixpath.basename(archive.name)}"
        with archive.file, make_progress_bar(description, archive.size_bytes) as progress_bar:
            # A skipped member counts too, because skipping it in a tar decompresses it.
            for member in budget.reserve_members(archive):
                if member.member_type == "special" or not (name := self._get_output_name(member)):
                    continue
                if member.member_type == "directory":
                    self.directories.add(name)
                else:
                    self._add_member(archive, member, name, read_chunks(member))
            progress_bar.update(archive.size_bytes - progress_bar.n)

    def _get_output_name(self, member: ArchiveMember) -> str:
        """Returns the relative output path of `member`, or "" for the root or OS metadata."""
        if max(len(member.name), len(member.link_target)) > MAX_PATH_LENGTH:
            raise self._make_name_error(f"{member.name[:100]}...", errno.ENAMETOOLONG)
        if (name := posixpath.normpath(member.name)) in (".", "/"):
            return ""
        if _ESCAPING_PATH_PATTERN.match(name):
            raise self._make_escape_error(member.name)
        return "" if _OS_METADATA_PATTERN.search(name) else name

    def _add_member(
        self, archive: ArchiveReader, member: ArchiveMember, name: str, chunks: Iterator[bytes]
    ) -> None:
        """Extracts the file or link `member` of `archive` as `name`. A file contains `chunks`."""
        target = posixpath.normpath(member.link_target)
        if member.member_type == "hard link" and target == name and name in self.origins:
            return  # tar stores a file that is listed twice as a hard link to itself.
        previous_archive, previous_name = self.origins.get(name) or self._find_aliased_origin(name)
        if previous_archive not in ("", archive.name):
            raise DatasetError(
                f"Two archives contain {name}: {previous_archive} and {archive.name}.\n"
                "Pass them as a list to extract each into a separate directory."
            )
        previous_contents = self.output.files.pop(name, None) or self.link_targets.pop(name, None)
        if member.member_type == "file":
            self.output.write_file(name, self.fingerprint, chunks)
        elif member.member_type == "symlink":
            self.link_targets[name] = member.link_target
        elif target in self.link_targets:
            self.link_targets[name] = self.link_targets[target]
        elif target in self.output.files:
            self._copy_file(target, name)
        else:
            raise DatasetError(
                f"{self.source_path} contains {name}, a hard link to {member.link_target}, which "
                "was not extracted.\nRecreate the archive with: tar --hard-dereference"
            )
        self.origins[name] = archive.name, member.name
        contents = self.output.files.get(name) or self.link_targets.get(name)
        if previous_name and previous_contents != contents:
            # `tar --append` and `tar --update` store a new version under exactly the old name.
            if archive.is_zip or previous_name != member.name:
                raise DatasetError(
                    f"{archive.name} contains {previous_name!r} and {member.name!r}, which differ "
                    "but would be extracted to one file.\nRename one of them in the archive."
                )
            self.replaced_names.add(name)

    def _find_aliased_origin(self, name: str) -> tuple[str, str]:
        """Returns the origin of the file that a case-insensitive file system equates with `name`.

        The result is two empty strings if there is no such file.
        """
        root = self.output.root
        if os.path.isfile(path := f"{root}/{name}"):
            for other_name in self.output.files:
                if os.path.samefile(path, f"{root}/{other_name}"):
                    return self.origins[other_name]
        return "", ""

    def _dereference_symlinks(self, budget: ExtractionBudget) -> None:
        """Copies the target of each symlink, if all of the copies fit in `budget`."""
        directories = self.directories | local_files.get_parent_directories(self.origins)
        if conflicts := directories & self.link_targets.keys():
            raise self._make_name_error(min(conflicts), errno.EEXIST)
        resolver = LinkResolver(self.output.files, self.directories, self.link_targets)
        # Nested symlinks to directories multiply, so count the copies before writing any.
        for _, source in resolver.iterate_copies():
            budget.reserve_space(self.output.files[source][0] if source else 0)
        for name, source in resolver.iterate_copies():
            if source:
                self._copy_file(source, name)
            else:
                self.directories.add(name)
        if dangling_links := resolver.dangling_links:
            self.directories |= local_files.get_parent_directories(dangling_links)
            log_warning(
                f"Skipping {format_count(len(dangling_links), 'symlink')} with no target in "
                f"{self.source_path}, such as {dangling_links[0]}."
            )

    def _copy_file(self, source: str, name: str) -> None:
        """Copies the extracted file `source` to `name`."""
        self.output.write_file(
            name, self.fingerprint, read_file_chunks(f"{self.output.root}/{source}")
        )

    def _make_escape_error(self, name: str) -> DatasetError:
        return DatasetError(
            f"{self.source_path} contains {name!r}, which points outside the output directory.\n"
            "Nothing was extracted. Recreate the archive from inside the data directory, and "
            "follow its symlinks: tar --dereference"
        )

    def _make_name_error(self, name: str, error_number: int) -> DatasetError:
        return DatasetError(
            f"{self.source_path} contains {name}, {_NAME_ERRORS_BY_ERRNO[error_number]}.\n"
            "Rename it in the archive."
        )
