"""Saves and restores every variable that training modifies.

Variables are identified by index, because Keras names change when a notebook cell runs twice.
"""

import collections
import contextlib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tpukit.checkpoint.format import array_conversion
from tpukit.checkpoint.format.arrays import (
    ArrayRole,
    LazyArray,
    LazyArrays,
    compute_checksum,
    read_with_prefetch,
)
from tpukit.checkpoint.store.checkpoint_directory import LiveArrayLookup
from tpukit.compat import compile_state, models
from tpukit.compat.keras.fit import FitAdapter
from tpukit.console import log_warning
from tpukit.errors import RunMismatchError

WEIGHTS_PREFIX = "weights/"
_LEARNING_RATE_SUFFIX = " learning rate"
# Batch-norm statistics and running metrics differ from one replica to the next.
MAX_PER_REPLICA_ELEMENTS = 1 << 16


class RestoreOptions(NamedTuple):
    """Holds what an edit changes about restoring the variables."""

    keeps_learning_rates: bool = False  # the edited code's, instead of the saved ones
    requires_optimizer: bool = True  # If false, an optimizer of other shapes is not restored.


def list_fit_variables(fit: FitAdapter, external_objects: list[Any]) -> dict[str, Any]:
    """Synchronizes `fit`, and returns its variables and those of `external_objects` by name."""
    fit.sync_state()
    return get_variables(fit.model, fit.get_global_seed_variables(create=False), external_objects)


class VariableState:
    """Holds the variables of `fit` as lazy arrays, which are not copied until they are read.

    `external_objects` own the variables that training uses, and the model doesn't have.
    """

    def __init__(self, fit: FitAdapter, process_index: int, external_objects: list[Any]) -> None:
        self.fit, self._process_index, self._external_objects = fit, process_index, external_objects

    def get_variables_by_name(self) -> dict[str, Any]:
        """Synchronizes the training state, and returns the variables by checkpoint name."""
        return list_fit_variables(self.fit, self._external_objects)

    def get_state(self) -> dict[str, Any]:
        """Returns the arrays, and labels for the variables whose index an edit may change."""
        variables_by_name, labels = self._get_variables_and_labels()
        return {"arrays": self.get_lazy_arrays(variables_by_name), "labels": labels}

    def _get_variables_and_labels(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the variables by name and their labels, from one traversal of the model."""
        fit = self.fit
        fit.sync_state()
        components = models.find_components(fit.model)
        global_variables = fit.get_global_seed_variables(create=False)
        variables_by_name = get_variables(
            fit.model, global_variables, self._external_objects, components
        )
        return variables_by_name, _get_variable_labels(fit.model, components, variables_by_name)

    def get_lazy_arrays(self, variables_by_name: dict[str, Any]) -> LazyArrays:
        """Returns this host's shards of `variables_by_name`, with frozen weights marked."""
        trainable_ids = set(
            map(id, models.get_weight_variables(self.fit.model, "trainable_weights"))
        )
        frozen_names = {
            name
            for name, variable in variables_by_name.items()
            if name.startswith(WEIGHTS_PREFIX) and id(variable) not in trainable_ids
        }
        return make_lazy_arrays(variables_by_name, self._process_index, frozen_names)

    def set_state(self, state: dict[str, Any], options: RestoreOptions) -> None:
        """Assigns the arrays in `state`.

        A mismatch in the weights or the optimizer raises `RunMismatchError` before any assignment.
        """
        assign_arrays(*self._match_saved_arrays(state, options))

    def restore_changed_variables(
        self, state: dict[str, Any], options: RestoreOptions, only_scalars: bool
    ) -> None:
        """Assigns the arrays in `state` to the variables that differ from their saved value.

        If `only_scalars` is true, non-scalar variables are skipped.
        """
        variables_by_name, saved_arrays = self._match_saved_arrays(state, options)
        variables_by_name = {
            name: variable
            for name, variable in variables_by_name.items()
            if not (only_scalars and len(variable.shape))
        }
        current_arrays = make_lazy_arrays(variables_by_name)
        unchanged_names = {key.partition("@")[0] for key in current_arrays} - {
            key.partition("@")[0] for key in find_differing_arrays(current_arrays, saved_arrays)
        }
        # An array that equaled its variable when the checkpoint was opened may differ by now.
        saved_arrays = {
            name: array._replace(is_live_array=False) for name, array in saved_arrays.items()
        }
        assign_arrays(
            {
                name: variable
                for name, variable in variables_by_name.items()
                if name not in unchanged_names
            },
            saved_arrays,
        )

    def _match_saved_arrays(
        self, state: dict[str, Any], options: RestoreOptions
    ) -> tuple[dict[str, Any], LazyArrays]:
        """Returns the variables to restore and the arrays of `state`, under matching names.

        Missing variables are built first, and the shapes are validated.
        """
        fit, saved_arrays = self.fit, state["arrays"]
        fit.get_global_seed_variables(create="global/0" in saved_arrays)
        variables_by_name, labels = self._get_variables_and_labels()
        if any(  # A replica's name contains "@", and a "state" array belongs to a Python object.
            "@" not in key and not key.startswith("state")
            for key in saved_arrays.keys() - variables_by_name.keys()
        ):
            fit.build_variables()
            variables_by_name, labels = self._get_variables_and_labels()
        saved_arrays = _remap_saved_names(
            saved_arrays, state.get("labels", labels), variables_by_name, labels
        )
        validate_shapes(variables_by_name, saved_arrays, "The checkpoint", (WEIGHTS_PREFIX,))
        learning_rate_names = {
            name for name, label in labels.items() if label.endswith(_LEARNING_RATE_SUFFIX)
        }
        excluded_names = (
            learning_rate_names
            if options.keeps_learning_rates
            else learning_rate_names - saved_arrays.keys()
        )
        variables_by_name = {
            name: variable
            for name, variable in variables_by_name.items()
            if name not in excluded_names
        }
        saved_arrays = {
            name: array for name, array in saved_arrays.items() if name not in excluded_names
        }
        try:
            validate_shapes(variables_by_name, saved_arrays, "The checkpoint", ("optimizer",))
        except RunMismatchError:
            if options.requires_optimizer:
                raise
            log_warning(
                "The optimizer's shapes differ from the checkpoint's, so its state is reset."
            )
            variables_by_name = {  # An optimizer's first variable is its step counter.
                name: variable
                for name, variable in variables_by_name.items()
                if not name.startswith("optimizer") or name.endswith("/0")
            }
        return variables_by_name, saved_arrays


def _get_variable_labels(
    model: Any, components: list[Any], variables_by_name: dict[str, Any]
) -> dict[str, str]:
    """Returns stable labels for the metric and learning rate variables in `variables_by_name`.

    An edit can add or remove metrics, and a schedule replaces the learning rate variable.
    """
    optimizers = filter(models.is_optimizer, components)
    labels_by_id = {
        id(compile_state.get_learning_rate(optimizer)): f"{index}{_LEARNING_RATE_SUFFIX}"
        for index, optimizer in enumerate(optimizers)
    }
    counts: collections.Counter[str] = collections.Counter()
    for metric in (
        component
        for component in models.find_components(*model.metrics)
        if models.is_framework_instance(component, "Metric")
    ):
        counts[name := re.sub(r"_\d+$", "", metric.name)] += 1
        labels_by_id |= {
            id(value): f"{name} {counts[name]} {key}" for key, value in vars(metric).items()
        }
    return {
        name: labels_by_id[id(variable)]
        for name, variable in variables_by_name.items()
        if name.startswith(("metrics", "optimizer", "other")) and id(variable) in labels_by_id
    }


def _remap_saved_names(
    saved_arrays: LazyArrays,
    saved_labels: dict[str, str],
    variables_by_name: dict[str, Any],
    current_labels: dict[str, str],
) -> LazyArrays:
    """Returns `saved_arrays` renamed by matching `saved_labels` to `current_labels`.

    An unmatched array is dropped if it has a label. Otherwise it gets a name that no variable has,
    under which `validate_shapes` reports it.
    """

    def make_identifiers(names: Iterable[str], labels: dict[str, str]) -> dict[str, str]:
        """Returns an identifier for each of `names`: its label or group, and an ordinal."""
        counts: collections.Counter[str] = collections.Counter()
        identifiers = {}
        for name in sorted(names, key=lambda name: int(name.partition("/")[2])):
            counts[group := labels.get(name, name.partition("/")[0])] += 1
            identifiers[name] = f"{group} {counts[group]}"
        return identifiers

    variable_names_by_key = {
        key: key.partition("@")[0] for key in saved_arrays if not key.startswith("state")
    }
    saved_identifiers = make_identifiers(set(variable_names_by_key.values()), saved_labels)
    current_names = {
        identifier: name
        for name, identifier in make_identifiers(variables_by_name, current_labels).items()
    }
    remapped_arrays = {}
    for key, name in variable_names_by_key.items():
        if saved_identifiers[name] in current_names or name not in saved_labels:
            new_name = current_names.get(
                saved_identifiers[name], name if name not in variables_by_name else f"{name}+"
            )
            remapped_arrays[new_name + key[len(name) :]] = saved_arrays[key]
    return remapped_arrays


def find_differing_arrays(current_arrays: LazyArrays, saved_arrays: LazyArrays) -> list[str]:
    """Returns the names whose current and saved arrays match in dtype and shape but not value."""
    return [
        name
        for name, current in current_arrays.items()
        if (saved := saved_arrays.get(name))
        and (saved.dtype, saved.shape) == (current.dtype, current.shape)
        and compute_checksum(current.read()) != (saved.checksum or compute_checksum(saved.read()))
    ]


def get_variables(
    model: Any,
    global_variables: Iterable[Any] = (),
    external_objects: Iterable[Any] = (),
    components: list[Any] | None = None,
) -> dict[str, Any]:
    """Returns the variables of `model`, `global_variables` and `external_objects` by name.

    `components` is the result of `find_components(model)`, if the caller already has it.
    """
    components = components or models.find_components(model)
    metric_variables = [variable for metric in model.metrics for variable in metric.variables]
    metric_variable_ids = set(map(id, metric_variables))
    groups = {
        "weights": [
            variable
            for variable in models.get_weight_variables(model)
            if id(variable) not in metric_variable_ids
        ],
        "metrics": metric_variables,
        "seeds": models.get_weight_variables(model, "variables"),
        **{
            f"optimizer{i}": compile_state.get_optimizer_variables(optimizer)
            for i, optimizer in enumerate(filter(models.is_optimizer, components))
        },
        "global": global_variables,
        "other": components,
        "external": models.find_components(*external_objects),
    }
    variables_by_name: dict[str, Any] = {}
    seen_ids: set[int] = set()
    for group, members in groups.items():
        new_variables = []
        for variable in filter(models.is_variable, members):
            if id(variable) in seen_ids:
                continue
            # Keras 3 holds some variables both wrapped and unwrapped.
            unwrapped = models.unwrap_variable(variable)
            inner_id = id(unwrapped if models.is_variable(unwrapped) else variable)
            if inner_id not in seen_ids:
                new_variables.append(variable)
            seen_ids |= {id(variable), inner_id}
        variables_by_name |= {
            f"{group}/{index}": variable for index, variable in enumerate(new_variables)
        }
    return variables_by_name


def get_weights(model: Any) -> dict[str, Any]:
    """Returns the weights of `model` under the names that `get_variables` gives them."""
    items = get_variables(model).items()
    return {name: weight for name, weight in items if name.startswith(WEIGHTS_PREFIX)}


def _get_replicas_by_name(name: str, variable: Any) -> dict[str, Any]:
    """Returns the replicas of `variable` as `name@index`, if they are saved individually."""
    if (
        variable.trainable
        or name.startswith("optimizer")
        or math.prod(size or 1 for size in variable.shape) > MAX_PER_REPLICA_ELEMENTS
    ):
        return {}
    return {
        f"{name}@{i}": replica for i, replica in enumerate(models.get_variable_replicas(variable))
    }


def make_lazy_arrays(
    variables_by_name: dict[str, Any], process_index: int = 0, frozen_names: Collection[str] = ()
) -> dict[str, LazyArray]:
    """Returns the arrays and shards of `variables_by_name` that host `process_index` writes."""
    lazy_arrays: dict[str, LazyArray] = {}
    for name, variable in variables_by_name.items():
        if array_conversion.is_global_array(variable):
            arrays_by_key = array_conversion.get_local_shards(name, variable)
        elif process_index == 0:
            arrays_by_key = {name: variable} | _get_replicas_by_name(name, variable)
        else:
            continue
        path = variable.path if hasattr(type(variable), "path") else variable.name
        role: ArrayRole = "base" if name in frozen_names else "changing"
        lazy_arrays |= {
            key: array_conversion.to_lazy_array(array, path)._replace(variable_path=path, role=role)
            for key, array in arrays_by_key.items()
        }
    return lazy_arrays


def make_in_memory_lookup(
    variables_by_name: dict[str, Any], checksums: Mapping[str, str] | None = None
) -> LiveArrayLookup:
    """Returns a function that looks up the current value of a weight in `variables_by_name`.

    Values are fetched on demand, because holding them all could exhaust accelerator memory.
    """

    def get_live_array(name: str) -> LazyArray | None:
        if not (name in variables_by_name and name.startswith(WEIGHTS_PREFIX)):
            return None
        lazy_array = array_conversion.to_lazy_array(
            array_conversion.get_current_value(variables_by_name[name]), name
        )
        return lazy_array._replace(checksum=(checksums or {}).get(name, ""))

    return get_live_array


def _is_shape_compatible(
    actual_shape: tuple[int, ...], expected_shape: tuple[int | None, ...]
) -> bool:
    """Returns whether `actual_shape` matches `expected_shape`, in which None matches any size."""
    return len(actual_shape) == len(expected_shape) and all(
        expected_size in (None, size)
        for size, expected_size in zip(actual_shape, expected_shape, strict=True)
    )


def validate_shapes(
    variables_by_name: dict[str, Any],
    saved_arrays: LazyArrays,
    source_name: str,
    prefixes: tuple[str, ...],
) -> None:
    """Raises `RunMismatchError` unless the variables under `prefixes` match `saved_arrays`.

    Call this before assigning any variable. `source_name` names the checkpoint in the message.
    """
    saved_shapes = {
        key: array.shape
        for key, array in saved_arrays.items()
        if key.startswith(prefixes) and "@" not in key
    }
    expected_shapes = {
        key: tuple(variable.shape)
        for key, variable in variables_by_name.items()
        if key.startswith(prefixes)
    }
    mismatches = [
        f"  {key}: found {saved_shapes.get(key, 'nothing')}, "
        f"expected {expected_shapes.get(key, 'nothing')}"
        for key in expected_shapes | saved_shapes
        if not (
            key in saved_shapes
            and key in expected_shapes
            and _is_shape_compatible(saved_shapes[key], expected_shapes[key])
        )
    ]
    if mismatches:
        raise RunMismatchError(
            "\n".join([f"{source_name} holds the variables of a different model.", *mismatches[:5]])
            + "\nNothing was changed. Build and compile the model as it was for training."
        )


def assign_arrays(variables_by_name: dict[str, Any], saved_arrays: LazyArrays) -> None:
    """Assigns `saved_arrays` to the variables of the same name and shape.

    Variables are assigned one at a time, so that the state is never in memory twice.
    """
    targets: dict[str, Any] = {}
    for name, variable in variables_by_name.items():
        saved_array = saved_arrays.get(name)
        if (
            not saved_array
            or saved_array.is_live_array
            or not _is_shape_compatible(saved_array.shape, tuple(variable.shape))
        ):
            continue
        replicas = _get_replicas_by_name(name, variable)
        # If the replica count has changed, the aggregated value is the best approximation.
        has_same_replica_count = (
            replicas.keys() <= saved_arrays.keys() and f"{name}@{len(replicas)}" not in saved_arrays
        )
        targets |= replicas if replicas and has_same_replica_count else {name: variable}
    with contextlib.closing(read_with_prefetch(saved_arrays[key] for key in targets)) as values:
        for key, target in targets.items():
            # The dtype of a seed variable differs between backends.
            dtype = array_conversion.to_lazy_array(target, key).dtype
            array_conversion.assign_leaf(target, np.asarray(next(values), dtype))
