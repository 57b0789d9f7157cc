"""Fingerprints the callbacks that have outputs. They don't identify a run, but what it left."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tpukit.fingerprint import comparison, sections
from tpukit.fingerprint.callback_graphs import CallbackGraph
from tpukit.fingerprint.comparison import Fields, FingerprintSection
from tpukit.fingerprint.output_formats import DATA_SUFFIXES, describe_path_template
from tpukit.hashing import hash_value


class OutputChanges(NamedTuple):
    """Describes how the callbacks that have outputs differ from those of a stored run.

    Attributes:
        saved_keys: The stored key of each callback that the run has, by current key.
        edits: A message for each new or edited callback, whose outputs would be different.
        doubts: A message for each callback that only reads values that vary without an edit.
    """

    saved_keys: dict[str, str]
    edits: list[str]
    doubts: list[str]


class OutputSettings:
    """The settings and code of those `callbacks` that have outputs.

    `fingerprint_logs` returns the fields for the logs that a callback reads.
    """

    def __init__(
        self, callbacks: list[CallbackGraph], fingerprint_logs: Callable[[CallbackGraph], Fields]
    ) -> None:
        self._callbacks = {entry.key: entry for entry in callbacks}
        self.sections = {
            entry.key: _fingerprint_callback(entry, fingerprint_logs(entry))
            for entry in callbacks
            if entry.has_outputs
        }

    def ignore_paths(self, callback_key: str, graph_paths: Iterable[str]) -> None:
        """Leaves out the strings at `graph_paths`, since a callback's outputs follow them."""
        section = self.sections.get(callback_key, FingerprintSection())
        for path in graph_paths:
            section.fields.pop(path, None)
            section.random_fields.pop(path, None)

    def encode(self) -> dict[str, Any]:
        """Returns the fields by callback key, as they are stored."""
        return {
            key: {"fields": section.fields, "values": section.random_fields}
            for key, section in self.sections.items()
        }

    def compare(self, saved: dict[str, Any] | None, is_seeded: bool) -> OutputChanges:
        """Compares with what `encode` returned as `saved`, which older formats don't have."""
        changes = OutputChanges({key: key for key in self._callbacks}, [], [])
        if saved is None:
            return changes
        pairs = [
            (key, saved_key, *self._diff_callback(key, saved[saved_key]))
            for key in self.sections
            for saved_key in saved
        ]
        # Equal callbacks are paired first, wherever they are in the list.
        pairs.sort(key=lambda pair: (len(pair[2]), len(pair[3]), pair[0] != pair[1]))
        new_keys, unmatched_keys = list(self.sections), set(saved)
        for key, saved_key, settings, values in pairs:
            if (
                key in new_keys
                and saved_key in unmatched_keys
                and (key == saved_key or not settings)
            ):
                new_keys.remove(key)
                unmatched_keys.remove(saved_key)
                changes.saved_keys[key] = saved_key
                entry = self._callbacks[key]
                is_edit = settings or not _can_vary_without_edit(entry, values, is_seeded)
                lines = [
                    f"{entry.class_name} was edited: {line}"
                    for line in (settings | values).values()
                ]
                (changes.edits if is_edit else changes.doubts).extend(lines[:1])
        for key in new_keys:
            changes.edits.append(f"{self._callbacks[key].class_name} is new")
            if key in saved:
                del changes.saved_keys[key]
        return changes

    def _diff_callback(self, key: str, saved: dict[str, Fields]) -> tuple[Fields, Fields]:
        """Returns the differences in the settings, and in the other values, of callback `key`."""
        section = self.sections[key]
        return (
            comparison.diff_fields(saved["fields"], section.fields, section.labels),
            comparison.diff_fields(saved["values"], section.random_fields, section.labels),
        )


def _can_vary_without_edit(entry: CallbackGraph, differences: Fields, is_seeded: bool) -> bool:
    """Returns whether an unedited program may cause `differences` in the globals of `entry`."""
    # A string may be a timestamp or a command-line argument. The globals that `entry` changed in
    # earlier folds are then not restored, so they differ too.
    if not differences.keys().isdisjoint(entry.graph.strings_by_path):
        return not (is_seeded and entry.writes_files)
    # An array may be the noise for an unseeded GAN's previews. That is no reason to train again,
    # unless the callback leaves values or a data file, which the notebook would use.
    leaves_data = entry.keeps_values or any(s.endswith(DATA_SUFFIXES) for s in entry.graph.strings)
    return not (is_seeded or leaves_data) and all(
        not path.startswith("validation_data/") and message.endswith(comparison.OTHER_VALUES)
        for path, message in differences.items()
    )


def _fingerprint_callback(entry: CallbackGraph, log_fields: Fields) -> FingerprintSection:
    """Returns a section whose `random_fields` are the arrays and globals that `entry` reads."""
    graph, section = entry.graph, FingerprintSection()
    sections.add_graph(section, graph, name=entry.class_name)
    for path, string in graph.strings_by_path.items():
        section.fields[f"{path}/template"] = hash_value(describe_path_template(string))
        section.labels[f"{path}/template"] = section.labels[path]
    fields = sections.drop_callback_state(section.fields)
    section.fields = {
        key: value
        for key, value in fields.items()
        if section.labels.get(key, "").startswith((entry.class_name, "the code of"))
        and "[" not in value
    }
    section.random_fields = {k: v for k, v in fields.items() if k not in section.fields}
    section.random_fields |= log_fields
    section.labels |= {key: key.partition("/")[0].replace("_", " ") for key in log_fields}
    return section
