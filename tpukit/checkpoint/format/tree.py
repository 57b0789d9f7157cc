"""Converts nested Python values to and from a JSON structure and flat arrays, without pickle."""

import base64
import collections
import contextlib
import copy
import enum
import functools
import json
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from types import NoneType
from typing import Any

import numpy as np

from tpukit.checkpoint import device_arrays
from tpukit.checkpoint.format import array_conversion
from tpukit.checkpoint.format.arrays import LazyArray, LazyArrays
from tpukit.checkpoint.format.manifest import CorruptCheckpointError
from tpukit.errors import RunMismatchError, UsageError

MAX_INLINE_STRUCTURE_BYTES = 16 << 10
MAX_STRUCTURE_BYTES = 1 << 30  # about twenty million Python numbers
_DECODE_ERRORS = (
    ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError, zlib.error,
    np.ma.MaskError,
)  # fmt: skip


def flatten(
    tree: Any,
    path: str = "tree",
    convert_leaf: Callable[[Any], Any] | None = None,
    process_index: int | None = None,
) -> tuple[Any, dict[str, LazyArray]]:
    """Returns the JSON structure of `tree` and its arrays by path, without reading any array.

    Paths begin with `path`. `convert_leaf` is given for a user's pytree: it replaces each leaf, and
    weak types are then recorded. With a `process_index`, only the arrays and shards that this host
    writes are returned.
    """
    lazy_arrays: dict[str, LazyArray] = {}
    used_names: set[str] = set()

    def encode_array(node: Any, path: str) -> dict[str, Any]:
        # Add a suffix if two paths collide (key "a/b", and key "b" inside "a"), or if the path
        # ends in "]" and would be parsed as a shard name.
        name = f"{path}#{len(used_names)}" if path in used_names or path.endswith("]") else path
        used_names.add(name)
        if process_index is not None and array_conversion.is_global_array(node):
            arrays_by_name = array_conversion.get_local_shards(name, node)
        else:
            name += _format_host_suffix(process_index)
            arrays_by_name = {name: node}
        for key, array in arrays_by_name.items():
            lazy_arrays[key] = array_conversion.to_lazy_array(array, path)
        is_weak = convert_leaf and getattr(node, "weak_type", False)
        return {"array": name, "weak": True} if is_weak else {"array": name}

    def encode_node(node: Any, path: str) -> Any:
        node = convert_leaf(node) if convert_leaf else node
        if isinstance(node, np.generic) and node.dtype.kind in "biuf":
            return {"scalar": [node.dtype.name, encode_node(node.item(), path)]}
        if node is None or isinstance(node, bool | int | str):
            return node
        if isinstance(node, float):
            return {"float": repr(node)}
        if isinstance(node, complex) and not isinstance(node, np.generic):
            return {"complex": repr(node)}
        if isinstance(node, bytes):
            return {"bytes": base64.b64encode(node).decode()}
        if (children := _get_named_children(node)) is not None:
            pairs = [
                [encode_node(key, path), encode_node(child, f"{path}/{key}")]
                for key, child in children.items()
            ]
            return {"dict": pairs}
        if isinstance(node, list | tuple):
            item_keys = getattr(node, "_fields", range(len(node)))
            items = [
                encode_node(child, f"{path}/{key}")
                for key, child in zip(item_keys, node, strict=True)
            ]
            if isinstance(item_keys, tuple):
                return {"record": [type(node).__name__, item_keys, items]}
            return {"list" if isinstance(node, list) else "tuple": items}
        if _is_prng_key(node):
            import jax

            if isinstance(node, jax.ShapeDtypeStruct):
                return None
            return {
                "key": [
                    str(jax.random.key_impl(node)),
                    encode_node(jax.random.key_data(node), path),
                ]
            }
        if isinstance(node, np.ma.MaskedArray):
            return {
                "masked": encode_node([node.data, np.ma.getmaskarray(node), node.fill_value], path)
            }
        return encode_array(node, path)

    return encode_node(tree, path), lazy_arrays


def _format_host_suffix(process_index: int | None) -> str:
    """Returns the suffix for the name of an array that only host `process_index` has."""
    return f"@host{process_index}" if process_index else ""


def convert_pytree_leaf(node: Any) -> Any:
    """Returns what is stored for `node`: None for code, and the value of an enum member."""
    if _is_static_leaf(node):
        return None
    return node.value if isinstance(node, enum.Enum) else node


def _is_static_leaf(node: Any) -> bool:
    """Returns whether `node` is a function, a class or a dtype, which training doesn't change."""
    if isinstance(node, np.dtype):
        return True
    if not callable(node) or _flatten_one_level(node):
        return False
    return hasattr(node.func if isinstance(node, functools.partial) else node, "__name__")


def flatten_for_manifest(
    tree: Any,
    path: str = "tree",
    convert_leaf: Callable[[Any], Any] | None = None,
    process_index: int | None = None,
) -> tuple[Any, dict[str, LazyArray]]:
    """Calls `flatten`, and stores a structure too large for a manifest as a compressed array."""
    structure, lazy_arrays = flatten(tree, path, convert_leaf, process_index)
    if len(encoded := json.dumps(structure).encode()) <= MAX_INLINE_STRUCTURE_BYTES:
        return structure, lazy_arrays
    if len(encoded) > MAX_STRUCTURE_BYTES:
        raise UsageError(
            f"Can't save {path}: it contains too many Python scalars. Store them in arrays."
        )
    array = np.frombuffer(zlib.compress(encoded, 1), np.uint8)
    name = f"{path}.json{_format_host_suffix(process_index)}"
    return {"packed": name}, lazy_arrays | {name: array_conversion.to_lazy_array(array, path)}


def unflatten(structure: Any, lazy_arrays: LazyArrays, copy_arrays: bool = False) -> Any:
    """Returns the tree that `structure` describes, with array values from `lazy_arrays`.

    Set `copy_arrays` if `lazy_arrays` are views of buffers that will be reused.
    """

    def decode_node(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        match next(iter(node.items()), None):
            case "float", literal:
                return float(literal)
            case "complex", literal:
                return complex(literal)
            case "bytes", encoded:
                return base64.b64decode(encoded)
            case "scalar", [dtype, value]:
                return np.dtype(dtype).type(decode_node(value))
            case "dict", pairs:
                return {decode_node(key): decode_node(value) for key, value in pairs}
            case "list", items:
                return [decode_node(item) for item in items]
            case "tuple", items:
                return tuple(decode_node(item) for item in items)
            case "record", [name, fields, items]:
                return collections.namedtuple(name, fields)(*map(decode_node, items))
            case "key", [impl, data]:
                import jax

                return jax.random.wrap_key_data(decode_node(data), impl=impl)
            case "masked", components:
                data, mask, fill_value = decode_node(components)
                return np.ma.array(data, mask=mask, fill_value=fill_value)
            case "array", name if node.get("weak") and find_spec("jax"):
                return _restore_weak_array(lazy_arrays[name].read(), None)
            case "array", name:
                return lazy_arrays[name].read().copy() if copy_arrays else lazy_arrays[name].read()
        raise ValueError(node)

    with _translate_decode_errors():
        return decode_node(_decompress_structure(structure, lazy_arrays))


def _restore_weak_array(values: Any, target: Any) -> Any:
    """Returns `values` as a weakly typed JAX array, with the sharding of `target` if it has one."""
    import jax

    if not hasattr(target, "sharding"):
        target = jax.ShapeDtypeStruct(values.shape, values.dtype)
    array = array_conversion.assign_leaf(target, values)
    return device_arrays.make_weakly_typed(array) if device_arrays.is_jax_array(array) else array


@contextlib.contextmanager
def _translate_decode_errors() -> Iterator[None]:
    """Raises `CorruptCheckpointError` for any error that a malformed structure causes."""
    try:
        yield
    except _DECODE_ERRORS as error:
        raise CorruptCheckpointError(
            f"the manifest describes no valid tree ({error!r:.80})"
        ) from None


def get_concrete_arrays(tree: Any) -> LazyArrays:
    """Returns the arrays of `tree` by path, excluding abstract `jax.ShapeDtypeStruct` leaves."""
    abstract_type = getattr(sys.modules.get("jax"), "ShapeDtypeStruct", ())
    return flatten(
        tree,
        "tree",
        lambda node: None if isinstance(node, abstract_type) else convert_pytree_leaf(node),
    )[1]


def restore_into_tree(structure: Any, lazy_arrays: LazyArrays, target_tree: Any) -> Any:
    """Returns the saved values in the container types of `target_tree`.

    Variables in `target_tree` are assigned one at a time. Raises `RunMismatchError` before any
    assignment if `structure` does not match `target_tree`, or an assignment would change a value.
    """
    with _translate_decode_errors():
        saved = _describe_nodes(
            structure := _decompress_structure(structure, lazy_arrays), lazy_arrays
        )
    expected = _describe_nodes(*flatten(target_tree, "tree", convert_pytree_leaf))
    if mismatched_paths := [
        path for path in saved | expected if saved.get(path) != expected.get(path)
    ]:
        lines = [
            f"  {path}: found {saved.get(path, 'nothing')}, "
            f"expected {expected.get(path, 'nothing')}"
            for path in mismatched_paths[:5]
        ]
        raise RunMismatchError(
            "\n".join(["The checkpoint holds a different tree.", *lines])
            + "\nNothing was changed. Use another directory, or call restore() with no argument."
        )

    def check_variable(node: Any, target: Any) -> Any:
        if array_conversion.is_variable(target) and not tuple(target.shape):
            value = unflatten(node, lazy_arrays)
            if not array_conversion.can_assign_exactly(target, value):
                raise RunMismatchError(
                    f"The checkpoint holds {value!r:.80}, which a variable of dtype "
                    f"{target.dtype} can't represent.\nNothing was changed. Create the variable "
                    "with the dtype that was saved."
                )
        return target

    def restore_leaf(node: Any, target: Any) -> Any:
        if node is None and _is_static_leaf(target):
            return target
        array = lazy_arrays[node["array"]] if isinstance(node, dict) and "array" in node else None
        is_weak = bool(array and node.get("weak")) and not array_conversion.is_variable(target)
        if array and array.is_live_array and is_weak == getattr(target, "weak_type", False):
            return target
        if array and is_weak:
            return _restore_weak_array(array.read().copy(), target)
        value = array.read() if array else unflatten(node, lazy_arrays)
        if isinstance(target, enum.Enum):
            return type(target)(value)
        return array_conversion.assign_leaf(target, value)

    lazy_arrays = _copy_duplicate_arrays(lazy_arrays)
    _map_leaves(check_variable, structure, target_tree)
    return _map_leaves(restore_leaf, structure, target_tree)


def _copy_duplicate_arrays(lazy_arrays: LazyArrays) -> LazyArrays:
    """Returns `lazy_arrays`, in which arrays with equal contents never read the same memory."""
    counts = collections.Counter(array.content_key for array in lazy_arrays.values())

    def make_copying_array(array: LazyArray) -> LazyArray:
        return array._replace(read=lambda: array.read().copy(), is_live_array=False)

    return {
        name: make_copying_array(array)
        if array.checksum and counts[array.content_key] > 1
        else array
        for name, array in lazy_arrays.items()
    }


def _map_leaves(function: Callable[[Any, Any], Any], node: Any, target: Any) -> Any:
    """Returns a tree like `target`, with `function(saved_node, leaf)` in place of each leaf."""
    if (children := _get_named_children(target)) is not None:
        saved_children = {unflatten(key, {}): value for key, value in node["dict"]}
        return _replace_children(
            target,
            {
                key: _map_leaves(function, saved_children[convert_pytree_leaf(key)], child)
                for key, child in children.items()
            },
        )
    if not isinstance(target, list | tuple):
        return function(node, target)
    pairs = zip(_get_sequence_items(node), target, strict=True)
    items = [_map_leaves(function, *pair) for pair in pairs]
    if hasattr(target, "_fields"):
        return type(target)(*items)
    return items if isinstance(target, list) else tuple(items)


def _decompress_structure(structure: Any, lazy_arrays: LazyArrays) -> Any:
    """Returns `structure`, decompressed from `lazy_arrays` if it has the "packed" tag."""
    if not (isinstance(structure, dict) and "packed" in structure):
        return structure
    try:
        compressed = lazy_arrays[structure["packed"]].read()
        return json.loads(zlib.decompressobj().decompress(compressed, MAX_STRUCTURE_BYTES))
    except MemoryError:
        raise CorruptCheckpointError("the saved tree structure doesn't fit in memory") from None


def _is_prng_key(node: Any) -> bool:
    """Returns whether `node` has the dtype of a typed JAX PRNG key."""
    return (
        not isinstance(dtype := getattr(node, "dtype", ""), np.dtype) and str(dtype)[:4] == "key<"
    )


def _flatten_one_level(node: Any) -> Any:
    """Returns the children and treedef of `node` if it is a custom JAX pytree, otherwise None."""
    jax = sys.modules.get("jax")
    if not jax or type(node) in (NoneType, list, tuple) or isinstance(node, dict | np.ndarray):
        return None
    pairs, treedef = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)
    # A named tuple may be registered with other children than its items, as JAX's optimizers are.
    if isinstance(node, tuple) and [id(child) for _, child in pairs] == list(map(id, node)):
        return None
    return None if pairs and not pairs[0][0] else (pairs, treedef)


def _get_named_children(node: Any) -> Mapping[Any, Any] | None:
    """Returns the children of `node` by name, or None if it has no named children.

    `node` may be a mapping or a custom pytree, such as Flax's `TrainState`.
    """
    if not (flattened := _flatten_one_level(node)):
        return node if isinstance(node, Mapping) else None
    # Each JAX key class has a single field, whose name depends on the class.
    return {getattr(key, key.__match_args__[0]): child for (key,), child in flattened[0]}


def _replace_children(target: Any, children: dict[Any, Any]) -> Any:
    """Returns a container of the same type as `target` that contains `children`."""
    if flattened := _flatten_one_level(target):
        return flattened[1].unflatten(children.values())
    if not isinstance(target, dict):
        return type(target)(children)
    (target_copy := copy.copy(target)).update(children)
    return target_copy


def _get_sequence_items(node: dict[str, Any]) -> list[Any]:
    """Returns the items of the encoded list, tuple or named tuple `node`."""
    return node["record"][2] if "record" in node else next(iter(node.values()))


def _describe_nodes(node: Any, lazy_arrays: LazyArrays, path: str = "tree") -> dict[str, str]:
    """Returns a description of `node` and of each descendant by path, for comparing trees."""
    match next(iter(node.items()), None) if isinstance(node, dict) else None:
        case "dict", pairs:
            children = pairs
        case "list" | "tuple" | "record", _:
            children = list(enumerate(_get_sequence_items(node)))
        case "masked", components:
            return _describe_nodes(components["list"][0], lazy_arrays, path)
        case "array", name if lazy_arrays[name].shape:
            return {path: f"{lazy_arrays[name].dtype}{list(lazy_arrays[name].shape)}"}
        case _:
            return {path: "a single value"}
    subtrees = [_describe_nodes(child, lazy_arrays, f"{path}/{key}") for key, child in children]
    return {path: "a container"} | {
        key: value for descriptions in subtrees for key, value in descriptions.items()
    }
