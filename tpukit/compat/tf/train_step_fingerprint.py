"""Hashes what a Keras train step computes on the TensorFlow backend."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpukit.compat.tf import remote
from tpukit.compat.tf.graph_fingerprint import STATE_PREFIX, GraphHasher
from tpukit.hashing import hash_array


def hash_train_step(
    train_step: Any, batch: Any, list_variables: Callable[[list[Any]], dict[str, Any]]
) -> str:
    """Returns a digest of the variable updates of `train_step` on `batch`.

    The result is empty if `train_step` calls Python. `list_variables` takes the variables that the
    trace reads, some of which it may have created, and returns all variables by name.
    """

    def make_tensor_spec(component: Any) -> Any:
        return None if component is None else tf.TensorSpec(component.shape, component.dtype)

    function = train_step.get_concrete_function(tf.nest.map_structure(make_tensor_spec, batch))
    # `function.variables` comes from a set, and the order decides the names in a checkpoint.
    variables_by_handle_id = {
        id(replica._handle): variable
        for variable in function.variables
        for replica in remote.get_replica_variables(variable)
    }
    captured_variables = [
        variables_by_handle_id[id(tensor)]
        for tensor in function.captured_inputs
        if id(tensor) in variables_by_handle_id
    ]
    names_by_handle_id = {
        id(replica._handle): name
        for name, variable in list_variables(captured_variables).items()
        for replica in remote.get_replica_variables(variable)
    }

    def hash_captured_input(tensor: Any) -> str:
        if id(tensor) in names_by_handle_id:
            return STATE_PREFIX + names_by_handle_id[id(tensor)]
        return "other" if tensor.dtype in (tf.resource, tf.variant) else hash_array(tensor)

    hasher = GraphHasher(function.graph.as_graph_def())
    captured_digests = list(map(hash_captured_input, function.captured_inputs))
    return (
        ""
        if hasher.get_python_functions()
        else hasher.hash_function(function, captured_digests, include_outputs=False)
    )
