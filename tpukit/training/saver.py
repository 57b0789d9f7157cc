"""Collects the state of a `fit` call for the checkpoint writer."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tpukit.checkpoint.format import tree
from tpukit.checkpoint.format.arrays import LazyArrays
from tpukit.checkpoint.format.manifest import Checkpoint, CheckpointKind
from tpukit.checkpoint.store.multihost import ProcessGroup
from tpukit.checkpoint.writer.async_writer import AsyncWriter
from tpukit.checkpoint.writer.change_detection import compute_fingerprints
from tpukit.console import format_count, format_duration, log_info
from tpukit.fingerprint.fingerprinter import RunFingerprinter
from tpukit.hashing import hash_value
from tpukit.training import architecture
from tpukit.training.data.position import get_random_state
from tpukit.training.hook_calls import HookCall, HookRecorder
from tpukit.training.loop import TrainingLoop
from tpukit.training.monitor import Monitor
from tpukit.training.options import SafeCheckpointOptions
from tpukit.training.resume_verification import ResumeVerifier
from tpukit.training.save_scheduler import SaveScheduler
from tpukit.training.state import variables
from tpukit.training.state.callbacks import CallbackStates
from tpukit.training.state.objects import ObjectState
from tpukit.training.state.outputs import CallbackOutputs
from tpukit.training.state.run_history import RunHistory, extract_scalar_metrics
from tpukit.training.state.trace_state import TraceState


@dataclasses.dataclass(eq=False)
class TrainingStateSaver:
    """Collects the state of `loop` for `writer`. `resume` restores it into the same components.

    `get_identity` returns the run's record, which each manifest has.
    """

    loop: TrainingLoop
    fingerprinter: RunFingerprinter
    object_state: ObjectState
    hook_recorder: HookRecorder
    writer: AsyncWriter
    options: SafeCheckpointOptions
    process_group: ProcessGroup
    monitor: Monitor
    get_identity: Callable[[], dict[str, str]]

    def __post_init__(self) -> None:
        fit, callbacks = self.loop.fit, self.fingerprinter.callbacks
        is_first_host = self.process_group.process_index == 0
        self.variable_state = variables.VariableState(
            fit, self.process_group.process_index, self.fingerprinter.external_objects
        )
        self.callback_states = CallbackStates(callbacks, self.object_state, ["model", "metrics"])
        self.outputs = CallbackOutputs(
            callbacks if is_first_host else [], self.writer, self.fingerprinter.ignore_output_paths
        )
        # Only the user's callbacks change what a trace reads.
        is_model_modified = any(
            entry.is_user_code for entry in self.fingerprinter.modifying_callbacks
        )
        self._model_nodes = (
            self.object_state.list_reached_nodes("model") if is_model_modified else []
        )
        self.trace_state = TraceState(fit, self.object_state, self._model_nodes)
        self.run_history = RunHistory()
        self.scheduler = SaveScheduler(self.options.save_freq, self.process_group)
        self.verifier = ResumeVerifier(
            fit, self.writer if is_first_host else None, self.run_history
        )
        self.last_checkpoint = Checkpoint(0, kind="start")
        self._resumed_step = 0
        # A checkpoint from before scores had a name is taken to be of the same metric.
        scores = (
            checkpoint.score
            for checkpoint in self.writer.store.list_checkpoints()
            if checkpoint.finite
            and checkpoint.log.get("monitor", self.monitor.settings) == self.monitor.settings
        )
        self._best_score = min((s for s in scores if s is not None), default=math.inf)
        self.save_count, self.blocking_seconds = 0, 0.0  # totals for this `fit` call

    def record_baseline(self) -> dict[str, str]:
        """Has the writer hash the frozen weights before any restore, and returns the checksums."""
        variables_by_name = self.variable_state.get_variables_by_name()
        return self.writer.record_baseline(self.variable_state.get_lazy_arrays(variables_by_name))

    def save_if_due(self, has_epoch_ended: bool, is_stopping: bool) -> bool:
        """Saves if a save is due or the epoch has a new best score.

        Returns whether `is_stopping` is true on any host, in which case the caller must save.
        """
        position = self.loop.position
        is_due, is_stopping = self.scheduler.decide_save_and_stop(
            position.step, has_epoch_ended, is_stopping, self.writer.save_timing
        )
        score = self._record_and_score_epoch() if has_epoch_ended else None
        if not is_stopping and (is_due or (score is not None and score < self._best_score)):
            self.save("progress")
        return is_stopping

    def save(
        self, kind: CheckpointKind, stop_reason: str = "", missed_calls: Sequence[HookCall] = ()
    ) -> None:
        """Saves a checkpoint of `kind`, unless the last one has the same step, epoch and kind.

        A "start" is always saved, since it may have variables that were built after the last one.
        `stop_reason` tells why `fit` ends here: "interrupt", "pause", "error", "callback".
        `missed_calls` are the hook calls that an error has cut off.
        """
        position, last = self.loop.position, self.last_checkpoint
        is_saved = (position.step, position.epoch, kind) == (last.step, last.epoch, last.kind)
        if is_saved and kind != "start":
            return
        self.run_history.record_event("saves", position.step)
        outputs = self.outputs.collect_outputs()
        self.last_checkpoint, arrays, collection_seconds = self._collect_state(
            kind, stop_reason, missed_calls
        )
        with self.measure_blocking_time(collection_seconds):
            self.writer.save(self.last_checkpoint, arrays, collection_seconds, outputs)
        self.save_count += 1
        self.verifier.record_save()
        if (score := self.last_checkpoint.score) is not None:
            self._best_score = min(self._best_score, score)
        self.scheduler.record_save(position.step)

    def flush_and_log_save(self, step: int) -> None:
        """Waits until `step` is stored, and logs how to resume, since `fit` is about to raise."""
        self.writer.flush()
        action = "Run" if self.options.resume else "Replace resume=False with resume=True and run"
        is_recompiled = self.loop.fit.has_recompiled()
        position = "before the model was compiled again" if is_recompiled else "there"
        log_info(f"Saved step {step}. {action} this again to resume from {position}.")

    def log_summary(self) -> None:
        """Logs how long training and saving took, and how much training the resume avoided."""
        elapsed_seconds = self.run_history.elapsed_seconds
        summary = (
            f"Trained {format_count(self.loop.position.step - self._resumed_step, 'step')} in "
            f"{format_duration(elapsed_seconds)}. "
            f"Saving {format_count(self.save_count, 'checkpoint')} "
            f"took {format_duration(self.blocking_seconds)} of that "
            f"({self.blocking_seconds / elapsed_seconds:.1%})."
        )
        if self._resumed_step:
            seconds = self.run_history.previous_sessions_seconds
            duration = f" and {format_duration(seconds)}" if seconds else ""
            summary += f" Resuming spared {format_count(self._resumed_step, 'step')}{duration}."
        log_info(summary)

    @contextlib.contextmanager
    def measure_blocking_time(self, initial_seconds: float = 0) -> Iterator[None]:
        """Adds `initial_seconds` and the duration of the context to `blocking_seconds`."""
        start_time = time.perf_counter() - initial_seconds
        yield
        self.blocking_seconds += time.perf_counter() - start_time

    def prepare_deferred_save(self) -> tuple[int, Callable[[], object]] | None:
        """Returns a step and a function that writes its checkpoint, or None if that is impossible.

        If a save is in progress or the current step is already saved, that save is used instead.
        """
        if self.process_group.process_count > 1:  # all hosts would have to agree on the save
            return None
        if (
            self.writer.save_timing.is_writing
            or self.last_checkpoint.step == self.loop.position.step
        ):
            return self.last_checkpoint.step, self.writer.wait_until_finished
        outputs = self.outputs.collect_outputs()
        pending_checkpoint, arrays, collection_seconds = self._collect_state(
            "progress", "interrupt"
        )
        with self.measure_blocking_time(collection_seconds):
            write_fn = self.writer.prepare_deferred_save(pending_checkpoint, arrays, outputs)
        return (self.loop.position.step, write_fn) if write_fn else None

    def _collect_state(
        self, kind: CheckpointKind, stop_reason: str, missed_calls: Sequence[HookCall] = ()
    ) -> tuple[Checkpoint, LazyArrays, float]:
        """Returns a pending checkpoint of `kind`, its arrays, and the seconds spent collecting."""
        fit, position = self.loop.fit, self.loop.position
        fit.sync_state()
        start_time = time.perf_counter()
        # This overlaps with any steps that are still queued on the accelerator.
        state: dict[str, Any] = {"variables": self.variable_state.get_state()}
        wait_start_time = time.perf_counter()
        fit.flush_async_callbacks()
        self.loop.set_logs(fit.to_python_values(position.logs))
        self.run_history.read_batch_logs(fit.to_python_values)
        start_time += time.perf_counter() - wait_start_time  # queued steps are not save overhead
        is_epoch_boundary, recorder = not position.execution_count, self.loop.train_input.recorder
        state |= {
            "position": position.get_state(),
            "callbacks": self.callback_states.get_state(),
            "loader": recorder and recorder.get_state(),
            "loaders": self.loop.loader_state.get_state(
                position.epoch, is_epoch_boundary, position.pass_epoch is None
            ),
            "trace": self.trace_state.get_state(),
            "stop_calls": list(
                map(tuple, missed_calls or self.hook_recorder.list_stopping_calls())
            ),
            "kernels": fit.get_kernel_rng_state(),
            "random": get_random_state(self.loop.train_input),
        }
        if self.loop.current_operation[0] == "step":  # The failed read has advanced the RNGs.
            state["loader"], state["random"]["failed_read"] = None, True
        variable_arrays = state["variables"].pop("arrays")  # stored under their own names
        tree_structure, state_arrays = tree.flatten_for_manifest(
            state, f"state{self.process_group.process_index or ''}"
        )
        has_epoch_ended = position.finished_epochs and is_epoch_boundary
        score = self._record_and_score_epoch() if has_epoch_ended else None
        # Every value in a checkpoint's log is a list.
        settings: dict[str, list[Any]] = {
            "monitor": self.monitor.settings,
            "epoch_count": [fit.epochs],
            "keep": [self.options.keep] if self.options.keep else [],
            "stop": [stop_reason] if stop_reason else [],
            "recompiled": [True] if fit.has_recompiled() else [],
            "changed_attributes": architecture.list_changed_attributes(self._model_nodes),
        }
        pending_checkpoint = Checkpoint(
            position.step,
            position.epoch,
            extract_scalar_metrics(position.logs),
            kind,
            mid_epoch=bool(position.execution_count),
            score=score,
            identity=self.get_identity(),
            log=self.run_history.get_state() | settings,
            state=tree_structure,
        )
        return pending_checkpoint, variable_arrays | state_arrays, time.perf_counter() - start_time

    def record_restore(
        self, checkpoint: Checkpoint, failure_step: int | None, is_fork: bool
    ) -> None:
        """Continues from `checkpoint`, after a worker failure at `failure_step` if that is given.

        A save is forced at that step, so that a second failure doesn't lose the same progress.
        """
        # A fork has no checkpoint of its own at this position yet.
        self.last_checkpoint = (
            dataclasses.replace(checkpoint, kind="start") if is_fork else checkpoint
        )
        self.scheduler.record_save(checkpoint.step, forced_save_step=failure_step)
        self.verifier.discard_losses()
        if failure_step is None:
            self._resumed_step = checkpoint.step
            self.run_history.set_state(checkpoint.log)
            if checkpoint.kind != "finished":
                is_interrupt = checkpoint.log.get("stop") in (["interrupt"], ["pause"])
                self.run_history.record_resume(checkpoint.step, checkpoint.step, is_interrupt)
        else:
            self.run_history.record_resume(failure_step, checkpoint.step)

    def _get_weight_arrays(self) -> LazyArrays:
        """Returns this host's shards of the model weights."""
        weights_by_name = {
            name: variable
            for name, variable in self.variable_state.get_variables_by_name().items()
            if name.startswith(variables.WEIGHTS_PREFIX)
        }
        return self.variable_state.get_lazy_arrays(weights_by_name)

    def gather_weight_digests(self) -> list[str]:
        """Returns one digest of the weights from each host."""
        digest = hash_value(compute_fingerprints(self._get_weight_arrays()))
        return self.process_group.all_gather("weights", digest)

    def save_final_weights(self) -> None:
        """Saves a "final" checkpoint with only the weights, as `fit` returns them.

        Further training resumes from the preceding checkpoint. The last epoch's metrics are not
        those of these weights, so the checkpoint has the best epoch's if it has its weights.
        """
        epoch, metrics = self.loop.position.epoch, {}
        restoring = [e.callback for e in self.fingerprinter.callbacks if e.restores_best_weights]
        if restoring and (best_epoch := getattr(restoring[-1], "best_epoch", None)) is not None:
            metrics = self.run_history.get_epoch_metrics(epoch - best_epoch)
            epoch = best_epoch + 1
        final_checkpoint = dataclasses.replace(
            self.last_checkpoint,
            epoch=epoch,
            metrics=metrics,
            kind="final",
            score=None,
            state=None,
            outputs=(),
        )
        with self.measure_blocking_time():
            self.writer.save(final_checkpoint, self._get_weight_arrays())

    def _record_and_score_epoch(self) -> float | None:
        """Records the finished epoch, and returns its score (lower is better) or None."""
        position = self.loop.position
        self.run_history.record_epoch(position.step, position.logs)
        return self.monitor.compute_score(position.epoch - 1, position.logs)
