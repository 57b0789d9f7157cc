"""Summarizes the status, progress and best score of a run."""

import collections
import dataclasses
from datetime import datetime

from tpukit.checkpoint import policy
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs.run_directory import RunDirectory

_STATUS_BY_STOP_REASON = {
    "callback": "stopped",
    "error": "failed",
    "interrupt": "interrupted",
    "pause": "paused",
}


@dataclasses.dataclass(frozen=True)
class RunSummary:
    """One run, as `tpukit.list_runs` returns it.

    Attributes:
        name: The `name` that was passed to `SafeCheckpoint`, or None.
        id: The name of the run's directory.
        step: The number of batches trained.
        epoch: The number of finished epochs, or None for a `Checkpointer`'s directory.
        status: "finished", "stopped", "paused", "interrupted", "failed", "diverged", "corrupt",
            or "unfinished" for a run that is still training or whose process was killed.
        best: The best value of `monitor` that has a checkpoint, or None.
        best_epoch: The number of finished epochs at that checkpoint.
        monitor: The name of the metric that `best` is a value of.
        parent: The id of the run that this one was forked from or whose model it trained further.
        saved_at: The time of the last save, by the clock of the machine that saved.
        settings: The settings in which the listed runs differ, by label.
    """

    name: str | None
    id: str
    step: int
    epoch: int | None
    status: str
    best: float | None
    best_epoch: int | None
    monitor: str | None
    parent: str | None
    saved_at: datetime | None
    settings: dict[str, str]
    checkpoints: list[Checkpoint] = dataclasses.field(repr=False)


def summarize_run(run: RunDirectory, name: str, settings: dict[str, str]) -> RunSummary:
    """Returns the summary of `run`, which has `name` and differs from other runs in `settings`."""
    latest = run.checkpoints[-1] if run.checkpoints else Checkpoint(0, 0)
    best = policy.find_best_checkpoint(run.checkpoints)
    return RunSummary(
        name=name or None,
        id=run.name,
        step=latest.step,
        epoch=latest.epoch,
        status=get_status(run),
        best=get_monitored_value(best) if best else None,
        best_epoch=best.epoch if best else None,
        monitor=get_monitor(best)[0] if best else None,
        parent=run.record.parent or None,
        saved_at=datetime.fromtimestamp(run.last_save_time) if run.last_save_time else None,
        settings=settings,
        checkpoints=run.checkpoints,
    )


def get_status(run: RunDirectory) -> str:
    """Returns the `status` of `run`, as `RunSummary` documents it."""
    if not run.checkpoints:
        return "unfinished" if run.store.is_empty() else "corrupt"
    if not has_finite_weights(latest := run.checkpoints[-1]):
        return "diverged"
    if run.is_finished:
        return "finished"
    return _STATUS_BY_STOP_REASON.get("".join(map(str, latest.log.get("stop", []))), "unfinished")


def has_finite_weights(checkpoint: Checkpoint) -> bool:
    """Returns whether the model weights in `checkpoint` are free of NaN, whatever its metrics."""
    flags = [array.finite for name, array in checkpoint.arrays.items() if name[:8] == "weights/"]
    return all(flags) if flags else checkpoint.finite


def get_monitor(checkpoint: Checkpoint) -> list[str]:
    """Returns the name and the mode of the metric that `checkpoint.score` was computed from."""
    match checkpoint.log.get("monitor"):
        case [str(name), str(mode)]:
            return [name, mode]
    # Older formats don't record them.
    inferred_monitors = (
        [name, "min" if value == checkpoint.score else "max"]
        for name, value in checkpoint.metrics.items()
        if checkpoint.score in (value, -value)
    )
    return next(inferred_monitors, ["score", "min"])


def get_monitored_value(checkpoint: Checkpoint) -> float:
    """Returns the value of the metric that `checkpoint.score` was computed from."""
    return (checkpoint.score or 0.0) * (-1 if get_monitor(checkpoint)[1] == "max" else 1)


def format_progress(checkpoint: Checkpoint) -> str:
    """Returns the finished epochs and the step of `checkpoint`, such as "epoch 3/10, step 24"."""
    epochs = "/".join(map(str, [checkpoint.epoch, *checkpoint.log.get("epoch_count", [])]))
    return ("" if checkpoint.epoch is None else f"epoch {epochs}, ") + f"step {checkpoint.step}"


def get_short_names(names_and_ids: list[tuple[str | None, str]]) -> list[str]:
    """Returns each run's name. Its number is added if the name is missing or not unique."""
    name_counts = collections.Counter(name for name, _ in names_and_ids)

    def format_name(name: str | None, run_id: str) -> str:
        number = "-".join(run_id.split("-")[:2])
        return f"{name} ({number})" if name and name_counts[name] > 1 else name or number

    return [format_name(name, run_id) for name, run_id in names_and_ids]
