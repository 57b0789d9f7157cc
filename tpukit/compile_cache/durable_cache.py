"""Stores compiled programs in durable storage, as a few bundles.

A bundle is a `.bin` file of concatenated entries and a `.json` index of their names and sizes. Each
entry has its own checksum, so a corrupt file of either type causes only cache misses.
"""

import collections
import contextlib
import errno
import functools
import io
import itertools
import json
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tpukit import environment
from tpukit.compile_cache import local_cache
from tpukit.compile_cache.local_cache import LocalCache
from tpukit.console import log_warning, logger
from tpukit.errors import TpukitError
from tpukit.storage import open_storage
from tpukit.storage.base import Storage, iter_file_chunks
from tpukit.storage.paths import is_bucket_url, normalize_bucket_url, resolve_local_path

DEFAULT_DIRECTORY_NAME = "tpukit-compile-cache"
BUNDLE_FILE_PATTERN = re.compile(r"(compiled-\d{19}-[0-9a-f]{8})\.(bin|json)(\.\w+\.partial)?")
MAX_BUNDLE_COUNT = 32
MAX_MERGED_BYTES = 16 << 20  # An upload rewrites this process's last bundle up to this size.
# Training waits for a transfer for this timeout, plus the time that its size takes at this rate.
TIMEOUT_SECONDS, MIN_BYTES_PER_SECOND = 10.0, 5e6


class Location(NamedTuple):
    """Holds the `url` of a durable cache, and whether `TPUKIT_COMPILE_CACHE` names it."""

    url: str
    is_explicit: bool = False


def is_cache_disabled() -> bool:
    """Returns whether `TPUKIT_COMPILE_CACHE` is `off`."""
    return os.environ.get("TPUKIT_COMPILE_CACHE", "").strip().lower() == "off"


def find_location() -> Location | None:
    """Returns the location of the durable cache, or None if the user has no durable storage.

    The default never depends on a checkpoint directory, which someone else may have written.
    """
    if (url := os.environ.get("TPUKIT_COMPILE_CACHE")) and not is_cache_disabled():
        url = normalize_bucket_url(url) if is_bucket_url(url) else str(resolve_local_path(url))
        return Location(url, is_explicit=True)
    if bucket := os.environ.get("TPUKIT_BUCKET"):
        return Location(f"{normalize_bucket_url(bucket)}/{DEFAULT_DIRECTORY_NAME}")
    drive_root = environment.find_mounted_drive()
    # A shortcut to another user's directory appears as a symbolic link.
    if drive_root and not os.path.islink(drive_root / DEFAULT_DIRECTORY_NAME):
        return Location(str(drive_root / DEFAULT_DIRECTORY_NAME))
    return None


def start_thread(operation: Callable[[], object]) -> threading.Thread:
    """Runs `operation` in a daemon thread, so that stalled storage never blocks an exit."""
    thread = threading.Thread(target=operation, name="tpukit-compile-cache", daemon=True)
    thread.start()
    return thread


class DurableCache:
    """Copies entries between `local` and the bundles at `location`.

    The constructor starts to read the indexes. A bundle is downloaded when JAX first requests one
    of its entries, so the programs of other models and other hardware are never transferred.
    """

    def __init__(self, location: Location, local: LocalCache) -> None:
        self.location, self._local = location, local
        self._storage: Storage | None = None
        self._indexes: dict[str, dict[str, int]] = {}  # entry sizes by name, for each bundle's stem
        self._downloaded_stems: set[str] = set()
        self._last_uploaded_stem = ""
        self.has_failed_to_list = self._has_warned = self._has_timed_out = False
        self._index_deadline = time.monotonic() + TIMEOUT_SECONDS
        self._index_thread = start_thread(self._read_indexes)

    def download_program(self, name: str) -> bytes | None:
        """Returns the program of the entry `name`, or None if no bundle supplies it in time."""
        self._index_thread.join(self._index_deadline - time.monotonic())
        for stem, index in sorted(self._indexes.copy().items(), reverse=True):
            if name in index and stem not in self._downloaded_stems and not self._has_timed_out:
                self._downloaded_stems.add(stem)
                thread = start_thread(functools.partial(self._download_bundle, stem, index))
                thread.join(TIMEOUT_SECONDS + sum(index.values()) / MIN_BYTES_PER_SECOND)
                self._has_timed_out = thread.is_alive()
                if program := self._local.read_program(name):
                    return program
        return None

    def upload_entries(self, names: Iterable[str]) -> None:
        """Uploads, as one bundle, the local entries among `names` that no bundle has."""
        self._index_thread.join()
        try:
            storage = self._open_storage()
            self._upload_bundle(storage, set(names).difference(*self._indexes.copy().values()))
        except (OSError, TpukitError) as error:
            if not self._has_warned:
                self._has_warned = True
                log_warning(
                    f"Can't store compiled code in {self.location.url}: {error}\n"
                    "Training continues, but a new VM will compile again. "
                    "Set TPUKIT_COMPILE_CACHE to another location, or to off."
                )

    def _open_storage(self) -> Storage:
        """Returns the storage, or raises `OSError` if it is a default location and is public."""
        if not self._storage:
            storage = open_storage(self.location.url)
            if not self.location.is_explicit and storage.is_public():
                raise PermissionError("The bucket is public.")
            self._storage = storage
        return self._storage

    def _read_indexes(self) -> None:
        """Reads the indexes of the newest bundles concurrently."""
        try:
            stems = list(_get_bundle_sizes(self._open_storage().list().file_sizes))
        except (OSError, TpukitError) as error:
            self.has_failed_to_list = True
            return logger.debug("Can't list %s", self.location.url, exc_info=error)
        operations = [functools.partial(self._read_index, s) for s in stems[:MAX_BUNDLE_COUNT]]
        for thread in list(map(start_thread, operations)):
            thread.join()
        return None

    def _read_index(self, stem: str) -> None:
        """Records the index of the bundle `stem`, unless that index is missing or corrupt."""
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            index = json.loads(self._read_file(f"{stem}.json"))
            if all(
                local_cache.ENTRY_FILE_PATTERN.fullmatch(name) and isinstance(size_bytes, int)
                for name, size_bytes in index.items()
            ):
                self._indexes[stem] = index

    def _download_bundle(self, stem: str, index: dict[str, int]) -> None:
        """Copies the valid entries of the bundle `stem` to local disk.

        The other entries of `index` are no longer counted as stored, so they are uploaded again.
        """
        valid_entries = {}
        with contextlib.suppress(OSError):
            bundle = io.BytesIO(self._read_file(f"{stem}.bin"))
            for name, size_bytes in index.items():
                if program := local_cache.decode_entry(name, bundle.read(size_bytes)):
                    self._local.write_program(name, program)
                    valid_entries[name] = size_bytes
        self._indexes[stem] = valid_entries

    def _read_file(self, name: str) -> bytes:
        with self._open_storage().open(name) as file:
            return b"".join(iter_file_chunks(file))

    def _upload_bundle(self, storage: Storage, names: set[str]) -> None:
        """Writes the entries `names` to `storage`, then deletes superseded and old bundles."""
        if not (entries := self._read_local_entries(names)):
            return
        superseded_stem = self._last_uploaded_stem
        last_index = self._indexes.get(superseded_stem, {})
        if sum(last_index.values()) <= MAX_MERGED_BYTES:
            entries |= self._read_local_entries(last_index)
        else:
            superseded_stem = ""
        index = {name: len(entry) for name, entry in entries.items()}
        if storage.get_free_bytes() < local_cache.MAX_CACHE_BYTES:
            raise OSError(errno.ENOSPC, "The remaining space is reserved for checkpoints.")
        stem = f"compiled-{time.time_ns():019}-{secrets.token_hex(4)}"
        storage.create(f"{stem}.bin", list(entries.values()))
        storage.create(f"{stem}.json", [json.dumps(index).encode()])
        self._indexes[stem] = index
        self._downloaded_stems.add(stem)
        self._last_uploaded_stem = stem
        self._delete_old_bundles(storage, superseded_stem)

    def _read_local_entries(self, names: Iterable[str]) -> dict[str, bytes]:
        """Returns the valid local entries among `names`, up to a quarter of the size limit."""
        entries, remaining_bytes = {}, local_cache.MAX_CACHE_BYTES // 4
        for name in names:
            if (program := self._local.read_program(name)) and len(program) <= remaining_bytes:
                entries[name] = local_cache.encode_entry(name, program)
                remaining_bytes -= len(program)
        return entries

    def _delete_old_bundles(self, storage: Storage, superseded_stem: str) -> None:
        """Deletes the bundle `superseded_stem`, and the oldest bundles that exceed the limits."""
        file_sizes = storage.list().file_sizes
        bundle_sizes = _get_bundle_sizes(file_sizes)
        bundle_sizes.pop(superseded_stem, None)
        total_sizes = itertools.accumulate(bundle_sizes.values())
        kept_count = sum(total_bytes <= local_cache.MAX_CACHE_BYTES for total_bytes in total_sizes)
        kept_stems = list(bundle_sizes)[: min(kept_count, MAX_BUNDLE_COUNT)]
        for match in filter(None, map(BUNDLE_FILE_PATTERN.fullmatch, file_sizes)):
            if match[1] not in kept_stems:
                self._indexes.pop(match[1], None)
                storage.delete(match[0])


def _get_bundle_sizes(file_sizes: dict[str, int]) -> dict[str, int]:
    """Returns the size of each bundle in the listing `file_sizes` by stem, newest first."""
    bundle_sizes: collections.Counter[str] = collections.Counter()
    for name in sorted(file_sizes, reverse=True):
        if match := BUNDLE_FILE_PATTERN.fullmatch(name):
            bundle_sizes[match[1]] += file_sizes[name]
    return bundle_sizes
