"""Hashes what a TensorFlow graph computes, independently of the names that tracing generates."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tpukit.compat.tf import datasets
from tpukit.hashing import hash_array, hash_value

PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
STATE_PREFIX = "state "  # Prefixes the name of a variable whose updates are part of the digest.
_CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
_READ_OPS = ("DisableCopyOnRead", "ReadVariableOp", "ResourceGather", "VariableShape")
_IGNORED_ATTRS = {
    "config_proto",
    "container",
    "debug_name",
    "metadata",
    "shared_name",
    "table_name",
    "token",
}
_HANDLE_DTYPES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
# Maps a node name to its digest, or to one digest per output for a call or an identity.
type NodeDigests = dict[str, Any]


def iterate_nodes(graph_def: Any) -> Iterator[Any]:
    """Yields the nodes of `graph_def` and of its library functions."""
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


class GraphHasher:
    """Hashes the computation in `graph_def`.

    `hash_constant` returns the digest of a constant array. `should_hash_seed` returns whether an
    op seed is part of the digest.
    """

    def __init__(
        self,
        graph_def: Any,
        hash_constant: Callable[[Any], str] = hash_array,
        should_hash_seed: Callable[[int], bool] = lambda seed: True,
    ) -> None:
        self.graph_def = graph_def
        self._hash_constant, self._should_hash_seed = hash_constant, should_hash_seed
        self._functions = {
            function.signature.name: function for function in graph_def.library.function
        }

    def get_python_functions(self) -> list[Any]:
        """Returns the Python functions that the graph calls, in registration order."""
        tokens = (
            node.attr["token"].s for node in iterate_nodes(self.graph_def) if node.op in PYTHON_OPS
        )
        return [
            datasets.get_python_function(token)
            for token in sorted(set(tokens), key=lambda token: int(token.rpartition(b"_")[2]))
        ]

    def hash_function(
        self, function: Any, captured_digests: list[str], include_outputs: bool
    ) -> str:
        """Returns a digest of the state updates of `function`, and its outputs if requested.

        `function` is the concrete function of this graph, and `captured_digests` has one digest
        for each of its captured inputs.
        """
        input_names = [tensor.op.name for tensor in function.inputs]
        input_digests = [
            str(index) for index in range(len(input_names) - len(captured_digests))
        ] + captured_digests
        node_digests, update_digests = self._hash_nodes(
            self.graph_def.node, dict(zip(input_names, input_digests, strict=True))
        )
        output_digests = [
            _get_edge_digest(node_digests, tensor.name)
            for tensor in function.outputs
            if include_outputs
        ]
        return hash_value([output_digests, sorted(update_digests)])

    def hash_dataset(self) -> str:
        """Returns a digest of all nodes, for the graph of a serialized dataset."""
        return hash_value(sorted(map(str, self._hash_nodes(self.graph_def.node, {})[0].values())))

    def _hash_nodes(self, nodes: Any, node_digests: NodeDigests) -> tuple[NodeDigests, list[str]]:
        """Adds `nodes` to `node_digests`, and returns that dict and the state update digests."""
        nodes_by_name = {node.name: node for node in nodes}
        stack, update_digests = list(nodes)[::-1], []  # A graph can be too deep for recursion.
        while stack:
            node = stack[-1]
            edges = [edge for edge in node.input if edge[0] != "^"]
            if unhashed_names := [
                name for edge in edges if (name := edge.partition(":")[0]) not in node_digests
            ]:
                stack += (nodes_by_name[name] for name in unhashed_names)
            elif stack.pop().name not in node_digests:
                input_digests = [_get_edge_digest(node_digests, edge) for edge in edges]
                node_digests[node.name], node_updates = self._hash_node(node, input_digests)
                update_digests += node_updates
        return node_digests, update_digests

    def _hash_node(self, node: Any, input_digests: list[str]) -> tuple[Any, list[str]]:
        """Returns the digest of `node` on `input_digests`, and the digests of its state updates."""
        if node.op in ("Identity", "IdentityN"):
            return input_digests, []
        if node.op in _CALL_OPS:
            return self._hash_call(node.attr["f"].func.name, input_digests)
        attr_names = sorted(
            name for name in node.attr if name[0] != "_" and name not in _IGNORED_ATTRS
        )
        node_digest = hash_value(
            [
                node.op,
                [(name, self._normalize_attr(name, node.attr[name])) for name in attr_names],
                input_digests,
            ]
        )
        is_state_update = node.op not in _READ_OPS and any(
            digest.startswith(STATE_PREFIX) for digest in input_digests
        )
        return node_digest, [node_digest] * is_state_update

    def _hash_call(
        self, function_name: str, input_digests: list[str] | None = None
    ) -> tuple[list[str], list[str]]:
        """Returns the output digests and state update digests of a call to `function_name`.

        If `input_digests` is None, every input is treated as state.
        """
        function = self._functions[function_name]
        input_names = [argument.name for argument in function.signature.input_arg]
        input_digests = (
            [f"{STATE_PREFIX}{index}" for index in range(len(input_names))]
            if input_digests is None
            else input_digests
        )
        node_digests, update_digests = self._hash_nodes(
            function.node_def, dict(zip(input_names, input_digests, strict=True))
        )
        return [
            _get_edge_digest(node_digests, function.ret[output.name])
            for output in function.signature.output_arg
        ], update_digests

    def _normalize_attr(self, name: str, value: Any) -> Any:
        """Returns the form of the node attribute `name` with `value` that goes into the digest."""
        if value.HasField("tensor"):
            is_handle = value.tensor.dtype in _HANDLE_DTYPES
            return is_handle or self._hash_constant(datasets.tensor_proto_to_array(value.tensor))
        if functions := [value.func] if value.HasField("func") else value.list.func:
            call_digests = (self._hash_call(function.name) for function in functions)
            return [(outputs, sorted(updates)) for outputs, updates in call_digests]
        if name in ("seed", "seed2") and not self._should_hash_seed(value.i):
            return None
        return value.SerializeToString(deterministic=True)


def _get_edge_digest(node_digests: NodeDigests, edge: str) -> str:
    """Returns the digest of the tensor `edge`, given as "node", "node:0" or "node:output:0"."""
    node_name, _, output = edge.partition(":")
    digest, output_index = node_digests[node_name], int(output.rpartition(":")[2] or 0)
    if isinstance(digest, list):
        return digest[output_index]
    return f"{digest}:{output}" if digest[0] == "#" and output not in ("", "0") else digest
