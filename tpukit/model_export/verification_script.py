"""Loads an exported model and runs a prediction, in a fresh process that doesn't import tpukit.

    python -P verification_script.py WORK_DIRECTORY TASK

WORK_DIRECTORY contains only files that `export` has just written, so they are safe to unpickle.
"""

import hashlib
import importlib
import operator
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np


def load_keras_model(
    work_directory: str, task_inputs: dict[str, Any], safe_mode: bool
) -> tuple[Any, Any]:
    """Returns the Keras module that `task_inputs` names, and the model in `work_directory`."""
    keras = importlib.import_module(task_inputs["keras"])
    custom_objects = pickle.loads(task_inputs["custom_objects"])
    path = os.path.join(work_directory, "model.keras")
    return keras, keras.models.load_model(path, custom_objects=custom_objects, safe_mode=safe_mode)


def run_preprocessor(model: Any, component_path: str, raw_input: Any) -> Any:
    """Returns the output of the preprocessor at `component_path` for `raw_input`, as NumPy arrays.

    `component_path` is an attribute path in `model`, such as "preprocessor.tokenizer" in a KerasHub
    task. `raw_input` is text or images.
    """

    def convert_to_numpy(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: convert_to_numpy(value) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(convert_to_numpy, node))
        return convert_to_numpy(node.to_list()) if hasattr(node, "to_list") else np.asarray(node)

    is_text = isinstance(raw_input, np.ndarray) and raw_input.dtype.hasobject
    return convert_to_numpy(
        operator.attrgetter(component_path)(model)(raw_input.tolist() if is_text else raw_input)
    )


def find_seed_variables(model: Any) -> list[Any]:
    """Returns the state of each `SeedGenerator` in `model`, which an export doesn't contain."""
    return [variable for variable in model.variables if variable.name == "seed_generator_state"]


def hash_array_bytes(array: Any) -> str:
    """Returns the SHA-256 digest of the bytes of `array`."""
    return hashlib.sha256(np.asarray(array).tobytes()).hexdigest()


def hash_saved_weights(work_directory: str) -> set[str]:
    """Returns the digest of each array in the weights file in `work_directory`."""
    import h5py

    with h5py.File(os.path.join(work_directory, "model.weights.h5")) as file:
        names: list[str] = []
        file.visit(names.append)
        return {
            hash_array_bytes(file[name][()])
            for name in names
            if isinstance(file[name], h5py.Dataset)
        }


def load_and_predict(
    work_directory: str, format: str, task_inputs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any] | None]:
    """Returns a list of predictions and the preprocessor outputs of the export in `format`.

    The export is read from `work_directory`, and run on the batches in `task_inputs`.
    """
    prediction_indices = range(task_inputs["prediction_count"])
    if format == "saved_model":
        import tensorflow as tf

        for name in task_inputs["imports"]:
            importlib.import_module(name)
        saved_model = tf.saved_model.load(os.path.join(work_directory, "saved_model"))
        inputs = tf.nest.map_structure(tf.constant, task_inputs["sample"])
        predictions = [saved_model.serve(inputs) for _ in prediction_indices]
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), predictions), None
    keras, model = load_keras_model(work_directory, task_inputs, safe_mode=format == "keras")
    if format == "weights":
        model.set_weights([0 * weight for weight in model.get_weights()])
        model.load_weights(os.path.join(work_directory, "model.weights.h5"))
    preprocessed_inputs = {
        name: run_preprocessor(model, name, raw_input)
        for name, raw_input in task_inputs["raw_inputs"].items()
    }
    for variable in find_seed_variables(model):
        variable.assign(np.zeros(variable.shape, variable.dtype))
    # Call the base method, because a KerasHub task's override expects raw text.
    predictions = [
        keras.Model.predict_on_batch(model, task_inputs["sample"]) for _ in prediction_indices
    ]
    return predictions, preprocessed_inputs


def convert_to_saved_model(
    keras: Any, model: Any, work_directory: str, task_inputs: dict[str, Any]
) -> None:
    """Writes `model` as a SavedModel in `work_directory`.

    This preferably runs in the subprocess, where `model` is on one CPU and doesn't depend on a
    remote worker's file system.
    """
    import tensorflow as tf

    shapes = iter(task_inputs["shapes"])
    signature = tf.nest.map_structure(
        lambda tensor: tf.TensorSpec(next(shapes), tf.constant(tensor).dtype), task_inputs["sample"]
    )
    endpoint_kwargs = {}
    if keras.backend.backend() == "jax":  # by default, JAX targets only this machine's platform
        endpoint_kwargs["jax2tf_kwargs"] = {"native_serialization_platforms": ("cpu", "cuda")}
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint(
        "serve", lambda x: model(x, training=False), [signature], **endpoint_kwargs
    )
    archive.write_out(os.path.join(work_directory, "saved_model"))


def main(work_directory: str, task: str) -> None:
    """Runs `task`, which is "convert", "arrays" or a format to verify, in `work_directory`."""
    task_inputs = pickle.loads(Path(work_directory, "inputs").read_bytes())
    for name in "tpukit", "libtpu", *task_inputs["blocked_modules"]:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    sys.path += task_inputs["path"]  # for the user's own modules
    result: Any = None
    if task == "convert":
        convert_to_saved_model(
            *load_keras_model(work_directory, task_inputs, safe_mode=False),
            work_directory,
            task_inputs,
        )
    elif task == "arrays":
        result = hash_saved_weights(work_directory)
    else:
        result = load_and_predict(work_directory, task, task_inputs)
    Path(work_directory, "result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
