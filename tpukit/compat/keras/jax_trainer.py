"""Adapts the `fit` of Keras 3 on the JAX backend."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, override

import jax
import keras

from tpukit.compat.jax import background_compilation, train_step_fingerprint
from tpukit.compat.keras.fit import Logs
from tpukit.compat.keras.keras3 import Keras3FitAdapter

# The parts of the training state in their order, as the arguments that request them from Keras.
_STATE_PARTS = {
    "trainable_variables": True,
    "non_trainable_variables": True,
    "optimizer_variables": True,
    "metrics_variables": True,
}


class JaxFitAdapter(Keras3FitAdapter):
    """Wraps a running `fit` on JAX.

    Between steps the training state is held outside the model, and is donated to the next step.
    """

    is_jax = True

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self.model._jax_state_synced = True
        self._train_state: Any = None
        self._first_batch_spec: Any = None
        self._traced_batch_spec: Any = None  # for which JAX has cached a trace of the step

    @override
    def run_train_function(self, iterator: Any) -> Logs:
        model = self.model
        if model._jax_state_synced:
            self._set_train_state(model._get_jax_state(**_STATE_PARTS, purge_model_variables=True))
            model._jax_state_synced = False
        if self._first_batch_spec is None:
            iterator = map(self._record_first_batch_spec, iterator)
        logs, state = model.train_function(self._train_state, iterator)
        self._set_train_state(state)
        return logs

    def _record_first_batch_spec(self, batch: Any) -> Any:
        """Records the spec of `batch` if none is recorded yet, and returns `batch` unchanged."""
        is_stacked = self.epoch_iterator.reads_per_execution < self.steps_per_execution
        is_partial = is_stacked and isinstance(batch, list)  # too few batches remained to stack
        first_axis = int(is_stacked and not is_partial)

        def make_spec(array: Any) -> Any:
            return (
                None if array is None else keras.KerasTensor(array.shape[first_axis:], array.dtype)
            )

        if self._first_batch_spec is None:
            self._first_batch_spec = keras.tree.map_structure(
                make_spec, batch[0] if is_partial else batch
            )
        return batch

    @override
    def can_trace(self) -> bool:
        return bool(self.model.jit_compile) and not self.model.run_eagerly

    @override
    @contextmanager
    def observe_trace(self, observer: Callable[[Any], None]) -> Iterator[None]:
        yield
        observer(self._first_batch_spec)

    @override
    def hash_train_step(
        self, batch_spec: Any, list_variables: Callable[[list[Any]], dict[str, Any]]
    ) -> str:
        digest = train_step_fingerprint.hash_train_step(*self._get_step_and_state(), batch_spec)
        self._traced_batch_spec = batch_spec
        return digest

    @override
    def compile_in_background(self) -> AbstractContextManager[None]:
        batch_spec = self._traced_batch_spec
        # Several steps per execution run another program, and several hosts compile collectively.
        if batch_spec is None or self.steps_per_execution > 1 or jax.process_count() > 1:
            return nullcontext()
        traced = train_step_fingerprint.trace_train_step(*self._get_step_and_state(), batch_spec)
        return background_compilation.compile_in_background(traced.lower())

    def _get_step_and_state(self) -> tuple[Any, Any]:
        """Returns the jitted function that trains on one batch, and its state argument."""
        self.sync_state()
        names = self.model.train_step.__name__, "<lambda>"  # not the scan over several steps
        step = self._find_step_function(lambda f: hasattr(f, "lower") and f.__name__ in names)
        return step, self.model._get_jax_state(**_STATE_PARTS)

    @override
    def clear_trace_cache(self) -> None:
        self._traced_batch_spec = None
        jax.clear_caches()  # the caches are keyed by the Python function, which is unchanged
        super().clear_trace_cache()

    @override
    def find_untracked_random_ops(self) -> set[str]:
        return set()

    def _set_train_state(self, state: Any) -> None:
        """Stores `state` for the next step, and on the model for `sync_state`."""
        self._train_state = state
        # Bypass the layer's attribute tracking, which takes longer than a small step.
        vars(self.model)["_jax_state"] = dict(zip(_STATE_PARTS, state, strict=True))

    @override
    def sync_state(self) -> None:
        (getattr(self.model, "state_sync", None) or self.model.jax_state_sync)()
        self._train_state = None

    @override
    def close_iterators(self) -> None:
        super().close_iterators()
        self.model._jax_state = None
