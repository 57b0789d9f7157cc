"""Handles a signal that arrives during a validation too long to wait for."""

import time
from collections.abc import Callable

from tpukit.compat.keras.fit import Logs
from tpukit.signals import DeferredSignalHandler
from tpukit.training.saver import TrainingStateSaver

LONG_VALIDATION_SECONDS = 5


class ValidationInterruptHandler:
    """Copies the state one step before a long validation, and writes the copy on a signal.

    A save in the middle of a validation would not resume exactly.
    """

    def __init__(self, saver: TrainingStateSaver, signal_handler: DeferredSignalHandler) -> None:
        self._saver, self._signal_handler, self._loop = saver, signal_handler, saver.loop
        self._deferred_save: tuple[int, Callable[[], object]] | None = None
        self._training_start_time = time.monotonic()
        self._last_validation_seconds: float | None = None

    def prepare_save_if_needed(self, is_last_step: bool) -> None:
        """Prepares a deferred save if the next step `is_last_step`, and a long validation follows.

        Until a validation has been timed, its duration is estimated as the training time so far.
        """
        self._deferred_save = None
        if is_last_step and self._loop.fit.should_validate(self._loop.position.epoch):
            expected_seconds = (
                self._last_validation_seconds or time.monotonic() - self._training_start_time
            )
            if expected_seconds > LONG_VALIDATION_SECONDS:
                self._deferred_save = self._saver.prepare_deferred_save()

    def run_validation(self, epoch: int) -> Logs:
        """Runs the validation of `epoch`, and checks for a pending signal before each batch."""
        start_time = time.monotonic()
        with self._loop.fit.observe_validation(self._handle_pending_signal):
            logs = self._loop.dispatcher.run_validation(epoch)
        self._deferred_save = None
        if self._last_validation_seconds is None:  # It has compiled the test step.
            self._saver.run_history.record_setup(time.monotonic() - start_time)
        self._last_validation_seconds = time.monotonic() - start_time
        return logs

    def _handle_pending_signal(self) -> None:
        if self._deferred_save and self._signal_handler.pending_signal is not None:
            self.write_deferred_save()
            self._signal_handler.raise_pending_signal()

    def write_deferred_save(self) -> None:
        """Stores the state from before the epoch's last step, if it was copied."""
        if self._deferred_save:
            step, write_fn = self._deferred_save
            write_fn()
            self._saver.flush_and_log_save(step)
            # If the process survives a signal, a later signal must not write again.
            self._deferred_save = step, lambda: None
