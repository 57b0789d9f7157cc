"""Reads and assigns NumPy, TensorFlow, JAX and Keras values without importing a framework."""

import sys
from typing import Any

import numpy as np

from tpukit.checkpoint import device_arrays
from tpukit.checkpoint.format import arrays
from tpukit.checkpoint.format.arrays import Array, LazyArray
from tpukit.errors import UsageError

_LOCAL_CPU_DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"


def to_lazy_array(value: Any, path: str) -> LazyArray:
    """Returns a `LazyArray` that defers reading `value`, which errors identify by `path`."""
    try:
        dtype = np.dtype(getattr(value.dtype, "as_numpy_dtype", value.dtype))
        dtype = dtype if dtype.isnative else dtype.newbyteorder()
        # A TensorFlow variable can have dimensions of unknown size.
        has_dynamic_shape = None in tuple(value.shape)
        shape = tuple(map(int, (to_host_array(value) if has_dynamic_shape else value).shape))
    except (AttributeError, TypeError, ValueError):
        dtype, shape = np.dtype(object), ()
    if not arrays.is_supported_dtype(dtype):
        type_name = f"{type(value).__name__} {getattr(value, 'dtype', '')}".strip()
        raise UsageError(
            f"Can't save {path}: unsupported type {type_name}. A checkpoint stores numeric arrays, "
            "variables, numbers and strings, in dicts, lists and tuples. "
            "Convert the value, or remove it from the tree."
        )
    lazy_array = LazyArray(dtype, shape, lambda: np.asarray(to_host_array(value), dtype))
    if not device_arrays.is_jax_array(array := _unwrap_variable(value)):
        return lazy_array
    lazy_array = lazy_array._replace(wait_until_ready=array.block_until_ready)
    if not (array.is_fully_addressable or array.is_fully_replicated):
        return lazy_array._replace(role="gathered")
    return (
        lazy_array
        if device_arrays.is_on_host(array) or device_arrays.is_offloaded(array)
        else lazy_array._replace(device_array=_get_single_replica(array))
    )


def is_global_array(value: Any) -> bool:
    """Returns whether `value` is a JAX array, or a variable of one, that spans several hosts."""
    array = _unwrap_variable(value)
    return device_arrays.is_jax_array(array) and not array.is_fully_addressable


def get_local_shards(name: str, value: Any) -> dict[str, Any]:
    """Returns, by stored name, the shards of the global array `value` that this host writes."""
    array = _unwrap_variable(value)
    return {
        name
        if array.is_fully_replicated
        else arrays.format_shard_name(name, shard.index, array.shape): shard.data
        for shard in array.addressable_shards
        if shard.replica_id == 0
    }


def is_variable(value: Any) -> bool:
    """Returns whether `value` is a variable, which a restore assigns in place."""
    return hasattr(type(value), "assign")


def can_assign_exactly(variable: Any, value: Any) -> bool:
    """Returns whether the dtype of `variable` represents the scalar `value` without a change."""
    original = np.asarray(value)
    if original.dtype.kind in "OSU":
        return False
    with np.errstate(all="ignore"):
        converted = original.astype(to_lazy_array(variable, "").dtype)
    return converted.astype(original.dtype).tobytes() == original.tobytes()


def get_current_value(value: Any) -> Any:
    """Returns the current contents of `value` without a copy, unaffected by later assignments."""
    value = _unwrap_variable(value)
    return value.read_value() if hasattr(value, "read_value") else value


def to_host_array(value: Any) -> Array:
    """Returns `value` in host memory, as a view if the framework allows one."""
    if _is_graph_mode_value(value):
        return value.eval()
    value = get_current_value(value)
    if device_arrays.is_jax_array(value):
        if value.is_fully_addressable or value.is_fully_replicated:
            return device_arrays.read_to_host(_get_single_replica(value))
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(value, tiled=True)  # collective: every host must call it
    if type(value).__module__.startswith("tensorflow"):
        return _convert_tensor_to_numpy(value)
    return np.asarray(value)


def assign_leaf(target: Any, value: Any) -> Any:
    """Assigns `value` to the variable `target` and returns `target`.

    If `target` is not a variable, returns `value` in its own dtype. An array gets the sharding of
    `target`, if there is one.
    """
    if _is_graph_mode_value(target):
        target.load(value)
    elif is_variable(target):
        is_multi_device = (
            device_arrays.is_jax_array(array := _unwrap_variable(target))
            and len(array.sharding.device_set) > 1
        )
        if is_multi_device:
            value = device_arrays.put_sharded(np.asarray(value, target.dtype), array.sharding)
        target.assign(value)
    elif hasattr(target, "sharding") and _can_put_on_device(value):
        # Unlike a committed array, an uncommitted one can be combined with arrays on any device.
        is_committed = getattr(target, "committed", True)
        return device_arrays.put_sharded(value, target.sharding if is_committed else None)
    else:
        return value
    return target


def _can_put_on_device(value: Any) -> bool:
    """Returns whether `value` is an array whose dtype JAX preserves."""
    return device_arrays.is_jax_array(value) or (
        isinstance(value, np.ndarray)
        and sys.modules["jax"].dtypes.canonicalize_dtype(value.dtype) == value.dtype
    )


def _unwrap_variable(value: Any) -> Any:
    """Returns the backend value of `value` if it is a Keras variable, otherwise `value`."""
    return value.value if hasattr(type(value), "path") else value  # Keras variables have `path`


def _get_single_replica(array: Any) -> Any:
    """Returns one replica of `array` if it is replicated across devices, otherwise `array`."""
    is_replicated = array.is_fully_replicated and len(array.sharding.device_set) > 1
    return array.addressable_data(0) if is_replicated else array


def _convert_tensor_to_numpy(tensor: Any) -> Array:
    """Returns the eager TensorFlow `tensor` as a NumPy array, without a copy where possible."""
    if tensor.device != _LOCAL_CPU_DEVICE:
        # An op releases the GIL while it waits, and `numpy()` does not. A remote worker that
        # calls back into Python needs the GIL.
        tf = sys.modules["tensorflow"]
        with tf.device(_LOCAL_CPU_DEVICE):
            tensor = tf.raw_ops.Identity(input=tensor)
    supports_buffer = tensor.dtype.name.startswith(("float16", "float32", "float64", "int", "uint"))
    return np.asarray(memoryview(tensor) if supports_buffer else tensor.numpy())


def _is_graph_mode_value(value: Any) -> bool:
    """Returns whether `value` is a TensorFlow variable or tensor and eager execution is off."""
    tf = sys.modules.get("tensorflow")
    return bool(tf and isinstance(value, (tf.Variable, tf.Tensor)) and not tf.executing_eagerly())
