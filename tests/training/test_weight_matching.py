"""Tests that `restore` gives each layer its own weights, however the model was written."""

import os

import numpy as np
import pytest

import tpukit
from tests.support.process import ROOT
from tests.support.training import (
    IS_LEGACY_KERAS,
    X,
    compile_model,
    keras,
    mark_slow_except,
    requires_keras3,
    reset_process_state,
)
from tpukit.errors import RunMismatchError

pytestmark = [pytest.mark.keras, pytest.mark.core]


def make_dense(name=None):
    return keras.layers.Dense(4, "tanh", name=name)


class Chain(keras.Model):
    """Assigns `attributes` in their order, and calls the layers that `get_layers` selects."""

    def __init__(self, get_layers, **attributes):
        super().__init__()
        self.get_layers = get_layers
        for name, value in attributes.items():
            setattr(self, name, value)
        self(X)

    def call(self, inputs):
        for layer in self.get_layers(self):
            inputs = layer(inputs)
        return inputs


def build_attributes(*attributes, call_order="ab", names=(None, None)):
    layers = dict(zip(attributes, map(make_dense, names), strict=True))
    return Chain(lambda model: [getattr(model, name) for name in call_order], **layers)


def build_dict(*keys):
    layers = {key: make_dense() for key in keys}
    return Chain(lambda model: [model.blocks["a"], model.blocks["b"]], blocks=layers)


def build_list(attribute):
    layers = {attribute: [make_dense(), make_dense()], "head": make_dense()}
    return Chain(lambda model: [*getattr(model, attribute), model.head], **layers)


def build_branches(*names):
    inputs = keras.Input((4,))
    first, second = (make_dense(name)(inputs) for name in names)
    scaled = [first * 2, second * 1] if names[0] == "a" else [first * 1, second * 2]
    return keras.Model(inputs, keras.layers.Add()(scaled))


def build_sequential(*names):
    return keras.Sequential([keras.Input((4,)), *map(make_dense, names)])


def wrap_model(model):
    return Chain(lambda wrapper: [wrapper.inner], inner=model)


def train_model(model):
    compile_model(model).fit(X, X, verbose=0, callbacks=[tpukit.SafeCheckpoint("run")])
    return model


EQUIVALENT_MODELS = {
    "attribute order": lambda: (build_attributes("a", "b"), build_attributes("b", "a")),
    "dict order": lambda: (build_dict("a", "b"), build_dict("b", "a")),
    "named branches": lambda: (build_branches("a", "b"), build_branches("b", "a")),
    "renamed list": lambda: (build_list("blocks"), build_list("stages")),
    "renamed layers": lambda: (build_sequential("a", "b"), build_sequential("c", "d")),
    "wrapper": lambda: (wrap_model(build_attributes("a", "b")), build_attributes("b", "a")),
    "renamed attributes of named layers": lambda: (
        build_attributes("a", "b", names="xy"),
        build_attributes("c", "d", call_order="dc", names="yx"),
    ),
}
CONFLICTING_MODELS = {
    "'x' was model.a, and now is model.b": lambda: (
        build_attributes("a", "b", names="xy"),
        build_attributes("a", "b", names="yx"),
    ),
    "'a' has another order": lambda: (build_sequential("a", "b"), build_sequential("b", "a")),
    "'b' has another order": lambda: (build_branches("a", "b"), build_branches("b", "c")),
    "had a, b, and now has c, d": lambda: (
        build_attributes("a", "b"),
        build_attributes("c", "d", call_order="dc"),
    ),
}


@pytest.mark.parametrize(
    "edit", mark_slow_except(EQUIVALENT_MODELS, "attribute order", "named branches")
)
def test_equivalent_model_predicts_as_the_trained_one(edit):
    trained_model, model = EQUIVALENT_MODELS[edit]()
    train_model(trained_model)
    tpukit.restore(model, "run")
    np.testing.assert_allclose(model(X), trained_model(X), atol=1e-6)


@pytest.mark.parametrize("message", mark_slow_except(CONFLICTING_MODELS, "'a' has another order"))
def test_conflict_is_refused_before_any_assignment(message):
    trained_model, model = CONFLICTING_MODELS[message]()
    train_model(trained_model)
    initial_weights = model.get_weights()
    with pytest.raises(RunMismatchError, match=message):
        tpukit.restore(model, "run")
    np.testing.assert_equal(model.get_weights(), initial_weights)


@pytest.mark.slow
def test_optimizer_state_is_not_assigned_to_reordered_weights(read_stderr):
    train_model(build_attributes("a", "b"))
    tpukit.restore(model := compile_model(build_attributes("b", "a")), "run")
    assert int(model.optimizer.iterations.numpy()) == 0
    assert "optimizer is not restored" in read_stderr()


@requires_keras3
@pytest.mark.slow
def test_fork_refuses_reordered_layers():
    def train_with_order(*attributes):
        checkpoint = tpukit.SafeCheckpoint(name="job", resume="latest")
        compile_model(build_attributes(*attributes)).fit(X, X, verbose=0, callbacks=[checkpoint])

    train_with_order("a", "b")
    reset_process_state()
    with pytest.raises(RunMismatchError, match="another order"):
        train_with_order("b", "a")


@pytest.mark.skipif(not IS_LEGACY_KERAS, reason="Keras 3 doesn't track a tf.Module")
def test_reordered_modules_are_refused():
    import tensorflow as tf

    def build_modules(*attributes):
        modules = {name: tf.Module() for name in attributes}
        for module in modules.values():
            module.dense = make_dense()
        return Chain(lambda model: [model.a.dense, model.b.dense], **modules)

    trained_model = train_model(build_modules("a", "b"))
    tpukit.restore(model := build_modules("a", "b"), "run")
    np.testing.assert_array_equal(model(X), trained_model(X))
    with pytest.raises(RunMismatchError, match="another order"):
        tpukit.restore(build_modules("b", "a"), "run")


def test_resume_without_trace_refuses_layers_that_it_would_swap():
    def train_with_order(*attributes):
        reset_process_state()
        model = compile_model(build_attributes(*attributes), run_eagerly=True)
        model.fit(X, X, verbose=0, callbacks=[tpukit.SafeCheckpoint("run")])
        return model

    trained_model = train_with_order("a", "b")
    with pytest.raises(RunMismatchError, match="another order"):
        train_with_order("b", "a")
    tpukit.restore(model := build_attributes("b", "a"), "run")
    np.testing.assert_allclose(model(X), trained_model(X), atol=1e-6)


def test_run_without_weight_tree_is_matched_by_index_unless_names_conflict(working_directory):
    trained_model = train_model(build_attributes("a", "b", names="xy"))
    os.remove(*working_directory.glob("run/*/model.json"))
    tpukit.restore(model := build_attributes("a", "b", names="xy"), "run")
    np.testing.assert_equal(model.get_weights(), trained_model.get_weights())
    with pytest.raises(RunMismatchError, match="another order"):
        tpukit.restore(build_attributes("b", "a", names="yx"), "run")


@requires_keras3
@pytest.mark.slow
def test_resume_with_renamed_attributes_updates_the_weight_tree():
    for attributes in "ab", "cd":
        reset_process_state()
        keras.utils.set_random_seed(0)
        trained_model = train_model(build_attributes(*attributes, call_order=attributes))
    assert len(tpukit.list_runs("run")) == 1
    tpukit.restore(model := build_attributes("d", "c", call_order="cd"), "run")
    np.testing.assert_allclose(model(X), trained_model(X), atol=1e-6)


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_restore_reads_every_stored_format(format_version):
    directory = ROOT / f"tests/fixtures/format-{format_version}/sample-jobs/fit"
    layers = keras.layers.Dense(512), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((512,)), *layers])
    assert tpukit.restore(model, directory).step == 10
    np.testing.assert_array_equal(model.get_weights()[0], np.float32(1 / 512))
