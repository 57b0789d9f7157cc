"""Finds the batch that Keras 3 reads from a generator before it calls any callback."""

from typing import Any

from tpukit.compat.keras.fit import FitAdapter


def find_first_batch(fit: FitAdapter) -> Any:
    """Returns the first training batch, or None if Keras has not kept it, as for a `PyDataset`."""
    adapter = getattr(getattr(fit.epoch_iterator, "keras_iterator", None), "data_adapter", None)
    return getattr(adapter, "_first_batches", [None])[0]
