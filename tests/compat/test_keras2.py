"""Contract tests for the internals of the `fit` of tf_keras."""

import inspect
import random

import numpy as np
import pytest

from tests.support.training import IS_LEGACY_KERAS, X, Y, compile_model, keras
from tpukit.compat import compile_state, layer_members, models

pytestmark = [
    pytest.mark.keras,
    pytest.mark.core,
    pytest.mark.skipif(not IS_LEGACY_KERAS, reason="for tf_keras"),
]


def make_data_handler(model, y=Y):
    from tf_keras.src.engine import data_adapter

    steps_per_execution = model._steps_per_execution
    return data_adapter.get_data_handler(
        x=X, y=y, model=model, steps_per_execution=steps_per_execution
    )


def test_data_handler_exposes_dataset_and_initial_counters():
    data_handler = make_data_handler(model := compile_model())
    assert (int(model._steps_per_execution), data_handler._adapter.should_recreate_iterator()) == (
        1,
        False,
    )
    assert data_handler._dataset.element_spec[0].shape[1:] == (4,)
    counters = model._maybe_load_initial_counters_from_ckpt(2, 3)
    assert (counters, data_handler._initial_epoch, data_handler._initial_step) == ((3, 0), 0, 0)


def test_evaluate_reads_the_cached_handler():
    model = compile_model()
    expected = model.evaluate(X, -Y, verbose=0)
    model._eval_data_handler = make_data_handler(model, -Y)
    assert model.evaluate(X, Y, verbose=0, _use_cached_eval_dataset=True) == expected


def test_epoch_logs_are_metric_results_as_python_numbers():
    from tf_keras.src.utils.tf_utils import sync_to_numpy_or_python_type

    model = compile_model()
    logs = model.train_on_batch(X, Y, reset_metrics=False, return_dict=True)
    assert model._validate_and_get_metrics_result({"loss": 0, "mae": 0}) == logs
    assert type(sync_to_numpy_or_python_type(model.get_metrics_result())["loss"]) is float


def test_features_omitted_from_tpukit_loop_are_disabled_by_default():
    model = compile_model()
    assert (model._pss_evaluation_shards, model._steps_per_execution_tuner) == (0, None)
    assert model._disallow_exact_eval_with_add_metrics() is None
    assert "_pss_evaluation_shards" in inspect.unwrap(keras.Model.fit).__code__.co_names


def test_global_generator_is_seeded_and_dropout_increments_its_seed():
    from tf_keras.src import backend

    keras.utils.set_random_seed(1)
    assert backend._SEED_GENERATOR.generator.getstate() == random.Random(1).getstate()
    layer = keras.layers.Dropout(0.5, seed=7)
    layer(X, training=True)
    [generator] = [
        component
        for component in models.find_components(layer)
        if models.is_framework_instance(component, "RandomGenerator")
    ]
    assert generator._seed == 8


def test_model_exposes_weights_dtype_and_input_spec():
    model = compile_model()
    dense, batch_norm = model.layers[:2]
    assert dense._trainable_weights == layer_members.get_direct_weights(dense) == dense.weights
    assert (len(batch_norm._non_trainable_weights), dense._dtype) == (2, "float32")
    assert model._is_compiled
    assert model._nested_inputs is models.get_input_spec(model)
    assert tuple(model._saved_model_inputs_spec.shape) == (None, 4)
    assert "loss" not in model._self_unconditional_dependency_names


def test_optimizers_expose_decay_exclusions_and_learning_rate():
    optimizer, legacy_optimizer = keras.optimizers.AdamW(), keras.optimizers.legacy.SGD(0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    assert (
        optimizer._exclude_from_weight_decay_names
        == compile_state.get_weight_decay_exclusions(optimizer, [])[1]
        == ["bias"]
    )
    assert (
        models.is_framework_instance(optimizer, "_BaseOptimizer"),
        legacy_optimizer._hyper["learning_rate"],
    ) == (
        True,
        0.5,
    )
    optimizer.build(compile_model().trainable_weights)
    assert optimizer._built
    assert np.array(compile_state.get_learning_rate(optimizer)) == np.float32(0.001)
