"""Tests that a model built from a stored config is compared with the model that was trained."""

import numpy as np
import pytest

import tpukit
from tests.support.training import IS_LEGACY_KERAS, X, Y, compile_model, keras, requires_keras3
from tpukit import TpukitError
from tpukit.checkpoint.format import manifest
from tpukit.model_export import model_loading

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]

layers = keras.layers
register = keras.saving.register_keras_serializable("architecture")
cast = keras.backend.cast if IS_LEGACY_KERAS else keras.ops.cast
OFFSET = 0.0


@register
class Block(layers.Layer):
    """Stores its arguments in its config only if `is_complete`."""

    def __init__(self, is_complete=False, arguments=None, **kwargs):
        super().__init__(**kwargs)
        self.stored_config = {"is_complete": True, "arguments": arguments} if is_complete else {}
        arguments = arguments or {}
        self.factor = arguments.get("factor", 1.0)
        self.mode = arguments.get("mode", "add")
        self.table = np.array(arguments.get("table", [0.1, 0.2, 0.3, 0.4]), "float32")
        self.dense = layers.Dense(4, activation=arguments.get("activation"))
        self.dropout = layers.Dropout(arguments.get("rate", 0.1))
        self.call_count = 0

    def build(self, input_shape):
        self.dense.build(input_shape)

    def call(self, inputs, training=None):
        self.call_count += 1
        return (
            self.apply_table(self.dropout(self.dense(inputs), training=training) * self.factor)
            + OFFSET
        )

    def apply_table(self, inputs):
        return inputs + self.table if self.mode == "add" else inputs * self.table

    def get_config(self):
        return {"name": self.name} | self.stored_config


@register
class MonteCarloBlock(layers.Layer):
    """Applies dropout at inference too, and omits all arguments from its config."""

    def __init__(
        self, rate=0.1, dropout_rate=0.1, cast_dtype="float32", inner_dtype="float32", **kwargs
    ):
        super().__init__(**kwargs)
        self.dropout_rate, self.cast_dtype = dropout_rate, cast_dtype
        self.dropout = layers.Dropout(rate)
        self.activation = layers.Activation("tanh", dtype=inner_dtype)

    def call(self, inputs):
        outputs = self.dropout(inputs * (1 - self.dropout_rate), training=True)
        return cast(cast(self.activation(outputs), self.cast_dtype), self.compute_dtype)

    def get_config(self):
        return {"name": self.name}


@register
class Residual(keras.Model):
    def __init__(self, scale=1.0, **kwargs):
        inputs = keras.Input((4,))
        super().__init__(inputs, layers.Dense(1)(inputs * scale), **kwargs)

    def get_config(self):
        return {"name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


def train_model(*model_layers, model=None, callbacks=(), epochs=1):
    model = model or keras.Sequential([keras.Input((4,)), *model_layers, layers.Dense(1)])
    callbacks = [*callbacks, tpukit.SafeCheckpoint("run")]
    compile_model(model).fit(X, Y, epochs=epochs, verbose=0, callbacks=callbacks)
    return model


def assert_verified(model, read_stderr):
    read_stderr()
    np.testing.assert_allclose(model_loading.load_model("run", "latest")(X), model(X), atol=2e-2)
    assert "not verified" not in read_stderr()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"factor": 10.0}, r"\(Block\).factor: found 10.0, now 1.0"),
        ({"mode": "multiply"}, r"\(Block\).mode"),
        ({"table": [0.2, 0.1, 0.3, 0.4]}, r"\(Block\).table"),
        ({"activation": "relu"}, r"\(Dense\).activation"),
    ],
)
def test_argument_missing_from_config_is_named(arguments, message):
    train_model(Block(arguments=arguments))
    with pytest.raises(TpukitError, match=message):
        model_loading.load_model("run", "latest")


def test_edited_global_is_named(monkeypatch):
    train_model(Block())
    monkeypatch.setitem(globals(), "OFFSET", 1.0)
    with pytest.raises(TpukitError, match=r"OFFSET: found 0\.0, now 1\.0"):
        model_loading.load_model("run", "latest")


def test_changed_wiring_is_rejected():
    train_model(model=Residual(scale=3.0))
    with pytest.raises(TpukitError, match="wiring"):
        model_loading.load_model("run", "latest")


@pytest.mark.slow
def test_operations_that_a_config_rebuilds_are_accepted(read_stderr):
    inputs = keras.Input((4,))
    features = layers.Add()([inputs * 2.5, 1 - inputs])[:, :4] + np.arange(4, dtype="float32") / 3
    features = layers.Reshape((2, 2))(Block()(features))
    features = layers.MultiHeadAttention(1, 2)(features, features)
    outputs = Residual()(layers.Flatten()(features))
    assert_verified(train_model(model=keras.Model(inputs, outputs)), read_stderr)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rate": 0.5}, r"\(Dropout\).rate: found 0.5, now 0.1"),
        pytest.param({"dropout_rate": 0.5}, "dropout_rate: found 0.5", marks=pytest.mark.slow),
        pytest.param({"cast_dtype": "int32"}, "cast_dtype", marks=pytest.mark.slow),
        ({"inner_dtype": "float64"}, "dtype: found float64, now float32"),
    ],
)
def test_rate_or_dtype_that_affects_inference_is_named(arguments, message):
    train_model(MonteCarloBlock(**arguments))
    with pytest.raises(TpukitError, match=message):
        model_loading.load_model("run", "latest")


@pytest.mark.slow
def test_dropout_that_a_functional_model_forces_is_compared():
    inputs = keras.Input((4,))
    features = Block(arguments={"rate": 0.5})(inputs, training=True)
    train_model(model=keras.Model(inputs, layers.Dense(1)(features)))
    with pytest.raises(TpukitError, match=r"\(Dropout\).rate"):
        model_loading.load_model("run", "latest")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change_block", "message"),
    [
        (lambda block: setattr(block, "table", block.table * 2), r"\.table"),
        (lambda block: block.table.fill(2), r"\.table"),
        (lambda block: setattr(block.dense, "activation", keras.activations.tanh), "activation"),
    ],
)
def test_array_or_function_changed_by_callback_is_named(change_block, message):
    block = Block()
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: change_block(block))
    train_model(block, callbacks=[callback], epochs=2)
    with pytest.raises(TpukitError, match=message):
        model_loading.load_model("run", "latest")


@register
class Switch(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.settings = {"factor": 1.0}
        self.activation = layers.Activation("relu")

    def call(self, inputs):
        return self.activation(inputs) * self.settings["factor"] + sum(self.settings.values())


@pytest.mark.parametrize(
    ("change_switch", "message"),
    [
        (lambda switch: vars(switch).update(activation=layers.Activation("tanh")), "activation"),
        (lambda switch: switch.settings.update({"offset": 2.0}), "settings"),
    ],
    ids=["layer", "dict"],
)
def test_layer_or_dict_changed_by_callback_is_named(change_switch, message):
    switch = Switch()
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: change_switch(switch))
    train_model(switch, callbacks=[callback], epochs=2)
    with pytest.raises(TpukitError, match=message):
        model_loading.load_model("run", "latest")


def test_attribute_changed_by_callback_is_named():
    block = Block()
    anneal = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: setattr(block, "factor", epoch + 1.0)
    )
    train_model(block, callbacks=[anneal], epochs=2)
    with pytest.raises(TpukitError, match=r"factor: found 2\.0, now 1\.0"):
        model_loading.load_model("run", "latest")


def test_complete_config_and_training_only_arguments_are_accepted(read_stderr, working_directory):
    arguments = {"factor": 2.0, "mode": "private-mode", "activation": "relu"}
    (normalization := layers.Normalization()).adapt(X)
    model = train_model(
        normalization,
        layers.Normalization(mean=np.arange(4) / 3, variance=np.ones(4)),
        Block(True, arguments),
        Block(arguments={"rate": 0.5}),
        layers.Reshape((2, 2)),
        layers.Conv1D(2, 1, kernel_regularizer="l2"),
        layers.BatchNormalization(),
        layers.LayerNormalization(),
        layers.Bidirectional(layers.SimpleRNN(2)),
    )
    assert_verified(model, read_stderr)
    (path,) = working_directory.glob("run/*/model.json")
    assert "private-mode" not in str(manifest.decode_json(path.read_bytes(), "")["architecture"])


@requires_keras3
@pytest.mark.slow
def test_subclassed_model_under_mixed_precision_is_accepted(read_stderr):
    @register
    class Network(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.attention = layers.MultiHeadAttention(1, 2)
            self.head = layers.Dense(1)

        def call(self, inputs):
            tokens = inputs[:, :, None]
            outputs, self.scores = self.attention(tokens, tokens, return_attention_scores=True)
            return self.head(outputs[:, :, 0])

    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        train_model(model=Network())
    finally:
        keras.config.set_dtype_policy("float32")
    model_loading.load_model("run", "latest")
    assert "not verified" not in read_stderr()


@requires_keras3
def test_model_that_fit_builds_is_accepted(read_stderr):
    @register
    class Projection(layers.Layer):
        def build(self, input_shape):
            self.scale = input_shape[-1] ** -0.5
            self.dense = layers.Dense(1)
            self.dense.build(input_shape)

        def call(self, inputs):
            return self.dense(inputs) * self.scale

    assert_verified(train_model(model=keras.Sequential([Projection()])), read_stderr)


def test_run_without_record_is_reported_as_unverified(read_stderr, working_directory):
    train_model(Block(arguments={"factor": 10.0}))
    (path,) = working_directory.glob("run/*/model.json")
    fields = manifest.decode_json(path.read_bytes(), path.name)
    del fields["architecture"]
    path.write_bytes(manifest.encode_json(fields))
    model_loading.load_model("run", "latest")
    assert "The architecture was not verified" in read_stderr()
