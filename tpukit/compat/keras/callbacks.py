"""Lists the state of Keras's own callbacks, and reads what they need to know."""

import contextlib
from typing import Any

from tpukit.compat import compile_state, models

_SAVE_COUNTERS = "best", "_batches_seen_since_last_saving", "_last_batch_seen"
# The modules that define Keras's metrics, by whether higher values are better.
_MAXIMIZED_MODULES = {"accuracy_metrics", "confusion_metrics", "f_score_metrics", "iou_metrics"}
_MINIMIZED_MODULES = {"hinge_metrics", "losses", "probabilistic_metrics", "regression_metrics"}
# The only attributes of the built-in Keras callbacks that are training state.
STATE_ATTRIBUTES = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "History": ("epoch", "history"),
    "ModelCheckpoint": (*_SAVE_COUNTERS, "epochs_since_last_save"),
    "OrbaxCheckpoint": (*_SAVE_COUNTERS, "_total_batches_seen"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "TensorBoard": ("_global_train_batch", "_global_test_batch"),
}


def get_metric_direction(model: Any, name: str) -> str | None:
    """Returns "up" or "down" for the metric `name` of `model`, or None if that is unknown.

    A metric that was compiled as a string has no object until the first step.
    """
    components = models.find_components(model)
    metrics = [
        c for c in components if models.is_framework_instance(c, "Metric") and c.name == name
    ]
    keras, compiled_metrics = (
        models.get_keras_module(model),
        compile_state.get_compile_metrics(model),
    )
    for metric in compiled_metrics:
        if isinstance(metric, str) and metric == name:
            with contextlib.suppress(ValueError):
                metrics.append(keras.metrics.get("accuracy" if name == "acc" else name))
        elif getattr(metric, "__name__", None) == name:
            metrics.append(metric)
    declared = (getattr(metric, "_direction", None) for metric in metrics)
    definitions = (d for metric in metrics for d in (type(metric), getattr(metric, "_fn", metric)))
    return next(filter(None, [*declared, *map(_get_direction, definitions)]), None)


def _get_direction(definition: Any) -> str | None:
    """Returns the direction of one of Keras's metric classes or functions, by its module."""
    modules = getattr(definition, "__module__", "").split(".")
    package, module_name = modules[0], modules[-1]
    if package not in ("keras", "tf_keras") or not hasattr(definition, "__name__"):
        return None
    is_false_count = definition.__name__.startswith("False")
    is_similarity = definition.__name__.lower().startswith(("cosine", "r2"))
    if is_similarity or (module_name in _MAXIMIZED_MODULES and not is_false_count):
        return "up"
    return "down" if module_name in _MINIMIZED_MODULES or is_false_count else None


def skip_saved_orbax_steps(callback: Any) -> bool:
    """Makes the `OrbaxCheckpoint` `callback` skip the steps that it has. Returns if it has any.

    Orbax refuses to save a step twice, and a resume repeats the steps after its checkpoint.
    """
    saved_steps = {checkpoint.step for checkpoint in callback.checkpointer.checkpoints}
    save_checkpoint = callback._save_checkpoint

    def save_new_step(step: int, logs: Any = None) -> None:
        if step not in saved_steps:
            save_checkpoint(step, logs)

    callback._save_checkpoint = save_new_step
    return bool(saved_steps)
