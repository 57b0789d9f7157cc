"""Finds, creates and copies runs, each a subdirectory of a checkpoint directory."""

import base64
import contextlib
import dataclasses
import fcntl
import functools
import json
import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from tpukit import environment, parallel
from tpukit.checkpoint.format import manifest
from tpukit.checkpoint.format.manifest import (
    RUN_NAME_PATTERN,
    RUN_RECORD_FILENAME,
    Checkpoint,
    CorruptCheckpointError,
)
from tpukit.checkpoint.store.checkpoint_store import (
    CheckpointStore,
    translate_read_errors,
    translate_write_errors,
)
from tpukit.checkpoint.store.pending_uploads import get_fallback_path
from tpukit.storage.retry import RetryingStorage

CLOSED_MARKER_PATTERN = re.compile(r"closed-\d{6,12}\.json")
READ_THREAD_COUNT = 24  # Drive has a high latency per request.
_RECORD_READ_ERRORS = (
    CorruptCheckpointError,
    FileNotFoundError,
    KeyError,
    TypeError,
    ValueError,
    zlib.error,
)
# The keys are part of the checkpoint format, so renaming a field must not change them.
_RECORD_FIELD_BY_STORED_KEY = {
    "fingerprint": "fingerprint",
    "order": "order",
    "parent": "parent",
    "name": "name",
    "previous_save_time": "previous_save_time",
    "evidence": "format_2_fingerprint",
    "identity": "format_1_identity",
    "after": "format_1_predecessors",
}


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """Holds what identifies a run. The last three fields are only in older formats."""

    fingerprint: dict[str, Any] = dataclasses.field(default_factory=dict)
    order: int = 0  # how many equal runs its process had finished in this directory
    parent: str = ""  # the id of the run that it was forked from, or that trained its model
    name: str = ""  # the `name` that the user gave it
    previous_save_time: float = 0  # `get_latest_save_time` of the runs that its session found
    format_2_fingerprint: dict[str, Any] = dataclasses.field(default_factory=dict)
    format_1_identity: dict[str, str] = dataclasses.field(default_factory=dict)
    format_1_predecessors: Sequence[str] = ()  # the runs that its process had finished

    @property
    def is_fork(self) -> bool:
        """Returns whether the run continues from a checkpoint of `parent`."""
        return bool(self.parent) and self.fingerprint.get("forked", True)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields under their stored keys, without empty ones of older formats."""
        return {
            key: getattr(self, field)
            for key, field in _RECORD_FIELD_BY_STORED_KEY.items()
            if getattr(self, field) or not field.startswith("format")
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RunRecord":
        """Returns the record that any format has stored as `stored`."""
        keys = stored.keys() - {"start"}  # Format 1 has it.
        return cls(**{_RECORD_FIELD_BY_STORED_KEY[key]: stored[key] for key in keys})

    def to_identity(self) -> dict[str, str]:
        """Returns the compressed record, for the `identity` of a manifest."""
        compressed = zlib.compress(json.dumps(self.to_dict()).encode())
        return {"record": base64.b64encode(compressed).decode()}

    @classmethod
    def from_identity(cls, identity: dict[str, str]) -> "RunRecord":
        """Returns the record in the `identity` of a manifest, in format 2 or later."""
        compressed = base64.b64decode(identity["record"])
        content = zlib.decompressobj().decompress(compressed, manifest.MAX_MANIFEST_BYTES)
        return cls.from_dict(json.loads(content))


class RunDirectory:
    """Represents the run in `storage`, and reads its files lazily."""

    def __init__(self, storage: RetryingStorage, store: CheckpointStore | None = None) -> None:
        self.storage = storage
        self.name = storage.url.rpartition("/")[2]
        self.store = store or CheckpointStore(storage)

    @functools.cached_property
    def checkpoints(self) -> list[Checkpoint]:
        """Returns the valid checkpoints, oldest first, as of the first access."""
        return self.store.list_checkpoints()

    @functools.cached_property
    def record(self) -> RunRecord:
        """Returns the run's record from the latest manifest, or else from `run.json`.

        The latest manifest has the most complete record. Drive may also lose one of the two
        files and keep the other.
        """
        latest_identity = self.checkpoints[-1].identity if self.checkpoints else {}
        with translate_read_errors(self.storage.url), contextlib.suppress(*_RECORD_READ_ERRORS):
            if "record" in latest_identity:
                return RunRecord.from_identity(latest_identity)
            return RunRecord.from_dict(manifest.read_json(self.storage, RUN_RECORD_FILENAME))
        return RunRecord(format_1_identity={} if "record" in latest_identity else latest_identity)

    @property
    def is_finished(self) -> bool:
        """Returns whether no epoch was left to train at the latest checkpoint."""
        return bool(self.checkpoints) and self.checkpoints[-1].kind in ("finished", "final")

    @property
    def last_save_time(self) -> float:
        """Returns the timestamp of the last save by the writer's clock, or 0 if unknown."""
        timestamps = self.checkpoints[-1].log.get("time", []) if self.checkpoints else []
        return next(
            (
                timestamp
                for timestamp in timestamps
                if isinstance(timestamp, float) and 0 < timestamp < 1e11
            ),
            0,
        )

    @property
    def logical_save_time(self) -> float:
        """Returns `last_save_time`, advanced past every save that preceded the last session.

        This is a hybrid logical clock, so it orders runs even if a machine's clock was wrong.
        """
        return max(self.last_save_time, math.nextafter(self.record.previous_save_time, math.inf))

    @property
    def label(self) -> str:
        """Returns the run's id, after its name if it has one."""
        return f"{self.record.name} ({self.name})" if self.record.name else self.name

    def has_name(self, name: str) -> bool:
        """Returns whether `name` is the run's name or its id."""
        return name in (self.name, self.record.name)

    @property
    def is_closed(self) -> bool:
        """Returns whether a process finished the run at its last checkpoint and exited cleanly."""
        with translate_read_errors(self.storage.url):
            return _format_closed_marker(self.checkpoints[-1]) in self.storage.list().file_sizes

    def mark_closed(self) -> None:
        """Writes the marker file that `is_closed` checks, unless the run has been deleted."""
        if checkpoints := CheckpointStore(self.storage).list_checkpoints():
            with contextlib.suppress(FileExistsError):
                name = _format_closed_marker(checkpoints[-1])
                self.storage.create(name, [manifest.encode_json({})])


def _format_closed_marker(checkpoint: Checkpoint) -> str:
    """Returns the name of the file that marks a run as closed at `checkpoint`."""
    return f"closed-{checkpoint.sequence:06d}.json"


def find_runs(root: RetryingStorage) -> list[RunDirectory]:
    """Returns the runs in `root`, oldest first, including `root` if it is a run directory."""
    with translate_read_errors(root.url):
        listing = root.list()
    numbered_names = [
        (int(match[1]), match[0])
        for match in map(RUN_NAME_PATTERN.fullmatch, listing.directories)
        if match
    ]
    runs = [RunDirectory(root.get_child(name)) for _, name in sorted(numbered_names)]
    if RUN_RECORD_FILENAME in listing.file_sizes or any(
        map(manifest.MANIFEST_NAME_PATTERN.fullmatch, listing.file_sizes)
    ):
        root_run = RunDirectory(root)
        if root_run.record != RunRecord() or RUN_NAME_PATTERN.fullmatch(root_run.name):
            runs.insert(0, root_run)
    return runs


def create_run(
    root: RetryingStorage, existing_runs: list[RunDirectory], settings_hash: str, record: RunRecord
) -> RunDirectory:
    """Creates a run with `record` in `root`, numbered after `existing_runs`.

    `settings_hash` is twelve hex digits, and is equal for runs with the same settings.
    """
    with _lock_run_creation():
        for run in _iterate_unused_runs(root, existing_runs, settings_hash):
            # A process on another machine may take the same id first.
            with translate_write_errors(run.storage), contextlib.suppress(FileExistsError):
                run.storage.create(RUN_RECORD_FILENAME, [manifest.encode_json(record.to_dict())])
                break
    return run


@contextlib.contextmanager
def _lock_run_creation() -> Iterator[None]:
    """Serializes the processes of a sweep on this machine, since Drive has no atomic create."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Training doesn't need a writable cache directory.
            (lock_directory := environment.get_cache_directory()).mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(lock_directory, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _iterate_unused_runs(
    root: RetryingStorage, existing_runs: Sequence[RunDirectory], settings_hash: str
) -> Iterator[RunDirectory]:
    """Yields directories in `root` that are numbered after `existing_runs` and the runs there."""
    with translate_read_errors(root.url):
        run_ids = root.list().directories + [run.name for run in existing_runs]
    numbers = (int(match[1]) for match in map(RUN_NAME_PATTERN.fullmatch, run_ids) if match)
    for number in count(max(numbers, default=0) + 1):
        storage = root.get_child(f"run-{number:04d}-{settings_hash}")
        # Local disk may still have pending checkpoints for a run that the user has deleted.
        if not any(get_fallback_path(storage.url).glob("*.json")):
            yield RunDirectory(storage)


def copy_run(
    run: RunDirectory, root: RetryingStorage, existing_runs: Sequence[RunDirectory] = ()
) -> RunDirectory:
    """Copies `run` from another directory into `root`, so that training can resume.

    The copy gets the next free number if one of `existing_runs` has its id in `root`.
    """
    copied_run = RunDirectory(root.get_child(run.name))
    if any(other.storage.url == copied_run.storage.url for other in existing_runs):
        copied_run = next(_iterate_unused_runs(root, existing_runs, run.name.rpartition("-")[2]))
    with translate_write_errors(root):
        for checkpoint in reversed(run.checkpoints):
            copied_run.store.directory.copy_checkpoint_from(checkpoint, run.store.directory)
        if copied_run.store.is_empty() and not run.store.is_empty():
            with run.store.load():  # Raises an error that explains why no checkpoint is valid.
                pass
        copied_run.store.directory.create_file(
            RUN_RECORD_FILENAME, manifest.encode_json(run.record.to_dict())
        )
    return copied_run


def preload_manifests(runs: list[RunDirectory]) -> list[RunDirectory]:
    """Reads the manifests of `runs` concurrently, and returns `runs`."""
    parallel.run_in_threads(lambda run: run.checkpoints, runs, READ_THREAD_COUNT)
    return runs


def find_last_trained_run(runs: list[RunDirectory]) -> RunDirectory | None:
    """Returns the most recently saved run in `runs`, or None if no run has a checkpoint.

    Among runs that recorded no save time, the highest run number is chosen.
    """
    non_empty_runs = [
        run
        for run in reversed(preload_manifests(runs))
        if run.checkpoints or not run.store.is_empty()
    ]
    return max(non_empty_runs, key=lambda run: run.logical_save_time, default=None)


def get_latest_save_time(runs: Sequence[RunDirectory]) -> float:
    """Returns the `previous_save_time` that orders a session's saves after those of `runs`."""
    return max((run.logical_save_time for run in runs), default=0)
