"""Stores the older epochs of a run's log in segments, so that a save doesn't rewrite them.

A segment is an array file with one array of JSON bytes. Its length is a power of two, so n epochs
take at most log n files, and each epoch is written at most log n times.
"""

import dataclasses
import json
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpukit.checkpoint.format import array_files
from tpukit.checkpoint.format.arrays import LazyArray
from tpukit.checkpoint.format.manifest import ArrayFileInfo, Checkpoint, CorruptCheckpointError
from tpukit.storage.base import Storage

MIN_SEGMENT_EPOCHS = 32  # A power of two. The manifest itself has fewer epochs than this.
_SEGMENT_ERRORS = (
    CorruptCheckpointError,
    FileNotFoundError,
    KeyError,
    RecursionError,
    TypeError,
    ValueError,
)


class MetricLog:
    """The segments in `storage`. `lost_files` are those that were missing or corrupt when read."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._epochs_by_file: dict[ArrayFileInfo, list[Any]] = {}
        self.lost_files: set[ArrayFileInfo] = set()

    def refresh_listing(self, file_sizes: Mapping[str, int]) -> None:
        """Forgets the segments that `file_sizes` lacks, so that a save writes them again."""
        self._epochs_by_file = {
            file: epochs
            for file, epochs in self._epochs_by_file.items()
            if file_sizes.get(file.name) == file.size
        }

    def write_segments(self, checkpoint: Checkpoint) -> Checkpoint:
        """Stores the segments of the log of `checkpoint`, and returns it with their references."""
        remaining_epochs, files, segments = checkpoint.log.get("epochs", []), [], []
        while len(remaining_epochs) >= MIN_SEGMENT_EPOCHS:
            epoch_count = 1 << (len(remaining_epochs).bit_length() - 1)
            files.append(self._find_or_write_segment(remaining_epochs[:epoch_count], checkpoint))
            segments.append((files[-1].name, epoch_count))
            remaining_epochs = remaining_epochs[epoch_count:]
        return dataclasses.replace(
            checkpoint, files=(*checkpoint.files, *files), log_segments=tuple(segments)
        )

    def read_segments(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns `checkpoint`, as decoded from its manifest, with its segments added to its log.

        The weights must outlive a lost segment, so that only marks the log as thinned.
        """
        if not checkpoint.log_segments:
            return checkpoint
        files_by_name = {file.name: file for file in checkpoint.files}
        epochs = [
            epoch
            for name, _ in checkpoint.log_segments
            for epoch in self._read_segment(files_by_name[name])
        ]
        log = checkpoint.log | {"epochs": epochs + checkpoint.log.get("epochs", [])}
        if len(epochs) == checkpoint.segment_epoch_count:
            return dataclasses.replace(checkpoint, log=log)
        thinned_log = log | {"thinned": [checkpoint.step]}
        return dataclasses.replace(checkpoint, log=thinned_log, log_segments=())

    def _find_or_write_segment(self, epochs: list[Any], checkpoint: Checkpoint) -> ArrayFileInfo:
        """Returns the file that holds `epochs`, which is written for `checkpoint` if necessary."""
        for file, stored_epochs in self._epochs_by_file.items():
            if stored_epochs == epochs:
                return file
        data = np.frombuffer(json.dumps(epochs).encode(), np.uint8)
        layout = array_files.plan_file_layout(
            [{"epochs": LazyArray(data.dtype, data.shape, lambda: data)}],
            f"{checkpoint.sequence:06d}-{secrets.token_hex(4)}",
        )
        [file] = array_files.write_arrays(self._storage, layout, parallel=False).files
        self._epochs_by_file[file] = epochs
        return file

    def _read_segment(self, file_info: ArrayFileInfo) -> list[Any]:
        """Returns the epochs in the segment `file_info`, or none if it is missing or corrupt."""
        if file_info not in self._epochs_by_file:
            try:
                with self._storage.open(file_info.name) as file:
                    lazy_array = array_files.read_arrays(file, file_info, None, False)["epochs"]
                    self._epochs_by_file[file_info] = list(json.loads(lazy_array.read().tobytes()))
            except _SEGMENT_ERRORS:
                self.lost_files.add(file_info)
        return self._epochs_by_file.get(file_info, [])
