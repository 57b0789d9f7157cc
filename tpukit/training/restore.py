"""Loads a checkpoint into a model outside `fit`."""

import contextlib
from typing import Any

from tpukit.checkpoint import policy
from tpukit.checkpoint.format.arrays import LazyArrays
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs import summary
from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.compat import compile_state, layer_members, models
from tpukit.console import format_count, log_info, log_warning
from tpukit.errors import CheckpointError, RunMismatchError, UsageError
from tpukit.fingerprint import comparison, migration
from tpukit.fingerprint.model_graph import format_learning_rates
from tpukit.storage.paths import PathOrUrl
from tpukit.training import model_assets, model_config, partial_training, weight_matching
from tpukit.training.run_lookup import RunLookup
from tpukit.training.state import variables


def restore(
    model: Any,
    directory: PathOrUrl | None = None,
    which: str | int = "latest",
    *,
    name: str | None = None,
) -> Checkpoint:
    """Loads a checkpoint into a built model.

    The weights are restored, along with any state that `adapt` computed. The optimizer state is
    also restored if `model` is compiled with an optimizer whose variables have the same shapes. An
    unbuilt optimizer keeps its learning rate if that differs from the run's initial one.

    Example:

    ```python
    checkpoint = tpukit.restore(model, name="fold0", which="best")
    ```

    Args:
        model: A built Keras model with the structure of the saved model. Layers are matched by
            their attributes and explicit names, so the order of their creation doesn't matter.
        directory: A directory as for `list_runs`, or the directory of one run. Defaults to that
            of `SafeCheckpoint()`.
        which: `"latest"` (without NaN, if there is such a checkpoint), `"best"` (by the run's
            `monitor`), or a step number.
        name: The name or the id of the run. Among several runs, the last trained one is used.

    Returns:
        The restored checkpoint, with `step`, `epoch` and `metrics` attributes.

    Raises:
        UsageError: If `model` is not a built Keras model, or `which` is invalid.
        CheckpointError: If `directory` has no valid checkpoint that matches `name` and `which`, or
            lacks a vocabulary that `model` needs.
        RunMismatchError: If the weights of `model` can't be matched with the saved ones.
    """
    return restore_from_run(model, select_run(RunLookup(directory, name), which), which)


def select_run(lookup: RunLookup, which: str | int) -> RunDirectory:
    """Returns the last trained run of `lookup`, or its ancestor that has the best checkpoint."""
    lineage = lookup.get_lineage()
    if which != "best" or not lineage[0].checkpoints:
        return lineage[0]
    monitors = (run.checkpoints[-1].log.get("monitor") for run in lineage if run.checkpoints)
    monitor = next(filter(None, monitors), None)
    best_checkpoints = {
        run: best
        for run in lookup.all_runs
        if (best := policy.find_best_checkpoint(run.checkpoints))
        and (not monitor or summary.get_monitor(best) == monitor)
    }

    def get_score(run: RunDirectory) -> float:
        return best_checkpoints[run].score or 0

    if not (run := min(filter(best_checkpoints.get, lineage), key=get_score, default=None)):
        if monitor:
            raise CheckpointError(
                f"{lineage[0].store.url} has no best checkpoint yet, because no saved epoch has a "
                f"finite {monitor[0]}. It is at "
                f"{summary.format_progress(lineage[0].checkpoints[-1])}.\n"
                'Resume the run, or pass which="latest".'
            )
        return lineage[0]
    monitor = summary.get_monitor(best_checkpoints[run])
    comparable_runs = (
        other for other, best in best_checkpoints.items() if summary.get_monitor(best) == monitor
    )
    if (best_run := min([run, *comparable_runs], key=get_score)) is not run:
        value, best_value = (
            summary.get_monitored_value(best_checkpoints[key]) for key in (run, best_run)
        )
        # A run with another name may be another fold, whose score is not comparable.
        log = log_warning if best_run in lookup.runs else log_info
        log(
            f"{best_run.label} has a better {monitor[0]}: {best_value:.4g}, against {value:.4g} in "
            f'{run.label}. To use that run, pass name="{lookup.get_unique_name(best_run)}".'
        )
    return run


def restore_from_run(model: Any, run: RunDirectory, which: str | int) -> Checkpoint:
    """Restores the checkpoint `which` of `run` into `model`."""
    store, checkpoint_filter = run.store, run.store.make_checkpoint_filter(which)
    if which == "latest" and any(map(summary.has_finite_weights, run.checkpoints)):
        checkpoint_filter = summary.has_finite_weights
    if not (models.is_framework_instance(model, "Layer") and models.get_weight_variables(model)):
        raise UsageError(
            "restore takes a Keras model that has weights. Build it first: start it with "
            "keras.Input, or call it on one batch."
        )
    config = model_config.find_model_config(store)
    _check_lora_settings(model, config, store.url)
    current_weights = variables.get_weights(model)
    saved_names = weight_matching.match_weights(model, current_weights, config.get("weights"), run)
    weights = {saved: current_weights[current] for current, saved in saved_names.items()}
    # The optimizer's variables are in the order of the weights, and have no other identity.
    has_saved_order = all(current == saved for current, saved in saved_names.items())
    with store.load(checkpoint_filter, variables.make_in_memory_lookup(weights)) as (
        checkpoint,
        saved_arrays,
    ):
        variables.validate_shapes(weights, saved_arrays, store.url, (variables.WEIGHTS_PREFIX,))
        if config:
            model_assets.restore_vocabularies(model, config)
        elif not all(map(model_assets.is_adapted, model_assets.find_adaptable_layers(model))):
            raise CheckpointError(
                f"{store.url} doesn't contain the model's vocabulary. Nothing was changed.\n"
                "Call adapt with the training data, then restore."
            )
        variables.assign_arrays(weights, saved_arrays)
        if checkpoint.kind != "final" and has_saved_order:
            _restore_training_state(model, run, saved_arrays)
    # A final checkpoint has only weights. The preceding checkpoint has the remaining state.
    full_state_sequences = [
        candidate.sequence
        for candidate in run.checkpoints
        if candidate.step == checkpoint.step and candidate.kind != "final" and has_saved_order
    ]
    if checkpoint.kind == "final" and full_state_sequences and getattr(model, "optimizer", None):
        with store.load(lambda candidate: candidate.sequence in full_state_sequences) as (
            _,
            saved_arrays,
        ):
            _restore_training_state(model, run, saved_arrays)
    for layer in layer_members.flatten_layers(model):
        # Normalization computes with constants that are derived from its weights.
        if models.is_framework_instance(layer, "Normalization"):
            layer.finalize_state()
    log_info(f"Restored step {checkpoint.step} from {store.url}")
    if not has_saved_order and getattr(model, "optimizer", None):
        log_warning("The layers were created in another order, so the optimizer is not restored.")
    _report_run_state(model, run, checkpoint, which)
    return checkpoint


def check_weight_order(model: Any, run: RunDirectory) -> None:
    """Raises `RunMismatchError` unless `model` can continue `run` with its weights by index."""
    if not _has_saved_order(model, run):
        raise RunMismatchError(
            f"The model creates its layers in another order than {run.label} did.\nNothing was "
            "changed. Revert that order, or call tpukit.restore and train under a new name."
        )


def check_resumed_weight_order(model: Any, run: RunDirectory) -> None:
    """Raises `RunMismatchError` if resuming `run` by index has swapped layers of the built `model`.

    Without a trace, the fingerprint doesn't show the order of equal layers that `call` looks up
    dynamically, as with `getattr`. Layers that were only renamed are not an error.
    """
    try:
        if _has_saved_order(model, run):
            return
    except RunMismatchError:
        return
    raise RunMismatchError(
        f"The model creates its layers in another order than {run.label} did, so they now "
        "have each other's weights.\nRevert that order and create the model again, or call "
        "tpukit.restore and train under a new name."
    )


def _has_saved_order(model: Any, run: RunDirectory) -> bool:
    """Returns whether each weight of `model` has the index of its match in `run`."""
    stored_tree = model_config.find_model_config(run.store).get("weights")
    saved_names = weight_matching.match_weights(
        model, variables.get_weights(model), stored_tree, run
    )
    return list(saved_names) == list(saved_names.values())


def _report_run_state(
    model: Any, run: RunDirectory, checkpoint: Checkpoint, which: str | int
) -> None:
    """Warns of NaN in `checkpoint` or after it, and records whether `model` is partly trained."""
    latest, status = run.checkpoints[-1], summary.get_status(run)
    if which == "latest" and status == "diverged" and checkpoint.sequence != latest.sequence:
        log_warning(
            f"The weights at step {latest.step} contain NaN or infinity, so step {checkpoint.step} "
            "was restored. It is the last checkpoint with finite weights."
        )
    elif not checkpoint.finite:
        part = "optimizer or metrics" if summary.has_finite_weights(checkpoint) else "weights"
        log_warning(f"The checkpoint at step {checkpoint.step} has NaN or infinity in its {part}.")
    reason = f"{run.label} is {status} at {summary.format_progress(latest)}"
    partial_training.record_reason(model, "" if status in ("finished", "stopped") else reason)


def _check_lora_settings(model: Any, config: dict[str, Any], url: str) -> None:
    """Raises `RunMismatchError` unless `model` has the LoRA ranks and scales in `config`."""

    def format_settings(lora_configs: list[Any]) -> str:
        settings = sorted((rank, alpha or rank) for rank, alpha in filter(None, lora_configs))
        calls = (
            f"enable_lora({rank}" + f", lora_alpha={alpha:g}" * (alpha != rank) + ")"
            f" on {format_count(settings.count((rank, alpha)), 'layer')}"
            for rank, alpha in dict.fromkeys(settings)
        )
        return " and ".join(calls) or "no LoRA"

    saved = format_settings(config.get("lora", []))
    if "lora" in config and saved != (
        current := format_settings(model_assets.list_lora_configs(model))
    ):
        hint = (
            "Restore into the model without LoRA, and call enable_lora afterwards."
            if saved == "no LoRA"
            else "Build the model with the LoRA settings of that run, then restore."
        )
        raise RunMismatchError(
            f"{url} was trained with {saved}, and the model has {current}.\n"
            f"Nothing was changed. {hint}"
        )


def _restore_training_state(model: Any, run: RunDirectory, saved_arrays: LazyArrays) -> None:
    """Restores the optimizer and seed variables of `model` whose shapes match `saved_arrays`.

    An unbuilt optimizer keeps its learning rate, unless `run` began with the same rate.
    """
    optimizer, kept_variable_ids = getattr(model, "optimizer", None), []
    if models.is_optimizer(optimizer) and not models.is_built(optimizer):
        initial_settings = migration.read_fingerprint(run.record)[comparison.SETTINGS].fields
        optimizers = list(filter(models.is_optimizer, models.find_components(optimizer)))
        if initial_settings.get("learning_rate") != format_learning_rates(optimizers):
            kept_variable_ids = [
                id(compile_state.get_learning_rate(component)) for component in optimizers
            ]
        _build_optimizer_if_compatible(model, saved_arrays)
    variables_by_name = variables.get_variables(model)
    for prefix in "optimizer", "seeds/":
        with contextlib.suppress(RunMismatchError):
            variables.validate_shapes(variables_by_name, saved_arrays, run.store.url, (prefix,))
            targets = {
                name: variable
                for name, variable in variables_by_name.items()
                if name.startswith(prefix) and id(variable) not in kept_variable_ids
            }
            variables.assign_arrays(targets, saved_arrays)


def _build_optimizer_if_compatible(model: Any, saved_arrays: LazyArrays) -> None:
    """Builds the optimizer of `model` if its variables would match `saved_arrays`.

    A clone is built first, because a built optimizer cannot be rebuilt for other weights.
    """
    weights, strategy = model.trainable_weights, getattr(model, "distribute_strategy", None)
    # A user-defined optimizer may have no config.
    with contextlib.suppress(Exception), strategy.scope() if strategy else contextlib.nullcontext():
        clone = type(model.optimizer).from_config(model.optimizer.get_config())
        clone.build(weights)
        variables_by_name = {
            f"optimizer0/{index}": variable
            for index, variable in enumerate(compile_state.get_optimizer_variables(clone))
        }
        variables.validate_shapes(variables_by_name, saved_arrays, "", ("optimizer0/",))
        del clone, variables_by_name  # Both optimizers may not fit in memory.
        model.optimizer.build(weights)
