"""Reads and writes safetensors files, one array at a time.

The safetensors package loads an entire file into memory, holds the GIL while doing so, and cannot
load float8 into NumPy. The layout is a length, a JSON header and the raw bytes, so this module
streams it directly.
"""

import functools
import json
import math
import os
import re
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
import xxhash

from tpukit.checkpoint import device_arrays
from tpukit.checkpoint.format.manifest import ArrayMetadata, CorruptCheckpointError
from tpukit.hashing import iter_array_chunks

type Array = np.ndarray[Any, Any]

MAX_HEADER_BYTES = 100_000_000  # the limit in the safetensors specification
MAX_PREFETCH_BYTES = 32 << 20
MIN_THREADED_BYTES = 1 << 20
COPY_THREAD_COUNT = min(4, os.cpu_count() or 1)  # One core cannot saturate the memory bandwidth.
HEADER_PREFIX = b'{"__metadata__": {"writer": "tpukit"}'  # the start of every header

_DTYPE_BY_CODE: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "C64": np.dtype("complex64"),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODE_BY_DTYPE = {dtype: code for code, dtype in _DTYPE_BY_CODE.items()}
_SHARD_NAME_PATTERN = re.compile(r"(.*)\[(\d+:\d+(?:,\d+:\d+)*)\]")
_get_dtype_name = functools.cache(lambda dtype: dtype.name)  # NumPy recomputes it on each access

# "base": a frozen weight that is unchanged since the program loaded it.
# "steady": unchanged since the last save.
# "changing": expected to change, so change detection skips it.
# "gathered": reading it is a collective operation of all hosts, so it is read only once.
type ArrayRole = Literal["base", "steady", "unknown", "changing", "gathered"]


class LazyArray(NamedTuple):
    """An array that is not fetched until `read` is called. `read` may return a view."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[], Array]
    variable_path: str = ""  # the path of the Keras variable
    role: ArrayRole = "unknown"
    device_array: Any = None  # the JAX array, if it is on an accelerator
    checksum: str = ""  # empty if not computed yet
    wait_until_ready: Callable[[], object] = lambda: None  # blocks until the value is computed
    is_live_array: bool = False  # `read` returns the live array, which equals the stored array

    def with_host_copy(self, array: Array) -> "LazyArray":
        """Returns a `LazyArray` that reads from `array`, a copy in host memory."""
        return self._replace(read=lambda: array, device_array=None, wait_until_ready=lambda: None)

    @property
    def content_key(self) -> tuple[str, tuple[int, ...], str]:
        """Returns the dtype name, shape and checksum, which equal arrays have in common."""
        return _get_dtype_name(self.dtype), self.shape, self.checksum

    @property
    def nbytes(self) -> int:
        """Returns the size of the array in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


type LazyArrays = Mapping[str, LazyArray]


def is_supported_dtype(dtype: np.dtype[Any]) -> bool:
    """Returns whether an array file can store arrays of `dtype`."""
    return dtype in _CODE_BY_DTYPE or (dtype.itemsize == 1 and dtype.type.__module__ == "ml_dtypes")


def get_total_bytes(lazy_arrays: LazyArrays) -> int:
    """Returns the total size of `lazy_arrays` in bytes."""
    return sum(lazy_array.nbytes for lazy_array in lazy_arrays.values())


def read_with_prefetch(lazy_arrays: Iterable[LazyArray]) -> Generator[Array, None, None]:
    """Yields the values of `lazy_arrays` in order, prefetching up to two that are not large."""
    with ThreadPoolExecutor(2, "tpukit-read") as pool:
        futures: deque[Future[Array]] = deque()
        for lazy_array in lazy_arrays:
            while len(futures) > (2 if lazy_array.nbytes <= MAX_PREFETCH_BYTES else 0):
                yield futures.popleft().result()
            futures.append(pool.submit(lazy_array.read))
        while futures:
            yield futures.popleft().result()


def format_shard_name(name: str, slices: tuple[slice, ...], shape: tuple[int, ...]) -> str:
    """Returns the name of the shard at `slices` of the array with `name` and `shape`."""
    bounds = (
        axis_slice.indices(axis_size) for axis_slice, axis_size in zip(slices, shape, strict=True)
    )
    return f"{name}[{','.join(f'{start}:{stop}' for start, stop, _ in bounds)}]"


def compute_checksum(array: Array) -> str:
    """Returns the XXH3-128 hex digest of the bytes of `array`.

    128 bits identify an array among those stored, and a 32-bit CRC would not.
    """
    hasher = xxhash.xxh3_128()
    for chunk in iter_array_chunks(array):
        hasher.update(chunk.view(np.uint8))
    return hasher.hexdigest()


def add_checksums(lazy_arrays: Iterable[tuple[str, LazyArray]]) -> Iterator[tuple[str, LazyArray]]:
    """Yields the `(name, array)` pairs of `lazy_arrays` with their checksums, in any order.

    Large arrays are hashed in a thread pool, which also transfers JAX arrays from an accelerator.
    Other arrays are read in the calling thread, because TensorFlow's device is thread-local.
    """

    def add_checksum(name: str, array: LazyArray, values: Array | None) -> tuple[str, LazyArray]:
        if values is None:
            values = device_arrays.read_by_fastest_route(array.device_array)
        return name, array._replace(checksum=compute_checksum(values))

    futures: deque[Future[tuple[str, LazyArray]]] = deque()
    with ThreadPoolExecutor(COPY_THREAD_COUNT, "tpukit-checksum") as pool:
        for name, array in lazy_arrays:
            if array.checksum:
                yield name, array
            elif array.nbytes < MIN_THREADED_BYTES:
                yield add_checksum(name, array, array.read())
            else:
                values = array.read() if array.device_array is None else None
                futures.append(pool.submit(add_checksum, name, array, values))
            if len(futures) > COPY_THREAD_COUNT:  # Bounds memory: each read may be a copy.
                yield futures.popleft().result()
    yield from (future.result() for future in futures)


def encode_header(lazy_arrays: LazyArrays) -> bytes:
    """Returns the length-prefixed safetensors header for `lazy_arrays`.

    A dtype that safetensors does not define is stored as "U8".
    """
    fields, offset = json.loads(HEADER_PREFIX + b"}"), 0
    for name, lazy_array in lazy_arrays.items():
        fields[name] = {
            "dtype": _CODE_BY_DTYPE.get(lazy_array.dtype, "U8"),
            "shape": lazy_array.shape,
            "data_offsets": [offset, offset + lazy_array.nbytes],
        }
        offset += lazy_array.nbytes
    header = json.dumps(fields).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def apply_metadata(lazy_array: LazyArray, metadata: ArrayMetadata) -> LazyArray:
    """Returns the stored `lazy_array` with the dtype, shape and checksum in `metadata`."""
    dtype = metadata.numpy_dtype
    return LazyArray(
        dtype, metadata.shape, lambda: lazy_array.read().view(dtype), checksum=metadata.checksum
    )


def read_header(file: Any, filename: str, size_bytes: int) -> dict[str, LazyArray]:
    """Returns the arrays that the header of `file` lists, readable while `file` is open."""
    file.seek(0)
    header_bytes = int.from_bytes(file.read(8), "little")
    lazy_arrays, lock = {}, threading.Lock()
    try:
        header = json.loads(file.read(header_bytes if header_bytes <= MAX_HEADER_BYTES else 0))
        header.pop("__metadata__", None)
        for key, fields in header.items():
            dtype, shape = _DTYPE_BY_CODE[fields["dtype"]], tuple(map(int, fields["shape"]))
            start, stop = (8 + header_bytes + int(offset) for offset in fields["data_offsets"])
            read_fn = functools.partial(_read_array, file, lock, start, dtype, shape)
            lazy_arrays[key] = lazy_array = LazyArray(dtype, shape, read_fn)
            if min([*shape, start]) < 0 or stop > size_bytes or stop - start != lazy_array.nbytes:
                raise ValueError(key)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise CorruptCheckpointError(
            f"{filename} has a header that does not match its contents"
        ) from None
    return lazy_arrays


def _read_array(
    file: Any, lock: Any, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> Array:
    """Reads an array of `dtype` and `shape` from `file` at `offset`, while holding `lock`."""
    array = _allocate_aligned(dtype, shape)
    with lock:
        file.seek(offset)
        if file.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:
            raise CorruptCheckpointError("a checkpoint file was truncated while it was being read")
    return array


def _allocate_aligned(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """Returns an uninitialized array of `dtype` and `shape` that is aligned to 64 bytes."""
    # JAX and TensorFlow use 64-byte-aligned memory in place, and copy unaligned memory.
    size_bytes = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size_bytes + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size_bytes].view(dtype).reshape(shape)


def merge_shards(lazy_arrays: LazyArrays) -> dict[str, LazyArray]:
    """Returns `lazy_arrays` with the shards that several hosts saved merged into full arrays."""
    shards_by_name = defaultdict[str, list[tuple[tuple[slice, ...], LazyArray]]](list)
    merged_arrays = dict(lazy_arrays)
    for match in filter(None, map(_SHARD_NAME_PATTERN.fullmatch, lazy_arrays)):
        slices = tuple(slice(*map(int, bounds.split(":"))) for bounds in match[2].split(","))
        shards_by_name[match[1]].append((slices, merged_arrays.pop(match[0])))
    return merged_arrays | {
        name: _merge_array_shards(name, shards) for name, shards in shards_by_name.items()
    }


def _merge_array_shards(name: str, shards: list[tuple[tuple[slice, ...], LazyArray]]) -> LazyArray:
    """Returns a `LazyArray` that assembles the array `name` from `shards` when it is read."""
    dtype = shards[0][1].dtype
    axes = zip(*(slices for slices, _ in shards), strict=False)
    shape = tuple(max(axis_slice.stop for axis_slice in axis) for axis in axes)
    if math.prod(shape) != sum(math.prod(lazy_array.shape) for _, lazy_array in shards):
        raise CorruptCheckpointError(f"the shards of {name} do not cover its full shape")

    def read_array() -> Array:
        array = _allocate_aligned(dtype, shape)
        for slices, lazy_array in shards:
            array[slices] = lazy_array.read()
        return array

    return LazyArray(dtype, shape, read_array)
