"""Writes to local disk during an outage of the destination, and uploads the files afterward."""

import contextlib
import errno
import functools
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, override

from tpukit.checkpoint.format import manifest
from tpukit.checkpoint.store import deletion, disk_full
from tpukit.checkpoint.store.pending_uploads import PendingUploadMarker, get_fallback_path
from tpukit.console import log_info, log_warning
from tpukit.storage.base import Chunk, ChunkIterable, DirectoryListing, Storage, iter_file_chunks
from tpukit.storage.local import LocalStorage
from tpukit.storage.retry import RetryingStorage

type WriteRunner = Callable[[Callable[[], int]], int]


def check_writable(storage: Storage) -> None:
    """Raises `OSError` unless a file can be created and deleted in `storage`."""
    name = f"000000.json.{secrets.token_hex(4)}.partial"
    storage.create(name, [manifest.encode_json({})])
    storage.delete(name)


class FailoverStorage(RetryingStorage):
    """A storage that falls back to local disk when `primary_storage` fails.

    Outside `enable_failover`, a failure of `primary_storage` is raised. After a failure,
    every write goes to `fallback_storage` until `upload_pending_files` has emptied it. Therefore
    `primary_storage` never has a file without the files that were written before it.
    Each write to `primary_storage` runs through `run_write`, which may make space and repeat it.
    """

    def __init__(
        self, storage: RetryingStorage, run_write: WriteRunner = lambda write_fn: write_fn()
    ) -> None:
        super().__init__(storage.wrapped_storage, storage.retry_seconds)
        self.primary_storage = storage
        self.fallback_storage = RetryingStorage(
            LocalStorage(get_fallback_path(storage.url)), storage.retry_seconds
        )
        self._run_write = run_write
        self._pending_marker = PendingUploadMarker(storage.url)
        self._is_diverted = False
        # Retries would slow every save during a long outage.
        self._primary_without_retries = RetryingStorage(storage.wrapped_storage, 0)
        # True if the pending files belong to a run that the user has deleted. `list` omits them.
        self.has_stale_pending_files = False
        self.is_failover_enabled = False
        self.has_warned_of_outage = False  # refers to the current outage
        self._outage_error: OSError | None = None
        self._primary_listing = DirectoryListing({}, [])  # the last listing plus later writes
        self._pending_files: dict[str, int] = {}
        self._lock = threading.Lock()

    @property
    def has_pending_files(self) -> bool:
        """Returns whether an outage is recorded or any file is pending upload."""
        return bool(self._outage_error or self._pending_files)

    @contextlib.contextmanager
    def enable_failover(self) -> Iterator[None]:
        """Treats a failure of `primary_storage` during the block as an outage."""
        self.is_failover_enabled = True
        try:
            yield
        finally:
            self.is_failover_enabled = False

    @override
    def list(self) -> DirectoryListing:
        try:
            if not self._outage_error:
                self._primary_listing = self.primary_storage.list()
        except OSError as error:
            self._record_outage(error)
        fallback_files = {}
        with contextlib.suppress(NotADirectoryError):  # A writer reports an unusable cache.
            fallback_files = self.fallback_storage.list().file_sizes
        self.has_stale_pending_files = bool(
            fallback_files and not self.is_failover_enabled
        ) and self._pending_marker.is_run_deleted(self._primary_listing.file_sizes, fallback_files)
        self._pending_files = {} if self.has_stale_pending_files else fallback_files
        return DirectoryListing(
            self._pending_files | self._primary_listing.file_sizes,
            self._primary_listing.directories,
        )

    @override
    def create(self, name: str, chunks: Iterable[Chunk]) -> int:
        if not (self.is_failover_enabled and self.has_pending_files):
            try:
                return self._create_in_primary(name, chunks)
            except FileExistsError:
                raise
            except OSError as error:
                self._record_outage(error)
        if name.endswith(".json"):
            self._pending_marker.write(list(self._primary_listing.file_sizes))
        size_bytes = self._pending_files[name] = self.fallback_storage.create(name, chunks)
        self._warn_of_outage_once()
        return size_bytes

    @override
    def open(self, name: str) -> Any:
        return self.get_storage_for(name).open(name)

    @override
    def read_header(self, name: str, size_bytes: int) -> bytes:
        return self.get_storage_for(name).read_header(name, size_bytes)

    @override
    def delete(self, name: str) -> None:
        self.get_storage_for(name).delete(name)
        self._primary_listing.file_sizes.pop(name, None)

    def get_storage_for(self, name: str) -> Storage:
        """Returns the storage from which to read the file `name`."""
        if name in self._pending_files and name not in self._primary_listing.file_sizes:
            return self.fallback_storage
        return self._primary_without_retries if self._outage_error else self.primary_storage

    def divert_if_missing(self) -> None:
        """Starts an outage if the local directory is gone, which lasts until it is back.

        A write would create the directory under an empty mount point, where a remount hides it.
        """
        if self.is_failover_enabled and os.path.isabs(self.url) and not os.path.isdir(self.url):
            self._is_diverted = True
            self._record_outage(OSError(errno.ENOENT, "The directory no longer exists"))

    def is_primary_writable(self) -> bool:
        """Returns whether `primary_storage` accepts a small write, without retries."""
        if self._is_diverted and not os.path.isdir(self.url):
            return False
        with contextlib.suppress(OSError):
            check_writable(self._primary_without_retries)
            return True
        return False

    def upload_pending_files(self) -> bool:
        """Moves the pending files to `primary_storage` in name order.

        Returns False, and moves nothing, if `primary_storage` is still not writable.
        """
        if not self.is_primary_writable():
            return False
        for name in sorted(
            self.fallback_storage.list().file_sizes.keys() - self._primary_listing.file_sizes.keys()
        ):
            with self.fallback_storage.open(name) as file:
                self._create_in_primary(
                    name, ChunkIterable(functools.partial(iter_file_chunks, file))
                )
        self.clear_fallback_storage()
        self._outage_error = None
        if self.has_warned_of_outage:
            self.has_warned_of_outage = False
            log_info(f"{self.url} is writable again. Uploaded the pending checkpoints.")
        return True

    def clear_fallback_storage(self) -> None:
        """Discards the files in `fallback_storage`, which are uploaded or stale."""
        names = sorted(self.fallback_storage.list().file_sizes, reverse=True)  # manifests first
        deletion.delete_files(self.fallback_storage, names)
        self._pending_marker.remove()
        self._pending_files = {}

    def _create_in_primary(self, name: str, chunks: Iterable[Chunk]) -> int:
        size_bytes = self._run_write(lambda: self.primary_storage.create(name, chunks))
        self._primary_listing.file_sizes[name] = size_bytes
        return size_bytes

    def _record_outage(self, error: OSError) -> None:
        """Records `error` as an outage, or raises it if failover is disabled."""
        if not self.is_failover_enabled:
            raise error
        self._outage_error = error.with_traceback(None)

    def _warn_of_outage_once(self) -> None:
        """Logs one warning per outage that checkpoints are being saved to local disk."""
        with self._lock:
            if self.has_warned_of_outage or not self._outage_error:
                return
            self.has_warned_of_outage = True
            log_warning(
                f"Can't write to {self.url}: {self._outage_error.strerror or self._outage_error}. "
                f"Training continues, and checkpoints are saved to {self.fallback_storage.url} "
                "until they can be uploaded. "
                "If this machine is lost first, they are lost with it."
                + (
                    f" {disk_full.format_disk_full_hint(self._primary_without_retries)}"
                    if disk_full.is_disk_full_error(self._outage_error)
                    else ""
                )
            )
