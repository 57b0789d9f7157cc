"""Short digests of values and arrays that are deterministic across processes."""

import hashlib
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np

_CHUNK_BYTES = 4 << 20


def hash_value(value: Any) -> str:
    """Returns a digest of `value`, which is a number, a string or a container of either."""
    return "#" + hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:12]


def iter_array_chunks(array: np.ndarray[Any, Any]) -> Iterator[np.ndarray[Any, Any]]:
    """Yields the elements of `array` in C order, in flat chunks, without copying it in full."""
    elements = array.reshape(-1) if array.flags.c_contiguous else array.flat
    chunk_length = max(1, _CHUNK_BYTES // (array.itemsize or 1))
    for start in range(0, array.size, chunk_length):
        yield elements[start : start + chunk_length]


def hash_array(array: Any) -> str:
    """Returns the dtype, shape and checksum of `array`, such as `float32[4, 2] #0a1b2c3d`."""
    array, checksum = np.asarray(array), 0
    if array.dtype.hasobject:
        return f"text{list(array.shape)} {hash_value(array.tolist())}"
    for chunk in iter_array_chunks(array):
        checksum = google_crc32c.extend(checksum, chunk.view(np.uint8))
    return f"{array.dtype}{list(array.shape)} #{checksum:08x}"
