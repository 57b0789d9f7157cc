"""Classifies and hashes the leaves of an object graph: scalars, arrays, tables and rows."""

import datetime
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from tpukit.checkpoint.format import array_conversion
from tpukit.compat import models
from tpukit.dataset import copy_registry
from tpukit.fingerprint import user_code
from tpukit.hashing import hash_array, hash_value

MIN_ROW_COUNT = 8  # A shorter sequence is a setting, such as the mean of each color channel.
MAX_READ_BYTES = 2 << 30  # More data than this on disk is sampled.
SAMPLED_ROW_COUNT = 64
NUMBER_TYPES: Any = (type(None), bool, int, float, np.integer, np.floating, np.bool_)
SCALAR_TYPES: Any = (*NUMBER_TYPES, complex, np.generic, str, bytes, os.PathLike)
_ON_DISK_PACKAGES = {"dask", "h5py", "polars", "pyarrow", "xarray", "zarr"}


def is_symbolic(value: Any) -> bool:
    """Returns whether `value` is a placeholder that tracing left behind."""
    jax = sys.modules.get("jax")
    is_tracer = bool(jax and isinstance(value, jax.core.Tracer))
    return is_tracer or models.is_framework_instance(value, "KerasTensor", "SymbolicTensor")


def is_timestamp(value: Any) -> bool:
    """Returns whether `value` is a result of `time.time()` or `datetime.now()`."""
    if isinstance(value, datetime.datetime):
        return bool(value.microsecond)
    return isinstance(value, float) and 1.5e9 < value < 4e9 and not value.is_integer()


def is_array(value: Any) -> bool:
    """Returns whether `value` is an array, tensor or table of any library."""
    cls = type(value)
    if models.is_variable(value) or is_symbolic(value) or isinstance(value, np.generic):
        return False
    return (
        (hasattr(cls, "__array__") and hasattr(cls, "shape"))
        or hasattr(cls, "tocsr")
        or models.is_framework_instance(value, "RaggedTensor", "SparseTensor")
    )


def is_table(value: Any) -> bool:
    """Returns whether `value` is a pandas `DataFrame` or `Series`."""
    return hasattr(type(value), "iloc")


def list_columns(table: Any) -> dict[Any, Any]:
    """Returns the columns of the pandas `table` by name."""
    return {table.name: table} if table.ndim == 1 else dict(table.items())


def is_row(value: Any) -> bool:
    """Returns whether `value` is data: a scalar, an array, an image or a record of those."""
    if isinstance(value, Mapping | list | tuple):
        return all(map(is_row, list(value.values() if isinstance(value, Mapping) else value)[:8]))
    if isinstance(value, SCALAR_TYPES) or hasattr(type(value), "__array_interface__"):
        return True
    methods = user_code.list_methods(type(value), user_code.is_user_defined)
    has_only_data = not callable(value) and all(m.__name__.startswith("__") for m in methods)
    return is_array(value) or (user_code.is_user_defined(value) and has_only_data)


def normalize_row(value: Any, strings: set[str]) -> Any:
    """Returns `value` as Python literals that are equal in every process.

    Each string in `value` is added to `strings`.
    """
    match value:
        case _ if type(value) in (int, float):  # the common case, before the slower checks below
            return value
        case str() | bytes() | os.PathLike():
            strings.add(string := os.fsdecode(value))
            return copy_registry.restore_source_paths(string)
        case np.generic():
            return value.item()
        case None | int() | float() | complex():
            return value
        case Mapping():
            return {key: normalize_row(value[key], strings) for key in sorted(value, key=repr)}
        case set() | frozenset():
            return sorted((normalize_row(item, strings) for item in value), key=repr)
        case list() | tuple():
            return [normalize_row(item, strings) for item in value]
        case _ if is_array(value) or hasattr(value, "__array_interface__"):
            return hash_array_contents(value)
    attributes = getattr(value, "__dict__", {}).values()
    return [normalize_row(attribute, strings) for attribute in attributes if is_row(attribute)]


def split_columns(array: Any) -> list[Any]:
    """Returns views of the columns of `array`, or `[]` if it is not a dense array in memory."""
    if is_table(array):
        return [array.index, *([array] if array.ndim == 1 else (c for _, c in array.items()))]
    is_dense = hasattr(array, "__array__") and not models.is_framework_instance(
        array, "RaggedTensor"
    )
    return [array_conversion.to_host_array(array)] if is_dense and not _is_on_disk(array) else []


def hash_array_contents(array: Any) -> str:
    """Returns the dtype, shape and checksum of `array`, in its row order."""
    if models.is_framework_instance(array, "RaggedTensor", "SparseTensor"):
        components = sys.modules["tensorflow"].nest.flatten(array, expand_composites=True)
    elif hasattr(array, "tocsr"):
        components = [getattr(array.tocsr(), name) for name in ("data", "indices", "indptr")]
    elif _is_on_disk(array) and array.shape:
        stride = max(1, array.shape[0] // SAMPLED_ROW_COUNT)
        row_count = 1 if is_sampled(array) else stride
        components = (array[row : row + row_count] for row in range(0, array.shape[0], stride))
    else:
        return hash_array(array_conversion.to_host_array(array))
    digests = [hash_array(array_conversion.to_host_array(part)) for part in components]
    return f"array{list(array.shape)} {hash_value(digests)}"


def hash_sample(value: Any, max_bytes: float) -> str:
    """Returns a digest of the array, table or list `value`.

    Only a sample is read of a list, of an array of objects, and of an array over `max_bytes`.
    """
    if isinstance(value, list):
        return hash_value([len(value), normalize_row(value[:: len(value) // 256 + 1], set())])
    checksum = xxhash.xxh3_64()
    for array in map(np.asarray, split_columns(value) or [value]):
        if array.dtype.hasobject:
            checksum.update(hash_sample(array.flat[:: array.size // 256 + 1].tolist(), 0).encode())
        elif array.nbytes > max_bytes or is_sampled(value):
            checksum.update(array.flat[:: array.size // 8191 + 1].view(np.uint8))
        else:
            checksum.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return checksum.hexdigest()


def is_sampled(array: Any) -> bool:
    """Returns whether `array` is on disk and too large to read in full."""
    return (
        _is_on_disk(array)
        and bool(array.shape)
        and array_conversion.to_host_array(array[:1]).nbytes * array.shape[0] > MAX_READ_BYTES
    )


def _is_on_disk(array: Any) -> bool:
    is_large_map = isinstance(array, np.memmap) and array.nbytes > MAX_READ_BYTES
    return is_large_map or user_code.get_package_name(array) in _ON_DISK_PACKAGES


def is_small(value: Any) -> bool:
    """Returns whether `value` is a setting, as opposed to something with a value for each row."""
    if isinstance(value, Mapping | list | tuple | set):
        items = value.values() if isinstance(value, Mapping) else value
        return len(value) < MIN_ROW_COUNT and all(map(is_small, items))
    return not is_array(value) or not value.shape or value.shape[0] < MIN_ROW_COUNT
