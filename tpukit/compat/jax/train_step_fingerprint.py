"""Fingerprints a Keras train step on JAX by the computation that it performs."""

from typing import Any

import jax
import keras

from tpukit import hashing
from tpukit.compat.jax import jaxpr_fingerprint


def trace_train_step(step_function: Any, state: Any, batch_spec: Any) -> Any:
    """Returns the trace of `step_function` for `state` and a batch of `batch_spec`."""
    distribution = keras.distribution.distribution()

    def make_sharded_spec(spec: Any) -> Any:
        # Match the sharding and dtype of the real batch, so that JAX reuses its cached trace.
        sharding = distribution.get_data_layout(spec.shape).backend_layout if distribution else None
        dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
        return jax.ShapeDtypeStruct(spec.shape, dtype, sharding=sharding)

    return step_function.trace(state, jax.tree.map(make_sharded_spec, batch_spec))


def hash_train_step(step_function: Any, state: Any, batch_spec: Any) -> str:
    """Returns a digest of how `step_function` updates `state` for a batch of `batch_spec`.

    The digest covers weights and optimizer state, but not metrics, the last element of `state`.
    It is empty if the updates depend on a Python callback.
    """
    traced = trace_train_step(step_function, state, batch_spec)
    argument_names = [
        f"{group_index} {leaf_index}"
        for group_index, tree in enumerate([*state, batch_spec])
        for leaf_index in range(len(jax.tree.leaves(tree)))
    ]
    output_digests = jax.tree.structure(traced.out_info).unflatten(
        jaxpr_fingerprint.hash_outputs(traced.jaxpr, argument_names)
    )
    serialized_updates = repr(output_digests[1][:-1])
    return (
        ""
        if jaxpr_fingerprint.PYTHON_CALLBACK_MARKER in serialized_updates
        else hashing.hash_value(serialized_updates)
    )
