"""Adapts the `fit` of tf_keras (Keras 2)."""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, override

import tensorflow as tf
import tf_keras
from tf_keras.src.engine import data_adapter
from tf_keras.src.utils import data_utils
from tf_keras.src.utils.tf_utils import sync_to_numpy_or_python_type

from tpukit.compat import models
from tpukit.compat.keras.fit import (
    ITERATOR_ARGUMENTS,
    EpochIterator,
    Execution,
    FitAdapter,
    Logs,
    require_attributes,
)
from tpukit.compat.tf import datasets
from tpukit.compat.tf.random_ops import RandomOpStreams
from tpukit.patching import patch_attributes

_ADAPTER_TYPES = {
    "CompositeTensorDataAdapter": "arrays",
    "DatasetAdapter": "tf.data",
    "GenericArrayLikeDataAdapter": "arrays",
    "KerasSequenceAdapter": "sequence",
    "ListsOfScalarsDataAdapter": "arrays",
    "TensorLikeDataAdapter": "arrays",
}
_WORKER_ARGUMENTS = "workers", "use_multiprocessing", "max_queue_size"


class Keras2EpochIterator(EpochIterator):
    """Iterates over an input through a tf_keras `DataHandler`."""

    def __init__(self, data_handler: Any) -> None:
        self.keras_iterator = data_handler
        self.adapter_type = _ADAPTER_TYPES.get(type(data_handler._adapter).__name__, "stream")
        self.is_prefetching = self.adapter_type != "arrays"
        self.epoch_enumerator = data_handler.enumerate_epochs()
        self.data_iterator: Any = None
        self._strategy = data_handler._model.distribute_strategy

    @override
    def begin_epoch(self, epoch: int) -> bool:
        _, self.data_iterator = next(self.epoch_enumerator, (None, None))
        return self.data_iterator is not None

    @override
    def iterate_executions(self) -> Iterator[Execution]:
        for step in self.keras_iterator.steps():
            yield (
                step,
                step + self.keras_iterator.step_increment,
                self._resolve_iterator(self.data_iterator),
            )

    @override
    def count_execution_batches(self, execution: Execution) -> int:
        return execution[1] - execution[0] + 1

    @override
    def skip_execution(self, execution: Execution) -> None:
        for _ in range(self.count_execution_batches(execution)):
            next(execution[2])

    @override
    def get_batches_per_epoch(self) -> int:
        return self.keras_iterator.inferred_steps or 0

    @override
    def should_reuse_iterator(self) -> bool:
        return not self.keras_iterator._adapter.should_recreate_iterator()

    @override
    def count_consumed_batches(self, execution_count: int, steps_per_execution: int) -> int:
        batch_count = execution_count * steps_per_execution
        return min(batch_count, self.get_batches_per_epoch() or batch_count)

    @override
    def get_underlying_dataset(self) -> Any:
        dataset = self.keras_iterator._dataset
        is_direct = datasets.is_read_directly(dataset, self._strategy)
        return (
            datasets.unwrap_distributed(dataset)
            if is_direct and self.adapter_type == "tf.data"
            else None
        )

    @override
    def override_dataset(self, dataset: Any) -> AbstractContextManager[None]:
        return patch_attributes(self.keras_iterator, _dataset=dataset)

    @override
    def replace_pending_iterator(
        self, make_dataset: Callable[[bool], Any], is_mid_epoch: bool
    ) -> None:
        if is_mid_epoch or self.should_reuse_iterator():
            dataset = self._strategy.experimental_distribute_dataset(make_dataset(True))
            self._iterator_replacement = self.data_iterator, iter(dataset)

    @override
    def close(self) -> None:
        self.data_iterator, self._iterator_replacement = None, (None, None)
        with suppress(tf.errors.OpError):  # The cleanup runs on a worker that may be unavailable.
            self.epoch_enumerator.close()


class Keras2FitAdapter(FitAdapter):
    """Wraps a running tf_keras `fit`, whose only backend is TensorFlow."""

    keras = tf_keras
    enqueuer_module = data_utils
    _validation_cache_name = "_eval_data_handler"

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        require_attributes(arguments["data_handler"], "_dataset", "sync")
        require_attributes(self.model, "_steps_per_execution")
        self.epoch_iterator = Keras2EpochIterator(arguments["data_handler"])
        self._traced_train_function: Any = None
        self._restored_seeds: list[Any] = []

    @override
    def get_worker_options(self, dataset: Any) -> tuple[int, bool, int]:
        return operator.itemgetter(*_WORKER_ARGUMENTS)(self.arguments)

    @override
    def build_variables(self) -> None:
        batch_spec = self.epoch_iterator.keras_iterator._dataset.element_spec
        self._trace_step(self.model.train_step, batch_spec, uses_autograph=True)

    @override
    def can_trace(self) -> bool:
        return False  # Its step is traced only together with the iterator.

    @override
    def get_auxiliary_variables(self) -> list[Any]:
        return [self.model._steps_per_execution]

    def _get_random_streams(self) -> RandomOpStreams:
        """Returns the random op streams of the current train function.

        Dropout in tf_keras uses stateful ops, whose seeds depend on the number of earlier traces.
        """
        return vars(self.model.train_function).setdefault("_tpukit_streams", RandomOpStreams())

    def _find_random_generators(self) -> list[Any]:
        """Returns the `RandomGenerator` objects of the model's layers."""
        return [
            component
            for component in models.find_components(self.model)
            if models.is_framework_instance(component, "RandomGenerator")
        ]

    @override
    def get_kernel_rng_state(self) -> Any:
        return self._get_random_streams().get_state(), [
            generator._seed for generator in self._find_random_generators()
        ]

    @override
    def set_kernel_rng_state(self, state: Any) -> None:
        if state:
            self._get_random_streams().set_state(state[0])
            self._restored_seeds = state[1] if state[0] else []
            self._set_generator_seeds(state[1])

    def _set_generator_seeds(self, seeds: list[Any]) -> None:
        """Assigns `seeds` to the model's random generators, in traversal order."""
        for generator, seed in zip(self._find_random_generators(), seeds, strict=False):
            generator._seed = seed

    @override
    def run_train_function(self, iterator: Any) -> Logs:
        model = self.model
        if model.train_function is self._traced_train_function:
            logs = model.train_function(iterator)
        else:  # The step is traced with random ops whose state can be saved. XLA has its own RNG.
            uses_xla = model.jit_compile or "TPU" in type(model.distribute_strategy).__name__
            with nullcontext() if uses_xla else self._get_random_streams().patch_random_ops():
                logs = model.train_function(iterator)
            self._set_generator_seeds(self._restored_seeds)
            self._traced_train_function = model.train_function
        if self.epoch_iterator.keras_iterator.should_sync:
            self.epoch_iterator.keras_iterator.sync()
        return logs

    @override
    def to_python_values(self, logs: Logs) -> Logs:
        return sync_to_numpy_or_python_type(logs)

    @override
    def get_epoch_logs(self, last_step_logs: Logs) -> Logs:
        return dict(
            self.model._validate_and_get_metrics_result(self.to_python_values(last_step_logs))
        )

    @override
    def make_validation_iterator(self) -> EpochIterator:
        return Keras2EpochIterator(self._get_validation_data())

    @override
    def recreate_iterators(self) -> None:
        self.model._steps_per_execution.assign(self.steps_per_execution)
        names = (*ITERATOR_ARGUMENTS, *_WORKER_ARGUMENTS, "initial_epoch", "epochs")
        handler = self._create_keras_iterator({name: self.arguments[name] for name in names})
        self.epoch_iterator = Keras2EpochIterator(handler)
        self.model.make_train_function()

    @override
    def _get_validation_arguments(self) -> dict[str, Any]:
        return super()._get_validation_arguments() | {
            name: self.arguments[name] for name in _WORKER_ARGUMENTS
        }

    @override
    def _create_keras_iterator(self, kwargs: dict[str, Any]) -> Any:
        return data_adapter.get_data_handler(
            **kwargs, model=self.model, steps_per_execution=self.model._steps_per_execution
        )

    @override
    def skip_keras_epochs(self) -> AbstractContextManager[None]:
        return patch_attributes(self.arguments["data_handler"], enumerate_epochs=lambda: iter(()))
