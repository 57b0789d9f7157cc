"""Supports batches that do not divide evenly across devices, such as the last of an epoch."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from keras.src.backend.jax import distribution_lib
from keras.src.backend.jax.trainer import JAXEpochIterator

from tpukit.console import log_warning


@functools.cache
def enable_partial_batches() -> None:
    """Makes Keras replicate a batch on every device if the batch cannot be sharded evenly.

    Padding the batch instead would change batch normalization and the loss.
    """
    original_distribute = distribution_lib.distribute_data_input
    original_get_iterator = JAXEpochIterator._get_iterator

    def distribute_batch(batch: Any, layout: Any, *args: Any, **kwargs: Any) -> Any:
        sharding = getattr(layout, "backend_layout", layout)
        # Multi-host shardings are excluded, because each host holds a different batch.
        if batch is not None and sharding.is_fully_addressable:
            try:
                sharding.shard_shape(batch.shape)
            except ValueError:
                layout = jax.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
        return original_distribute(batch, layout, *args, **kwargs)

    def get_checked_iterator(epoch_iterator: Any) -> Iterator[Any]:
        shardings = vars(epoch_iterator).setdefault("_tpukit_first_shardings", [])
        check_batch = functools.partial(_warn_if_always_replicated, shardings)
        return map(check_batch, original_get_iterator(epoch_iterator))

    distribution_lib.distribute_data_input = distribute_batch
    JAXEpochIterator._get_iterator = get_checked_iterator


def _warn_if_always_replicated(first_shardings: list[Any], batch: Any) -> Any:
    """Returns `batch`, and warns if the first two batches of its input were both replicated.

    `first_shardings` collects the shardings of those two batches. One short batch per epoch is
    harmless, and causes no warning.
    """
    if len(first_shardings) < 2 and (leaves := jax.tree.leaves(batch)):
        first_shardings.append(sharding := getattr(leaves[0], "sharding", None))
        specs = [getattr(first_sharding, "spec", None) for first_sharding in first_shardings]
        if sharding and specs == [jax.sharding.PartitionSpec()] * 2 and sharding.num_devices > 1:
            log_warning(
                f"The batches do not divide evenly across {sharding.num_devices} devices, so each "
                "device computes every batch in full. The result is exact, but no faster than on "
                f"one device. Make batch_size a multiple of {sharding.num_devices}."
            )
    return batch
