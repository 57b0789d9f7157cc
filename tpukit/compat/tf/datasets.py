"""Serializes, inspects and rebuilds `tf.data.Dataset` objects and their distributed wrappers."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, map_op
from tensorflow.python.distribute import input_lib

from tpukit.compat.tf import remote
from tpukit.patching import patch_attributes

SERIALIZATION_ERRORS = tf.errors.UnimplementedError, tf.errors.FailedPreconditionError
HOST_DEVICE = "/job:localhost/replica:0/task:0/device:CPU:0"


def unwrap_distributed(dataset: Any) -> Any:
    """Returns the undistributed form of `dataset`, or None if a function builds one per worker."""
    if isinstance(dataset, tf.data.Dataset):
        return dataset
    return getattr(dataset, "_original_dataset", None)


def get_input_datasets(dataset: Any) -> list[Any]:
    """Returns the datasets that `dataset` reads directly."""
    return dataset._inputs()


def traverse_datasets(dataset: Any) -> Iterator[Any]:
    """Yields `dataset` and all of its upstream datasets."""
    yield dataset
    for input_dataset in reversed(get_input_datasets(dataset)):
        yield from traverse_datasets(input_dataset)


def is_local_and_original(dataset: Any) -> bool:
    """Returns whether every stage of `dataset` is in this process and not rebuilt from a graph."""
    return all(
        "/job:localhost/" in get_device(stage)
        and not isinstance(stage, dataset_ops._VariantDataset)
        for stage in traverse_datasets(dataset)
    )


def get_graph_def(dataset: Any) -> Any:
    """Returns the `GraphDef` of `dataset`, including the contents of its tables and variables."""
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    serialized_graph = dataset._as_serialized_graph(external_state_policy=policy)
    return tf.compat.v1.GraphDef.FromString(serialized_graph.numpy())


def tensor_proto_to_array(tensor_proto: Any) -> Any:
    """Returns the value of `tensor_proto` as a NumPy array.

    `tf.make_ndarray` can't parse strings in the encoding that dataset serialization uses.
    """
    if tensor_proto.dtype != tf.string.as_datatype_enum:
        return tf.make_ndarray(tensor_proto)
    with tf.device(HOST_DEVICE):
        return np.asarray(
            tf.io.parse_tensor(tensor_proto.SerializeToString(), tf.string).numpy(), object
        )


def build_from_graph_def(graph_def: Any, original_dataset: Any) -> Any:
    """Builds a dataset from `graph_def` with the element spec of `original_dataset`.

    Inspecting the result describes `original_dataset`.
    """
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph_def.SerializeToString())
    dataset = dataset_ops._VariantDataset(variant, original_dataset.element_spec)
    dataset._tpukit_origin = original_dataset  # Keeps the original's Python functions alive.
    return dataset


def map_inline(dataset: Any, function: Callable[..., Any]) -> Any:
    """Maps `function` over `dataset` in the reading thread, several times faster for tiny ops."""
    return map_op._MapDataset(dataset, function, use_inter_op_parallelism=False)


def redistribute_dataset(distributed_dataset: Any, strategy: Any) -> None:
    """Distributes `distributed_dataset` over the devices of `strategy` again, in place."""
    if dataset_fn := vars(distributed_dataset).get("_dataset_fn"):
        new_dataset = strategy.distribute_datasets_from_function(
            dataset_fn, distributed_dataset._options
        )
    else:
        new_dataset = strategy.experimental_distribute_dataset(
            distributed_dataset._original_dataset, distributed_dataset._options
        )
    vars(distributed_dataset).update(vars(new_dataset))


def use_undistributed_iterators() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which this thread gets host-only iterators from distributed datasets.

    Such iterators advance the shuffles exactly as distributed iterators do, in a fraction of the
    time, but can't feed a train step.
    """
    calling_thread = threading.current_thread()
    original_iter = input_lib.DistributedDataset.__iter__

    def make_iterator(dataset: Any) -> Any:
        if threading.current_thread() is not calling_thread:
            return original_iter(dataset)
        return [iter(clone) for clone in dataset._cloned_datasets].pop()

    return patch_attributes(input_lib.DistributedDataset, __iter__=make_iterator)


def is_read_directly(dataset: Any, strategy: Any) -> bool:
    """Returns whether all replicas of `strategy` read `dataset` itself, not a copy or a shard."""
    if isinstance(dataset, tf.data.Dataset):
        return True
    devices = [get_device(clone) for clone in getattr(dataset, "_cloned_datasets", [])]
    is_sharded = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return bool(devices) and not is_sharded and devices == [get_device(unwrap_distributed(dataset))]


def is_from_function(dataset: Any) -> bool:
    """Returns whether `dataset` is a distributed dataset that a function builds on each worker."""
    return getattr(dataset, "_dataset_fn", None) is not None


def get_device(dataset: Any) -> str:
    """Returns the name of the device that holds `dataset`."""
    return dataset._variant_tensor.device


def get_variables(dataset: Any) -> list[Any]:
    """Returns the variables that the functions of `dataset` use, such as an augmentation seed."""
    return list(
        {
            id(variable): variable
            for variables in get_variables_by_function(dataset).values()
            for variable in variables
        }.values()
    )


def get_variables_by_function(dataset: Any) -> dict[str, list[Any]]:
    """Returns the variables of each function of `dataset`, by function name, in capture order."""
    functions = [
        wrapper.function for stage in traverse_datasets(dataset) for wrapper in stage._functions()
    ]
    for function in functions:
        # Computed only once, because a rebuilt variable no longer has the captured handle.
        if not hasattr(function, "_tpukit_variables"):
            function._tpukit_variables = [
                value for value in get_captured_inputs(function) if isinstance(value, tf.Variable)
            ]
    return {tf.compat.as_text(function.name): function._tpukit_variables for function in functions}


def get_captured_inputs(function: Any) -> list[Any]:
    """Returns the captures of the concrete `function`, with variables in place of their handles."""
    replicas_by_handle_id = {
        id(replica._handle): replica
        for variable in function.variables
        for replica in remote.get_replica_variables(variable)
    }
    return [replicas_by_handle_id.get(id(tensor), tensor) for tensor in function.captured_inputs]


def get_python_function(token: bytes) -> Any:
    """Returns the function that the `py_function` or `numpy_function` node with `token` calls."""
    from tensorflow.python.ops import script_ops

    function = script_ops._py_funcs._funcs.get(token.decode())
    return getattr(function, "_func", function)
