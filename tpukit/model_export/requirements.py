"""Determines the packages and custom objects that are required to load an export."""

import contextlib
import re
import sys
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle

from tpukit.compat import layer_members, models
from tpukit.errors import ExportError
from tpukit.fingerprint import user_code
from tpukit.model_export.destination import EXTRA_ASSETS_DIRECTORY
from tpukit.training import model_config

REQUIREMENTS_FILENAME = "requirements.txt"
SAVED_MODEL_HINT = 'Or pass format="saved_model", which needs no Python code to load.'


def find_custom_objects(model: Any, require_registration: bool) -> Iterator[tuple[str, Any]]:
    """Yields the serialized name and the object of each custom class or function in `model`.

    An unregistered object counts only if the model's config names it, unlike a loss. If
    `require_registration` is true, an object not registered with Keras raises `ExportError`.
    """
    keras, config_json = models.get_keras_module(model), ""
    with contextlib.suppress(Exception):  # Saving the model reports this error.
        config_json = model_config.serialize_model_config(model)
    registered_objects = keras.saving.get_custom_objects()
    for layer in layer_members.flatten_layers(model):
        attribute_values = (
            value for name, value in vars(layer).items() if name not in ("call", "loss")
        )
        callables = [type(layer), *filter(callable, attribute_values)]
        for obj in (
            candidate if hasattr(candidate, "__name__") else type(candidate)
            for candidate in callables
        ):
            is_custom = user_code.is_user_defined(obj) or obj in registered_objects.values()
            if not is_custom or hasattr(obj, "__self__") or hasattr(obj, "__wrapped__"):
                continue
            name = keras.saving.get_registered_name(obj)
            is_serialized = f'"{name}"' in config_json or (
                name == "<lambda>" and "lambda" in config_json
            )
            if name not in registered_objects and config_json and not is_serialized:
                continue
            if require_registration and name not in registered_objects:
                raise _make_unregistered_error(layer, obj.__name__)
            yield name, obj


def pickle_custom_objects(custom_objects: dict[str, Any]) -> bytes:
    """Returns `custom_objects` pickled with their user-defined code included by value.

    Pickling by reference would import the user's module, which may start the training again.
    """
    modules = {
        sys.modules.get(obj.__module__)
        for obj in custom_objects.values()
        if user_code.is_user_defined(obj)
    }
    with contextlib.ExitStack() as stack:
        for module in filter(None, modules):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(custom_objects)


def _make_unregistered_error(layer: Any, name: str) -> ExportError:
    """Returns the error for the unregistered class or function `name` that `layer` uses."""
    if name == "<lambda>":
        return ExportError(
            f"The layer {layer.name!r} ({type(layer).__name__}) contains a Python lambda, which "
            "Keras refuses to load.\nUse a built-in layer, or a named function decorated with "
            f"@keras.saving.register_keras_serializable(). {SAVED_MODEL_HINT}"
        )
    return ExportError(
        f"The layer {layer.name!r} uses {name}, which is not registered, so no other program can "
        f"load it.\nPut @keras.saving.register_keras_serializable() above {name}. "
        f"{SAVED_MODEL_HINT}"
    )


def get_op_libraries(model: Any) -> list[str]:
    """Returns the modules that must be imported before a SavedModel of `model` is loaded."""
    has_text_ops = any(
        models.is_framework_instance(layer, "Tokenizer")
        for layer in layer_members.flatten_layers(model)
    )
    # A KerasHub task's preprocessor is not part of its graph.
    has_text_ops &= getattr(model, "preprocessor", None) is None
    return ["tensorflow_text"] * (has_text_ops and "tensorflow_text" in sys.modules)


class Requirements:
    """The packages and the user's definitions that loading `model` from `format` requires."""

    def __init__(self, model: Any, format: str, custom_objects: dict[str, Any]) -> None:
        self._format, self._is_tf_keras = format, models.is_tf_keras_model(model)
        self._distributions_by_module = metadata.packages_distributions()
        self._modules: list[str] = []
        self._notes: list[str] = []
        if format == "saved_model":
            self.add_modules("tensorflow", *get_op_libraries(model))
            return
        keras = models.get_keras_module(model)
        self.add_modules(keras.__name__, backend := keras.backend.backend())
        if backend == "jax":  # Keras imports SciPy there, and neither package declares that.
            self.add_modules("scipy")
        if backend != "tensorflow":
            self._notes.append(f"KERAS_BACKEND={backend}")
        for obj in custom_objects.values():
            if user_code.is_user_defined(obj):
                self._notes.append(f"the definition of {obj.__name__}")
            else:
                self.add_modules(user_code.get_package_name(obj))

    def add_modules(self, *names: str) -> None:
        """Requires the distribution of each of the top-level modules `names`."""
        for name in names:
            if name not in self._distributions_by_module:
                raise ExportError(
                    f"The {self._format} format needs {name}. Install it: pip install {name}"
                )
        self._modules += names

    def format_text(self) -> str:
        """Returns the contents of requirements.txt."""
        lines = []
        for module in self._modules:
            distribution = self._distributions_by_module[module][0]
            version = ".".join(metadata.version(distribution).split(".")[:2])
            # A variant such as tensorflow-cpu is listed under the name of its module.
            is_variant = re.fullmatch(
                rf"{module}(_cpu|_tpu|_nightly)?", distribution.replace("-", "_")
            )
            lines.append(f"{module if is_variant else distribution}>={version}")
        if "tensorflow" in self._modules:  # TensorFlow allows NumPy versions that it can't import.
            major, minor, *_ = metadata.version("numpy").split(".")
            lines.append(f"numpy<{major}.{int(minor) + 1}")
        return "\n".join([*dict.fromkeys(lines), *(f"# {note}" for note in self._notes)]) + "\n"

    def embed_in_export(self, work_directory: Path) -> Path:
        """Adds requirements.txt to the export in `work_directory`, and returns the export's path.

        The text is stored in a location that the loader of the format ignores.
        """
        text = self.format_text()
        if self._format == "saved_model":
            path = work_directory / "saved_model"
            (path / EXTRA_ASSETS_DIRECTORY).mkdir(exist_ok=True)
            (path / EXTRA_ASSETS_DIRECTORY / REQUIREMENTS_FILENAME).write_text(text)
        elif self._format == "keras":
            with zipfile.ZipFile(path := work_directory / "model.keras", "a") as archive:
                # On some Python versions, a fourth member makes tf_keras seek to a wrong offset.
                if self._is_tf_keras:
                    archive.comment = text.encode()
                else:
                    archive.writestr(REQUIREMENTS_FILENAME, text)
        else:
            import h5py

            with h5py.File(path := work_directory / "model.weights.h5", "a") as file:
                file.attrs[REQUIREMENTS_FILENAME] = text
        return path

    def list_unrequired_modules(self) -> set[str]:
        """Returns the installed top-level modules that installing the requirements wouldn't add."""
        # Keras and TensorFlow depend on `packaging`, and tpukit doesn't.
        from packaging.requirements import Requirement
        from packaging.utils import canonicalize_name

        # cloudpickle passes the user's definitions to the process that verifies the export.
        names = ["cloudpickle", *(self._distributions_by_module[name][0] for name in self._modules)]
        pending = list(map(Requirement, names))
        visited: set[tuple[str, str]] = set()
        while pending:
            requirement = pending.pop()
            keys = {
                (canonicalize_name(requirement.name), extra) for extra in ("", *requirement.extras)
            }
            for name, extra in keys - visited:
                visited.add((name, extra))
                with contextlib.suppress(metadata.PackageNotFoundError, ValueError):
                    pending += (
                        dependency
                        for dependency in map(Requirement, metadata.requires(name) or ())
                        if not dependency.marker or dependency.marker.evaluate({"extra": extra})
                    )
        return {
            module
            for module, distributions in self._distributions_by_module.items()
            if not any((canonicalize_name(name or ""), "") in visited for name in distributions)
        } - sys.stdlib_module_names
