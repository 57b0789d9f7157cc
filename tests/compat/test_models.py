"""Contract tests for the attributes that tpukit reads from models, optimizers and callbacks."""

import numpy as np
import pytest

from tests.support.training import (
    IS_LEGACY_KERAS,
    X,
    Y,
    compile_model,
    keras,
    requires_keras3,
    requires_tf_backend,
)
from tpukit.compat import compile_state, layer_members, models
from tpukit.compat.keras import callbacks

pytestmark = [pytest.mark.keras, pytest.mark.core]


def test_model_exposes_components_and_build_state():
    model = compile_model(loss_weights=[2.0])
    assert not models.is_built(model)
    model.train_on_batch(X, X[:, :1])
    assert models.is_built(model)
    assert {id(variable) for variable in model.variables} <= set(
        map(id, models.find_components(model))
    )
    [step_counter] = compile_state.get_step_counters(model.optimizer)
    assert (step_counter is model.optimizer._iterations, int(np.array(step_counter))) == (True, 1)
    assert compile_state.get_learning_rate(model.optimizer) is model.optimizer._learning_rate
    assert tuple(models.get_input_spec(model).shape) == (None, 4)
    assert set(model.layers) <= set(model._flatten_layers())


def test_loss_and_metrics_match_compile_arguments():
    model = compile_model(loss_weights=[2.0], weighted_metrics=["mse"])
    loss = model.compiled_loss if IS_LEGACY_KERAS else model._compile_loss
    metrics = model.compiled_metrics if IS_LEGACY_KERAS else model._compile_metrics
    assert (
        compile_state.get_loss_and_weights(model)
        == ("mse", loss._user_loss_weights)
        == ("mse", [2.0])
    )
    user_metrics = [*metrics._user_metrics, *metrics._user_weighted_metrics]
    assert compile_state.get_compile_metrics(model) == user_metrics == ["mae", "mse"]


def test_graph_nodes_are_iterated_in_call_order():
    sequential = compile_model()
    model = keras.Model(sequential.inputs, sequential.outputs)
    assert [node[0] for node in layer_members.iterate_graph_nodes(model)][1:] == sequential.layers
    assert len(model._nodes_by_depth) == 5


def test_layer_members_exclude_the_lists_in_creation_order():
    layer = keras.layers.Layer()
    layer.second, layer.first = keras.layers.Dense(1), keras.layers.Dense(1)
    layer.scale = layer.add_weight(name="scale", shape=())
    names = ["_self_tracked_trackables", "_self_unconditional_checkpoint_dependencies"]
    assert vars(layer).keys() >= set(names if IS_LEGACY_KERAS else ["_layers"])
    members = [(name, value) for name, value in layer_members.list_layer_members(layer) if name]
    holders = [name for name, value in members if models.find_components(value)]
    assert holders == ["first", "scale", "second"]


def test_weight_decay_exclusions_are_reported_by_index_and_name():
    weights, optimizer = compile_model().trainable_weights, keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay([weights[1]], ["gamma"])
    assert list(optimizer._exclude_from_weight_decay) == [optimizer._var_key(weights[1])]
    assert IS_LEGACY_KERAS or optimizer._exclude_from_weight_decay_pattern.search("norm/gamma")
    assert compile_state.get_weight_decay_exclusions(optimizer, weights) == ([1], ["gamma"])


@requires_keras3
def test_keras3_exposes_build_shapes_weights_and_seeds():
    model = compile_model(metrics=[keras.metrics.AUC(name="area")])
    dense, batch_norm = model.layers[:2]
    assert model._functional._inputs_struct is not None
    assert dense._build_shapes_dict == {"input_shape": (None, 4)}
    assert list(map(id, dense._trainable_variables)) == list(
        map(id, layer_members.get_direct_weights(dense))
    )
    assert len(batch_norm._non_trainable_variables) == 2
    assert id(dense.kernel) in dense._tracker.stored_ids["trainable_variables"]
    assert layer_members.find_initializer(dense, dense.weights[0]) is dense.kernel_initializer
    initializer = keras.initializers.RandomNormal()
    assert (
        initializer._init_seed,
        layer_members.get_normalized_attributes(initializer)["seed"],
    ) == (
        None,
        None,
    )
    assert (keras.metrics.AUC()._direction, callbacks.get_metric_direction(model, "area")) == (
        "up",
        "up",
    )


def test_builtin_callbacks_expose_counters_and_model():
    model, checkpoint = compile_model(), keras.callbacks.ModelCheckpoint("a.keras", save_freq=100)
    model.fit(X, Y, batch_size=8, verbose=0, callbacks=[checkpoint])
    assert (checkpoint._batches_seen_since_last_saving, checkpoint._last_batch_seen) == (6, 5)
    assert (
        models.get_callback_model(checkpoint)
        is (checkpoint.model if IS_LEGACY_KERAS else checkpoint._model)
        is model
    )
    assert IS_LEGACY_KERAS or keras.callbacks.SwapEMAWeights()._ema_weights_in_model is False


@requires_tf_backend
def test_interrupted_build_is_reverted():
    model = compile_model()
    initial_count = len(compile_state.get_optimizer_variables(model.optimizer))
    variables = model.optimizer._variables
    assert len(variables._storage) == initial_count

    def build_and_fail():
        with models.revert_failed_build(model):
            model.optimizer.build(model.trainable_variables)
            raise ConnectionError

    with pytest.raises(ConnectionError):
        build_and_fail()
    assert len(compile_state.get_optimizer_variables(model.optimizer)) == initial_count
    model.train_on_batch(X, X[:, :1])
    assert len(compile_state.get_optimizer_variables(model.optimizer)) == initial_count + 12
