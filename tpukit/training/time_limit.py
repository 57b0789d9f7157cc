"""Pauses training at `max_time`."""

from datetime import timedelta

from tpukit.fingerprint.process_state import get_process_age


class TrainingPaused(BaseException):
    """Ends the training loop. It is not an `Exception`, so that no callback catches it."""


def is_time_limit_reached(max_time: timedelta | None) -> bool:
    """Returns whether `max_time` has elapsed since the start of the process."""
    return max_time is not None and get_process_age() >= max_time.total_seconds()
