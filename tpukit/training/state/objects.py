"""Saves and restores what training has changed in the user's Python objects."""

import contextlib
import functools
import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from tpukit.compat import models
from tpukit.console import log_warning, logger
from tpukit.fingerprint import mutable_state, values
from tpukit.fingerprint.mutable_state import KEEP, StateNode
from tpukit.fingerprint.object_graph import ObjectGraph
from tpukit.hashing import hash_value
from tpukit.training.state.known_strings import KnownStrings
from tpukit.training.state.object_codec import ENCODED_KEEP, Decoder, Encoder, UnstorableError

# What a container's item counts as, since it is slower to store than an array's.
BYTES_PER_ITEM = 160
MAX_CLOCK_OFFSET_SECONDS = 7 * 24 * 3600  # how far a start time or a deadline is from the present
type Changes = dict[StateNode, Any]


class ObjectState:
    """Captures and applies the changes to `graphs`, by key, since they were traversed.

    State that several graphs reach belongs to the first. `get_log_keys` returns the strings that
    may be stored. `important_keys` are the graphs that affect the weights.
    """

    def __init__(
        self,
        graphs: dict[str, ObjectGraph],
        important_keys: Collection[str],
        get_log_keys: Callable[[], Collection[str]],
    ) -> None:
        self.graphs, self._important_keys, self._get_log_keys = graphs, important_keys, get_log_keys
        self._owners: dict[Any, StateNode] = {}
        # A checkpoint names an object by its graph's key, its index in `_entries` and its label.
        self._references: dict[int, tuple[str, int, str]] = {}
        self._entries: dict[str, list[tuple[str, Any]]] = {}
        self._reported_labels: set[str] = set()
        self._strings = KnownStrings(graphs.values(), ["val_"])
        all_nodes = [(key, node) for key, graph in graphs.items() for node in graph.nodes.values()]
        # A callback's attributes are its own, even if an earlier callback refers to it.
        for _, node in sorted(
            all_nodes, key=lambda pair: pair[0] not in important_keys and not _is_attribute(pair[1])
        ):
            self._owners.setdefault(node.key, node)
        for node in self._owners.values():
            if isinstance(node, mutable_state.Buffer):
                node.prepare_full_checks()
        self.nodes = {
            key: [node for node in graph.nodes.values() if self._owners[node.key] is node]
            for key, graph in graphs.items()
        }
        for key, graph in graphs.items():
            self._entries[key] = [
                (_format_node_label(n), n) for n in graph.nodes.values()
            ] + graph.objects
            for index, (label, value) in enumerate(self._entries[key]):
                self._references.setdefault(id(value), (key, index, label))
            for label in graph.stateful_opaque_labels if key in important_keys else ():
                self._report_unstorable(key, label)

    def list_nodes(self, keys: Iterable[str]) -> list[StateNode]:
        """Returns the nodes that belong to the graphs `keys`."""
        return [node for key in keys for node in self.nodes[key]]

    def list_reached_nodes(self, key: str) -> list[StateNode]:
        """Returns the nodes that the graph `key` reaches, whichever graph they belong to."""
        return [self._owners[node_key] for node_key in self.graphs[key].nodes]

    def capture(
        self,
        nodes: Iterable[StateNode],
        is_full_check: bool = False,
        max_bytes: float = math.inf,
        max_copy_bytes: int = 0,
    ) -> dict[str, Any]:
        """Returns the changes to `nodes` as a tree.

        A change over `max_bytes` is stored only as a digest. `max_copy_bytes` is the size up to
        which an array is copied, for a tree that is saved later.
        """
        used_keys: set[str] = set()

        def find_reference(value: Any) -> tuple[str, int, str] | None:
            if not (reference := self._references.get(id(value))):
                return None
            used_keys.add(reference[0])
            return reference[0], reference[1], hash_value(reference[2])

        encoder = Encoder(find_reference, self._strings, self._get_log_keys(), max_copy_bytes)
        changes = [
            (find_reference(node), self._encode_change(node, encoder, max_bytes))
            for node in nodes
            if node.has_changed(is_full_check)
        ]
        digests = {key: self.graphs[key].digest for key in sorted(used_keys)}
        return {"digests": digests, "changes": changes, "entries": encoder.entries}

    def _encode_change(self, node: StateNode, encoder: Encoder, max_bytes: float) -> Any:
        """Returns the encoded state of `node`, and reports any part that can't be stored."""
        value, graph = node.read(), self.graphs[self._get_graph_key(node)]
        # Building a model creates layers and variables, which are restored with the weights.
        is_new_layer = models.is_keras_object(value) and id(value) not in self._references
        is_transient = _is_clock_reading(value, graph) or values.is_symbolic(value)
        if is_transient or is_new_layer or models.is_variable(value):
            return ENCODED_KEEP
        # A loader's hooks are replayed, and a digest shows whether they have reproduced its data.
        is_replayed = max_bytes < math.inf and (
            isinstance(value, np.ndarray | list) or values.is_table(value)
        )
        is_reference = isinstance(node, mutable_state.Binding) and id(value) in self._references
        if _estimate_bytes(value) > max_bytes and not is_reference:
            return _encode_digest(value) if is_replayed else ENCODED_KEEP
        skipped_count, encoded = encoder.skipped_count, ENCODED_KEEP
        try:
            encoded = _encode_state(node, value, encoder, graph)
            if encoder.skipped_count == skipped_count:
                return encoded
        except (UnstorableError, RecursionError) as error:
            logger.debug("Can't store %s", node.label, exc_info=error)
            if is_replayed:
                return _encode_digest(value)
        if node.is_library_state:
            return ENCODED_KEEP
        self._report_unstorable(self._get_graph_key(node), node.label)
        return "incomplete", encoded

    def _get_graph_key(self, node: StateNode) -> str:
        return self._references[id(node)][0]

    def _report_unstorable(self, graph_key: str, label: str) -> None:
        """Warns, once, that `label` in the graph `graph_key` is not restored by a resume."""
        label = label.replace("self", graph_key.partition(" ")[0], 1).rstrip("'")
        if label not in self._reported_labels:
            self._reported_labels.add(label)
            log_warning(
                f"A checkpoint can't store {label}, so a resume won't restore it. Only numbers, "
                "arrays, RNGs, and tables, containers and plain objects of those are stored."
            )

    def decode(
        self, state: dict[str, Any], is_fork: bool = False
    ) -> tuple[Changes, dict[StateNode, str]]:
        """Returns the changes that `capture` returned as `state`, and the digests among them.

        After an edit, state is found by its name and its initial value. Unless `is_fork`, that is
        limited for a callback to its own attributes.
        """
        keys = self._match_graphs(state["digests"])

        @functools.cache
        def index_by_label(key: str) -> dict[str, tuple[str, Any]]:
            return {hash_value(entry[0]): entry for entry in reversed(self._entries[key])}

        def resolve_reference(reference: tuple[str, int, str]) -> Any:
            saved_key, index, label_digest = reference
            key = keys[saved_key]
            if self.graphs[key].digest == state["digests"][saved_key]:
                return self._entries[key][index][1]
            label, value = index_by_label(key)[label_digest]
            is_shared = isinstance(value, StateNode) and not label.startswith("self")
            if is_shared and not (is_fork or key in self._important_keys):
                raise KeyError(label)
            return value

        decoder = Decoder(state["entries"], resolve_reference, self._strings)
        changes, digests = {}, {}
        for reference, encoded in state["changes"]:
            try:
                node = self._owners[resolve_reference(reference).key]
                match encoded:
                    case "digest", digest:
                        changes[node], digests[node] = KEEP, digest
                    case "incomplete", stored_part:
                        self._report_unstorable(self._get_graph_key(node), node.label)
                        changes[node] = decoder.decode(stored_part, node.initial)
                    case _:
                        changes[node] = decoder.decode(encoded, node.initial)
            except (AttributeError, LookupError, TypeError) as error:
                logger.debug("The edited code has no target for some saved state", exc_info=error)
        return changes, digests

    def _match_graphs(self, digests: dict[str, str]) -> dict[str, str]:
        """Returns the current key for each saved key. A moved callback is found by its digest."""
        keys: dict[str, str] = {}
        candidates = [
            (key != saved_key, saved_key, key)
            for saved_key, digest in digests.items()
            for key, graph in self.graphs.items()
            if graph.digest == digest
        ]
        same_keys = [(True, key, key) for key in digests if key in self.graphs]
        for _, saved_key, key in sorted(candidates) + same_keys:
            if key not in keys.values():
                keys.setdefault(saved_key, key)
        return keys

    def apply(self, nodes: Iterable[StateNode], changes: Changes) -> None:
        """Sets each of `nodes` to its entry in `changes`, or else back to its initial state."""
        for node in nodes:
            if changes.get(node, KEEP) is not KEEP:
                node.write(changes[node])
            elif node not in changes and node.has_changed() and not self._is_process_state(node):
                node.reset()

    def _is_process_state(self, node: StateNode) -> bool:
        """Returns whether `node` holds what this process or a library needs as it now is."""
        value = node.read() if isinstance(node, mutable_state.Binding) else None
        return (
            node.is_library_state
            or _is_clock_reading(value, self.graphs[self._get_graph_key(node)])
            or models.is_keras_object(value)
            or models.is_variable(value)
        )

    @contextlib.contextmanager
    def ignore_rebinding(self, key: str) -> Iterator[None]:
        """Counts what the context rebinds in the graph `key` as initial state, not as a change."""
        unchanged = [
            node
            for node in self.nodes[key]
            if isinstance(node, mutable_state.Binding) and not node.has_changed()
        ]
        try:
            yield
        finally:
            for node in unchanged:
                node.rebase()

    def capture_callback(self, key: str) -> dict[str, Any]:
        """Returns the current changes to the callback `key`, for `restore_callback`."""
        state = self.capture(self.nodes[key], max_copy_bytes=mutable_state.QUICK_CHECK_BYTES)
        state["digests"][key] = self.graphs[key].digest
        return state

    def restore_callback(self, saved_key: str, state: dict[str, Any]) -> str:
        """Applies `state` to the callback that was saved as `saved_key`, and returns its key."""
        key = self._match_graphs(state["digests"]).get(saved_key, "")
        self.apply(self.nodes.get(key, []), self.decode(state)[0])
        return key


def _encode_state(node: StateNode, state: Any, encoder: Encoder, graph: ObjectGraph) -> Any:
    """Returns the encoded `state` of `node` in `graph`, or raises `UnstorableError`."""
    match node:
        case mutable_state.Rng():
            return "state", state
        case mutable_state.Entries():
            entries = {key: KEEP if _is_clock_reading(v, graph) else v for key, v in state.items()}
            return "entries", encoder.encode_items(entries, node.is_namespace)
        case mutable_state.Table():
            return "entries", encoder.encode_items(state, is_namespace=False)
        case mutable_state.Binding() | mutable_state.TrainableFlag():
            return encoder.encode(state, node.initial)
        case mutable_state.Buffer() if values.is_table(state):
            raise UnstorableError("a loader's table is reproduced by its hooks")
    return encoder.encode_contents(state, node.initial)


def _is_clock_reading(value: Any, graph: ObjectGraph) -> bool:
    """Returns whether `value` in `graph` is a time of this process, which a resume doesn't restore.

    A float that is far from the current Unix time is not, such as a squared error of 2.5e9.
    """
    if isinstance(value, float) and values.is_timestamp(value):
        return abs(value - time.time()) < MAX_CLOCK_OFFSET_SECONDS
    return graph.is_timestamp(value)


def _encode_digest(data: Any) -> tuple[str, str]:
    return "digest", values.hash_sample(data, mutable_state.FULL_CHECK_BYTES)


def _is_attribute(node: StateNode) -> bool:
    return bool(re.fullmatch(r"self\.\w+", node.label))


def _format_node_label(node: StateNode) -> str:
    """Returns the name of `node` with its initial value, since an edited setting takes effect.

    A checkpoint stores a digest of the result, so the result for a given node must never change.
    """
    has_value = isinstance(node, mutable_state.Binding | mutable_state.Container)
    initial = node.initial if has_value else None
    is_setting = isinstance(initial, values.NUMBER_TYPES) and not values.is_timestamp(initial)
    return f"{node.label} {type(node).__name__} {initial if is_setting else ''}"


def _estimate_bytes(value: Any) -> float:
    if isinstance(value, np.ndarray) or values.is_table(value):
        return value.size * getattr(value, "itemsize", 8)
    return BYTES_PER_ITEM * len(value) if isinstance(value, list | tuple | dict) else 0
