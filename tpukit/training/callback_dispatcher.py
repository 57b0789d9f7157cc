"""Dispatches hooks so that each callback sees one uninterrupted run, even if steps are repeated."""

from collections.abc import Callable
from itertools import compress
from typing import Any

from tpukit.compat.keras.fit import FitAdapter, Logs
from tpukit.fingerprint.callback_graphs import CallbackGraph
from tpukit.training.hook_calls import HookRecorder

# Event keys sort chronologically: by epoch, then by phase, then by batch, then by hook.
PHASE_EPOCH_BEGIN, PHASE_BATCH, PHASE_VALIDATION, PHASE_EPOCH_END = range(4)
type EventKey = tuple[float, ...]


class CallbackDispatcher:
    """Calls each hook of the callbacks in `entries` once per event, through `hook_recorder`.

    After a worker failure, events are repeated. They reach only the callbacks whose state was
    rolled back together with the weights.
    """

    def __init__(
        self, fit: FitAdapter, entries: list[CallbackGraph], hook_recorder: HookRecorder
    ) -> None:
        self._fit = fit
        self.callbacks = list(map(hook_recorder.wrap_callback, entries))
        self._rolled_back = list(compress(self.callbacks, (e.is_rolled_back for e in entries)))
        self._last_event: EventKey = (-1,)  # the latest event that every callback has received
        # The events that each callback, by id, has received. A failure can interrupt an event.
        self._completed_calls: set[tuple[EventKey, int]] = set()
        self._epoch_logs: dict[int, Logs] = {}

    def dispatch_epoch_begin(self, epoch: int) -> None:
        """Calls `on_epoch_begin` for `epoch`."""
        self._dispatch_event((epoch, PHASE_EPOCH_BEGIN), "on_epoch_begin", epoch, {})

    def dispatch_batch_begin(self, epoch: int, batch: int) -> None:
        """Calls `on_train_batch_begin` for `batch` of `epoch`."""
        self._call_keras(
            (epoch, PHASE_BATCH, batch, 0), self._fit.callbacks.on_train_batch_begin, batch
        )

    def dispatch_batch_end(self, epoch: int, batch: int, logs: Logs) -> None:
        """Calls `on_train_batch_end` with `logs` for `batch` of `epoch`."""
        self._call_keras(
            (epoch, PHASE_BATCH, batch, 1), self._fit.callbacks.on_train_batch_end, batch, logs
        )

    def run_validation(self, epoch: int) -> Logs:
        """Runs the validation of `epoch` and returns its logs, with `val_` prefixes as in `fit`."""
        logs = self._call_keras((epoch, PHASE_VALIDATION), self._fit.run_validation)
        return {f"val_{name}": value for name, value in logs.items()}

    def merge_epoch_logs(self, epoch: int, logs: Logs) -> Logs:
        """Returns `logs` plus the entries that callbacks have added to the logs of `epoch`.

        Read-only callbacks do not add them again when an epoch is repeated.
        """
        self._epoch_logs[epoch] = self._epoch_logs.get(epoch, {}) | logs
        return self._epoch_logs[epoch]

    def dispatch_epoch_end(self, epoch: int, logs: Logs) -> None:
        """Calls `on_epoch_end` for `epoch`, with `logs` from `merge_epoch_logs`."""
        self._dispatch_event((epoch, PHASE_EPOCH_END), "on_epoch_end", epoch, logs)

    def dispatch_train_end(self, logs: Logs, is_paused: bool = False) -> None:
        """Calls `on_train_end` with `logs`. If `is_paused`, none restores its best weights."""
        if is_paused:
            self.callbacks = [
                c for c in self.callbacks if not getattr(c, "restore_best_weights", False)
            ]
        self._dispatch_event((float("inf"),), "on_train_end", logs)

    def _list_receivers(self, event: EventKey) -> list[Any]:
        return self.callbacks if event > self._last_event else self._rolled_back

    def _call_keras(self, event: EventKey, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function`, in which Keras's `CallbackList` dispatches `event` to its receivers."""
        self._fit.select_callbacks(self._list_receivers(event))
        result = function(*args)
        self._last_event = max(self._last_event, event)
        return result

    def _dispatch_event(self, event: EventKey, hook_name: str, *args: Any) -> None:
        """Calls `hook_name` with `args` on each receiver of `event`, in this thread."""
        self._fit.flush_async_callbacks()
        for callback in self._list_receivers(event):
            if (event, id(callback)) not in self._completed_calls or callback in self._rolled_back:
                getattr(callback, hook_name)(*args)
                self._completed_calls.add((event, id(callback)))
        self._last_event = max(self._last_event, event)
