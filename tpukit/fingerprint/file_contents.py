"""Hashes the contents of data files, as far as that takes a small part of an epoch."""

import contextlib
import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tpukit import environment, parallel
from tpukit.console import logger
from tpukit.dataset import copy_registry
from tpukit.dataset.local_files import FileStat
from tpukit.errors import TpukitError
from tpukit.fingerprint import values
from tpukit.fingerprint.comparison import Fields
from tpukit.hashing import hash_value
from tpukit.storage.base import CHUNK_BYTES
from tpukit.storage.paths import split_bucket_url
from tpukit.storage.retry import call_with_retries

URL_PREFIXES = "gs://", "s3://"
MAX_FILE_COUNT, MAX_READ_FILE_COUNT = 200_000, 50_000
SAMPLED_FILE_COUNT, SAMPLED_DRIVE_FILE_COUNT, SAMPLED_BYTES = 1024, 16, 32 << 20


class FileDigests(NamedTuple):
    """Holds digests by key suffix, and what stands for the contents that were not read.

    `mtime_digest` is empty if everything was read, and None if nothing stands for the rest.
    """

    fields: Fields
    mtime_digest: str | None = ""


def hash_files(paths: set[str]) -> list[FileDigests]:
    """Returns digests of the prepared files, the local files and the objects among `paths`."""
    prepared = sorted(filter(None, map(copy_registry.get_name_and_checksum, paths)))
    local_paths = sorted(
        (p for p in paths if "://" not in p), key=copy_registry.restore_source_paths
    )
    urls = sorted(p for p in paths if p.startswith(URL_PREFIXES) and not copy_registry.find_copy(p))
    digests = [FileDigests({"prepared": hash_value(prepared)} if prepared else {})]
    groups: list[tuple[Any, list[str]]] = [(_hash_local_files, local_paths)]
    groups += [(_hash_objects, [u for u in urls if u.startswith(p)]) for p in URL_PREFIXES]
    for hash_group, names in groups:
        try:
            digests += [hash_group(names)] if names else []
        except (OSError, TpukitError) as error:  # A worker may read what this process can't.
            logger.debug("Can't read %s", names[0], exc_info=error)
            digests.append(FileDigests({}, None))
    return digests


def is_on_drive(path: str) -> bool:
    """Returns whether `path` is on Drive, where every file operation is slow."""
    return environment.find_drive_root(Path(path).absolute()) is not None


def _hash_local_files(paths: list[str]) -> FileDigests:
    is_slow = is_on_drive(paths[0])
    max_count = SAMPLED_FILE_COUNT if is_slow else MAX_FILE_COUNT
    files = list(
        filter(None, parallel.map_adaptively(_stat_file, _sample_evenly(paths, max_count)))
    )
    if not files:
        return FileDigests({})
    sizes = [file.size_bytes for file in files]
    read_files, max_bytes = files, values.MAX_READ_BYTES
    if is_slow or len(files) > MAX_READ_FILE_COUNT or sum(sizes) > max_bytes:
        read_files = _sample_evenly(
            files, SAMPLED_DRIVE_FILE_COUNT if is_slow else SAMPLED_FILE_COUNT
        )
        max_bytes = SAMPLED_BYTES // len(read_files)
    is_complete = len(read_files) == len(files) and max(sizes) <= max_bytes
    checksums = list(parallel.map_adaptively(lambda file: _hash_file(file, max_bytes), read_files))
    # Two samples are compared only if they were taken in the same way.
    method = "all" if is_complete else "drive_sample" if is_slow else "sample"
    fields = {method: hash_value([sizes, checksums])}
    fields |= {"bytes": f"{sum(sizes)} bytes"} if len(paths) <= max_count else {}
    mtimes = [
        file.mtime_ns
        for file in ([] if is_complete else files)
        if not copy_registry.get_name_and_checksum(file.name)
    ]
    if not mtimes:
        return FileDigests(fields)
    return FileDigests(fields, hash_value(mtimes) if len(paths) <= max_count else None)


def _hash_objects(urls: list[str]) -> FileDigests:
    """Returns a digest of the objects at `urls`, which have one scheme, from their metadata."""
    # These load Google's client, which is slow to import.
    from tpukit.dataset.bucket_files import open_bucket
    from tpukit.storage.gcs_objects import MAX_CONNECTIONS

    sample = list(map(split_bucket_url, _sample_evenly(urls, SAMPLED_FILE_COUNT)))
    scheme = sample[0][0]
    clients = {bucket: open_bucket(scheme, bucket) for bucket in {parts[1] for parts in sample}}

    def fetch_metadata(url_parts: tuple[str, str, str]) -> Any:
        _, bucket, name = url_parts
        with contextlib.suppress(FileNotFoundError):  # It is a prefix or a pattern.
            return clients[bucket].get_metadata(name) if name else None
        return None

    objects = filter(None, parallel.map_in_threads(fetch_metadata, sample, MAX_CONNECTIONS))
    checksums = [(metadata.size_bytes, metadata.content_id) for metadata in objects]
    if not checksums:
        return FileDigests({}, None)
    key = "objects" if scheme == "gs" else "s3_objects"
    return FileDigests({key: hash_value(checksums)}, "" if len(sample) == len(urls) else None)


def _stat_file(path: str) -> FileStat | None:
    with contextlib.suppress(OSError, ValueError):  # Most strings name no file.
        result = call_with_retries(lambda: os.stat(path))
        return FileStat.from_stat_result(path, result) if stat.S_ISREG(result.st_mode) else None
    return None


def _hash_file(file: FileStat, max_bytes: int) -> int:
    """Returns a checksum of `file`, or of its two ends if it is larger than `max_bytes`."""
    size, half, checksum = file.size_bytes, max_bytes // 2, xxhash.xxh3_64()
    with open(file.name, "rb", buffering=0) as opened:
        for start, stop in [(0, size)] if size <= max_bytes else [(0, half), (size - half, size)]:
            for offset in range(start, stop, CHUNK_BYTES):
                checksum.update(os.pread(opened.fileno(), min(CHUNK_BYTES, stop - offset), offset))
    return checksum.intdigest()


def _sample_evenly[T](items: list[T], max_count: int) -> list[T]:
    return items[:: -(-len(items) // max_count)]
