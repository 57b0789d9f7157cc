"""Finds the files of the compilation cache for `tpukit clean`."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from tpukit import parallel
from tpukit.compile_cache import durable_cache, local_cache
from tpukit.errors import TpukitError
from tpukit.storage import open_storage


def find_caches(directory: str | None) -> Iterator[tuple[str, int, Callable[[], None]]]:
    """Yields the URL, size in bytes and delete function of each cache that has files.

    If `directory` is None, searches the local cache and the configured durable cache. Otherwise,
    searches `directory` and the default location within it.
    """
    if directory is None:
        patterns = {str(local_cache.get_local_directory()): local_cache.ENTRY_FILE_PATTERN}
        if location := durable_cache.find_location():
            patterns[location.url] = durable_cache.BUNDLE_FILE_PATTERN
    else:
        urls = directory, f"{directory.rstrip('/')}/{durable_cache.DEFAULT_DIRECTORY_NAME}"
        patterns = dict.fromkeys(urls, durable_cache.BUNDLE_FILE_PATTERN)
    for url, pattern in patterns.items():
        with contextlib.suppress(OSError, TpukitError):  # The other candidates are still valid.
            storage = open_storage(url)
            file_sizes = storage.list().file_sizes
            if names := list(filter(pattern.fullmatch, file_sizes)):
                delete_fn = functools.partial(parallel.run_in_threads, storage.delete, names)
                yield storage.url, sum(file_sizes[name] for name in names), delete_fn
