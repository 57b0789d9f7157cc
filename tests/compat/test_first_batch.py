"""Tests that the batch which Keras reads before training is part of a run's fingerprint."""

import numpy as np
import pytest

from tests.support.training import X, Y, build_linear_model, find_start_batch, requires_keras3

pytestmark = [pytest.mark.keras, pytest.mark.core, requires_keras3]


def test_generator_adapter_keeps_its_first_batches():
    from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter

    assert GeneratorDataAdapter(iter([(X,), (X,)]))._first_batches[0][0] is X


def generate_batches(scales, rng):
    for scale in scales:
        yield X[:8] * scale + (rng.normal() if rng else 0), Y[:8]


def find_start(scale, rng=None):
    """Returns where a run starts whose `scale` is in an iterator, which no graph can read."""
    fit_kwargs = {"x": generate_batches(iter([scale] * 20), rng), "steps_per_epoch": 4}
    return find_start_batch(lambda: (build_linear_model(), fit_kwargs | {"shuffle": False}))


def test_other_first_batch_is_another_run():
    assert [find_start(scale) for scale in (1, 2, 2)] == [(0, 0), (0, 0), (1, 1)]


def test_sampled_first_batch_keeps_the_run_but_an_added_rng_does_not():
    rngs = None, np.random.default_rng(), np.random.default_rng()
    assert [find_start(1, rng) for rng in rngs] == [(0, 0), (0, 0), (1, 1)]
