"""Resumes or forks a stored run: chooses its checkpoint, restores it, and checks the result."""

import contextlib
import traceback

from tpukit.checkpoint import policy
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs import run_directory
from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.console import log_info, log_warning
from tpukit.errors import CheckpointError, RunMismatchError
from tpukit.fingerprint import comparison, migration
from tpukit.fingerprint.callback_graphs import find_running_callback
from tpukit.fingerprint.selection_policy import format_new_name
from tpukit.training import restore, resume, run_comparison
from tpukit.training.run_opening import OpenedRuns
from tpukit.training.run_selection import has_finite_checkpoint
from tpukit.training.saver import TrainingStateSaver
from tpukit.training.state import variables


class RunResumption:
    """Continues the `fit` call of `saver` from a checkpoint of `source`, which is in `runs`."""

    def __init__(self, source: RunDirectory, runs: OpenedRuns, saver: TrainingStateSaver) -> None:
        self._source, self._runs, self._saver = source, runs, saver
        self._fingerprinter, self._fit = saver.fingerprinter, saver.loop.fit
        self._is_fork = source.storage.url != runs.run.storage.url
        self._saved_fingerprint = migration.read_fingerprint(source.record)
        self._differences, self._uncompared = run_comparison.compare_fingerprint(
            source, saver.fingerprinter
        )
        self._output_changes = run_comparison.compare_outputs(source, saver.fingerprinter)

    def resume_run(self, checksums: dict[str, str]) -> None:
        """Restores the run. `checksums` has the known checksums of the model's weights, by name."""
        self._fingerprinter.freeze_initial_values()
        if self._is_fork and comparison.TRAIN_STEP in self._differences:
            self._fit.build_variables()
            restore.check_weight_order(self._fit.model, self._source)
        checkpoint = self._restore_checkpoint(checksums)
        self._check_layer_order()
        if not self._is_fork:
            self._reject_edited_stop(checkpoint)
            # Files that have appeared beside the data stay out of the run's fingerprint.
            for name, data in self._fingerprinter.list_file_inputs().items():
                data.drop_new_file_fields(self._saved_fingerprint.get(name, data.section))
        if self._differences.keys() <= {comparison.STOPPING}:
            self._prepare_verification(checkpoint)
        self._report_resume(checkpoint)

    def _restore_checkpoint(self, checksums: dict[str, str]) -> Checkpoint:
        """Restores and returns the newest valid checkpoint that `_is_restorable` accepts."""
        store = self._source.store
        context = resume.ResumeContext(
            self._differences,
            self._saved_fingerprint,
            self._is_fork,
            store,
            self._output_changes.saved_keys,
            self._is_last_trained,
        )
        variables_by_name = self._saver.variable_state.get_variables_by_name()
        get_live_array = variables.make_in_memory_lookup(variables_by_name, checksums)
        will_run_traced_step = not (self._is_fork or self._source.is_finished)
        try:
            with contextlib.ExitStack() as stack:
                with (
                    self._fit.compile_in_background()
                    if will_run_traced_step
                    else contextlib.nullcontext()
                ):
                    checkpoint, arrays = stack.enter_context(
                        store.load(self._is_restorable, get_live_array)
                    )
                resume.restore_checkpoint(self._saver, checkpoint, arrays, context)
        except CheckpointError as error:
            # The store reports any `OSError` as a failed read, even one raised by a repeated hook.
            if cause := error.__cause__:
                frames = (frame for frame, _ in traceback.walk_tb(cause.__traceback__))
                if find_running_callback(frames, self._fingerprinter.callbacks):
                    raise cause from None
            raise
        return checkpoint

    def _is_restorable(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.kind == "final":  # It has only weights.
            return False
        if not self._is_fork:
            return run_comparison.is_exact(checkpoint, self._source, self._fingerprinter)
        if self._saver.options.resume == "best" and (
            best := policy.find_best_checkpoint(self._source.checkpoints)
        ):
            return checkpoint.sequence == best.sequence
        return checkpoint.finite or not has_finite_checkpoint(self._source)

    def _is_last_trained(self) -> bool:
        """Returns whether no other run in the directory has trained since the resumed run."""
        last_trained = run_directory.find_last_trained_run(self._runs.known_runs)
        return last_trained is None or last_trained.name == self._runs.run.name

    def _check_layer_order(self) -> None:
        """Raises `RunMismatchError` if layers are swapped, which equal traces rule out."""
        name = comparison.TRAIN_STEP
        saved_trace = self._saved_fingerprint.get(name, comparison.FingerprintSection()).trace
        if not saved_trace or saved_trace != self._fingerprinter.fingerprint[name].trace:
            restore.check_resumed_weight_order(self._fit.model, self._source)

    def _reject_edited_stop(self, checkpoint: Checkpoint) -> None:
        """Raises `RunMismatchError` if an edited callback has stopped training at `checkpoint`."""
        is_stop_edited = comparison.STOPPING in self._differences
        saver, run_id = self._saver, self._source.name
        if is_stop_edited and saver.hook_recorder.is_stopped and saver.options.resume is True:
            raise RunMismatchError(
                f"An edited callback also stops at step {checkpoint.step}, where {run_id} "
                "stopped, so it might have stopped earlier. The model now has that run's weights.\n"
                "To train again, create the model again and pass "
                f"{format_new_name(self._runs.known_runs)}. "
                f'To keep these weights, pass name="{run_id}", resume="latest".'
            )

    def _prepare_verification(self, checkpoint: Checkpoint) -> None:
        """Has the first steps compared with those that followed `checkpoint`."""
        name, pipeline = comparison.INITIAL_VALUES, self._saver.loop.train_input.pipeline
        saved, current = self._saved_fingerprint.get(name), self._fingerprinter.fingerprint[name]
        is_deterministic = (
            self._fingerprinter.seed is not None
            and saved is not None
            and saved.conditions == current.conditions
            and not (pipeline and pipeline.is_nondeterministic)
        )
        self._saver.verifier.load_expected_losses(self._source.store, checkpoint, is_deterministic)

    def _report_resume(self, checkpoint: Checkpoint) -> None:
        """Logs that `checkpoint` was restored, and what could not be compared or restored."""
        source, position = self._source, self._saver.loop.position
        is_stopped = self._saver.hook_recorder.is_stopped or position.stopped
        is_finished = is_stopped or position.epoch >= self._fit.epochs
        if self._uncompared and not self._differences:
            log = log_warning if is_finished else log_info
            uncompared = "; ".join(self._uncompared)
            log(f"Nothing differs from {source.name}. Couldn't check: {uncompared}.")
        if is_finished:
            log_info(
                f"This run has already finished, so it was restored from {source.storage.url}. "
                f"To train it again, pass {format_new_name(self._runs.known_runs)}."
            )
        else:
            log_info(f"Resuming at step {checkpoint.step}, in epoch {(checkpoint.epoch or 0) + 1}.")
        if checkpoint.step and (lines := self._output_changes.edits + self._output_changes.doubts):
            heading = f"These callbacks have not seen steps 1 to {checkpoint.step} as they are now:"
            log_warning(comparison.format_list(heading, lines))
        if not checkpoint.finite:
            log_warning(
                f"The checkpoint at step {checkpoint.step} contains NaN or infinity. "
                "tpukit.list_checkpoints shows earlier ones."
            )
