"""Ends training, after which EMA or a callback may still change the weights."""

from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.training.saver import TrainingStateSaver
from tpukit.training.state import variables


def finalize_training(saver: TrainingStateSaver, run: RunDirectory) -> None:
    """Ends training, then restores the final weights of `run` or saves them if they changed."""
    fingerprinter, loop = saver.fingerprinter, saver.loop
    may_change_weights = (
        fingerprinter.modifying_callbacks
        or fingerprinter.stopping_callbacks
        or getattr(loop.fit.model.optimizer, "use_ema", False)
    )
    previous_digests = may_change_weights and saver.gather_weight_digests()
    loop.fit.finalize_variable_values()
    loop.dispatcher.dispatch_train_end(loop.position.logs)
    for csv_log in saver.callback_states.list_csv_logs():
        csv_log.remove_repeated_rows()
    is_restored = _restore_final_weights(saver, run)
    if may_change_weights and not is_restored and saver.gather_weight_digests() != previous_digests:
        saver.save_final_weights()


def _restore_final_weights(saver: TrainingStateSaver, run: RunDirectory) -> bool:
    """Restores the weights that `run` ended with at the current step, and returns if it has any."""
    step = saver.loop.position.step
    if [(latest.kind, latest.step) for latest in run.checkpoints[-1:]] != [("final", step)]:
        return False
    variables_by_name = saver.variable_state.get_variables_by_name()
    get_live_array = variables.make_in_memory_lookup(variables_by_name)
    with run.store.load(lambda other: other.step == step, get_live_array) as (checkpoint, arrays):
        if checkpoint.kind == "final":
            variables.assign_arrays(variables_by_name, arrays)
    return checkpoint.kind == "final"
