"""Classifies and finds the components of a Keras 3 or tf_keras model."""

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# Classes whose instances can own variables. Tensors, datasets and functions are not traversed.
_VARIABLE_OWNER_CLASSES = {
    "Layer",
    "Metric",
    "BaseOptimizer",
    "_BaseOptimizer",
    "OptimizerV2",
    "SeedGenerator",
    "LearningRateSchedule",
    "Loss",
    "Container",
    "AutoTrackable",
    "TrackableResource",
    "TableInitializerBase",
}
NON_STATE_ATTRIBUTES = {
    "_jax_state",
    "_steps_per_execution",
    "_tracker",
    "_self_unconditional_dependency_names",
}


def is_framework_instance(value: Any, *class_names: str) -> bool:
    """Returns whether `value` is an instance of a Keras or TensorFlow class in `class_names`."""
    return not _get_framework_base_names(type(value)).isdisjoint(class_names)  # type: ignore[arg-type]


@functools.lru_cache(4096)
def _get_framework_base_names(cls: Any) -> set[str]:
    """Returns the names of the Keras and TensorFlow classes in the MRO of `cls`."""
    frameworks = "keras", "tf_keras", "tensorflow"
    return {base.__name__ for base in cls.__mro__ if str(base.__module__).startswith(frameworks)}


def is_keras_object(value: Any) -> bool:
    """Returns whether `value` is of a type that Keras describes with a config."""
    return is_framework_instance(
        value, *_VARIABLE_OWNER_CLASSES, "Operation", "Initializer", "Callback"
    )


def get_callback_model(callback: Any) -> Any:
    """Returns the model of `callback`, bypassing the property, which waits for the JAX step."""
    return vars(callback).get("_model", vars(callback).get("model"))


def is_tracked_container(value: Any) -> bool:
    """Returns whether `value` is the wrapper that a layer puts around an assigned container."""
    return is_framework_instance(value, "TrackedList", "TrackedDict", "TrackedSet", "ListWrapper")


def is_variable(value: Any) -> bool:
    """Returns whether `value` is a Keras or TensorFlow variable."""
    return is_framework_instance(value, "Variable")


def unwrap_variable(variable: Any) -> Any:
    """Returns the backend variable or array of a Keras 3 `variable`, otherwise `variable`."""
    # Check the class: a distributed variable reads its value to look up an unknown attribute.
    return variable.value if hasattr(type(variable), "path") else variable


def is_optimizer(value: Any) -> bool:
    """Returns whether `value` is a Keras 3 or tf_keras optimizer."""
    return is_framework_instance(
        value, "BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "BaseLossScaleOptimizer"
    )


def find_components(*roots: Any) -> list[Any]:
    """Returns the layers, optimizers, metrics, tables and variables in `roots`, breadth first."""
    components, visited_ids, queue = [], set(), deque(roots)
    roles_by_type: dict[type, str] = {}
    while queue:
        node = queue.popleft()
        if (role := roles_by_type.get(type(node))) is None:
            role = roles_by_type[type(node)] = _classify_node(node)
        if not role or id(node) in visited_ids:
            continue
        visited_ids.add(id(node))
        if role == "container":
            queue.extend(() if is_vocabulary(node) else _get_items(node))
        else:
            components.append(node)
        if role == "owner":
            queue.extend(
                value for name, value in vars(node).items() if name not in NON_STATE_ATTRIBUTES
            )
    return components


def is_vocabulary(container: Any) -> bool:
    """Returns whether `container` has many scalars, which are slow to visit for variables."""
    return len(container) > 1000 and isinstance(
        next(iter(_get_items(container))), str | bytes | int
    )


def _get_items(container: Any) -> Any:
    """Returns the values of `container` if it is a mapping, and otherwise `container`."""
    return container.values() if isinstance(container, Mapping) else container


def _classify_node(node: Any) -> str:
    """Returns the role of `node` in `find_components`, or "" if `node` is not traversed."""
    if is_variable(node):
        return "variable"
    if isinstance(node, Mapping | list | tuple):
        return "container"
    return "owner" if is_framework_instance(node, *_VARIABLE_OWNER_CLASSES) else ""


def get_weight_variables(model: Any, attribute_name: str = "weights") -> list[Any]:
    """Returns the variables created so far in the `attribute_name` list of `model`.

    `attribute_name` is "weights", "variables" or "trainable_weights".
    """
    try:
        return [variable for variable in getattr(model, attribute_name) if is_variable(variable)]
    except ValueError:  # tf_keras raises while any nested model is unbuilt
        return [
            variable
            for layer in model.layers
            for variable in get_weight_variables(layer, attribute_name)
        ]


def is_tf_keras_model(model: Any) -> bool:
    """Returns whether `model` is a tf_keras model."""
    return any(cls.__module__.startswith("tf_keras") for cls in type(model).__mro__)


def get_keras_module(model: Any) -> Any:
    """Returns the module that `model` belongs to, `keras` or `tf_keras`."""
    return sys.modules["tf_keras" if is_tf_keras_model(model) else "keras"]


def get_input_spec(model: Any) -> Any:
    """Returns the symbolic inputs of `model`, otherwise its build shapes, otherwise None."""
    for candidate in (model, vars(model).get("_functional")):
        if (inputs := getattr(candidate, "_inputs_struct", None)) is not None:
            return inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs
    if (inputs := getattr(model, "_nested_inputs", None)) is not None:
        return inputs
    shapes = vars(model).get("_build_shapes_dict") or {}
    return next(iter(shapes.values()), vars(model).get("_saved_model_inputs_spec"))


def predict_batch(model: Any, batch: Any) -> Any:
    """Returns the outputs of `model` for `batch` as NumPy arrays.

    The model is called directly, because `predict` requires a batch that splits across all devices.
    """
    keras = get_keras_module(model)
    if keras.__name__ == "keras":
        outputs = model(
            keras.tree.map_structure(keras.ops.convert_to_tensor, batch), training=False
        )
        return keras.tree.map_structure(keras.ops.convert_to_numpy, outputs)
    tf = sys.modules["tensorflow"]
    outputs = model(tf.nest.map_structure(tf.constant, batch), training=False)
    return tf.nest.map_structure(lambda output: output.numpy(), outputs)


def resolve_dtype_policy_map(layer: Any) -> None:
    """Replaces the `DTypePolicyMap` of a quantized `layer` with the entry for that layer.

    A quantized layer built from a config holds the map of the entire model, and cannot be saved.
    """
    if layer.quantization_mode and is_framework_instance(layer.dtype_policy, "DTypePolicyMap"):
        layer._dtype_policy = layer.dtype_policy[layer.path]


def is_on_gpu(model: Any) -> bool:
    """Returns whether the weights of `model` are on a GPU."""
    values = map(unwrap_variable, get_weight_variables(model)[:1])
    return any(name in str(value.device).lower() for value in values for name in ("gpu", "cuda"))


def is_built(model: Any) -> bool:
    """Returns whether all layers and optimizers of `model` have created their variables."""
    return all(
        is_layer_built(component)
        for component in find_components(model)
        if is_optimizer(component) or is_framework_instance(component, "Layer")
    )


def is_layer_built(layer: Any) -> bool:
    """Returns whether the layer or optimizer `layer` has created its own variables."""
    return vars(layer).get("built", vars(layer).get("_built", False))


def is_call_counter(variable: Any) -> bool:
    """Returns whether `variable` is a tf_keras counter of train, test or predict calls."""
    return not variable.shape and variable.name == "Variable:0" and variable.dtype.name == "int64"


@contextlib.contextmanager
def revert_failed_build(model: Any) -> Iterator[None]:
    """If the context raises, reverts what a partial build added to the components of `model`."""
    owners = [component for component in find_components(model) if not is_variable(component)]
    owners += [vars(owner)["_tracker"] for owner in owners if "_tracker" in vars(owner)]
    containers: list[Any] = [vars(owner) for owner in owners]
    for _ in range(3):  # A tracker has sets in a dict, and lists in tuples in a dict.
        items = [item for container in containers for item in _get_items(container)]
        containers += [
            # TensorFlow's wrappers keep their items in another list or dict.
            getattr(item, "_storage" if isinstance(item, list) else "__wrapped__", item)
            for item in items
            if isinstance(item, dict | list | set | tuple)
        ]
    copies = [
        (container, dict(container) if isinstance(container, dict) else list(container))
        for container in containers
        if not isinstance(container, tuple)
    ]
    try:
        yield
    except Exception:
        for container, contents in copies:
            base: Any = next(cls for cls in (dict, list, set) if isinstance(container, cls))
            base.clear(container)
            (base.extend if base is list else base.update)(container, contents)
        raise


def describe_devices(model: Any) -> list[str]:
    """Returns the backend of `model` and the type of each device that `model` trains on."""
    if is_tf_keras_model(model) or get_keras_module(model).backend.backend() == "tensorflow":
        devices = sys.modules["tensorflow"].config.get_visible_devices()
        return [
            get_keras_module(model).__name__,
            "tensorflow",
            *(device.device_type for device in devices),
        ]
    distribution = get_keras_module(model).distribution.distribution()
    device_kinds = [device.device_kind for device in sys.modules["jax"].devices()]
    return ["jax", str(distribution and distribution.device_mesh.shape), *device_kinds]


def get_module_variables(value: Any) -> Iterable[Any]:
    """Returns the variables of `value` in attribute order, if it is a `tf.Module` but no layer."""
    is_module = is_framework_instance(value, "Module") and not is_framework_instance(value, "Layer")
    return value.variables if is_module else ()


def get_variable_replicas(variable: Any) -> list[Any]:
    """Returns the replicas of a `variable` distributed over several devices, otherwise `[]`."""
    value = unwrap_variable(variable)
    tf = sys.modules.get("tensorflow")
    is_distributed = tf and isinstance(value, tf.distribute.DistributedValues)
    return list(value.values) if is_distributed and len(value.values) > 1 else []
