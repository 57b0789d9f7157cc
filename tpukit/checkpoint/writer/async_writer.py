"""Saves without blocking training, by writing a copy of the changed arrays in a thread."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tpukit.checkpoint.device_arrays import get_time_without_compiles
from tpukit.checkpoint.format import arrays
from tpukit.checkpoint.format.arrays import LazyArrays
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.policy import SaveTiming
from tpukit.checkpoint.store.array_writer import MissingFileError
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore
from tpukit.checkpoint.writer.change_detection import ChangeDetector
from tpukit.checkpoint.writer.snapshot import SnapshotCopier
from tpukit.console import log_warning
from tpukit.errors import CheckpointError

# The estimated CPU time of a save. Waiting for disk or network I/O uses no CPU time.
CPU_SECONDS_PER_SAVE = 0.005
CPU_SECONDS_PER_BYTE = 2e-9
# The fraction of the writer's CPU time by which training is delayed.
CPU_CONTENTION_FRACTION = 2 / max(2, os.cpu_count() or 2)
# The accelerator is idle until training dispatches its next step, which the writer thread would
# delay by competing for the GIL.
WRITE_DELAY_SECONDS = 0.05


class PendingOutputs(NamedTuple):
    """Holds the callback outputs of one save, of which `size_bytes` are yet to be stored.

    `write_fn` stores them, and returns the checkpoint that it is given with their entries added.
    """

    write_fn: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint
    size_bytes: int = 0


NO_OUTPUTS = PendingOutputs()


class AsyncWriter:
    """Writes one checkpoint at a time to `store`, keeping the last `keep` checkpoints.

    `snapshot` holds the last checkpoint and its arrays while a copy of them is in memory. With
    `should_copy_all_arrays`, unchanged arrays are copied too, so it survives a lost device.
    """

    def __init__(
        self, store: CheckpointStore, keep: int, should_copy_all_arrays: bool = False
    ) -> None:
        self.store, self.keep = store, keep
        self.should_copy_all_arrays = should_copy_all_arrays
        self.snapshot: tuple[Checkpoint, LazyArrays] | None = None
        self.save_timing = SaveTiming(
            CPU_SECONDS_PER_SAVE, store.storage.get_min_save_interval(0), is_writing=False
        )
        self._change_detector, self._copier = ChangeDetector(), SnapshotCopier()
        self._thread: threading.Thread | None = None
        self._wait_requested = threading.Event()
        self._write_error: BaseException | None = None  # Why the last checkpoint is not stored.
        self._fatal_error: BaseException | None = None
        self._outputs = NO_OUTPUTS  # those of the last save

    def record_baseline(self, lazy_arrays: LazyArrays) -> dict[str, str]:
        """Fingerprints the frozen weights in `lazy_arrays` and estimates the cost of a save.

        Must be called before any training or restore. Returns the checksums that were computed,
        by array name.
        """
        size_bytes = _get_recurring_bytes(lazy_arrays)
        self.save_timing = SaveTiming(
            CPU_SECONDS_PER_SAVE + size_bytes * CPU_SECONDS_PER_BYTE * CPU_CONTENTION_FRACTION,
            self.store.storage.get_min_save_interval(size_bytes),
            is_writing=False,
        )
        return self._change_detector.record_baseline(lazy_arrays)

    def save(
        self,
        checkpoint: Checkpoint,
        lazy_arrays: LazyArrays,
        collection_seconds: float = 0,
        outputs: PendingOutputs = NO_OUTPUTS,
    ) -> None:
        """Starts saving `checkpoint`, and returns once training may modify `lazy_arrays`.

        Waits for the previous save first, so saves never queue. `collection_seconds` is the time
        that the caller spent collecting `lazy_arrays`, which counts toward the cost of the save.
        """
        self.wait_until_finished()
        self._outputs = outputs
        self.snapshot = None
        # Later saves reuse the compiled programs, so compiling is no part of the cost of a save.
        start_time = get_time_without_compiles() - collection_seconds
        copies = self._copier.copy_arrays(lazy_arrays) if self.should_copy_all_arrays else None
        lazy_arrays, changed_arrays = self._find_changed_arrays(checkpoint, copies or lazy_arrays)
        copy_start_time = get_time_without_compiles()
        if (
            not self.should_copy_all_arrays
            and (copies := self._copier.copy_arrays(changed_arrays)) is not None
        ):
            lazy_arrays = _substitute_copies(lazy_arrays, copies)
        recurring_bytes = _get_recurring_bytes(changed_arrays)
        # Frozen weights are written only once, so they are excluded from the cost estimate.
        recurring_fraction = recurring_bytes / (arrays.get_total_bytes(changed_arrays) or 1)
        recurring_bytes += outputs.size_bytes
        in_background = copies is not None and self.store.can_save_in_background
        if not in_background:
            self._write_checkpoint(checkpoint, lazy_arrays, in_background=False)
        copy_seconds = get_time_without_compiles() - copy_start_time
        self.save_timing = SaveTiming(
            copy_start_time - start_time + copy_seconds * recurring_fraction,
            self.store.storage.get_min_save_interval(recurring_bytes),
            is_writing=in_background,
        )
        if in_background:
            self.snapshot = checkpoint, lazy_arrays
            self._wait_requested.clear()
            self._thread = threading.Thread(
                target=self._write_snapshot, args=[recurring_bytes], name="tpukit-writer"
            )
            self._thread.start()

    def prepare_deferred_save(
        self, checkpoint: Checkpoint, lazy_arrays: LazyArrays, outputs: PendingOutputs = NO_OUTPUTS
    ) -> Callable[[], None] | None:
        """Copies `lazy_arrays` now, and returns a function that writes `checkpoint` on demand.

        The function is valid until the next save, which reuses the buffers. Returns None if no
        copy can be made.
        """
        self.wait_until_finished()
        if self._write_error or self.should_copy_all_arrays:  # The snapshot is still needed.
            return None
        self.snapshot = None
        self._outputs = outputs
        lazy_arrays, changed_arrays = self._find_changed_arrays(checkpoint, lazy_arrays)
        if (copies := self._copier.copy_arrays(changed_arrays)) is None:
            return None
        copies = self._copier.move_to_host(_substitute_copies(lazy_arrays, copies))
        return functools.partial(self._write_checkpoint, checkpoint, copies, in_background=True)

    def write_sidecar(self, fields: dict[str, Any]) -> None:
        """Stores `fields` beside the last checkpoint in the background, once that is written."""
        save_thread = self._thread

        def write_after_save() -> None:
            if save_thread:
                save_thread.join()
            if not (self._write_error or self._fatal_error):
                self.store.write_sidecar(fields)

        self._thread = threading.Thread(target=write_after_save, name="tpukit-writer")
        self._thread.start()

    def join_thread(self) -> None:
        """Waits for the save in progress. Any thread but the writer's own may call this."""
        if thread := self._thread:
            self._wait_requested.set()
            thread.join()

    def wait_until_finished(self) -> None:
        """Waits for the save in progress, and raises any fatal error, such as a second writer."""
        self.join_thread()
        self._thread = None
        if self._fatal_error:
            fatal_error, self._fatal_error = self._fatal_error, None
            raise fatal_error

    def flush(self) -> None:
        """Waits for the last save, retries it on failure, and raises if it is still not stored."""
        self.wait_until_finished()
        if self._write_error and self.snapshot:
            with contextlib.suppress(RuntimeError):  # JAX has freed an array that was not copied.
                self._write_checkpoint(*self.snapshot, in_background=False)
        if self._write_error:
            raise CheckpointError(
                f"The last checkpoint could be written neither to {self.store.url} nor to "
                f"local disk: {self._write_error!r}.\nThe trained model is intact in memory. "
                "Free some space or choose another directory, and save the model before this "
                "process exits."
            ) from self._write_error

    def close(self, prune: bool = True, keep: int | None = None) -> None:
        """Flushes and frees the buffers; if `prune`, also prunes and uploads pending files.

        `keep` overrides the number of checkpoints that the last pruning keeps.
        """
        try:
            self.flush()
        finally:
            self.snapshot = None
            self._copier.release_buffers()
        if prune:
            self.store.prune_and_upload(keep or self.keep)
        if self.store.storage.has_warned_of_outage:
            log_warning(
                f"{self.store.url} is still unavailable. The latest checkpoints are only in "
                f"{self.store.storage.fallback_storage.url}. After the outage, the next fit or "
                "Checkpointer on this machine uploads them."
            )

    def _find_changed_arrays(
        self, checkpoint: Checkpoint, lazy_arrays: LazyArrays
    ) -> tuple[LazyArrays, LazyArrays]:
        """Returns the classified `lazy_arrays`, and the subset that `checkpoint` must write."""
        deduplication_index = self.store.array_writer.deduplication_index
        lazy_arrays = self._change_detector.classify_arrays(lazy_arrays, deduplication_index)
        reusable_arrays = deduplication_index.find_reusable_arrays(
            lazy_arrays, require_file=checkpoint.kind != "progress"
        )
        return lazy_arrays, {
            name: array for name, array in lazy_arrays.items() if name not in reusable_arrays
        }

    def _write_snapshot(self, recurring_bytes: int) -> None:
        """Writes `snapshot`, and adds the CPU time for `recurring_bytes` to `save_timing`."""
        if not self.snapshot:  # A second Ctrl-C has closed the writer.
            return
        start_time = time.perf_counter()
        if any(
            array.device_array is not None and not array.is_live_array
            for array in self.snapshot[1].values()
        ):
            self._wait_requested.wait(WRITE_DELAY_SECONDS)
        try:
            # Replacing the snapshot frees its copies on the device.
            self.snapshot = self.snapshot[0], self._copier.move_to_host(self.snapshot[1])
            self._write_checkpoint(*self.snapshot, in_background=True)
        except BaseException as error:
            self._fatal_error = error
        cpu_seconds = min(
            time.perf_counter() - start_time,
            CPU_SECONDS_PER_SAVE + recurring_bytes * CPU_SECONDS_PER_BYTE,
        )
        self.save_timing = SaveTiming(
            self.save_timing.cost_seconds + cpu_seconds * CPU_CONTENTION_FRACTION,
            self.save_timing.min_interval_seconds,
            is_writing=False,
        )

    def _write_checkpoint(
        self, checkpoint: Checkpoint, lazy_arrays: LazyArrays, in_background: bool
    ) -> None:
        """Writes `checkpoint` and `lazy_arrays`, recording I/O and memory errors for `flush`."""
        try:
            checkpoint = self._outputs.write_fn(checkpoint)
            try:
                array_metadata = self.store.save(checkpoint, lazy_arrays, self.keep, in_background)
            except (MemoryError, RuntimeError):  # Thread pools fail during interpreter shutdown.
                array_metadata = self.store.save(checkpoint, lazy_arrays, self.keep, parallel=False)
        except MissingFileError as error:
            log_warning(
                f"Step {checkpoint.step} is not saved yet: {error}. "
                "The next save writes them again."
            )
            self._write_error = error.with_traceback(None)
        except (OSError, MemoryError) as error:
            if not self._write_error:
                log_warning(
                    f"Step {checkpoint.step} could be saved neither to {self.store.url} nor to "
                    f"local disk: {error!r}. Training continues, and the next save retries. "
                    "After a crash before then, training resumes from the last written checkpoint."
                )
            self._write_error = error.with_traceback(None)
        else:
            self._change_detector.record_save(lazy_arrays, array_metadata)
            self._write_error = None


def _substitute_copies(lazy_arrays: LazyArrays, copies: LazyArrays) -> LazyArrays:
    """Returns `lazy_arrays` with `copies` substituted, and the other arrays marked as live."""
    return {
        name: copies.get(name) or array._replace(is_live_array=True)
        for name, array in lazy_arrays.items()
    }


def _get_recurring_bytes(lazy_arrays: LazyArrays) -> int:
    """Returns the size of `lazy_arrays` without the frozen weights, which are written once."""
    return sum(array.nbytes for array in lazy_arrays.values() if array.role != "base")
