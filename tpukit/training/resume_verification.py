"""Checks a resume against the losses that the interrupted run computed after its checkpoint."""

import math
from typing import Any

from tpukit.checkpoint.format import manifest
from tpukit.checkpoint.format.manifest import Checkpoint, CorruptCheckpointError
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore
from tpukit.checkpoint.writer.async_writer import AsyncWriter
from tpukit.compat import models
from tpukit.compat.keras.fit import FitAdapter, Logs
from tpukit.console import log_info, log_warning, logger
from tpukit.training.state.run_history import RunHistory, extract_scalar_metrics

STEP_COUNT = 2  # The second loss depends on the optimizer's state.
GPU_TOLERANCE, TOLERANCE = 1e-3, 1e-6  # A GPU's reductions are not deterministic.


class ResumeVerifier:
    """Has `writer` store the losses after each save, and compares them after a resume."""

    def __init__(
        self, fit: FitAdapter, writer: AsyncWriter | None, run_history: RunHistory
    ) -> None:
        self._fit, self._writer, self._run_history = fit, writer, run_history
        self._logs_after_save: list[Logs] | None = None
        self._expected_losses: list[dict[str, str]] = []
        self._step, self._is_deterministic = 0, False  # of the checkpoint that was restored
        self._tolerance = TOLERANCE

    def record_save(self) -> None:
        """Starts collecting the losses that follow a save."""
        self._logs_after_save = []

    def load_expected_losses(
        self, store: CheckpointStore, checkpoint: Checkpoint, is_deterministic: bool
    ) -> None:
        """Reads what followed `checkpoint`. A difference is reported only if `is_deterministic`."""
        name = manifest.format_sidecar_name(checkpoint.sequence)
        try:
            fields = manifest.read_json(store.storage, name)
            self._expected_losses = [dict(losses) for losses in fields["losses"]]
        except (OSError, CorruptCheckpointError, LookupError, TypeError, ValueError) as error:
            logger.debug("No losses were stored after step %d", checkpoint.step, exc_info=error)
        self._step, self._is_deterministic = checkpoint.step, is_deterministic
        # This is read now, since on JAX the variables have no values between steps.
        self._tolerance = GPU_TOLERANCE if models.is_on_gpu(self._fit.model) else TOLERANCE

    def discard_losses(self) -> None:
        """Discards the recorded and expected losses, since a worker failure repeats the steps."""
        self._logs_after_save, self._expected_losses = None, []

    def record_step(self, logs: Logs) -> None:
        """Takes the `logs` of the step that has just run."""
        if self._expected_losses:
            self._compare_losses(self._expected_losses.pop(0), self._read_losses(logs))
        if self._logs_after_save is not None:
            self._logs_after_save.append(dict(logs))
            if len(self._logs_after_save) == STEP_COUNT:
                losses = list(map(self._read_losses, self._logs_after_save))
                self._logs_after_save = None
                if self._writer:
                    self._writer.write_sidecar({"losses": losses})

    def _read_losses(self, logs: Logs) -> dict[str, str]:
        """Returns the losses in `logs`, or else all its numbers, as strings (JSON has no NaN)."""
        numbers = extract_scalar_metrics(self._fit.to_python_values(logs))
        names = [name for name in numbers if "loss" in name] or numbers
        return {name: repr(numbers[name]) for name in names}

    def _compare_losses(self, expected: dict[str, Any], actual: dict[str, str]) -> None:
        differences = [
            f"{name} is {value}, and was {expected[name]}"
            for name, value in actual.items()
            if expected.get(name, value) != value
            and not math.isclose(float(value), float(expected[name]), rel_tol=self._tolerance)
        ]
        if differences:
            if self._is_deterministic:
                self._run_history.record_event("inexact_resumes", self._step)
                log_warning(
                    f"The resume at step {self._step} is not exact: in step "
                    f"{STEP_COUNT - len(self._expected_losses)} after it, {'; '.join(differences)}."
                    "\nTraining continues, but will end with other weights than an uninterrupted "
                    "run. Some state is outside the checkpoint, or the run is not deterministic."
                )
            self._expected_losses = []
        elif not self._expected_losses:
            log_info(
                f"The resume was checked: its first {STEP_COUNT} steps repeat the "
                "interrupted run's losses."
            )
