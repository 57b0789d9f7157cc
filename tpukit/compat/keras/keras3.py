"""Adapts the backend-independent parts of the `fit` of Keras 3."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, override

import keras
from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from keras.src.trainers.data_adapters import py_dataset_adapter
from keras.src.utils.python_utils import pythonify_logs

from tpukit.compat import runtime
from tpukit.compat.keras.fit import (
    ITERATOR_ARGUMENTS,
    EpochIterator,
    Execution,
    FitAdapter,
    Logs,
    require_attributes,
)
from tpukit.patching import patch_attributes

_ADAPTER_TYPES = {
    "ArrayDataAdapter": "arrays",
    "GrainDatasetAdapter": "grain",
    "PyDatasetAdapter": "sequence",
    "TFDatasetAdapter": "tf.data",
}


class Keras3EpochIterator(EpochIterator):
    """Iterates over an input through a Keras 3 `EpochIterator`."""

    def __init__(self, keras_iterator: Any, epochs: int) -> None:
        self.keras_iterator, self.epochs = keras_iterator, epochs
        adapter = keras_iterator.data_adapter
        self.adapter_type = _ADAPTER_TYPES.get(type(adapter).__name__, "stream")
        self.is_jax_backend = keras.backend.backend() == "jax"
        self.is_prefetching = self.adapter_type != "arrays" and (
            not self.is_jax_backend
            or self.adapter_type == "tf.data"
            or bool(getattr(adapter, "enqueuer", None))
        )
        # Since Keras 3.16, JAX gets an execution's batches stacked as one element.
        is_stacked = (
            self.is_jax_backend and "super_batch" in adapter.get_jax_iterator.__code__.co_varnames
        )
        self.reads_per_execution = 1 if is_stacked else keras_iterator.steps_per_execution
        self._last_data_iterator: Any = None

    @override
    def begin_epoch(self, epoch: int) -> bool:
        return epoch < self.epochs

    @override
    def iterate_executions(self) -> Iterator[Execution]:
        # A generator, because the Keras iterator restarts its epoch on every `iter()` call.
        for first_step, last_step, iterator in self.keras_iterator:
            self._last_data_iterator = iterator
            yield first_step, last_step, self._resolve_iterator(iterator)

    @override
    def count_execution_batches(self, execution: Execution) -> int:
        iterator, steps = self.keras_iterator, self.keras_iterator.steps_per_execution
        if not iterator._num_batches:
            return steps
        return min(steps, iterator._num_batches - iterator._steps_seen + steps)

    @override
    def skip_execution(self, execution: Execution) -> None:
        next(execution[2])
        list(itertools.islice(execution[2], self.reads_per_execution - 1))  # Fewer may remain.

    @override
    def get_batches_per_epoch(self) -> int:
        return self.keras_iterator.num_batches or 0

    @override
    def should_reuse_iterator(self) -> bool:
        return (
            bool(self.keras_iterator.steps_per_epoch and self.keras_iterator._steps_seen)
            and self.keras_iterator._current_iterator is not None
        )

    @override
    def get_underlying_dataset(self) -> Any:
        keras_iterator, adapter = self.keras_iterator, self.keras_iterator.data_adapter
        if not self.is_jax_backend:
            from tpukit.compat.tf import datasets

            is_direct = datasets.is_read_directly(
                keras_iterator._distributed_dataset, keras_iterator._distribute_strategy
            )
            if not is_direct or (runtime.get_worker_addresses() and self.adapter_type != "tf.data"):
                return None
            if self.adapter_type == "tf.data":
                return datasets.unwrap_distributed(adapter._dataset)
        if self.adapter_type == "sequence":
            return None if adapter.enqueuer else adapter.py_dataset
        return getattr(adapter, "_dataset", None)

    @override
    def install_dataset_proxy(self, proxy: Any) -> None:
        keras_iterator = self.keras_iterator
        setattr(
            keras_iterator.data_adapter,
            "py_dataset" if self.adapter_type == "sequence" else "_dataset",
            proxy,
        )
        if self.adapter_type == "grain" and not self.is_jax_backend:
            keras_iterator._distributed_dataset = (
                keras_iterator._distribute_strategy.experimental_distribute_dataset(
                    keras_iterator.data_adapter.get_tf_dataset()
                )
            )

    @contextmanager
    @override
    def override_dataset(self, dataset: Any) -> Iterator[None]:
        # Like the Keras iterator for JAX, this consumes no shuffle seeds until the first read.
        def iterate_lazily() -> Iterator[Any]:
            yield from dataset

        # The batches of `dataset` are not stacked, so an execution reads each one.
        read_count = self.keras_iterator.steps_per_execution
        get_iterator = iterate_lazily if self.is_jax_backend else lambda: dataset
        with (
            patch_attributes(self, reads_per_execution=read_count),
            patch_attributes(self.keras_iterator, _get_iterator=get_iterator),
        ):
            yield

    @override
    def replace_pending_iterator(
        self, make_dataset: Callable[[bool], Any], is_mid_epoch: bool
    ) -> None:
        keras_iterator = self.keras_iterator
        has_cached_iterator = keras_iterator._current_iterator is not None
        if not (is_mid_epoch or (has_cached_iterator and keras_iterator.steps_per_epoch)):
            return
        clone, dataset = copy.copy(keras_iterator), make_dataset(not self.is_jax_backend)
        vars(clone).pop("_get_iterator", None)  # which `override_dataset` has set
        clone.data_adapter = copy.copy(keras_iterator.data_adapter)
        clone.data_adapter._dataset = dataset
        if not self.is_jax_backend:
            clone._distributed_dataset = (
                keras_iterator._distribute_strategy.experimental_distribute_dataset(dataset)
            )
        if has_cached_iterator:
            keras_iterator._current_iterator = iter(clone._get_iterator())
        else:
            self._iterator_replacement = self._last_data_iterator, iter(clone._get_iterator())

    @override
    def close(self) -> None:
        if enqueuer := getattr(self.keras_iterator.data_adapter, "enqueuer", None):
            enqueuer.stop()
        self.keras_iterator._current_iterator = self.keras_iterator._epoch_iterator = None
        self._last_data_iterator, self._iterator_replacement = None, (None, None)

    @override
    def advance_shuffle_seeds(self) -> None:
        # On JAX a generator wraps the dataset, and creates the iterator only on the first read.
        if self.is_jax_backend and self.adapter_type == "tf.data":
            iter(self.keras_iterator.data_adapter._dataset)


class Keras3FitAdapter(FitAdapter):
    """Wraps a running Keras 3 `fit`. Each backend has a subclass."""

    keras = keras
    enqueuer_module = py_dataset_adapter
    epoch_iterator: Keras3EpochIterator
    _validation_cache_name = "_eval_epoch_iterator"

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        iterator = arguments["epoch_iterator"]
        require_attributes(iterator, "_current_iterator", "_num_batches", "_steps_seen", "reset")
        require_attributes(self.callbacks, "_flush_futures", "_async_train", "_async_test")
        self.epoch_iterator = Keras3EpochIterator(iterator, self.epochs)

    @override
    def flush_async_callbacks(self) -> None:
        self.callbacks._flush_futures()

    @override
    def disable_async_callbacks(self) -> None:
        self.callbacks._async_train = self.callbacks._async_test = False

    @override
    def get_global_seed_variables(self, create: bool) -> list[Any]:
        if create:
            seed_generator.global_seed_generator()
        generator = global_state.get_global_attribute("global_seed_generator")
        return [generator.state] if generator else []

    def _find_step_function(self, predicate: Callable[[Any], bool]) -> Any:
        """Returns the first function in the closures of `train_function` that matches `predicate`.

        Keras exposes the single-batch step function only through those closures.
        """
        pending = [self.model.train_function]
        while not predicate(function := pending.pop(0)):
            python_function = getattr(function, "python_function", function)
            cells = getattr(python_function, "__closure__", None) or ()
            pending += (cell.cell_contents for cell in cells)
        return function

    @override
    def to_python_values(self, logs: Logs) -> Logs:
        return pythonify_logs(logs)

    @override
    def get_epoch_logs(self, last_step_logs: Logs) -> Logs:
        self.sync_state()
        return self.to_python_values(dict(self.model._get_metrics_result_or_logs(last_step_logs)))

    @override
    def make_validation_iterator(self) -> EpochIterator:
        iterator = self._get_validation_data()
        self._prepare_keras_iterator(iterator)
        return Keras3EpochIterator(iterator, 1)

    @override
    def recreate_iterators(self) -> None:
        iterator = self._create_keras_iterator({n: self.arguments[n] for n in ITERATOR_ARGUMENTS})
        self._prepare_keras_iterator(iterator)
        self.epoch_iterator = Keras3EpochIterator(iterator, self.epochs)
        self.model.make_train_function()

    @override
    def _create_keras_iterator(self, kwargs: dict[str, Any]) -> Any:
        iterator_class = type(self.arguments["epoch_iterator"])
        return iterator_class(**kwargs, steps_per_execution=self.model.steps_per_execution)

    def _prepare_keras_iterator(self, iterator: Any) -> None:
        """Prepares `iterator` as `fit` and `evaluate` do before their first epoch."""
        iterator.reset()

    @override
    def skip_keras_epochs(self) -> AbstractContextManager[None]:
        return patch_attributes(self.model, _initial_epoch=self.epochs)
