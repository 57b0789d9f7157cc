"""Saves a model, verifies it in a subprocess, and only then copies it to the destination."""

import contextlib
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tpukit import environment
from tpukit.compat import compile_state, models, runtime
from tpukit.console import log_info, log_warning
from tpukit.errors import ExportError, UsageError
from tpukit.model_export import requirements, samples, verification_script
from tpukit.model_export.destination import ExportDestination
from tpukit.model_export.reference_outputs import ReferenceOutputs
from tpukit.storage.paths import PathOrUrl
from tpukit.training import partial_training

_MISSING_MODULE_PATTERN = re.compile(r"(?:import of |No module named '|pip install )(\w+)")


def export(model: Any, path: PathOrUrl, *, format: str = "keras", sample: Any = None) -> str:
    """Exports `model` without optimizer or strategy state, and verifies that the export loads.

    Before `path` is modified, a fresh CPU-only process that can't import tpukit must load the
    export and reproduce the outputs of `model`. The tolerance is 0.01% of each output's largest
    magnitude, or 5% for a model on an accelerator or with a 16-bit compute dtype. If the model
    can't be rebuilt from its config, `"weights"` are verified by reading each array back. Random
    outputs are compared under equal seeds, or else by their mean and spread.

    Example:

    ```python
    tpukit.export(model, "/content/drive/MyDrive/flowers.keras")
    tpukit.export(model, "gs://my-bucket/serving", format="saved_model")
    ```

    Args:
        model: A built Keras model.
        path: A local, Drive or bucket path. An existing file is replaced. A non-empty directory
            is replaced only if it contains a SavedModel that tpukit exported.
        format: `"keras"` for a `*.keras` file, `"weights"` for a `*.weights.h5` file that is
            loaded by code that builds the model, or `"saved_model"` for a directory.
        sample: An input batch for the verification, which may be sparse, or a KerasHub task's text.
            Defaults to a batch generated from the input shapes of `model`.

    Returns:
        The absolute path or the URL of the export.

    Raises:
        UsageError: If `model` is not a built Keras model with a `call`, `format` is unknown, or
            `path` has the wrong suffix or contains files that must not be replaced.
        ExportError: If `model` can't be run or saved, a required package is missing, or the
            export fails to load or predicts differently.
        StorageError: If `path` can't be accessed or written.
    """
    destination = ExportDestination(path, format)
    _validate_model(model)
    custom_objects = dict(
        requirements.find_custom_objects(model, require_registration=format == "keras")
    )
    export_requirements = requirements.Requirements(model, format, custom_objects)
    with tempfile.TemporaryDirectory() as work_directory:
        exporter = _ModelExporter(
            ReferenceOutputs(model, sample), format, Path(work_directory), export_requirements
        )
        try:
            export_path = exporter.export_via_config(custom_objects)
        except ExportError:
            # The other formats store no config, so they don't need a model that can be rebuilt.
            # But a SavedModel can't be written directly from a remote worker.
            if format == "keras" or (format == "saved_model" and runtime.get_worker_addresses()):
                raise
            export_path = exporter.export_directly()
        destination.commit_export(export_path)
    requirement_names = (
        line.lstrip("# ") for line in export_requirements.format_text().splitlines()
    )
    log_info(
        f"Exported {destination.url}, and verified it in a fresh process. "
        f"It requires {', '.join(requirement_names)}."
    )
    if reason := partial_training.find_reason(model):
        log_warning(
            f"The exported model is only partly trained: {reason}. "
            "Resume that run, and export again when it has finished."
        )
    return destination.url


def _validate_model(model: Any) -> None:
    """Raises `UsageError` unless `model` is a built Keras model that can be called."""
    is_model = models.is_framework_instance(model, "Model")
    if is_model and type(model).call is models.get_keras_module(model).Model.call:
        part_names = [
            name.lstrip("_")
            for name, value in vars(model).items()
            if models.is_framework_instance(value, "Model")
        ]
        example = part_names[0] if part_names else "encoder"
        raise UsageError(
            f"{type(model).__name__} has no call method, so an export of it couldn't predict.\n"
            f"Export its parts separately ({', '.join(part_names) or 'each inner model'}), as in "
            f'tpukit.export(model.{example}, "{example}.keras"), or define call.'
        )
    if not is_model or not model.built:
        raise UsageError(
            "export takes a built Keras model. Call it on one batch, or fit it, first."
        )


class _LoadError(ExportError):
    """Raised when a subprocess fails. `stderr` is its output."""

    def __init__(self, message: str, stderr: str) -> None:
        super().__init__(message)
        self.stderr = stderr


class _ModelExporter:
    """Writes and verifies an export in `work_directory`. Each public method returns its path."""

    def __init__(
        self,
        reference: ReferenceOutputs,
        format: str,
        work_directory: Path,
        export_requirements: requirements.Requirements,
    ) -> None:
        self.reference, self.format = reference, format
        self.work_directory, self.requirements = work_directory, export_requirements
        self.model, self.keras = reference.model, models.get_keras_module(reference.model)
        self.subprocess_inputs = {
            "keras": self.keras.__name__,
            "path": sys.path,
            "raw_inputs": reference.raw_inputs,
            "sample": reference.sample_batch,
            "shapes": reference.input_shapes,
            "imports": requirements.get_op_libraries(self.model),
        }

    def export_via_config(self, custom_objects: dict[str, Any]) -> Path:
        """Exports through a .keras file, which a CPU subprocess loads with `custom_objects`."""
        with self._guard_model_save():
            self.model.save(str(self.work_directory / "model.keras"))
            if self.format == "weights":
                self.model.save_weights(str(self.work_directory / "model.weights.h5"))
            self.subprocess_inputs["custom_objects"] = requirements.pickle_custom_objects(
                custom_objects
            )
        if self.format == "saved_model":
            self._run_subprocess_task("convert")
        export_path = self.requirements.embed_in_export(self.work_directory)
        blocked_modules = self.requirements.list_unrequired_modules()
        try:
            self._verify_predictions(blocked_modules)
        except _LoadError as error:
            # The last import that failed is the likeliest cause. Earlier ones may be optional.
            names = _MISSING_MODULE_PATTERN.findall(error.stderr)
            if missing_modules := [name for name in names if name in blocked_modules]:
                self.requirements.add_modules(missing_modules[-1])
                return self.export_via_config(custom_objects)
            self._verify_predictions()
            log_warning(
                "The export loads here, but not with only its listed requirements. "
                "Install the other packages that the model's code uses where you load it."
            )
        self.reference.log_lora_rounding()
        return export_path

    def _verify_predictions(self, blocked_modules: Collection[str] = ()) -> None:
        """Raises `ExportError` unless the export predicts correctly without `blocked_modules`."""
        outputs, preprocessed_inputs = self._run_subprocess_task(self.format, blocked_modules)
        if self.reference.is_within_tolerance(outputs[0], preprocessed_inputs):
            return
        expected = self.reference.sample_random_outputs(can_set_seeds=self.format != "saved_model")
        self._raise_on_mismatch(bool(expected))
        actual, _ = self._run_subprocess_task(self.format, blocked_modules, len(expected))
        self._raise_on_mismatch(
            samples.has_same_distribution(expected, actual, self.reference.tolerance)
            and self.reference.is_within_tolerance(self.reference.outputs, preprocessed_inputs)
        )
        log_info(
            "The model's predictions are random, so the export was verified by their mean and "
            f"spread over {len(expected)} calls."
        )

    def export_directly(self) -> Path:
        """Exports the weights or a SavedModel of a model that can't be rebuilt from its config.

        There is no model to load the weights into, so they are verified by reading each array back.
        """
        shutil.rmtree(self.work_directory / "saved_model", ignore_errors=True)
        with self._guard_model_save():
            if self.format == "weights":
                self.model.save_weights(str(self.work_directory / "model.weights.h5"))
            else:
                verification_script.convert_to_saved_model(
                    self.keras, self.model, str(self.work_directory), self.subprocess_inputs
                )
        export_path = self.requirements.embed_in_export(self.work_directory)
        if self.format == "weights":
            self._raise_on_mismatch(
                self._run_subprocess_task("arrays").issuperset(
                    self.reference.iterate_weight_digests()
                )
            )
            self.reference.log_lora_rounding()
        else:
            self.reference.disable_lora_rounding()
            self._verify_predictions()
        return export_path

    @contextlib.contextmanager
    def _guard_model_save(self) -> Iterator[None]:
        """Hides the model's compile state, and converts serialization errors to `ExportError`."""
        try:
            with compile_state.hide_compile_state(self.model):
                yield
        except (NotImplementedError, TypeError, ValueError) as error:
            raise ExportError(
                f"The model can't be saved: {error}\nGive each custom layer a get_config method."
            ) from error

    def _run_subprocess_task(
        self, task: str, blocked_modules: Collection[str] = (), prediction_count: int = 1
    ) -> Any:
        """Runs `task` of the verification script in a CPU-only process, and returns the result.

        The process can't import `blocked_modules`, and predicts `prediction_count` times.
        """
        options = {"blocked_modules": blocked_modules, "prediction_count": prediction_count}
        (self.work_directory / "inputs").write_bytes(pickle.dumps(self.subprocess_inputs | options))
        backend = "tensorflow" if task == "convert" else self.keras.backend.backend()
        result = subprocess.run(
            [sys.executable, "-P", verification_script.__file__, str(self.work_directory), task],
            env=environment.get_cpu_only_environ() | {"KERAS_BACKEND": backend},
            cwd=self.work_directory,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            # The exception message follows the indented lines of the last traceback.
            traceback_sections = re.split(
                r"\n(?=\S)", result.stderr.rpartition("Traceback (most")[2], maxsplit=1
            )
            raise _LoadError(
                f"A fresh process can't load the export: "
                f"{traceback_sections[-1].strip()[:1000] or 'the process crashed'}\n"
                "Nothing was replaced. Check that each custom layer can be rebuilt from its "
                f"get_config. {requirements.SAVED_MODEL_HINT * (self.format == 'keras')}",
                result.stderr,
            )
        return pickle.loads((self.work_directory / "result").read_bytes())

    def _raise_on_mismatch(self, is_match: bool) -> None:
        if not is_match:
            raise ExportError(
                "The exported model loads, but predicts differently. Nothing was replaced.\n"
                "Check that each custom layer's get_config returns all of its arguments."
            )
