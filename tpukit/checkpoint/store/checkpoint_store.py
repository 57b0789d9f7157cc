"""Loads the latest valid checkpoint of one run, saves new checkpoints and prunes old ones."""

import contextlib
import dataclasses
import fcntl
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

from tpukit.checkpoint import policy
from tpukit.checkpoint.format import manifest
from tpukit.checkpoint.format.arrays import LazyArrays
from tpukit.checkpoint.format.manifest import (
    ArrayIndex,
    ArrayMetadata,
    Checkpoint,
    CorruptCheckpointError,
)
from tpukit.checkpoint.store import deletion, disk_full, last_writer, shared_references
from tpukit.checkpoint.store.array_writer import ArrayWriter
from tpukit.checkpoint.store.checkpoint_directory import CheckpointDirectory, LiveArrayLookup
from tpukit.checkpoint.store.directory_scan import DirectoryScan
from tpukit.checkpoint.store.failover import FailoverStorage, check_writable
from tpukit.checkpoint.store.pending_uploads import get_fallback_path
from tpukit.console import log_warning
from tpukit.errors import CheckpointError, StorageError, UsageError
from tpukit.storage.base import Storage
from tpukit.storage.retry import RetryingStorage

type CheckpointFilter = Callable[[Checkpoint], bool]

_UNWRITABLE_DIRECTORY_HINT = "Pass a directory that you can write to, or set TPUKIT_CHECKPOINT_DIR."
_UNWRITABLE_CACHE_HINT = "Set TPUKIT_CACHE_DIR to a local directory that you can write to."
# Closing any descriptor of a file releases the POSIX lock of the process on that file. These locks
# ensure that each lock file is open only once.
_thread_locks: dict[str, threading.Lock] = {}
os.register_at_fork(after_in_child=_thread_locks.clear)


@contextlib.contextmanager
def translate_read_errors(url: str) -> Iterator[None]:
    """Converts an `OSError` from reading `url` into a `StorageError` with a hint."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Can't read the checkpoints in {url}: {error.strerror or error}.\n"
            "Nothing was changed, and training did not start from zero. "
            "Check the location, then run this again."
        ) from error


@contextlib.contextmanager
def translate_write_errors(
    storage: Storage, hint: str = _UNWRITABLE_DIRECTORY_HINT
) -> Iterator[None]:
    """Converts an `OSError` from writing to `storage` into a `StorageError` with `hint`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Can't write checkpoints to {storage.url}: {error.strerror or error}.\n"
            + (
                disk_full.format_disk_full_hint(storage)
                if disk_full.is_disk_full_error(error)
                else hint
            )
        ) from error


@contextlib.contextmanager
def _suppress_disk_full() -> Iterator[None]:
    """Suppresses an `OSError` that reports a full disk or an exhausted quota."""
    try:
        yield
    except OSError as error:
        if not disk_full.is_disk_full_error(error):
            raise


class CheckpointStore:
    """The checkpoints of one run. Any process may read, and writing requires the write lock."""

    can_save_in_background = can_fail_over = True

    def __init__(self, primary_storage: RetryingStorage) -> None:
        self.url = primary_storage.url
        shared_weights = shared_references.open_shared_weights(primary_storage)
        handler = disk_full.DiskFullHandler(CheckpointDirectory(primary_storage, shared_weights))
        self.storage = FailoverStorage(primary_storage, handler.write_with_eviction)
        self.directory = CheckpointDirectory(self.storage, shared_weights)
        self.array_writer = ArrayWriter(self.storage, self.directory)
        self.last_sequence = 0  # the highest sequence number that this writer has seen or attempted

    def list_checkpoints(self) -> list[Checkpoint]:
        """Returns the checkpoints, oldest first, except those that a scan shows to be corrupt."""
        with translate_read_errors(self.url):
            return self.directory.scan_manifests().valid_checkpoints

    def is_empty(self) -> bool:
        """Returns whether the run has no manifest, valid or corrupt."""
        with translate_read_errors(self.url):
            return not self.directory.scan_manifests().sequences

    @contextlib.contextmanager
    def load(
        self,
        checkpoint_filter: CheckpointFilter = lambda checkpoint: True,
        get_live_array: LiveArrayLookup = lambda name: None,
    ) -> Iterator[tuple[Checkpoint, LazyArrays]]:
        """Yields the latest valid checkpoint that `checkpoint_filter` accepts, and its arrays.

        An unchanged array needs no file if `get_live_array` returns one with equal contents.
        """
        with contextlib.ExitStack() as stack:
            with translate_read_errors(self.url):
                loaded = self._open_latest_valid(checkpoint_filter, get_live_array, stack)
            try:
                yield loaded
            except (CorruptCheckpointError, OSError) as error:
                raise CheckpointError(
                    f"Reading step {loaded[0].step} from {self.url} failed: {error}.\n"
                    "Run this again."
                ) from error

    def make_checkpoint_filter(self, which: Any) -> CheckpointFilter:
        """Returns a filter for `which`, which is "latest", "best" or a step.

        Raises `CheckpointError` if the best checkpoint or the step does not exist.
        """
        if not (isinstance(which, Integral) or which in ("latest", "best")):
            raise UsageError(f'which must be "latest", "best" or a step. Got {which!r}.')
        if which == "latest":
            return lambda checkpoint: True
        checkpoints = self.list_checkpoints()
        if which == "best":
            if not (best_checkpoint := policy.find_best_checkpoint(checkpoints)):
                raise CheckpointError(
                    f"{self.url} has no best checkpoint, since its run monitored nothing.\nUse "
                    'which="latest". Or give SafeCheckpoint a monitor, or Checkpointer a score.'
                )
            return lambda checkpoint: checkpoint.sequence == best_checkpoint.sequence
        if which not in (steps := sorted({checkpoint.step for checkpoint in checkpoints})):
            raise CheckpointError(f"{self.url} has no step {which}. Pick one of {steps}.")
        return lambda checkpoint: checkpoint.step == which

    def _open_latest_valid(
        self,
        checkpoint_filter: CheckpointFilter,
        get_live_array: LiveArrayLookup,
        stack: contextlib.ExitStack,
    ) -> tuple[Checkpoint, LazyArrays]:
        """Opens, on `stack`, the latest valid checkpoint that `checkpoint_filter` accepts.

        Logs a warning for each newer corrupt checkpoint, and raises if none is valid.
        """
        scan, error_messages = self.directory.scan_manifests(), []
        for sequence in sorted(scan.sequences, reverse=True):
            if (checkpoint := scan.checkpoints.get(sequence)) and not checkpoint_filter(checkpoint):
                continue
            try:
                checkpoint = scan.get_valid_checkpoint(sequence)
                lazy_arrays = self.directory.load_arrays(checkpoint, get_live_array, stack)
            except CorruptCheckpointError as error:
                storage = self.storage.get_storage_for(manifest.format_manifest_name(sequence))
                error_messages.append(f"{storage.url}: {error}")
                continue
            for message in error_messages:
                log_warning(f"Skipped a corrupt checkpoint in {message}.")
            return checkpoint, lazy_arrays
        raise CheckpointError(
            "\n  ".join([f"No checkpoint in {self.url} can be used.", *error_messages])
            + "\nNothing was changed. If the files are still syncing, wait and run this again. "
            "To start a new run, pass another name= or directory."
        )

    @contextlib.contextmanager
    def acquire_local_lock(self, is_writer: bool = False) -> Iterator[None]:
        """Locks the run on this machine, or raises if it is locked.

        A writer waits for maintenance instead. A writer on another machine is detected by its
        conflicting sequence numbers.
        """
        lock_path = get_fallback_path(self.url).with_suffix(".lock")
        if not (thread_lock := _thread_locks.setdefault(str(lock_path), threading.Lock())).acquire(
            blocking=False
        ):
            raise self.directory.make_second_writer_error()
        with contextlib.ExitStack() as stack:
            stack.callback(thread_lock.release)
            # If a full disk prevents creating the lock file, no other process has locked it.
            with (
                translate_write_errors(self.storage.fallback_storage, _UNWRITABLE_CACHE_HINT),
                _suppress_disk_full(),
            ):
                lock_path.parent.mkdir(parents=True, exist_ok=True)
                lock_file = stack.enter_context(open(lock_path, "wb"))
                # Writers lock byte 0, and everyone locks byte 1. These locks are released on exit,
                # and forked data workers do not inherit them.
                try:
                    fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 0 if is_writer else 1)
                except (BlockingIOError, PermissionError):
                    raise self.directory.make_second_writer_error() from None
                fcntl.lockf(lock_file, fcntl.LOCK_EX, 1, 1)
                if is_writer:
                    last_writer.record_writer(self.url)
            yield

    @contextlib.contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Makes this process the writer of the run, and verifies that the storage is writable."""
        with self.acquire_local_lock(is_writer=True):
            # A full disk is not an error here, because a save evicts old checkpoints.
            with translate_write_errors(self.storage.primary_storage), _suppress_disk_full():
                self.storage.list()
                if self.storage.has_stale_pending_files:
                    self.storage.clear_fallback_storage()
                check_writable(self.storage.primary_storage)
            with translate_read_errors(self.url):
                scan = self.directory.scan_manifests()
            self.last_sequence = max(scan.sequences, default=0)
            self.array_writer.refresh_listing(scan, exclude_unverified=True)
            self._delete_partial_shared_weights()
            with self.storage.enable_failover() if self.can_fail_over else contextlib.nullcontext():
                yield

    def save(
        self, pending_checkpoint: Checkpoint, lazy_arrays: LazyArrays, keep: int, parallel: bool
    ) -> Mapping[str, ArrayMetadata]:
        """Writes `lazy_arrays`, commits `pending_checkpoint`, and prunes to `keep` checkpoints.

        Returns the array metadata by name. Raises `OSError` if no storage accepts the checkpoint.
        """
        self._refresh_listing()
        self.last_sequence += 1
        index = self.array_writer.write(
            lazy_arrays, self.last_sequence, pending_checkpoint.kind, parallel
        )
        self._commit_checkpoint(pending_checkpoint, index, keep)
        self.array_writer.record_save(index)
        return index.arrays

    def write_sidecar(self, fields: dict[str, Any]) -> None:
        """Stores `fields` beside the last checkpoint. It is optional, so nothing is retried."""
        if not self.storage.has_pending_files:
            with contextlib.suppress(OSError):
                self.storage.wrapped_storage.create(
                    manifest.format_sidecar_name(self.last_sequence), [manifest.encode_json(fields)]
                )

    def prune_and_upload(self, keep: int) -> None:
        """Prunes to `keep` checkpoints and uploads pending files. A later call retries failures."""
        with contextlib.suppress(OSError):
            self._delete_old_checkpoints(keep)
            if self.storage.has_pending_files:
                try:
                    self.storage.upload_pending_files()
                except FileExistsError:
                    raise self.directory.make_second_writer_error() from None
                self._delete_old_checkpoints(keep)

    def divert_if_missing(self) -> None:
        """Sends later saves to local disk if the run's directory is gone, as with a lost mount."""
        self.storage.divert_if_missing()

    def _delete_old_checkpoints(self, keep: int) -> None:
        """Deletes the checkpoints that the retention policy does not preserve for `keep`."""
        scan = self._scan_as_only_writer()
        plan = deletion.plan_pruning(scan, keep, self.last_sequence)
        if not self.storage.has_pending_files:
            self.directory.delete_files(plan, scan)
        else:  # The primary keeps its checkpoints, because the newer ones are only on local disk.
            pending_names = self.storage.fallback_storage.list().file_sizes
            deletion.delete_files(
                self.storage.fallback_storage, plan, lambda name: name in pending_names
            )

    def _delete_partial_shared_weights(self) -> None:
        """Deletes the shared weights that this run was killed while writing.

        Such files have no index. Files whose index was lost are kept if a manifest references them.
        """
        shared_weights = self.directory.shared_weights
        run_name = self.url.rpartition("/")[2]
        file_sizes = {
            name: size_bytes
            for name, size_bytes in shared_weights.file_sizes.items()
            if (match := manifest.SHARED_FILE_PATTERN.fullmatch(name))
            and match["run"] == run_name
            and f"{manifest.SHARED_PATH_PREFIX}{match['stem']}.json"
            not in shared_weights.file_sizes
        }
        if file_sizes:
            with contextlib.suppress(OSError, CheckpointError):
                scans = shared_references.scan_directory_tree(
                    self.storage.get_parent(), shared_weights
                )
                for plan in deletion.plan_weight_deletion(file_sizes, {}, scans, run_name).values():
                    shared_weights.delete_files(plan)

    def _scan_as_only_writer(self) -> DirectoryScan:
        """Returns a scan of the directory, or raises if another writer has saved to it."""
        scan = self.directory.scan_manifests()
        if max(scan.sequences, default=0) > self.last_sequence:
            raise self.directory.make_second_writer_error()
        return scan

    def _refresh_listing(self) -> None:
        """Rescans the directory before a save."""
        scan = self._scan_as_only_writer()
        # Skip sequence numbers whose manifest name is taken by a foreign file.
        while manifest.format_manifest_name(self.last_sequence + 1) in scan.file_sizes:
            self.last_sequence += 1
        self.array_writer.refresh_listing(scan)

    def _commit_checkpoint(
        self, pending_checkpoint: Checkpoint, index: ArrayIndex, keep: int
    ) -> None:
        """Commits `pending_checkpoint` with the arrays in `index`, then prunes to `keep`."""
        # Exclude "state" arrays, because NaN and inf are valid in the state of a callback.
        is_finite = all(
            metadata.finite
            for name, metadata in index.arrays.items()
            if not name.startswith("state")
        )
        output_names = {output.file for output in pending_checkpoint.outputs}
        output_files = tuple(file for file in pending_checkpoint.files if file.name in output_names)
        checkpoint = dataclasses.replace(
            pending_checkpoint,
            sequence=self.last_sequence,
            finite=is_finite,
            files=index.files + output_files,
            arrays=index.arrays,
        )
        self.directory.commit_manifest(self.directory.metric_log.write_segments(checkpoint))
        self.prune_and_upload(keep)
