"""Saves and restores the state of the callbacks, the metrics and the user's layers."""

from collections.abc import Collection
from typing import Any

from tpukit.compat import models
from tpukit.fingerprint import migration
from tpukit.fingerprint.callback_graphs import CallbackGraph
from tpukit.training.state.csv_log import CsvLoggerState
from tpukit.training.state.objects import ObjectState


class CallbackStates:
    """The state of `callbacks`, and of the graphs `other_keys` of `object_state`."""

    def __init__(
        self,
        callbacks: list[CallbackGraph],
        object_state: ObjectState,
        other_keys: list[str],
    ) -> None:
        self._callbacks, self._object_state, self._other_keys = callbacks, object_state, other_keys
        self._explicit_states: dict[str, Any] = {
            entry.key: entry.callback if entry.has_state_methods else CsvLoggerState(entry.callback)
            for entry in callbacks
            if entry.has_state_methods or models.is_framework_instance(entry.callback, "CSVLogger")
        }

    def get_state(self) -> dict[str, Any]:
        """Returns the state. Each large object that a callback may change is checked in full."""
        keys = [entry.key for entry in self._callbacks]
        nodes = self._list_nodes(keys)
        is_model_modified = any(e.is_user_code and e.modifies_training for e in self._callbacks)
        for node in nodes if is_model_modified else self._object_state.list_nodes(keys):
            node.has_changed(is_full_check=True)  # The node keeps the result for `capture`.
        return {
            "explicit": {key: state.get_state() for key, state in self._explicit_states.items()},
            "objects": self._object_state.capture(nodes),
        }

    def set_state(self, state: dict[str, Any], keys: Collection[str], is_fork: bool) -> None:
        """Restores `state` for the callbacks `keys`, and for the other graphs."""
        is_old_format = "objects" not in state  # It then has each callback's state by its key.
        explicit_states = state if is_old_format else state["explicit"]
        for entry in (e for e in self._callbacks if e.key in keys and e.key in explicit_states):
            if entry.key in self._explicit_states:
                self._explicit_states[entry.key].set_state(explicit_states[entry.key])
            elif is_old_format:
                migration.restore_callback_attributes(entry.callback, entry.graph, state[entry.key])
        if not is_old_format:
            changes, _ = self._object_state.decode(state["objects"], is_fork)
            self._object_state.apply(self._list_nodes(keys), changes)
            for node in changes:  # The quick check that precedes a hook could miss the change.
                node.has_changed(is_full_check=True)

    def list_csv_logs(self) -> list[CsvLoggerState]:
        """Returns the state of each `CSVLogger`."""
        return [s for s in self._explicit_states.values() if isinstance(s, CsvLoggerState)]

    def _list_nodes(self, keys: Collection[str]) -> list[Any]:
        traversed_keys = [key for key in keys if key not in self._explicit_states]
        return self._object_state.list_nodes(self._other_keys + traversed_keys)
