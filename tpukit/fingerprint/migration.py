"""Reads what can still be compared or restored of a run in format 1 or 2.

Their digests of code can't be computed again, so only settings, arrays and the model's config are
compared.
"""

import collections
import json
import operator
import re
from collections.abc import Iterator
from typing import Any

from tpukit.checkpoint.format import tree
from tpukit.checkpoint.runs.run_directory import RunRecord
from tpukit.compat import models
from tpukit.console import logger
from tpukit.fingerprint import comparison, output_formats, rngs, rows
from tpukit.fingerprint.comparison import Fields, FingerprintSection, RunFingerprint
from tpukit.fingerprint.object_graph import ObjectGraph
from tpukit.hashing import hash_value

UNCOMPARED_LABEL = "its code and its loader, since an earlier tpukit began it"
_NAMING_KEYS = {
    "build_config", "inbound_nodes", "input_layers", "module", "name", "output_layers",
    "registered_name", "shared_object_id",
}  # fmt: skip


def has_current_fingerprint(record: RunRecord) -> bool:
    """Returns whether `record` has a fingerprint that this release computes in the same way."""
    return record.fingerprint.get("version") == comparison.FINGERPRINT_VERSION


def read_fingerprint(record: RunRecord) -> RunFingerprint:
    """Returns the fingerprint in `record`, or the comparable fields of an older one."""
    if has_current_fingerprint(record):
        return comparison.decode_fingerprint(record.fingerprint["sections"])
    if record.format_2_fingerprint:
        return _read_format_2(record.format_2_fingerprint)
    fields = {key.replace(" ", "_"): value for key, value in record.format_1_identity.items()}
    if not fields.get("learning_rate", "0")[:1].isdigit():
        fields["learning_rate"] = "a schedule"
    # Format 1 has "default" whether or not the data has a batch size of its own.
    if fields.get("batch_size") == "default":
        del fields["batch_size"]
    return {comparison.SETTINGS: FingerprintSection(fields, uncompared=[UNCOMPARED_LABEL])}


def _read_format_2(sections: dict[str, Any]) -> RunFingerprint:
    def read_settings(section_name: str) -> Fields:
        return sections.get(section_name, {}).get("settings", {})

    settings = {
        key.replace(" ", "_"): value for key, value in read_settings("the settings").items()
    }
    arrays = read_settings("the training data's batches")
    arrays = {key: arrays[key] for key in ("inputs", "labels") if "]" in arrays.get(key, "")}
    is_seeded = settings.get("seed") != "None"  # Only then did the digests depend on the order.
    ordered_arrays = {rows.ROW_ORDER_PREFIX + key: value for key, value in arrays.items()}
    shapes = read_settings("the traced training step").get("weights", "0 ")
    return {
        comparison.SETTINGS: FingerprintSection(settings, uncompared=[UNCOMPARED_LABEL]),
        comparison.TRAINING_DATA: FingerprintSection(
            {} if is_seeded else arrays, ordered_arrays if is_seeded else {}
        ),
        comparison.INITIAL_VALUES: FingerprintSection(
            {} if shapes[:2] == "0 " else {"weights": shapes}
        ),
    }


def diff_model_configs(saved_config: Any, current_config: Any) -> Fields:
    """Returns a message for each setting that differs between two serialized models."""
    return comparison.diff_fields(
        dict(_flatten_config(saved_config, "model")),
        dict(_flatten_config(current_config, "model")),
        {},
    )


def _flatten_config(node: Any, label: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict):
        for key in node.keys() - _NAMING_KEYS:
            child_label = label if key == "config" else f"{label}, {key}"
            yield from _flatten_config(node[key], child_label)
    elif isinstance(node, list) and any(isinstance(item, dict) for item in node):
        yield label, str(len(node))
        for index, item in enumerate(node):
            yield from _flatten_config(item, f"{label} {index}")
    else:
        yield label, str(node)


def list_model_checkpoint_files(callback: Any, saved_files: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yields the path and the bytes of each file that format 2 stored for a `ModelCheckpoint`.

    It stored the values of the fields in `filepath`, and then a suffix.
    """
    segments = re.split(r"\{[^{}]*\}", str(getattr(callback, "filepath", "")))
    for values, contents in saved_files:
        has_safe_fields = all(re.fullmatch(r"[\w+-][\w.+-]*", value) for value in values[:-1])
        has_known_suffix = values[-1] == output_formats.get_stored_suffix(values[-1])
        if has_safe_fields and has_known_suffix and len(values) == len(segments):
            yield "".join(map(operator.add, segments, values)), contents


def restore_callback_attributes(callback: Any, graph: ObjectGraph, state: dict[str, Any]) -> None:
    """Sets the attributes of `callback` that format 1 or 2 stored as `state`."""
    strings = graph.strings | {"val_"} | set(models.get_callback_model(callback).metrics_names)
    strings_by_digest = {hash_value(string)[:9]: string for string in strings}

    def unpack_value(saved: Any, current: Any) -> Any:
        match type(saved).__name__, saved:
            case "Packed", ("text", parts):
                return "".join(strings_by_digest[p] if p[0] == "#" else p for p in parts)
            case "Packed", ("numbers", array):
                return array.tolist()
            case "Packed", ("json", array):
                return unpack_value(tree.unflatten(json.loads(array.tobytes()), {}), None)
            case "Packed", ("deque", items):
                return collections.deque(
                    unpack_value(items, None), getattr(current, "maxlen", None)
                )
            case "Packed", ("set" | "tuple" as type_name, items):
                return (set if type_name == "set" else tuple)(unpack_value(items, None))
            case "Packed", ("generator", rng_state):
                rngs.set_rng_state(current, rng_state)
            case "Packed", ("object", attributes):
                merge_entries(attributes, vars(current))
            case "dict", _:
                merge_entries(saved, current := current if isinstance(current, dict) else {})
            case "list", _:
                return [unpack_value(item, None) for item in saved]
            case _ if models.is_variable(current):
                current.assign(saved)
            case _:
                return current if graph.is_timestamp(saved) else saved
        return current

    def merge_entries(saved: dict[Any, Any], entries: dict[Any, Any]) -> None:
        for packed_key, value in saved.items():
            try:
                key = unpack_value(packed_key, None)
                if not isinstance(entries.get(key), str) or key in graph.names:
                    entries[key] = unpack_value(value, entries.get(key))
            except (AttributeError, KeyError, TypeError) as error:
                logger.debug("Can't restore an attribute of %s", type(callback), exc_info=error)

    # A manifest is not trusted to set anything that the callback doesn't already use.
    merge_entries(
        {k: v for k, v in state.items() if (id(vars(callback)), k) in graph.nodes}, vars(callback)
    )
