"""Reads and sets how many permutations each shuffle of a dataset has generated.

Every new iterator takes the next permutation, and TensorFlow has no API for that count. However,
the state of a new iterator saves and restores the count of the shuffle's seed generator, and a
tiny dataset can share that generator.
"""

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tpukit.compat.tf import datasets

MAX_SHUFFLE_COUNT = 20_000
BUFFER_SLOT_BYTES, SMALL_GRAPH_BYTES = 600, 32 << 20

# The second key has the value zero in the state of a new iterator, so swapping the two keys resets
# the count to zero.
_SAMPLE_COUNT_KEYS = b"epoch_num_random_samples", b"num_random_samples"


class ShuffleCounter:
    """Reads and sets the permutation count of the shuffle that is the last stage of `dataset`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @classmethod
    def from_seed_generator(cls, seed_generator: Any) -> "ShuffleCounter":
        """Returns a counter on a tiny dataset that shares `seed_generator`, a handle proto."""
        template_dataset = tf.data.Dataset.range(1).shuffle(1, seed=1)
        graph_def = datasets.get_graph_def(template_dataset)
        _find_seed_generators(graph_def)[0].CopyFrom(seed_generator)
        return cls(datasets.build_from_graph_def(graph_def, template_dataset))

    def advance_seed_generator(self) -> bytes:
        """Creates an iterator, which increments the count, and returns its serialized state."""
        with tf.device(datasets.get_device(self._dataset)):
            iterator = iter(self._dataset)
            state = tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource)
            return tf.io.serialize_tensor(state).numpy()

    def set_count(self, count: int, iterator_state: bytes = b"") -> None:
        """Sets the permutation count to `count`.

        `iterator_state` is any result of `advance_seed_generator`, and defaults to a new one.
        """
        reset_state = (iterator_state or self.advance_seed_generator()).replace(
            b"@@".join(_SAMPLE_COUNT_KEYS), b"@@".join(_SAMPLE_COUNT_KEYS[::-1])
        )
        with tf.device(datasets.get_device(self._dataset)):
            iterator = iter(self._dataset)
            tf.raw_ops.DeserializeIterator(
                resource_handle=iterator._iterator_resource,
                serialized=tf.io.parse_tensor(reset_state, tf.variant),
            )
            for _ in range(count):
                iter(self._dataset)

    def get_count(self) -> int:
        """Returns the permutation count, capped at `MAX_SHUFFLE_COUNT`.

        The method records the next iterator state, replays the generator from zero until that
        state recurs, and then restores the count.
        """
        next_state = self.advance_seed_generator()
        self.set_count(0, next_state)
        count = next(
            (i for i in range(MAX_SHUFFLE_COUNT) if self.advance_seed_generator() == next_state),
            MAX_SHUFFLE_COUNT,
        )
        self.set_count(count, next_state)
        return count


def _iterate_shuffle_inputs(graph_def: Any, reshuffled_only: bool = True) -> Iterator[list[Any]]:
    """Yields the `[seed, seed2, seed_generator]` tensor protos of each shuffle in `graph_def`."""
    nodes_by_name = {node.name: node for node in graph_def.node}
    for node in graph_def.node:
        if node.op != "ShuffleDatasetV3":
            continue
        if node.attr["reshuffle_each_iteration"].b or not reshuffled_only:
            yield [nodes_by_name[name].attr["value"].tensor for name in node.input[2:5]]


def _find_seed_generators(graph_def: Any) -> list[Any]:
    """Returns the handle proto of the seed generator of each reshuffling stage in `graph_def`."""
    return [seed_generator for _, _, seed_generator in _iterate_shuffle_inputs(graph_def)]


def replace_seed_generators(graph_defs: list[Any]) -> list[Any]:
    """Points `graph_defs` at new seed generators, and returns the datasets that keep those alive.

    Shuffles that shared a generator still share one. Otherwise each use of one shuffle, as in a
    split into training and validation data, would create its own generator.
    """
    shuffles = [inputs for graph_def in graph_defs for inputs in _iterate_shuffle_inputs(graph_def)]
    old_handles = [seed_generator.SerializeToString() for _, _, seed_generator in shuffles]
    owners_by_old_handle = {
        old_handle: _apply_shuffle_op(
            tf.data.Dataset.range(1),
            buffer_size=1,
            seed=tf.make_ndarray(seed),
            seed2=tf.make_ndarray(seed2),
            seed_generator=tf.raw_ops.DummySeedGenerator(),  # The op creates a new one.
        )
        for old_handle, (seed, seed2, _) in dict(zip(old_handles, shuffles, strict=True)).items()
    }
    new_handles = [
        _find_seed_generators(datasets.get_graph_def(owners_by_old_handle[old_handle]))[0]
        for old_handle in old_handles
    ]
    # The edits follow the last remote op. If the worker were lost between two of them, the next
    # recovery would no longer see which shuffles share a generator.
    for (_, _, seed_generator), new_handle in zip(shuffles, new_handles, strict=True):
        seed_generator.CopyFrom(new_handle)
    return list(owners_by_old_handle.values())


def _apply_shuffle_op(source: Any, **op_inputs: Any) -> Any:
    """Shuffles `source` with the raw op, whose `op_inputs` can include a seed generator."""
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=source._variant_tensor, **op_inputs, **source._flat_structure
    )
    dataset = tf.data.experimental.from_variant(variant, source.element_spec)
    dataset._tpukit_source = source  # Keeps the functions of `source` alive.
    return dataset


def shuffle_with_shared_seeds(shuffle_dataset: Any, source: Any) -> Any:
    """Shuffles `source` with the parameters and the seed generator of `shuffle_dataset`.

    Each new iterator of either dataset takes the next permutation.
    """
    *_, (_, _, seed_generator) = _iterate_shuffle_inputs(
        datasets.get_graph_def(shuffle_dataset), reshuffled_only=False
    )
    return _apply_shuffle_op(
        source,
        buffer_size=shuffle_dataset._buffer_size,
        seed=shuffle_dataset._seed,
        seed2=shuffle_dataset._seed2,
        seed_generator=tf.io.parse_tensor(seed_generator.SerializeToString(), tf.resource),
        reshuffle_each_iteration=shuffle_dataset._reshuffle_each_iteration,
    )


@functools.cache
def _is_counter_supported() -> bool:
    """Returns whether `ShuffleCounter` works with the installed TensorFlow.

    The check uses a temporary shuffle, because a partial failure would alter the user's shuffle.
    """
    dataset = tf.data.Dataset.range(1).shuffle(1, seed=1)
    counter = ShuffleCounter.from_seed_generator(
        _find_seed_generators(datasets.get_graph_def(dataset))[0]
    )
    first_state = counter.advance_seed_generator()
    counter.set_count(0)
    return counter.advance_seed_generator() == first_state != counter.advance_seed_generator()


def make_counters_from_shuffles(shuffle_datasets: list[Any]) -> list[ShuffleCounter]:
    """Returns counters that iterate `shuffle_datasets`, at `BUFFER_SLOT_BYTES` per buffer slot."""
    return [ShuffleCounter(dataset) for dataset in shuffle_datasets if _is_counter_supported()]


def make_counters_from_graph(dataset: Any) -> list[ShuffleCounter]:
    """Returns counters from the graph of `dataset`, at the cost of three copies of its data."""
    with tf.device(datasets.get_device(dataset)):
        return [
            ShuffleCounter.from_seed_generator(seed_generator)
            for seed_generator in _find_seed_generators(datasets.get_graph_def(dataset))
            if _is_counter_supported()
        ]
