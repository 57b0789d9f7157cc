"""`tpukit ls` lists the runs and checkpoints in a directory."""

import math
from argparse import ArgumentParser, Namespace
from typing import Any

from tpukit.checkpoint.runs import run_directory
from tpukit.checkpoint.runs.display import CheckpointList
from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.checkpoint.runs.summary import RunSummary
from tpukit.cli import integrity
from tpukit.cli.common import OMITTED_WEIGHTS_MESSAGE, CommandResult, add_run_arguments
from tpukit.console import format_size
from tpukit.training import run_listing
from tpukit.training.run_lookup import RunLookup


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `tpukit ls` to `parser`."""
    add_run_arguments(parser)


def run_command(options: Namespace) -> CommandResult:
    """Returns the table of the selected runs, and that of the checkpoints if there is one run."""
    lookup = RunLookup(options.directory, options.name)
    runs = lookup.get_runs_or_raise()
    summaries = run_listing.summarize_runs(lookup)
    last_trained_run = run_directory.find_last_trained_run(runs) if len(runs) > 1 else None
    errors_per_run = integrity.find_errors_per_run(runs)
    json_data, lines = [], [lookup.url, str(summaries)]
    if len(runs) == 1 and runs[0].checkpoints:
        lines += ["", str(CheckpointList(runs[0].checkpoints))]
    for run, summary, errors in zip(runs, summaries, errors_per_run, strict=True):
        entry = _describe_run(run, summary)
        json_data.append(entry | {"damage": errors, "last_trained": run is last_trained_run})
        size = format_size(entry["bytes"])
        if entry["shared_bytes"]:
            shared_size = format_size(entry["shared_bytes"])
            lines.append(f"{run.label}: {size} in this run, and {shared_size} of shared weights")
        if run.checkpoints and run.checkpoints[-1].unstored_bytes:
            lines.append(f"{run.label}: {size}, {OMITTED_WEIGHTS_MESSAGE}")
        lines += [f"{run.label}: Corrupt: {error}" for error in errors]
    if last_trained_run:
        lines.append(f"{last_trained_run.label} was trained last.")
    return CommandResult(json_data, "\n".join(lines), is_success=not any(errors_per_run))


def _describe_run(run: RunDirectory, summary: RunSummary) -> dict[str, Any]:
    """Returns the JSON fields of `run`, which has `summary`."""
    checkpoints = CheckpointList(run.checkpoints)
    files = {file for checkpoint in checkpoints for file in checkpoint.files}
    shared_bytes = sum(file.size for file in files if file.is_shared)
    summary_keys = (
        "name",
        "id",
        "status",
        "step",
        "epoch",
        "monitor",
        "best",
        "best_epoch",
        "parent",
    )
    return {key: getattr(summary, key) for key in summary_keys} | {
        "run": run.store.url,
        "finished": run.is_finished,
        "saved_at": summary.saved_at and summary.saved_at.astimezone().isoformat(),
        "differs": summary.settings,
        "bytes": sum(file.size for file in files) - shared_bytes,
        "shared_bytes": shared_bytes,
        "checkpoints": [
            {
                "step": checkpoint.step,
                "epoch": checkpoint.epoch,
                "metrics": {  # JSON has no NaN or infinity.
                    name: value if math.isfinite(value) else None
                    for name, value in checkpoint.metrics.items()
                },
            }
            for checkpoint in checkpoints
        ],
    }
