"""Compares stored runs with a `fit` call."""

import dataclasses
import json

from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.console import logger
from tpukit.errors import ExportError
from tpukit.fingerprint import comparison, migration
from tpukit.fingerprint.comparison import Comparison
from tpukit.fingerprint.fingerprinter import RunFingerprinter
from tpukit.fingerprint.output_settings import OutputChanges
from tpukit.fingerprint.selection_policy import Candidate
from tpukit.training import model_config, stop_conditions

# The sections in which two runs of one unseeded program may differ.
_SAMPLED_SECTIONS = {comparison.TRAINING_DATA, comparison.VALIDATION, comparison.INITIAL_VALUES}


def list_candidates(
    runs: list[RunDirectory], fingerprinter: RunFingerprinter, order: int, finished_count: int
) -> list[Candidate]:
    """Compares `runs` up to the first match with `order`, since each may need a trace.

    `finished_count` is how many runs this process has finished in the directory.
    """
    candidates = []
    for run in runs:
        candidate = create_candidate(run, fingerprinter)
        if run.record.format_1_identity:  # Format 1 has no order, but lists the earlier runs.
            position = order + len(run.record.format_1_predecessors) - finished_count
            candidate = dataclasses.replace(candidate, order=position)
        candidates.append(candidate)
        is_match = not candidate.differences and candidate.order == order
        if is_match and migration.has_current_fingerprint(run.record):
            break
    # Runs in format 2 that differ only in their loaders can't be told apart.
    ambiguous = [c for c in candidates if c.run.record.format_2_fingerprint and not c.differences]
    note = f"an earlier tpukit began {', '.join(c.run.name for c in ambiguous)}, which look alike"
    return [
        dataclasses.replace(c, differences=[note]) if ambiguous[1:] and c in ambiguous else c
        for c in candidates
    ]


def create_candidate(run: RunDirectory, fingerprinter: RunFingerprinter) -> Candidate:
    """Returns every reason why the `fit` call of `fingerprinter` can't resume `run`."""
    result = compare_fingerprint(run, fingerprinter)
    stop_edits = list(result.differences.pop(comparison.STOPPING, {}).values())
    differences = result.list_differences() or stop_conditions.find_overshoot(
        run, stop_edits, fingerprinter, result.uncompared
    )
    if not differences and stop_conditions.is_complete(run, stop_edits, fingerprinter):
        differences = compare_outputs(run, fingerprinter).edits
    is_sampled = bool(result.differences) and result.differences.keys() <= _SAMPLED_SECTIONS
    return Candidate(
        run,
        differences,
        result.uncompared,
        run.record.order,
        has_equal_shapes(run, fingerprinter),
        may_need_seed=is_sampled and fingerprinter.seed is None,
    )


def is_exact(checkpoint: Checkpoint, run: RunDirectory, fingerprinter: RunFingerprinter) -> bool:
    """Returns whether resuming at `checkpoint` of `run` gives an uninterrupted run's result.

    No checkpoint stores the optimizer and loss of a callback's `compile` call. So a later one is
    exact only if no step remains to be trained.
    """
    if not checkpoint.log.get("recompiled"):
        return True
    stop_edits = compare_fingerprint(run, fingerprinter).differences.get(comparison.STOPPING, {})
    is_complete = stop_conditions.is_complete(run, list(stop_edits), fingerprinter)
    return is_complete and checkpoint.kind == "finished"


def has_equal_shapes(run: RunDirectory, fingerprinter: RunFingerprinter) -> bool:
    """Returns whether the weights of `run` have the shapes of the model's, as far as is known."""
    fingerprints = migration.read_fingerprint(run.record), fingerprinter.fingerprint
    sections = filter(None, (f.get(comparison.INITIAL_VALUES) for f in fingerprints))
    return len({section.fields.get("weights") for section in sections} - {None}) <= 1


def compare_outputs(run: RunDirectory, fingerprinter: RunFingerprinter) -> OutputChanges:
    """Returns how the callbacks that have outputs differ from those of `run`."""
    is_seeded = fingerprinter.seed is not None
    return fingerprinter.outputs.compare(run.record.fingerprint.get("outputs"), is_seeded)


def compare_fingerprint(run: RunDirectory, fingerprinter: RunFingerprinter) -> Comparison:
    """Compares the fingerprint of `run`, and traces the train step if that may decide."""
    saved = migration.read_fingerprint(run.record)
    result = comparison.compare_fingerprints(saved, fingerprinter.fingerprint)
    if not migration.has_current_fingerprint(run.record):
        result.uncompared[:] = [migration.UNCOMPARED_LABEL]
        if differences := _diff_model_config(run, fingerprinter.fit.model):
            result.differences[comparison.TRAIN_STEP] = differences
    elif result.differences.keys() <= {comparison.TRAIN_STEP, comparison.STOPPING}:
        fingerprinter.trace_signature(run.record.fingerprint["signature"])
        result = comparison.compare_fingerprints(saved, fingerprinter.fingerprint)
    return result


def _diff_model_config(run: RunDirectory, model: object) -> dict[str, str]:
    try:
        saved_config = model_config.read_model_config(run.store)["config"]
        current_config = json.loads(model_config.serialize_model_config(model))
    except (ExportError, NotImplementedError, TypeError, ValueError) as error:
        logger.debug("Can't compare the model config of %s", run.name, exc_info=error)
        return {}
    return migration.diff_model_configs(saved_config or {}, current_config)
