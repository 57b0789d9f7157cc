"""Detects a TPU VM that trains on its CPU, a common mistake that is many times slower."""

import json
import os
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from tpukit import environment
from tpukit.compat import models, runtime
from tpukit.console import log_warning

USE_JAX_HINT = 'Put this before importing Keras, and restart: os.environ["KERAS_BACKEND"] = "jax"'
USE_SCOPE_HINT = "Build and compile the model under: with tpukit.connect().scope():"
TPU_IN_USE_HINT = "Restart the session: another process may be using the TPU."


def get_tpu_setup_hint(backend: str) -> str:
    """Returns the fix for a setting that prevents `backend` from using the TPU, or "" if none does.

    The check does not initialize the backend.
    """
    if backend != "jax":
        is_self_managed_vm = environment.detect_platform() == "other" and _is_installed(
            "tensorflow"
        )
        can_use_tpu = backend == "tensorflow" and (
            is_self_managed_vm or _is_installed("tensorflow-tpu")
        )
        return "" if can_use_tpu else USE_JAX_HINT
    for variable_name in "JAX_PLATFORMS", "JAX_PLATFORM_NAME":
        if not (os.environ.get(variable_name) or "tpu").startswith("tpu"):
            return (
                f'Put this before importing JAX, and restart: os.environ["{variable_name}"] = "tpu"'
            )
    has_libtpu = _is_installed("libtpu", "libtpu-nightly") or os.environ.get("TPU_LIBRARY_PATH")
    return "" if has_libtpu else 'Run this, and restart: pip install -U "jax[tpu]"'


def get_configured_backend() -> str:
    """Returns the backend that Keras would select if it were imported now."""
    if environment.is_legacy_keras_enabled():
        return "tensorflow"
    config_path = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    try:
        return os.environ.get("KERAS_BACKEND") or json.loads(config_path.read_text())["backend"]
    except (OSError, ValueError, KeyError):
        return "tensorflow"


def warn_if_tpu_unused(model: Any = None) -> None:
    """Logs a warning if this machine has a TPU and `model` will train on the CPU."""
    if not environment.is_tpu_vm() or runtime.get_worker_addresses():
        return
    keras = sys.modules.get("keras")
    if keras and keras.backend.backend() == "jax" and not models.is_tf_keras_model(model):
        if sys.modules["jax"].default_backend() != "cpu":
            return
        cause, fix = "JAX fell back to the CPU", get_tpu_setup_hint("jax") or TPU_IN_USE_HINT
    elif "TPU" in type(getattr(model, "distribute_strategy", None)).__name__:
        return
    else:
        cause, fix = "Keras is on TensorFlow", get_tpu_setup_hint("tensorflow") or USE_SCOPE_HINT
    log_warning(f"This machine has a TPU, and training will run on its CPU: {cause}.\n{fix}")


def _is_installed(*package_names: str) -> bool:
    """Returns whether any of `package_names` is installed."""
    return any(next(iter(metadata.distributions(name=name)), None) for name in package_names)
