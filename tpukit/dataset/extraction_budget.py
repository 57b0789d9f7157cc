"""Rejects an archive whose members exceed the free disk space or the file count limit."""

import copy
import dataclasses
from collections.abc import Iterator

from tpukit.console import format_size
from tpukit.dataset import local_files
from tpukit.dataset.archive_member import CHUNK_BYTES, MAX_PATH_LENGTH, ArchiveMember
from tpukit.dataset.archives import ArchiveReader
from tpukit.errors import DatasetError

DISK_BLOCK_BYTES = 4096  # The minimum disk usage of a file.
# A tar's total is projected each time that it has used another SAMPLE_FRACTION of the limits.
# If the projection exceeds SCAN_FRACTION, all of the tar's headers are checked.
SAMPLE_FRACTION, SCAN_FRACTION = 0.002, 0.5


@dataclasses.dataclass
class ExtractionBudget:
    """Counts the members of the archives at `source_path`, which may fill `available_bytes`."""

    source_path: str
    available_bytes: float
    used_bytes: int = 0
    member_count: int = 0
    # Hashes bound the memory for deeply nested paths.
    directory_hashes: set[int] = dataclasses.field(default_factory=set)

    def reserve_space(self, size_bytes: int, member_count: int = 1) -> None:
        """Counts `member_count` members that total `size_bytes`, or raises `DatasetError`."""
        self.member_count += member_count
        self.used_bytes += size_bytes + member_count * DISK_BLOCK_BYTES
        local_files.check_file_count(self.member_count, self.source_path)
        if self.used_bytes > self.available_bytes:
            raise DatasetError(
                f"The contents of {self.source_path} don't fit: they require at least "
                f"{format_size(self.used_bytes)}, and local disk has "
                f"{format_size(self.available_bytes)} available.\nFree some space (`tpukit clean` "
                "removes earlier copies), or set TPUKIT_CACHE_DIR to a directory on a larger disk."
            )

    def reserve_members(self, archive: ArchiveReader) -> Iterator[ArchiveMember]:
        """Returns the members of `archive`, each of which is counted before it is yielded."""
        if not archive.is_zip:
            return self._reserve_tar_members(archive)
        members = list(archive.members)
        self.reserve_space(sum(member.size_bytes for member in members), member_count=0)
        for member in members:
            self.reserve_space(0, self._count_new_entries(member))
        return iter(members)

    def _reserve_tar_members(self, archive: ArchiveReader) -> Iterator[ArchiveMember]:
        """Yields the members of the tar `archive`, and raises early if they exceed a limit.

        A tar has no index, so its total is known only after a scan of the whole archive. That
        doubles the reading, and is therefore done only if the tar may come near a limit.
        """
        initial_budget, is_scanned = copy.deepcopy(self), False
        sample_fraction, sample_offset = self._get_used_fraction(), 0
        for member in archive.members:
            projected_growth = 0.0
            if (growth := self._get_used_fraction() - sample_fraction) > SAMPLE_FRACTION:
                offset = archive.file.tell()
                # The decompressor reads ahead, so up to a chunk before `offset` is still pending.
                pending_bytes = archive.size_bytes - offset + CHUNK_BYTES
                projected_growth = growth * pending_bytes / max(1, offset - sample_offset)
                sample_fraction, sample_offset = self._get_used_fraction(), offset
            self.reserve_space(member.size_bytes, self._count_new_entries(member))
            if not is_scanned and self._get_used_fraction() + projected_growth > SCAN_FRACTION:
                initial_budget.scan_archive(archive)
                is_scanned = True
            yield member

    def scan_archive(self, archive: ArchiveReader) -> None:
        """Counts every member of `archive` through a second reader, without extracting any."""
        with (reader := archive.create_second_reader()).file:
            for member in reader.members:
                self.reserve_space(member.size_bytes, self._count_new_entries(member))

    def _count_new_entries(self, member: ArchiveMember) -> int:
        """Returns 1 for `member`, plus the number of its parent directories that are new."""
        path, entry_count = member.name[:MAX_PATH_LENGTH].rstrip("/"), 1
        if member.member_type == "directory":
            self.directory_hashes.add(hash(path))
        while (path := path.rpartition("/")[0]) and hash(path) not in self.directory_hashes:
            self.directory_hashes.add(hash(path))
            entry_count += 1
        return entry_count

    def _get_used_fraction(self) -> float:
        """Returns the sum of the used fractions of the disk space and of the file count limit."""
        return self.used_bytes / self.available_bytes + self.member_count / local_files.MAX_FILES
