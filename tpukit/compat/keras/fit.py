"""Defines the framework-independent interface to a running `fit` call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from tpukit.compat import runtime
from tpukit.patching import patch_attributes

type Logs = dict[str, Any]
# One call of the train function: its first batch index, last batch index and data iterator.
type Execution = tuple[int, int, Any]
# The arguments of `fit` that Keras passes on to its training iterator.
ITERATOR_ARGUMENTS = (
    "x",
    "y",
    "sample_weight",
    "class_weight",
    "batch_size",
    "steps_per_epoch",
    "shuffle",
)


class EpochIterator(ABC):
    """Iterates over one input of `fit`, epoch by epoch."""

    keras_iterator: Any  # Keras 3's `EpochIterator`, or tf_keras's `DataHandler`
    adapter_type: str  # "arrays", "tf.data", "sequence", "grain" or "stream"
    is_prefetching: bool  # whether another thread reads batches before training requests them
    # Keras's current data iterator, and the iterator that training reads instead.
    _iterator_replacement: tuple[Any, Any] = None, None

    @abstractmethod
    def begin_epoch(self, epoch: int) -> bool:
        """Begins `epoch`, and returns False if no epochs remain."""

    @abstractmethod
    def iterate_executions(self) -> Iterator[Execution]:
        """Yields the executions of the current epoch."""

    def catch_stop_iteration(self) -> AbstractContextManager[None]:
        """Returns a context that ends the epoch cleanly when the data is exhausted."""
        return self.keras_iterator.catch_stop_iteration()

    @abstractmethod
    def count_execution_batches(self, execution: Execution) -> int:
        """Returns the number of batches that `execution` trains on."""

    @abstractmethod
    def skip_execution(self, execution: Execution) -> None:
        """Reads and drops the batches of `execution`, or raises `StopIteration` if it has none."""

    @abstractmethod
    def get_batches_per_epoch(self) -> int:
        """Returns the batch count of an epoch, or 0 if an epoch runs until data is exhausted."""

    @abstractmethod
    def should_reuse_iterator(self) -> bool:
        """Returns whether the next epoch continues reading where the current epoch ended."""

    @abstractmethod
    def close(self) -> None:
        """Releases the underlying iterators.

        An iterator that survives until interpreter exit blocks indefinitely on a Python generator.
        """

    def count_consumed_batches(self, execution_count: int, steps_per_execution: int) -> int:
        """Returns the batch count of the first `execution_count` executions of an epoch."""
        return execution_count * steps_per_execution

    @abstractmethod
    def get_underlying_dataset(self) -> Any:
        """Returns the dataset that Keras reads, or None if that dataset cannot be replaced.

        After None, do not call `install_dataset_proxy`, `override_dataset` or
        `replace_pending_iterator`.
        """

    def install_dataset_proxy(self, proxy: Any) -> None:
        """Makes Keras read `proxy` instead of its `PyDataset` or Grain dataset."""
        raise NotImplementedError

    @abstractmethod
    def override_dataset(self, dataset: Any) -> AbstractContextManager[None]:
        """Returns a context in which new iterators read the `tf.data` pipeline `dataset`.

        The batches of those iterators are only for discarding, not for training.
        """

    @abstractmethod
    def replace_pending_iterator(
        self, make_dataset: Callable[[bool], Any], is_mid_epoch: bool
    ) -> None:
        """Replaces the iterator that training reads next, if one exists already.

        The replacement reads `make_dataset(has_consumed_seeds)`, whose argument says whether the
        replaced iterator has already consumed shuffle seeds.
        """

    def advance_shuffle_seeds(self) -> None:  # noqa: B027
        """Consumes the shuffle seeds of a pass over the data that is skipped without reading."""

    def _resolve_iterator(self, iterator: Any) -> Any:
        """Returns `iterator`, or its replacement if `replace_pending_iterator` has made one."""
        replaced, replacement = self._iterator_replacement
        return replacement if iterator is replaced else iterator


def require_attributes(owner: Any, *names: str) -> None:
    """Raises `AttributeError` if `owner` lacks one of `names`, so that `fit` fails at its start."""
    if missing_names := [name for name in names if not hasattr(owner, name)]:
        raise AttributeError(f"missing attribute {', '.join(missing_names)}")


class FitAdapter(ABC):
    """Wraps a running Keras `fit`, whose local variables at `on_train_begin` are `arguments`.

    The default implementations are for TensorFlow, on which both Keras 3 and tf_keras run.
    """

    keras: Any  # the framework's module
    enqueuer_module: ModuleType  # where the framework creates the worker pools of a PyDataset
    epoch_iterator: EpochIterator
    is_jax = False
    _validation_cache_name: str  # the model's attribute in which `evaluate` finds its iterator

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.model = arguments["self"]
        self.callbacks = arguments["callbacks"]
        self.epochs: int = arguments["epochs"]
        self.initial_epoch: int = arguments["initial_epoch"]
        steps = self.model.steps_per_execution  # in tf_keras, a variable
        self.steps_per_execution = int(steps.numpy() if hasattr(steps, "numpy") else steps)
        self._initial_optimizer = self.model.optimizer
        self._initial_compile_config = getattr(self.model, "_compile_config", None)

    def has_recompiled(self) -> bool:
        """Returns whether a callback has called `compile` or replaced the optimizer."""
        return (
            self.model.optimizer is not self._initial_optimizer
            or getattr(self.model, "_compile_config", None) is not self._initial_compile_config
        )

    def select_callbacks(self, callbacks: list[Any]) -> None:
        """Makes Keras's `CallbackList` call only `callbacks`."""
        self.callbacks.callbacks = callbacks

    def get_worker_options(self, dataset: Any) -> tuple[int, bool, int]:
        """Returns `workers`, `use_multiprocessing` and `max_queue_size` for a PyDataset."""
        if not isinstance(dataset, self.keras.utils.PyDataset):
            return 1, False, 0
        return dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size

    def should_validate(self, epoch: int) -> bool:
        """Returns whether `epoch` ends with validation."""
        return "val_x" in self.arguments and self.model._should_eval(
            epoch, self.arguments["validation_freq"]
        )

    def finalize_variable_values(self) -> None:
        """Overwrites the weights with their moving average, if the optimizer keeps one."""
        if hasattr(self.model.optimizer, "finalize_variable_values") and self.epochs > 0:
            self.model.optimizer.finalize_variable_values(self.model.trainable_weights)

    def flush_async_callbacks(self) -> None:  # noqa: B027
        """Waits for the batch hooks that Keras runs in other threads."""

    def disable_async_callbacks(self) -> None:  # noqa: B027
        """Runs all later hooks in the calling thread, so that their errors raise immediately."""

    def sync_state(self) -> None:
        """Brings the model's variables up to date with the training state."""
        from tpukit.compat.tf import remote

        # Reading a remote tensor holds the GIL, which pending ops may need.
        remote.wait_for_remote_ops()

    def build_variables(self) -> None:  # noqa: B027
        """Creates the variables that the first step would create."""

    def _trace_step(
        self, train_step: Callable[[Any], Any], batch_spec: Any, uses_autograph: bool
    ) -> None:
        """Traces `train_step` for batches of `batch_spec`, which creates its variables."""
        import tensorflow as tf

        def run_step(batch: Any) -> None:
            self.model.distribute_strategy.run(train_step, args=(batch,))

        if self.model.run_eagerly:  # It may not be traceable. A restore overwrites these updates.
            run_step(
                tf.nest.map_structure(
                    lambda spec: tf.zeros([size or 2 for size in spec.shape], spec.dtype),
                    batch_spec,
                )
            )
        else:
            tf.function(run_step, autograph=uses_autograph).get_concrete_function(batch_spec)

    def get_global_seed_variables(self, create: bool) -> list[Any]:
        """Returns the state variables of unseeded random ops, creating them if `create` is set."""
        return []

    def get_auxiliary_variables(self) -> list[Any]:
        """Returns the variables that the step reads and `recreate_iterators` assigns."""
        return []

    def get_kernel_rng_state(self) -> Any:  # noqa: B027
        """Returns the random state held by the traced step rather than by model variables."""

    def set_kernel_rng_state(self, state: Any) -> None:  # noqa: B027
        """Restores `state`, a result of `get_kernel_rng_state`."""

    def find_untracked_random_ops(self) -> set[str]:
        """Returns the random ops in the traced step whose state is not checkpointed."""
        from tpukit.compat.tf import random_ops

        return random_ops.find_stateful_random_ops(self.model.train_function)

    def can_trace(self) -> bool:
        """Returns whether a trace of the train step is a reliable fingerprint.

        An eager step can have effects that no trace records, and traces under a strategy differ
        from one another.
        """
        import tensorflow as tf

        return not (
            self.model.run_eagerly
            or tf.distribute.has_strategy()
            or self.model.distribute_strategy is not tf.distribute.get_strategy()
            or runtime.get_worker_addresses()
        )

    def observe_trace(self, observer: Callable[[Any], None]) -> AbstractContextManager[None]:
        """Calls `observer` with the batch of the first step within the context.

        If tracing can create variables, the call comes before the step changes them.
        """
        raise NotImplementedError

    def hash_train_step(
        self, batch_spec: Any, list_variables: Callable[[list[Any]], dict[str, Any]]
    ) -> str:
        """Returns a digest of how a step on `batch_spec` updates the variables.

        `list_variables` takes the variables that the trace reads, and returns all by name. The
        digest is empty if the updates depend on a Python callback. An existing trace is reused.
        """
        raise NotImplementedError

    def compile_in_background(self) -> AbstractContextManager[None]:
        """Returns a context during which a thread compiles the step of `hash_train_step`."""
        return nullcontext()

    def clear_trace_cache(self) -> None:
        """Forces the next step to be retraced."""
        self.model.make_train_function(force=True)

    def replace_optimizer(self) -> None:
        """Gives the model an unbuilt copy of its optimizer, for other trainable weights."""
        optimizer = self.model.optimizer
        self.model.optimizer = type(optimizer).from_config(optimizer.get_config())
        self._initial_optimizer = self.model.optimizer
        self.clear_trace_cache()

    def run_train_function(self, iterator: Any) -> Logs:
        """Runs one execution on `iterator`, and returns the logs."""
        return self.model.train_function(iterator)

    @abstractmethod
    def to_python_values(self, logs: Logs) -> Logs:
        """Returns `logs` with the values converted to Python numbers."""

    @abstractmethod
    def get_epoch_logs(self, last_step_logs: Logs) -> Logs:
        """Returns the metrics of the epoch that ended with `last_step_logs`."""

    @abstractmethod
    def make_validation_iterator(self) -> EpochIterator:
        """Returns a validation iterator in the state from which `evaluate` starts reading."""

    def _get_validation_data(self) -> Any:
        """Returns Keras's validation iterator, and caches it on the model for `evaluate`."""
        if getattr(self.model, self._validation_cache_name, None) is None:
            iterator = self._create_keras_iterator(self._get_validation_arguments())
            setattr(self.model, self._validation_cache_name, iterator)
        return getattr(self.model, self._validation_cache_name)

    @abstractmethod
    def _create_keras_iterator(self, kwargs: dict[str, Any]) -> Any:
        """Returns a new `EpochIterator` or `DataHandler` of Keras, created with `kwargs`."""

    def run_validation(self) -> Logs:
        """Runs validation with the callbacks, and returns the logs."""
        self._get_validation_data()
        kwargs = self._get_validation_arguments()
        kwargs["steps"] = kwargs.pop("steps_per_epoch")
        return self.model.evaluate(
            **kwargs, callbacks=self.callbacks, return_dict=True, _use_cached_eval_dataset=True
        )

    def observe_validation(self, observer: Callable[[], None]) -> AbstractContextManager[None]:
        """Returns a context in which `observer` is called before each validation batch."""
        original_hook = self.callbacks.on_test_batch_begin

        def call_observer_and_hook(*args: Any, **kwargs: Any) -> None:
            observer()
            original_hook(*args, **kwargs)

        return patch_attributes(self.callbacks, on_test_batch_begin=call_observer_and_hook)

    @abstractmethod
    def recreate_iterators(self) -> None:
        """Recreates the iterators in the state that they had when `fit` began."""

    def close_iterators(self) -> None:
        """Stops the data loading workers, and clears the state that `fit` caches on the model."""
        setattr(self.model, self._validation_cache_name, None)
        self.epoch_iterator.close()

    def _get_validation_arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments with which Keras creates its validation iterator."""
        return {
            "x": self.arguments["val_x"],
            "y": self.arguments["val_y"],
            "sample_weight": self.arguments["val_sample_weight"],
            "batch_size": self.arguments["validation_batch_size"] or self.arguments["batch_size"],
            "steps_per_epoch": self.arguments["validation_steps"],
        }

    @abstractmethod
    def skip_keras_epochs(self) -> AbstractContextManager[None]:
        """Returns a context in which Keras's own loop runs zero epochs."""
