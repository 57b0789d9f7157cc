"""Matches the weights of a model with saved ones by its structure, not by their creation order.

As in Keras's `load_weights`, a layer is identified by the attribute that holds it, or else by its
class and its index in a list. A name that the user gave to a layer identifies it too.
"""

import collections
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.compat import layer_members, models
from tpukit.errors import RunMismatchError


class WeightNode(NamedTuple):
    """A layer, a container or a weight. It is stored as a list, in the order of the fields."""

    attribute: str  # or the key in a dict; empty in a list
    layer_name: str  # empty unless the user chose it; for a weight of a `tf.Module`, its path
    class_name: str
    children: list["WeightNode"]
    has_branches: bool = False  # If so, the order of `children` doesn't determine their roles.
    array_name: str = ""  # only a weight has one
    shape: str = ""

    @property
    def label(self) -> str:
        """Returns what identifies the node in a message."""
        return self.attribute or self.layer_name or self.class_name


def describe_weights(model: Any, weights: dict[str, Any]) -> WeightNode | None:
    """Returns the tree of the layers and containers through which `model` has `weights`."""
    unvisited_names = {id(weight): name for name, weight in weights.items()}
    visited_objects: dict[int, Any] = {}  # The references keep each id unique.
    module_paths: dict[int, str] = {}  # by the id of each weight that a `tf.Module` owns

    def describe_node(attribute: str, obj: Any, parent_path: str) -> WeightNode | None:
        path = f"{parent_path}.{attribute}" if attribute else parent_path
        if array_name := unvisited_names.pop(id(obj), ""):
            name, shape = module_paths.get(id(obj), ""), str(tuple(obj.shape))
            return WeightNode(attribute, name, "weight", [], False, array_name, shape)
        for index, weight in enumerate(models.get_module_variables(obj)):
            module_paths[id(weight)] = f"{path}[{index}]"
        if id(obj) in visited_objects or not (members := _list_members(obj)):
            return None
        visited_objects[id(obj)] = obj
        children = [child for member in members if (child := describe_node(*member, path))]
        if not models.is_framework_instance(obj, "Layer"):
            return WeightNode(attribute, "", "list", children) if children else None
        name, class_name = _get_explicit_name(obj), type(obj).__name__
        node = WeightNode(attribute, name, class_name, children, layer_members.has_branches(obj))
        return node if children else None

    # A weight outside any layer is identified by its index, and by the path of its `tf.Module`.
    return describe_node("", [model, list(weights.values())], "model")


def _list_members(obj: Any) -> list[tuple[str, Any]]:
    """Returns the attribute or key, if any, and the value of each member of `obj`."""
    if isinstance(obj, Mapping) and not models.is_vocabulary(obj):
        return [(key if isinstance(key, str) else "", value) for key, value in obj.items()]
    if isinstance(obj, list | tuple) and not models.is_vocabulary(obj):
        return [("", item) for item in obj]
    return (
        layer_members.list_layer_members(obj) if models.is_framework_instance(obj, "Layer") else []
    )


def _get_explicit_name(layer: Any) -> str:
    """Returns the name of `layer`, unless Keras derived it from the class and a counter."""
    stem = re.sub(r"^private|_\d+$|_", "", layer.name)
    class_stem = type(layer).__name__.replace("_", "").lower()
    return "" if stem in (class_stem, "model", "functional") else layer.name


def match_weights(
    model: Any, weights: dict[str, Any], stored_tree: Any, run: RunDirectory
) -> dict[str, str]:
    """Returns the name in `run` of each of the `weights` of `model`, by its name in `model`.

    `stored_tree` is the saved result of `describe_weights`, or None if `run` has none.
    Raises `RunMismatchError` if the weights can't be matched with certainty.
    """
    current_tree = describe_weights(model, weights)
    saved_tree = _decode_node(stored_tree) if stored_tree else None
    try:
        if not (saved_tree and current_tree):
            for checkpoint in run.checkpoints[-1:]:
                _check_variable_paths(model, weights, checkpoint)
        # If the counts differ, the comparison of shapes has the clearer message.
        elif len(list(_iterate_weights(saved_tree))) == len(weights):
            return dict(_match_nodes(saved_tree, current_tree, "model"))
    except LookupError as error:
        raise RunMismatchError(
            f"The weights in {run.store.url} don't match the model: {error}.\nNothing was changed. "
            "Build the model with the attributes, layer names and order that it had for training. "
            "After a restore, its get_weights() can be passed to another model's set_weights()."
        ) from None
    return {name: name for name in weights}


def _decode_node(stored: list[Any]) -> WeightNode:
    node: Any = WeightNode(*stored)
    return node._replace(children=list(map(_decode_node, node.children)))


def _check_variable_paths(model: Any, weights: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Raises `LookupError` if an explicitly named layer has another index in `checkpoint`."""
    saved_names: dict[str, set[str]] = collections.defaultdict(set)
    for name in weights.keys() & checkpoint.arrays.keys():
        for segment in checkpoint.arrays[name].path.split("/")[-2:-1]:
            saved_names[segment].add(name)
    names_by_id = {id(weight): name for name, weight in weights.items()}
    for layer in layer_members.flatten_layers(model):
        current_names = {
            names_by_id.get(id(weight)) for weight in layer_members.get_direct_weights(layer)
        }
        expected_names = saved_names.get(_get_explicit_name(layer))
        if expected_names and current_names - expected_names - {None}:
            raise LookupError(f"the layer {layer.name!r} was created in another order")


def _match_nodes(saved: WeightNode, current: WeightNode, path: str) -> Iterator[tuple[str, str]]:
    """Yields the current and the saved name of each weight in `current`, which is at `path`."""
    # A wrapper, such as a model that only adds a train step, has no effect on the matching.
    while len(saved.children) == 1:
        saved = saved.children[0]
    while len(current.children) == 1:
        current = current.children[0]
    if saved.array_name and current.array_name:
        yield current.array_name, saved.array_name
        return
    unmatched_saved, unmatched = saved.children[:] or [saved], current.children[:] or [current]
    pairs = _pop_pairs(unmatched_saved, unmatched, lambda node: node.layer_name, is_unique=True)
    _check_named_pairs(pairs, saved, current, path)
    pairs += _pop_pairs(unmatched_saved, unmatched, lambda node: node.attribute)
    pairs += _pop_pairs(
        unmatched_saved, unmatched, lambda node: not node.attribute and node.class_name
    )
    pairs += _pop_pairs(unmatched_saved, unmatched, lambda node: not node.attribute)
    if len(unmatched_saved) != 1 or len(unmatched) != 1:
        # The model was restructured, so only names and shapes still identify its layers.
        unmatched_saved = [layer for node in unmatched_saved for layer in _iterate_layers(node)]
        unmatched = [layer for node in unmatched for layer in _iterate_layers(node)]
        for get_key in (lambda node: node.layer_name), _get_shapes:
            pairs += _pop_pairs(unmatched_saved, unmatched, get_key, is_unique=True)
    if len(unmatched_saved) == len(unmatched) == 1:
        pairs.append((unmatched_saved[0], unmatched[0]))
    elif unmatched_saved or unmatched:
        saved_labels, labels = (
            ", ".join(node.label for node in nodes[:5]) or "nothing more"
            for nodes in (unmatched_saved, unmatched)
        )
        raise LookupError(f"{path} had {saved_labels}, and now has {labels}")
    for saved_child, child in pairs:
        yield from _match_nodes(saved_child, child, f"{path}.{child.label}")


def _pop_pairs(
    saved_nodes: list[WeightNode],
    current_nodes: list[WeightNode],
    get_key: Callable[[WeightNode], Any],
    is_unique: bool = False,
) -> list[tuple[WeightNode, WeightNode]]:
    """Removes from both lists the nodes that have equal non-empty keys, and pairs them in order.

    If `is_unique` is true, a key that occurs more than once in either list is ignored.
    """
    groups: dict[Any, tuple[list[Any], list[Any]]] = collections.defaultdict(lambda: ([], []))
    for side, nodes in enumerate([saved_nodes, current_nodes]):
        for node in filter(get_key, nodes):
            groups[get_key(node)][side].append(node)
    pairs = [
        pair
        for saved_group, current_group in groups.values()
        if not is_unique or len(saved_group) == len(current_group) == 1
        for pair in zip(saved_group, current_group, strict=False)
    ]
    for saved_node, current_node in pairs:
        saved_nodes.remove(saved_node)
        current_nodes.remove(current_node)
    return pairs


def _check_named_pairs(
    pairs: list[tuple[WeightNode, WeightNode]], saved: WeightNode, current: WeightNode, path: str
) -> None:
    """Raises `LookupError` if `pairs` by name contradict the attributes or a significant order."""
    saved_names, names = (
        {child.layer_name for child in node.children} for node in (saved, current)
    )
    can_be_reordered = (saved.has_branches or current.has_branches) and saved_names == names
    saved_attributes = {child.attribute for child in saved.children} - {""}
    for saved_child, child in pairs:
        if child.attribute != saved_child.attribute and child.attribute in saved_attributes:
            raise LookupError(
                f"the layer {child.layer_name!r} was {path}.{saved_child.label}, and now is "
                f"{path}.{child.label}"
            )
        is_listed = (
            saved.children and current.children and not (child.attribute or saved_child.attribute)
        )
        if (
            is_listed
            and not can_be_reordered
            and saved.children.index(saved_child) != current.children.index(child)
        ):
            raise LookupError(f"the layer {child.layer_name!r} has another order in {path}")


def _iterate_layers(node: WeightNode) -> Iterator[WeightNode]:
    """Yields the outermost nodes within `node` that are a weight or directly have one."""
    if node.array_name or any(child.array_name for child in node.children):
        yield node
    else:
        for child in node.children:
            yield from _iterate_layers(child)


def _iterate_weights(node: WeightNode) -> Iterator[WeightNode]:
    if node.array_name:
        yield node
    for child in node.children:
        yield from _iterate_weights(child)


def _get_shapes(node: WeightNode) -> tuple[str, ...]:
    return tuple(sorted(weight.shape for weight in _iterate_weights(node)))
