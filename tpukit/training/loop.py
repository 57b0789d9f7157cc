"""Runs the epochs of `fit` from any position, step for step as Keras does."""

import traceback
from collections.abc import Iterator
from typing import Any, Protocol

from tpukit.compat.keras.fit import Execution, FitAdapter, Logs
from tpukit.training.callback_dispatcher import CallbackDispatcher
from tpukit.training.data.fast_forward import FastForwarder
from tpukit.training.data.inputs import FitInput
from tpukit.training.data.loader_state import LoaderState
from tpukit.training.data.position import TrainingPosition, get_random_state, set_random_state

_NO_OPERATION: tuple[str, int, Logs] = "", 0, {}


class LoopObserver(Protocol):
    """Receives the events of a `TrainingLoop`, and wraps its steps."""

    def run_step(self, iterator: Any) -> Logs:
        """Runs one execution of the train function on `iterator`."""

    def run_validation(self, epoch: int) -> Logs:
        """Runs the validation of `epoch` through the dispatcher."""

    def handle_boundary(self, has_epoch_ended: bool, is_last_step: bool = False) -> None:
        """Is called wherever a save is exact. If `is_last_step`, the next step ends an epoch."""

    def handle_stop(self) -> None:
        """Is called right after the hooks in which a callback has set `stop_training`."""


class TrainingLoop:
    """Replaces the epoch loop of `fit`, and tracks its progress in `position`."""

    def __init__(
        self,
        fit: FitAdapter,
        dispatcher: CallbackDispatcher,
        train_input: FitInput,
        validation_input: FitInput | None,
        loader_state: LoaderState,
    ) -> None:
        self.fit, self.dispatcher, self.loader_state = fit, dispatcher, loader_state
        self.train_input, self.validation_input = train_input, validation_input
        self._inputs = list(filter(None, (train_input, validation_input)))
        initial_data_state = [
            ([counter.get_count() for counter in data.shuffle_counters], get_random_state(data))
            for data in self._inputs
        ]
        self.position = TrainingPosition(fit.initial_epoch, initial_data_state=initial_data_state)
        # The remaining executions of the epoch in which `fast_forward` has stopped.
        self._resumed_executions: Iterator[Execution] | None = None
        # The hook, "step" or "" that is running, with its index and logs.
        self.current_operation: tuple[str, int, Logs] = _NO_OPERATION
        self._ending = "dry"  # how the current epoch ended, as in `position.finished_epochs`
        # Reads for validation would corrupt the recorded state of a dataset that both share.
        if not (validation_input and validation_input.x is train_input.x):
            train_input.attach_recorder(fit.epoch_iterator, self._count_batches_in_pass)

    def _count_batches_in_pass(self) -> int | None:
        """Returns the trained batch count of the current iterator, or None between passes."""
        execution_count = self.position.pass_execution_count
        return execution_count and execution_count * self.fit.steps_per_execution

    def set_stopped(self, is_stopped: bool) -> None:
        """Sets whether a callback has stopped training at the restored position."""
        if is_stopped and self._resumed_executions:  # The epoch still ends as usual.
            self._resumed_executions = iter(())
        else:
            self.position.stopped = is_stopped

    def set_logs(self, logs: Logs) -> None:
        """Replaces the logs of the last step or epoch, which `on_train_end` receives."""
        self.position.logs = logs

    def run_epochs(self, observer: LoopObserver) -> None:
        """Trains to the end, and notifies `observer`."""
        while self._resumed_executions or (
            not self.position.stopped and self.fit.epoch_iterator.begin_epoch(self.position.epoch)
        ):
            self._run_epoch(observer)
            if not self.position.stopped and self.position.epoch < self.fit.epochs:
                observer.handle_boundary(has_epoch_ended=True)

    def _run_epoch(self, observer: LoopObserver) -> None:
        """Runs the next epoch, or the rest of a resumed epoch, including its validation."""
        fit, dispatcher, position = self.fit, self.dispatcher, self.position
        epoch_iterator, model, epoch = fit.epoch_iterator, fit.model, position.epoch
        executions, self._resumed_executions = self._resumed_executions, None
        if executions is None:
            model.reset_metrics()
            self._dispatch_begin("on_epoch_begin", epoch)
            if position.pass_epoch is None:  # Keras creates a new data iterator for this epoch.
                position.pass_epoch, position.pass_state = epoch, get_random_state(self.train_input)
                if self.train_input.recorder:
                    self.train_input.recorder.begin_pass()
            self.loader_state.begin_epoch(epoch, position.pass_epoch)
            executions = epoch_iterator.iterate_executions()
        self._ending = "dry"  # This remains if `catch_stop_iteration` ends the epoch.
        with epoch_iterator.catch_stop_iteration():
            for execution in executions:
                first_batch, last_batch, iterator = execution
                # The boundary precedes the step, so that the last step of an epoch is saved only
                # together with its validation.
                if position.execution_count:
                    is_last_step = 0 < epoch_iterator.get_batches_per_epoch() <= last_batch + 1
                    observer.handle_boundary(has_epoch_ended=False, is_last_step=is_last_step)
                self._dispatch_begin("on_train_batch_begin", first_batch)
                # The hooks may have sampled since the pass began, and the first read follows.
                if position.pass_epoch == epoch and not (
                    position.execution_count or epoch_iterator.is_prefetching
                ):
                    position.first_read_state = get_random_state(self.train_input)
                self.current_operation = "step", first_batch, {}
                position.logs = observer.run_step(iterator)
                position.execution_count += 1
                position.step += epoch_iterator.count_execution_batches(execution)
                self.current_operation = "on_train_batch_end", last_batch, position.logs
                dispatcher.dispatch_batch_end(epoch, last_batch, position.logs)
                self.current_operation = _NO_OPERATION
                if model.stop_training:
                    observer.handle_stop()
                    self._ending = "cut"
                    break
            else:
                self._ending = "full"
        self.current_operation = _NO_OPERATION
        logs = fit.get_epoch_logs(position.logs)
        if fit.should_validate(epoch):
            logs |= observer.run_validation(epoch)
        position.logs = dispatcher.merge_epoch_logs(epoch, logs)
        self.current_operation = "on_epoch_end", epoch, position.logs
        dispatcher.dispatch_epoch_end(epoch, position.logs)
        self._advance_epoch()
        if model.stop_training:
            observer.handle_stop()
        position.stopped = bool(model.stop_training)

    def _dispatch_begin(self, hook: str, index: int) -> None:
        """Calls the begin `hook` for `index`, unless that happened before the checkpoint."""
        position, self.current_operation = self.position, (hook, index, {})
        if position.has_begin_hooks_run:
            position.has_begin_hooks_run = False
        elif hook == "on_epoch_begin":
            self.dispatcher.dispatch_epoch_begin(index)
        else:
            self.dispatcher.dispatch_batch_begin(position.epoch, index)
        self.current_operation = _NO_OPERATION

    def _advance_epoch(self) -> None:
        position, self.current_operation = self.position, _NO_OPERATION
        position.finished_epochs.append((position.execution_count, self._ending))
        position.epoch, position.execution_count = position.epoch + 1, 0
        if not self.fit.epoch_iterator.should_reuse_iterator():
            position.pass_epoch = position.pass_state = position.first_read_state = None

    def skip_failed_operation(self) -> None:
        """Moves `position` past the hooks of `current_operation`, which a resume completes."""
        if (operation := self.current_operation[0]) == "on_epoch_end":
            self._advance_epoch()
        self.position.has_begin_hooks_run = not operation.endswith("_end")

    def rewind_inputs(self, initial_data_state: Any) -> None:
        """Resets the shuffle counters and the random state of the inputs to `initial_data_state`.

        This undoes all reads since the run began, and any reads before `fit` that differ from those
        of the original session.
        """
        self.position.initial_data_state = initial_data_state
        for fit_input, (counts, random_state) in zip(
            self._inputs, initial_data_state, strict=False
        ):
            counters = fit_input.shuffle_counters if counts else []  # Finding them is slow.
            for counter, count in zip(counters, counts, strict=False):
                counter.set_count(count)
            set_random_state(random_state, fit_input)

    def fast_forward(self, random_state: dict[str, Any]) -> None:
        """Advances unread iterators to `position`, at which `random_state` was saved."""
        fit, position = self.fit, self.position
        fit.model.stop_training, self._resumed_executions = position.stopped, None
        self.rewind_inputs(position.initial_data_state)
        with FastForwarder(
            fit,
            self.train_input,
            self.validation_input,
            position,
            random_state,
            on_epoch_begin=self.loader_state.replay_epoch_begin,
        ) as forwarder:
            forwarder.replay_finished_epochs()
            if position.execution_count:
                fit.epoch_iterator.begin_epoch(position.epoch)
                self._resumed_executions = forwarder.replay_current_epoch()
            self.loader_state.finish_resume(position.epoch, not position.execution_count)
            forwarder.finish_resume()
        fit.sync_state()


def release_iterators(error: BaseException) -> None:
    """Clears the loop's frames in the traceback of `error`, which refer to the data iterator.

    The traceback of an uncaught error lives until the interpreter exits, and a TensorFlow iterator
    that is destroyed then waits forever for its Python generator.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is globals():
            frame.clear()
