"""Defines the fingerprint of a run as plain values, and compares two fingerprints."""

import collections
import dataclasses
import json
import math
from typing import Any, NamedTuple

# Increment this when unedited code gets another fingerprint. `migration` compares older ones.
FINGERPRINT_VERSION = 1
MAX_LISTED_LINES = 8
OTHER_VALUES = "same shape, other values"  # ends the message for an array with other contents

# The stored keys of the sections.
SETTINGS, TRAIN_STEP, INITIAL_VALUES = "settings", "train_step", "initial_values"
TRAINING_DATA, VALIDATION, CALLBACKS, STOPPING = "data", "validation", "callbacks", "stopping"
INPUT_LABELS = {TRAINING_DATA: "training data", VALIDATION: "validation data"}
_RANDOM_VALUES_LABELS = {
    INITIAL_VALUES: "the random initial values",
    TRAINING_DATA: "the order of the training data",
}

type Fields = dict[str, str]  # A digest begins with "#", and approximate numbers with "~".


@dataclasses.dataclass
class FingerprintSection:
    """One component of a run. Fields are compared by the keys that both runs have.

    Attributes:
        fields: What always has to be equal.
        random_fields: What has to be equal in a seeded run, and is otherwise only reported.
        trace: A digest of the traced computation, which is comparable under equal `conditions`.
        fallback_fields: What decides if the traces are not comparable.
        conditions: A digest of the library versions and devices.
        mtimes: A digest of the modification times of the files that were only sampled.
        labels: The text that names a key in a message.
        uncompared: What the section doesn't cover.
        summaries: A value to display for a key whose field is a digest. It is never compared.
    """

    fields: Fields = dataclasses.field(default_factory=dict)
    random_fields: Fields = dataclasses.field(default_factory=dict)
    trace: str = ""
    fallback_fields: Fields = dataclasses.field(default_factory=dict)
    conditions: str = ""
    mtimes: str = ""
    labels: Fields = dataclasses.field(default_factory=dict)
    uncompared: list[str] = dataclasses.field(default_factory=list)
    summaries: Fields = dataclasses.field(default_factory=dict)


type RunFingerprint = dict[str, FingerprintSection]

# The stored keys are part of the format, so renaming a field must not change them.
_FIELD_BY_STORED_KEY = {
    "fields": "fields",
    "random": "random_fields",
    "trace": "trace",
    "fallback": "fallback_fields",
    "conditions": "conditions",
    "mtimes": "mtimes",
    "labels": "labels",
    "uncompared": "uncompared",
    "summaries": "summaries",
}


def encode_fingerprint(fingerprint: RunFingerprint) -> dict[str, Any]:
    """Returns the sections of `fingerprint` as they are stored."""
    return {
        name: {key: getattr(section, field) for key, field in _FIELD_BY_STORED_KEY.items()}
        for name, section in fingerprint.items()
    }


def decode_fingerprint(sections: dict[str, Any]) -> RunFingerprint:
    """Returns the fingerprint that `encode_fingerprint` stored as `sections`."""
    return {
        name: FingerprintSection(
            **{field: stored[key] for key, field in _FIELD_BY_STORED_KEY.items() if key in stored}
        )
        for name, stored in sections.items()
    }


class Comparison(NamedTuple):
    """Holds a message for each differing key by section, and what could not be compared."""

    differences: dict[str, Fields]
    uncompared: list[str]

    def list_differences(self) -> list[str]:
        """Returns each distinct message once."""
        lines = (line for section in self.differences.values() for line in section.values())
        return list(dict.fromkeys(lines))


def compare_fingerprints(saved: RunFingerprint, current: RunFingerprint) -> Comparison:
    """Compares each section of `current` with the same section of `saved`."""
    comparison = Comparison({}, [])
    is_seeded = current[SETTINGS].fields["seed"] != "None"
    for name, section in current.items():
        if name not in saved:
            comparison.uncompared.extend(["the validation"] * (name == VALIDATION))
            continue
        previous = saved[name]
        labels, has_equal_conditions = section.labels, previous.conditions == section.conditions
        differences = diff_fields(previous.fields, section.fields, labels)
        random_differences = diff_fields(previous.random_fields, section.random_fields, labels)
        # Another backend or version may sample other initial values from the same seed.
        if is_seeded and (has_equal_conditions or name != INITIAL_VALUES):
            differences = differences or random_differences
        elif random_differences:
            comparison.uncompared.append(_RANDOM_VALUES_LABELS.get(name, "the state of an RNG"))
        is_trace_comparable = previous.trace and section.trace and has_equal_conditions
        if not is_trace_comparable or previous.trace != section.trace:
            differences |= diff_fields(previous.fallback_fields, section.fallback_fields, labels)
            if is_trace_comparable and not differences:
                differences["trace"] = f"{labels['trace']}: changed"
        if differences:
            comparison.differences[name] = differences
        comparison.uncompared.extend(previous.uncompared + section.uncompared)
        if previous.mtimes != section.mtimes:
            comparison.uncompared.append(f"all files of the {INPUT_LABELS[name]}")
        if not has_equal_conditions and previous.fields.keys() != section.fields.keys():
            comparison.uncompared.append("what only one version of a library has")
    return comparison._replace(uncompared=list(dict.fromkeys(comparison.uncompared)))


def diff_fields(saved: Fields, current: Fields, labels: Fields) -> Fields:
    """Returns a message for each key that has different values in `saved` and `current`."""
    return {
        key: f"{labels.get(key, key.replace('_', ' '))}: {_describe_change(saved[key], value)}"
        for key, value in current.items()
        if not _is_equal(saved.get(key, value), value)
    }


def _is_equal(saved: str, current: str) -> bool:
    if saved == current or not (saved.startswith("~") and current.startswith("~")):
        return saved == current
    saved_numbers, current_numbers = json.loads(saved[1:]), json.loads(current[1:])
    tolerance = 1e-4 * max(map(abs, saved_numbers))
    pairs = zip(saved_numbers, current_numbers, strict=True)
    return all(math.isclose(*pair, abs_tol=tolerance) for pair in pairs)


def _get_readable_part(value: str) -> str:
    return value.partition("#")[0].partition("~")[0].strip()


def _describe_change(saved: str, current: str) -> str:
    saved, current = _get_readable_part(saved), _get_readable_part(current)
    if saved == current:
        return OTHER_VALUES if "[" in saved else "changed"
    return f"found {saved or 'another'}, now {current or 'another'}"


def list_distinguishing_fields(
    fingerprints: list[RunFingerprint], run_names: list[str]
) -> list[Fields]:
    """Returns, for each of `fingerprints`, the labels and values on which they don't all agree.

    A value that is stored only as a digest is described with reference to `run_names`.
    """
    columns: dict[tuple[str, str], dict[int, str]] = collections.defaultdict(dict)
    for index, fingerprint in enumerate(fingerprints):
        for name, section in fingerprint.items():
            for key, value in (section.fields | section.fallback_fields).items():
                columns[name, key][index] = value

    def is_derived(column_key: tuple[str, str]) -> bool:
        """Returns whether the field is a digest of much else, which another field may explain."""
        name, key = column_key
        index, value = next(iter(columns[column_key].items()))
        is_model_digest = name == TRAIN_STEP and key not in fingerprints[index][name].labels
        return name in (INITIAL_VALUES, VALIDATION) or (is_model_digest and "#" in value)

    fields_per_run: list[Fields] = [{} for _ in fingerprints]
    for name, key in sorted(columns, key=is_derived):
        values = columns[name, key]
        # Runs that no displayed field tells apart must agree on a derived field to omit it.
        group_by_index = {i: is_derived((name, key)) and str(fields_per_run[i]) for i in values}
        variants = {(group_by_index[index], value) for index, value in values.items()}
        if len(variants) > len(set(group_by_index.values())):
            sections = {index: fingerprints[index][name] for index in values}
            summaries = {i: section.summaries.get(key, "") for i, section in sections.items()}
            for index, text in _describe_values(values, summaries, run_names).items():
                label = sections[index].labels.get(key, key.replace("_", " "))
                fields_per_run[index].setdefault(label, text)
    return fields_per_run


def _describe_values(
    values: dict[int, str], summaries: dict[int, str], run_names: list[str]
) -> dict[int, str]:
    """Returns a text for each of the `values` of one field, which are keyed by run index."""
    texts: dict[int, str] = {}
    first_indices: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for index, value in values.items():
        text = _get_readable_part(summaries[index]) or _get_readable_part(value)
        variants = first_indices[text]  # the distinct values that have this text
        first_index = variants.setdefault(value, index)
        if value == next(iter(variants)):
            texts[index] = text or "original"
        else:
            note = "changed" if first_index == index else f"as in {run_names[first_index]}"
            texts[index] = f"{text} ({note})" if text else note
    return texts


def format_list(heading: str, lines: list[str]) -> str:
    """Returns `heading`, followed by the first few of `lines`."""
    remaining_count = len(lines) - MAX_LISTED_LINES
    ellipsis = [f"and {remaining_count} more"] if remaining_count > 0 else []
    return "\n  ".join([heading, *lines[:MAX_LISTED_LINES], *ellipsis])
