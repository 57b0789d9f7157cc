"""Decides when to save and which checkpoints to keep, using pure functions."""

import dataclasses
from collections.abc import Sequence
from datetime import timedelta
from numbers import Integral

from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.errors import UsageError

type SaveFreq = str | int | timedelta

# Below the documented 1%, because a save also slows training in ways that are not measured.
MAX_OVERHEAD_FRACTION = 0.008


def validate_integer(argument_name: str, value: object, minimum: int) -> int:
    """Returns `value` as an `int`, or raises `UsageError` unless it is an integer >= `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{argument_name} must be an integer, {minimum} or more. Got {value!r}.")
    return int(value)


def validate_save_freq(value: SaveFreq) -> SaveFreq:
    """Returns `value` if it is a valid `save_freq`, and raises `UsageError` otherwise."""
    if isinstance(value, Integral):
        return validate_integer("save_freq", value, 1)
    if value in ("auto", "epoch") or (isinstance(value, timedelta) and value > timedelta(0)):
        return value
    raise UsageError(
        'save_freq must be "auto", "epoch", a number of steps or a positive timedelta. '
        f"Got {value!r}."
    )


@dataclasses.dataclass(frozen=True)
class SaveTiming:
    """Holds the measurements that determine when the next time-based save is due."""

    cost_seconds: float  # The training time lost to the last save.
    min_interval_seconds: float  # The storage's minimum interval between saves.
    is_writing: bool  # Whether the last save is still being written.


def get_save_interval_seconds(save_freq: SaveFreq, save_timing: SaveTiming) -> float:
    """Returns the seconds between saves for a `save_freq` that is "auto" or a `timedelta`."""
    if isinstance(save_freq, timedelta):
        return save_freq.total_seconds()
    return max(save_timing.cost_seconds / MAX_OVERHEAD_FRACTION, save_timing.min_interval_seconds)


def should_save(
    save_freq: SaveFreq,
    saved_step: int,
    step: int,
    has_epoch_ended: bool,
    elapsed_seconds: float,
    save_timing: SaveTiming,
) -> bool:
    """Returns whether to save at `step`, `elapsed_seconds` after `saved_step` was saved."""
    if save_freq == "epoch":
        return has_epoch_ended
    if isinstance(save_freq, int):
        return step // save_freq > saved_step // save_freq
    return (
        step > saved_step
        and not save_timing.is_writing
        and elapsed_seconds >= get_save_interval_seconds(save_freq, save_timing)
    )


def find_best_checkpoint(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Returns the earliest NaN-free checkpoint with the lowest score in `checkpoints`, or None.

    `checkpoints` are oldest first. Only scores of the last one's monitor and mode are compared.
    """
    monitor = checkpoints[-1].log.get("monitor") if checkpoints else None
    candidates = [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.score is not None
        and checkpoint.finite
        and checkpoint.log.get("monitor", monitor) == monitor  # Older formats don't record it.
    ]
    return min(
        candidates, key=lambda checkpoint: (checkpoint.score, checkpoint.sequence), default=None
    )


def get_preserved_sequences(checkpoints: Sequence[Checkpoint], keep: int) -> set[int]:
    """Returns the sequence numbers to preserve among `checkpoints` (valid, and oldest first).

    The preserved checkpoints are the latest, the last `keep` saved by training, the latest
    without NaN, the latest that a resume can continue exactly, and the best.
    """
    trained = [
        checkpoint for checkpoint in checkpoints if checkpoint.kind in ("progress", "finished")
    ]
    finite = [
        checkpoint for checkpoint in checkpoints if checkpoint.finite and checkpoint.kind != "final"
    ]
    # A resume can't repeat a callback's call to `compile`, so it goes back to before that call.
    resumable = [c for c in checkpoints if c.kind != "final" and not c.log.get("recompiled")]
    preserved = [
        *checkpoints[-1:],
        *trained[-keep:],
        *finite[-1:],
        *resumable[-1:],
        find_best_checkpoint(checkpoints),
    ]
    return {checkpoint.sequence for checkpoint in preserved if checkpoint}
