"""Classifies a callback as read-only, stop-only or modifying training.

This is the only place where syntax is classified. Any use that is not on an allowlist counts as
modifying training, which only makes an edit to that callback a different run.
"""

import ast
import re
from collections import deque
from collections.abc import Collection
from types import MethodType, ModuleType
from typing import Any

from tpukit.compat import models
from tpukit.fingerprint import rngs, user_code, values
from tpukit.fingerprint.object_graph import ObjectGraph
from tpukit.fingerprint.references import MISSING, Reference, UserFunction

_MODIFYING_CLASSES = "LearningRateScheduler", "ReduceLROnPlateau", "SwapEMAWeights"
# The names by which a third-party callback modifies training.
_MODIFYING_ATTRIBUTES = {"learning_rate", "lr", "trainable", "weight_decay", "momentum", "beta_1"}
_MODIFYING_METHODS = {
    "assign",
    "assign_add",
    "assign_sub",
    "load_weights",
    "set_value",
    "set_weights",
}
# The methods and functions that predict, save or read a value.
_READ_ONLY_PATTERN = re.compile(
    r"predict\w*|evaluate|generate|save\w*|export|summary|count_params|get_(weights|config|value)"
    r"|get_metrics_result|result|numpy|item|tolist|get|keys|values|items|copy|format|astype|on_\w+"
    r"|print|float|int|bool|str|repr|len|round|isinstance|hasattr|(as)?array|convert_to_numpy"
    r"|(arg)?(min|max)|mean|sum|abs|norm|isnan|isfinite|scalar|histogram|imshow|plot|\w+_score"
)
_WRITING_CLASSES = "ModelCheckpoint", "OrbaxCheckpoint"
_WRITING_CALL_PATTERN = re.compile(
    r"(im)?save\w*|export|dump|(im)?write_?(bytes|text|table)|imwrite|tofile|copy(2|file)"
    r"|to_(csv|parquet|feather|pickle|json|hdf)"
)
_COLLECTING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault"}
_CLOCK_PATTERN = re.compile(r"\b(time|monotonic|perf_counter|now|default_timer)\(\)")
_READING_NODES = ast.BinOp, ast.UnaryOp, ast.Compare, ast.FormattedValue, ast.If, ast.Assert
_LOGS_MUTATORS = {"update", "pop", "setdefault", "clear"}
_LOCAL_RNG_PATTERN = re.compile(r"default_rng|Random(State)?|(Seed)?Generator|stateless_\w+")


def can_modify_training(callback: Any, graph: ObjectGraph, training_keys: Collection[Any]) -> bool:
    """Returns whether `callback`, whose object graph is `graph`, may change the trained weights.

    `training_keys` holds the ids of the objects, and the keys of the names, that training reads.
    """
    library_methods = user_code.list_methods(type(callback), user_code.is_third_party)
    return (
        models.is_framework_instance(callback, *_MODIFYING_CLASSES)
        or bool(user_code.find_assigned_names(library_methods) & _MODIFYING_ATTRIBUTES)
        or any(_MODIFYING_METHODS.intersection(m.__code__.co_names) for m in library_methods)
        or not graph.indirect_ids.isdisjoint(training_keys)
        or any(_can_modify(function, callback, training_keys) for function in graph.functions)
    )


def can_set_stop_training(callback: Any, graph: ObjectGraph) -> bool:
    """Returns whether code outside Keras, in `callback` or its `graph`, sets `stop_training`."""
    library_methods = user_code.list_methods(type(callback), user_code.is_third_party)
    return "stop_training" in user_code.find_assigned_names(library_methods) or any(
        "stop_training" in user_code.find_operands(f.code, "STORE_ATTR") for f in graph.functions
    )


def can_write_files(callback: Any, graph: ObjectGraph) -> bool:
    """Returns whether `callback`, or a function in its `graph`, writes a file that is not a log."""
    calls = (n for f in graph.functions for n in ast.walk(f.tree) if isinstance(n, ast.Call))
    return models.is_framework_instance(callback, *_WRITING_CLASSES) or any(
        map(_is_file_write, calls)
    )


def can_keep_values(graph: ObjectGraph) -> bool:
    """Returns whether a function in `graph` stores a value that the notebook may read afterward."""
    return any(
        _is_persistent(function, target)
        for function in graph.functions
        for node in ast.walk(function.tree)
        for target in _list_store_targets(function, node)
    )


def _is_file_write(call: ast.Call) -> bool:
    name = ast.unparse(call.func).rpartition(".")[2]
    arguments = " ".join(map(ast.unparse, [*call.args, *call.keywords]))
    if re.search(r"'a[bt+]*'", arguments):  # It appends to a log.
        return False
    is_opened_to_write = name in ("open", "File") and re.search(r"'[wx][bt+]*'", arguments)
    return bool(is_opened_to_write or _WRITING_CALL_PATTERN.fullmatch(name))


def _list_store_targets(function: UserFunction, node: ast.AST) -> list[ast.expr]:
    """Returns the expressions in which `node` of `function` stores a value other than a time."""
    match node:
        case ast.Assign(targets, value) if not _CLOCK_PATTERN.search(ast.unparse(value)):
            return [part for target in targets for part in getattr(target, "elts", [target])]
        case ast.AugAssign(target):
            return [target]
        case ast.Call(ast.Attribute(owner, name) as method) if name in _COLLECTING_METHODS:
            return [method if function.resolve_chain(owner) else owner]
    return []


def _is_persistent(function: UserFunction, target: Any) -> bool:
    """Returns whether `target` is a reference of `function`, or lies in a referenced container."""
    if function.resolve_chain(target):
        return True
    while isinstance(target, ast.Attribute | ast.Subscript):
        if reference := function.resolve_chain(target := target.value):
            container = reference.values[-1]
            return isinstance(container, list | dict | set | deque) or values.is_array(container)
    return False


def _can_modify(function: UserFunction, callback: Any, training_keys: Collection[Any]) -> bool:
    """Returns whether `function` does more than read the model, the data, variables or `logs`."""
    parents = {c: node for node in ast.walk(function.tree) for c in ast.iter_child_nodes(node)}
    parameters = function.code.co_varnames[: function.code.co_argcount]
    is_hook = re.match(r"on_|<lambda>", function.code.co_name) and len(parameters) > 1
    logs_names = {"logs", *parameters[-1:]} if is_hook else {"logs"}
    for name in (node for node in parents if isinstance(node, ast.Name)):
        node: Any = name  # It is extended to the whole chain of accesses that starts at `name`.
        reference, is_resolved = function.resolve_chain(name), True
        while (
            isinstance(parent := parents[node], ast.Attribute | ast.Subscript)
            and parent.value is node
        ):
            longer_reference = function.resolve_chain(node := parent)
            reference, is_resolved = longer_reference or reference, bool(longer_reference)
        is_store = not isinstance(node.ctx, ast.Load)
        if not reference:
            is_mutated = is_store or getattr(node, "attr", "") in _LOGS_MUTATORS
            if name.id in logs_names and node is not name and is_mutated:
                return True
        elif getattr(node, "attr", "") == "stop_training":
            continue
        elif _uses_global_rng(reference, node):
            return True
        elif is_store and is_resolved and reference.locations:
            owner, key = reference.locations[-1]
            if (id(owner), key) in training_keys or _is_protected(
                reference.values[:-1], training_keys
            ):
                return True
        elif _is_protected(reference.values, training_keys) or (
            is_resolved and reference.values[-1] is callback
        ):
            target = reference.values[-1] if is_resolved else MISSING
            if is_store or not _is_read(node, parent, target):
                return True
    return False


def _is_protected(chain_values: list[Any], training_keys: Collection[Any]) -> bool:
    return any(
        id(value) in training_keys
        or models.is_variable(value)
        or models.is_framework_instance(value, "Layer")
        for value in chain_values
    )


def _uses_global_rng(reference: Reference, node: ast.AST) -> bool:
    """Returns whether `node` samples from a global RNG, which also orders the training data."""
    root = reference.values[-1]
    if any(getattr(root, "__self__", None) is rng for rng in rngs.list_global_rngs()):
        return True
    chain = f"{root.__name__}.{ast.unparse(node)}" if isinstance(root, ModuleType) else ""
    return "random" in chain and not _LOCAL_RNG_PATTERN.fullmatch(chain.rpartition(".")[2])


def _is_read(node: ast.AST, parent: Any, target: Any) -> bool:
    """Returns whether `parent` only reads `node`, whose value `target` may be `MISSING`."""
    if isinstance(target, values.SCALAR_TYPES):
        return True
    if not isinstance(parent, ast.Call):
        return isinstance(parent, _READING_NODES)
    if parent.func is node and models.is_framework_instance(target, "Layer"):
        return not any(
            keyword.arg == "training" and ast.unparse(keyword.value) != "False"
            for keyword in parent.keywords
        )
    is_method = isinstance(target, tuple) and all(isinstance(item, MethodType) for item in target)
    if parent.func is node and is_method:
        return True  # The method's own references are classified.
    return bool(_READ_ONLY_PATTERN.fullmatch(ast.unparse(parent.func).rpartition(".")[2]))
