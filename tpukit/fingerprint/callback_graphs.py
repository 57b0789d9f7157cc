"""Traverses and classifies the callbacks of a `fit` call, and fingerprints those that count."""

import collections
import re
from collections.abc import Collection, Iterable, Mapping
from types import FrameType
from typing import Any

from tpukit.compat import compile_state, models
from tpukit.compat.keras.callbacks import STATE_ATTRIBUTES
from tpukit.fingerprint import callback_classes, sections, user_code
from tpukit.fingerprint.comparison import FingerprintSection
from tpukit.fingerprint.object_graph import ObjectGraph
from tpukit.hashing import hash_value

_STOPPING_CLASSES = "EarlyStopping", "TerminateOnNaN"


class CallbackGraph:
    """The object `graph` of `callback`, and what that callback can do.

    Attributes:
        key: The name of the callback's saved state.
        keeps_values: Whether it stores values, which the notebook may read afterward.
        is_user_code: Whether it runs any of the user's functions.
        is_user_stop: Whether the user's code can stop training, for a reason that is unknown.
        has_state_methods: Whether `get_state` and `set_state` decide what is saved.
        is_rolled_back: Whether a worker failure restores it, and shows it the repeated steps again.
    """

    def __init__(
        self, callback: Any, key: str, aliases: Mapping[int, str], training_keys: Collection[Any]
    ) -> None:
        self.callback, self.key, self.class_name = callback, key, type(callback).__name__
        roots = [("callback", "self", callback)]
        graph = ObjectGraph(roots, aliases, follows_libraries=False)
        self.modifies_training = callback_classes.can_modify_training(
            callback, graph, training_keys
        )
        # Only a callback that identifies the run needs the insides of the libraries that it uses.
        self.graph = ObjectGraph(roots, aliases) if self.modifies_training else graph
        has_custom_stop = callback_classes.can_set_stop_training(callback, graph)
        self.can_stop = has_custom_stop or models.is_framework_instance(
            callback, *_STOPPING_CLASSES
        )
        self.writes_files = callback_classes.can_write_files(callback, graph)
        self.keeps_values = not has_custom_stop and callback_classes.can_keep_values(graph)
        self.has_outputs = self.writes_files or self.keeps_values
        self.is_user_code = bool(self.graph.functions)
        self.is_user_stop = self.can_stop and self.is_user_code
        self.has_batch_hooks = any("batch_" in label for label in self.graph.labels.values())
        self.reads_validation_logs = any(s.startswith("val") for s in self.graph.strings)
        self.restores_best_weights = bool(getattr(callback, "restore_best_weights", False))
        self.has_state_methods = hasattr(callback, "get_state") and hasattr(callback, "set_state")
        self.is_rolled_back = (
            self.modifies_training
            or self.can_stop
            or self.has_state_methods
            or models.is_framework_instance(callback, *STATE_ATTRIBUTES)
        )


def traverse_callbacks(
    callbacks: list[Any], aliases: Mapping[int, str], training_keys: Collection[Any]
) -> list[CallbackGraph]:
    """Returns a graph for each of `callbacks`, given what training reads in `training_keys`.

    A key stays the same when callbacks are reordered, added or removed.
    """
    counts: collections.Counter[str] = collections.Counter()
    entries = []
    for callback in callbacks:
        name = f"{type(callback).__name__} {getattr(callback, 'monitor', '')}".strip()
        counts[name] += 1
        entries.append(CallbackGraph(callback, f"{name} {counts[name]}", aliases, training_keys))
    return entries


def fingerprint_callbacks(
    entries: list[CallbackGraph], label: str, ignores_stop_patience: bool = False
) -> FingerprintSection:
    """Returns a section for `entries`, which messages call `label`.

    `ignores_stop_patience` leaves out the `patience` of callbacks that don't modify training.
    """
    classes = ", ".join(_list_class_labels(entries)) or "none"
    section = FingerprintSection({"classes": classes}, labels={"classes": label})
    for entry, key_prefix in zip(entries, get_key_prefixes(entries).values(), strict=True):
        sections.add_graph(section, entry.graph, key_prefix, entry.class_name)
        if ignores_stop_patience and not entry.modifies_training:
            section.fields.pop(f"{key_prefix}callback/patience", None)
    section.fields = sections.drop_callback_state(section.fields)
    return section


def get_key_prefixes(entries: list[CallbackGraph]) -> dict[str, str]:
    """Returns, by callback key, what the fields of each of `entries` begin with."""
    # With other classes, the same index may be another callback.
    classes_digest = hash_value(_list_class_labels(entries))[1:5]
    return {entry.key: f"{classes_digest}{index}" for index, entry in enumerate(entries)}


def _list_class_labels(entries: list[CallbackGraph]) -> list[str]:
    return ["your own" if user_code.is_user_defined(e.callback) else e.class_name for e in entries]


def find_running_callback(
    frames: Iterable[FrameType], entries: Collection[CallbackGraph]
) -> CallbackGraph | None:
    """Returns the one of `entries` whose hook is among the stack `frames`, if any."""
    frame_counts: collections.Counter[str] = collections.Counter()
    for frame in frames:
        code = frame.f_code
        is_hook = code.co_name.startswith("on_") and code.co_argcount
        owner = frame.f_locals.get(code.co_varnames[0]) if is_hook else None
        for entry in entries:
            if owner is entry.callback:
                return entry
            # Several callbacks may share a function, so the one with the most frames is chosen.
            frame_counts[entry.key] += any(f.code is code for f in entry.graph.functions)
    running = (entry for entry in entries if frame_counts[entry.key])
    return max(running, key=lambda entry: frame_counts[entry.key], default=None)


def add_monitored_metrics(
    section: FingerprintSection, entries: list[CallbackGraph], model: Any
) -> None:
    """Adds to `section` the compiled metrics of `model` that one of `entries` names."""
    names = {string.removeprefix("val_") for entry in entries for string in entry.graph.strings}
    metrics = [
        metric
        for metric in compile_state.get_compile_metrics(model)
        if re.sub(r"_\d+$", "", getattr(metric, "name", getattr(metric, "__name__", ""))) in names
    ]
    for index, metric in enumerate(metrics):
        sections.add_graph(
            section, ObjectGraph([(f"metric{index}", "monitored metric", metric)], {})
        )
