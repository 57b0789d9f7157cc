"""Encodes the values in an object graph as trees of numbers, arrays and references.

No string is stored, other than a key of `logs`, since it may be a secret. A string is encoded as
numbers and digests of strings that any process that runs the same code has.
"""

import collections
import sys
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from tpukit.checkpoint.format import array_conversion
from tpukit.compat import models
from tpukit.errors import UsageError
from tpukit.fingerprint import rngs, user_code, values
from tpukit.fingerprint.mutable_state import KEEP
from tpukit.fingerprint.references import MISSING
from tpukit.training.state.known_strings import KnownStrings

ENCODED_KEEP = ("keep",)  # A resume leaves the current value as it is.
MIN_PACKED_LENGTH = 256  # A list of this many numbers is stored as an array.
_BUILTIN_TYPES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        list, tuple, set, frozenset, dict, int, float, collections.deque, collections.defaultdict,
        collections.OrderedDict, collections.Counter, SimpleNamespace,
    )
}  # fmt: skip


class UnstorableError(Exception):
    """Raised for a value that a checkpoint can't or must not hold."""


class Encoder:
    """Encodes values into `entries`, where an object that has several aliases appears once.

    `find_reference` returns the stored name of an object that the graphs began with, or None.
    `strings` are the known strings, and `log_keys` may be stored as they are. An array is copied if
    it is within `max_copy_bytes`. `skipped_count` counts the dict values that could not be stored.
    """

    def __init__(
        self,
        find_reference: Callable[[Any], Any],
        strings: KnownStrings,
        log_keys: Collection[str],
        max_copy_bytes: int,
    ) -> None:
        self.entries: list[Any] = []
        self.skipped_count = 0
        self._find_reference, self._strings, self._log_keys = find_reference, strings, log_keys
        self._max_copy_bytes = max_copy_bytes
        self._indices: dict[int, tuple[int, Any]] = {}  # The value keeps its id from being reused.

    def encode(self, value: Any, initial_items: Any = None) -> Any:
        """Returns the encoded `value`. A list may be a reordering of the list `initial_items`."""
        if isinstance(value, values.NUMBER_TYPES) and not user_code.is_user_defined(value):
            return value
        if value is MISSING or value is KEEP:
            return ("unset",) if value is MISSING else ENCODED_KEEP
        if type(value) is not tuple and (reference := self._find_reference(value)):
            return "object", reference
        if isinstance(value, str):
            return self._encode_string(value)
        if id(value) not in self._indices:
            self.entries.append(self.encode_contents(value, initial_items))
            self._indices[id(value)] = len(self.entries) - 1, value
        return "entry", self._indices[id(value)][0]

    def encode_contents(self, value: Any, initial_items: Any = None) -> Any:
        """Returns the encoded contents of `value`, even if the graphs began with that object."""
        cls: Any = type(value)
        if values.is_table(value):
            columns = {name: c.to_numpy() for name, c in values.list_columns(value).items()}
            index = self.encode(value.index.to_numpy())
            return "table", value.ndim, index, [tuple(map(self.encode, c)) for c in columns.items()]
        if values.is_array(value):
            try:
                array_conversion.to_lazy_array(value, "")
            except UsageError as error:
                raise UnstorableError from error
            is_copied = isinstance(value, np.ndarray) and value.nbytes <= self._max_copy_bytes
            return "array", value.copy() if is_copied else value
        if rngs.is_rng(value):
            return "rng", cls.__name__, rngs.get_rng_state(value)
        if isinstance(value, type) and value in _BUILTIN_TYPES.values():
            return "type", value.__name__
        if models.is_tracked_container(value):
            cls = next(base for base in (list, dict, set) if isinstance(value, base))
        if not self._find_reference(cls) and _BUILTIN_TYPES.get(cls.__name__) is not cls:
            raise UnstorableError(cls.__name__)
        encoded_class = self.encode(cls)
        match value:
            case dict():
                factory = self.encode(getattr(value, "default_factory", None))
                return "dict", encoded_class, factory, self.encode_items(value, is_namespace=False)
            case list() | tuple() | set() | frozenset() | collections.deque():
                items = self._encode_sequence(list(value), initial_items)
                return "sequence", encoded_class, getattr(value, "maxlen", None), items
            case _ if hasattr(value, "__dict__") and (
                user_code.is_user_defined(cls) or cls is SimpleNamespace
            ):
                return "instance", encoded_class, self.encode_items(vars(value), is_namespace=True)
        raise UnstorableError(cls.__name__)

    def encode_items(self, mapping: Mapping[Any, Any], is_namespace: bool) -> list[Any]:
        """Returns the items of `mapping`. A value that can't be stored is marked to be kept.

        The keys of a namespace are attribute names, which are part of the user's code.
        """
        items = []
        for key, value in mapping.items():
            try:  # If only `value` is unstorable, its key stays, with `ENCODED_KEEP`.
                items.append((("literal", key) if is_namespace else self.encode(key), ENCODED_KEEP))
                items[-1] = items[-1][0], self.encode(value)
            except UnstorableError:
                self.skipped_count += 1
        return items

    def _encode_sequence(self, items: list[Any], initial_items: Any) -> Any:
        is_numeric = len(items) >= MIN_PACKED_LENGTH and set(map(type, items)) in ({float}, {int})
        if is_numeric and (array := np.array(items)).dtype.kind != "O":
            return "numbers", array
        if isinstance(initial_items, list) and len(items) >= values.MIN_ROW_COUNT:
            indices = {id(item): index for index, item in enumerate(initial_items)}
            if all(id(item) in indices for item in items):
                return "indices", np.array([indices[id(item)] for item in items])
        return "items", [self.encode(item) for item in items]

    def _encode_string(self, string: str) -> Any:
        if string in self._log_keys:
            return "literal", string
        if (parts := self._strings.encode(string)) is None:
            raise UnstorableError("a new string")
        return "string", parts


class Decoder:
    """Decodes what an `Encoder` with these `entries` returned.

    `resolve_reference` returns the object for a stored name. A reference or a string that the
    current code doesn't have raises `LookupError`.
    """

    def __init__(
        self, entries: list[Any], resolve_reference: Callable[[Any], Any], strings: KnownStrings
    ) -> None:
        self._entries, self._resolve_reference = entries, resolve_reference
        self._strings = strings
        self._decoded: dict[int, Any] = {}

    def decode(self, encoded: Any, initial_items: Any = None) -> Any:
        """Returns the value of `encoded`, given the `initial_items` that it was encoded with."""
        match encoded:
            case ("unset",):
                return MISSING
            case ("keep",):
                return KEEP
            case "literal" | "state", value:
                return value
            case "entries", items:
                return self._decode_items(items)
            case "string", parts:
                return "".join(self._strings.decode(parts))
            case "object", reference:
                return self._resolve_reference(reference)
            case "entry", index:
                if index not in self._decoded:
                    self._decoded[index] = self.decode(self._entries[index], initial_items)
                return self._decoded[index]
            case "array", array:
                return np.array(array) if np.ndim(array) else np.array(array)[()]
            case "table", ndim, index, columns:
                pandas = sys.modules["pandas"]
                table = pandas.DataFrame(self._decode_items(columns), self.decode(index))
                return table if ndim > 1 else table.iloc[:, 0]
            case "type", name:
                return _BUILTIN_TYPES[name]
            case "rng", type_name, state:
                rngs.set_rng_state(rng := rngs.create_rng(type_name, state), state)
                return rng
            case "numbers", array:
                return array.tolist()
            case "indices", indices:
                return [initial_items[index] for index in indices]
            case "items", items:
                return list(map(self.decode, items))
            case "sequence", encoded_class, max_length, items:
                cls, items = self.decode(encoded_class), self.decode(items, initial_items)
                if issubclass(cls, collections.deque):
                    return cls(items, max_length)
                return cls(*items) if hasattr(cls, "_fields") else cls(items)
            case "dict", encoded_class, factory, items:
                cls = self.decode(encoded_class)
                mapping = cls(self.decode(factory)) if cls is collections.defaultdict else cls()
                for key, value in self._decode_items(items).items():
                    if value is not KEEP:
                        mapping[key] = value
                return mapping
            case "instance", encoded_class, items:
                cls = self.decode(encoded_class)
                instance = cls() if cls is SimpleNamespace else object.__new__(cls)
                attributes = self._decode_items(items).items()
                vars(instance).update({k: v for k, v in attributes if v is not KEEP})
                return instance
        return encoded

    def _decode_items(self, items: list[Any]) -> dict[Any, Any]:
        """Returns the dict of encoded `items`, in which `KEEP` marks what was not stored."""
        return {self.decode(key): self.decode(value) for key, value in items}
