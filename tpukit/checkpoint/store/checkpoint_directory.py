"""Scans, loads and commits the manifests and array files in one storage."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from tpukit.checkpoint import memory_limits
from tpukit.checkpoint.format import array_files, arrays, manifest, ownership
from tpukit.checkpoint.format.arrays import LazyArray, LazyArrays
from tpukit.checkpoint.format.manifest import (
    SHARED_PATH_PREFIX,
    ArrayFileInfo,
    ArrayMetadata,
    Checkpoint,
    CorruptCheckpointError,
)
from tpukit.checkpoint.store import deletion
from tpukit.checkpoint.store.deduplication import DeduplicationIndex
from tpukit.checkpoint.store.directory_scan import DirectoryScan
from tpukit.checkpoint.store.metric_log import MetricLog
from tpukit.checkpoint.store.shared_weights import SharedWeightsStore
from tpukit.errors import ConcurrentWriterError
from tpukit.storage.base import Storage

# Maps an array name to the live array that a restore would overwrite.
type LiveArrayLookup = Callable[[str], LazyArray | None]
LOAD_PRETRAINED_HINT = "Load the same pretrained weights into the model first"
# Above this size, paging in new memory for all the arrays is slower than reading them twice.
MAX_PRELOAD_BYTES = 512 << 20


class CheckpointDirectory:
    """The checkpoints in `storage`, with a cache of the manifests read and file errors found."""

    def __init__(self, storage: Storage, shared_weights: SharedWeightsStore) -> None:
        self.storage, self.shared_weights = storage, shared_weights
        self.metric_log = MetricLog(storage)
        self.file_errors: dict[str, str] = {}  # error messages by file name
        self._manifest_cache: dict[str, Checkpoint] = {}  # manifests are immutable
        self._foreign_files: set[tuple[str, int]] = set()  # (name, size) of the user's files

    def scan_manifests(self) -> DirectoryScan:
        """Reads the manifests and checks file sizes. Only `load_arrays` reads array data."""
        scan = DirectoryScan(self.storage.list().file_sizes, {}, {})
        self._manifest_cache = {
            name: checkpoint
            for name, checkpoint in self._manifest_cache.items()
            if name in scan.file_sizes
        }
        self.metric_log.refresh_listing(scan.file_sizes)
        array_sequences = {
            int(match[1])
            for match in map(manifest.ARRAY_FILE_PATTERN.fullmatch, scan.file_sizes)
            if match
        }
        empty_file_errors = {}
        for name, size_bytes in scan.file_sizes.items():
            if not (match := manifest.MANIFEST_NAME_PATTERN.fullmatch(name)):
                continue
            sequence = int(match[1])
            if sequence not in array_sequences and (name, size_bytes) in self._foreign_files:
                continue
            try:
                if name not in self._manifest_cache:
                    data = manifest.read_json_bytes(self.storage, name)
                    self._manifest_cache[name] = self.metric_log.read_segments(
                        manifest.decode_manifest(data, name)
                    )
                scan.checkpoints[sequence] = self._manifest_cache[name]
                self._check_written_files(self._manifest_cache[name], scan.file_sizes)
            except CorruptCheckpointError as error:
                is_managed = sequence in scan.checkpoints or sequence in array_sequences
                if is_managed or (size_bytes and self.is_managed_file(name, scan)):
                    scan.integrity_errors[sequence] = str(error)
                elif not size_bytes:
                    empty_file_errors[sequence] = str(error)
            except FileNotFoundError:
                scan.integrity_errors[sequence] = f"{name} was deleted while it was being read"
        # An empty manifest has no ownership marker. Report it as corrupt only if no other manifest
        # exists, so that training never restarts silently.
        return scan if scan.sequences else DirectoryScan(scan.file_sizes, {}, empty_file_errors)

    def is_managed_file(self, name: str, scan: DirectoryScan) -> bool:
        """Returns whether tpukit wrote `name`, judging by a manifest in `scan` or by its header."""
        key = name, scan.file_sizes[name]
        if name in self._manifest_cache or key in scan.referenced_files:
            return True
        if key not in self._foreign_files and not ownership.is_managed_file(self.storage, name):
            self._foreign_files.add(key)
        return key not in self._foreign_files

    def _check_written_files(self, checkpoint: Checkpoint, file_sizes: dict[str, int]) -> None:
        """Raises if a file written for `checkpoint` is missing, the wrong size or known corrupt."""
        for file in (file for file in checkpoint.files if checkpoint.is_writer_of(file.name)):
            if file.name not in file_sizes:
                raise CorruptCheckpointError(f"{file.name} is missing")
            if file_sizes[file.name] != file.size:
                raise CorruptCheckpointError(
                    f"{file.name} has {file_sizes[file.name]} bytes, not {file.size}"
                )
            if file.name in self.file_errors:
                raise CorruptCheckpointError(self.file_errors[file.name])

    def load_arrays(
        self, checkpoint: Checkpoint, get_live_array: LiveArrayLookup, stack: contextlib.ExitStack
    ) -> LazyArrays:
        """Verifies and returns the arrays of `checkpoint`, whose files `stack` closes.

        An unchanged array needs no file if `get_live_array` returns one with equal contents.
        """
        live_arrays = _find_matching_live_arrays(checkpoint, get_live_array)
        metadata_by_name = {
            name: metadata
            for name, metadata in checkpoint.arrays.items()
            if name not in live_arrays
        }
        while True:
            known_errors = set(self.file_errors)
            try:
                # The files of a failed attempt are closed at once, which frees their downloads.
                with contextlib.ExitStack() as file_stack:
                    stored_arrays = self._read_arrays(checkpoint, metadata_by_name, file_stack)
                    stack.push(file_stack.pop_all())
                return arrays.merge_shards(live_arrays | stored_arrays)
            except CorruptCheckpointError:
                # If a shared file proved corrupt, another set of weights may have equal arrays.
                new_errors = self.file_errors.keys() - known_errors
                if not any(name.startswith(SHARED_PATH_PREFIX) for name in new_errors):
                    raise

    def _read_arrays(
        self,
        checkpoint: Checkpoint,
        metadata_by_name: dict[str, ArrayMetadata],
        stack: contextlib.ExitStack,
    ) -> dict[str, LazyArray]:
        """Verifies and returns the arrays in `metadata_by_name`, reading the files in parallel.

        If the arrays are large or don't fit in memory, each is read again on demand while `stack`
        is open.
        """
        metadata_by_file = self._locate_arrays(checkpoint, metadata_by_name)

        def read_files(load_into_memory: bool) -> dict[str, LazyArray]:
            with ThreadPoolExecutor(self.storage.max_concurrent_transfers, "tpukit-verify") as pool:
                results = pool.map(
                    lambda file: self.read_file(
                        file, stack, metadata_by_file[file], load_into_memory
                    ),
                    metadata_by_file,
                )
                return {name: array for result in results for name, array in result.items()}

        size_bytes = sum(metadata.nbytes for metadata in metadata_by_name.values())
        if size_bytes <= MAX_PRELOAD_BYTES and memory_limits.can_allocate(size_bytes):
            with contextlib.suppress(MemoryError):
                return read_files(load_into_memory=True)
        return read_files(load_into_memory=False)

    def _locate_arrays(
        self, checkpoint: Checkpoint, metadata_by_name: dict[str, ArrayMetadata]
    ) -> Mapping[ArrayFileInfo, dict[str, ArrayMetadata] | None]:
        """Groups `metadata_by_name` by the file to read, which may substitute for a lost one."""
        if not checkpoint.arrays:  # Format 1 doesn't list the arrays in its files.
            return dict.fromkeys(checkpoint.files)
        run_filenames = {file.name for file in checkpoint.files if not file.is_shared}
        shared_index = DeduplicationIndex([], {})
        if any(metadata.file not in run_filenames for metadata in metadata_by_name.values()):
            self.shared_weights.refresh_listing()
            shared_index = DeduplicationIndex(
                self.shared_weights.list_indexes(), self.shared_weights.file_sizes, self.file_errors
            )
        files_by_name = {file.name: file for file in checkpoint.files} | shared_index.files
        metadata_by_file = collections.defaultdict[ArrayFileInfo, dict[str, ArrayMetadata]](dict)
        for name, metadata in metadata_by_name.items():
            if metadata.file not in run_filenames and metadata.file not in shared_index.files:
                # This run or another may have stored the frozen weights again since.
                metadata = shared_index.find_duplicate(metadata) or metadata
            if not metadata.file:
                raise CorruptCheckpointError(
                    f"its frozen weights were not stored for lack of space. {LOAD_PRETRAINED_HINT}"
                )
            metadata_by_file[files_by_name[metadata.file]][name] = metadata
        return metadata_by_file

    def read_file(
        self,
        file_info: ArrayFileInfo,
        stack: contextlib.ExitStack,
        metadata_by_name: dict[str, ArrayMetadata] | None = None,
        load_into_memory: bool = False,
    ) -> LazyArrays:
        """Opens the file `file_info` on `stack`, and calls `array_files.read_arrays` on it.

        If the file is corrupt or missing, records that, and raises `CorruptCheckpointError`.
        """
        storage = self.shared_weights.storage if file_info.is_shared else self.storage
        try:
            file = stack.enter_context(storage.open(file_info.basename))
            return array_files.read_arrays(file, file_info, metadata_by_name, load_into_memory)
        except (CorruptCheckpointError, FileNotFoundError) as error:
            self.record_file_error(file_info.name, error)
            raise CorruptCheckpointError(self.file_errors[file_info.name]) from None

    def record_file_error(self, name: str, error: Exception) -> None:
        """Records that `error` makes the file `name` unusable, so that no save reuses it."""
        message = f"{name} is missing" if isinstance(error, FileNotFoundError) else str(error)
        is_shared = name.startswith(SHARED_PATH_PREFIX)
        self.file_errors[name] = f"{message}. {LOAD_PRETRAINED_HINT}" if is_shared else message

    def clear_file_error(self, file: ArrayFileInfo) -> None:
        """Records that `file` has been repaired."""
        self.file_errors.pop(file.name, None)

    def commit_manifest(self, checkpoint: Checkpoint) -> None:
        """Commits `checkpoint` by creating its manifest. Its array files must already exist."""
        self.create_file(checkpoint.manifest_name, manifest.encode_manifest(checkpoint))
        self._manifest_cache[checkpoint.manifest_name] = checkpoint

    def create_file(self, name: str, content: bytes) -> None:
        """Creates the file `name`, or raises `ConcurrentWriterError` if another process has."""
        try:
            self.storage.create(name, [content])
        except FileExistsError:
            raise self.make_second_writer_error() from None

    def copy_checkpoint_from(self, checkpoint: Checkpoint, source: "CheckpointDirectory") -> None:
        """Copies `checkpoint` from `source` to this directory, unless it is corrupt."""
        self.shared_weights.copy_weights_from(
            source.shared_weights, {file.name for file in checkpoint.files}
        )
        existing_files = self.storage.list().file_sizes
        files = tuple(file for file in checkpoint.files if file not in source.metric_log.lost_files)
        checkpoint = dataclasses.replace(checkpoint, files=files)
        with contextlib.suppress(CorruptCheckpointError, FileNotFoundError):
            for file in checkpoint.files:
                if not (file.name in existing_files or file.is_shared):
                    array_files.copy_file(file, source.storage, self.storage)
            self.commit_manifest(checkpoint)

    def delete_files(self, names: list[str], scan: DirectoryScan) -> None:
        """Deletes those of `names` that tpukit wrote. `names` were planned from `scan`."""
        deletion.delete_files(self.storage, names, lambda name: self.is_managed_file(name, scan))

    def make_second_writer_error(self) -> ConcurrentWriterError:
        """Returns the error that reports another process writing to this directory."""
        return ConcurrentWriterError(
            f"Another process is saving this run to {self.storage.url}.\n"
            "Its checkpoints are untouched. Stop it and run this again, "
            "or give each process its own directory."
        )


def _find_matching_live_arrays(
    checkpoint: Checkpoint, get_live_array: LiveArrayLookup
) -> dict[str, LazyArray]:
    """Returns, by name, the live arrays that equal the reused arrays of `checkpoint`."""
    metadata_by_name = {
        name: metadata
        for name, metadata in checkpoint.arrays.items()
        if not checkpoint.is_writer_of(metadata.file)
    }
    candidates = (
        (name, live_array)
        for name, metadata in metadata_by_name.items()
        if (live_array := get_live_array(name))
        and live_array.shape == metadata.shape
        and live_array.role != "gathered"
    )
    equal_by_name = {
        name: live_array
        for name, live_array in arrays.add_checksums(candidates)
        if live_array.content_key == metadata_by_name[name].content_key
    }
    # Also match by content under other names, because a callback may keep a copy of the weights.
    equal_by_content = {live_array.content_key: live_array for live_array in equal_by_name.values()}
    return {
        name: equal_by_name.get(name, duplicate)._replace(is_live_array=name in equal_by_name)
        for name, metadata in metadata_by_name.items()
        if (duplicate := equal_by_content.get(metadata.content_key))
    }
