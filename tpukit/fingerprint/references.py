"""Resolves the references in a user's function, and normalizes its source for comparison.

A reference is the longest chain of constant accesses that starts at a global, a closure variable or
`self`, such as `CFG.augment["noise"]`. Resolving one runs none of the user's code.
"""

import ast
import copy
import enum
import functools
import sys
from types import CellType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, override

from tpukit.compat import models
from tpukit.fingerprint import source, user_code

MISSING: Any = type("Missing", (), {})()  # the value of an unbound name
type Location = tuple[Any, Any]  # a dict, list, class or closure cell, and a key in it


class Reference(NamedTuple):
    """Holds the `locations` that a chain passes through, and the value after each access."""

    locations: list[Location]
    values: list[Any]


class EntryPoints(NamedTuple):
    """Stands for the members of `owner` that Python or a library base class can access."""

    owner: Any


def read_location(owner: Any, key: Any) -> Any:
    """Returns the value that is bound to `key` in `owner`, or `MISSING`."""
    try:
        if isinstance(owner, CellType):
            return owner.cell_contents
        return (vars(owner) if isinstance(owner, type) else owner)[key]
    except (LookupError, ValueError):
        return MISSING


def has_attribute_chains(value: Any) -> bool:
    """Returns whether a reference continues through the attributes of `value`."""
    is_config = isinstance(value, SimpleNamespace) or type(value).__name__ == "Namespace"
    return (
        is_config
        or models.is_keras_object(value)
        or (
            (user_code.is_user_defined(value) or user_code.has_user_class(value))
            and hasattr(value, "__dict__")
            and not isinstance(value, enum.Enum | FunctionType | MethodType | dict | list | tuple)
        )
    )


def resolve_attribute(owner: Any, name: str) -> Reference | None:
    """Looks up `name` on `owner` without running descriptors. Returns None for a library's."""
    if name == "model" and models.is_framework_instance(owner, "Callback"):
        return Reference([], [models.get_callback_model(owner)])
    is_class = isinstance(owner, type)
    classes = [cls for cls in (owner if is_class else type(owner)).__mro__ if name in vars(cls)]
    location = owner if is_class else vars(owner), name
    if not classes or (not is_class and name in vars(owner)):
        return _create_reference(*location)
    definitions = [vars(cls)[name] for cls in classes if user_code.is_user_defined(cls)]
    if not definitions:
        return None
    if not hasattr(type(definitions[0]), "__get__") or isinstance(definitions[0], enum.Enum):
        return Reference([location, (classes[0], name)], [definitions[0]])
    # Overridden definitions are included, since `super()` can reach them.
    methods = tuple(method for member in definitions for method in _bind_member(member, owner))
    return Reference([location], [methods])


def _create_reference(owner: Any, key: Any) -> Reference:
    return Reference([(owner, key)], [read_location(owner, key)])


def _resolve_access(owner: Any, node: ast.AST) -> Reference | None:
    """Returns the item or attribute of `owner` that `node` accesses, or None if the chain ends."""
    match node:
        case ast.Subscript(slice=ast.Constant(key)) if type(owner) in (dict, list):
            return _create_reference(owner, key)
        case ast.Attribute(attr="argv") if owner is sys:
            return Reference([], [sys.argv])
        case ast.Attribute(attr=name) if has_attribute_chains(owner) and not name.startswith("__"):
            return resolve_attribute(owner, name)
    return None


def _bind_member(member: Any, owner: Any) -> list[Any]:
    """Returns the functions that accessing the class `member` on `owner` can run."""
    match member:
        case staticmethod():
            return [member.__func__]
        case property():
            accessors = [member.fget, member.fset]
        case functools.cached_property():
            accessors = [member.func]
        case _:
            accessors = [member]
    functions = map(user_code.unwrap_function, accessors)
    return [MethodType(f, owner) for f in functions if isinstance(f, FunctionType)]


class UserFunction:
    """A function, method or running generator of the user's, with the names that it can reach.

    Attributes:
        tree: The function's body, which must not be modified.
        bound_values: The default arguments, or the arguments of a generator.
    """

    def __init__(self, function: Any) -> None:
        self.self_name = ""
        if isinstance(function, GeneratorType):
            # Keras has already read some batches, so other local variables hold arbitrary values.
            code, frame = function.gi_code, function.gi_frame
            variables = dict(frame.f_locals) if frame else {}
            namespace = frame.f_globals if frame else {}
            names = user_code.get_parameter_names(code) + code.co_freevars
            self.scope: dict[str, Location] = {name: (variables, name) for name in names}
            self.bound_values: Any = variables.get(".0")
        else:
            code, namespace = function.__code__, function.__globals__
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            self.scope = {name: (cell, None) for name, cell in cells if name != "__class__"}
            self.bound_values = function.__defaults__, function.__kwdefaults__
        global_names = user_code.find_operands(code, "LOAD_GLOBAL") & namespace.keys()
        global_names |= user_code.find_operands(code, "STORE_GLOBAL")
        self.scope |= {name: (namespace, name) for name in global_names}
        if isinstance(function, MethodType) and code.co_argcount:
            self.self_name = code.co_varnames[0]
            self.scope[self.self_name] = {"self": function.__self__}, "self"
        self.code = code
        self.tree, self.has_source = source.parse_function(code, code.co_filename)

    def resolve_chain(self, node: ast.AST) -> Reference | None:
        """Returns the reference that `node` is, or None if `node` is any other expression."""
        match node:
            case ast.Name(name) if name in self.scope:
                return _create_reference(*self.scope[name])
            case ast.Call(ast.Name("super")) if self.self_name:
                return _create_reference(*self.scope[self.self_name])
            case ast.Attribute(owner) | ast.Subscript(owner):
                parent = self.resolve_chain(owner)
                if parent and (access := _resolve_access(parent.values[-1], node)):
                    return Reference(
                        parent.locations + access.locations, parent.values + access.values
                    )
        return None


def normalize_source(function: UserFunction) -> tuple[str, dict[str, Reference]]:
    """Returns the source of `function` without what can't affect training, and its references."""
    normalizer = _Normalizer(function)
    tree = normalizer.visit(copy.deepcopy(function.tree))
    # Unlike `ast.dump`, `ast.unparse` gives the same result on every Python version.
    return ast.unparse(ast.fix_missing_locations(tree)), normalizer.references


class _Normalizer(ast.NodeTransformer):
    """Numbers local variables and references, and removes docstrings and simple prints."""

    def __init__(self, function: UserFunction) -> None:
        self.references: dict[str, Reference] = {}
        self._function = function
        self._local_names = {
            name
            for code in user_code.iterate_code_objects(function.code)
            for name in code.co_varnames + code.co_cellvars
        }
        # Parameters are numbered by position, and other variables by first appearance.
        parameters = user_code.get_parameter_names(function.code)
        self._local_indices = {name: index for index, name in enumerate(parameters)}

    def _add_reference(self, chain: str, reference: Reference) -> ast.Name:
        """Records `reference`, whose source is `chain`, and returns its numbered name."""
        self.references.setdefault(chain, reference)
        return ast.Name(f"reference_{list(self.references).index(chain)}")

    @override
    def visit(self, node: Any) -> Any:
        if _is_inert(node):
            return None
        if reference := self._function.resolve_chain(node):
            return self._add_reference(ast.unparse(node), reference)
        if isinstance(node, ast.Attribute) and (parent := self._function.resolve_chain(node.value)):
            owner = parent.values[-1]
            if has_attribute_chains(owner) and not isinstance(owner, type | ModuleType):
                # A library's method reaches only what the library accesses on its subclasses.
                entry_points = Reference(parent.locations, [*parent.values, EntryPoints(owner)])
                name = self._add_reference(f"{ast.unparse(node.value)}.*", entry_points)
                return ast.Attribute(name, node.attr)
        for field in "id", "arg" if isinstance(node, ast.arg) else "", "name":
            if (local_name := getattr(node, field, None)) in self._local_names:
                index = self._local_indices.setdefault(local_name, len(self._local_indices))
                setattr(node, field, f"local_{index}")
        return self.generic_visit(node)


def _is_inert(node: ast.AST) -> bool:
    """Returns whether `node` is a statement that can't affect training."""
    match node:
        case ast.If(test, body, orelse):
            return not _list_called_names(test) and all(map(_is_inert, body + orelse))
        case ast.Expr(ast.Call()):
            return _list_called_names(node) == ["print"]
        case ast.Expr(ast.Constant()) | ast.Pass() | ast.Global() | ast.Nonlocal():
            return True
    return False


def _list_called_names(node: ast.AST) -> list[str]:
    return [ast.unparse(child.func) for child in ast.walk(node) if isinstance(child, ast.Call)]
