"""Lists the arguments, weights, sublayers and graph of a Keras 3 or tf_keras layer."""

from collections.abc import Iterator
from typing import Any

from tpukit.compat import models

_WEIGHT_LIST_ATTRIBUTES = (
    "_trainable_variables",
    "_non_trainable_variables",
    "_trainable_weights",
    "_non_trainable_weights",
)
# Keras lists a layer's sublayers and weights in these attributes, in the order of their creation.
_BOOKKEEPING_ATTRIBUTES = models.NON_STATE_ATTRIBUTES | {
    "_layers",
    "_self_tracked_trackables",
    "_self_unconditional_checkpoint_dependencies",
    *_WEIGHT_LIST_ATTRIBUTES,
}


def get_normalized_attributes(value: Any) -> dict[str, Any]:
    """Returns the attributes of `value` in a form that is independent of the Keras version.

    `seed` is the constructor argument, not the random seed that Keras generates in its absence.
    """
    attributes = dict(getattr(value, "__dict__", {}))
    if "_init_seed" in attributes:
        attributes["seed"] = attributes.pop("_init_seed")
    if models.is_framework_instance(value, "Layer"):
        attributes["dtype"] = value.compute_dtype
        attributes.pop("_dtype", None)
        attributes |= _normalize_layer_arguments(value, attributes)
    if models.is_framework_instance(
        value, "Normalization"
    ):  # `adapt` replaces these with its results.
        attributes |= {"mean": value.input_mean, "variance": value.input_variance}
    return attributes


def _normalize_layer_arguments(layer: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns canonical values for the `attributes` of `layer` that Keras versions may rewrite."""
    normalized = {}
    shape = next(iter((attributes.get("_build_shapes_dict") or {}).values()), None)
    if models.is_framework_instance(layer, "LayerNormalization") and isinstance(
        shape, tuple | list
    ):
        axes = (
            attributes["axis"]
            if isinstance(attributes["axis"], list | tuple)
            else [attributes["axis"]]
        )
        normalized["axis"] = sorted(axis % len(shape) - len(shape) for axis in axes)
    for name, value in attributes.items():
        is_range = name.endswith("factor") and isinstance(value, list | tuple) and len(value) == 2
        if is_range and isinstance(value[0], float) and value[0] == -value[1]:
            normalized[name] = value[1]
    return normalized


def get_direct_weights(layer: Any) -> list[Any]:
    """Returns the weights of `layer`, excluding those of its sublayers."""
    return [weight for name in _WEIGHT_LIST_ATTRIBUTES for weight in vars(layer).get(name, ())]


def find_initializer(layer: Any, variable: Any) -> Any:
    """Returns the initializer of `variable`, inferred from attribute names of `layer`, or None."""
    attributes = vars(layer)
    if not (names := [name for name, value in attributes.items() if value is variable]):
        return None
    stem = names[0].lstrip("_").replace("recurrent_kernel", "recurrent")
    candidates = [f"{stem}_initializer", f"{stem.removesuffix('_kernel')}_initializer"]
    candidates += ["initializer"] * (len(get_direct_weights(layer)) == 1)
    values = map(attributes.get, candidates)
    return next(
        (value for value in values if models.is_framework_instance(value, "Initializer")), None
    )


def get_direct_sublayers(layer: Any) -> list[Any]:
    """Returns the direct sublayers of `layer`, excluding metrics and input layers."""
    children = layer._flatten_layers(include_self=False, recursive=False)
    sublayers = layer.layers if models.is_framework_instance(layer, "Model") else children
    return [
        sublayer
        for sublayer in sublayers
        if not models.is_framework_instance(sublayer, "Metric", "InputLayer")
    ]


def list_layer_members(layer: Any) -> list[tuple[str, Any]]:
    """Returns the name and value of each attribute of `layer`, and its sublayers and weights.

    The sublayers and weights have no name. They come last, except in a functional model, whose
    graph determines their order whatever its attributes are.
    """
    attributes = [
        (name.lstrip("_"), value)  # Keras has made some attributes private and others public.
        for name, value in sorted(vars(layer).items())
        if name not in _BOOKKEEPING_ATTRIBUTES
    ]
    unnamed = [("", member) for member in get_direct_sublayers(layer) + get_direct_weights(layer)]
    is_graph = models.is_framework_instance(layer, "Functional", "Sequential")
    return unnamed + attributes if is_graph else attributes + unnamed


def has_branches(layer: Any) -> bool:
    """Returns whether `layer` is a functional model whose graph is not a single chain."""
    return any(len(nodes) > 1 for nodes in getattr(layer, "_nodes_by_depth", {}).values())


def flatten_layers(model: Any) -> list[Any]:
    """Returns `model` and all its nested layers, excluding metrics."""
    return [
        layer
        for layer in model._flatten_layers()
        if not models.is_framework_instance(layer, "Metric")
    ]


def iterate_graph_nodes(model: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Yields the operation, arguments and outputs of each call in a functional `model`."""
    if models.is_framework_instance(
        model, "Sequential"
    ):  # layer order defines its graph, built or not
        return
    nodes_by_depth = getattr(model, "_nodes_by_depth", {})
    for node in (
        node for depth in sorted(nodes_by_depth, reverse=True) for node in nodes_by_depth[depth]
    ):
        if hasattr(node, "operation"):
            yield node.operation, [node.arguments.args, node.arguments.kwargs], node.outputs
        else:
            yield node.layer, [node.call_args, node.call_kwargs], node.outputs
