"""Skips the batches of a `tf.data` pipeline without decoding them.

A stateless map commutes with any stage that only orders elements, so the pipeline is rebuilt with
its maps last, after a `skip`. The new shuffles share their seed generators with the originals, and
the random ops of a map stay at the original position of that map.
"""

import functools
import itertools
import os
import re
from typing import Any

import tensorflow as tf

from tpukit.compat.tf import dataset_inspection, datasets, shuffle_state
from tpukit.compat.tf.dataset_inspection import DatasetStage
from tpukit.compat.tf.map_splitting import SplitMapFunction, is_stateful_op

_MAP_STAGES, _BATCH_STAGES = ("Map", "ParallelMap"), ("Batch", "ParallelBatch")
_ORDERING_STAGES = "Repeat", "Shuffle", "Skip", "Take"
_PASSTHROUGH_STAGES = "AssertCardinality", "Options", "Prefetch"
_DECODE_OP_PATTERN = re.compile("Decode|ReadFile")
# The body of a call, a branch or a loop may contain a decode op.
_EXPENSIVE_OP_PATTERN = re.compile(f"{_DECODE_OP_PATTERN.pattern}|Call|If|While")


class BatchSkipper:
    """Rebuilds `dataset` so that batches can be skipped before its map functions run.

    `raw_dataset` has the element order and the random values of `dataset`, without the deferred
    maps. `has_undeferred_decoding` is true if even the skipped records are decoded, and
    `has_captured_inputs` if a deferred map captures a variable, a table or a large tensor.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._record_maps: list[SplitMapFunction] = []  # Deferred maps before the batch stage.
        self._batch_maps: list[SplitMapFunction] = []  # Deferred maps after the batch stage.
        self._batch_args: tuple[int, bool] | None = None
        self._has_inner_partial_batches = False  # Whether a non-final batch can be partial.
        source, stages = _find_reorderable_stages(dataset)
        self._is_rebuilt = bool(stages)
        self.has_undeferred_decoding = _has_decoding(dataset_inspection.inspect_dataset(source))
        with tf.device(datasets.get_device(dataset)):
            self.raw_dataset = (
                source.map(lambda *record: tuple(tf.nest.flatten(record))) if stages else source
            )
            for stage in stages:
                self._add_stage(stage)
            self.raw_dataset = self.raw_dataset.with_options(dataset.options())
        self.has_captured_inputs = any(
            split.function.captured_inputs for split in (*self._record_maps, *self._batch_maps)
        )

    def has_same_replica_split(self) -> bool:
        """Returns whether each replica gets the same rows from the rebuilt and original datasets.

        TensorFlow may rebatch a dataset to distribute it among the replicas.
        """
        if all(
            spec.shape[:1].is_fully_defined()
            for spec in tf.nest.flatten(self._dataset.element_spec)
        ):
            return True
        batch_size = _compute_batch_size(self._dataset)
        stage = dataset_inspection.inspect_dataset(self._dataset)
        while stage.op_type in (*_PASSTHROUGH_STAGES, "Skip", "Take"):
            [stage] = stage.inputs
        # If the batch size is unknown (negative), TensorFlow splits each batch independently.
        is_aligned = batch_size < 0 or stage.op_type.endswith("Batch")
        return is_aligned and batch_size == _compute_batch_size(self.skip_batches(0))

    def skip_batches(self, batch_count: int) -> Any:
        """Returns a dataset of the batches that follow the first `batch_count` batches."""
        with tf.device(datasets.get_device(self.raw_dataset)):
            dataset = self.raw_dataset.skip(batch_count)
            return (
                self._apply_deferred_maps(dataset).prefetch(tf.data.AUTOTUNE)
                if self._is_rebuilt
                else dataset
            )

    def _apply_deferred_maps(self, dataset: Any) -> Any:
        """Applies the deferred maps to `dataset` and restores the original element structure."""

        def pack_element(*components: Any) -> Any:
            return tf.nest.pack_sequence_as(self._dataset.element_spec, components)

        if not self._batch_args:
            return _apply_maps(dataset, self._record_maps).map(pack_element)
        if self._has_inner_partial_batches or any(
            split.random_tensors for split in self._batch_maps
        ):
            dataset = dataset.interleave(self._map_batch_records, 2, 1, 2, deterministic=True)
        elif self._batch_maps:
            dataset = _apply_maps(dataset.unbatch(), self._record_maps).batch(*self._batch_args)
        else:  # A map after the batch stage would hide the batch size from a strategy.
            return (
                _apply_maps(dataset.unbatch(), self._record_maps)
                .map(pack_element)
                .batch(*self._batch_args)
            )
        return _apply_maps(dataset, self._batch_maps).map(pack_element)

    def _map_batch_records(self, *components: Any) -> Any:
        """Returns a dataset of the one batch in `components`, with the record maps applied.

        The trailing components are the random tensors of the batch maps, and pass through.
        """
        end_index = len(components) - sum(len(split.random_tensors) for split in self._batch_maps)
        records = _apply_maps(
            tf.data.Dataset.from_tensor_slices(components[:end_index]), self._record_maps
        )
        return records.batch(*self._batch_args or ()).map(
            lambda *batch: (*batch, *components[end_index:])
        )

    def _add_stage(self, stage: DatasetStage) -> None:
        """Appends `stage` to `raw_dataset`, deferring all of a map except its random ops."""
        parameters = {name: values[0] for name, values in stage.parameters.items() if values}
        if stage.op_type in _MAP_STAGES:
            split = SplitMapFunction(stage.functions[0].concrete_function)
            (self._batch_maps if self._batch_args else self._record_maps).append(split)
            if split.random_tensors:
                self.raw_dataset = datasets.map_inline(
                    self.raw_dataset,
                    lambda *components: (*components, *split.sample_random_tensors()),
                )
        elif stage.op_type == "Filter":  # TensorFlow prunes the ops that the predicate doesn't use.
            functions = [*self._record_maps, SplitMapFunction(stage.functions[0].concrete_function)]
            self.raw_dataset = self.raw_dataset.filter(
                lambda *components: functools.reduce(
                    lambda args, function: function.compute_outputs(*args), functions, components
                )[0]
            )
        elif stage.op_type in _BATCH_STAGES:
            self._batch_args = parameters["batch_size"], parameters["drop_remainder"]
            self.raw_dataset = self.raw_dataset.batch(*self._batch_args)
        elif stage.op_type == "Shuffle":
            self.raw_dataset = shuffle_state.shuffle_with_shared_seeds(
                stage.dataset, self.raw_dataset
            )
        elif stage.op_type in _ORDERING_STAGES:
            self.raw_dataset = getattr(self.raw_dataset, stage.op_type.lower())(parameters["count"])
        if stage.op_type in ("Repeat", "Shuffle") and self._batch_args and not self._batch_args[1]:
            self._has_inner_partial_batches = True


def _apply_maps(dataset: Any, functions: list[SplitMapFunction]) -> Any:
    """Applies `functions` to `dataset` as separate map stages.

    In one fused function, TensorFlow may reorder floating-point sums and so change the results.
    """
    for function in functions:
        dataset = dataset.map(function.compute_outputs, os.cpu_count(), deterministic=True)
    return dataset


def _compute_batch_size(dataset: Any) -> int:
    """Returns the batch size that TensorFlow infers for `dataset`, or -1 if it is unknown."""
    return int(tf.raw_ops.ComputeBatchSize(input_dataset=tf.data.experimental.to_variant(dataset)))


def _has_decoding(stage: DatasetStage) -> bool:
    """Returns whether `stage` or an upstream stage decodes or reads files.

    Stages upstream of a cache are excluded, because the cache must be refilled in any case.
    """
    if any(map(_DECODE_OP_PATTERN.search, stage.get_function_op_types())):
        return True
    return stage.op_type != "Cache" and any(map(_has_decoding, stage.inputs))


def _find_reorderable_stages(dataset: Any) -> tuple[Any, list[DatasetStage]]:
    """Splits `dataset` into a source and the longest reorderable suffix that starts with a map."""
    op_types = {*_MAP_STAGES, *_BATCH_STAGES, *_ORDERING_STAGES, *_PASSTHROUGH_STAGES, "Filter"}
    stages: list[DatasetStage] = []
    source, stage = dataset, dataset_inspection.inspect_dataset(dataset)
    while stage.dataset is source and stage.op_type in op_types and _is_dense(source):
        stages.insert(0, stage)
        [source], [stage] = datasets.get_input_datasets(source), stage.inputs
    while stages and not (
        stages[0].op_type in _MAP_STAGES and _is_dense(source) and _can_reorder(source, stages)
    ):
        source = stages.pop(0).dataset
    return source, stages


def _can_reorder(source: Any, stages: list[DatasetStage]) -> bool:
    """Returns whether all maps in `stages`, which read from `source`, can be deferred."""
    specs = tf.nest.flatten(source.element_spec)
    expensive_flags, is_batched = [False] * len(specs), False
    for stage in stages:
        if stage.op_type in _BATCH_STAGES:
            if is_batched or not all(spec.shape.is_fully_defined() for spec in specs):
                return False
            is_batched = True
        elif stage.op_type in _MAP_STAGES:
            if not (split := SplitMapFunction(stage.functions[0].concrete_function)).is_splittable:
                return False
            # The random tensors of a record map are batched with the records.
            specs += [] if is_batched else split.random_tensors
            expensive_flags = _flag_expensive_outputs(split.function, expensive_flags)
        elif stage.op_type == "Filter" and (
            is_batched
            or any(map(is_stateful_op, stage.get_function_op_types()))
            or any(_flag_expensive_outputs(stage.functions[0].concrete_function, expensive_flags))
        ):
            return False
    return True


def _flag_expensive_outputs(function: Any, argument_flags: list[bool]) -> list[bool]:
    """Returns, for each output of `function`, whether computing that output requires decoding.

    `argument_flags` marks the arguments that already require decoding.
    """
    expensive_ops = {tensor.op for tensor in itertools.compress(function.inputs, argument_flags)}
    for op in function.graph.get_operations():
        if _EXPENSIVE_OP_PATTERN.search(op.type) or any(
            tensor.op in expensive_ops for tensor in op.inputs
        ):
            expensive_ops.add(op)
    return [tensor.op in expensive_ops for tensor in function.outputs]


def _is_dense(dataset: Any) -> bool:
    return all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec))
