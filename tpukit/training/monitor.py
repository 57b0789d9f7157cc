"""Scores each epoch by the metric that `SafeCheckpoint` monitors."""

import math
import re
from typing import Any

import numpy as np

from tpukit.compat.keras import callbacks
from tpukit.compat.keras.fit import FitAdapter, Logs
from tpukit.console import log_info_once, log_warning
from tpukit.errors import UsageError


def infer_monitor_sign(monitor: str, mode: str, model: Any) -> int | None:
    """Returns 1 if a lower `monitor` is better, -1 if a higher one is, or None if unknown.

    Without an explicit `mode`, the direction is that of a loss or of one of Keras's own metrics.
    """
    if mode != "auto":
        return 1 if mode == "min" else -1
    # Keras begins the name of a metric with that of its output, if the model has several.
    prefixes = "".join(
        f"{re.escape(name)}_|" for name in getattr(model, "output_names", None) or ()
    )
    name = monitor.removeprefix("val_")
    names = name, re.sub(f"^({prefixes})(weighted_)?", "", name)
    if "loss" in names:
        return 1
    directions = (callbacks.get_metric_direction(model, candidate) for candidate in names)
    return {"down": 1, "up": -1}.get(next(filter(None, directions), ""))


class Monitor:
    """The metric `name` of `fit`, which is optimized by `mode`. `name` may be None."""

    def __init__(self, fit: FitAdapter, name: str | None, mode: str) -> None:
        sign = infer_monitor_sign(name, mode, fit.model) if name else 1
        if sign is None:
            raise UsageError(
                f'Cannot infer mode for monitor={name!r}. Pass mode="min" or mode="max".'
            )
        self._fit, self._name, self._sign = fit, name, sign
        # The name and the mode, which a checkpoint stores with its score.
        self.settings = [name, "min" if sign > 0 else "max"] if name else []
        self._has_warned_missing = False

    def compute_score(self, epoch: int, logs: Logs) -> float | None:
        """Returns the score of `epoch`, where lower is better, or None if `logs` give none."""
        if (name := self._name) is None:
            return None
        if name not in logs:
            is_expected = not name.startswith("val_") or self._fit.should_validate(epoch)
            if is_expected and not self._has_warned_missing:
                self._has_warned_missing = True
                log_warning(
                    f"Cannot keep a best checkpoint: monitor={name!r} is not in the logs. "
                    f"Pass one of: {', '.join(logs)}."
                )
            return None
        if np.size(value := np.asarray(logs[name], float)) > 1:
            log_info_once(f"{name} has several values, so their mean selects the best checkpoint.")
        score = self._sign * float(value.mean())
        return score if math.isfinite(score) else None
