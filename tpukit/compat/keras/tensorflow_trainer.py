"""Adapts the `fit` of Keras 3 on the TensorFlow backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, override

import keras
import tensorflow as tf

from tpukit.compat import runtime
from tpukit.compat.keras.fit import Logs
from tpukit.compat.keras.keras3 import Keras3FitAdapter
from tpukit.compat.tf import remote
from tpukit.compat.tf import train_step_fingerprint as tf_step
from tpukit.patching import patch_attributes


class TensorFlowFitAdapter(Keras3FitAdapter):
    """Wraps a running `fit` on TensorFlow.

    The training state stays in the model's variables, which may be on a remote worker.
    """

    @override
    def run_train_function(self, iterator: Any) -> Logs:
        return self._call_step_function(self.model.train_function, iterator)

    @override
    def run_validation(self) -> Logs:
        self.model.make_test_function()
        test_function = partial(self._call_step_function, self.model.test_function)
        with patch_attributes(self.model, test_function=test_function):
            return super().run_validation()

    def _call_step_function(self, step_function: Callable[[Any], Logs], iterator: Any) -> Logs:
        """Calls `step_function` on `iterator`, using `_compiled_get_next` on a remote worker."""
        is_distributed = isinstance(iterator, tf.distribute.DistributedIterator)
        attributes = vars(iterator) if is_distributed and self._compiled_get_next else {}
        attributes["get_next_as_optional"] = lambda: self._compiled_get_next(iterator)
        try:
            return step_function(iterator)
        except tf.errors.OutOfRangeError:
            # Keras 3.13 raises this at the end of the data, and a worker would raise it again.
            remote.clear_error()
            raise
        finally:
            del attributes["get_next_as_optional"]

    @cached_property
    def _compiled_get_next(self) -> Any:
        """Returns a `tf.function` that fetches a batch, or None if there is no remote worker.

        Keras fetches a batch op by op, and each op is a round trip to a remote worker.
        """
        get_next = lambda iterator: type(iterator).get_next_as_optional(iterator)  # noqa: E731
        return tf.function(get_next, autograph=False) if runtime.get_worker_addresses() else None

    @override
    @contextmanager
    def observe_trace(self, observer: Callable[[Any], None]) -> Iterator[None]:
        step_function = self._find_one_step_on_data()

        def call_after_observer(batch: Any) -> Any:
            del vars(step_function)["_call"]
            # An outer function may be being traced, and `init_scope` stops gradient tapes.
            step_function.get_concrete_function(batch)
            with tf.init_scope():
                observer(batch)
            return step_function._call(batch)

        vars(step_function)["_call"] = call_after_observer
        try:
            yield
        finally:
            vars(step_function).pop("_call", None)

    @override
    def hash_train_step(
        self, batch_spec: Any, list_variables: Callable[[list[Any]], dict[str, Any]]
    ) -> str:
        return tf_step.hash_train_step(self._find_one_step_on_data(), batch_spec, list_variables)

    def _find_one_step_on_data(self) -> Any:
        """Returns the `tf.function` with which Keras trains on one batch."""
        return self._find_step_function(
            lambda f: hasattr(f, "python_function") and f.__name__ == "one_step_on_data"
        )

    @override
    def build_variables(self) -> None:
        model = self.model
        batch_spec = self.epoch_iterator.keras_iterator._distributed_dataset.element_spec
        if type(model).train_step is keras.Model.train_step:
            # Much faster than tracing the step. Keras does the same under a strategy.
            with suppress(Exception), model.distribute_strategy.scope():
                model._symbolic_build(data_batch=batch_spec)
                return
        train_step = model._autoconvert_optionals(model.train_step)
        self._trace_step(train_step, batch_spec, uses_autograph=False)

    @override
    def _create_keras_iterator(self, kwargs: dict[str, Any]) -> Any:
        return super()._create_keras_iterator(
            kwargs | {"distribute_strategy": self.model.distribute_strategy}
        )

    @override
    def _prepare_keras_iterator(self, iterator: Any) -> None:
        self.model._maybe_symbolic_build(iterator=iterator)  # under a strategy this reads a batch
        iterator.reset()
