"""Writes, verifies and reads the checksummed files that store the arrays of a checkpoint."""

import errno
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash

from tpukit.checkpoint.format import arrays
from tpukit.checkpoint.format.arrays import Array, LazyArray, LazyArrays
from tpukit.checkpoint.format.manifest import (
    ArrayFileInfo,
    ArrayIndex,
    ArrayMetadata,
    CorruptCheckpointError,
)
from tpukit.hashing import iter_array_chunks
from tpukit.storage.base import (
    Chunk,
    ChunkIterable,
    Storage,
    compute_size_and_checksum,
    iter_file_chunks,
)

# Enough files to saturate several connections, and few enough for a Drive directory.
MAX_FILES_PER_GROUP = 16
MIN_FILE_BYTES = 16 << 20

type FileLayout = dict[str, LazyArrays]


def plan_file_layout(array_groups: Sequence[LazyArrays], stem: str) -> FileLayout:
    """Distributes `array_groups` evenly over files whose names begin with `stem`.

    No file contains arrays from two groups.
    """
    files: list[dict[str, LazyArray]] = []
    for lazy_arrays in array_groups:
        target_file_count = max(1, arrays.get_total_bytes(lazy_arrays) // MIN_FILE_BYTES)
        group_files: list[dict[str, LazyArray]] = [
            {} for _ in range(min(MAX_FILES_PER_GROUP, len(lazy_arrays), target_file_count))
        ]
        file_sizes = [0] * len(group_files)
        for name, lazy_array in sorted(lazy_arrays.items(), key=lambda item: -item[1].nbytes):
            smallest_index = file_sizes.index(min(file_sizes))
            group_files[smallest_index][name] = lazy_array
            file_sizes[smallest_index] += lazy_array.nbytes
        # With the widest dtypes first, each array is aligned for a reader that maps the file.
        files += (
            dict(sorted(file_arrays.items(), key=lambda item: -item[1].dtype.itemsize))
            for file_arrays in filter(None, group_files)
        )
    return {f"{stem}-{index}.safetensors": file_arrays for index, file_arrays in enumerate(files)}


def write_arrays(
    storage: Storage, layout: FileLayout, parallel: bool, prefix: str = ""
) -> ArrayIndex:
    """Writes the files in `layout` to `storage` and returns their index.

    The index records each file name with `prefix` prepended, as a manifest references it.
    """
    metadata_by_name: dict[str, ArrayMetadata] = {}

    def generate_chunks(filename: str) -> Iterator[Chunk]:
        yield arrays.encode_header(layout[filename])
        for name, lazy_array in layout[filename].items():
            chunks = _stream_and_index_array(name, lazy_array, prefix + filename, metadata_by_name)
            # Copy when streaming: a view that `storage` retains would keep its tensor alive.
            yield from chunks if parallel else map(bytes, chunks)

    def write_file(filename: str) -> ArrayFileInfo:
        storage.create(filename, chunks := ChunkIterable(lambda: generate_chunks(filename)))
        return ArrayFileInfo(prefix + filename, *chunks.size_and_checksum)

    # A framework's device and graph are thread-local, so live arrays are read in this thread.
    with ThreadPoolExecutor(storage.max_concurrent_transfers, "tpukit-save") as pool:
        return ArrayIndex(
            tuple((pool.map if parallel else map)(write_file, layout)), metadata_by_name
        )


def compute_metadata(lazy_arrays: LazyArrays) -> ArrayIndex:
    """Returns an index with the checksums of `lazy_arrays`, without writing any file."""
    metadata_by_name: dict[str, ArrayMetadata] = {}
    for name, lazy_array in lazy_arrays.items():
        deque(_stream_and_index_array(name, lazy_array, "", metadata_by_name), maxlen=0)
    return ArrayIndex((), metadata_by_name)


def _stream_and_index_array(
    name: str, lazy_array: LazyArray, filename: str, metadata_by_name: dict[str, ArrayMetadata]
) -> Iterator[Chunk]:
    """Yields the bytes of `lazy_array`, then adds its metadata to `metadata_by_name`.

    Each chunk is hashed and checked for finiteness while it is in the CPU cache.
    """
    hasher, is_finite = xxhash.xxh3_128(), True
    for chunk in iter_array_chunks(lazy_array.read()):
        is_finite = is_finite and _is_finite_or_neg_inf(chunk)
        hasher.update(chunk := chunk.view(np.uint8))
        yield chunk
        del chunk  # a view would keep this array in memory while the next one is read
    if lazy_array.checksum not in ("", checksum := hasher.hexdigest()):
        raise OSError(errno.EINVAL, f"{name} has changed since this save began")
    metadata_by_name[name] = ArrayMetadata(
        lazy_array.dtype.name,
        lazy_array.shape,
        checksum,
        is_finite,
        filename,
        name,
        lazy_array.variable_path,
    )


def _is_finite_or_neg_inf(values: Array) -> bool:
    """Returns whether `values` has no NaN or +inf. Masks use -inf, so -inf is allowed."""
    if values.dtype.kind in "biu" or (is_finite := np.isfinite(values)).all():
        return True
    return bool((values[~is_finite] == -np.inf).all())


def copy_file(file_info: ArrayFileInfo, source: Storage, destination: Storage) -> None:
    """Copies the file that `file_info` describes from `source` to `destination`.

    If the file is corrupt, raises `CorruptCheckpointError` before writing anything.
    """
    with source.open(file_info.basename) as file:
        verify_file(file, file_info)
        destination.create(file_info.basename, ChunkIterable(lambda: iter_file_chunks(file)))


def verify_file(file: Any, file_info: ArrayFileInfo) -> None:
    """Raises `CorruptCheckpointError` unless `file` has the size and CRC32C in `file_info`."""
    if compute_size_and_checksum(iter_file_chunks(file)) != (file_info.size, file_info.crc32c):
        raise CorruptCheckpointError(f"{file_info.name} fails its checksum")


def read_arrays(
    file: Any,
    file_info: ArrayFileInfo,
    metadata_by_name: Mapping[str, ArrayMetadata] | None,
    load_into_memory: bool,
) -> LazyArrays:
    """Verifies and returns the arrays of `file` that `metadata_by_name` lists.

    If `metadata_by_name` is None, as in format 1, returns every array in `file`.
    `load_into_memory` keeps each array in memory after verifying it, so it is read only once.
    """
    if metadata_by_name is None or not load_into_memory:
        verify_file(file, file_info)
    arrays_by_key, requested_arrays = arrays.read_header(file, file_info.name, file_info.size), {}
    for name, metadata in (metadata_by_name or {}).items():
        lazy_array = arrays_by_key.get(metadata.key)
        if not lazy_array or (lazy_array.shape, lazy_array.nbytes) != (
            metadata.shape,
            metadata.nbytes,
        ):
            raise CorruptCheckpointError(
                f"{file_info.name} does not match the manifest entry for {name}"
            )
        requested_arrays[name] = lazy_array = arrays.apply_metadata(lazy_array, metadata)
        if load_into_memory:
            requested_arrays[name] = lazy_array.with_host_copy(array := lazy_array.read())
            if arrays.compute_checksum(array) != metadata.checksum:
                raise CorruptCheckpointError(f"{file_info.name} fails its checksum")
    return arrays_by_key if metadata_by_name is None else requested_arrays
