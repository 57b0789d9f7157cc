"""Restores a `fit` call from a checkpoint, in a new process or after a worker failure."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tpukit.checkpoint.format import tree
from tpukit.checkpoint.format.arrays import LazyArrays
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore
from tpukit.compat import compile_state, models
from tpukit.compat.keras.callbacks import skip_saved_orbax_steps
from tpukit.console import log_warning
from tpukit.fingerprint import comparison, migration, rows, user_code
from tpukit.fingerprint.comparison import Fields, RunFingerprint
from tpukit.training import stop_conditions
from tpukit.training.hook_calls import HookCall
from tpukit.training.saver import TrainingStateSaver
from tpukit.training.state import variables

_EPOCH_LAYOUT_KEYS = {"batch_size", "steps_per_epoch", "steps_per_execution"}


@dataclasses.dataclass(frozen=True)
class ResumeContext:
    """Describes how the `fit` call differs from the one that saved the checkpoint.

    Attributes:
        differences: The differing fields by section, of which only a fork has any that matter.
        saved_fingerprint: The fingerprint of the run that saved the checkpoint.
        is_fork: Whether the user asked to continue despite edits.
        store: The store that has the checkpoint, unless this process saved it.
        saved_callback_keys: The key that each callback has in the checkpoint, by current key.
        is_last_trained: Returns whether no other run has trained since the checkpoint's.
        failure_step: The step at which a worker failed, if this process saved the checkpoint.
    """

    differences: dict[str, Fields] = dataclasses.field(default_factory=dict)
    saved_fingerprint: RunFingerprint = dataclasses.field(default_factory=dict)
    is_fork: bool = False
    store: CheckpointStore | None = None
    saved_callback_keys: dict[str, str] = dataclasses.field(default_factory=dict)
    is_last_trained: Callable[[], bool] = lambda: True
    failure_step: int | None = None


def restore_checkpoint(
    saver: TrainingStateSaver, checkpoint: Checkpoint, arrays: LazyArrays, context: ResumeContext
) -> None:
    """Restores everything that `saver` saves from `checkpoint` and its `arrays`."""
    resume = _Resume(saver, checkpoint, arrays, context)
    resume.restore_position()
    resume.restore_model_objects()
    resume.restore_variables()
    resume.restore_callbacks()
    resume.restore_kernel_rngs()
    resume.restore_outputs()
    resume.replay_begin_hooks()
    resume.rewind_logs()
    resume.adapt_position_to_edits()
    resume.fast_forward_data()
    resume.restore_trace_state()
    resume.repeat_hook_calls()
    resume.reset_metrics_for_next_epoch()
    saver.record_restore(checkpoint, context.failure_step, context.is_fork)


class _Resume:
    """Holds the steps of one resume, which read what `TrainingStateSaver._collect_state` wrote."""

    def __init__(
        self,
        saver: TrainingStateSaver,
        checkpoint: Checkpoint,
        arrays: LazyArrays,
        context: ResumeContext,
    ) -> None:
        self._saver, self._checkpoint, self._context = saver, checkpoint, context
        self._loop, self._fit, self._fingerprinter = saver.loop, saver.loop.fit, saver.fingerprinter
        # Each host that saved has its own tree structure.
        structures = checkpoint.state.get("list", [checkpoint.state])
        structure = structures[saver.process_group.process_index % len(structures)]
        self._state = tree.unflatten(structure, arrays, copy_arrays=True)
        self._variables = self._state.get("variables", {}) | {"arrays": arrays}
        self._trace_state = self._state.get("trace") or {"objects": None, "recompiled": False}
        # If a callback compiled the model again, the saved optimizer may have other variables.
        self._was_recompiled = self._trace_state["recompiled"] or checkpoint.log.get("recompiled")
        self._calls = [HookCall(*call) for call in self._state.get("stop_calls", [])]
        changed_settings = context.differences.get(comparison.SETTINGS, {})
        self._variable_options = variables.RestoreOptions(
            keeps_learning_rates="learning_rate" in changed_settings
            or comparison.CALLBACKS in context.differences,
            requires_optimizer=not (context.is_fork or self._was_recompiled),
        )

    def restore_position(self) -> None:
        self._loop.position.set_state(self._state["position"])

    def restore_model_objects(self) -> None:
        """Restores the layers' Python state first, since it decides which weights are trained."""
        self._saver.callback_states.set_state(self._state["callbacks"], [], self._context.is_fork)
        if self._was_recompiled and self._context.failure_step is None:
            self._fit.replace_optimizer()

    def restore_variables(self) -> None:
        self._saver.variable_state.set_state(self._variables, self._variable_options)

    def restore_callbacks(self) -> None:
        # After a worker failure, a read-only callback doesn't see the repeated steps again.
        keys = [
            entry.key
            for entry in self._fingerprinter.callbacks
            if self._context.failure_step is None or entry.is_rolled_back
        ]
        self._saver.callback_states.set_state(self._state["callbacks"], keys, self._context.is_fork)

    def restore_kernel_rngs(self) -> None:
        self._fit.set_kernel_rng_state(self._state["kernels"])

    def restore_outputs(self) -> None:
        """Writes back the callbacks' files. After a worker failure, they are still there."""
        outputs, context = self._saver.outputs, self._context
        if context.store:
            outputs.restore_outputs(self._checkpoint, context.store, context.saved_callback_keys)
        for entry in self._fingerprinter.callbacks:
            saved_files = self._state.get("files", {}).get(entry.key, [])
            for path, data in migration.list_model_checkpoint_files(entry.callback, saved_files):
                outputs.restore_file(entry.key, path, data)

    def rewind_logs(self) -> None:
        """Prepares Keras's loggers for the steps that are repeated."""
        context = self._context
        # In its first epoch, a run can't tell its rows from those of a run that began later.
        epoch = next(
            (c.index for c in self._calls if c.hook == "on_epoch_end"), self._loop.position.epoch
        )
        for csv_log in self._saver.callback_states.list_csv_logs():
            owns_later_rows = epoch > self._fit.initial_epoch and context.is_last_trained()
            csv_log.rewind_file(epoch, owns_later_rows or not context.store)
        for entry in self._fingerprinter.callbacks:
            is_orbax = models.is_framework_instance(entry.callback, "OrbaxCheckpoint")
            if is_orbax and not skip_saved_orbax_steps(entry.callback):
                log_warning(
                    f"OrbaxCheckpoint has no step in {entry.callback.directory}. A resume doesn't "
                    "restore its directory, so any steps that it had saved are missing."
                )

    def replay_begin_hooks(self) -> None:
        """Calls the begin hooks whose end hooks are to come, since callbacks set up there.

        The hooks already ran before the checkpoint, so their changes to saved state are reverted.
        """
        position, fit, entries = self._loop.position, self._fit, self._fingerprinter.callbacks
        # `has_begin_hooks_run` is set if an exception came between the begin hooks and the step.
        is_batch_begun = bool(position.execution_count and position.has_begin_hooks_run)
        batch = (position.execution_count - (not is_batch_begun)) * fit.steps_per_execution
        # The end hooks that `repeat_hook_calls` is going to call, by callback key.
        calls = {call.callback_key: call for call in self._calls if call.hook.endswith("_end")}
        if is_epoch_begun := position.execution_count or position.has_begin_hooks_run:
            self._loop.dispatcher.dispatch_epoch_begin(position.epoch)
        elif not calls:
            return
        if is_batch_begun:
            self._loop.dispatcher.dispatch_batch_begin(position.epoch, batch)
        for entry in (entry for entry in entries if entry.key in calls):
            if is_epoch_begun:
                entry.callback.on_train_batch_begin(batch, {})
            else:
                entry.callback.on_epoch_begin(calls[entry.key].index, {})
        hooks = ["on_epoch_begin"]
        if is_batch_begun or (calls and is_epoch_begun):
            hooks += ["on_batch_begin", "on_train_batch_begin"]
        self.restore_callbacks()
        if self._saver.outputs.has_new_writes():
            self.restore_outputs()
        callbacks = [entry.callback for entry in entries if entry.modifies_training]
        has_custom_hook = any(_is_custom_hook(getattr(c, h)) for c in callbacks for h in hooks)
        if has_custom_hook or any(
            models.is_framework_instance(c, "LearningRateScheduler") for c in callbacks
        ):
            self._restore_changed_variables(only_scalars=not has_custom_hook)

    def _restore_changed_variables(self, only_scalars: bool) -> None:
        self._saver.variable_state.restore_changed_variables(
            self._variables, self._variable_options, only_scalars
        )

    def adapt_position_to_edits(self) -> None:
        """Drops a data order that edited data doesn't have, and applies edited stop conditions."""
        position, differences, fit = self._loop.position, self._context.differences, self._fit
        has_other_layout = not _EPOCH_LAYOUT_KEYS.isdisjoint(
            differences.get(comparison.SETTINGS, {})
        )
        if has_other_layout or comparison.TRAINING_DATA in differences:
            batch_index = position.execution_count * fit.steps_per_execution
            is_within_epoch = batch_index < fit.epoch_iterator.get_batches_per_epoch()
            position.reset_data_order(keep_batch_index=is_within_epoch and not has_other_layout)
        if comparison.STOPPING in differences:
            self._loop.set_stopped(
                stop_conditions.reevaluate_early_stopping(self._checkpoint, self._fingerprinter)
            )

    def fast_forward_data(self) -> None:
        loop, is_old_format = self._loop, "loaders" not in self._state
        if recorder := loop.train_input.recorder:
            # Formats 1 and 2 list a PyDataset's RNGs in another order, so its loads are repeated.
            is_usable = not (is_old_format and loop.train_input.is_py_dataset)
            recorder.set_state(self._state.get("loader") if is_usable else None)
        loop.loader_state.set_state(self._state.get("loaders"), self._has_saved_row_order())
        loop.fast_forward(self._state["random"])
        # A loader that samples without a seed has advanced Keras's global seed again.
        has_read_more = (
            self._fit.epoch_iterator.is_prefetching or "failed_read" in self._state["random"]
        )
        if not (has_read_more and loop.position.execution_count):
            global_seeds = self._fit.get_global_seed_variables(create=False)
            variables.assign_arrays(
                {f"global/{index}": seed for index, seed in enumerate(global_seeds)},
                self._variables["arrays"],
            )

    def _has_saved_row_order(self) -> bool:
        """Returns whether the training data has the saved rows, in the saved order."""
        name, current = comparison.TRAINING_DATA, self._fingerprinter.fingerprint
        saved = self._context.saved_fingerprint.get(name, current[name])
        keys = comparison.diff_fields(saved.random_fields, current[name].random_fields, {})
        return name not in self._context.differences and not any(
            key.startswith(rows.ROW_ORDER_PREFIX) for key in keys
        )

    def restore_trace_state(self) -> None:
        """Makes the step use the Python values that the saving process had traced it with."""
        name, trace_state = comparison.TRAIN_STEP, self._saver.trace_state
        current = self._fingerprinter.fingerprint[name]
        has_changes = trace_state.set_state(self._trace_state, self._loop.position.epoch)
        # A trace that was made to compare the runs has the values from before the restore.
        has_other_constants = (
            self._context.saved_fingerprint.get(name, current).conditions != current.conditions
        )
        if has_changes or (has_other_constants and self._fingerprinter.signature):
            self._fit.clear_trace_cache()
        trace_state.keep_train_function()

    def repeat_hook_calls(self) -> None:
        """Repeats the call that stopped training, or makes those that an exception cut off."""
        if not self._calls:
            return
        self._loop.set_logs(self._saver.hook_recorder.repeat_calls(self._calls))
        callbacks = self._fingerprinter.modifying_callbacks
        # A stopping call had completed before the save, so its changes must not apply twice.
        if self._checkpoint.log.get("stop") != ["error"] and any(e.can_stop for e in callbacks):
            self._restore_changed_variables(only_scalars=False)
        if self._fit.model.stop_training:
            self._loop.set_stopped(True)

    def reset_metrics_for_next_epoch(self) -> None:
        """Resets the user's metrics at an epoch boundary. Keras skips unbuilt ones."""
        position = self._loop.position
        if position.execution_count or position.stopped or position.epoch >= self._fit.epochs:
            return
        for metric in compile_state.get_compile_metrics(self._fit.model):
            if models.is_framework_instance(metric, "Metric") and user_code.has_user_class(metric):
                metric.reset_state()


def _is_custom_hook(hook: Any) -> bool:
    """Returns whether the method or function `hook` is defined outside Keras."""
    return not user_code.is_keras_defined(
        user_code.unwrap_function(getattr(hook, "__func__", hook))
    )
