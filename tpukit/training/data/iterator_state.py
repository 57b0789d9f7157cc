"""Records the state of Python data loaders, so that they resume without loading batches.

Keras prefetches batches. The state is therefore recorded before each batch, and a checkpoint stores
the states from the first untrained batch onward.
"""

import collections
import contextlib
import copy
import itertools
import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, override

import numpy as np

from tpukit.fingerprint import mutable_state, rngs
from tpukit.training.data.py_dataset import list_state_nodes

MAX_PREFETCHED_STATES = 256


class IteratorStateRecorder(ABC):
    """Records the state of a loader before each batch of a pass.

    Batch indices are relative to the pass. `get_trained_batch_count` returns how many batches of
    the pass have been trained, or None between passes.
    """

    def __init__(self, get_trained_batch_count: Callable[[], int | None]) -> None:
        self.saved_state: dict[str, Any] | None = None  # the state loaded from a checkpoint
        self._get_trained_batch_count = get_trained_batch_count
        self._recorded_states: collections.deque[tuple[int, Any]] = collections.deque(
            maxlen=MAX_PREFETCHED_STATES
        )
        self._loaded_batch_count = 0
        self._is_usable = True
        self._lock = threading.RLock()  # TensorFlow loads in a separate thread

    def begin_pass(self) -> None:
        """Clears the recorded states before the first batch of a pass is read."""
        self._recorded_states.clear()
        self._loaded_batch_count = 0

    def get_state(self) -> dict[str, Any] | None:
        """Returns the states from the first untrained batch, or None if a resume must reload."""
        with self._lock:
            trained_batch_count = self._get_trained_batch_count()
            start_index = (
                self._loaded_batch_count if trained_batch_count is None else trained_batch_count
            )
            prefetched_states = [
                state for batch_index, state in self._recorded_states if batch_index >= start_index
            ]
            if (
                not self._is_usable
                or start_index + len(prefetched_states) < self._loaded_batch_count
            ):
                return None
            return {
                "trained": trained_batch_count,
                "states": [*prefetched_states, *self._get_upcoming_states()],
            }

    def set_state(self, state: dict[str, Any] | None) -> None:
        """Stores `state`, which takes effect through `prepare_resume`."""
        self.saved_state = state

    def prepare_resume(self) -> bool:
        """Returns whether the next read can resume from `saved_state`, which is dropped if not."""
        if self.saved_state and self.saved_state["trained"] != self._get_trained_batch_count():
            self.saved_state = None
        return self.saved_state is not None

    def _record_state(self) -> None:
        """Records the current state as the state before the next batch."""
        self._recorded_states.append((self._loaded_batch_count, self._get_current_state()))
        self._loaded_batch_count += 1

    def _get_upcoming_states(self) -> list[Any]:
        """Returns the state before the next batch, and any restored states for later batches."""
        return [self._get_current_state()]

    @abstractmethod
    def _get_current_state(self) -> Any:
        """Returns the current state of the loader."""


class GrainStateRecorder(IteratorStateRecorder):
    """Records the state of a Grain iterator, without its strings, which may be file paths."""

    _iterator: Any = None

    @override
    def prepare_resume(self) -> bool:
        """Drops `saved_state` also if the pass has not begun, since a new pass needs no state."""
        if not self._get_trained_batch_count():
            self.saved_state = None
        return super().prepare_resume()

    def wrap_dataset(self, dataset: Any) -> Any:
        """Returns a Grain dataset that yields the batches of `dataset` through this recorder."""
        import grain

        recorder = self

        class RecordedIterator(grain.DatasetIterator):
            """Yields the batches of one recorded pass."""

            def __init__(self) -> None:
                super().__init__()
                self._batches = recorder.iterate_batches(dataset)

            def __next__(self) -> Any:
                return next(self._batches)

            get_state = set_state = None  # only the recorder accesses the iterator state

        class RecordedDataset(grain.IterDataset):
            """Starts a recorded pass on each iteration."""

            def __iter__(self) -> Any:
                return RecordedIterator()

        return RecordedDataset()

    def iterate_batches(self, dataset: Any) -> Iterator[Any]:
        """Yields one pass over `dataset`, starting from `saved_state` if that is set."""
        with self._lock:
            self._iterator = iterator = iter(dataset)
            start_index = (self.saved_state and self.saved_state["trained"]) or 0
            if start_index and self.saved_state:
                _set_grain_state(iterator, self.saved_state["states"][0])
            self._loaded_batch_count, self.saved_state = start_index, None
        for read_count in itertools.count():
            with self._lock:
                global_rngs = (
                    [mutable_state.Rng("", rng) for rng in rngs.list_global_rngs()]
                    if read_count < 2
                    else []
                )
                self._record_state()
                batch = next(iterator, None)
                # The iterator state does not cover sampling from a global RNG.
                self._is_usable &= not any(rng.has_changed() for rng in global_rngs)
            if batch is None:
                return
            yield batch

    @override
    def _get_upcoming_states(self) -> list[Any]:
        return (
            self.saved_state["states"][:1] if self.saved_state else super()._get_upcoming_states()
        )

    @override
    def _get_current_state(self) -> Any:
        if self._iterator is None:
            return None
        return _replace_strings(_parse_state(self._iterator.get_state()), None)


def _set_grain_state(iterator: Any, state: Any) -> None:
    """Sets `iterator` to `state`, whose omitted strings are taken from the current state."""
    current_state = iterator.get_state()
    state = _replace_strings(state, _parse_state(current_state))
    iterator.set_state(json.dumps(state).encode() if isinstance(current_state, bytes) else state)


def _parse_state(state: Any) -> Any:
    """Returns `state`, decoded from JSON if it is bytes."""
    return json.loads(state) if isinstance(state, bytes) else state


def _replace_strings(state: Any, replacements: Any) -> Any:
    """Returns `state` with each string replaced by its counterpart in `replacements`, or by ""."""
    if isinstance(state, dict):
        replacements_by_key = replacements if isinstance(replacements, dict) else {}
        return {
            key: _replace_strings(value, replacements_by_key.get(key))
            for key, value in state.items()
        }
    if isinstance(state, list | tuple):
        pairs = itertools.zip_longest(state, (replacements or [])[: len(state)])
        return (list if isinstance(state, list) else tuple)(
            _replace_strings(*pair) for pair in pairs
        )
    if isinstance(state, str):
        return replacements if isinstance(replacements, str) else ""
    return state


class PyDatasetStateRecorder(IteratorStateRecorder):
    """Proxies a PyDataset that uses RNGs while loading, or has `get_state` and `set_state`."""

    def __init__(self, dataset: Any, get_trained_batch_count: Callable[[], int | None]) -> None:
        super().__init__(get_trained_batch_count)
        self._dataset = dataset
        self._has_state_methods = hasattr(dataset, "get_state") and hasattr(dataset, "set_state")
        self._cached_rngs: list[Any] | None = None
        self._is_replaying = False  # whether a resume is repeating the recorded hook calls
        self._is_checked = self._has_state_methods
        self._hook_call_count = 0
        # Maps a hook call index to the prior states of the RNGs that the call advanced, as JSON.
        self._rng_states_by_hook: dict[int, str] = {}
        self._pending_states: dict[int, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def _get_rngs(self) -> list[Any]:
        """Returns the RNGs that the dataset reaches, which are cached between epoch hooks."""
        if self._cached_rngs is None:
            nodes, _ = list_state_nodes(self._dataset)
            self._cached_rngs = [
                node.target for node in nodes if isinstance(node, mutable_state.Rng)
            ]
        return self._cached_rngs

    def __getitem__(self, index: int) -> Any:
        if not self._is_usable:
            return self._dataset[index]
        with self._lock:
            if self._loaded_batch_count in self._pending_states:
                self._apply_state(self._pending_states.pop(self._loaded_batch_count))
            self._record_state()
            return self._dataset[index] if self._is_checked else self._load_and_check(index)

    @override
    def begin_pass(self) -> None:
        """Also discards the restored states that were pending for the previous pass."""
        super().begin_pass()
        self._pending_states.clear()

    def on_epoch_begin(self) -> None:
        """Calls the dataset's `on_epoch_begin` with the RNG states of the original call."""
        self._run_epoch_hook(self._dataset.on_epoch_begin)

    def on_epoch_end(self) -> None:
        """Calls the dataset's `on_epoch_end` with the RNG states of the original call."""
        self._run_epoch_hook(self._dataset.on_epoch_end)

    @override
    def get_state(self) -> dict[str, Any] | None:
        """Adds the RNG states that the epoch hooks used, since the shuffled data is not stored."""
        state = super().get_state()
        return (
            state | {"hooks": dict(self._rng_states_by_hook)}
            if state and self._is_checked
            else None
        )

    @override
    def prepare_resume(self) -> bool:
        """Also schedules the saved states for the epoch hooks and the prefetched batches."""
        if not super().prepare_resume() or not self.saved_state:
            return False
        self._rng_states_by_hook = self.saved_state["hooks"]
        self._is_checked = self._is_replaying = True
        if (start_index := self.saved_state["trained"]) is not None:
            self._pending_states = dict(enumerate(self.saved_state["states"], start_index))
        return True

    def finish_resume(self, is_idle: bool) -> None:
        """Applies the loader state at the time of the save, if `is_idle` is true.

        Otherwise the prefetch thread applies the pending states as it loads.
        """
        self._is_replaying = False
        if self.saved_state and is_idle:
            self._pending_states.clear()
            self._apply_state(self.saved_state["states"][-1])

    def _load_and_check(self, index: int) -> Any:
        """Returns the batch at `index`, and checks whether the RNGs are the whole loader state.

        The recorder is usable only if a load advances an RNG and modifies nothing else.
        """
        nodes, is_complete = list_state_nodes(self._dataset)
        versions = mutable_state.read_versions(nodes)
        batch = self._dataset[index]
        changed_types = set(map(type, mutable_state.find_changed_nodes(versions)))
        self._is_usable = is_complete and changed_types == {mutable_state.Rng}
        self._is_checked = True
        return batch

    def _run_epoch_hook(self, hook: Callable[[], None]) -> None:
        """Calls `hook` from any saved RNG states, and otherwise records the states that it uses.

        Finding the RNGs traverses the dataset, which a replayed call that used no RNG avoids.
        """
        with self._lock:
            call_index, self._hook_call_count = self._hook_call_count, self._hook_call_count + 1
            self._cached_rngs = None  # A load or a callback may have replaced an RNG.
            saved_entries = self._rng_states_by_hook.get(call_index, "[]")
            for rng_index, state in json.loads(saved_entries, object_hook=_decode_array):
                rngs.set_rng_state(self._get_rngs()[rng_index], state)
            if self._is_replaying or not self._is_usable:
                hook()
            elif entries := _record_advanced_rngs(self._get_rngs(), hook):
                self._rng_states_by_hook[call_index] = f"[{','.join(entries)}]"
            self._cached_rngs = None  # So may `hook`.

    @override
    def _get_upcoming_states(self) -> list[Any]:
        return list(self._pending_states.values()) or super()._get_upcoming_states()

    @override
    def _get_current_state(self) -> Any:
        dataset_state = (
            copy.deepcopy(self._dataset.get_state()) if self._has_state_methods else None
        )
        return dataset_state, list(map(rngs.get_rng_state, self._get_rngs()))

    def _apply_state(self, state: Any) -> None:
        """Restores the dataset and its RNGs from a `state` that `_get_current_state` returned."""
        if self._has_state_methods:
            self._dataset.set_state(copy.deepcopy(state[0]))
        for rng, rng_state in zip(self._get_rngs(), state[1], strict=False):
            with contextlib.suppress(KeyError, TypeError, ValueError):  # an edit changed the RNG
                rngs.set_rng_state(rng, rng_state)


def _record_advanced_rngs(candidate_rngs: list[Any], hook: Callable[[], None]) -> list[str]:
    """Calls `hook`, and returns the JSON `[index, prior state]` of each RNG that it advanced."""
    prior_states = list(map(_encode_rng_state, candidate_rngs))
    hook()
    return [
        f"[{index},{prior_state}]"
        for index, prior_state in enumerate(prior_states)
        if prior_state != _encode_rng_state(candidate_rngs[index])
    ]


def _encode_rng_state(rng: Any) -> str:
    """Returns the state of `rng` as JSON, with each array encoded as `{"array": [...]}`."""
    return json.dumps(
        rngs.get_rng_state(rng), default=lambda value: {"array": np.asarray(value).tolist()}
    )


def _decode_array(fields: dict[str, Any]) -> Any:
    """Returns the array that `_encode_rng_state` encoded as `fields`, or else `fields`."""
    return np.array(fields["array"]) if "array" in fields else fields
