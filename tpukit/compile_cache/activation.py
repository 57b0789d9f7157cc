"""Makes JAX use tpukit's compilation cache, and uploads new entries during training."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tpukit import environment
from tpukit.compile_cache import durable_cache, local_cache
from tpukit.compile_cache.durable_cache import DurableCache, Location
from tpukit.compile_cache.local_cache import LocalCache
from tpukit.console import log_info_once

# The interval between uploads is this fraction of the training time so far. The first programs are
# therefore stored promptly, and a model that keeps compiling causes few requests.
UPLOAD_INTERVAL_FRACTION, MAX_UPLOAD_INTERVAL_SECONDS = 0.1, 60


class CompilationCache:
    """Serves JAX's compiled programs from `directory`, backed by an optional durable cache."""

    def __init__(self, directory: Path) -> None:
        self._local = LocalCache(directory)
        self._local.create_directory()
        self._local.evict_entries()
        self._durable: DurableCache | None = None
        self._used_names: set[str] = set()
        self._has_new_entries = threading.Event()

    def set_durable_location(self, location: Location | None) -> None:
        """Uses the durable cache at `location`.

        Between calls, the user may mount Drive or sign in, so a failed listing is repeated.
        """
        durable = self._durable
        if not durable or durable.location != location or durable.has_failed_to_list:
            self._durable = DurableCache(location, self._local) if location else None

    def get_program(self, key: str) -> bytes | None:
        """Returns the compiled program for `key`, or None on a miss."""
        program = self._local.read_program(name := local_cache.get_entry_name(key))
        if not program and self._durable:
            program = self._durable.download_program(name)
        if program:
            self._record_use(name)
        return program

    def put_program(self, key: str, program: bytes) -> None:
        """Stores the compiled `program` for `key`."""
        self._local.write_program(name := local_cache.get_entry_name(key), program)
        self._record_use(name)

    def _record_use(self, name: str) -> None:
        self._used_names.add(name)
        self._has_new_entries.set()

    @contextlib.contextmanager
    def upload_in_background(self) -> Iterator[None]:
        """Uploads the entries that this process has used, until the context exits."""
        is_exiting, start_time = threading.Event(), time.monotonic()

        def upload_until_exit() -> None:
            is_last_upload = False
            while self._durable and not is_last_upload:
                self._has_new_entries.wait()
                self._has_new_entries.clear()
                is_last_upload = is_exiting.is_set()
                self._durable.upload_entries(self._used_names.copy())
                interval_seconds = (time.monotonic() - start_time) * UPLOAD_INTERVAL_FRACTION
                is_exiting.wait(min(interval_seconds, MAX_UPLOAD_INTERVAL_SECONDS))

        self._has_new_entries.set()
        thread = durable_cache.start_thread(upload_until_exit)
        try:
            yield
        finally:
            is_exiting.set()
            self._has_new_entries.set()
            thread.join(durable_cache.TIMEOUT_SECONDS)
            self._local.evict_entries()


_get_cache = functools.cache(CompilationCache)


def enable_cache() -> CompilationCache | None:
    """Enables and returns the cache if Keras runs on JAX, unless the user configured JAX's own.

    Raises `UsageError` if `TPUKIT_COMPILE_CACHE` is not a valid location.
    """
    keras = sys.modules.get("keras")
    if not keras or keras.backend.backend() != "jax" or environment.is_legacy_keras_enabled():
        return None
    from tpukit.compat.jax import compilation_cache

    if compilation_cache.is_configured_by_user():
        return None
    if durable_cache.is_cache_disabled():
        compilation_cache.uninstall_cache()
        return None
    location, directory = durable_cache.find_location(), local_cache.get_local_directory()
    try:
        cache = _get_cache(directory)
    except OSError as error:
        log_info_once(
            f"Compiled code is not cached: {error}. Set TPUKIT_CACHE_DIR to a private directory."
        )
        return None
    cache.set_durable_location(location)
    compilation_cache.install_cache(str(directory), cache.get_program, cache.put_program)
    return cache


def upload_in_background() -> contextlib.AbstractContextManager[None]:
    """Enables the cache, and returns a context in which its new entries are uploaded."""
    cache = enable_cache()
    return cache.upload_in_background() if cache else contextlib.nullcontext()
