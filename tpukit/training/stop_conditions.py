"""Finds where this `fit` call would stop a stored run, whose epochs or stopping may be edited."""

import copy
from types import SimpleNamespace
from typing import Any

from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.compat import models
from tpukit.fingerprint.fingerprinter import RunFingerprinter
from tpukit.training.monitor import infer_monitor_sign


def find_overshoot(
    run: RunDirectory, edits: list[str], fingerprinter: RunFingerprinter, uncompared: list[str]
) -> list[str]:
    """Returns how `run` has trained past where this `fit` call would stop.

    `edits` are the changes to the stop-only callbacks. What can't be told is added to `uncompared`.
    """
    resumable = [checkpoint for checkpoint in run.checkpoints if checkpoint.kind != "final"]
    if not resumable:
        return []
    checkpoint, fit = resumable[-1], fingerprinter.fit
    started_epoch_count = (checkpoint.epoch or 0) + checkpoint.mid_epoch
    if started_epoch_count > fit.epochs:
        return [f"epochs: it is past the {fit.epochs} asked for"]
    if not edits:
        return []
    for callback in _list_early_stopping(fingerprinter):
        stop_epoch = _simulate_early_stopping(callback, checkpoint, fingerprinter)[0]
        if stop_epoch and stop_epoch < started_epoch_count:
            return [*edits, f"it would have stopped after epoch {stop_epoch}"]
    if checkpoint.log.get("thinned") or any(
        e.is_user_code and not e.modifies_training for e in fingerprinter.stopping_callbacks
    ):
        uncompared.append("whether it would have stopped earlier")
        return edits if checkpoint.kind == "finished" else []
    return []


def is_complete(run: RunDirectory, edits: list[str], fingerprinter: RunFingerprinter) -> bool:
    """Returns whether this `fit` call would train no further step of `run`, given the `edits`."""
    if not run.is_finished:
        return False
    checkpoint = next(
        (c for c in reversed(run.checkpoints) if c.kind != "final"), run.checkpoints[-1]
    )
    last_epoch, log = checkpoint.epoch or 0, checkpoint.log
    has_stopped_early = last_epoch < max(log.get("epoch_count", [0]))
    return last_epoch >= fingerprinter.fit.epochs or (has_stopped_early and not edits)


def reevaluate_early_stopping(checkpoint: Checkpoint, fingerprinter: RunFingerprinter) -> bool:
    """Shows edited `EarlyStopping` callbacks the epochs of `checkpoint`. Returns if one stops."""
    has_stopped = False
    for callback in _list_early_stopping(fingerprinter):
        stop_epoch, clone = _simulate_early_stopping(callback, checkpoint, fingerprinter)
        has_stopped |= stop_epoch == checkpoint.epoch
        for name in "wait", "best", "best_epoch", "stopped_epoch":
            setattr(callback, name, getattr(clone, name))
    return has_stopped


def _list_early_stopping(fingerprinter: RunFingerprinter) -> list[Any]:
    return [
        entry.callback
        for entry in fingerprinter.stopping_callbacks
        if not entry.is_user_code and models.is_framework_instance(entry.callback, "EarlyStopping")
    ]


def _simulate_early_stopping(
    callback: Any, checkpoint: Checkpoint, fingerprinter: RunFingerprinter
) -> tuple[int | None, Any]:
    """Returns the epoch count at which a clone of Keras's `callback` stops, and that clone."""
    fit, settings = fingerprinter.fit, vars(callback)
    # With mode="auto" it would ask the model's metrics, which are not built yet.
    sign = infer_monitor_sign(callback.monitor, settings.get("mode", "auto"), fit.model)
    clone = copy.copy(callback)
    clone.mode = "max" if sign == -1 else "min"
    clone.restore_best_weights = clone.verbose = False
    clone.set_model(stub := SimpleNamespace(stop_training=False, metrics=[]))
    clone.on_train_begin()
    clone.best = None if "mode" in settings else clone.best
    for epoch, (_, logs) in enumerate(checkpoint.log.get("epochs", []), fit.initial_epoch):
        clone.on_epoch_end(epoch, dict(logs))
        if stub.stop_training:
            return epoch + 1, clone
    return None, clone
