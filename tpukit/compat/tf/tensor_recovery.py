"""Backs up and rebuilds the lookup tables and tensors that a model keeps on a remote worker."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tpukit.compat import models
from tpukit.compat.tf import random_ops
from tpukit.compat.tf.remote import get_replica_variables, is_remote_tensor


class RemoteTensorBackup:
    """Keeps host copies of the tables and remote tensors that the components of `model` hold."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tensors: list[tuple[Any, str, Any]] = []
        self._tables: list[tuple[Any, list[Any]]] = []
        for component in models.find_components(model):
            if models.is_framework_instance(component, "StaticHashTable", "MutableHashTable"):
                self._tables.append((component, [column.numpy() for column in component.export()]))
            for name, value in {} if models.is_variable(component) else vars(component).items():
                if any(map(_is_remote_data_tensor, _flatten_shallow(value))):
                    self._tensors.append((component, name, _map_shallow(_make_factory, value)))

    def rebuild(self) -> None:
        """Recreates the backed-up tensors and tables on the new worker."""
        for component, name, factories in self._tensors:
            vars(component)[name] = _map_shallow(operator.call, factories)
        for table, (keys, values) in self._tables:
            table._resource_handle = table._create_resource()
            tf.raw_ops.LookupTableImportV2(
                table_handle=table.resource_handle,
                keys=tf.constant(keys, table.key_dtype),
                values=tf.constant(values, table.value_dtype),
            )

    def find_unrecoverable_captures(self, variables: list[Any]) -> Iterator[str]:
        """Yields a description of each remote capture of the train step that can't be rebuilt.

        `variables` lists the variables that the caller rebuilds.
        """
        recoverable_ids = {
            id(replica._handle)
            for variable in variables
            for replica in get_replica_variables(variable)
        }
        recoverable_ids |= {id(table.resource_handle) for table, _ in self._tables}
        recoverable_ids |= {
            id(item)
            for component, name, _ in self._tensors
            for item in _flatten_shallow(vars(component)[name])
        }
        cross_device_ops = getattr(
            self._model.distribute_strategy.extended, "_cross_device_ops", None
        )
        ordering_tokens = (
            launcher._ordering_token for launcher in getattr(cross_device_ops, "_launchers", [])
        )
        recoverable_ids |= {id(token._handle) for token in ordering_tokens if token is not None}
        for function in random_ops.get_concrete_functions(self._model.train_function):
            names_by_handle_id = {
                id(replica._handle): variable.name
                for variable in function.graph.variables
                for replica in get_replica_variables(variable)
            }
            for tensor, _ in function.graph.captures:
                is_recoverable = id(tensor) in recoverable_ids or getattr(
                    tensor, "is_packed", False
                )
                name = names_by_handle_id.get(id(tensor))
                if (
                    is_remote_tensor(tensor)
                    and not is_recoverable
                    and random_ops.RNG_VARIABLE_NAME not in (name or "")
                ):
                    yield f"the variable {name}" if name else f"a {tensor.dtype.name} tensor"


def _is_remote_data_tensor(value: Any) -> bool:
    return is_remote_tensor(value) and value.dtype not in (tf.resource, tf.variant)


def _make_factory(value: Any) -> Callable[[], Any]:
    """Returns a function that returns `value`, or a new tensor if `value` is a remote tensor."""
    if _is_remote_data_tensor(value):
        return functools.partial(tf.constant, value.numpy(), value.dtype)
    return lambda: value


def _flatten_shallow(value: Any) -> list[Any]:
    """Returns the items of `value` if `value` is a dict, list or tuple, and otherwise `[value]`."""
    items = value.values() if isinstance(value, dict) else value
    return list(items) if isinstance(value, dict | list | tuple) else [value]


def _map_shallow(function: Any, value: Any) -> Any:
    """Applies `function` to the items of a dict, list or tuple `value`, or to `value` itself."""
    if isinstance(value, dict):
        return {key: function(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(function, value))
    return function(value)
