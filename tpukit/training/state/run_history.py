"""Records the metrics of a run by step, along with its saves, crashes and resumes."""

import math
import time
from collections.abc import Callable
from numbers import Real
from typing import Any

# Beyond these limits, every second record is dropped.
MAX_EVENTS_PER_TYPE = 500
MAX_METRIC_VALUES = 50_000
MAX_BATCH_COUNT = 64


def extract_scalar_metrics(logs: dict[str, Any]) -> dict[str, float]:
    """Returns the real-valued entries of `logs` as floats."""
    return {name: float(value) for name, value in logs.items() if isinstance(value, Real)}


def _select_finite(logs: dict[str, Any]) -> dict[str, float]:
    return {name: v for name, v in extract_scalar_metrics(logs).items() if math.isfinite(v)}


class RunHistory:
    """Holds the history of a run, which the manifest stores so that plotting reads no arrays."""

    def __init__(self) -> None:
        self._records: dict[str, list[Any]] = {
            name: [] for name in ("epochs", "batches", "saves", "crashes", "interrupts", "resumes")
        }
        self.previous_sessions_seconds = 0.0  # the training time before the resume, without setup
        self._start_time, self._setup_seconds = time.monotonic(), 0.0
        self._unread_batches: list[tuple[int, Any]] = []
        self._batch_stride = 1

    @property
    def elapsed_seconds(self) -> float:
        """Returns the seconds that this `fit` call has run."""
        return time.monotonic() - self._start_time

    def record_setup(self, seconds: float) -> None:
        """Records `seconds` that every process pays again, such as compilation."""
        self._setup_seconds += seconds

    def read_batch_logs(self, to_python_values: Callable[[Any], Any]) -> None:
        """Reads the sampled logs with `to_python_values`, which waits for their steps."""
        self._records["batches"] += (
            [step, _select_finite(to_python_values(logs))] for step, logs in self._unread_batches
        )
        self._unread_batches.clear()

    def get_state(self) -> dict[str, list[Any]]:
        """Returns a copy of the records, with the current time and the total training seconds."""
        seconds = self.previous_sessions_seconds + self.elapsed_seconds - self._setup_seconds
        timing = {"time": [time.time()], "seconds": [seconds]}
        return {name: list(values) for name, values in self._records.items()} | timing

    def set_state(self, state: dict[str, list[Any]]) -> None:
        """Restores the records and the training time of previous sessions from `state`."""
        self._records |= {name: list(values) for name, values in state.items()}
        self.previous_sessions_seconds = sum(state.get("seconds", []))
        steps = [step for step, _ in self._records["batches"][:2]]
        self._batch_stride = max(1, steps[1] - steps[0]) if steps[1:] else 1

    def record_batch(self, step: int, logs: Any) -> None:
        """Samples the `logs` of `step` evenly. They are read only at a save, which waits anyway."""
        batches, unread = self._records["batches"], self._unread_batches
        if (
            step
            < max((entry[0] for entry in batches[-1:] + unread[-1:]), default=0)
            + self._batch_stride
        ):
            return
        unread.append((step, dict(logs)))
        if len(batches) + len(unread) >= MAX_BATCH_COUNT:
            del unread[len(batches) % 2 :: 2], batches[::2]
            self._batch_stride *= 2

    def get_epoch_metrics(self, index_from_end: int) -> dict[str, float]:
        """Returns the metrics of an epoch, counted back from the last as 1, if they are kept."""
        epochs = [] if "thinned" in self._records else self._records["epochs"]
        return epochs[-index_from_end][1] if 0 < index_from_end <= len(epochs) else {}

    def record_epoch(self, step: int, logs: dict[str, Any]) -> None:
        """Records the finite metrics in `logs` for the epoch that ended at `step`.

        Records at or after `step` are replaced, because epochs are repeated after a worker failure.
        """
        epochs = self._records["epochs"]
        while epochs and epochs[-1][0] >= step:
            epochs.pop()
        if len(epochs) * (len(logs) + 1) > MAX_METRIC_VALUES:
            del epochs[::2]
            self._records["thinned"] = [step]
        epochs.append([step, _select_finite(logs)])

    def record_resume(self, step: int, resume_step: int, is_interrupt: bool = False) -> None:
        """Records a crash or an interrupt at `step`, and a resume at `resume_step`."""
        self.record_event("interrupts" if is_interrupt else "crashes", step)
        self.record_event("resumes", resume_step)
        self._unread_batches.clear()  # They may be on a worker that is gone.

    def record_event(self, event_type: str, step: int) -> None:
        """Records `event_type`, such as "saves", at `step`. A plot shows these as markers."""
        steps = self._records.setdefault(event_type, [])
        steps[:] = [*steps[:: 1 + len(steps) // MAX_EVENTS_PER_TYPE], step]
