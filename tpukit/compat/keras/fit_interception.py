"""Finds the running `fit`, checks that it is supported, and makes Keras skip its own loop."""

import functools
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from importlib import import_module, metadata
from types import FrameType
from typing import Any

from tpukit import environment
from tpukit.compat.keras.fit import FitAdapter
from tpukit.errors import UsageError

keras: Any = import_module("tf_keras" if environment.is_legacy_keras_enabled() else "keras")

SUPPORTED_VERSIONS_HINT = (
    "tpukit is tested with Keras 3.13 to 3.16, and with tf_keras 2.20 to 2.22. "
    'Upgrade tpukit, or run: pip install "keras>=3.13,<3.17"'
)
# By package and backend. An adapter imports its framework, so it is imported on demand.
_ADAPTER_NAMES = {
    ("keras", "jax"): "jax_trainer:JaxFitAdapter",
    ("keras", "tensorflow"): "tensorflow_trainer:TensorFlowFitAdapter",
    ("tf_keras", "tensorflow"): "keras2:Keras2FitAdapter",
}


class CompatibleCallback(keras.callbacks.Callback):
    """A callback that also works with `tf_keras` imported explicitly alongside Keras 3."""

    def _has_batch_hooks(self, *prefixes: str) -> bool:
        """Returns whether a batch hook with one of `prefixes`, such as "test_", is overridden."""
        hooks = (
            getattr(self, f"on_{prefix}batch_{event}")
            for prefix in prefixes
            for event in ("begin", "end")
        )
        return not all(getattr(hook, "_is_default", False) for hook in hooks)

    _implements_train_batch_hooks = functools.partialmethod(_has_batch_hooks, "", "train_")
    _implements_test_batch_hooks = functools.partialmethod(_has_batch_hooks, "test_")
    _implements_predict_batch_hooks = functools.partialmethod(_has_batch_hooks, "predict_")


def find_current_fit(callback: Any) -> FitAdapter:
    """Returns an adapter for the `fit` call that is running `callback.on_train_begin`.

    Raises `UsageError` if there is no such call, or if it lacks a name that the adapter needs.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if not (frame := next((f for f in frames if _is_fit_frame(f, callback)), None)):
        raise UsageError(
            "SafeCheckpoint works only in the callbacks of Keras's own model.fit.\n"
            f"For a custom training loop, use tpukit.Checkpointer. {SUPPORTED_VERSIONS_HINT}"
        )
    package = frame.f_globals["__name__"].partition(".")[0]
    if (backend := sys.modules[package].backend.backend()) not in ("jax", "tensorflow"):
        raise UsageError(
            f"SafeCheckpoint doesn't support Keras's {backend} backend.\n"
            'Set KERAS_BACKEND to "jax" or "tensorflow" before importing Keras.'
        )
    try:
        adapter_class = pkgutil.resolve_name(f"{__package__}.{_ADAPTER_NAMES[package, backend]}")
        return adapter_class(dict(frame.f_locals))
    except (AttributeError, ImportError, KeyError) as error:
        raise UsageError(
            f"Unsupported fit implementation in {package} {metadata.version(package)}: "
            f"{error!r}.\nNothing was trained. {SUPPORTED_VERSIONS_HINT}"
        ) from None


def _is_fit_frame(frame: FrameType, callback: Any) -> bool:
    """Returns whether `frame` is a Keras `fit` call whose callbacks include `callback`."""
    return (
        frame.f_code.co_name == "fit"
        and frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras."))
        and callback in getattr(frame.f_locals.get("callbacks"), "callbacks", ())
    )


def skip_keras_loop(fit: FitAdapter) -> None:
    """Makes Keras return from `fit` without training, finalizing variables or calling any hook."""
    callbacks, optimizer, patches = fit.callbacks.callbacks, fit.model.optimizer, ExitStack()
    patches.callback(fit.select_callbacks, list(callbacks))
    callbacks.clear()  # Keras is iterating over this list to call on_train_begin.
    fit.select_callbacks([_SkippedLoopGuard(patches)])
    patches.enter_context(fit.skip_keras_epochs())
    if optimizer:
        vars(optimizer)["finalize_variable_values"] = lambda variables: None
        patches.callback(vars(optimizer).pop, "finalize_variable_values")


class _SkippedLoopGuard(CompatibleCallback):
    """Reverts `patches` when `fit` ends, and raises if Keras's loop starts despite them."""

    def __init__(self, patches: ExitStack) -> None:
        super().__init__()
        self._patches = patches

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Raises `UsageError`, because Keras is about to train the model a second time."""
        self.on_train_end()
        raise UsageError(
            "Training is done and saved, but this Keras was about to train the model again. "
            f"It was stopped before its first step.\n{SUPPORTED_VERSIONS_HINT}"
        )

    def on_train_end(self, logs: Any = None) -> None:
        """Restores the model and the callbacks to their state after an ordinary `fit`."""
        self._patches.close()


@functools.cache
def wrap_first_batch_read(callback_class: type, make_context: Callable[[], Any]) -> None:
    """Runs the first batch read in `make_context()`, in every later fit with a `callback_class`.

    Under a strategy, Keras 3 reads a batch before it calls any callback.
    """
    original_build = getattr(keras.Model, "_maybe_symbolic_build", None)
    if original_build is None or keras.backend.backend() != "tensorflow":
        return

    def build_in_context(*args: Any, **kwargs: Any) -> Any:
        callbacks = keras.tree.flatten(sys._getframe(1).f_locals.get("callbacks"))
        with (
            make_context()
            if any(isinstance(callback, callback_class) for callback in callbacks)
            else nullcontext()
        ):
            return original_build(*args, **kwargs)

    keras.Model._maybe_symbolic_build = build_in_context
