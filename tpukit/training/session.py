"""Runs one `fit` call under `SafeCheckpoint`, from selecting the run to the last save."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from tpukit.checkpoint.runs.default_directory import get_resume_hint
from tpukit.checkpoint.writer.async_writer import AsyncWriter
from tpukit.compat import models, runtime
from tpukit.compat.jax.multihost import JaxProcessGroup
from tpukit.compat.keras import worker_pools
from tpukit.compat.keras.fit import FitAdapter, Logs
from tpukit.console import log_warning
from tpukit.fingerprint.fingerprinter import RunFingerprinter
from tpukit.fingerprint.process_state import process_state
from tpukit.signals import DeferredSignalHandler
from tpukit.training import (
    failed_hooks,
    model_config,
    partial_training,
    run_opening,
    time_limit,
)
from tpukit.training.callback_dispatcher import CallbackDispatcher
from tpukit.training.data.inputs import FitInput
from tpukit.training.data.loader_state import LoaderState
from tpukit.training.finalization import finalize_training
from tpukit.training.hook_calls import HookRecorder
from tpukit.training.interruption import (
    discard_interruption,
    record_interruption,
    rewind_interrupted_fit,
)
from tpukit.training.loop import TrainingLoop, release_iterators
from tpukit.training.monitor import Monitor
from tpukit.training.options import DEFAULT_KEEP, SafeCheckpointOptions
from tpukit.training.run_resumption import RunResumption
from tpukit.training.saver import TrainingStateSaver
from tpukit.training.state import variables
from tpukit.training.state.objects import ObjectState
from tpukit.training.validation_interrupt import ValidationInterruptHandler


class TrainingSession:
    """Coordinates the training loop, the saver and the run directory for one `fit` call.

    The constructor performs every check that is possible before training, and modifies no weights.
    """

    def __init__(
        self, fit: FitAdapter, callbacks: list[Any], options: SafeCheckpointOptions
    ) -> None:
        self.fit, self.options = fit, options
        self.process_group = JaxProcessGroup()
        self.is_paused = self._has_run_first_step = False
        self._is_stop_provisional = False  # whether the next process evaluates the stop again
        self._supervisor: Any = None  # the `RecoverySupervisor`, if workers are remote
        self._identity: dict[str, str] = {}
        self._identity_version: Any = None
        monitor = Monitor(fit, options.monitor, options.mode)

        # A cell that is run again after Ctrl-C must get the fingerprint of its first attempt.
        interruption = rewind_interrupted_fit(fit.model) if options.resume else None
        list_variables = functools.partial(variables.list_fit_variables, fit)
        self.fingerprinter = RunFingerprinter(
            fit, callbacks, list_variables, process_state.trained_layers
        )
        if interruption:
            interruption.rewind_fingerprint(self.fingerprinter)
        object_state, loader_state = self._create_object_state(inputs := FitInput.from_fit(fit))
        hook_recorder = HookRecorder(self.fingerprinter.callbacks, object_state, fit.model)
        dispatcher = CallbackDispatcher(fit, self.fingerprinter.callbacks, hook_recorder)
        self.loop = TrainingLoop(fit, dispatcher, *inputs, loader_state)
        if interruption and not interruption.has_trained:
            self.loop.rewind_inputs(interruption.initial_data_state)

        self._runs = run_opening.open_runs(
            self.fingerprinter, options, self.process_group, interruption
        )
        self.run, source = self._runs.run, self._runs.source
        if source:  # Tracing may create variables, which the saver and the restore need.
            self.fingerprinter.trace_signature(source.record.fingerprint.get("signature"))
        self._record = self.run.record  # read now, since the storage may be down at the first save
        self.writer = AsyncWriter(
            self.run.store,
            options.keep or DEFAULT_KEEP,
            should_copy_all_arrays=bool(runtime.get_worker_addresses()),
        )
        self.saver = TrainingStateSaver(
            self.loop,
            self.fingerprinter,
            object_state,
            hook_recorder,
            self.writer,
            options,
            self.process_group,
            monitor,
            self._get_identity,
        )
        self.signal_handler = DeferredSignalHandler(lambda: bool(source or self.saver.save_count))
        self.validation_handler = ValidationInterruptHandler(self.saver, self.signal_handler)

    def _create_object_state(
        self, inputs: tuple[FitInput, FitInput | None]
    ) -> tuple[ObjectState, LoaderState]:
        """Returns the state of all object graphs, and the part that the loaders of `inputs` own."""
        fingerprinter = self.fingerprinter
        # The loaders come first, since they own any state that they share with a callback.
        graphs = {
            f"{name}{index}": graph
            for name, data in fingerprinter.inputs.items()
            for index, graph in enumerate(data.graphs)
        }
        loader_keys = list(graphs)
        graphs |= {"model": fingerprinter.model.graph, "metrics": fingerprinter.metrics_graph}
        graphs |= {entry.key: entry.graph for entry in fingerprinter.callbacks}
        modifying_keys = [entry.key for entry in fingerprinter.modifying_callbacks]
        object_state = ObjectState(
            graphs, [*loader_keys, "model", *modifying_keys], self._list_log_keys
        )
        user_callbacks = [e for e in fingerprinter.modifying_callbacks if e.is_user_code]
        return object_state, LoaderState(object_state, loader_keys, inputs[0], user_callbacks)

    def _list_log_keys(self) -> set[str]:
        callbacks = (entry.callback for entry in self.fingerprinter.callbacks)
        histories = (c.history for c in callbacks if models.is_framework_instance(c, "History"))
        return set(self.loop.position.logs).union(*histories)

    def _get_identity(self) -> dict[str, str]:
        """Returns the run's record, with what training has added to the fingerprint."""
        for data in self.fingerprinter.list_file_inputs().values():
            data.update_file_fields()
        # Encoding the record is slow for a large model, so it is repeated only after a change.
        version = self._has_run_first_step, self.fingerprinter.count_entries()
        if version != self._identity_version:
            record = run_opening.create_record(
                self._record, self.fingerprinter, self._runs.known_runs
            )
            self._identity, self._identity_version = record.to_identity(), version
        return self._identity

    def run_training(self) -> None:
        """Trains from the run's latest checkpoint, if any, until training ends or pauses."""
        process_state.opened_urls.add(self.run.storage.url)
        with (
            self.signal_handler.raise_signal_on_exit(),
            self.run.store.acquire_write_lock(),
            worker_pools.replace_pools(self.fit.enqueuer_module),
            self.saver.outputs.monitor_writes(),
        ):
            self._train_and_flush()
        self.saver.log_summary()

    @contextlib.contextmanager
    def record_outcome(self) -> Iterator[None]:
        """Records on exit whether the next `fit` call on the model is a rerun or another run.

        The context must enclose `run_training`, and all later work that Ctrl-C could interrupt.
        """
        try:
            yield
            if self.is_paused:
                process_state.record_pause(self.fit.model)
                self._record_interruption()
            else:
                self._record_completion()
        except BaseException as error:
            release_iterators(error)
            self._record_interruption()
            raise

    def _record_completion(self) -> None:
        """Records in this process that the run has finished, so that a later `fit` is another."""
        model, url = self.fit.model, self.run.storage.url
        self.fingerprinter.stop_monitoring_files()
        self.fit.close_iterators()
        process_state.record_training(self.run.name, model)
        partial_training.record_reason(model, "")
        if not self._is_stop_provisional and self.process_group.process_index == 0:
            process_state.runs_to_close.append(self.run)
        discard_interruption(model)
        process_state.record_finished_run(url, self.fingerprinter.fingerprint, model)

    def _train_and_flush(self) -> None:
        """Resumes, trains and closes the writer, with failure recovery if workers are remote."""
        try:
            checksums = self.saver.record_baseline()
            if source := self._runs.source:
                RunResumption(source, self._runs, self.saver).resume_run(checksums)
                self._is_stop_provisional = self.saver.hook_recorder.is_stopped
            if runtime.get_worker_addresses():
                from tpukit.remote.supervisor import RecoverySupervisor

                self._supervisor = RecoverySupervisor(self.loop, self.saver, self.signal_handler)
                self._supervisor.run_with_recovery(self._run_training_loop)
            else:
                self._run_training_loop()
        except BaseException as error:
            try:
                with self.signal_handler.defer_signals():
                    if isinstance(error, Exception) and self._is_state_readable():
                        failed_hooks.save_after_error(error, self.saver, self.validation_handler)
                    self.writer.close(prune=False)
            except Exception as save_error:  # must not mask the error that ended training
                log_warning(str(save_error))
            raise
        with self.signal_handler.defer_signals(), self.saver.measure_blocking_time():
            is_over = not (self.is_paused or self._is_stop_provisional)
            has_default_retention = self.options.directory is None and self.options.keep is None
            # Keep two checkpoints, because Drive may not have uploaded the last one yet. A later
            # process deletes the older one.
            self.writer.close(keep=2 if is_over and has_default_retention else None)

    def _is_state_readable(self) -> bool:
        """Returns False if reading could block forever, since a host or worker may have failed."""
        has_lost_worker = self._supervisor and self._supervisor.has_lost_worker
        return self.process_group.process_count == 1 and not has_lost_worker

    def _run_training_loop(self) -> None:
        """Trains from the current position, then saves the end of training or the pause."""
        with self.signal_handler.defer_signals():
            try:
                self.loop.run_epochs(self)
            except time_limit.TrainingPaused:
                return self._pause_training()
            if not self._has_run_first_step:  # A restored run had no step left.
                self._record_first_step()
            if not self._is_stop_provisional:
                self.saver.save("finished")
            self.saver.outputs.check_unrestored()
            return finalize_training(self.saver, self.run)

    def run_step(self, iterator: Any) -> Logs:
        """Runs one step on `iterator`, and completes the fingerprint if it is the first."""
        run_fn = (
            self._supervisor.run_train_step if self._supervisor else self.fit.run_train_function
        )
        is_first_step = not self._has_run_first_step
        with (
            self.fingerprinter.record_first_trace() if is_first_step else contextlib.nullcontext(),
            self.saver.trace_state.apply_to_step(self.loop.position.epoch),
        ):
            logs = run_fn(iterator)
        if is_first_step:
            self._record_first_step()
        self.saver.verifier.record_step(logs)
        self.saver.run_history.record_batch(
            self.loop.position.step + self.fit.steps_per_execution, logs
        )
        return logs

    def run_validation(self, epoch: int) -> Logs:
        """Runs the validation of `epoch`, with the Python values that its step was traced with."""
        with self.saver.trace_state.apply_to_step(epoch):
            return self.validation_handler.run_validation(epoch)

    def handle_boundary(self, has_epoch_ended: bool, is_last_step: bool = False) -> None:
        """Saves if a save is due, and handles a signal or `max_time`."""
        is_pausing = time_limit.is_time_limit_reached(self.options.max_time)
        is_stopping = is_pausing or self.signal_handler.pending_signal is not None
        if not self.saver.save_if_due(has_epoch_ended, is_stopping):
            self.validation_handler.prepare_save_if_needed(is_last_step)
            return
        is_pausing = any(self.process_group.all_gather("pause", is_pausing))
        self.saver.save("progress", "pause" if is_pausing else "interrupt")
        if is_pausing:
            self.writer.flush()
            raise time_limit.TrainingPaused
        self.saver.flush_and_log_save(self.loop.position.step)
        self.signal_handler.raise_pending_signal()

    def handle_stop(self) -> None:
        """Saves where one of the user's callbacks stopped, so that a resume calls it again."""
        has_epochs_left = self.loop.position.epoch < self.fit.epochs
        if (
            self.saver.hook_recorder.is_provisional()
            and has_epochs_left
            and not self._is_stop_provisional
        ):
            self._is_stop_provisional = True
            self.saver.save("progress", "callback")

    def _pause_training(self) -> None:
        """Ends a paused `fit` call, leaving the model as it was saved.

        The weights are neither replaced by their moving average nor reset to the best weights.
        """
        position, self.is_paused = self.loop.position, True
        self.fit.sync_state()
        self.loop.dispatcher.dispatch_train_end(position.logs, is_paused=True)
        log_warning(
            f"Paused at step {position.step}, in epoch {position.epoch + 1} of {self.fit.epochs}, "
            f"so the model is only partly trained. {get_resume_hint()}"
        )

    def _record_first_step(self) -> None:
        """Completes the run fingerprint, writes the model config, and warns of untracked RNG state.

        Only after the first step is every layer built and the train function traced.
        """
        self._has_run_first_step = True
        self.fingerprinter.freeze_initial_values()
        self.fit.sync_state()
        # Everything so far, such as compiling, is repeated by each process.
        self.saver.run_history.record_setup(self.saver.run_history.elapsed_seconds)
        if self.process_group.process_index == 0:
            model_config.write_model_config(self.fit.model, self.run.store)
        if self.fingerprinter.seed is not None and (
            random_ops := self.fit.find_untracked_random_ops()
        ):
            log_warning(
                f"The model uses {', '.join(sorted(random_ops))}, whose state TensorFlow can't "
                "save, so a resumed run samples different random numbers than an uninterrupted "
                "run. For an exact resume, use keras.random with a SeedGenerator, or a "
                "tf.random.Generator."
            )

    def _record_interruption(self) -> None:
        """Leaves on the model what a rerun of this `fit` call in the same process needs."""
        self.fingerprinter.stop_monitoring_files()
        if step := self.loop.position.step:
            process_state.record_training(self.run.name, self.fit.model)
        ending = "paused" if self.is_paused else "was interrupted"
        partial_training.record_reason(self.fit.model, f"{self.run.name} {ending} at step {step}")
        if self._is_state_readable():
            record_interruption(self.saver)
