"""Contract tests for the internals of the `fit` of Keras 3."""

import sys

import numpy as np
import pytest

from tests.support.training import (
    ARRAY_FIT_KWARGS,
    IS_JAX_BACKEND,
    CrashAtBatch,
    X,
    Y,
    compile_model,
    keras,
    requires_jax_backend,
    requires_keras3,
    requires_tensorflow,
    requires_tf_backend,
    run_training,
)
from tpukit.compat import models, runtime
from tpukit.compat.keras import fit_interception

pytestmark = [pytest.mark.keras, pytest.mark.core, requires_keras3]


def run_inside_fit(action, model=None, **kwargs):
    """Calls `action(fit)` from `on_train_begin`, then aborts `fit` before the first step."""

    class ActionCallback(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            action(fit_interception.find_current_fit(self))
            raise InterruptedError

    with pytest.raises(InterruptedError):
        (model or compile_model()).fit(
            **kwargs or ARRAY_FIT_KWARGS, verbose=0, callbacks=[ActionCallback()]
        )


def test_global_state_holds_seed_and_seed_generator():
    from keras.src.backend.common import global_state
    from keras.src.random import seed_generator

    assert runtime.get_global_seed() is None
    keras.utils.set_random_seed(3)
    assert (runtime.get_global_seed(), runtime.get_worker_addresses()) == (3, [])
    assert sys.modules["keras.src.backend.common.global_state"] is global_state
    generator = seed_generator.global_seed_generator()
    assert generator is global_state.get_global_attribute("global_seed_generator")
    initial_state = np.array(generator.state)
    keras.random.normal([1])
    assert not np.array_equal(generator.state, initial_state)


def test_pythonify_logs_returns_python_numbers():
    from keras.src.utils.python_utils import pythonify_logs

    logs = pythonify_logs({"loss": keras.ops.ones(()), "nested": {"mae": np.float32(2)}})
    assert (logs, set(map(type, logs.values()))) == ({"loss": 1, "mae": 2}, {float})


def test_model_exposes_initial_epoch_validation_schedule_and_epoch_logs():
    model = compile_model()
    model._initial_epoch = 2
    assert model.fit(X, Y, epochs=3, verbose=0).epoch == [2]
    assert [model._should_eval(epoch, 2) for epoch in range(3)] == [False, True, False]
    logs = model._get_metrics_result_or_logs({"loss": 0, "mae": 0})
    assert logs == {name: values[-1] for name, values in model.history.history.items()}


def test_iterator_counts_steps_and_is_reused_across_epochs():
    def check_fit(fit):
        keras_iterator = fit.epoch_iterator.keras_iterator
        assert (
            fit.epoch_iterator.adapter_type,
            keras_iterator._num_batches,
            keras_iterator._steps_seen,
        ) == (
            "arrays",
            6,
            0,
        )
        [*_, (_, _, first_iterator)], [(_, _, second_iterator), *_] = (
            list(keras_iterator),
            list(keras_iterator),
        )
        assert (keras_iterator._steps_seen, first_iterator, second_iterator) == (
            4,
            *[keras_iterator._current_iterator] * 2,
        )
        assert keras_iterator._epoch_iterator is not None  # also references the data iterator

    run_inside_fit(check_fit, **ARRAY_FIT_KWARGS, steps_per_epoch=2)


def test_evaluate_reads_the_cached_iterator():
    def check_fit(fit):
        model = fit.model
        expected = model.evaluate(X, -Y, verbose=0)
        fit.make_validation_iterator()
        assert model._eval_epoch_iterator.num_batches == 2
        assert model.evaluate(X, Y, verbose=0, _use_cached_eval_dataset=True) == expected

    run_inside_fit(check_fit, x=X, y=Y, validation_data=(X, -Y))


def test_async_batch_hooks_can_be_flushed_and_disabled():
    callbacks = keras.callbacks.CallbackList([])
    callbacks._async_train, batches = True, []
    record_batch = lambda batch, logs: batches.append(batch)  # noqa: E731
    callbacks.callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=record_batch)]
    callbacks.on_train_begin()
    callbacks.on_train_batch_end(0)
    callbacks._flush_futures()
    callbacks._async_train = callbacks._async_test = False
    callbacks.on_train_batch_end(1)
    callbacks.on_test_batch_end(1)
    assert (batches, callbacks._futures) == ([0, 1], [])
    callbacks.on_train_end()
    assert keras.callbacks.Callback().on_train_batch_end._is_default


@requires_tensorflow
def test_data_adapter_references_user_dataset():
    import tensorflow as tf

    dataset, adapter_datasets = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8), []
    run_inside_fit(
        lambda fit: adapter_datasets.append(
            fit.epoch_iterator.keras_iterator.data_adapter._dataset
        ),
        x=dataset,
    )
    assert adapter_datasets == [dataset]


def test_epoch_iterator_reads_from_get_iterator():
    def check_fit(fit):
        keras_iterator = fit.epoch_iterator.keras_iterator
        assert IS_JAX_BACKEND or "Default" in type(keras_iterator._distribute_strategy).__name__
        keras_iterator._get_iterator = lambda: ["sentinel"]
        assert next(next(iter(keras_iterator))[2]) == "sentinel"

    run_inside_fit(check_fit)


@requires_jax_backend
def test_jax_state_is_held_outside_model_between_steps():
    def check_state():
        assert (model._jax_state_synced, model.trainable_variables[0]._value) == (False, None)
        assert len(model._jax_state["trainable_variables"]) == 6
        completed_checks.append(True)

    model, completed_checks = compile_model(), []
    run_training(lambda: (model, ARRAY_FIT_KWARGS), CrashAtBatch((0, 1), check_state))
    weights, optimizer_values = model._get_jax_state(
        trainable_variables=True, optimizer_variables=True
    )
    assert (completed_checks, weights[0], int(optimizer_values[0])) == (
        [True],
        model.weights[0].value,
        24,
    )


@requires_jax_backend
def test_jax_exposes_distributed_state():
    state = sys.modules["jax._src.distributed"].global_state
    assert (state.client, state.process_id, state.num_processes) == (None, 0, 1)
    keras.ops.ones(1)
    assert sys.modules["jax._src.xla_bridge"].backends_are_initialized()


@requires_tf_backend
def test_tensorflow_model_builds_from_batch_spec():
    import tensorflow as tf

    def check_fit(fit):
        model, keras_iterator = fit.model, fit.epoch_iterator.keras_iterator
        model._maybe_symbolic_build(iterator=keras_iterator)  # only under a strategy
        assert not model.optimizer.built
        spec = keras_iterator._distributed_dataset.element_spec
        model._symbolic_build(data_batch=spec)
        assert (model.optimizer.built, int(model.optimizer.iterations)) == (True, 0)
        batch = tf.experimental.Optional.empty(None), 2
        assert model._autoconvert_optionals(lambda data: data)(batch) == (None, 2)

    run_inside_fit(check_fit)


@requires_jax_backend
def test_every_batch_passes_through_distribute_data_input(monkeypatch):
    from keras.src.backend.jax import distribution_lib

    batch_sizes, distribute = [], distribution_lib.distribute_data_input

    def record_batch_size(batch, *args, **kwargs):
        return batch_sizes.append(len(batch)) or distribute(batch, *args, **kwargs)

    monkeypatch.setattr(distribution_lib, "distribute_data_input", record_batch_size)
    with keras.distribution.DataParallel().scope():
        keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]).predict(X, 40, verbose=0)
    assert set(batch_sizes) == {40, 4}


def test_quantized_layer_resolves_its_policy_from_policy_map():
    policies = keras.dtype_policies.DTypePolicyMap()
    policies["inner"] = keras.dtype_policies.get("int8_from_float32")
    (layer := keras.layers.Dense(2, name="inner", dtype=policies)).build((None, 2))
    models.resolve_dtype_policy_map(layer)
    assert layer._dtype_policy.quantization_mode == layer.dtype_policy.quantization_mode == "int8"
