"""Distinguishes the user's functions and classes from those of installed libraries."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any


def get_module_name(value: Any) -> str:
    """Returns the name of the module that defines `value`, or its class."""
    match value:
        case ModuleType():
            return value.__name__
        case FunctionType():
            return value.__globals__.get("__name__") or ""
    is_definition = isinstance(value, type) or inspect.isroutine(value)
    name = getattr(value if is_definition else type(value), "__module__", None)
    return name if isinstance(name, str) else get_module_name(getattr(value, "__self__", None))


def get_package_name(value: Any) -> str:
    """Returns the top-level package that defines `value`, or its class."""
    return get_module_name(value).partition(".")[0]


def is_user_defined(value: Any) -> bool:
    """Returns whether `value` comes from a notebook or a script, and not an installed package."""
    return is_user_module(get_module_name(value))


def is_keras_defined(value: Any) -> bool:
    """Returns whether `value` comes from Keras 3 or tf_keras."""
    return get_package_name(value) in ("keras", "tf_keras")


def is_third_party(cls: type) -> bool:
    """Returns whether `cls` comes from a library other than Keras and tpukit."""
    return not (is_user_defined(cls) or is_keras_defined(cls) or get_package_name(cls) == "tpukit")


def has_user_class(value: Any) -> bool:
    """Returns whether the user wrote the class of `value`, or one of its bases."""
    return any(map(is_user_defined, type(value).__mro__))


@functools.cache
def is_user_module(module_name: str) -> bool:
    """Returns whether `module_name` is a notebook or a script, and not an installed package."""
    package = module_name.partition(".")[0]
    if package in {*sys.stdlib_module_names, "tpukit"} - {"__main__"}:
        return False
    file = getattr(sys.modules.get(module_name) or sys.modules.get(package), "__file__", None)
    if package == "__main__" or not file:
        return True
    path = Path(file)
    if {"site-packages", "dist-packages"} & set(path.parts):
        return False
    # `pip install --target` writes its record beside the package, in any directory.
    package_path = next((parent for parent in path.parents if parent.name == package), path)
    return package_path.name not in _list_installed_names(package_path.parent)


@functools.cache
def _list_installed_names(directory: Path) -> set[str]:
    records = (metadata.Distribution.at(path).files for path in directory.glob("*.dist-info"))
    return {file.parts[0] for files in records for file in files or ()}


def unwrap_function(value: Any) -> Any:
    """Returns the function under library decorators such as `staticmethod` and `tf.function`."""
    while (
        not isinstance(value, type)
        and not is_user_function(value)
        and inspect.getattr_static(value, "__wrapped__", None) is not None
    ):
        value = value.__wrapped__
    return value


def is_user_function(value: Any) -> bool:
    """Returns whether `value` is a plain function that the user wrote."""
    return isinstance(value, FunctionType) and is_user_defined(value)


def list_methods(cls: type, is_included: Callable[[type], bool]) -> list[FunctionType]:
    """Returns the methods defined by the bases of `cls` for which `is_included` is true."""
    members = (
        member for base in filter(is_included, cls.__mro__) for member in vars(base).values()
    )
    functions = (unwrap_function(getattr(member, "fget", member)) for member in members)
    return [function for function in functions if isinstance(function, FunctionType)]


def iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and the code of each function nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)


@functools.lru_cache(4096)
def find_operands(code: CodeType, *opnames: str) -> set[Any]:
    """Returns the operands of the instructions `opnames` in `code`, such as assigned names."""
    return {
        instruction.argval
        for nested_code in iterate_code_objects(code)
        for instruction in dis.get_instructions(nested_code)
        if instruction.opname in opnames
    }


def find_assigned_names(functions: list[FunctionType]) -> set[str]:
    """Returns the attribute names that `functions` assign."""
    return {name for f in functions for name in find_operands(f.__code__, "STORE_ATTR")}


@functools.lru_cache(1024)
def find_library_accessed_names(cls: Any) -> set[str]:
    """Returns the attribute names that the library bases of `cls` define or access."""
    methods = list_methods(cls, lambda base: not is_user_defined(base))
    names = {name for base in cls.__mro__ if not is_user_defined(base) for name in vars(base)}
    return names.union(*(method.__code__.co_names for method in methods))


@functools.lru_cache(1024)
def find_library_parameters(cls: type) -> set[str]:
    """Returns the parameters that the constructors of the library bases of `cls` take."""
    methods = list_methods(cls, lambda base: not is_user_defined(base))
    codes = (method.__code__ for method in methods if method.__name__ == "__init__")
    return {name for code in codes for name in get_parameter_names(code)[1:]}


def get_parameter_names(code: CodeType) -> tuple[str, ...]:
    """Returns the names of the positional and keyword-only parameters of `code`."""
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
