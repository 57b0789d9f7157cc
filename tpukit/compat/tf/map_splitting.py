"""Splits a map function into its random sampling and its deterministic computation.

Augmentation samples a few random numbers and then processes a whole image. A skipped record needs
only the sampling, which leaves the RNG in the state that the following records expect.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpukit.compat.tf.graph_fingerprint import iterate_nodes
from tpukit.compat.tf.random_ops import STATEFUL_OP_PREFIXES


def is_stateful_op(op_type: str) -> bool:
    """Returns whether ops of `op_type` have state, either in the kernel or in a seed variable."""
    return op_type.startswith(STATEFUL_OP_PREFIXES) or op_type.endswith("VariableOp")


class SplitMapFunction:
    """Splits the concrete `function` into its stateful ops and the ops that use their outputs.

    `random_tensors` lists the outputs of the stateful ops.
    """

    def __init__(self, function: Any) -> None:
        self.function, operations = function, function.graph.get_operations()
        self.argument_count = len(function.inputs) - len(function.captured_inputs)
        self._stateful_ops = {op for op in operations if is_stateful_op(op.type)}
        self.random_tensors = [
            tensor for op in operations if op in self._stateful_ops for tensor in op.outputs
        ]
        self._sampling_ops = set(self._stateful_ops)
        for op in reversed(operations):
            self._sampling_ops.update(tensor.op for tensor in op.inputs if op in self._sampling_ops)

    @property
    def is_splittable(self) -> bool:
        """Returns False if a stateful op depends on the record or is inside a branch or a call."""
        stateful_op_count = sum(
            is_stateful_op(node.op) for node in iterate_nodes(self.function.graph.as_graph_def())
        )
        argument_ops = (tensor.op for tensor in self.function.inputs[: self.argument_count])
        return stateful_op_count == len(self._stateful_ops) and self._sampling_ops.isdisjoint(
            argument_ops
        )

    def sample_random_tensors(self) -> list[Any]:
        """Adds the sampling ops to the graph being traced, and returns the random tensors."""
        return self._import_subgraph(self._sampling_ops, {}, self.random_tensors)

    def compute_outputs(self, *components: Any) -> tuple[Any, ...]:
        """Returns the function's flat outputs, followed by the unused `components`.

        `components` holds the function's arguments, then its random tensors, then any others.
        """
        used_count = self.argument_count + len(self.random_tensors)
        if not self.random_tensors:
            return (
                *tf.nest.flatten(self.function(*components[:used_count])),
                *components[used_count:],
            )
        input_names = [
            tensor.name
            for tensor in (*self.function.inputs[: self.argument_count], *self.random_tensors)
        ]
        deferred_ops = set(self.function.graph.get_operations()) - self._stateful_ops
        inputs_by_name = dict(zip(input_names, components, strict=False))
        return (
            *self._import_subgraph(deferred_ops, inputs_by_name, self.function.outputs),
            *components[used_count:],
        )

    def _import_subgraph(
        self, ops: set[Any], inputs_by_name: Mapping[str, Any], outputs: Sequence[Any]
    ) -> list[Any]:
        """Copies `ops` into the current graph, fed by `inputs_by_name`, and returns `outputs`."""
        function, op_names = self.function, {op.name for op in ops}
        captures = zip(
            function.inputs[self.argument_count :], function.captured_inputs, strict=True
        )
        inputs_by_name = {**inputs_by_name, **{tensor.name: value for tensor, value in captures}}
        used_names = {tensor.name for op in ops for tensor in op.inputs}
        graph_def = function.graph.as_graph_def()
        nodes = [node for node in graph_def.node if node.name in op_names]
        for node in nodes:  # Drop control dependencies on the omitted ops.
            node.input[:] = [edge for edge in node.input if edge[0] != "^" or edge[1:] in op_names]
        imported_outputs = tf.import_graph_def(
            tf.compat.v1.GraphDef(
                node=nodes, library=graph_def.library, versions=graph_def.versions
            ),
            {
                name: tf.convert_to_tensor(value)
                for name, value in inputs_by_name.items()
                if name in used_names
            },
            [tensor.name for tensor in outputs],
        )
        return [
            tf.ensure_shape(imported, original.shape)
            for imported, original in zip(imported_outputs, outputs, strict=True)
        ]
