"""Defines the options of `SafeCheckpoint`."""

import dataclasses
from datetime import timedelta
from typing import Any

from tpukit.checkpoint.policy import SaveFreq

DEFAULT_KEEP = 3


@dataclasses.dataclass(frozen=True)
class SafeCheckpointOptions:
    """Holds the validated arguments of `SafeCheckpoint`."""

    directory: Any
    name: str
    save_freq: SaveFreq
    keep: int | None
    monitor: str | None
    mode: str
    resume: bool | str
    max_restarts: int
    max_time: timedelta | None
