"""Saves the completed steps after an exception, with the hook calls that a resume has to make."""

import traceback

from tpukit.console import logger
from tpukit.fingerprint.callback_graphs import find_running_callback
from tpukit.training.hook_calls import HookCall
from tpukit.training.saver import TrainingStateSaver
from tpukit.training.state.run_history import extract_scalar_metrics
from tpukit.training.validation_interrupt import ValidationInterruptHandler


def save_after_error(
    error: Exception, saver: TrainingStateSaver, validation_handler: ValidationInterruptHandler
) -> None:
    """Saves the completed steps, if a callback or the data raised `error` in a valid state."""
    if saver.loop.position.step <= saver.last_checkpoint.step:
        return
    try:
        if (calls := _list_missed_calls(error, saver)) is None:
            return validation_handler.write_deferred_save()
        saver.loop.skip_failed_operation()
        saver.writer.store.divert_if_missing()  # The data may have been on the same lost mount.
        saver.save("progress", "error", calls)
        saver.flush_and_log_save(saver.loop.position.step)
    except Exception as save_error:  # A step that failed on the device has consumed the state.
        logger.debug("Can't save after the error", exc_info=save_error)


def _list_missed_calls(error: Exception, saver: TrainingStateSaver) -> list[HookCall] | None:
    """Returns the hook calls that `error` cut off, or None if a save would not resume exactly."""
    loop, fit, callbacks = saver.loop, saver.loop.fit, saver.fingerprinter.callbacks
    operation, index, logs = loop.current_operation
    # Before an epoch's first step, the data has been shuffled but its position not yet recorded.
    is_epoch_start = (
        operation in ("on_train_batch_begin", "step") and not loop.position.execution_count
    )
    if fit.model.stop_training or is_epoch_start:
        return None
    if operation == "step":
        # A JAX step has no side effects. A TensorFlow step has none before it has read its batch.
        is_untrained = fit.is_jax or "IteratorGetNext" in str(error)
        return [] if is_untrained and fit.steps_per_execution == 1 else None
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    failed = find_running_callback(frames, callbacks)
    if not (failed and operation.startswith("on_")) or failed.modifies_training:
        return None
    saved_state = saver.hook_recorder.get_state_before(failed.key, operation, index)
    if failed.writes_files and saved_state is None:  # It may count the file as written.
        return None
    numbers = extract_scalar_metrics(fit.to_python_values(logs))
    keys = [entry.key for entry in callbacks]
    return [
        HookCall(key, operation, index, numbers, saved_state if key == failed.key else None)
        for key in keys[keys.index(failed.key) :]
    ]
