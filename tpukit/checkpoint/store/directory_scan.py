"""Describes the files and checkpoints of one directory at one time."""

import dataclasses
import functools

from tpukit.checkpoint.format.manifest import Checkpoint, CorruptCheckpointError


@dataclasses.dataclass
class DirectoryScan:
    """The file sizes by name, and the checkpoints and errors by sequence number, of a directory."""

    file_sizes: dict[str, int]
    checkpoints: dict[int, Checkpoint]  # every checkpoint with a readable manifest
    integrity_errors: dict[int, str]

    @property
    def sequences(self) -> set[int]:
        """Returns the sequence numbers of all manifests, including corrupt ones."""
        return {*self.checkpoints, *self.integrity_errors}

    @property
    def valid_checkpoints(self) -> list[Checkpoint]:
        """Returns the checkpoints that have no integrity error, oldest first.

        A missing reused file is not an error here, because the live model may have its arrays.
        """
        return [
            checkpoint
            for sequence, checkpoint in sorted(self.checkpoints.items())
            if sequence not in self.integrity_errors
        ]

    @functools.cached_property
    def referenced_files(self) -> set[tuple[str, int]]:
        """Returns the name and size of every file that a manifest references."""
        return {
            (file.name, file.size)
            for checkpoint in self.checkpoints.values()
            for file in checkpoint.files
        }

    def get_valid_checkpoint(self, sequence: int) -> Checkpoint:
        """Returns checkpoint `sequence`, or raises `CorruptCheckpointError` if it is corrupt."""
        if sequence in self.integrity_errors:
            raise CorruptCheckpointError(self.integrity_errors[sequence])
        return self.checkpoints[sequence]
