"""Keeps Keras 3 from importing TensorFlow only to serialize a config, which takes seconds."""

import contextlib
import sys
from types import SimpleNamespace

from tpukit.patching import patch_attributes


def skip_tensorflow_checks() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the serializer ignores TensorFlow, unless that is imported."""
    module = sys.modules.get("keras.src.saving.serialization_lib")
    # A concurrent `fit` may have replaced `tf` already, and then also restores it.
    if "tensorflow" in sys.modules or isinstance(
        getattr(module, "tf", None), SimpleNamespace | None
    ):
        return contextlib.nullcontext()
    return patch_attributes(module, tf=SimpleNamespace(available=False))
