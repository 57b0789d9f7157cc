"""Saves one run from several hosts. Each host writes its own files, and host 0 commits."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, override

from tpukit import errors
from tpukit.checkpoint.format import manifest
from tpukit.checkpoint.format.arrays import LazyArrays
from tpukit.checkpoint.format.manifest import ArrayIndex, ArrayMetadata, Checkpoint
from tpukit.checkpoint.store.checkpoint_directory import LiveArrayLookup
from tpukit.checkpoint.store.checkpoint_store import (
    CheckpointFilter,
    CheckpointStore,
    translate_write_errors,
)
from tpukit.hashing import hash_value
from tpukit.storage.retry import RetryingStorage


class ProcessGroup(Protocol):
    """The hosts of one training job. `process_index` identifies this host."""

    process_index: int
    process_count: int
    can_gather_in_background: bool

    def all_gather(self, topic: str, value: Any, timeout_seconds: float = ...) -> list[Any]:
        """Returns the `value` of every host, ordered by process index."""


def run_on_all_hosts[T](
    process_group: ProcessGroup, key: str, operation: Callable[[], T]
) -> list[T]:
    """Runs `operation` on every host of `process_group`, and returns all the results.

    `key` names the exchange. If one host fails, all hosts raise, so that none blocks forever.
    """
    if process_group.process_count == 1:
        return [operation()]
    try:
        reply: list[Any] = [None, operation()]
    except (errors.TpukitError, OSError, MemoryError) as error:
        reply = [type(error).__name__, f"On host {process_group.process_index}: {error}"]
    replies = process_group.all_gather(key, reply)
    for error_name, message in replies:
        if error_name:
            raise getattr(errors, error_name, OSError)(message)
    return [result for _, result in replies]


def _run_on_first_host(process_group: ProcessGroup, key: str, operation: Callable[[], Any]) -> Any:
    """Runs `operation` on host 0. Every host gets its result or its error."""
    local_operation = operation if process_group.process_index == 0 else lambda: None
    return run_on_all_hosts(process_group, key, local_operation)[0]


def is_shared_directory(storage: RetryingStorage, process_group: ProcessGroup) -> bool:
    """Returns whether each host of `process_group` sees a file that host 0 puts in `storage`."""

    def create_probe() -> str:
        name = f"000000.json.{secrets.token_hex(4)}.partial"
        with translate_write_errors(storage):
            storage.create(name, [manifest.encode_json({})])
        return name

    name = _run_on_first_host(process_group, "probe", create_probe)
    results = run_on_all_hosts(process_group, "probe", lambda: name in storage.list().file_sizes)
    if process_group.process_index == 0:
        with translate_write_errors(storage):
            storage.delete(name)
    return all(results)


class MultiHostCheckpointStore(CheckpointStore):
    """A store that all hosts of `process_group` write to."""

    can_fail_over = False  # Other hosts cannot read the local disk of this host.

    def __init__(self, storage: RetryingStorage, process_group: ProcessGroup) -> None:
        super().__init__(storage)
        self.process_group = process_group
        self.can_save_in_background = process_group.can_gather_in_background

    @contextlib.contextmanager
    @override
    def acquire_write_lock(self) -> Iterator[None]:
        def acquire_lock() -> int:
            stack.enter_context(CheckpointStore.acquire_write_lock(self))
            return self.last_sequence

        with contextlib.ExitStack() as stack:
            self.last_sequence = _run_on_first_host(self.process_group, "lock", acquire_lock)
            yield

    @contextlib.contextmanager
    @override
    def load(
        self,
        checkpoint_filter: CheckpointFilter = lambda checkpoint: True,
        get_live_array: LiveArrayLookup = lambda name: None,
    ) -> Iterator[tuple[Checkpoint, LazyArrays]]:
        with contextlib.ExitStack() as stack:
            load_context, loaded = super().load(checkpoint_filter, get_live_array), []

            def load_checkpoint() -> int:
                loaded.append(stack.enter_context(load_context))
                return loaded[0][0].step

            if len(steps := set(run_on_all_hosts(self.process_group, "load", load_checkpoint))) > 1:
                raise errors.CheckpointError(
                    f"The hosts see different checkpoints in {self.url}: steps {sorted(steps)}.\n"
                    "Nothing was changed. Run this again, preferably with a gs:// or s3:// URL."
                )
            yield loaded[0]

    @override
    def save(
        self, pending_checkpoint: Checkpoint, lazy_arrays: LazyArrays, keep: int, parallel: bool
    ) -> Mapping[str, ArrayMetadata]:
        def write_local_arrays() -> Any:
            try:
                self._refresh_listing()
            finally:  # The hosts keep equal sequence numbers, even if one of them fails.
                self.last_sequence += 1
            index = self.array_writer.write(
                lazy_arrays, self.last_sequence, pending_checkpoint.kind, parallel
            )
            encoded_index = manifest.encode_index(index).decode()
            return encoded_index, pending_checkpoint.state, pending_checkpoint.step

        def decode_index(encoded_index: str) -> ArrayIndex:
            return manifest.decode_index(encoded_index.encode(), "", self.last_sequence)

        # The writer threads of two stores make their calls in no fixed order.
        topic = f"save {hash_value(self.url)}"
        encoded_indexes, states, steps = zip(
            *run_on_all_hosts(self.process_group, topic, write_local_arrays), strict=True
        )
        if len(set(steps)) > 1:
            raise errors.UsageError(
                f"The hosts saved different steps to {self.url}: {list(steps)}.\n"
                "Nothing was committed. Call save with the same step on every host."
            )

        def commit_merged_indexes() -> None:
            indexes = list(map(decode_index, encoded_indexes))
            merged_index = ArrayIndex(
                tuple(dict.fromkeys(file for index in indexes for file in index.files)),
                {name: metadata for index in indexes for name, metadata in index.arrays.items()},
            )
            checkpoint = dataclasses.replace(pending_checkpoint, state={"list": states})
            self._commit_checkpoint(checkpoint, merged_index, keep)

        _run_on_first_host(self.process_group, topic, commit_merged_indexes)
        local_index = decode_index(encoded_indexes[self.process_group.process_index])
        self.array_writer.record_save(local_index)
        return local_index.arrays

    @override
    def prune_and_upload(self, keep: int) -> None:
        if self.process_group.process_index == 0:
            super().prune_and_upload(keep)
