"""Describes what a model computes at inference, to verify a model that is built from its config.

A config may omit an argument, so the description is read from the layers themselves: the arguments
of library layers, and the code and references of each `call` that the user wrote. Nothing is run,
traced or compiled, and strings and arrays are stored only as digests or sums.
"""

import ast
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, override

import numpy as np

from tpukit.checkpoint.format import array_conversion
from tpukit.compat import layer_members, models
from tpukit.fingerprint import mutable_state, sections, user_code, values
from tpukit.fingerprint.comparison import FingerprintSection
from tpukit.fingerprint.model_graph import list_layer_roots
from tpukit.fingerprint.object_graph import Child, ObjectGraph
from tpukit.hashing import hash_value

# Attributes that affect only training, or that are restored from the checkpoint.
_IGNORED_LABEL_PATTERN = re.compile(
    r"\.(\w*(initializer|regularizer|constraint|seed|seed_generator)"
    r"|momentum|optimizer|weights|lora_\w+|quantization_\w+|num_bins|idf_weights|vocabulary_\w+)$"
)
_DROPOUT_LABEL_PATTERN = re.compile(r"dropout(_rate)?$|Dropout\w*\)\.rate$")
# A tokenizer's assets are restored too, and a preprocessor creates sublayers when it is first used.
_IGNORED_PATH_PATTERN = re.compile(r"/(proto|merges|vocabulary|sublayers)$")
_ATTRIBUTE_NODE_TYPES = (
    mutable_state.Binding,
    mutable_state.Buffer,
    mutable_state.Container,
    mutable_state.Entries,
)
_CHANGED_FIELD = "#changed"


def describe_architecture(model: Any) -> FingerprintSection:
    """Returns the fields that determine the predictions of the built `model`, given its weights."""
    layers = list_layer_roots(model)
    call_roots = [
        (f"{path}/call{index}", label, MethodType(method, layer))
        for path, label, layer in layers
        for index, method in enumerate(_list_user_calls(layer))
    ]
    aliases = dict.fromkeys(map(id, filter(models.is_variable, models.find_components(model))), "v")
    aliases |= {id(layer): path for path, _, layer in layers}
    roots = [*call_roots, *layers]
    # The config of a model that has only library classes always has the complete wiring.
    if models.is_tf_keras_model(model) and any(
        user_code.is_user_defined(layer) for _, _, layer in layers
    ):
        roots += (root for layer_root in layers for root in _iterate_wiring_roots(*layer_root))
    graph = _InferenceGraph(roots, aliases, max_copy_bytes=0)
    sections.add_graph(section := FingerprintSection(), graph)
    # A class's name differs once its module is installed, and the config has it anyway.
    ignored_paths = [path for path, _, _ in layers]
    if not _can_force_training(model, graph):
        ignored_paths += (
            path
            for path, label in graph.labels.items()
            if _DROPOUT_LABEL_PATTERN.search(label) and "/ref" not in path
        )
    for path in ignored_paths:
        section.fields.pop(path, None)
    return section


def _can_force_training(model: Any, graph: ObjectGraph) -> bool:
    """Returns whether `model` may pass `training=True` at inference, as Monte Carlo dropout does.

    The user's code in `graph` may do so if it contains `True`, or reads a value that is `True`.
    """
    call_arguments = (
        kwargs
        for layer in layer_members.flatten_layers(model)
        for _, (_, kwargs), _ in layer_members.iterate_graph_nodes(layer)
    )
    code_nodes = (node for function in graph.functions for node in ast.walk(function.tree))
    return (
        any(kwargs.get("training") is True for kwargs in call_arguments)
        or any(isinstance(node, ast.Constant) and node.value is True for node in code_nodes)
        or any(value == "True" and "/call" in path for path, value in graph.fields.items())
    )


def _iterate_wiring_roots(path: str, label: str, model: Any) -> Iterator[Child]:
    """Yields a root under `path` and `label` for each call in the functional tf_keras `model`.

    The wiring in a run's fingerprint is not comparable on tf_keras, which rebuilds positional
    arguments as keywords. Here each argument has its name.
    """
    import tensorflow as tf

    tensor_indices: dict[int, int] = {}

    def describe_value(value: Any) -> Any:
        if models.is_framework_instance(value, "InputLayer"):  # Its spec has a generated name.
            return "input"
        if not values.is_symbolic(value):
            return value
        return f"tensor {tensor_indices.setdefault(id(value), len(tensor_indices))}"

    for index, (layer, (args, kwargs), outputs) in enumerate(
        layer_members.iterate_graph_nodes(model)
    ):
        arguments = inspect.signature(layer.call).bind_partial(*args, **kwargs).arguments
        arguments = {name: value for name, value in arguments.items() if value is not None}
        call = tf.nest.map_structure(describe_value, [layer, arguments, outputs])
        yield f"{path}/wiring{index}", f"the wiring of {label}", call


def list_changed_attributes(nodes: Iterable[mutable_state.StateNode]) -> list[list[str]]:
    """Returns the label and the field value of each attribute among `nodes` that has changed.

    Scalars, functions and arrays of numbers have a field value of their own. A dict or a replaced
    layer gets a value that no rebuilt model has.
    """
    changed_attributes = []
    for node in nodes:
        if isinstance(node, _ATTRIBUTE_NODE_TYPES) and node.has_changed():
            value = node.read()
            if isinstance(node, mutable_state.Entries):
                field = "" if node.is_namespace else _CHANGED_FIELD
            elif isinstance(value, (*values.SCALAR_TYPES, FunctionType)):
                field = ObjectGraph([("value", "value", value)], {}).fields.get("value", "")
            elif isinstance(node.initial, dict) or models.is_keras_object(node.initial):
                field = _CHANGED_FIELD
            else:
                field = _describe_numbers(value)
            if field:
                changed_attributes.append([node.label.rstrip("'"), field])
    return changed_attributes


def _list_user_calls(layer: Any) -> list[Any]:
    methods = user_code.list_methods(type(layer), user_code.is_user_defined)
    return [method for method in methods if method.__name__ in ("call", "__call__")]


class _InferenceGraph(ObjectGraph):
    """An object graph without training code, in which numbers survive a round trip through JSON."""

    @override
    def _visit_value(self, path: str, label: str, value: Any) -> None:
        # What `call` assigns, such as the last attention scores, depends on the last batch.
        is_assigned = "/ref" in path and any(
            label.rpartition(".")[2]
            in user_code.find_operands(function.code, "STORE_ATTR", "STORE_GLOBAL")
            for function in self.functions
        )
        # A method has the label of its owner, and `self.constraint` may be a layer.
        is_code = isinstance(value, MethodType) or models.is_framework_instance(value, "Layer")
        is_read_by_call = "/ref" in path and isinstance(value, values.SCALAR_TYPES)
        is_ignored = _IGNORED_LABEL_PATTERN.search(label) and not (is_code or is_read_by_call)
        if is_assigned or is_ignored or _IGNORED_PATH_PATTERN.search(path):
            return
        if not isinstance(value, values.SCALAR_TYPES) and (description := _describe_numbers(value)):
            self.fields[path], self.labels[path] = description, label
        else:
            super()._visit_value(path, label, value)

    @override
    def _expand_members(self, path: str, label: str, owner: Any, names: set[str]) -> Any:
        is_layer = models.is_framework_instance(owner, "Layer")
        return () if is_layer else super()._expand_members(path, label, owner, names)


def _describe_numbers(value: Any) -> str:
    """Returns a field for an array or a nested sequence of numbers, or "" for any other `value`.

    Floats are compared within rounding error, because another device may have computed them.
    """
    first_item = value
    while isinstance(first_item, list | tuple) and first_item:
        first_item = first_item[0]
    if not (values.is_array(first_item) or isinstance(first_item, int | float | np.number)):
        return ""
    try:
        is_sequence = isinstance(value, list | tuple)
        array = np.array(
            list(value) if is_sequence else array_conversion.to_host_array(value), float
        )
    except Exception:  # A ragged list, or a tensor that is sparse or not numeric.
        return ""
    finite = np.nan_to_num(array.ravel(), nan=0.5, posinf=1.5, neginf=-2.5)
    if np.array_equal(finite, finite.round()):
        return f"{list(array.shape)} {hash_value(values.hash_array_contents(finite + 0.0))}"
    coefficients = np.random.RandomState(0).normal(size=finite.size)
    return "~" + json.dumps([float(np.linalg.norm(finite)), float(finite @ coefficients)])
