"""Caches file digests, so that an unchanged file is never hashed twice."""

import contextlib
import functools
import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from typing import NamedTuple

import google_crc32c

from tpukit import environment, parallel
from tpukit.dataset import local_files
from tpukit.dataset.local_files import FileSelection
from tpukit.errors import DatasetError

# Above this mean size, hashing takes long enough to use threads even on a local disk.
SMALL_FILE_BYTES = 256 << 10


class FileDigest(NamedTuple):
    """Holds the hashes of one file's contents."""

    sha256: str  # Identifies the contents.
    crc32c: int  # The checksum that Cloud Storage can verify.


def hash_file(selection: FileSelection, name: str) -> FileDigest:
    """Reads the file `name` from `selection` and returns its digest."""
    sha256, crc32c = hashlib.sha256(), 0
    for chunk in selection.read_chunks(name):
        sha256.update(chunk)
        crc32c = google_crc32c.extend(crc32c, chunk)
    return FileDigest(sha256.hexdigest(), crc32c)


def load_cached_digests(selection: FileSelection) -> dict[str, FileDigest]:
    """Returns the cached digests, by name, of the files in `selection` that are unchanged."""
    query = "SELECT sha256, crc32c FROM files WHERE path = ? AND stamp = ?"
    with _open_database() as database:
        return {
            name: FileDigest(*row)
            for name in selection.names
            for row in database.execute(query, _make_cache_key(selection, name))
        }


def compute_digests(
    selection: FileSelection, names: list[str], update_progress: Callable[[int], object]
) -> dict[str, FileDigest]:
    """Hashes the files `names` in `selection`, and caches the digests even if interrupted.

    `update_progress` receives the size in bytes of each hashed file.
    """
    compute_digest = functools.partial(hash_file, selection)
    if sum(map(selection.get_size_bytes, names)) < len(names) * SMALL_FILE_BYTES:
        results = local_files.map_small_files(selection.root, compute_digest, names)
    else:
        results = parallel.map_in_threads(compute_digest, names)
    digests = {}
    try:
        for name, digest in zip(names, results, strict=True):
            digests[name] = digest
            update_progress(selection.get_size_bytes(name))
    finally:
        rows = ((*_make_cache_key(selection, name), *digest) for name, digest in digests.items())
        with _open_database() as database:
            database.executemany("REPLACE INTO files VALUES (?, ?, ?, ?)", rows)
    return digests


@contextlib.contextmanager
def _open_database() -> Iterator[sqlite3.Connection]:
    """Yields a connection to the digest database, and commits on exit."""
    path = environment.get_cache_directory() / "digests-1.sqlite"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as database, database:
            database.execute("PRAGMA synchronous = NORMAL")
            database.execute(
                "CREATE TABLE IF NOT EXISTS files (path PRIMARY KEY, stamp, sha256, crc32c)"
            )
            yield database
    except (OSError, sqlite3.Error) as error:
        raise DatasetError(
            f"Can't use the cache {path}: {error}.\n"
            "Delete that file, or set TPUKIT_CACHE_DIR to a writable directory."
        ) from error


def _make_cache_key(selection: FileSelection, name: str) -> tuple[bytes, str]:
    """Returns the values of the `path` and `stamp` columns for the file `name` in `selection`."""
    return os.fsencode(selection.get_path(name)), selection.stats[name].fingerprint
