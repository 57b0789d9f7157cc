"""Saves and restores the Python state of the data loaders.

Prefetching runs a loader ahead of training, so its state is captured as each epoch starts. A resume
applies that state when the fast-forward reaches the same epoch.
"""

from collections.abc import Sequence
from typing import Any

from tpukit.console import log_warning
from tpukit.fingerprint import mutable_state, values
from tpukit.fingerprint.callback_graphs import CallbackGraph
from tpukit.fingerprint.mutable_state import StateNode
from tpukit.training.data.inputs import FitInput
from tpukit.training.state.objects import ObjectState

# A larger change is reproduced by replaying the loader's hooks, and checked against a digest.
MAX_STORED_BYTES = 16 << 20
# The limit if a callback can change the data. Replaying the loader's hooks doesn't reproduce that.
MAX_STORED_BYTES_WITH_CALLBACK = 1 << 30
MAX_MID_EPOCH_BYTES = 64 << 10


class LoaderState:
    """The state of the graphs `keys` of `object_state`, and the shuffle counts of `train_input`.

    `callbacks` are those of the user's callbacks that modify training. Such a callback may change
    the data, or iterate over it, which advances its shuffles.
    """

    def __init__(
        self,
        object_state: ObjectState,
        keys: list[str],
        train_input: FitInput,
        callbacks: list[CallbackGraph],
    ) -> None:
        self._object_state, self._nodes = object_state, object_state.list_nodes(keys)
        self._counted_input = train_input if callbacks else None
        data_ids = {id(value) for key in keys for _, value in object_state.graphs[key].objects}
        writers = [
            c for c in callbacks if not data_ids.isdisjoint(map(id, c.graph.aliased_objects))
        ]
        self._can_change_mid_epoch = any(callback.has_batch_hooks for callback in writers)
        self._max_stored_bytes = MAX_STORED_BYTES_WITH_CALLBACK if writers else MAX_STORED_BYTES
        for node in self._nodes if writers else ():
            if isinstance(node, mutable_state.Buffer):
                node.prepare_full_checks(self._max_stored_bytes)
        self._epoch_states: dict[int, Any] = {}  # at the start of the pass, and of the last epoch
        self._shuffle_counts: dict[int, list[int]] = {}
        self._saved_state: Any = None
        # The node versions after the last `_apply_state` of a resume, or None before the first.
        self._versions: dict[StateNode, Any] | None = None
        self._has_saved_order = True
        self._checked_epoch: int | None = None

    @property
    def _counters(self) -> list[Any]:
        """Returns the current shuffle counters, which a worker's recovery replaces."""
        return self._counted_input.shuffle_counters if self._counted_input else []

    def begin_epoch(self, epoch: int, pass_epoch: int) -> None:
        """Captures the state as `epoch` starts, in the pass that began with `pass_epoch`."""
        self._epoch_states = {
            index: state for index, state in self._epoch_states.items() if index == pass_epoch
        }
        # If a save has just checked everything, only a callback's hook can have changed it since.
        is_full_check = epoch != self._checked_epoch or self._counted_input is not None
        self._epoch_states[epoch] = self._capture_changes(
            self._nodes, is_full_check, self._max_stored_bytes
        )
        self._record_shuffle_counts(epoch)

    def _capture_changes(
        self, nodes: Sequence[StateNode], is_full_check: bool, max_bytes: int
    ) -> Any:
        """Returns a copy of the changes to `nodes`, with a digest for a change over `max_bytes`."""
        return self._object_state.capture(nodes, is_full_check, max_bytes, max_bytes)

    def _record_shuffle_counts(self, epoch: int) -> None:
        if self._counters:
            self._shuffle_counts[epoch] = [counter.get_count() for counter in self._counters]

    def get_state(
        self, epoch: int, is_epoch_boundary: bool, is_between_passes: bool
    ) -> dict[str, Any]:
        """Returns the state in or before `epoch`."""
        if is_epoch_boundary:
            self._record_shuffle_counts(epoch)
            self._checked_epoch = epoch
            current = self._capture_changes(self._nodes, True, self._max_stored_bytes)
        elif self._can_change_mid_epoch:
            current = self._capture_changes(self._nodes, True, self._max_stored_bytes)
        else:  # Only a small change can have come from a callback since the epoch began.
            small_nodes = [
                node
                for node in self._nodes
                if isinstance(node, mutable_state.Binding | mutable_state.Entries)
                and values.is_small(node.read())
            ]
            current = self._capture_changes(small_nodes, False, MAX_MID_EPOCH_BYTES)
        return {
            "epochs": {} if is_between_passes else dict(self._epoch_states),
            "shuffles": dict(self._shuffle_counts),
            "current": current,
        }

    def set_state(self, state: dict[str, Any] | None, has_saved_order: bool) -> None:
        """Keeps `state` for the fast-forward. `has_saved_order` is false if the rows differ."""
        self._saved_state, self._has_saved_order, self._versions = state, has_saved_order, None
        self._epoch_states = dict(state["epochs"]) if state else {}
        self._shuffle_counts = dict(state["shuffles"]) if state and has_saved_order else {}

    def reset(self) -> None:
        """Sets the loaders back to their initial state, so that their hooks can be replayed."""
        self._object_state.apply(self._nodes, {})

    def replay_epoch_begin(self, epoch: int) -> None:
        """Applies what was captured as `epoch` started, if anything."""
        for counter, count in zip(
            self._counters, self._shuffle_counts.get(epoch, []), strict=False
        ):
            counter.set_count(count)
        if epoch in self._epoch_states:
            self._apply_state(self._epoch_states[epoch], resets_others=self._versions is None)

    def finish_resume(self, epoch: int, is_epoch_boundary: bool) -> None:
        """Applies the state at the checkpoint, which is in or before `epoch`."""
        if is_epoch_boundary:
            self.replay_epoch_begin(epoch)
        if self._saved_state:
            self._apply_state(
                self._saved_state["current"],
                resets_others=self._versions is None and is_epoch_boundary,
            )

    def _apply_state(self, state: dict[str, Any], resets_others: bool) -> None:
        """Applies `state`, except to what the loads of the current pass have reproduced."""
        changes, digests = self._object_state.decode(state, is_fork=True)
        reproduced_nodes = set(mutable_state.find_changed_nodes(self._versions or {}))
        nodes = [
            node
            for node in self._nodes
            if node not in reproduced_nodes and (resets_others or node in changes)
        ]
        if self._versions is not None:  # The iterator's state covers the RNGs within a pass.
            nodes = [node for node in nodes if not isinstance(node, mutable_state.Rng)]
        mismatched_labels = [
            node.label
            for node in nodes
            if node in digests and not _has_digest(node.read(), digests[node])
        ]
        if mismatched_labels and self._has_saved_order:
            self._has_saved_order = False
            log_warning(
                f"Replaying the loader's hooks didn't reproduce {mismatched_labels[0]}, which a "
                "checkpoint can't store, so the data differs from the interrupted run's. To resume "
                "exactly, keep the order in an index array and shuffle that."
            )
        # A stored array must not be paired with rows in another order.
        if not self._has_saved_order:
            nodes = [
                node
                for node in nodes
                if isinstance(node, mutable_state.Rng)
                or (node in changes and values.is_small(changes[node]))
            ]
        self._object_state.apply(nodes, changes)
        self._versions = (self._versions or {}) | mutable_state.read_versions(
            node for node in self._nodes if node not in reproduced_nodes
        )


def _has_digest(value: Any, digest: str) -> bool:
    is_data = isinstance(value, list) or values.is_array(value)
    return is_data and values.hash_sample(value, mutable_state.FULL_CHECK_BYTES) == digest
