"""Fingerprints `tf.data` pipelines by what they compute, ignoring what only changes their speed."""

import collections
import re
from typing import Any

import tensorflow as tf

from tpukit.checkpoint.format import array_conversion
from tpukit.compat import models
from tpukit.compat.tf import dataset_inspection, datasets
from tpukit.compat.tf.dataset_inspection import DatasetStage
from tpukit.compat.tf.graph_fingerprint import GraphHasher
from tpukit.console import logger
from tpukit.fingerprint import rngs, values
from tpukit.fingerprint.comparison import FingerprintSection
from tpukit.hashing import hash_array, hash_value

_SPEED_ONLY_STAGES = (
    "AssertCardinality",
    "Name",
    "Options",
    "Prefetch",
    "Restructured",
    "V1Adapter",
)
_SPEED_ONLY_PARAMETER_PATTERN = re.compile(
    r"num_parallel_calls|deterministic|use_\w+|force_synchronous|preserve_cardinality"
    r"|buffer_output_elements|prefetch_input_elements|filename"
)


class PipelineFingerprinter:
    """Adds the stages of pipelines to `section`, and collects what other code has to traverse.

    `has_step_count` tells that an epoch ends after a number of steps, so that the number of
    repetitions counts as little as `epochs` does.
    """

    def __init__(
        self, section: FingerprintSection, label: str, has_step_count: bool, is_seeded: bool
    ) -> None:
        self.columns: dict[str, Any] = {}
        self.strings: set[str] = set()
        self.variables: list[Any] = []
        self.traced_functions: list[Any] = []
        self.python_functions: list[Any] = []  # those that run as Python for each element
        self._section, self._label = section, label
        self._has_step_count, self._is_seeded = has_step_count, is_seeded
        self._stage_counts: collections.Counter[str] = collections.Counter()
        self._reads_files = False

    def add_pipeline(self, path: str, dataset: Any) -> None:
        """Adds `dataset`, which the object graph has at `path`."""
        try:
            dataset = datasets.unwrap_distributed(dataset)
            last_stage = None if dataset is None else dataset_inspection.inspect_dataset(dataset)
        except datasets.SERIALIZATION_ERRORS as error:
            logger.debug("Can't inspect the %s", self._label, exc_info=error)
            last_stage = None
        if not last_stage:
            self._section.uncompared.append(f"the {self._label}")
            return
        self._reads_files = any(
            node.op == "ReadFile"
            for stage in last_stage.traverse_stages()
            for function in stage.functions
            for node in function.graph_def.node
        )
        outline = self._add_stage(last_stage)
        self._add_field(
            f"{path}/stages", "stages", outline if len(outline) < 100 else hash_value(outline)
        )
        self._add_field(f"{path}/elements", "elements", hash_value(str(dataset.element_spec)))

    def _add_field(self, key: str, label: str, value: str, is_random: bool = False) -> None:
        (self._section.random_fields if is_random else self._section.fields)[key] = value
        self._section.labels[key] = f"{self._label}, {label}"

    def _add_stage(self, stage: DatasetStage) -> str:
        """Adds `stage` and its inputs, and returns their outline."""
        inputs = ", ".join(map(self._add_stage, stage.inputs))
        op_type = stage.op_type.removeprefix("Parallel")
        if op_type in _SPEED_ONLY_STAGES or (op_type == "Cache" and not _is_random(stage)):
            return inputs
        self._stage_counts[op_type] += 1
        count = self._stage_counts[op_type]
        key, label = f"{op_type}{count}", op_type + f" {count}" * (count > 1)
        for name, components in stage.parameters.items():
            if _SPEED_ONLY_PARAMETER_PATTERN.fullmatch(name) or (
                op_type == "Repeat" and self._has_step_count
            ):
                continue
            value = values.normalize_row(components, self.strings)
            is_number = len(value) == 1 and isinstance(value[0], int | float)
            is_random = name.startswith("seed") and is_number and not self._is_typed_seed(value[0])
            value = str(value[0]) if is_number else hash_value(value)
            self._add_field(f"{key}/{name}", f"{label}, {name.replace('_', ' ')}", value, is_random)
        for index, tensor in enumerate(stage.tensors):
            self._add_input(f"{key}/{index}", label, tensor, can_be_rows=True)
        for index, function in enumerate(stage.functions):
            hasher = GraphHasher(
                function.graph_def,
                self._hash_constant,
                lambda seed: self._is_seeded or self._is_typed_seed(seed),
            )
            captured_keys = [f"{key}/{index}/{n}" for n in range(len(function.captured_inputs))]
            for captured_key, tensor in zip(captured_keys, function.captured_inputs, strict=True):
                self._add_input(
                    captured_key, f"{label}, a captured value", tensor, can_be_rows=False
                )
            self._add_trace(hasher.hash_function(function.concrete_function, captured_keys, True))
            self.traced_functions.append(function.python_function)
            self.python_functions += hasher.get_python_functions()
        if stage.graph_hasher:
            self._add_trace(stage.graph_hasher.hash_dataset())
        return (
            f"{inputs} > {op_type}"
            if len(stage.inputs) == 1
            else f"{op_type}({inputs})".removesuffix("()")
        )

    def _add_trace(self, digest: str) -> None:
        self._section.trace = hash_value([self._section.trace, digest])
        self._section.labels["trace"] = f"what the functions of the {self._label} compute"

    def _is_typed_seed(self, seed: int) -> bool:
        # Helpers such as `image_dataset_from_directory` sample a seed of any size.
        return seed < rngs.MAX_TYPED_SEED and not self._reads_files

    def _add_input(self, key: str, label: str, tensor: Any, can_be_rows: bool) -> None:
        if rngs.is_seed_variable(tensor):
            self._add_field(key, label, hash_array(array_conversion.to_host_array(tensor)), True)
        elif models.is_variable(tensor):
            self.variables.append(tensor)
        elif tensor.dtype == tf.resource:
            items = dataset_inspection.read_table_items(tensor)
            self._add_field(key, label, hash_value(values.normalize_row(items, self.strings)))
        elif tensor.dtype != tf.variant:
            array = array_conversion.to_host_array(tensor)
            if can_be_rows and array.ndim and len(array):
                self.columns[key], self._section.labels[key] = array, f"{self._label}, {label}"
            else:
                self._add_field(key, label, self._hash_constant(array))

    def _hash_constant(self, array: Any) -> str:
        if array.dtype.hasobject:
            return hash_value(values.normalize_row(array.tolist(), self.strings))
        return hash_array(array)


def _is_random(last_stage: DatasetStage) -> bool:
    """Returns whether a cache at `last_stage` would repeat the first epoch's random values."""
    stages = list(last_stage.traverse_stages())
    graphs = [function.concrete_function.graph for stage in stages for function in stage.functions]
    return any(stage.op_type.startswith(("Shuffle", "Random")) for stage in stages) or any(
        graph.variables
        or any(op.op_def.is_stateful and "Random" in op.type for op in graph.get_operations())
        for graph in graphs
    )
