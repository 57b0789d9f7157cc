"""Makes TensorFlow's stateful random ops checkpointable.

These ops keep their RNG counter inside the kernel, where a checkpoint can't read it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import gen_random_ops, resource_variable_ops

from tpukit.compat.tf.graph_fingerprint import iterate_nodes
from tpukit.patching import patch_attributes

STATEFUL_OP_PREFIXES = ("Random", "TruncatedNormal", "Multinomial", "ParameterizedTruncatedNormal")
_STATELESS_OPS = {
    "random_uniform": tf.raw_ops.StatelessRandomUniformV2,
    "random_standard_normal": tf.raw_ops.StatelessRandomNormalV2,
    "truncated_normal": tf.raw_ops.StatelessTruncatedNormalV2,
}
RNG_VARIABLE_NAME = "tpukit_stream"  # Part of the name of every `RandomOpStreams` variable.
_PHILOX_ALGORITHM = 1
_COUNTER_STRIDE = 256  # A kernel advances its counter by this amount per output element.


def get_concrete_functions(function: Any) -> list[Any]:
    """Returns the concrete functions of `function`, or of the `tf.function`s in its closure."""
    if hasattr(function, "_list_all_concrete_functions"):
        return function._list_all_concrete_functions()
    closure_values = (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    return [
        concrete_function
        for value in closure_values
        if callable(value)
        for concrete_function in get_concrete_functions(value)
    ]


def find_stateful_random_ops(function: Any) -> set[str]:
    """Returns the types of the stateful random ops in the traced graphs of `function`."""
    return {
        node.op
        for concrete_function in get_concrete_functions(function)
        for node in iterate_nodes(concrete_function.graph.as_graph_def())
        if node.op.startswith(STATEFUL_OP_PREFIXES)
    }


class RandomOpStreams:
    """Traces each seeded random op as an equivalent stateless op with its state in a variable."""

    def __init__(self) -> None:
        self._variables: list[Any] = []  # Each holds a key and the two halves of a counter.
        self._saved_states: list[Any] = []
        self._graph: Any = None

    def get_state(self) -> list[Any]:
        """Returns the key and counter of each random op."""
        return [variable.numpy().tolist() for variable in self._variables] or self._saved_states

    def set_state(self, states: list[Any]) -> None:
        """Restores the `states` that `get_state` returned, before or after tracing."""
        self._saved_states = states
        for variable, state in zip(self._variables, states, strict=False):
            variable.assign(state)

    @contextlib.contextmanager
    def patch_random_ops(self) -> Iterator[None]:
        """Traces seeded random ops as their stateless equivalents inside the `with` block."""
        replacements: dict[str, Any] = {
            name: functools.partial(
                self._sample_stateless, getattr(gen_random_ops, name), stateless_op
            )
            for name, stateless_op in _STATELESS_OPS.items()
        }
        with patch_attributes(gen_random_ops, **replacements):
            yield
        self._graph, self._saved_states = None, []

    def _sample_stateless(
        self, stateful_op: Any, stateless_op: Any, shape: Any, dtype: Any, seed: Any, seed2: Any
    ) -> Any:
        """Samples with `stateless_op` in a seeded trace, and with `stateful_op` otherwise."""
        if tf.executing_eagerly() or not (seed or seed2):
            return stateful_op(shape, dtype, seed=seed, seed2=seed2)
        graph = tf.compat.v1.get_default_graph()
        while graph.outer_graph.building_function:
            graph = graph.outer_graph
        if graph is not self._graph:  # TensorFlow discards a first trace that creates variables.
            self._graph, self._variables = graph, []
        initial_state = [*self._saved_states[len(self._variables) :], [seed, 0, seed2]][0]
        with tf.init_scope():
            state_variable = resource_variable_ops.ResourceVariable(
                np.array(initial_state, "int64"), trainable=False, name=RNG_VARIABLE_NAME
            )
        self._variables.append(state_variable)
        state = tf.bitcast(state_variable.read_value(), tf.uint64)
        state_variable.assign_add(
            [0, tf.reduce_prod(tf.cast(shape, tf.int64)) * _COUNTER_STRIDE, 0]
        )
        return stateless_op(
            shape=shape, key=state[:1], counter=state[1:], alg=_PHILOX_ALGORITHM, dtype=dtype
        )
