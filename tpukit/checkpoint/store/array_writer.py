"""Reuses each array of a save, or writes it to the shared weights or the files of the run."""

import contextlib
import errno
import secrets
from collections.abc import Collection, Iterable

from tpukit.checkpoint.format import array_files
from tpukit.checkpoint.format.arrays import LazyArrays, add_checksums, get_total_bytes
from tpukit.checkpoint.format.manifest import (
    RUN_NAME_PATTERN,
    ArrayFileInfo,
    ArrayIndex,
    ArrayMetadata,
    CheckpointKind,
    CorruptCheckpointError,
)
from tpukit.checkpoint.store import deletion
from tpukit.checkpoint.store.checkpoint_directory import CheckpointDirectory
from tpukit.checkpoint.store.deduplication import (
    MIN_REUSE_BYTES,
    DeduplicationIndex,
    add_candidate_checksums,
)
from tpukit.checkpoint.store.directory_scan import DirectoryScan
from tpukit.checkpoint.store.failover import FailoverStorage
from tpukit.console import format_size, log_warning

RESERVED_CHECKPOINT_COUNT = 5  # how many checkpoints must fit in addition to the frozen weights
_EMPTY_INDEX = ArrayIndex((), {})


class MissingFileError(OSError):
    """Raised when a file that a save would reuse is missing and its arrays were not copied."""


class ArrayWriter:
    """Writes the arrays of a save that are not stored yet.

    `deduplication_index` lists the stored arrays, as of the last `refresh_listing` or save.
    """

    def __init__(self, storage: FailoverStorage, directory: CheckpointDirectory) -> None:
        self._storage, self._directory = storage, directory
        self._shared_weights = directory.shared_weights
        name = storage.url.rpartition("/")[2]
        # Only a run directory has sibling runs to share weights with.
        self._run_name = name if RUN_NAME_PATTERN.fullmatch(name) else ""
        self._unstored_weights = _EMPTY_INDEX  # frozen weights for which there was no space
        self._scan = DirectoryScan({}, {}, {})
        self.deduplication_index = DeduplicationIndex([], {})

    def refresh_listing(self, scan: DirectoryScan, exclude_unverified: bool = False) -> None:
        """Rebuilds `deduplication_index` from `scan`, since any stored file may have been lost.

        `exclude_unverified` omits the shared files that the first save must verify before reuse.
        That save then gets a copy of their arrays, with which it can repair a corrupt file.
        """
        if self._run_name and not self._storage.has_pending_files:
            with contextlib.suppress(OSError):
                self._shared_weights.refresh_listing()
        self._scan = scan
        self._rebuild_index()
        if exclude_unverified:
            self._rebuild_index(
                excluded_names={
                    name
                    for name, file in self.deduplication_index.files.items()
                    if (name, file.size) not in scan.referenced_files
                    and not self._shared_weights.is_verified(file)
                }
            )

    def _rebuild_index(self, excluded_names: Collection[str] = ()) -> None:
        """Sets `deduplication_index` from the last listing, less corrupt and `excluded_names`."""
        latest_indexes = (
            ArrayIndex(
                checkpoint.files,
                {name: metadata for name, metadata in checkpoint.arrays.items() if metadata.file},
            )
            for checkpoint in self._scan.valid_checkpoints[-1:]
        )
        self.deduplication_index = DeduplicationIndex(
            [*self._shared_weights.list_indexes(), *latest_indexes, self._unstored_weights],
            self._scan.file_sizes | self._shared_weights.file_sizes,
            {*excluded_names, *self._directory.file_errors},
        )

    def record_save(self, index: ArrayIndex) -> None:
        """Records that a manifest references `index`, so that the next save can reuse its files."""
        self._verify_shared_files(index.files)
        self.deduplication_index = DeduplicationIndex(
            [index], {file.name: file.size for file in index.files}, self._directory.file_errors
        )

    def write(
        self,
        lazy_arrays: LazyArrays,
        sequence: int,
        checkpoint_kind: CheckpointKind,
        parallel: bool,
    ) -> ArrayIndex:
        """Writes the `lazy_arrays` that are not stored yet, and returns an index of all of them."""
        lazy_arrays = add_candidate_checksums(lazy_arrays, self.deduplication_index)
        require_file = checkpoint_kind != "progress"
        metadata_by_name = self.deduplication_index.find_reusable_arrays(lazy_arrays, require_file)
        # A resumed run must not wait for a long read before its first commit, so `record_save`
        # verifies the files that the run references already.
        self._verify_shared_files(
            file
            for file in self._get_reused_files(metadata_by_name)
            if require_file or (file.name, file.size) not in self._scan.referenced_files
        )
        if self._directory.file_errors or self._shared_weights.list_broken_files(()):
            lazy_arrays = self._repair_shared_files(lazy_arrays, parallel)
            self._rebuild_index()
            metadata_by_name = self.deduplication_index.find_reusable_arrays(
                lazy_arrays, require_file
            )
        remaining = {
            name: lazy_array
            for name, lazy_array in lazy_arrays.items()
            if name not in metadata_by_name
        }
        # A background save has no copy of a live array, which training may have changed since.
        if parallel and any(lazy_array.is_live_array for lazy_array in remaining.values()):
            self.record_save(_EMPTY_INDEX)
            raise MissingFileError("the files of some unchanged arrays are missing or corrupt")
        frozen_index = self._write_frozen_weights(remaining, parallel)
        run_index = self._write_run_files(
            {name: array for name, array in remaining.items() if name not in frozen_index.arrays},
            sequence,
            parallel,
        )
        metadata_by_name |= frozen_index.arrays | run_index.arrays
        reused_files = self._get_reused_files(metadata_by_name)
        return ArrayIndex(
            (*run_index.files, *frozen_index.files, *reused_files),
            {name: metadata_by_name[name] for name in lazy_arrays},
        )

    def _get_reused_files(self, metadata_by_name: dict[str, ArrayMetadata]) -> list[ArrayFileInfo]:
        """Returns the files in `deduplication_index` that `metadata_by_name` references."""
        names = {metadata.file for metadata in metadata_by_name.values()}
        return [file for name, file in self.deduplication_index.files.items() if name in names]

    def _verify_shared_files(self, files: Iterable[ArrayFileInfo]) -> None:
        """Adds each corrupt shared file among `files` to the `file_errors` of the directory."""
        for file in files:
            is_unchecked = file.is_shared and file.name not in self._directory.file_errors
            if is_unchecked and not self._storage.has_pending_files:
                try:
                    self._shared_weights.verify_file(file)
                except (CorruptCheckpointError, OSError) as error:
                    if isinstance(error, OSError) and not self._storage.is_primary_writable():
                        return  # This is an outage, so a later save verifies the file.
                    self._directory.record_file_error(file.name, error)
                    log_warning(
                        f"{self._shared_weights.storage.url}/{file.basename} is corrupt, so this "
                        "run stores its frozen weights again."
                    )

    def _repair_shared_files(self, lazy_arrays: LazyArrays, parallel: bool) -> LazyArrays:
        """Rewrites the corrupt and missing shared files from `lazy_arrays`, where possible.

        Returns `lazy_arrays` with the checksums of the frozen weights.
        """
        frozen_weights = dict(
            add_checksums(
                (name, array)
                for name, array in lazy_arrays.items()
                if array.role == "base" and not (parallel and array.is_live_array)
            )
        )
        if not self._storage.has_pending_files:
            with contextlib.suppress(OSError):  # The weights are then written as new ones.
                for file in self._shared_weights.repair_files(
                    self._directory.file_errors, frozen_weights, parallel
                ):
                    self._directory.clear_file_error(file)
        return {**lazy_arrays, **frozen_weights}

    def _write_run_files(
        self, lazy_arrays: LazyArrays, sequence: int, parallel: bool
    ) -> ArrayIndex:
        """Writes `lazy_arrays` to the run directory as the files of checkpoint `sequence`.

        Arrays that are likely to be reused get separate files, so the other files can be deleted.
        """
        unchanged = {
            name: lazy_array
            for name, lazy_array in lazy_arrays.items()
            if lazy_array.role in ("base", "steady")
        }
        changed = {name: array for name, array in lazy_arrays.items() if name not in unchanged}
        layout = array_files.plan_file_layout(
            [changed, unchanged]
            if get_total_bytes(unchanged) >= MIN_REUSE_BYTES
            else [lazy_arrays],
            f"{sequence:06d}-{secrets.token_hex(4)}",
        )
        with deletion.discard_on_error(layout, self._storage):
            return array_files.write_arrays(self._storage, layout, parallel)

    def _write_frozen_weights(self, lazy_arrays: LazyArrays, parallel: bool) -> ArrayIndex:
        """Writes the frozen weights in `lazy_arrays` to the shared directory.

        Returns their index. The index is empty during an outage, when frozen weights go to local
        disk with the other arrays. It has only checksums if there is no space for the weights.
        """
        frozen_weights = {
            name: lazy_array
            for name, lazy_array in lazy_arrays.items()
            if lazy_array.role == "base"
        }
        if (
            (frozen_bytes := get_total_bytes(frozen_weights)) < MIN_REUSE_BYTES
            or not self._run_name
            or self._storage.has_pending_files
        ):
            return _EMPTY_INDEX
        try:
            if (
                self._shared_weights.storage.get_free_bytes()
                < frozen_bytes
                + RESERVED_CHECKPOINT_COUNT * (get_total_bytes(lazy_arrays) - frozen_bytes)
            ):
                raise OSError(errno.ENOSPC, "Not enough free space")
            return self._shared_weights.write_weights(self._run_name, frozen_weights, parallel)
        except OSError as error:
            if not self._storage.is_failover_enabled:
                raise
            # Drive raises the same error for an exhausted quota and for an outage. A small write
            # succeeds only in the first case.
            if not self._storage.is_primary_writable():
                return _EMPTY_INDEX
            if not self._unstored_weights.arrays:
                log_warning(
                    f"The frozen weights ({format_size(frozen_bytes)}) can't be stored in "
                    f"{self._shared_weights.storage.url}: {error.strerror}. "
                    "Checkpoints contain all other state. "
                    "To resume or restore, load the same pretrained weights first, as this run did."
                )
            self._unstored_weights = array_files.compute_metadata(frozen_weights)
            return self._unstored_weights
