"""Contract tests for how Keras enqueuers create a pool and submit batches to it."""

import multiprocessing
from types import ModuleType, SimpleNamespace

import pytest

from tests.support.training import IS_LEGACY_KERAS, PyDataset, X, Y, build_linear_model
from tpukit.compat.keras import worker_pools

pytestmark = [pytest.mark.keras, pytest.mark.core]

if IS_LEGACY_KERAS:
    from tf_keras.src.utils import data_utils as enqueuer_module
else:
    from keras.src.trainers.data_adapters import py_dataset_adapter as enqueuer_module


class ThreeBatchDataset(PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[:8], Y[:8]


def test_only_a_process_pool_is_a_method_of_a_multiprocessing_context():
    context = enqueuer_module.get_pool_class(True).__self__
    assert isinstance(context, multiprocessing.context.BaseContext)
    assert not hasattr(enqueuer_module.get_pool_class(False), "__self__")


@pytest.mark.parametrize("use_multiprocessing", [False, True])
def test_each_batch_is_requested_from_the_pool_in_order(use_multiprocessing):
    options = {"workers": 2, "use_multiprocessing": use_multiprocessing}
    dataset = ThreeBatchDataset() if IS_LEGACY_KERAS else ThreeBatchDataset(**options)
    model, indices, get_pool_class = build_linear_model(), [], enqueuer_module.get_pool_class
    model.test_on_batch(X[:8], Y[:8])

    def record_index(index, submit):
        assert dataset in enqueuer_module._SHARED_SEQUENCES.values()
        indices.append(index)
        return SimpleNamespace(get=lambda: dataset[index])

    with (
        worker_pools.replace_pools(enqueuer_module),
        worker_pools.intercept_loads(dataset, record_index),
    ):
        model.evaluate(dataset, verbose=0, **options if IS_LEGACY_KERAS else {})
    assert indices[:3] == [0, 1, 2]
    assert enqueuer_module.get_pool_class is get_pool_class


def test_overlapping_contexts_keep_the_pools_replaced_until_the_last_one_ends():
    module = ModuleType("enqueuers")
    module.get_pool_class = original = lambda use_multiprocessing: None
    first, second = (worker_pools.replace_pools(module) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert module.get_pool_class is not original
    assert module.get_pool_class is original
