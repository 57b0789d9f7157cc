"""Classifies training errors and worker failures with pure functions."""

import re
from collections.abc import Sequence
from typing import NamedTuple

MAX_REPEATED_FAILURES = 3
# The input pipeline prefetches, so a bad record can crash the worker this many steps early.
PREFETCH_TOLERANCE_STEPS = 2

_CONNECTION_ERROR_PATTERN = re.compile(
    "different device incarnation|Socket closed|Connection reset|failed to connect to all"
    "|[Ss]tream removed|Unable to find a context_id|Your worker job was probably restarted"
)


class WorkerFailure(NamedTuple):
    """Records the training position at which a worker was lost."""

    epoch: int
    execution_count: int  # Executions completed in `epoch`.
    step: int
    is_in_train_step: bool  # False during validation, a save or a callback.


def is_worker_lost(
    previous_incarnations: Sequence[object], current_incarnations: Sequence[object], message: str
) -> bool:
    """Returns whether a worker is unreachable, has restarted, or has lost its connection.

    The check compares `current_incarnations` with `previous_incarnations`, because a user's bug can
    raise any exception type that a lost worker can. TensorFlow's error `message` reveals a
    connection that broke while the worker kept running.
    """
    return (
        None in current_incarnations
        or list(current_incarnations) != list(previous_incarnations)
        or bool(_CONNECTION_ERROR_PATTERN.search(message))
    )


def is_repeated_failure(failures: Sequence[WorkerFailure]) -> bool:
    """Returns whether the most recent `failures` occurred at one position, with no progress."""
    recent_failures = failures[-MAX_REPEATED_FAILURES:]
    return (
        len(recent_failures) == MAX_REPEATED_FAILURES
        and len({failure.epoch for failure in recent_failures}) == 1
        and max(failure.execution_count for failure in recent_failures)
        - min(failure.execution_count for failure in recent_failures)
        <= PREFETCH_TOLERANCE_STEPS
        and recent_failures[-1].step <= max(failure.step for failure in recent_failures[:-1])
    )
