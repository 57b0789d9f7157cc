"""Stores the model config beside a run's checkpoints, to build the model without the script."""

import contextlib
import importlib
import json
import os
import re
from typing import Any

from tpukit.checkpoint.format import manifest
from tpukit.checkpoint.format.manifest import CorruptCheckpointError
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore, translate_read_errors
from tpukit.compat import compile_state, models
from tpukit.compat.keras.serialization import skip_tensorflow_checks
from tpukit.errors import ExportError
from tpukit.fingerprint import comparison
from tpukit.fingerprint.model_graph import ModelGraph
from tpukit.fingerprint.object_graph import is_secret
from tpukit.training import architecture, model_assets, weight_matching
from tpukit.training.state import variables

MODEL_CONFIG_FILENAME = "model.json"
REDACTED = "<not stored by tpukit>"
MANUAL_EXPORT_HINT = "Build the model in Python, then call tpukit.restore and tpukit.export."


def write_model_config(model: Any, store: CheckpointStore) -> None:
    """Writes the config, architecture, weight tree and assets of `model` to `store`, once.

    Errors are suppressed, because a model that cannot be serialized still trains and resumes.
    """
    with contextlib.suppress(Exception):
        weight_tree = json.loads(
            json.dumps(weight_matching.describe_weights(model, variables.get_weights(model)))
        )
        if MODEL_CONFIG_FILENAME in store.storage.list().file_sizes:
            if read_model_config(store).get("weights") == weight_tree:
                return
            store.storage.delete(MODEL_CONFIG_FILENAME)  # A run resumes despite renamed attributes.
        keras_name = models.get_keras_module(model).__name__
        fields: dict[str, Any] = {"keras": keras_name, "config": None, "weights": weight_tree}
        with contextlib.suppress(Exception):
            config_json = serialize_model_config(model)
            # Keras serializes a lambda as bytecode, which a checkpoint must not contain.
            if not ("__lambda__" in config_json or '"function_type": "lambda"' in config_json):
                fields["config"] = json.loads(config_json, object_hook=_redact_arguments)
                section = architecture.describe_architecture(model)
                fields["architecture"] = {
                    "version": comparison.FINGERPRINT_VERSION,
                    "fields": section.fields,
                    "wiring": ModelGraph(model).hash_wiring(),
                }
        store.storage.create(
            MODEL_CONFIG_FILENAME,
            [manifest.encode_json(fields | model_assets.serialize_assets(model))],
        )


def _redact_arguments(serialized: dict[str, Any]) -> dict[str, Any]:
    """Replaces each credential, path or URL among the arguments of the user's `serialized` object.

    Keras records a custom layer's arguments by itself, including a `token`.
    """
    if (
        str(serialized.get("module")).startswith(("keras", "tf_keras"))
        or "class_name" not in serialized
    ):
        return serialized
    return serialized | {"config": _redact_value("", serialized.get("config"))}


def _redact_value(name: str, value: Any) -> Any:
    if isinstance(value, dict) and "class_name" not in value:
        return {key: _redact_value(f"{name} {key}", item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_value(name, item) for item in value]
    if not isinstance(value, str):
        return value
    is_from_environment = len(value) >= 12 and value in os.environ.values()
    is_location = re.match(r"/\w.*/|~/|\w+://", value)
    return REDACTED if is_secret(name, value) or is_from_environment or is_location else value


def serialize_model_config(model: Any) -> str:
    """Returns the config of `model` as JSON, without the optimizer."""
    with compile_state.hide_compile_state(model), skip_tensorflow_checks():
        return json.dumps(models.get_keras_module(model).saving.serialize_keras_object(model))


def read_model_config(store: CheckpointStore) -> dict[str, Any]:
    """Returns the fields that `write_model_config` wrote to `store`, or raises `ExportError`."""
    try:
        with translate_read_errors(store.url):
            try:
                return manifest.read_json(store.storage, MODEL_CONFIG_FILENAME)
            except FileNotFoundError:
                raise CorruptCheckpointError(f"there is no {MODEL_CONFIG_FILENAME}") from None
    except CorruptCheckpointError as error:
        raise ExportError(
            f"{store.url} has no valid model config: {error}.\n{MANUAL_EXPORT_HINT}"
        ) from None


def find_model_config(store: CheckpointStore) -> dict[str, Any]:
    """Returns the result of `read_model_config`, or no fields if `store` has no valid config."""
    try:
        return read_model_config(store)
    except ExportError:
        return {}


def build_model_from_config(store: CheckpointStore) -> Any:
    """Builds the model from the config and assets in `store`, with newly initialized weights."""
    fields = read_model_config(store)
    if fields["config"] is None:
        raise ExportError(
            "The model has a Lambda layer, whose code is not stored, or a layer with no "
            f"get_config.\n{MANUAL_EXPORT_HINT}"
        )
    if REDACTED in json.dumps(fields["config"]):
        raise ExportError(
            "A layer takes a token, a path or a URL, which a checkpoint doesn't store.\n"
            f"{MANUAL_EXPORT_HINT}"
        )
    keras = importlib.import_module("tf_keras" if fields["keras"] == "tf_keras" else "keras")
    try:
        model = keras.saving.deserialize_keras_object(fields["config"], safe_mode=True)
    except (TypeError, ValueError) as error:
        cause = str(error).rpartition("Exception encountered: ")[2].partition(". ")[0]
        raise ExportError(
            f"The model can't be built from its config: {cause}.\n"
            f"Pass --import with the module that registers its custom layers. "
            f"Or: {MANUAL_EXPORT_HINT}"
        ) from error
    model_assets.restore_assets(model, fields)
    return model
