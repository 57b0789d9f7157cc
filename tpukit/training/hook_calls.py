"""Records hook calls that the next process repeats: one that stopped training, or one that raised.

A callback may stop training for a temporary reason, such as a time limit. So the next process
repeats the call from the callback's state before it, and continues unless the callback stops again.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tpukit.fingerprint.callback_graphs import CallbackGraph
from tpukit.training.state.objects import ObjectState
from tpukit.training.state.run_history import extract_scalar_metrics

_EPOCH_HOOKS = "on_epoch_begin", "on_epoch_end"
_BATCH_HOOKS = "on_train_batch_begin", "on_train_batch_end"


class HookCall(NamedTuple):
    """Holds one call of a hook, and the callback's state before it. It is stored as a tuple."""

    callback_key: str
    hook: str
    index: int  # type: ignore[assignment]
    logs: dict[str, Any]
    state: Any


class HookRecorder:
    """Records the last hook call of each of `callbacks` that can stop training or has outputs."""

    def __init__(
        self, callbacks: list[CallbackGraph], object_state: ObjectState, model: Any
    ) -> None:
        self.is_stopped = False  # whether one of the user's callbacks has stopped training
        self._entries = {entry.key: entry for entry in callbacks}
        self._object_state, self._model = object_state, model
        self._calls: dict[str, HookCall] = {}
        self._stopping_call: tuple[str, int] | None = None

    def wrap_callback(self, entry: CallbackGraph) -> Any:
        """Returns what to call in place of the callback of `entry`."""
        hooks: tuple[str, ...] = ("on_epoch_end",) if entry.has_outputs else ()
        if entry.is_user_stop:
            hooks = _EPOCH_HOOKS + _BATCH_HOOKS * entry.has_batch_hooks
        wrappers = {hook: functools.partial(self._call_hook, entry, hook) for hook in hooks}
        return _CallbackProxy(entry.callback, wrappers) if hooks else entry.callback

    def _call_hook(self, entry: CallbackGraph, hook: str, index: int, logs: Any = None) -> None:
        if not self.is_stopped or self._stopping_call == (hook, index):
            state = self._object_state.capture_callback(entry.key)
            self._calls[entry.key] = HookCall(entry.key, hook, index, logs or {}, state)
        was_stopping = self._model.stop_training
        getattr(entry.callback, hook)(index, logs)
        if self._model.stop_training and not was_stopping and entry.is_user_stop:
            self.is_stopped, self._stopping_call = True, (hook, index)

    def is_provisional(self) -> bool:
        """Returns whether training was stopped only by callbacks that are evaluated again."""
        library_stops = (e for e in self._entries.values() if e.can_stop and not e.is_user_code)
        return self.is_stopped and not any(
            getattr(entry.callback, "stopped_epoch", 0) for entry in library_stops
        )

    def get_state_before(self, callback_key: str, hook: str, index: int) -> Any:
        """Returns the state that a callback had before `hook` for `index`, if it was recorded."""
        call = self._calls.get(callback_key)
        return call.state if call and (call.hook, call.index) == (hook, index) else None

    def list_stopping_calls(self) -> list[HookCall]:
        """Returns the calls to repeat, if one of the user's callbacks has stopped training."""
        return [
            call._replace(logs=extract_scalar_metrics(call.logs))
            for key, call in self._calls.items()
            if self._entries[key].is_user_stop
            and self.is_provisional()
            and (call.hook, call.index) == self._stopping_call
        ]

    def repeat_calls(self, calls: list[HookCall]) -> dict[str, Any]:
        """Makes `calls`, which share their logs as in `fit`, and returns those logs."""
        self._model.stop_training = False
        logs = dict(calls[0].logs)
        for key, hook, index, _, state in calls:
            key = self._object_state.restore_callback(key, state) if state else key
            if key in self._entries and hook in _EPOCH_HOOKS + _BATCH_HOOKS:
                self._call_hook(self._entries[key], hook, index, logs)
        return logs


class _CallbackProxy:
    """Forwards everything to `callback`, except the `hooks`, by name."""

    def __init__(self, callback: Any, hooks: Mapping[str, Callable[..., None]]) -> None:
        self._callback = callback
        vars(self).update(hooks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callback, name)
