"""Detects and reverts changes to the mutable parts of an object graph.

Each change is repeated in its own form: a rebound name is rebound, and an array or container that
was modified in place is modified in place. Aliases therefore stay as they were.
"""

import collections
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from types import CellType
from typing import Any, override

import numpy as np

from tpukit.checkpoint.format import array_conversion
from tpukit.compat import models
from tpukit.fingerprint import rngs, values
from tpukit.fingerprint.references import MISSING, read_location
from tpukit.hashing import hash_value

# A quick check reads only a sample of a larger array or container, so that it doesn't slow a save.
QUICK_CHECK_BYTES, QUICK_CHECK_ITEMS = 1 << 20, 10_000
FULL_CHECK_BYTES = 64 << 20  # A full check samples a larger array that only a loader changes.
CONTAINER_TYPES = list, set, collections.deque
KEEP: Any = type("Keep", (), {})()  # a restored value that leaves the current one as it is


class StateNode(ABC):
    """The mutable state of `target`, which messages call `label`.

    A checkpoint identifies a node by a digest of its class name, so no subclass may be renamed.

    Attributes:
        key: Equal for the nodes of different graphs that share the state.
        initial: The state when the graph was traversed, or `KEEP` if it was too large to copy.
        is_library_state: Whether a library owns the state, which is stored fully or not at all.
    """

    is_library_state = False

    def __init__(self, label: str, target: Any, key: Any = None, initial: Any = None) -> None:
        self.label, self.target, self.key = label, target, key or id(target)
        self.initial = self.read() if initial is None else initial
        self._initial_version, self._has_unsampled_change = self.read_version(), False

    @abstractmethod
    def read(self) -> Any:
        """Returns the current state, for `write`."""

    @abstractmethod
    def write(self, state: Any) -> None:
        """Sets the state to a result of `read`."""

    @abstractmethod
    def read_version(self) -> Any:
        """Returns a value that is equal while the state, or a sample of it, is unchanged."""

    def has_changed(self, is_full_check: bool = False) -> bool:
        """Returns whether the state differs from `initial`.

        A change that only a full check finds is reported until the next full check.
        """
        if self.read_version() != self._initial_version:
            return True
        if is_full_check:
            self._has_unsampled_change = self._run_full_check()
        return self._has_unsampled_change

    def _run_full_check(self) -> bool:
        """Returns whether the state has a change that the sample of `read_version` missed."""
        return False

    def reset(self) -> None:
        """Sets the state back to `initial`, if a copy was kept."""
        if self.initial is not KEEP:
            self.write(self.initial)


class Binding(StateNode):
    """The entry `name` in `target`, which is a dict, a list, a class or a closure cell."""

    def __init__(self, label: str, target: Any, name: Any) -> None:
        self._name = name
        super().__init__(label, target, (id(target), name))

    @override
    def read(self) -> Any:
        return read_location(self.target, self._name)

    @override
    def write(self, state: Any) -> None:
        is_attribute = isinstance(self.target, type | CellType)
        name = "cell_contents" if isinstance(self.target, CellType) else self._name
        if state is not MISSING:
            (setattr if is_attribute else operator.setitem)(self.target, name, state)
        elif self.read() is not MISSING:
            (delattr if is_attribute else operator.delitem)(self.target, name)

    @override
    def read_version(self) -> Any:
        return _get_binding_version(self.read())

    def rebase(self) -> None:
        """Makes the current value the initial one, once it has replaced an equal value."""
        self.initial, self._initial_version = self.read(), self.read_version()


class TrainableFlag(StateNode):
    """The `trainable` property of the layer or weight `target`."""

    def __init__(self, label: str, target: Any) -> None:
        super().__init__(label, target, (id(target), "trainable"))

    @override
    def read(self) -> Any:
        return bool(self.target.trainable)

    @override
    def write(self, state: Any) -> None:
        if state != self.read():  # Setting a layer's flag overwrites the flags of its sublayers.
            self.target.trainable = state

    @override
    def read_version(self) -> Any:
        return self.read()


class Container(StateNode):
    """The items of the list, set or deque `target`. `initial` keeps their ids from being reused."""

    @override
    def read(self) -> Any:
        return list(self.target)

    @override
    def write(self, state: Any) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(state)

    @override
    def read_version(self) -> Any:
        items, length = self.target, len(self.target)
        if length > QUICK_CHECK_ITEMS:
            items = items[:: length // 256] if isinstance(items, list) else ()
        return length, hash(tuple(map(id, list(items))))

    @override
    def _run_full_check(self) -> bool:
        return _has_replaced_item(self.target, self.initial)


class Entries(StateNode):
    """The entries of the dict `target`, of which only the changed ones are its state.

    `excluded_keys` is given, even if empty, when `target` holds an object's attributes.
    """

    def __init__(
        self,
        label: str,
        target: Any,
        excluded_keys: Collection[str] | None = None,
        is_library_state: bool = False,
    ) -> None:
        self.is_namespace, self.is_library_state = excluded_keys is not None, is_library_state
        self._excluded_keys, self._initial_entries = excluded_keys or (), dict(target)
        super().__init__(label, target, initial={})

    @override
    def read(self) -> Any:
        initial_entries = self._initial_entries
        return {
            key: value
            for key, value in (dict.fromkeys(initial_entries, MISSING) | dict(self.target)).items()
            if value is not initial_entries.get(key, MISSING) and key not in self._excluded_keys
        }

    @override
    def write(self, state: Any) -> None:
        reverted = {key: self._initial_entries.get(key, MISSING) for key in self.read()}
        for key, value in (reverted | state).items():
            if value is MISSING:
                self.target.pop(key, None)
            elif value is not KEEP:
                self.target[key] = value

    @override
    def read_version(self) -> Any:
        if len(self.target) > QUICK_CHECK_ITEMS:
            return len(self.target)
        return {key: _get_binding_version(value) for key, value in self.read().items()}

    @override
    def _run_full_check(self) -> bool:
        return _has_replaced_item(self.target.values(), self._initial_entries.values())


class Buffer(StateNode):
    """The contents of the array, table or variable `target`.

    `target` is copied up to `max_copy_bytes`, and a full check reads it up to `max_check_bytes`.
    """

    def __init__(
        self, label: str, target: Any, max_copy_bytes: int = 0, max_check_bytes: float = math.inf
    ) -> None:
        super().__init__(label, target)
        is_small_array = isinstance(target, np.ndarray) and target.nbytes <= max_copy_bytes
        self.initial = self.read().copy() if is_small_array or models.is_variable(target) else KEEP
        self._max_check_bytes, self._initial_digest = max_check_bytes, ""

    def prepare_full_checks(self, min_check_bytes: float = 0) -> None:
        """Hashes the contents that a full check compares with, unless a quick check reads all.

        A full check then reads the whole of a `target` of up to `min_check_bytes`.
        """
        self._max_check_bytes = max(self._max_check_bytes, min_check_bytes)
        if values.is_table(self.target) or self.read().nbytes > QUICK_CHECK_BYTES:
            self._initial_digest = values.hash_sample(self.read(), self._max_check_bytes)

    @override
    def read(self) -> Any:
        is_variable = models.is_variable(self.target)
        return array_conversion.to_host_array(self.target) if is_variable else self.target

    @override
    def write(self, state: Any) -> None:
        if models.is_variable(self.target):
            self.target.assign(state)
        else:
            self.target[...] = state

    @override
    def read_version(self) -> Any:
        return values.hash_sample(self.read(), QUICK_CHECK_BYTES)

    @override
    def _run_full_check(self) -> bool:
        return bool(self._initial_digest) and (
            values.hash_sample(self.read(), self._max_check_bytes) != self._initial_digest
        )


class Table(StateNode):
    """The columns of the pandas table `target`, of which only the changed ones are its state."""

    def __init__(self, label: str, target: Any) -> None:
        self._initial_digests = _hash_columns(target, math.inf)
        super().__init__(label, target, initial={})

    @override
    def read(self) -> Any:
        return {
            name: column.to_numpy()
            for name, column in values.list_columns(self.target).items()
            if values.hash_sample(column, math.inf) != self._initial_digests.get(name)
        }

    @override
    def write(self, state: Any) -> None:
        for name, column in state.items():
            if column is not KEEP:
                self.target[name if self.target.ndim > 1 else slice(None)] = column

    @override
    def read_version(self) -> Any:
        return _hash_columns(self.target, QUICK_CHECK_BYTES)

    @override
    def _run_full_check(self) -> bool:
        return bool(self.read())


class Rng(StateNode):
    """The state of the RNG or seed variable `target`."""

    @override
    def read(self) -> Any:
        return rngs.get_rng_state(self.target)

    @override
    def write(self, state: Any) -> None:
        rngs.set_rng_state(self.target, state)

    @override
    def read_version(self) -> Any:
        return hash_value(values.normalize_row(self.read(), set()))


def _get_binding_version(value: Any) -> Any:
    return (type(value), repr(value)) if isinstance(value, values.NUMBER_TYPES) else id(value)


def _has_replaced_item(items: Collection[Any], initial_items: Iterable[Any]) -> bool:
    """Returns whether `items` are too many for a quick check, and differ from `initial_items`."""
    return len(items) > QUICK_CHECK_ITEMS and any(map(operator.is_not, items, initial_items))


def _hash_columns(table: Any, max_bytes: float) -> dict[Any, str]:
    return {
        name: values.hash_sample(column, max_bytes)
        for name, column in values.list_columns(table).items()
    }


def read_versions(nodes: Iterable[StateNode]) -> dict[StateNode, Any]:
    """Returns the version of each of `nodes`, for `find_changed_nodes`."""
    return {node: node.read_version() for node in nodes}


def find_changed_nodes(versions: dict[StateNode, Any]) -> list[StateNode]:
    """Returns the nodes that have changed since `versions` was read."""
    return [node for node, version in versions.items() if node.read_version() != version]
