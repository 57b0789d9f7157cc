"""Verifies a model that was built from a stored config against what training recorded."""

from typing import Any

from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.compat import models
from tpukit.console import log_warning
from tpukit.errors import ExportError
from tpukit.fingerprint import comparison, migration
from tpukit.fingerprint.comparison import Fields
from tpukit.fingerprint.model_graph import ModelGraph
from tpukit.training import architecture, model_config

_WIRING_KEY = "layers_and_their_wiring"


def verify_architecture(model: Any, run: RunDirectory, checkpoint: Checkpoint) -> None:
    """Raises `ExportError` if `model` differs from the model that `run` had at `checkpoint`.

    Logs a warning if `run` has no record to compare with, or if only a part is comparable.
    """
    record = model_config.read_model_config(run.store).get("architecture") or {}
    if record.get("version") != comparison.FINGERPRINT_VERSION:
        _warn_unverified(f"{run.label} has no record of it")
        return
    current = architecture.describe_architecture(model)
    saved: Fields = record["fields"]
    # Code without a source file has another key, and its references have another order.
    saved_calls, current_calls = _find_call_keys(saved), _find_call_keys(current.fields)
    uncompared = tuple(key.partition("@")[0] for key in saved_calls - current_calls)
    changed = dict(checkpoint.log.get("changed_attributes", ()))
    saved = {
        key: changed.get(current.labels.get(key), value)
        for key, value in saved.items()
        if not key.startswith(uncompared)
        # Training under a global mixed precision policy differs from float32 only in rounding.
        and not (value in ("float16", "bfloat16") and current.fields.get(key) == "float32")
    }
    differences = comparison.diff_fields(saved, current.fields, current.labels)
    # On tf_keras, the wiring is among the fields that were just compared.
    if not (differences or uncompared or models.is_tf_keras_model(model)):
        differences = _diff_wiring(model, run, record.get("wiring"))
    if differences:
        heading = f"The model that is built from the config in {run.label} is not the trained one:"
        raise ExportError(
            f"{comparison.format_list(heading, list(dict.fromkeys(differences.values())))}\n"
            "Nothing was exported, because it could predict differently. A layer's get_config "
            "omits an argument, its code was edited, or a callback changed it during training. "
            f"{model_config.MANUAL_EXPORT_HINT}"
        )
    if uncompared:
        _warn_unverified("the code of a custom layer is not comparable with the trained code")


def _find_call_keys(fields: Fields) -> set[str]:
    """Returns the key of the code of each of the user's `call` methods in `fields`."""
    return {
        key for key in fields if "/call" in key and key.count("/") == 1 and fields[key][0] == "#"
    }


def _diff_wiring(model: Any, run: RunDirectory, built_wiring: str | None) -> Fields:
    """Returns a message if the layers of `model` are connected differently than in `run`.

    A layer may create sublayers in the first step, so `model` may match either the run's
    fingerprint, from before that step, or `built_wiring`, from after it.
    """
    saved = migration.read_fingerprint(run.record).get(comparison.TRAIN_STEP)
    current = {_WIRING_KEY: ModelGraph(model).hash_wiring()}
    if current[_WIRING_KEY] == built_wiring:
        return {}
    return comparison.diff_fields(saved.fallback_fields if saved else {}, current, {})


def _warn_unverified(reason: str) -> None:
    log_warning(
        f"The architecture was not verified, because {reason}. If a custom layer's get_config "
        "omits an argument, the export predicts differently from the trained model. "
        f"To be sure: {model_config.MANUAL_EXPORT_HINT}"
    )
