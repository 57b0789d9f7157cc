"""Reads what `compile` gave a Keras 3 or tf_keras model: optimizers, losses and metrics."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tpukit.compat import layer_members, models


@contextlib.contextmanager
def hide_compile_state(model: Any) -> Iterator[None]:
    """Temporarily removes the optimizers, losses and compiled metrics of `model`, for saving."""
    flag_names = "compiled", "_is_compiled"
    hidden_attributes = [
        (vars(layer), name, value)
        for layer in layer_members.flatten_layers(model)
        for name, value in vars(layer).items()
        if name in flag_names
        or name.startswith(("_compile_", "compiled_"))
        or models.is_optimizer(value)
    ]
    for attributes, name, _ in hidden_attributes:
        attributes[name] = False if name in flag_names else None
    try:
        yield
    finally:
        for attributes, name, value in hidden_attributes:
            attributes[name] = value


def get_step_counters(optimizer: Any) -> list[Any]:
    """Returns the variables that count the steps of `optimizer`, even skipped or accumulated."""
    counters = (vars(optimizer).get(name) for name in ("_iterations", "step_counter"))
    return [variable for variable in counters if variable is not None]


def get_optimizer_variables(optimizer: Any) -> list[Any]:
    """Returns `optimizer.variables` as a list, whether it is a property or a method."""
    variables = optimizer.variables
    return list(variables if isinstance(variables, list) else variables())


def get_learning_rate(optimizer: Any) -> Any:
    """Returns the learning rate of `optimizer`: a variable, number, schedule or function.

    The result is None if `optimizer` wraps another optimizer.
    """
    if hasattr(optimizer, "inner_optimizer"):
        return None
    return vars(optimizer).get("_learning_rate", vars(optimizer).get("_hyper"))


def get_weight_decay_exclusions(
    optimizer: Any, variables: list[Any]
) -> tuple[list[int], list[str]]:
    """Returns the indices in `variables`, and the names, that `optimizer` exempts from decay."""
    attributes = vars(optimizer)
    keys = attributes.get("_exclude_from_weight_decay", ())
    pattern = attributes.get("_exclude_from_weight_decay_pattern")
    names = (
        pattern.pattern.split("|")
        if pattern
        else attributes.get("_exclude_from_weight_decay_names", ())
    )
    indices = [
        index
        for index, variable in enumerate(variables)
        if keys and optimizer._var_key(variable) in keys
    ]
    return indices, sorted(names)


def get_loss_and_weights(model: Any) -> tuple[Any, Any]:
    """Returns the `loss` and `loss_weights` that were passed to `model.compile`."""
    attributes = vars(model)
    compiled_loss = attributes.get("_compile_loss") or attributes.get("compiled_loss")
    return attributes.get("loss"), getattr(compiled_loss, "_user_loss_weights", None)


def get_compile_metrics(model: Any) -> list[Any]:
    """Returns the `metrics` and `weighted_metrics` passed to `model.compile`, as a flat list."""
    compiled = vars(model).get("_compile_metrics") or vars(model).get("compiled_metrics")
    user_metrics = [
        getattr(compiled, name, None) for name in ("_user_metrics", "_user_weighted_metrics")
    ]
    flatten = (
        sys.modules["tensorflow"].nest.flatten
        if models.is_tf_keras_model(model)
        else models.get_keras_module(model).tree.flatten
    )
    return [metric for metric in flatten(user_metrics) if metric is not None]
