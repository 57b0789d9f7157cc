"""Provides `Checkpointer`, the checkpoint API for custom training loops."""

import atexit
import contextlib
import functools
import math
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

from tpukit.checkpoint import policy
from tpukit.checkpoint.format import array_conversion
from tpukit.checkpoint.format import tree as trees
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.policy import SaveTiming
from tpukit.checkpoint.runs import run_directory
from tpukit.checkpoint.store import maintenance, multihost
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore
from tpukit.checkpoint.store.pending_uploads import get_fallback_path
from tpukit.checkpoint.writer.async_writer import AsyncWriter
from tpukit.compat.jax.multihost import JaxProcessGroup
from tpukit.console import log_info, log_warning
from tpukit.errors import RunMismatchError, TpukitError, UsageError
from tpukit.hashing import hash_value
from tpukit.signals import DeferredSignalHandler
from tpukit.storage import open_storage
from tpukit.storage.paths import PathOrUrl

# The checkpointer in this process that holds each directory's write lock. Rerunning a notebook
# cell creates a new checkpointer, which closes the previous one and acquires the lock.
_active_checkpointers: dict[Path, "Checkpointer"] = {}
os.register_at_fork(after_in_child=_active_checkpointers.clear)
_restored_steps: dict[Path, int] = {}  # the step that this process last restored, by directory

JOIN_TIMEOUT_SECONDS = 30
_HOST_SUFFIX_PATTERN = re.compile(r"(\[[\d:,]+\]|@host\d+)$")


@atexit.register
def _close_all_checkpointers() -> None:
    """Closes every active checkpointer at exit, logging errors instead of raising them."""
    for checkpointer in list(_active_checkpointers.values()):
        try:
            checkpointer.close()
        except TpukitError as error:
            log_warning(str(error))


class Checkpointer:
    """Saves and restores the state of a custom training loop, without Keras.

    The state is any JAX pytree, or nested dicts, lists and tuples of arrays, variables, numbers,
    strings and bytes. On several hosts, every host calls `save` with the same step.

    Example:

    ```python
    with tpukit.Checkpointer("/content/drive/MyDrive/run") as checkpointer:
        last_step, params = checkpointer.restore(into=params) or (0, params)
        for step in range(last_step + 1, 10_001):
            params = train_step(params)
            if checkpointer.due():
                checkpointer.save(step, params)
    ```

    Args:
        directory: A local directory, a directory on Google Drive, or a `gs://` or `s3://` URL.
        keep: The number of recent checkpoints to keep. The best checkpoint and the latest
            checkpoint without NaN are also kept.
        mode: `"min"` if a lower `score` is better, or `"max"` if a higher `score` is better.

    Raises:
        UsageError: If `directory`, `keep` or `mode` is invalid.
        StorageError: If `directory` is a bucket URL and there are no credentials.
    """

    def __init__(self, directory: PathOrUrl, *, keep: int = 3, mode: str = "min") -> None:
        if mode not in ("min", "max"):
            raise UsageError(f'mode must be "min" or "max". Got {mode!r}.')
        self._keep = policy.validate_integer("keep", keep, 1)
        self._mode = mode
        self._store = CheckpointStore(open_storage(directory))
        self._writer: AsyncWriter | None = None
        self._exit_stack = contextlib.ExitStack()
        self._last_save_time = time.monotonic()
        self._directory_key = get_fallback_path(self._store.url)
        self._has_checked_directory = False
        self._process_index: int | None = None  # set if all hosts write each checkpoint together

    def save(self, step: int, tree: Any, *, score: float | None = None) -> None:
        """Copies the changed arrays of `tree` and writes a checkpoint in the background.

        The call first waits for the previous save. If a copy does not fit in memory, the call
        also blocks until the checkpoint is written. `tree` may be modified once the call returns.

        Example:

        ```python
        checkpointer.save(step, {"params": params}, score=validation_loss)
        ```

        Args:
            step: The training step, a non-negative integer or an integer scalar array.
            tree: The state to save.
            score: An optional metric. The checkpoint with the best `score` according to `mode`
                is kept in addition to the most recent checkpoints.

        Raises:
            UsageError: If `step` or `score` is invalid, or `tree` contains an unsupported value.
            RunMismatchError: If the directory contains a `SafeCheckpoint` run, or checkpoints that
                the first save does not continue: those of a later step or of another tree.
            ConcurrentWriterError: If another process is saving to the directory.
            StorageError: If the directory is not writable at the first save.
        """
        step = policy.validate_integer("step", _to_python_number("step", step), 0)
        metrics = {} if score is None else {"score": float(_to_python_number("score", score))}
        signed_score = (1 if self._mode == "min" else -1) * metrics.get("score", math.nan)
        writer = self._writer or self._acquire_writer(step, tree)
        tree_structure, lazy_arrays = trees.flatten_for_manifest(
            tree, "tree", trees.convert_pytree_leaf, self._process_index
        )
        # Otherwise the steps that JAX has queued would be measured as the cost of this save.
        for lazy_array in lazy_arrays.values():
            lazy_array.wait_until_ready()
        finite_score = signed_score if math.isfinite(signed_score) else None
        log: dict[str, Any] = {"monitor": ["score", self._mode]}
        if self._process_index is not None:
            log["hosts"] = list(range(JaxProcessGroup().process_count))
        writer.save(
            Checkpoint(step, metrics=metrics, score=finite_score, log=log, state=tree_structure),
            lazy_arrays,
        )
        self._last_save_time = time.monotonic()

    def due(self) -> bool:
        """Returns whether `save_freq="auto"` would save now, without blocking on a device.

        Each host has its own clock, so a multi-host loop should save by step instead.

        Example:

        ```python
        if checkpointer.due():
            checkpointer.save(step, params)
        ```

        Returns:
            `True` if no write is in progress, the storage's minimum save interval has elapsed,
            and a save now keeps the overhead under 1% of the training time.
        """
        save_timing = (
            self._writer.save_timing
            if self._writer
            else SaveTiming(0, self._store.storage.get_min_save_interval(0), False)
        )
        return policy.should_save(
            "auto", 0, 1, False, time.monotonic() - self._last_save_time, save_timing
        )

    def restore(self, into: Any = None, *, which: str | int = "latest") -> tuple[int, Any] | None:
        """Loads the newest valid checkpoint that matches `which`.

        Example:

        ```python
        last_step, params = checkpointer.restore(into=params) or (0, params)
        ```

        Args:
            into: An optional tree with the saved structure, which may come from
                `jax.eval_shape`. The variables in `into` are assigned, and the result has the
                classes and JAX shardings of `into`. Functions are not saved, and come from `into`.
                By default, arrays are restored as NumPy arrays, unless they were weakly typed.
            which: `"latest"`, `"best"` or a step.

        Returns:
            A `(step, tree)` tuple, or `None` if nothing was ever saved to the directory.

        Raises:
            UsageError: If `which` is invalid.
            RunMismatchError: If `into` does not match the saved tree, or the directory contains
                a `SafeCheckpoint` run.
            CheckpointError: If no valid checkpoint matches `which`.
            StorageError: If the directory cannot be read.
        """
        _active_checkpointers.get(self._directory_key, self).wait()
        maintenance.upload_pending_files()
        self._check_no_safecheckpoint_run()
        if self._store.is_empty():
            if (storage := self._store.storage).has_stale_pending_files:
                log_warning(
                    f"The run in {storage.url} no longer exists, so its pending checkpoints in "
                    f"{storage.fallback_storage.url} are ignored. If the directory is only "
                    "unmounted, stop and mount it."
                )
            return None
        live_arrays = {} if into is None else trees.get_concrete_arrays(into)
        checkpoint_filter = self._store.make_checkpoint_filter(which)
        # Unlike a save, a restore needs no other host.
        store = (
            CheckpointStore(self._store.storage.primary_storage)
            if self._process_index is not None
            else self._store
        )
        with store.load(checkpoint_filter, live_arrays.get) as (checkpoint, lazy_arrays):
            structure = _select_host_structure(checkpoint)
            if into is None:
                tree = trees.unflatten(structure, lazy_arrays)
            else:
                tree = trees.restore_into_tree(structure, lazy_arrays, into)
        _restored_steps[self._directory_key] = checkpoint.step
        return checkpoint.step, tree

    def wait(self) -> None:
        """Blocks until the last `save` would survive a crash.

        Example:

        ```python
        checkpointer.save(step, params)
        checkpointer.wait()
        ```

        Raises:
            CheckpointError: If the last checkpoint could be written neither to the directory nor
                to local disk.
            ConcurrentWriterError: If another process is saving to the directory.
        """
        if self._writer:
            with DeferredSignalHandler().defer_and_raise_signals():
                self._writer.flush()

    def close(self) -> None:
        """Waits for the last save, deletes old checkpoints and releases the write lock.

        Exiting a `with` block calls this method.

        Example:

        ```python
        checkpointer = tpukit.Checkpointer("run")
        checkpointer.save(step, params)
        checkpointer.close()
        ```

        Raises:
            CheckpointError: If the last checkpoint could be written neither to the directory nor
                to local disk.
            ConcurrentWriterError: If another process is saving to the directory.
        """
        self._writer = None
        with DeferredSignalHandler().defer_and_raise_signals():
            self._exit_stack.close()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _acquire_writer(self, step: int, tree: Any) -> AsyncWriter:
        """Acquires the write lock, and returns a writer whose first save is `tree` at `step`."""
        has_global_arrays = False

        def convert_leaf(node: Any) -> Any:
            nonlocal has_global_arrays
            has_global_arrays |= array_conversion.is_global_array(node)
            return trees.convert_pytree_leaf(node)

        array_names = set(trees.flatten(tree, "tree", convert_leaf)[1])
        _active_checkpointers.get(self._directory_key, self).close()
        maintenance.upload_pending_files()
        self._check_no_safecheckpoint_run()
        if not self._has_checked_directory:
            self._check_is_same_experiment(step, array_names)
            self._has_checked_directory = True
        process_group = JaxProcessGroup()
        if process_group.process_count > 1 and _should_save_collectively(
            self._store.url, has_global_arrays
        ):
            storage = self._store.storage.primary_storage
            self._store = multihost.MultiHostCheckpointStore(storage, process_group)
            self._process_index = process_group.process_index
        self._exit_stack.enter_context(self._store.acquire_write_lock())
        _active_checkpointers[self._directory_key] = self
        self._exit_stack.callback(_active_checkpointers.pop, self._directory_key, None)
        self._writer = AsyncWriter(self._store, self._keep)
        self._exit_stack.callback(self._writer.close)
        return self._writer

    def _check_is_same_experiment(self, step: int, array_names: set[str]) -> None:
        """Raises unless a first save of `array_names` at `step` continues the stored checkpoints.

        Saves prune older checkpoints, which would delete those of another experiment.
        """
        if not (checkpoints := self._store.list_checkpoints()):
            return
        last_step = checkpoints[-1].step
        saved_names = {_HOST_SUFFIX_PATTERN.sub("", name) for name in checkpoints[-1].arrays}
        is_other_tree = bool(saved_names and array_names) and saved_names.isdisjoint(array_names)
        restored_step = _restored_steps.get(self._directory_key)
        if is_other_tree or step < (last_step if restored_step is None else restored_step):
            raise RunMismatchError(
                f"{self._store.url} holds step {last_step} of another experiment, which saves of "
                f"{'a different tree ' * is_other_tree}from step {step} would delete. "
                "Nothing was changed.\nTo continue it, start from the result of restore(). "
                "To start a new experiment, use another directory, or delete that one."
            )
        if restored_step is None:
            log_warning(
                f"{self._store.url} holds step {last_step}, and restore() was not called. Saves "
                f"from step {step} count as its continuation, and will replace it."
            )

    def _check_no_safecheckpoint_run(self) -> None:
        """Raises `RunMismatchError` if the directory contains a `SafeCheckpoint` run."""
        if run_directory.find_runs(self._store.storage.primary_storage):
            raise RunMismatchError(
                f"{self._store.url} holds a run of SafeCheckpoint. Nothing was changed.\n"
                "Load it with tpukit.restore(model, directory), or use another directory."
            )


@functools.cache
def _should_save_collectively(url: str, has_global_arrays: bool) -> bool:
    """Returns whether all hosts save to `url`, and `url` is the same directory on each of them.

    Otherwise this host writes complete checkpoints alone. Unless the tree `has_global_arrays`, it
    may be the only host that saves, so it waits for the others for `JOIN_TIMEOUT_SECONDS` at most.
    """
    process_group = JaxProcessGroup()
    if not has_global_arrays:
        if not process_group.can_gather_in_background:  # A device collective has no timeout.
            return False
        try:
            for _ in range(2):  # The second round fails on a host that arrived after the timeout.
                process_group.all_gather(f"join {hash_value(url)}", None, JOIN_TIMEOUT_SECONDS)
        except RuntimeError:
            log_info(f"Not every host saves to {url}, so this host saves alone.")
            return False
    return multihost.is_shared_directory(open_storage(url), process_group)


def _select_host_structure(checkpoint: Checkpoint) -> Any:
    """Returns the tree structure that this host restores from `checkpoint`."""
    match checkpoint.state:
        case {"list": [_, *_] as structures} if "hosts" in checkpoint.log:
            process_group = JaxProcessGroup()
        case structure:
            return structure
    if process_group.process_count == len(structures):
        return structures[process_group.process_index]
    log_warning(
        f"{len(structures)} hosts saved step {checkpoint.step}, and this job has "
        f"{process_group.process_count}. Each value that is local to a host is that of host 0."
    )
    return structures[0]


def _to_python_number(argument_name: str, value: Any) -> Any:
    """Converts `value`, a scalar of any framework, to a Python number."""
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind in "OSUc":
        raise UsageError(f"{argument_name} must be one number. Got {value!r:.80}.")
    return array.item()
