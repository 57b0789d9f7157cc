"""Describes a `tf.data` pipeline from its Python objects.

Serializing the pipeline to a graph instead would copy all of its in-memory data.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper

from tpukit.compat.tf import datasets
from tpukit.compat.tf.graph_fingerprint import GraphHasher, iterate_nodes

_INTERNAL_ATTRIBUTES = {"graph_attr", "name", "options_attr", "variant_tensor_attr"}


@dataclasses.dataclass
class DatasetStage:
    """Describes one transformation of a pipeline, with an `op_type` such as "Shuffle".

    `graph_hasher` is set only for a stage that exists as a graph and has no Python description.
    """

    dataset: Any
    op_type: str
    inputs: list["DatasetStage"] = dataclasses.field(default_factory=list)
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    tensors: list[Any] = dataclasses.field(default_factory=list)  # The stage's in-memory data.
    functions: list["StageFunction"] = dataclasses.field(default_factory=list)
    graph_hasher: GraphHasher | None = None

    def traverse_stages(self) -> Iterator["DatasetStage"]:
        """Yields all upstream stages, and then this stage."""
        for input_stage in self.inputs:
            yield from input_stage.traverse_stages()
        yield self

    def get_function_op_types(self) -> set[str]:
        """Returns the types of the ops in the functions of this stage."""
        return {
            node.op for function in self.functions for node in iterate_nodes(function.graph_def)
        }


@dataclasses.dataclass
class StageFunction:
    """Describes the map function or filter predicate of a stage."""

    python_function: Any
    concrete_function: Any
    graph_def: Any
    captured_inputs: list[Any]  # Variables, tensors and table handles.


def inspect_dataset(dataset: Any) -> DatasetStage:
    """Returns the last stage of `dataset`, linked to its upstream stages.

    If tpukit rewrote `dataset` to read staged copies, the result describes the original dataset.
    """
    attributes = vars(dataset)
    if "_tpukit_stage" in attributes:  # The original tensors were lost with a worker.
        return attributes["_tpukit_stage"]
    if (inner_dataset := attributes.get("_impl", attributes.get("_tpukit_origin"))) is not None:
        return inspect_dataset(inner_dataset)
    op_type = type(dataset).__name__.removesuffix("V2").replace("Dataset", "").lstrip("_")
    stage = DatasetStage(
        dataset, op_type, [inspect_dataset(input_dataset) for input_dataset in dataset._inputs()]
    )
    if op_type == "Variant":
        stage.graph_hasher = GraphHasher(datasets.get_graph_def(dataset))
    for name, value in ((name.lstrip("_"), value) for name, value in attributes.items()):
        components = tf.nest.flatten(value)
        if isinstance(value, StructuredFunctionWrapper):
            stage.functions.append(
                StageFunction(
                    value._func,
                    value.function,
                    value.function.graph.as_graph_def(),
                    datasets.get_captured_inputs(value.function),
                )
            )
        elif name == "tensors":
            stage.tensors = components
        elif name not in _INTERNAL_ATTRIBUTES and all(map(_is_parameter_value, components)):
            stage.parameters[name] = [np.asarray(component).tolist() for component in components]
    return stage


def copy_stages_to_host(dataset: Any) -> DatasetStage:
    """Returns the last stage of `dataset`, with the tensors of all stages copied to this process.

    Resource and variant handles can't be copied, and are omitted.
    """

    def copy_to_host(values: list[Any]) -> list[Any]:
        with tf.device(datasets.HOST_DEVICE):
            return [
                value if isinstance(value, tf.Variable) else tf.identity(value)
                for value in values
                if value.dtype not in (tf.resource, tf.variant)
            ]

    last_stage = inspect_dataset(dataset)
    for stage in last_stage.traverse_stages():
        stage.tensors = copy_to_host(stage.tensors)
        for function in stage.functions:
            function.captured_inputs = copy_to_host(function.captured_inputs)
    return last_stage


def _is_parameter_value(value: Any) -> bool:
    is_tensor = tf.is_tensor(value) and value.dtype not in (tf.resource, tf.variant)
    return is_tensor or isinstance(value, int | float | str | bytes)


def read_table_items(handle: Any) -> list[Any]:
    """Returns the sorted key-value pairs of the table `handle`, or `[]` for any other handle."""
    if handle.dtype != tf.resource:
        return []
    try:  # The serialized graph of a dataset includes the contents of the tables that it uses.
        graph_def = datasets.get_graph_def(
            tf.data.Dataset.range(1).map(
                lambda _: tf.raw_ops.LookupTableSizeV2(table_handle=handle)
            )
        )
    except datasets.SERIALIZATION_ERRORS:
        return []
    nodes_by_name = {node.name: node for node in graph_def.node}
    columns = [
        nodes_by_name[name].attr["value"].tensor
        for node in graph_def.node
        if node.op.startswith("LookupTableImport")
        for name in node.input[1:3]
    ]
    return sorted(
        zip(*(datasets.tensor_proto_to_array(column).tolist() for column in columns), strict=True)
    )
