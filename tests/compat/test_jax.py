"""Tests the private JAX names that the compilation cache and partial batches use."""

import inspect

import pytest

from tests.support.training import requires_jax_backend

pytestmark = [pytest.mark.keras, pytest.mark.core, requires_jax_backend]


def test_jax_reads_and_writes_through_result_of_get_file_cache(monkeypatch):
    from types import SimpleNamespace

    import jax
    from jax._src import compilation_cache

    requested_keys, programs = [], {}
    cache = SimpleNamespace(get=requested_keys.append, put=programs.__setitem__, _path="unused")
    monkeypatch.setattr(compilation_cache, "get_file_cache", lambda path: (cache, path))
    compilation_cache.reset_cache()
    try:
        jax.jit(lambda x: x * 27.5)(1.0)
    finally:
        compilation_cache.reset_cache()
    assert requested_keys == list(programs) != []


def test_jax_epoch_iterator_creates_its_iterator_without_arguments():
    from keras.src.backend.jax.trainer import JAXEpochIterator

    assert len(inspect.signature(JAXEpochIterator._get_iterator).parameters) == 1
