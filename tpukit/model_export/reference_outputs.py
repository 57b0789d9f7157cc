"""Computes the outputs that a valid export must reproduce, without modifying the model."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpukit import environment
from tpukit.checkpoint.format import array_conversion
from tpukit.compat import layer_members, models, runtime
from tpukit.console import log_info, log_warning
from tpukit.errors import ExportError
from tpukit.model_export import samples, verification_script

# Accelerators multiply float32 at lower precision than the CPU that verifies the export.
FULL_PRECISION_TOLERANCE, LOW_PRECISION_TOLERANCE = 1e-4, 5e-2
RANDOM_PREDICTION_COUNT = 64


class ReferenceOutputs:
    """The expected results of an export of `model`, for `sample` or for a generated batch.

    `outputs` are the model's outputs for `sample_batch`. `preprocessed_inputs` maps the attribute
    path of each preprocessing component to its output for the matching entry of `raw_inputs`.
    `tolerance` is the rounding error to allow, as a fraction of an output's largest magnitude.
    """

    def __init__(self, model: Any, sample: Any) -> None:
        self.model, sample_arrays = model, samples.convert_to_arrays(sample)
        is_raw_text = (
            sample is not None
            and getattr(model, "preprocessor", None) is not None
            and any(array.dtype.hasobject for array in samples.flatten_structure(sample_arrays))
        )
        self._is_on_accelerator = (
            bool(runtime.get_worker_addresses())
            or environment.is_tpu_vm()
            or models.is_on_gpu(model)
        )
        is_low_precision = self._is_on_accelerator or any(
            "16" in str(layer.compute_dtype) for layer in layer_members.flatten_layers(model)
        )
        self.tolerance = LOW_PRECISION_TOLERANCE if is_low_precision else FULL_PRECISION_TOLERANCE
        # An export contains neither RNN states nor seeds, so it predicts as if they were zero.
        self._rnn_states = _find_rnn_states(model)
        self._seeds = verification_script.find_seed_variables(model)
        self.raw_inputs: dict[str, Any] = {}
        self.preprocessed_inputs: dict[str, Any] = {}
        for component_path in "preprocessor", "preprocessor.tokenizer":
            self._record_preprocessor_output(
                component_path, [sample_arrays] * is_raw_text + samples.RAW_SAMPLE_INPUTS
            )
        errors = []
        for batch, shapes in samples.generate_sample_batches(
            model, self._tokenize_texts(sample_arrays) if is_raw_text else sample_arrays
        ):
            self.sample_batch, self.input_shapes = batch, shapes
            try:
                with _zero_variables(self._rnn_states + self._seeds):
                    self.outputs = self._compute_outputs()
                return
            except Exception as error:  # each backend raises its own exception classes
                errors.append(error)
        raise ExportError(
            f"The model can't be run on a test batch: {errors[0]}\nPass a real batch as sample=."
        ) from errors[0]

    def sample_random_outputs(self, can_set_seeds: bool) -> list[Any]:
        """Returns many predictions if the export can't repeat the model's noise, or else `[]`.

        An export repeats the noise of a `SeedGenerator` if `can_set_seeds`, on the same device.
        """

        def predict_from_zero(variables: list[Any]) -> Any:
            with _zero_variables(variables):
                return models.predict_batch(self.model, self.sample_batch)

        seeds = self._seeds if can_set_seeds and not self._is_on_accelerator else []
        with _zero_variables(self._seeds):  # The model's own seeds must not advance.
            first, *others = [predict_from_zero(self._rnn_states + seeds) for _ in range(3)]
            if not any(samples.compute_max_relative_error(first, other) for other in others):
                return []
            return [predict_from_zero(self._rnn_states) for _ in range(RANDOM_PREDICTION_COUNT)]

    def is_within_tolerance(self, outputs: Any, preprocessed_inputs: dict[str, Any] | None) -> bool:
        """Returns whether `outputs` and `preprocessed_inputs` match the reference values.

        `preprocessed_inputs` is None for a SavedModel, which contains no preprocessor.
        """
        if (
            preprocessed_inputs is not None
            and samples.compute_max_relative_error(self.preprocessed_inputs, preprocessed_inputs)
            > self.tolerance
        ):
            return False
        return samples.compute_max_relative_error(self.outputs, outputs) <= self.tolerance

    def iterate_weight_digests(self) -> Iterator[str]:
        """Yields the digest of each array that the model's weights file must contain."""
        for component in models.find_components(self.model):
            if models.is_framework_instance(
                component, "Layer"
            ) and not models.is_framework_instance(component, "Metric"):
                yield from (
                    verification_script.hash_array_bytes(array_conversion.to_host_array(variable))
                    for variable in _get_saved_variables(component).values()
                )

    def _tokenize_texts(self, texts: Any) -> Any:
        """Returns the model inputs that the model's preprocessor produces for `texts`."""
        preprocessed = verification_script.run_preprocessor(self.model, "preprocessor", texts)
        # A language model's preprocessor returns a tuple that also contains the labels.
        return preprocessed[0] if isinstance(preprocessed, tuple) else preprocessed

    def _record_preprocessor_output(self, component_path: str, candidates: list[Any]) -> None:
        """Records the output of `component_path` for the first of `candidates` that it accepts.

        A random component, such as one that masks tokens, is skipped.
        """
        for raw_input in candidates:
            with contextlib.suppress(Exception):
                component = operator.attrgetter(component_path)(self.model)
                if not any(
                    "seed" in vars(layer) for layer in layer_members.flatten_layers(component)
                ):
                    self.preprocessed_inputs[component_path] = verification_script.run_preprocessor(
                        self.model, component_path, raw_input
                    )
                    self.raw_inputs[component_path] = raw_input
                return

    def _compute_outputs(self) -> Any:
        """Returns the outputs for `sample_batch` with the weights as Keras will save them.

        Keras merges LoRA into a quantized kernel when it saves, and rounds the sum.
        """
        self.unrounded_outputs = models.predict_batch(self.model, self.sample_batch)
        quantized_layers = [
            layer
            for layer in layer_members.flatten_layers(self.model)
            if getattr(layer, "lora_enabled", False) and layer.quantization_mode
        ]
        if not quantized_layers:
            return self.unrounded_outputs
        with models.get_keras_module(self.model).StatelessScope():
            for layer in quantized_layers:
                layer.load_own_variables(_get_saved_variables(layer))
            return models.predict_batch(self.model, self.sample_batch)

    def disable_lora_rounding(self) -> None:
        """Expects the model's exact outputs, for an export that doesn't merge LoRA."""
        self.outputs = self.unrounded_outputs

    def log_lora_rounding(self) -> None:
        """Logs how much LoRA rounding changed the exported model's outputs, if it applied."""
        if self.outputs is not self.unrounded_outputs:
            relative_error = samples.compute_max_relative_error(
                self.unrounded_outputs, self.outputs
            )
            (log_warning if relative_error > LOW_PRECISION_TOLERANCE else log_info)(
                "Keras rounds LoRA into quantized weights as it saves, which changed the outputs "
                f"by {relative_error:.2%} of their range. The checkpoints are not rounded."
            )


def _get_saved_variables(layer: Any) -> dict[str, Any]:
    """Returns the values that `layer.save_own_variables` stores, by name."""
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    return {name: models.unwrap_variable(value) for name, value in store.items()}


def _find_rnn_states(model: Any) -> list[Any]:
    """Returns the state variables of the stateful RNN layers in `model`."""
    states = [
        getattr(layer, "states", None)
        for layer in layer_members.flatten_layers(model)
        if getattr(layer, "stateful", False)
    ]
    return list(filter(models.is_variable, models.find_components(*states)))


@contextlib.contextmanager
def _zero_variables(variables: list[Any]) -> Iterator[None]:
    """Sets `variables` to zero within the context, and restores their values on exit."""
    original_values = [array_conversion.to_host_array(variable).copy() for variable in variables]
    with contextlib.ExitStack() as exit_stack:
        for variable, value in zip(variables, original_values, strict=True):
            exit_stack.callback(variable.assign, value)
            variable.assign(np.zeros_like(value))
        yield
