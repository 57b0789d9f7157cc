"""Advances newly created input iterators to a saved position.

The finished epochs are replayed on Keras's own iterators, so that the iterators reach exactly their
original state. A batch is read only if reading it affects later batches.
"""

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tpukit.compat import runtime
from tpukit.compat.keras.fit import EpochIterator, Execution, FitAdapter
from tpukit.console import ignore_thread_warnings, log_info, log_warning, make_progress_bar
from tpukit.errors import CheckpointError
from tpukit.training.data.inputs import FitInput
from tpukit.training.data.position import TrainingPosition, set_random_state
from tpukit.training.data.py_dataset import PyDatasetLoadSkipper

SLOW_THRESHOLD_SECONDS = 5
SLOW_RESUME_HINT = (
    "The data has to be read again up to the saved step. To resume immediately next time, use "
    "Grain, a PyDataset (with get_state and set_state, if loading changes it), or a tf.data "
    "pipeline that decodes in a map of its own and calls no Python."
)


def _get_global_rng_fingerprint() -> Any:
    """Returns a value that changes whenever the global Python or NumPy RNG advances."""
    numpy_state: Any = np.random.get_state(legacy=False)
    return (
        random.getstate(),
        repr(numpy_state["state"].get("pos")),
        numpy_state["state"].get("key", [0])[0],
    )


class FastForwarder:
    """Advances the unread iterators of `fit` to `position`.

    Within the context, call `replay_finished_epochs`, then `replay_current_epoch` if `position` is
    mid-epoch, then `finish_resume`.
    """

    def __init__(
        self,
        fit: FitAdapter,
        train_input: FitInput,
        validation_input: FitInput | None,
        position: TrainingPosition,
        saved_random_state: dict[str, Any],
        allow_skip: bool = True,
        on_epoch_begin: Callable[[int], None] = lambda epoch: None,
    ):
        """Selects how to reach `position`, at which `saved_random_state` was recorded.

        `allow_skip` permits skipping `tf.data` batches, which takes effect only in `finish_resume`.
        `on_epoch_begin` is called where the original run began to read each epoch.
        """
        self.saved_random_state, self._on_epoch_begin = saved_random_state, on_epoch_begin
        self.fit, self.position = fit, position
        self.train_input, self.validation_input = train_input, validation_input
        self._first_epoch = position.epoch - len(position.finished_epochs)
        pipeline = train_input.pipeline
        is_one_counted_pass = (
            not fit.arguments["steps_per_epoch"] and fit.epoch_iterator.get_batches_per_epoch()
        )
        # A nondeterministic order has no position to restore, provided that Keras counts the steps.
        self.is_order_irreproducible = bool(
            pipeline
            and pipeline.is_nondeterministic
            and (is_one_counted_pass or pipeline.is_infinite)
        )
        allow_skip = allow_skip and bool(position.step) and not self.is_order_irreproducible
        self._skipper: Any = self._find_skipper() if allow_skip else None
        self._has_recorded_state = bool(
            train_input.recorder and train_input.recorder.prepare_resume()
        )
        self._has_recorded_py_dataset = self._has_recorded_state and train_input.is_py_dataset
        # If true, the current iterator is not read, but replaced by one that starts at `position`.
        self._should_replace_iterator = bool(self._skipper) or (
            self._has_recorded_state and not train_input.is_py_dataset
        )
        self._hint_time = time.monotonic() + SLOW_THRESHOLD_SECONDS
        self._exit_stack = contextlib.ExitStack()
        self._load_skippers = {
            fit_input: PyDatasetLoadSkipper(fit_input.x, *fit.get_worker_options(fit_input.x))
            for fit_input in (train_input, validation_input)
            if fit_input and fit_input.is_py_dataset
        }
        self._pass_rng_fingerprint: Any = None
        self._first_read_state: Any = None
        self._last_iterators: dict[FitInput, Any] = {}  # the last iterator replayed per input

    def __enter__(self) -> "FastForwarder":
        total_executions = (
            sum(count for count, _ in self.position.finished_epochs) + self.position.execution_count
        )
        self._progress_bar = self._exit_stack.enter_context(
            make_progress_bar("Fast-forwarding the data", total_executions, "step", 2)
        )
        for load_skipper in self._load_skippers.values():
            self._exit_stack.enter_context(load_skipper.intercept_loads())
        if self._skipper:
            self._exit_stack.enter_context(
                self.fit.epoch_iterator.override_dataset(self._skipper.raw_dataset)
            )
        if self._has_recorded_py_dataset:
            self._load_skippers[self.train_input].assume_pure()
        self._schedule_load_skip(self.train_input, self.position.step, from_first_epoch=True)
        if self.validation_input and getattr(self.validation_input.x, "workers", 1) > 1:
            validation_count = sum(
                self.fit.should_validate(epoch)
                for epoch in range(self._first_epoch, self.position.epoch)
            )
            batch_count = self.validation_input.x.num_batches or 0
            validation_steps = min(
                batch_count, self.fit.arguments["validation_steps"] or batch_count
            )
            self._schedule_load_skip(
                self.validation_input, validation_count * validation_steps, from_first_epoch=True
            )
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._exit_stack.close()
        self._last_iterators.clear()

    def replay_finished_epochs(self) -> None:
        """Replays the finished epochs and their validations without training."""
        epoch_iterator = self.fit.epoch_iterator
        with ignore_thread_warnings():  # already shown in the original run
            for epoch, (execution_count, ending) in enumerate(
                self.position.finished_epochs, self._first_epoch
            ):
                # An epoch may create the next epoch's iterator, so lightweight iterators are safe
                # only if neither epoch will be read.
                is_unread = epoch + 1 < self.position.epoch and not self._is_in_current_pass(
                    epoch + 1
                )
                with (
                    self._use_lightweight_iterators(self.train_input)
                    if is_unread
                    else contextlib.nullcontext()
                ):
                    epoch_iterator.begin_epoch(epoch)
                    self._begin_epoch(epoch)
                    self._replay_epoch(
                        epoch_iterator,
                        self.train_input,
                        self._is_in_current_pass(epoch),
                        execution_count,
                        ending,
                    )
                self._progress_bar.update(execution_count)
                if self.validation_input and self.fit.should_validate(epoch):
                    with self._use_lightweight_iterators(self.validation_input):
                        self._replay_validation(self.validation_input)

    def replay_current_epoch(self) -> Iterator[Execution]:
        """Replays the current epoch up to `position`, and returns its remaining executions."""
        self._begin_epoch(self.position.epoch)
        executions = self.fit.epoch_iterator.iterate_executions()
        for _ in range(self.position.execution_count):
            try:
                execution = next(executions)
                if not (self.is_order_irreproducible or self._should_replace_iterator):
                    self._discard_execution(self.fit.epoch_iterator, execution)
            except StopIteration:
                if self.train_input.pipeline and self.train_input.pipeline.is_unseeded:
                    break  # a random filter gives each epoch a different length
                raise CheckpointError(
                    f"The data ended before step {self.position.step}, where the checkpoint is.\n"
                    "Recreate the data if it is a generator. If it changed, pass a new name=."
                ) from None
            self._progress_bar.update()
        return executions

    def finish_resume(self) -> None:
        """Applies any skip, and restores the RNGs unless a prefetching loader is using them."""
        epoch_iterator, pipeline = self.fit.epoch_iterator, self.train_input.pipeline
        is_between_passes = self.position.pass_epoch is None
        if self._skipper:
            epoch_iterator.replace_pending_iterator(
                self._build_remaining_dataset, bool(self.position.execution_count)
            )
        if is_between_passes:
            set_random_state(self.saved_random_state, self.train_input)
        # If the loader had read beyond the saved step, the saved RNGs include those reads. They are
        # then restored only if loading doesn't use them.
        elif not (epoch_iterator.is_prefetching or "failed_read" in self.saved_random_state) or (
            self._pass_rng_fingerprint == _get_global_rng_fingerprint()
            and not self._has_recorded_py_dataset
        ):
            set_random_state(self.saved_random_state, self.train_input, include_variables=False)
        if self._has_recorded_py_dataset:
            self.train_input.recorder.finish_resume(
                is_idle=is_between_passes or not epoch_iterator.is_prefetching
            )
        if pipeline and pipeline.is_unseeded:
            log_warning(
                "The data is shuffled with no seed, so its order changes after this resume."
            )
        elif self.is_order_irreproducible:
            log_warning("The data is not deterministic, so its order changes after this resume.")

    def _find_skipper(self) -> Any:
        """Returns a batch skipper for the training pipeline, or None if skipping is not exact."""
        pipeline = self.train_input.pipeline
        validation_pipeline = self.validation_input and self.validation_input.pipeline
        if not pipeline or (
            validation_pipeline and pipeline.has_shared_shuffle(validation_pipeline)
        ):
            return None
        dataset = self.fit.epoch_iterator.get_underlying_dataset()
        skipper = None if dataset is None else pipeline.get_skipper(dataset)
        strategy = getattr(self.fit.model, "distribute_strategy", None)
        has_multiple_replicas = strategy and strategy.num_replicas_in_sync > 1
        return (
            None
            if skipper and has_multiple_replicas and not skipper.has_same_replica_split()
            else skipper
        )

    def _build_remaining_dataset(self, has_consumed_seeds: bool) -> Any:
        """Returns a dataset of the batches that remain in the current pass.

        If `has_consumed_seeds` is true, the replaced iterator has advanced the shuffle counters, so
        they are rewound by one iterator.
        """
        if has_consumed_seeds and (counters := self.train_input.shuffle_counters):
            counts = [counter.get_count() for counter in counters]
            # A temporary iterator shows by how much one iterator advances each counter.
            iter(self._skipper.raw_dataset)
            # Read all counts before setting any, because two counters may share one shuffle.
            advanced_counts = [counter.get_count() for counter in counters]
            for counter, count, advanced_count in zip(
                counters, counts, advanced_counts, strict=True
            ):
                counter.set_count(2 * count - advanced_count)
        return self._skipper.skip_batches(
            sum(
                self.fit.epoch_iterator.count_consumed_batches(
                    execution_count, self.fit.steps_per_execution
                )
                for execution_count in self.position.list_pass_execution_counts()
            )
        )

    def _is_in_current_pass(self, epoch: int) -> bool:
        """Returns whether `epoch` reads from the iterator that was active at the checkpoint."""
        return self.position.pass_epoch is not None and epoch >= self.position.pass_epoch

    def _use_lightweight_iterators(
        self, fit_input: FitInput
    ) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which iterators are undistributed, if `fit_input` needs no reads."""
        if fit_input.variables or not self._can_advance_without_reading(fit_input):
            return contextlib.nullcontext()
        from tpukit.compat.tf import datasets

        return datasets.use_undistributed_iterators()

    def _begin_epoch(self, epoch: int) -> None:
        """Restores the RNGs and schedules load skips if the current pass begins at `epoch`."""
        self._on_epoch_begin(epoch)
        if epoch == self.position.pass_epoch:
            set_random_state(self.position.pass_state, self.train_input)
            self._pass_rng_fingerprint = _get_global_rng_fingerprint()
            self._first_read_state = self.position.first_read_state
            self._schedule_load_skip(
                self.train_input,
                sum(self.position.list_pass_execution_counts()) * self.fit.steps_per_execution,
                from_first_epoch=False,
            )
            if self.train_input.recorder and not self._has_recorded_state:
                self.train_input.recorder.begin_pass()

    def _schedule_load_skip(
        self, fit_input: FitInput, batch_count: int, from_first_epoch: bool
    ) -> None:
        """Skips loading the next `batch_count` batches if `fit_input` is a PyDataset.

        `from_first_epoch` says whether `batch_count` starts at the first epoch or at the current
        pass. Only the count that matches how the dataset is replayed is applied.
        """
        load_skipper = self._load_skippers.get(fit_input)
        is_shared = self.validation_input and self.validation_input.x is self.train_input.x
        if (
            load_skipper
            and load_skipper.should_read_every_batch == from_first_epoch
            and not is_shared
        ):
            load_skipper.skip_batches(batch_count)

    def _discard_execution(self, epoch_iterator: EpochIterator, execution: Execution) -> None:
        """Reads and discards the batches of `execution`, and logs one hint if resuming is slow."""
        if self._first_read_state:
            set_random_state(self._first_read_state, self.train_input, include_variables=False)
            self._first_read_state = None
        epoch_iterator.skip_execution(execution)
        if not self._skipper and time.monotonic() > self._hint_time:
            self._hint_time = math.inf
            log_info(SLOW_RESUME_HINT)
        # A remote worker may still be reading, and must finish before the iterator is released.
        self.fit.sync_state()

    def _replay_validation(self, fit_input: FitInput) -> None:
        """Replays one validation over `fit_input`, if that can affect later batches."""
        pipeline = fit_input.pipeline
        if pipeline and (
            pipeline.is_unseeded
            or not (pipeline.is_shuffled or pipeline.has_python_ops or fit_input.variables)
        ):
            return
        epoch_iterator = self.fit.make_validation_iterator()
        if epoch_iterator.adapter_type != "arrays" and epoch_iterator.begin_epoch(0):
            self._replay_epoch(epoch_iterator, fit_input, bool(fit_input.variables), None, "full")
            epoch_iterator.begin_epoch(1)

    def _replay_epoch(
        self,
        epoch_iterator: EpochIterator,
        fit_input: FitInput,
        needs_exact_position: bool,
        execution_count: int | None,
        ending: str,
    ) -> None:
        """Replays one epoch of `fit_input` with its original `execution_count` and `ending`.

        `ending` is "full", "dry" or "cut", as in `TrainingPosition`. If `needs_exact_position` is
        false, only the executions that affect later epochs are read.
        """
        is_replaced = (
            needs_exact_position and self._should_replace_iterator and fit_input is self.train_input
        )
        with epoch_iterator.catch_stop_iteration():
            for index, execution in enumerate(epoch_iterator.iterate_executions()):
                if index == execution_count and ending == "cut":
                    break
                should_read = not (self.is_order_irreproducible or is_replaced) and (
                    needs_exact_position
                    or self._should_read_execution(epoch_iterator, fit_input, index)
                )
                if should_read:
                    self._discard_execution(epoch_iterator, execution)
                elif execution[2] is not self._last_iterators.get(fit_input) and not is_replaced:
                    epoch_iterator.advance_shuffle_seeds()
                self._last_iterators[fit_input] = execution[2]
                if index == execution_count:  # The original run exhausted the data here.
                    raise StopIteration
                if not (should_read or execution_count or epoch_iterator.get_batches_per_epoch()):
                    break  # on exhaustion here, tf_keras would infer a wrong epoch length

    def _can_advance_without_reading(self, fit_input: FitInput) -> bool:
        """Returns whether an epoch of `fit_input` can be replayed without reading any batch."""
        pipeline = fit_input.pipeline
        if not pipeline or pipeline.is_unseeded:
            return bool(pipeline)
        # Seed variables that the checkpoint does not contain advance only when batches are read.
        has_saved_seeds = (
            len(fit_input.variables)
            == len(self.saved_random_state["data"])
            == pipeline.seed_variable_count
        )
        return pipeline.can_advance_without_reading and (
            has_saved_seeds or not pipeline.seed_variable_count
        )

    def _should_read_execution(
        self, epoch_iterator: EpochIterator, fit_input: FitInput, index: int
    ) -> bool:
        """Returns whether reading execution `index` of a finished pass affects later batches."""
        if epoch_iterator.adapter_type == "tf.data":
            has_advanced_shuffles = (
                index > 0 and fit_input.pipeline and fit_input.pipeline.can_advance_with_one_read
            )
            return not (has_advanced_shuffles or self._can_advance_without_reading(fit_input))
        if self._has_recorded_state and fit_input is self.train_input:
            return False
        if epoch_iterator.adapter_type == "sequence":
            # The first read samples the batch order, and detects whether loading has side effects.
            load_skipper = self._load_skippers[fit_input]
            return index == 0 or load_skipper.should_read_every_batch or not load_skipper.is_pure
        return epoch_iterator.adapter_type == "stream" or (
            epoch_iterator.adapter_type == "grain" and bool(runtime.get_worker_addresses())
        )
