"""Copies, fingerprints and shards JAX arrays without gathering them on a single device."""

import collections
import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpukit.console import logger
from tpukit.errors import UsageError

# The fraction of a device's free memory that a snapshot may use. Later steps may exceed the peak
# usage so far.
MAX_FREE_MEMORY_FRACTION = 0.5
_HASH_MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35), (0x27D4EB2F, 0x7FEB352D, 0x846CA68B)


class _CompileTimer(threading.local):
    """Holds the time that this module has spent compiling in the current thread."""

    total_seconds = 0.0


_compile_timer = _CompileTimer()
_compiled_signatures: set[int] = set()


def get_time_without_compiles() -> float:
    """Returns the seconds on a clock that stops while this module compiles in this thread."""
    return time.perf_counter() - _compile_timer.total_seconds


def is_jax_array(value: Any) -> bool:
    """Returns whether `value` is a concrete JAX array."""
    return hasattr(type(value), "is_fully_addressable")


def is_on_host(array: Any) -> bool:
    """Returns whether `array` is on a CPU device, and so is readable without a transfer."""
    return next(iter(array.sharding.device_set)).platform == "cpu"


def is_offloaded(array: Any) -> bool:
    """Returns whether `array` belongs to an accelerator, but is stored in host memory."""
    return "host" in (array.sharding.memory_kind or "")


def should_use_pinned_memory(array: Any) -> bool:
    """Returns whether pinned host memory is the fast route to the host: on GPUs, not on TPUs."""
    return next(iter(array.sharding.device_set)).platform == "gpu"


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` reports a failed memory allocation.

    JAX and TensorFlow each raise several exception classes for this condition.
    """
    description = f"{type(error).__name__} {error}"
    return any(
        marker in description
        for marker in ("MemoryError", "RESOURCE_EXHAUSTED", "ResourceExhausted")
    )


def read_to_host(array: Any) -> Any:
    """Returns the values of `array` as a NumPy array."""
    is_view = array.is_fully_replicated and is_on_host(array)
    return np.asarray(array if is_view else _make_alias(array))


def read_by_fastest_route(array: Any) -> Any:
    """Returns the values of the accelerator `array`, through pinned memory where that is faster."""
    with contextlib.suppress(RuntimeError, ValueError):  # No pinned memory is available.
        if should_use_pinned_memory(array):
            return np.asarray(copy_to_host([array], use_pinned_memory=True)[0])
    return read_to_host(array)


def _make_alias(array: Any) -> Any:
    """Returns a JAX array that shares the buffers of `array`.

    JAX caches a host copy for the lifetime of its array, so a temporary alias is read instead.
    """
    import jax

    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def put_sharded(values: Any, sharding: Any) -> Any:
    """Returns `values` as a JAX array with `sharding`, sending each device only its own shard.

    If `sharding` is None, the result is uncommitted. An abstract mesh stands for the current mesh.
    """
    import jax

    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        if jax.sharding.get_abstract_mesh().empty:
            raise UsageError(
                "The tree to restore into has a sharding with no devices.\n"
                "Call restore under the same jax.set_mesh as jax.eval_shape."
            )
        return jax.device_put(values, sharding.spec)
    if sharding is None or is_jax_array(values):
        return jax.device_put(values, sharding)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[*index, ...])


def make_weakly_typed(array: Any) -> Any:
    """Returns the JAX `array` with a weak type, which an array from a Python number has."""
    import jax

    sharding = jax.typeof(array).sharding  # None would replicate an array on an explicit mesh.
    with _use_mesh(array):
        return jax.lax.convert_element_type_p.bind(
            array,
            new_dtype=array.dtype,
            weak_type=True,
            sharding=None if sharding.mesh.empty else sharding,
        )


def has_memory_for_copy(arrays: Sequence[Any]) -> bool:
    """Returns whether a copy of `arrays` fits on every device in addition to its peak usage."""
    required_bytes: collections.Counter[Any] = collections.Counter()
    layouts = collections.Counter((array.sharding, array.shape, array.dtype) for array in arrays)
    for (sharding, shape, dtype), array_count in layouts.items():
        shard_bytes = math.prod(sharding.shard_shape(shape)) * dtype.itemsize
        required_bytes.update(dict.fromkeys(sharding.device_set, shard_bytes * array_count))
    return all(
        size_bytes <= MAX_FREE_MEMORY_FRACTION * _get_free_device_bytes(device)
        for device, size_bytes in required_bytes.items()
    )


def _get_free_device_bytes(device: Any) -> int:
    """Returns the bytes that were free on `device` at peak usage, or 0 without statistics."""
    stats = collections.Counter(device.memory_stats() or {})
    return stats["bytes_limit"] - stats["peak_bytes_in_use"] - stats["peak_bytes_reserved"]


def copy_on_device(arrays: Sequence[Any]) -> list[Any]:
    """Returns a copy of each array in `arrays` on the same devices."""
    import jax

    return jax.block_until_ready(_map_by_group(functools.partial(_run_jitted, _copy_all), arrays))


def copy_to_host(arrays: Sequence[Any], use_pinned_memory: bool) -> list[Any]:
    """Transfers `arrays` concurrently, and returns copies that `np.asarray` can read.

    The copies are JAX arrays in pinned memory if `use_pinned_memory`, and otherwise NumPy arrays.
    """
    import jax

    if use_pinned_memory:
        shardings = [array.sharding.with_memory_kind("pinned_host") for array in arrays]
        return jax.block_until_ready(jax.device_put(list(arrays), shardings, may_alias=False))
    aliases = collections.deque(map(_make_alias, arrays))
    for alias in aliases:
        alias.copy_to_host_async()
    # Releasing each alias frees the host copies of its shards, once those are assembled.
    return [np.asarray(aliases.popleft()) for _ in arrays]


def compute_device_fingerprints(arrays: Sequence[Any]) -> list[str]:
    """Returns the dtype, shape and 64-bit hash of each array in `arrays`, computed on device.

    A change to any single element changes the hash. The result is "" for an array that the device
    cannot hash, for lack of memory or of support for the dtype.
    """

    def hash_group(group: list[Any]) -> list[str]:
        try:
            hashes = np.asarray(_run_jitted(_compute_all_fingerprints, group))
        except Exception as error:
            logger.debug("Can't fingerprint %s arrays", group[0].dtype, exc_info=error)
            return [""] * len(group)
        dtype_name = group[0].dtype.name
        return [
            f"{dtype_name}{array.shape}{array_hash.tobytes().hex()}"
            for array, array_hash in zip(group, hashes, strict=True)
        ]

    return _map_by_group(hash_group, arrays)


def _map_by_group(function: Callable[[list[Any]], Any], arrays: Sequence[Any]) -> list[Any]:
    """Calls `function` once per mesh and dtype in `arrays`, and returns the results in input order.

    With one call per array, dispatch would take longer than the computation, and each shape would
    compile separately.
    """
    indices_by_group = collections.defaultdict(list)
    for index, array in enumerate(arrays):
        indices_by_group[getattr(array.sharding, "mesh", array.sharding), array.dtype].append(index)
    results: dict[int, Any] = {}
    for indices in indices_by_group.values():
        results.update(zip(indices, function([arrays[index] for index in indices]), strict=True))
    return [results[index] for index in range(len(arrays))]


def _use_mesh(array: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context with the mesh of `array`, in place of a mesh that the user has set."""
    import jax

    # JAX 0.7.2 rejects set_mesh(None).
    empty_mesh = jax.sharding.Mesh(np.empty((), object), ())
    return jax.set_mesh(getattr(array.sharding, "mesh", empty_mesh))


def _run_jitted(function: Callable[[list[Any]], Any], arrays: list[Any]) -> Any:
    """Returns `function(arrays)`, and records the time of compiling `function` for `arrays`."""
    signature = hash(
        (function, arrays[0].sharding, arrays[0].dtype, *(array.shape for array in arrays))
    )
    start_time = time.perf_counter()
    with _use_mesh(arrays[0]):
        result = _get_jitted(function)(arrays)  # returns after compiling, and before executing
    if signature not in _compiled_signatures:
        _compiled_signatures.add(signature)
        _compile_timer.total_seconds += time.perf_counter() - start_time
    return result


@functools.cache
def _get_jitted(function: Callable[[Any], Any]) -> Any:
    import jax

    return jax.jit(function)


def _copy_all(arrays: list[Any]) -> list[Any]:
    return [array.copy() for array in arrays]


def _compute_all_fingerprints(arrays: list[Any]) -> Any:
    import jax.numpy as jnp

    # The inner jit is traced once per shape instead of once per array.
    return jnp.stack(list(map(_get_jitted(_compute_fingerprint), arrays)))


def _compute_fingerprint(array: Any) -> Any:
    """Returns two uint32 hashes of the bits and positions of the elements of `array`."""
    import jax
    import jax.numpy as jnp

    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], -1)
    if array.dtype.itemsize == 1:  # Some of these dtypes are narrower than a byte on the device.
        array = array.astype("float32")
    bit_width = min(32, 8 * array.dtype.itemsize)
    element_bits = jax.lax.bitcast_convert_type(array, f"uint{bit_width}").astype("uint32")
    flat_indices = jnp.zeros((), "uint32")
    for axis, length in enumerate(element_bits.shape):  # A reshape would gather a sharded array.
        axis_indices = jax.lax.broadcasted_iota("uint32", element_bits.shape, axis)
        flat_indices = flat_indices * np.uint32(length) + axis_indices
    hashes = []
    for index_multiplier, *mix_multipliers in np.array(_HASH_MULTIPLIERS, "uint32"):
        mixed_bits = element_bits + flat_indices * index_multiplier
        for multiplier in mix_multipliers:
            mixed_bits = (mixed_bits ^ mixed_bits >> 15) * multiplier
        hashes.append((mixed_bits ^ mixed_bits >> 16).sum(dtype="uint32"))
    return jnp.stack(hashes)
