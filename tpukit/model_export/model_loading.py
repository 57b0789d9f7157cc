"""Loads a model from checkpoints or a SavedModel, without the training script."""

import importlib
from pathlib import Path
from typing import Any

from tpukit.checkpoint.format import array_conversion
from tpukit.errors import ExportError
from tpukit.hashing import hash_array
from tpukit.model_export import architecture_check
from tpukit.storage.paths import PathOrUrl, is_bucket_url, resolve_local_path
from tpukit.training import model_config, restore
from tpukit.training.run_lookup import RunLookup


def load_model(directory: PathOrUrl | None, which: str, name: str | None = None) -> Any:
    """Returns the model of checkpoint `which` of run `name`, or of a Keras 2 SavedModel."""
    path = resolve_local_path(directory) if directory and not is_bucket_url(directory) else None
    if path and (path / "saved_model.pb").exists():
        return _load_partial_saved_model(path)
    run = restore.select_run(RunLookup(directory, name), which)
    model = model_config.build_model_from_config(run.store)
    checkpoint = restore.restore_from_run(model, run, which)
    architecture_check.verify_architecture(model, run, checkpoint)
    return model


def _load_partial_saved_model(path: Path) -> Any:
    """Loads the Keras 2 SavedModel at `path`, whose checkpoint may lack optimizer slots."""
    try:
        tf_keras = importlib.import_module("tf_keras")
    except ImportError as error:
        raise ExportError("Reading a SavedModel needs tf_keras: pip install tf_keras") from error
    import tensorflow as tf

    metadata_path = path / "keras_metadata.pb"
    if not metadata_path.exists():
        raise ExportError(f"{path} is not a Keras model.\nLoad it with tf.saved_model.load.")
    # This format has no safe mode, and these markers indicate stored code that loading would run.
    if any(marker in metadata_path.read_bytes() for marker in (b'"Lambda"', b"__lambda__")):
        raise ExportError(
            f"{path} contains a Lambda layer, and loading it would run the code stored in it.\n"
            "If you trust it, load it with tf_keras and compile=False, then call tpukit.export."
        )
    try:
        options = tf.saved_model.LoadOptions(allow_partial_checkpoint=True)
        model = tf_keras.models.load_model(str(path), compile=False, options=options)
        reader = tf.train.load_checkpoint(str(path / "variables/variables"))
        stored_digests = {
            hash_array(reader.get_tensor(name))
            for name in reader.get_variable_to_shape_map()
            if "optimizer" not in name.lower() and "OBJECT_GRAPH" not in name
        }
        missing_weights = [
            weight.name
            for weight in model.weights
            if hash_array(array_conversion.to_host_array(weight)) not in stored_digests
        ]
    except (tf.errors.OpError, OSError, ValueError) as error:
        raise ExportError(
            f"{path} is corrupt outside its optimizer state: {error}\nSave it again."
        ) from error
    if missing_weights:
        raise ExportError(
            f"{path} lacks the weights {', '.join(missing_weights[:5])}.\nSave it again."
        )
    return model
