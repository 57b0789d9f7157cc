"""Supervises a `fit` call, and resumes training in process after a remote worker is lost."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tpukit.checkpoint.format import array_conversion
from tpukit.checkpoint.format.arrays import LazyArrays
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.compat import compile_state, models
from tpukit.compat.keras.fit import Logs
from tpukit.compat.tf import remote
from tpukit.console import log_info, log_warning
from tpukit.errors import TpukitError, WorkerError
from tpukit.remote import batch_diagnosis, failure_policy
from tpukit.remote.failure_policy import WorkerFailure
from tpukit.remote.rebuild import WorkerStateRebuilder
from tpukit.signals import DeferredSignalHandler
from tpukit.training import resume
from tpukit.training.loop import TrainingLoop
from tpukit.training.saver import TrainingStateSaver
from tpukit.training.state import variables

QUERY_TIMEOUT_SECONDS = 20
RERUN_HINT = "The checkpoints are intact: restart Python and run this again to resume."


class RecoverySupervisor:
    """Runs `loop`, and after each worker failure either recovers or raises `WorkerError`."""

    def __init__(
        self, loop: TrainingLoop, saver: TrainingStateSaver, signals: DeferredSignalHandler
    ) -> None:
        self.loop, self.saver, self.signals = loop, saver, signals
        self.rebuilder = WorkerStateRebuilder(loop)
        self.failures: list[WorkerFailure] = []
        self.has_lost_worker = False  # from a failure until its recovery is complete
        self._is_built = self._is_in_train_step = False
        # Whether a train step increments an optimizer's iterations. None before the first step.
        self._should_iterations_advance: bool | None = None
        self._is_first_step = True  # of `fit`, or since a recovery
        loop.fit.disable_async_callbacks()

    def run_with_recovery(self, train_fn: Callable[[], None]) -> None:
        """Calls `train_fn` until it returns, restoring a snapshot after each worker failure."""
        restart_count, max_step, failure_time = 0, -1, 0.0
        with remote.enable_fail_fast(), contextlib.ExitStack() as exit_stack:
            exit_stack.callback(self.rebuilder.watchdog.stop)
            self.rebuilder.restart_watchdog()
            if self.saver.writer.store.is_empty():
                self.saver.save("start")
            while True:
                try:
                    if self.has_lost_worker:
                        self._recover_from_failure(failure_time)
                        self.has_lost_worker = False
                    self._build_model()
                    train_fn()
                    # This read fails if the worker is lost, so `fit` returns a usable model.
                    self._read_optimizer_iterations()
                    return
                except TpukitError:
                    raise
                except Exception as error:
                    if not (cause := self._find_worker_loss_cause(error)):
                        remote.clear_error()
                        raise
                    if not self.has_lost_worker:  # Otherwise the recovery itself failed.
                        self.has_lost_worker, failure_time = True, time.monotonic()
                        self._record_failure(cause)
                    failure_step = self.failures[-1].step
                    restart_count = 1 if failure_step > max_step else restart_count + 1
                    max_step = max(failure_step, max_step)
                    self._raise_if_unrecoverable(restart_count, error)

    def _build_model(self) -> None:
        """Creates the variables that the first step would, so that a snapshot includes them."""
        model, get_variables = self.loop.fit.model, self.saver.variable_state.get_variables_by_name
        if not (self._is_built or models.is_built(model)):
            variable_count = len(get_variables())
            # Otherwise a retry would create some optimizer slots twice.
            with models.revert_failed_build(model):
                self.rebuilder.build_model()
                if len(get_variables()) > variable_count:
                    self.saver.save("start")
        self._is_built = True

    def run_train_step(self, iterator: Any) -> Logs:
        """Trains on `iterator` once, and checks the first step of `fit` and of each recovery."""
        previous_iterations = self._read_optimizer_iterations() if self._is_first_step else 0
        self._is_in_train_step = True
        try:
            logs = self.loop.fit.run_train_function(iterator)
        except (StopIteration, tf.errors.OutOfRangeError):
            self._is_in_train_step = False
            raise
        self._is_in_train_step = False
        if self.rebuilder.watchdog.has_exited():
            self.rebuilder.restart_watchdog()
        if self._is_first_step:
            self._check_first_step(
                has_advanced=self._read_optimizer_iterations() > previous_iterations
            )
        return logs

    def _read_optimizer_iterations(self) -> int:
        """Returns the sum of the step counters of all optimizers, read from the worker."""
        optimizers = filter(models.is_optimizer, models.find_components(self.loop.fit.model))
        return sum(
            int(array_conversion.to_host_array(counter))
            for optimizer in optimizers
            for counter in compile_state.get_step_counters(optimizer)
        )

    def _check_first_step(self, has_advanced: bool) -> None:
        """Records `has_advanced` at the first step, and checks it against that after a recovery.

        The first step also traces the train function, which reveals any unrecoverable captures.
        """
        if self._should_iterations_advance is None:
            self._should_iterations_advance = has_advanced
            self.rebuilder.check_step_captures()
        elif self._should_iterations_advance and not has_advanced:
            raise WorkerError(
                f"After worker recovery, a train step did not advance the optimizer.\n{RERUN_HINT}"
            )
        self._is_first_step = False

    def _find_worker_loss_cause(self, error: Exception) -> str:
        """Stops the watchdog, and returns the failure's name, or "" if no worker was lost."""
        if self.rebuilder.watchdog.stop():
            return "health check timed out"
        is_worker_lost = failure_policy.is_worker_lost(
            self.rebuilder.incarnations,
            self.rebuilder.query_workers(QUERY_TIMEOUT_SECONDS),
            str(error) if isinstance(error, tf.errors.OpError) else "",
        )
        return type(error).__name__ if is_worker_lost else ""

    def _record_failure(self, cause: str) -> None:
        """Records the training position at which the worker was lost, and logs it with `cause`."""
        position = self.loop.position
        self.failures.append(
            WorkerFailure(
                position.epoch, position.execution_count, position.step, self._is_in_train_step
            )
        )
        self._is_in_train_step = False
        log_warning(
            f"Lost the worker after step {position.step}, in epoch {position.epoch + 1} ({cause})."
        )

    def _raise_if_unrecoverable(self, restart_count: int, error: Exception) -> None:
        """Raises `WorkerError` from `error` if recovery is impossible or makes no progress.

        `restart_count` is the number of consecutive failures without progress.
        """
        self.signals.raise_pending_signal()
        if resources := self.rebuilder.unrecoverable_resources:
            raise WorkerError(
                f"The worker was lost, and recovery can't rebuild {resources[0]}.\n{RERUN_HINT}"
            ) from error
        if restart_count > self.saver.options.max_restarts:
            raise WorkerError(
                f"The worker was lost {restart_count} times with no progress past step "
                f"{self.failures[-1].step}, which exceeds "
                f"max_restarts={self.saver.options.max_restarts}.\n{RERUN_HINT}"
            ) from error
        if failure_policy.is_repeated_failure(self.failures):
            raise WorkerError(self._diagnose_repeated_failure()) from error

    def _recover_from_failure(self, failure_time: float) -> None:
        """Restores the latest snapshot on a new worker, and logs the time since `failure_time`."""
        failure_step = self.failures[-1].step
        with self._rebuild_and_open_snapshot() as (checkpoint, saved_arrays):
            context = resume.ResumeContext(failure_step=failure_step)
            resume.restore_checkpoint(self.saver, checkpoint, saved_arrays, context)
            self._verify_restored_variables(saved_arrays)
        self._is_first_step = True
        log_info(
            f"Recovered in {time.monotonic() - failure_time:.1f} s. Resuming from step "
            f"{checkpoint.step}, with {failure_step - checkpoint.step} steps lost."
        )

    def _restore_variables(self) -> None:
        """Rebuilds the remote state, and restores only the variables from the latest snapshot."""
        with self._rebuild_and_open_snapshot() as (_, saved_arrays):
            variables.assign_arrays(self.saver.variable_state.get_variables_by_name(), saved_arrays)

    @contextlib.contextmanager
    def _rebuild_and_open_snapshot(self) -> Iterator[tuple[Checkpoint, LazyArrays]]:
        """Rebuilds the remote state, and yields the latest non-final checkpoint and its arrays."""
        with self.saver.object_state.ignore_rebinding("model"):  # Layers get new remote tensors.
            self.rebuilder.reconnect_and_rebuild()
        writer = self.saver.writer
        if writer.snapshot and writer.snapshot[0].kind != "final":
            yield writer.snapshot
            return
        # The worker was lost while the snapshot was being overwritten, or it never fit in memory.
        writer.wait_until_finished()
        with writer.store.load(lambda checkpoint: checkpoint.kind != "final") as stored_snapshot:
            yield stored_snapshot

    def _verify_restored_variables(self, saved_arrays: LazyArrays) -> None:
        """Raises `WorkerError` if a variable on the worker differs from `saved_arrays`."""
        # A prefetching pipeline advances the seeds of its augmentation at any moment.
        variables_by_name = {
            name: variable
            for name, variable in self.saver.variable_state.get_variables_by_name().items()
            if not (name.startswith("external") and "int" in str(variable.dtype))
        }
        current_arrays = variables.make_lazy_arrays(variables_by_name)
        for name in variables.find_differing_arrays(current_arrays, saved_arrays):
            raise WorkerError(
                f"After worker recovery, variable {name} differs from its saved value.\n"
                f"{RERUN_HINT}"
            )

    def _diagnose_repeated_failure(self) -> str:
        """Returns an error message that locates the repeated failure and describes its batch."""
        failure, position = self.failures[-1], copy.deepcopy(self.loop.position)
        prefix = (
            f"The worker crashed {failure_policy.MAX_REPEATED_FAILURES} times "
            f"in epoch {failure.epoch + 1}"
        )
        if not failure.is_in_train_step:
            return (
                f"{prefix} after step {failure.step}, during validation, a save or a callback.\n"
                f"Check the validation data, and the worker's memory. {RERUN_HINT}"
            )
        first_batch_index = failure.execution_count * self.loop.fit.steps_per_execution
        diagnoses: list[tuple[int, list[str]]] = [(first_batch_index, [])]
        with contextlib.suppress(Exception):  # The worker is likely to crash again.
            self._restore_variables()
            self.loop.rewind_inputs(position.initial_data_state)
            for diagnosis in batch_diagnosis.diagnose_batch(self.loop, position):
                diagnoses.append(diagnosis)
        with contextlib.suppress(Exception):  # Leave the model usable if the worker has restarted.
            if None not in self.rebuilder.query_workers(QUERY_TIMEOUT_SECONDS, wait_for_ready=True):
                self._restore_variables()
        batch_index, message_lines = diagnoses[-1]
        step = failure.step + batch_index - first_batch_index + 1
        summary = f"{prefix} at step {step} (batch {batch_index + 1} of that epoch)."
        return "\n  ".join([summary, *message_lines]) + f"\n{batch_diagnosis.LIKELY_CAUSES_HINT}"
