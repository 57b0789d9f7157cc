"""Identifies and describes the batch on which a worker crashes repeatedly."""

import dataclasses
import math
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tpukit.training.data.fast_forward import FastForwarder
from tpukit.training.data.position import TrainingPosition, get_random_state
from tpukit.training.loop import TrainingLoop

NEIGHBOR_EXECUTION_COUNT = 4
LIKELY_CAUSES_HINT = (
    "Likely causes: a batch too large for the worker's memory, a new shape that forces a compile, "
    "a corrupt record, an index out of range, or NaN in the data.\n"
    "No data was skipped, and the checkpoints are intact. Fix or remove that data, then run "
    "this again and pass the resume= value that tpukit suggests."
)


def diagnose_batch(
    loop: TrainingLoop, position: TrainingPosition
) -> Iterator[tuple[int, list[str]]]:
    """Reads the input of `loop` up to `position`, and yields a batch index and its description.

    A crash or the end of the data may raise at any point, so each result supersedes the previous
    one, and each batch is described before it runs. The index is zero-based, within the epoch.
    """
    fit, strategy = loop.fit, loop.fit.model.distribute_strategy
    preceding_count = min(NEIGHBOR_EXECUTION_COUNT, position.execution_count)
    start_position = dataclasses.replace(
        position, execution_count=position.execution_count - preceding_count
    )
    random_state = get_random_state(loop.train_input)
    with FastForwarder(
        fit, loop.train_input, loop.validation_input, start_position, random_state, allow_skip=False
    ) as fast_forwarder:
        fast_forwarder.replay_finished_epochs()
        fit.epoch_iterator.begin_epoch(position.epoch)
        executions = fast_forwarder.replay_current_epoch()
    train_step = tf.function(lambda batch: strategy.run(fit.model.train_step, args=(batch,)))
    first_index = position.execution_count * fit.steps_per_execution
    yield first_index, ["The worker crashed while reading this batch, or one just after it."]
    batch_sizes_bytes: list[int] = []
    for execution_index, execution in zip(range(preceding_count + 1), executions, strict=False):
        first_index, _, iterator = execution
        batch_count = fit.epoch_iterator.count_execution_batches(execution)
        for offset in range(batch_count):
            batch = next(iterator)
            arrays = _gather_batch_to_host(strategy, batch)
            if execution_index == preceding_count:
                yield first_index + offset, describe_batch(arrays, batch_sizes_bytes)
                if batch_count > 1:  # Only running each batch separately identifies the cause.
                    train_step(batch)
            batch_sizes_bytes.append(_get_size_bytes(arrays))
        if execution_index == preceding_count and batch_count > 1:
            yield (
                first_index,
                [
                    f"The crash is in one of the {batch_count} steps that start at this batch. "
                    "No single step reproduces it."
                ],
            )
    # The first batch of an epoch has no preceding batch, so compare it with the next one.
    if not preceding_count and batch_count == 1:
        next_size_bytes = _get_size_bytes(_gather_batch_to_host(strategy, next(iterator)))
        yield first_index, describe_batch(arrays, [next_size_bytes])


def _gather_batch_to_host(strategy: Any, batch: Any) -> list[Any]:
    """Returns the components of `batch` as NumPy arrays, with compatible shards concatenated."""
    arrays: list[Any] = []
    for component in tf.nest.flatten(batch):
        shards = tf.nest.flatten(strategy.experimental_local_results(component))
        shards = [np.asarray(getattr(shard, "values", shard).numpy()) for shard in shards]
        can_concatenate = shards[0].ndim and len({shard.shape[1:] for shard in shards}) == 1
        arrays += [np.concatenate(shards)] if can_concatenate else shards
    return arrays


def _get_size_bytes(arrays: list[Any]) -> int:
    return sum(
        sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes for array in arrays
    )


def describe_batch(arrays: list[Any], neighbor_sizes_bytes: list[int]) -> list[str]:
    """Returns a line for each of `arrays`, and a size comparison with `neighbor_sizes_bytes`."""
    lines = []
    for index, array in enumerate(arrays):
        line = f"tensor {index}: {'string' if array.dtype.hasobject else array.dtype} {array.shape}"
        if array.size and array.dtype.kind in "iufV":
            values = array.astype("float64")
            finite = values[np.isfinite(values)]
            line += f", from {finite.min():g} to {finite.max():g}" if finite.size else ""
            for name, count in ("NaN", np.isnan(values).sum()), ("inf", np.isinf(values).sum()):
                line += f", {count} {name}" if count else ""
        lines.append(line)
    median_bytes = statistics.median(neighbor_sizes_bytes) if neighbor_sizes_bytes else math.nan
    comparison = (
        f", {_get_size_bytes(arrays) / median_bytes:.1f} times the size of neighboring batches"
        if median_bytes > 0
        else ""
    )
    return [*lines, f"{_get_size_bytes(arrays):,} bytes{comparison}"]
