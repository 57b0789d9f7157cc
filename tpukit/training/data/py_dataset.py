"""Skips the batches of a PyDataset without loading them, if loading has no side effects."""

import contextlib
import functools
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tpukit.compat import runtime
from tpukit.compat.keras import worker_pools
from tpukit.fingerprint import mutable_state, rngs
from tpukit.fingerprint.object_graph import ObjectGraph
from tpukit.patching import patch_attributes


class PyDatasetLoadSkipper:
    """Replaces the loads of discarded batches of `dataset` with a cached batch.

    The first load is checked for side effects, and its batch is cached.
    """

    def __init__(
        self, dataset: Any, worker_count: int, use_multiprocessing: bool, max_queue_size: int
    ) -> None:
        self._dataset, self._original_class = dataset, type(dataset)
        self._uses_pool = worker_count > 1 or (worker_count > 0 and use_multiprocessing)
        # Keras 3, which has the options on the dataset, carries prefetched batches over to the next
        # epoch. And iterators left half read on a remote worker can take all TensorFlow threads.
        keeps_prefetched = self._uses_pool and hasattr(dataset, "workers")
        self.should_read_every_batch = keeps_prefetched or bool(runtime.get_worker_addresses())
        # Several workers load in no fixed order, so their effect on RNG state is not reproducible.
        self.is_pure = worker_count > 1
        # The maximum number of batches that Keras requests ahead of the batch being consumed.
        self._prefetch_margin = max_queue_size + 2 * worker_count + 1 if self._uses_pool else 1
        self._remaining_skip_count = 0
        self._cached_batch: Any = None

    def skip_batches(self, batch_count: int) -> None:
        """Declares that the next `batch_count` batches will be discarded."""
        self._remaining_skip_count = batch_count - self._prefetch_margin

    def intercept_loads(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context within which this skipper handles each load of the dataset."""
        if self._uses_pool:
            return worker_pools.intercept_loads(self._dataset, self._load_in_worker)
        # Python looks up `__getitem__` on the class, so the dataset gets a temporary subclass.
        overrides = {"__getitem__": lambda _, index: self._load_batch(index)}
        subclass = type(self._original_class.__name__, (self._original_class,), overrides)
        return patch_attributes(self._dataset, __class__=subclass)

    def _load_batch(self, index: int) -> Any:
        """Returns the batch at `index`, or the cached batch if the load can be skipped."""
        load_fn = self._original_class.__getitem__.__get__(self._dataset)
        if self._should_skip_next_load():
            return self._cached_batch
        if self._cached_batch is not None:
            return load_fn(index)
        self._cached_batch, self.is_pure = _load_and_check(
            self._dataset, index, self.is_pure, load_fn
        )
        return self._cached_batch

    def _load_in_worker(self, index: int, submit: worker_pools.Submit) -> Any:
        """Returns an async result for `index`, calling `submit` unless the load can be skipped."""
        if self._should_skip_next_load():
            return SimpleNamespace(get=lambda: self._cached_batch)
        if self._cached_batch is not None:
            return submit(operator.getitem, index)
        result = submit(functools.partial(_load_and_check, is_pure=self.is_pure), index)
        result.wait()
        if not result.successful():
            return result  # Keras raises its exception in the training thread
        self._cached_batch, self.is_pure = result.get()
        return SimpleNamespace(get=lambda: self._cached_batch)

    def _should_skip_next_load(self) -> bool:
        """Counts one requested batch, and returns whether the cached batch can replace it."""
        self._remaining_skip_count -= 1
        return self._remaining_skip_count >= 0 and self.is_pure and self._cached_batch is not None

    def assume_pure(self) -> None:
        """Skips the load of every discarded batch, because a recorder restores the state."""
        self.is_pure, self._prefetch_margin = True, 0


def _load_and_check(
    dataset: Any, index: int, is_pure: bool, load_fn: Callable[[int], Any] | None = None
) -> tuple[Any, bool]:
    """Returns the batch at `index`, and whether `is_pure` is set or loading changed no state."""
    load_fn = load_fn or dataset.__getitem__
    if is_pure:
        return load_fn(index), True
    nodes, is_complete = list_state_nodes(dataset)
    versions = mutable_state.read_versions(nodes)
    return load_fn(index), is_complete and not mutable_state.find_changed_nodes(versions)


def list_state_nodes(dataset: Any) -> tuple[list[mutable_state.StateNode], bool]:
    """Returns the state that `dataset` can now modify, and whether it has no other state."""
    roots = [
        ("dataset", "self", dataset),
        ("rngs", "the global RNGs", tuple(rngs.list_global_rngs()[:2])),
    ]
    graph = ObjectGraph(roots, {}, is_data=True, max_copy_bytes=0)
    return list(graph.nodes.values()), not graph.opaque_labels
