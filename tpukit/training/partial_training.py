"""Remembers which layers have the weights of an unfinished run, so that `export` can warn."""

import weakref
from typing import Any

from tpukit.compat import layer_members

_reasons_by_layer: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def record_reason(model: Any, reason: str) -> None:
    """Records why `model` is only partly trained. An empty `reason` means that it is not."""
    # A frozen layer may be shared with a model that has finished training.
    layers = (
        layer
        for layer in layer_members.flatten_layers(model)
        if not reason or (layer.trainable and layer_members.get_direct_weights(layer))
    )
    _reasons_by_layer.update(dict.fromkeys(layers, reason))


def find_reason(model: Any) -> str:
    """Returns why part of `model` is only partly trained, or an empty string."""
    return next(filter(None, map(_reasons_by_layer.get, layer_members.flatten_layers(model))), "")
