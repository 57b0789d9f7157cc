"""Makes the single copy of the state that a save writes while training continues."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tpukit.checkpoint import device_arrays, memory_limits
from tpukit.checkpoint.format import arrays
from tpukit.checkpoint.format.arrays import COPY_THREAD_COUNT, Array, LazyArray, LazyArrays
from tpukit.console import format_size, log_warning


class SnapshotCopier:
    """Copies arrays to device memory, else to host memory concurrently, else to NumPy buffers."""

    def __init__(self) -> None:
        # Reused across saves, because newly allocated memory is slow to page in.
        self._buffers: dict[str, Array] = {}
        self._has_warned = False

    def copy_arrays(self, lazy_arrays: LazyArrays) -> LazyArrays | None:
        """Returns copies of `lazy_arrays`, or None if they do not fit and must be streamed."""
        self._buffers = {
            name: buffer
            for name, buffer in self._buffers.items()
            if name in lazy_arrays and (buffer.dtype, buffer.shape) == lazy_arrays[name][:2]
        }
        required_bytes = sum(
            array.nbytes for name, array in lazy_arrays.items() if name not in self._buffers
        )
        try:
            if required_bytes > 1 << 20 and not memory_limits.can_allocate(
                required_bytes + max(array.nbytes for array in lazy_arrays.values())
            ):
                raise MemoryError
            copies = _copy_device_arrays(lazy_arrays, to_host=False) or _copy_device_arrays(
                lazy_arrays, to_host=True
            )
            copies |= self._copy_into_buffers(
                {name: array for name, array in lazy_arrays.items() if name not in copies}
            )
        except Exception as error:
            if not device_arrays.is_out_of_memory(error):
                raise
            self.release_buffers()
            self._warn_out_of_memory_once(lazy_arrays)
            return None
        return copies

    def move_to_host(self, copies: LazyArrays) -> LazyArrays:
        """Returns `copies` with each on-device copy moved to host memory, if possible."""
        return {**copies, **_copy_device_arrays(copies, to_host=True)}

    def release_buffers(self) -> None:
        """Releases the NumPy buffers."""
        self._buffers = {}

    def _copy_into_buffers(self, lazy_arrays: LazyArrays) -> dict[str, LazyArray]:
        """Copies `lazy_arrays` into the reusable NumPy buffers, and returns the copies."""
        with ThreadPoolExecutor(COPY_THREAD_COUNT, "tpukit-copy") as pool:
            for name, array in lazy_arrays.items():
                if name not in self._buffers:
                    self._buffers[name] = np.empty(array.shape, array.dtype)
                _copy_in_parallel(self._buffers[name], array.read(), pool)
        return {
            name: array.with_host_copy(self._buffers[name]) for name, array in lazy_arrays.items()
        }

    def _warn_out_of_memory_once(self, lazy_arrays: LazyArrays) -> None:
        """Warns, on the first call only, that a copy of `lazy_arrays` does not fit in memory."""
        if not self._has_warned:
            self._has_warned = True
            log_warning(
                f"A copy of the state ({format_size(arrays.get_total_bytes(lazy_arrays))}) "
                "doesn't fit in memory, so training pauses while each checkpoint is written."
            )


def _copy_device_arrays(lazy_arrays: LazyArrays, to_host: bool) -> dict[str, LazyArray]:
    """Returns copies of the accelerator arrays in `lazy_arrays`, or {} if they do not fit.

    The copies are in host memory if `to_host`, and otherwise on the original devices.
    """
    arrays_by_name = {
        name: array.device_array
        for name, array in lazy_arrays.items()
        if array.device_array is not None and not array.is_live_array
    }
    originals = list(arrays_by_name.values())
    if not originals or not (to_host or device_arrays.has_memory_for_copy(originals)):
        return {}
    try:
        copies = (
            device_arrays.copy_to_host(
                originals, device_arrays.should_use_pinned_memory(originals[0])
            )
            if to_host
            else device_arrays.copy_on_device(originals)
        )
    except (RuntimeError, ValueError):  # The runtime is out of memory, or has no pinned memory.
        return {}
    return {
        name: lazy_arrays[name].with_host_copy(array_copy)
        if isinstance(array_copy, np.ndarray)
        else lazy_arrays[name]._replace(
            read=functools.partial(device_arrays.read_to_host, array_copy),
            device_array=None if to_host else array_copy,
            wait_until_ready=array_copy.block_until_ready,
        )
        for name, array_copy in zip(arrays_by_name, copies, strict=True)
    }


def _copy_in_parallel(buffer: Array, array: Array, pool: ThreadPoolExecutor) -> None:
    """Copies `array` into `buffer`, splitting a large copy between this thread and `pool`."""
    if buffer.nbytes < 4 << 20:
        np.copyto(buffer, array)
        return
    first_pair, *other_pairs = zip(
        *(np.array_split(operand, COPY_THREAD_COUNT) for operand in (buffer, array)), strict=True
    )
    futures = [pool.submit(np.copyto, *pair) for pair in other_pairs]
    np.copyto(*first_pair)
    for future in futures:
        future.result()
