"""Inspects the stages of a `tf.data` pipeline to determine how to reproduce its order."""

import functools
from typing import Any

import tensorflow as tf

from tpukit.compat.tf import dataset_inspection, datasets, remote, shuffle_state
from tpukit.compat.tf.batch_skipping import BatchSkipper
from tpukit.compat.tf.graph_fingerprint import PYTHON_OPS, iterate_nodes

MAX_COPIED_BYTES = 64 << 20
_RANDOM_STAGES = ("Shuffle", "Random", "Sampling", "GlobalShuffle")
# These stages create their input's iterator once, when their own iterator is created.
_EAGER_ITERATOR_STAGES = (
    "AssertCardinality", "Batch", "Filter", "FlatMap", "IgnoreErrors", "Interleave", "Map", "Name",
    "Options", "PaddedBatch", "Parallel", "ParseExample", "Prefetch", "Rebatch", "Restructured",
    "Shard", "Skip", "Take", "Unbatch", "V1Adapter", "Zip",
)  # fmt: skip


class TFDataPipeline:
    """Describes the stages of a `dataset` that is not distributed across devices."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.stages = list(dataset_inspection.inspect_dataset(dataset).traverse_stages())
        self._random_stages = [
            stage for stage in self.stages if stage.op_type.startswith(_RANDOM_STAGES)
        ]
        self._used_variables = [
            variable
            for stage in self.stages
            for function in stage.functions
            for variable in function.concrete_function.variables
        ]
        # The op types of the stages that exist only as a graph.
        self._graph_op_types = {
            node.op
            for stage in self.stages
            if stage.graph_hasher
            for node in iterate_nodes(stage.graph_hasher.graph_def)
        }

    @property
    def is_infinite(self) -> bool:
        """Returns whether the pipeline is known to repeat forever."""
        return bool(self.dataset.cardinality() == tf.data.INFINITE_CARDINALITY)

    @functools.cached_property
    def has_python_ops(self) -> bool:
        """Returns whether any function of the pipeline calls back into Python."""
        op_types = self._graph_op_types.union(
            *(stage.get_function_op_types() for stage in self.stages)
        )
        return not op_types.isdisjoint(PYTHON_OPS)

    @property
    def is_shuffled(self) -> bool:
        """Returns whether any stage makes the element order random."""
        return bool(self._random_stages) or any(
            op.startswith(_RANDOM_STAGES) for op in self._graph_op_types
        )

    @property
    def is_unseeded(self) -> bool:
        """Returns whether any shuffle has no seed, which TensorFlow encodes as two zero seeds."""
        return any(
            stage.parameters["seed"] == stage.parameters["seed2"] == [0]
            for stage in self.stages
            if stage.op_type == "Shuffle"
        )

    @functools.cached_property
    def seed_variable_count(self) -> int:
        """Returns the number of integer variables in the pipeline, which are treated as seeds."""
        return len({id(variable) for variable in self._used_variables if variable.dtype.is_integer})

    @functools.cached_property
    def is_nondeterministic(self) -> bool:
        """Returns whether the element order differs even between two uninterrupted runs."""
        allows_reordering = self.dataset.options().deterministic is False
        settings = (
            stage.parameters.get("deterministic", ["default"])[0]
            for stage in self.stages
            if stage.op_type.startswith("Parallel")
        )
        return self.is_unseeded or any(
            setting == "false" or (allows_reordering and setting == "default")
            for setting in settings
        )

    @functools.cached_property
    def can_advance_without_reading(self) -> bool:
        """Returns whether creating an iterator advances the shuffles just as a full pass does."""
        return self._can_advance_shuffles_through(_EAGER_ITERATOR_STAGES)

    @functools.cached_property
    def can_advance_with_one_read(self) -> bool:
        """Returns whether reading one batch advances the shuffles just as a full pass does.

        A shuffle creates the iterator of its input on the first read.
        """
        return (
            self._can_advance_shuffles_through((*_EAGER_ITERATOR_STAGES, "Shuffle"))
            and not self.seed_variable_count
        )

    def _can_advance_shuffles_through(self, op_types: tuple[str, ...]) -> bool:
        """Returns whether creating the input iterators of `op_types` stages advances all RNG state.

        Every random stage must be a shuffle with only `op_types` stages downstream.
        """
        lazily_read_stages = (
            upstream
            for stage in self.stages
            if not stage.op_type.startswith(op_types)
            for upstream in list(stage.traverse_stages())[:-1]
        )
        return not (
            self.has_python_ops
            or any(stage.op_type.startswith(_RANDOM_STAGES) for stage in lazily_read_stages)
            or any(stage.op_type != "Shuffle" for stage in self._random_stages)
            or any(
                op.startswith((*_RANDOM_STAGES, "AssignVariable")) for op in self._graph_op_types
            )
        )

    def has_shared_shuffle(self, other: "TFDataPipeline") -> bool:
        """Returns whether `other` shares a random stage, so that reading either advances both."""
        random_dataset_ids = {id(stage.dataset) for stage in self._random_stages}
        return any(id(stage.dataset) in random_dataset_ids for stage in other.stages)

    def get_skipper(self, dataset: Any) -> BatchSkipper | None:
        """Returns a skipper for `dataset`, which is this pipeline as Keras reads it.

        The result is None unless skipping is exact and faster than reading.
        """
        return self.default_skipper if dataset is self.dataset else self._build_skipper(dataset)

    @functools.cached_property
    def default_skipper(self) -> BatchSkipper | None:
        """Returns the skipper for the original dataset, cached to survive a worker failure."""
        return self._build_skipper(self.dataset)

    def _build_skipper(self, dataset: Any) -> BatchSkipper | None:
        """Returns a new skipper for `dataset`, or None if skipping is inexact or too costly."""
        is_remote = remote.is_remote_tensor(tf.data.experimental.to_variant(dataset))
        if (
            self.has_python_ops
            # TensorFlow copies in-memory tensors for each pipeline.
            or self._estimate_size_bytes() > MAX_COPIED_BYTES
            or any(stage.op_type != "Shuffle" for stage in self._random_stages)
            or (self.is_shuffled and not (self.is_unseeded or self.shuffle_counters))
            or (is_remote and self._used_variables)
            # A variable other than a seed may be a setting that a callback changes.
            or not all(
                variable.dtype.is_integer and tuple(variable.shape) == (2,)
                for variable in self._used_variables
            )
        ):
            return None
        skipper = BatchSkipper(dataset)
        return (
            None
            if skipper.has_undeferred_decoding or (is_remote and skipper.has_captured_inputs)
            else skipper
        )

    def _estimate_size_bytes(self) -> int:
        """Returns the total size of the tensors in the stages, assuming 64 bytes per string."""
        return sum(
            tensor.shape.num_elements() * (64 if tensor.dtype == tf.string else tensor.dtype.size)
            for stage in self.stages
            for tensor in stage.tensors
        )

    @property
    def shuffle_counters(self) -> list[shuffle_state.ShuffleCounter]:
        """Returns one counter for each seeded shuffle that reshuffles on each iteration."""
        if not self.is_shuffled or self.is_unseeded:
            return []
        reshuffling_stages = [
            stage
            for stage in self._random_stages
            if stage.parameters.get("reshuffle_each_iteration") == [True]
        ]
        buffer_slot_count = sum(stage.parameters["buffer_size"][0] for stage in reshuffling_stages)
        # Serializing the graph makes three copies of the data, and an iterator allocates buffers.
        is_cheaper_than_graph = 3 * self._estimate_size_bytes() > max(
            shuffle_state.SMALL_GRAPH_BYTES, buffer_slot_count * shuffle_state.BUFFER_SLOT_BYTES
        )
        if is_cheaper_than_graph and datasets.is_local_and_original(self.dataset):
            return shuffle_state.make_counters_from_shuffles(
                [stage.dataset for stage in reshuffling_stages]
            )
        return shuffle_state.make_counters_from_graph(self.dataset)
