"""Evicts old checkpoints from a full destination, and reports what uses its space."""

import contextlib
import errno
import shlex
import threading
from collections.abc import Callable

from tpukit.checkpoint.format.manifest import RUN_NAME_PATTERN, SHARED_DIRECTORY_NAME
from tpukit.checkpoint.store import deletion
from tpukit.checkpoint.store.checkpoint_directory import CheckpointDirectory
from tpukit.console import format_count, format_size, log_warning
from tpukit.storage.base import Storage


def is_disk_full_error(error: OSError) -> bool:
    """Returns whether `error` reports a full disk or an exhausted quota."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def format_disk_full_hint(storage: Storage) -> str:
    """Returns a hint with the total size of the runs at `storage` and how to free the space."""
    with contextlib.suppress(OSError):
        root = (
            storage.get_parent()
            if RUN_NAME_PATTERN.fullmatch(storage.url.rpartition("/")[2])
            else storage
        )
        if run_names := list(filter(RUN_NAME_PATTERN.fullmatch, root.list().directories)):
            used_bytes = sum(
                sum(root.get_child(name).list().file_sizes.values())
                for name in (*run_names, SHARED_DIRECTORY_NAME)
            )
            return (
                f"{root.url} holds {format_size(used_bytes)} "
                f"in {format_count(len(run_names), 'run')}. "
                f"`tpukit clean {shlex.quote(root.url)}` removes the finished ones, and with "
                "--unfinished the others too."
            )
    return "Free some space there, or use another directory."


class DiskFullHandler:
    """Evicts the older checkpoints in `directory`, but never the latest valid one or the best."""

    def __init__(self, directory: CheckpointDirectory) -> None:
        self._directory, self._evicted_count, self._lock = directory, 0, threading.Lock()

    def write_with_eviction(self, write_fn: Callable[[], int]) -> int:
        """Calls `write_fn`, and retries after a disk-full error while a checkpoint is evictable."""
        while True:
            previous_count = self._evicted_count
            try:
                return write_fn()
            except OSError as error:
                with self._lock:  # a concurrent write may have evicted a checkpoint already
                    if not (
                        is_disk_full_error(error)
                        and (
                            self._evicted_count > previous_count or self._evict_oldest_checkpoint()
                        )
                    ):
                        raise

    def _evict_oldest_checkpoint(self) -> bool:
        """Deletes the oldest checkpoint that is not preserved, and returns whether one existed."""
        with contextlib.suppress(OSError):
            scan = self._directory.scan_manifests()
            if plan := deletion.plan_eviction(scan):
                self._directory.delete_files(plan, scan)
                self._evicted_count += 1
                if self._evicted_count == 1:
                    log_warning(
                        f"{self._directory.storage.url} is full, so it keeps fewer checkpoints. "
                        f"{format_disk_full_hint(self._directory.storage)}"
                    )
                return True
        return False
