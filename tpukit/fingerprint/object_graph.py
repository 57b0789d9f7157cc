"""Traverses the user's objects once, for both their fingerprint and their mutable state.

Whatever a reference resolves to is traversed in full. There is no data-flow or alias analysis, and
none of the user's code is run.
"""

import ast
import collections
import contextlib
import enum
import math
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from tpukit.compat import layer_members, models
from tpukit.compat.keras import callbacks
from tpukit.console import logger
from tpukit.fingerprint import mutable_state, references, rngs, user_code, values
from tpukit.fingerprint.mutable_state import StateNode
from tpukit.fingerprint.process_state import get_process_age
from tpukit.fingerprint.references import MISSING, EntryPoints, Location, UserFunction
from tpukit.hashing import hash_value

MAX_OBJECT_COUNT = 50_000
MAX_TRAVERSED_ITEMS = 1024  # A longer container of data is hashed as one column.

# Methods that a library calls, and that have no effect on training.
_IGNORED_METHOD_PATTERN = re.compile(
    r"__(init|new|del|repr|str|[gs]etstate|init_subclass|annotate\w*)__|(get|from)_(\w+_)?config"
    r"|summary|compile|compute_output_\w+|predict_step|\w+_own_variables|[gs]et_state"
    r"|_(abc_impl|fields|field_defaults)"  # what Python adds to abstract classes and named tuples
)
# Attributes of a library's objects that only name the object, cache a value or change the speed.
_IGNORED_ATTRIBUTE_PATTERN = re.compile(
    r"_*((transform_)?name|verbose|max_queue_size|use_multiprocessing|fingerprint|stats"
    r"|.*(worker|thread|prefetch|_options).*)"
)
# The same for Keras's objects, whose structure is fingerprinted in other ways.
_IGNORED_KERAS_ATTRIBUTE_PATTERN = re.compile(
    r"_*(inputs|outputs|layers|trainable|jit_compile|(in|out)put_(shape|axes)|kwargs|autocast"
    rf"|model|params)|{_IGNORED_ATTRIBUTE_PATTERN.pattern}"
)
# These objects have no state that training depends on.
_STATELESS_PACKAGES = {"IPython", "logging", "matplotlib", "rich", "tqdm", "weakref"}
# These objects have state that can't be read, or that other threads use.
_OPAQUE_PACKAGES = {
    "io",
    "concurrent",
    "multiprocessing",
    "queue",
    "socket",
    "threading",
}
_SECRET_NAME_PATTERN = re.compile(r"token|secret|passw|key|auth|credential", re.IGNORECASE)
_PATH_LIKE_PATTERN = re.compile(r"/|\w\.[a-z]|\d{4}")
_KERAS_NAME_PATTERN = re.compile(r"[a-z_]{1,20}\d{0,2}")  # such as "relu", which is safe to store
_MONOTONIC_CLOCKS = {"monotonic", "perf_counter", "default_timer"}

_DATASET_CLASSES = "DatasetV2", "DistributedDatasetInterface"
_COLLECTION_TYPES = Mapping, tuple, frozenset, *mutable_state.CONTAINER_TYPES

type Child = tuple[str, str, Any]  # a key within the parent's path, a label and a value


class ObjectGraph:
    """The objects that are reachable from `roots`, as training starts.

    Args:
        roots: A path that is stable across processes, a label and a value for each root.
        aliases: A stable name, by id, for each object that another graph covers.
        is_data: Whether the roots are training or validation data.
        follows_libraries: Whether to traverse a library's objects other than the roots.
        max_copy_bytes: The size up to which an array is copied, so that it can be reset.

    Attributes:
        fields: The fingerprint: a short value or a digest for each path.
        random_fields: The fields that differ between processes unless the run is seeded.
        labels: The text that names each path in a message.
        columns: The long arrays and lists by path, which `fields` has only the shapes of.
        nodes: The mutable state.
        objects: The label and the value of each traversed object, in a reproducible order.
        strings: The strings that any process that runs the same code has.
        strings_by_path: Those of `strings` that are bound to a name.
        digest: Equal for graphs that differ at most in strings that look like paths.
        opaque_labels: The objects that can be neither compared nor saved.
        functions: The user's functions that were reached.
    """

    def __init__(
        self,
        roots: Iterable[Child],
        aliases: Mapping[int, str],
        is_data: bool = False,
        follows_libraries: bool = True,
        max_copy_bytes: int = mutable_state.QUICK_CHECK_BYTES,
    ) -> None:
        self.fields: dict[str, str] = {}
        self.random_fields: dict[str, str] = {}
        self.labels: dict[str, str] = {}
        self.columns: dict[str, Any] = {}
        self.nodes: dict[Any, StateNode] = {}
        self.objects: list[tuple[str, Any]] = []
        self.strings: set[str] = set()
        self.strings_by_path: dict[str, str] = {}
        self.opaque_labels: list[str] = []
        self.stateful_opaque_labels: list[str] = []  # threads, queues, open files and iterators
        self.functions: list[UserFunction] = []
        self.names: set[str] = set()  # the globals and attributes that the functions use
        self.packages: set[str] = set()  # the libraries whose objects were traversed
        self.keras_objects: list[Any] = []  # layers, variables and so on that have no alias
        self.aliased_objects: list[Any] = []  # the reached objects that another graph covers
        self.datasets: dict[str, Any] = {}  # `tf.data` pipelines by path
        self.indirect_ids: set[int] = set()  # the objects reached other than by a reference
        self._aliases, self._is_data = aliases, is_data
        self._follows_libraries, self._max_copy_bytes = follows_libraries, max_copy_bytes
        self._paths: dict[Any, str] = {}
        self._queue = collections.deque(
            (path, label, EntryPoints(root) if _has_entry_points(root) else root)
            for path, label, root in roots
        )
        self._root_paths = {path for path, _, _ in self._queue}
        while self._queue and len(self.objects) < MAX_OBJECT_COUNT:
            self._visit_value(*self._queue.popleft())
        if self._queue:
            self.opaque_labels.append(f"objects beyond the first {MAX_OBJECT_COUNT:,}")
        file_paths = {p for p, s in self.strings_by_path.items() if _PATH_LIKE_PATTERN.search(s)}
        self.digest = hash_value({k: v for k, v in self.fields.items() if k not in file_paths})

    def is_timestamp(self, value: Any) -> bool:
        """Returns whether `value` is a reading of the wall clock, or of a clock that is used."""
        return values.is_timestamp(value) or (
            isinstance(value, float)
            and not self.names.isdisjoint(_MONOTONIC_CLOCKS)
            and -1 < time.monotonic() - value < get_process_age() + 1
            # A clock counts nanoseconds. A setting in its range has fewer decimals, a computed
            # value has more, and a loss is a float32.
            and round(value, 9) == value != round(value, 4)
            and value != float(np.float32(value))
        )

    def find_cache_paths(self) -> set[str]:
        """Returns the path of each dict in which a reached function stores under a computed key."""
        owners = (
            function.resolve_chain(node.value)
            for function in self.functions
            for node in ast.walk(function.tree)
            if isinstance(node, ast.Subscript)
            and isinstance(node.ctx, ast.Store)
            and not isinstance(node.slice, ast.Constant)
        )
        containers = (owner.values[-1] for owner in owners if owner)
        identities = {(id(c), type(c)) for c in containers if isinstance(c, dict)}
        return {self._paths[identity] for identity in identities & self._paths.keys()}

    def add_node(self, node: StateNode) -> None:
        """Tracks `node`, unless another node has its state."""
        self.nodes.setdefault(node.key, node)

    def _track_locations(self, label: str, locations: list[Location]) -> None:
        """Tracks each binding of the chain `label`. An apostrophe marks each step to its root."""
        for index, (owner, key) in enumerate(reversed(locations)):
            if key != "self" and (id(owner), key) not in self.nodes:
                self.add_node(mutable_state.Binding(label + "'" * index, owner, key))

    def _visit_value(self, path: str, label: str, value: Any) -> None:
        self.labels[path] = label
        if value is MISSING or values.is_symbolic(value) or self.is_timestamp(value):
            self.fields[path] = "unset"
        elif isinstance(value, values.SCALAR_TYPES) and not isinstance(value, enum.Enum):
            self._visit_scalar(path, label, value)
        else:
            self._visit_object(path, label, value)

    def _visit_object(self, path: str, label: str, value: Any) -> None:
        """Queues the children of `value`, unless this graph or another has traversed it."""
        target = value.owner if isinstance(value, EntryPoints) else value
        identity: Any = (id(target), type(value))
        if isinstance(value, MethodType):
            identity = id(value.__self__), id(value.__func__)
        alias = None if path in self._root_paths else self._aliases.get(id(target))
        self.aliased_objects += [target] * bool(alias)
        if (alias := alias or self._paths.get(identity)) and type(value) is not tuple:
            self.fields[path] = hash_value(alias)
            return
        self._paths[identity] = path
        self.objects.append((label, target))
        try:
            # The list is completed first, so that an object that fails adds no children.
            for key, child_label, child in list(self._expand_object(path, label, value)):
                self._queue.append((f"{path}/{key}", child_label, child))
                if not key.startswith("ref"):
                    self.indirect_ids.add(id(child))
        except Exception as error:  # Most often the pickle protocol rejects a lock or a handle.
            logger.debug("Can't traverse %s", label, exc_info=error)
            self.opaque_labels.append(label)
        self.fields.setdefault(path, "an object")  # An edit may have replaced None with it.

    def _visit_scalar(self, path: str, label: str, value: Any) -> None:
        original, value = value, values.normalize_row(value, self.strings)
        if isinstance(value, str):
            if is_secret(label, value):
                return  # Rotating a token is not an edit.
            self.strings_by_path[path] = os.fsdecode(original)
        is_large_integer = isinstance(value, int) and abs(value) >= rngs.MAX_TYPED_SEED
        fields = self.random_fields if is_large_integer and "seed" in label else self.fields
        # Strings and long integers may be private, so only their digests are stored.
        is_private = isinstance(value, str) or (isinstance(value, int) and abs(value) >= 10**7)
        fields[path] = hash_value(value) if is_private else repr(value)

    def _expand_object(self, path: str, label: str, value: Any) -> Iterable[Child]:
        """Records the field and the state of `value` itself, and returns its children."""
        package = user_code.get_package_name(value)
        match value:
            case EntryPoints(owner):
                return self._expand_entry_points(path, label, owner)
            case _ if rngs.is_rng(value) or (self._is_data and rngs.is_seed_variable(value)):
                self.add_node(node := mutable_state.Rng(label, value))
                if not rngs.is_seeded_from_entropy(value):
                    self.random_fields[path] = node.read_version()
            case _ if models.is_variable(value):
                self.keras_objects.append(value)
                if np.prod(tuple(value.shape)) <= MAX_TRAVERSED_ITEMS:
                    self.add_node(mutable_state.Buffer(label, value))
            case _ if models.is_framework_instance(value, *_DATASET_CLASSES):
                self.datasets[path] = value
            case _ if values.is_array(value):
                self._add_array(path, label, value)
            case _ if value is os.environ:  # A function adds only the variables that it names.
                pass
            case _ if isinstance(value, _COLLECTION_TYPES):
                return self._expand_container(path, label, value)
            case MethodType() if not user_code.is_user_function(value.__func__):
                return [("function", label, value.__func__), ("self", label, value.__self__)]
            case FunctionType() if not user_code.is_user_defined(value):
                self.fields[path] = value.__name__
                cells = enumerate(value.__closure__ or ())
                return [(str(i), label, references.read_location(cell, None)) for i, cell in cells]
            case GeneratorType(gi_frame=FrameType() as frame) if not user_code.is_user_module(
                frame.f_globals.get("__name__", "")
            ):
                self.fields[path] = value.__name__
                self.opaque_labels.append(label)
            case MethodType() | FunctionType() | GeneratorType():
                return self._expand_function(path, label, UserFunction(value))
            case enum.Enum():
                self.fields[path] = hash_value(value.name)
                return [("value", label, value.value), ("class", type(value).__name__, type(value))]
            case type() | ModuleType() if not user_code.is_user_defined(value):
                self.fields[path] = value.__name__
            case enum.EnumType():
                return [(str(index), label, member) for index, member in enumerate[Any](value)]
            case ModuleType():
                self.opaque_labels.append(f"the module {label}")
            case type():
                names = _list_member_names(value) | ({"__init__"} & vars(value).keys())
                return self._expand_members(path, label, value, names)
            case _ if (function := user_code.unwrap_function(value)) is not value:
                return [("function", label, function)]
            case _ if models.is_keras_object(value):
                self.keras_objects.append(value)
                return self._expand_entry_points(path, label, value)
            case _ if references.has_attribute_chains(value):
                return self._expand_instance(path, label, value)
            case _ if package in _STATELESS_PACKAGES or "lock" in type(value).__name__.lower():
                pass
            case _ if package.lstrip("_") in _OPAQUE_PACKAGES or isinstance(value, Iterator):
                self.opaque_labels.append(label)
                self.stateful_opaque_labels.append(label)
            case _ if self._follows_libraries or callable(value):
                return self._expand_library_object(path, label, value)
        return []

    def _add_array(self, path: str, label: str, array: Any) -> None:
        if values.is_table(array) and not self._is_data:
            self.add_node(mutable_state.Table(label, array))
            self.strings.update(name for name in values.list_columns(array) if type(name) is str)
        elif isinstance(array, np.ndarray) or values.is_table(array):
            max_check_bytes = mutable_state.FULL_CHECK_BYTES if self._is_data else math.inf
            self.add_node(mutable_state.Buffer(label, array, self._max_copy_bytes, max_check_bytes))
        is_long = len(array.shape) and (array.shape[0] or 0) >= values.MIN_ROW_COUNT
        if columns := values.split_columns(array) if is_long else []:
            self.fields[path] = hash_value([list(array.shape), list(getattr(array, "columns", []))])
            for index, column in enumerate(columns):
                self._add_column(f"{path}/{index}" if columns[1:] else path, label, column)
        elif isinstance(array, np.ndarray) and array.dtype.kind in "OSTU":
            self.fields[path] = hash_value(values.normalize_row(array.tolist(), self.strings))
        else:
            self.fields[path] = values.hash_array_contents(array)
            if values.is_sampled(array):
                self.opaque_labels.append(f"all rows of {label}")

    def _add_column(self, path: str, label: str, column: Any) -> None:
        self.columns[path], self.labels[path] = column, label

    def _expand_container(self, path: str, label: str, container: Any) -> list[Child]:
        if isinstance(container, dict):
            self.add_node(mutable_state.Entries(label, container))
        elif isinstance(container, mutable_state.CONTAINER_TYPES):
            self.add_node(mutable_state.Container(label, container))
        is_mapping, is_set = isinstance(container, Mapping), isinstance(container, set | frozenset)
        items = container.values() if is_mapping else container
        items = sorted(items, key=repr) if is_set else list(items)
        max_length = (
            MAX_TRAVERSED_ITEMS if is_mapping or not self._is_data else values.MIN_ROW_COUNT - 1
        )
        self.fields[path] = f"{len(items)} items"
        if len(items) > max_length and values.is_row(items[0]):
            self._add_column(path, label, items)
            if is_mapping:
                self._add_column(f"{path}/keys", label, list(container))
            return []
        if not is_mapping:
            return [(str(index), f"{label}[{index}]", item) for index, item in enumerate(items)]
        keys = [hash_value(values.normalize_row(key, self.strings))[1:7] for key in container]
        self.fields[path] += f" {hash_value(sorted(keys))}"
        return [
            (digest, f"{label}[{_format_key_label(key, digest)}]", item)
            for digest, key, item in zip(keys, container, items, strict=True)
        ]

    def _expand_function(self, path: str, label: str, parsed: UserFunction) -> Iterator[Child]:
        """Records the code of the user's function `parsed`, and yields what it references."""
        self.functions.append(parsed)
        self.names.update(*(code.co_names for code in user_code.iterate_code_objects(parsed.code)))
        normalized_source, references_by_chain = references.normalize_source(parsed)
        # Bytecode is comparable only on one Python version.
        code_path = path if parsed.has_source else f"{path}@{sys.version_info[1]}"
        self.fields[code_path] = hash_value(normalized_source)
        self.labels[code_path] = f"the code of {parsed.code.co_qualname.rpartition('<locals>.')[2]}"
        constants = [
            node.value
            for node in ast.walk(parsed.tree)
            if isinstance(node, ast.Constant) and isinstance(node.value, str)
        ]
        self.strings.update(constants)
        if self._follows_libraries and {"environ", "getenv"} & set(parsed.code.co_names):
            for name in filter(str.isidentifier, constants):
                yield f"env{hash_value(name)}", f"os.environ[{name!r}]", os.environ.get(name)
        yield "defaults", f"the defaults of {parsed.code.co_name}", parsed.bound_values
        for index, (chain, reference) in enumerate(references_by_chain.items()):
            if parsed.self_name:
                chain = re.sub(rf"^({parsed.self_name}\b|super\(\))", lambda _: label, chain)
            self._track_locations(chain, reference.locations)
            # A method's label is its owner's, since its references start there.
            is_method = isinstance(target := reference.values[-1], tuple) and any(
                isinstance(item, MethodType) for item in target
            )
            chain = chain.rpartition(".")[0] if is_method or chain.endswith(".*") else chain
            if is_method:
                yield from ((f"ref{index}.{n}", chain, method) for n, method in enumerate(target))
            else:
                yield f"ref{index}", chain, target

    def _expand_instance(self, path: str, label: str, instance: Any) -> Iterator[Child]:
        """Yields every attribute of the user's `instance`, and the members of its class."""
        self.objects.append((type(instance).__name__, type(instance)))
        excluded_names = set(filter(_IGNORED_ATTRIBUTE_PATTERN.fullmatch, vars(instance)))
        excluded_names &= user_code.find_library_accessed_names(instance.__class__)
        self.add_node(mutable_state.Entries(label, vars(instance), excluded_names))
        names = (_list_member_names(type(instance)) | vars(instance).keys()) - excluded_names
        return self._expand_members(path, label, instance, names)

    def _expand_entry_points(self, path: str, label: str, owner: Any) -> Iterator[Child]:
        """Yields the settings of `owner`, and the members that its library base classes access."""
        cls: Any = type(owner)
        library_names = user_code.find_library_accessed_names(cls)
        names = {
            name for name in _list_member_names(cls) if name in library_names or name[:2] == "__"
        }
        library_class = next(base for base in cls.__mro__ if not user_code.is_user_defined(base))
        self.packages.add(user_code.get_package_name(library_class))
        if models.is_keras_object(owner):
            yield from self._expand_keras_object(path, label, owner)
        else:
            names |= {
                name
                for name in vars(owner).keys() & library_names
                if not _IGNORED_ATTRIBUTE_PATTERN.fullmatch(name)
            }
        yield from self._expand_members(f"{path}/members", label, owner, names)
        self.fields[path] = library_class.__name__

    def _expand_members(
        self, path: str, label: str, owner: Any, names: set[str]
    ) -> Iterator[Child]:
        self.fields[path] = hash_value(sorted(names))
        for name in sorted(names):
            if reference := references.resolve_attribute(owner, name):
                self._track_locations(f"{label}.{name}", reference.locations)
                value = reference.values[-1]
                if type(value) is tuple and any(isinstance(item, MethodType) for item in value):
                    yield from ((f"{name}.{n}", label, method) for n, method in enumerate(value))
                else:
                    yield name, f"{label}.{name}", value

    def _expand_keras_object(self, path: str, label: str, owner: Any) -> Iterator[Child]:
        """Yields the constructor arguments of `owner`, which are stable across Keras versions."""
        attributes = layer_members.get_normalized_attributes(owner)
        for name in sorted(user_code.find_library_parameters(owner.__class__)):
            key = name if name in attributes else f"_{name}"
            if key not in attributes or _IGNORED_KERAS_ATTRIBUTE_PATTERN.fullmatch(name):
                continue
            if name == "vocabulary" and models.is_framework_instance(
                owner, "IndexLookup", "TextVectorization"
            ):
                continue  # Its table counts as an initial value, whether adapted or passed in.
            # Keras negates `min_delta` in each process, when the callback first sees the logs.
            if key in vars(owner) and name != "min_delta":
                self._track_locations(f"{label}.{name}", [(vars(owner), key)])
            if isinstance(value := attributes[key], str) and _KERAS_NAME_PATTERN.fullmatch(value):
                self.strings.add(value)
                self.fields[f"{path}/{name}"] = value
                self.labels[f"{path}/{name}"] = f"{label}.{name}"
            else:
                yield name, f"{label}.{name}", value
        if models.is_framework_instance(owner, "Callback"):
            for name in _list_callback_state_names(owner):
                self._track_locations(f"{label}.{name}", [(vars(owner), name)])
                yield f"state/{name}", f"{label}.{name}", vars(owner).get(name, MISSING)
        elif id(owner) not in self._aliases and models.is_framework_instance(owner, "Layer"):
            yield "sublayers", f"{label}.layers", layer_members.get_direct_sublayers(owner)
            seed_variables = filter(rngs.is_seed_variable, models.find_components(owner))
            yield "seeds", f"{label}.seeds", list(seed_variables) if self._is_data else []

    def _expand_library_object(self, path: str, label: str, value: Any) -> Iterator[Child]:
        """Yields what the pickle protocol would store of `value`. Nothing is ever unpickled."""
        if type(value).__name__.endswith("PrefetchIterDataset"):  # Grain's only changes the speed.
            value = value.parents[0]
        self.packages.add(user_code.get_package_name(value))
        self.fields[path] = getattr(value, "__name__", type(value).__name__)
        if isinstance(reduced := value.__reduce_ex__(4), str):
            return
        state = reduced[2] if reduced[2:] else None
        if isinstance(state, dict):
            names = [name for name in state if not _IGNORED_ATTRIBUTE_PATTERN.fullmatch(str(name))]
            with contextlib.suppress(TypeError):  # It has no `__dict__`.
                excluded_names = vars(value).keys() - set(names)
                self.add_node(
                    mutable_state.Entries(label, vars(value), excluded_names, is_library_state=True)
                )
            for name in names:  # A message omits the path through a library's private attributes.
                is_nested = name.startswith("_") and not isinstance(
                    state[name], values.SCALAR_TYPES
                )
                yield name, label if is_nested else f"{label}.{name.lstrip('_')}", state[name]
        else:
            yield "state", label, state
        yield "args", label, tuple(reduced[1])
        yield "items", label, tuple(list(items) for items in reduced[3:5] if items)


def is_secret(name: str, value: str) -> bool:
    """Returns whether the string `value`, which is bound to `name`, looks like a credential."""
    return bool(_SECRET_NAME_PATTERN.search(name) and re.fullmatch(r"(?=.*\d)[\w.:-]{12,}", value))


def _format_key_label(key: Any, digest: str) -> str:
    """Returns the `digest` of the dict `key`, which may be private, marked for `is_secret`."""
    return f"key {digest}" if _SECRET_NAME_PATTERN.search(str(key)) else digest


def _has_entry_points(root: Any) -> bool:
    """Returns whether a library reaches `root` only through the members of its base classes."""
    is_user_loader = user_code.has_user_class(root) and hasattr(type(root), "on_epoch_end")
    return models.is_keras_object(root) or is_user_loader


def _list_member_names(cls: type) -> set[str]:
    """Returns the names that the user wrote in `cls` and its bases, except ignored methods."""
    return {
        name
        for base in filter(user_code.is_user_defined, cls.__mro__)
        for name, member in vars(base).items()
        if not _IGNORED_METHOD_PATTERN.fullmatch(name)
        and (not name.startswith("__") or user_code.is_user_function(member))
    }


def _list_callback_state_names(callback: Any) -> list[str]:
    """Returns the attributes in which the library bases of `callback` keep state or hooks."""
    names = user_code.find_assigned_names(
        user_code.list_methods(type(callback), user_code.is_third_party)
    )
    names |= {name for name in vars(callback) if name.startswith("on_")}
    for class_name, state_names in callbacks.STATE_ATTRIBUTES.items():
        names.update(state_names if models.is_framework_instance(callback, class_name) else ())
    return sorted(name for name in names if not _IGNORED_KERAS_ATTRIBUTE_PATTERN.fullmatch(name))
