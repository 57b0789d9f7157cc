"""Tests that a run whose callback compiles the model again still ends with the same weights."""

import signal

import pytest

import tpukit
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    compile_model,
    keras,
    requires_tf_backend,
    run_training,
)
from tpukit.errors import RunMismatchError

# On JAX, Keras itself can't train with an optimizer that a callback has not built.
pytestmark = [pytest.mark.keras, requires_tf_backend]


class StartFineTuning(keras.callbacks.Callback):
    def __init__(self, replaces_optimizer):
        super().__init__()
        self.replaces_optimizer = replaces_optimizer

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 1:
            self.model.layers[0].trainable = self.replaces_optimizer
            optimizer = keras.optimizers.Adam() if self.replaces_optimizer else self.model.optimizer
            self.model.compile(optimizer, "mae")
            self.model.make_train_function(force=True)


def build_model():
    encoder = keras.layers.Dense(3, trainable=False)
    model = keras.Sequential([keras.Input((4,)), encoder, keras.layers.Dense(1)])
    return compile_model(model, metrics=[])


def train_model(*callbacks, replaces_optimizer=True, epochs=4):
    fit_kwargs = {"callbacks": [StartFineTuning(replaces_optimizer)], "epochs": epochs}
    return run_training(lambda: (build_model(), ARRAY_FIT_KWARGS | fit_kwargs), *callbacks)


@pytest.mark.parametrize(
    ("replaces_optimizer", "save_freq", "first_batch"),
    [
        (True, 1, (1, 5)),
        pytest.param(False, 1, (1, 5), marks=pytest.mark.slow),
        pytest.param(True, 14, (0, 0), marks=pytest.mark.slow),
    ],
)
def test_resume_starts_before_the_compile_call(
    replaces_optimizer, save_freq, first_batch, read_stderr
):
    def train_with_checkpoint(callback):
        checkpoint = tpukit.SafeCheckpoint("run", save_freq=save_freq)
        return train_model(checkpoint, callback, replaces_optimizer=replaces_optimizer)

    with pytest.raises(SimulatedCrash):
        train_with_checkpoint(CrashAtBatch((3, 1)))
    assert read_stderr().count("compiled the model again") == 1
    result = train_with_checkpoint(recorder := BatchRecorder())
    assert result == train_model(replaces_optimizer=replaces_optimizer)
    assert recorder.batches[0] == first_batch
    assert "the steps since then are repeated" in read_stderr()


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [2, 3])
def test_finished_run_is_restored_and_extended_exactly(epochs):
    expected = train_model(tpukit.SafeCheckpoint("run", save_freq=4), epochs=epochs)
    result = train_model(tpukit.SafeCheckpoint("run"), recorder := BatchRecorder(), epochs=epochs)
    assert (result, recorder.batches) == (expected, [])
    assert train_model(tpukit.SafeCheckpoint("run"), recorder := BatchRecorder()) == train_model()
    assert recorder.batches[0] == (1, 2)


@pytest.mark.slow
def test_recompiled_model_does_not_resume_its_interrupted_run(read_stderr):
    def fit_model(*callbacks):
        callbacks = [StartFineTuning(False), tpukit.SafeCheckpoint("run", save_freq=1), *callbacks]
        model.fit(**ARRAY_FIT_KWARGS, epochs=4, verbose=0, callbacks=callbacks)

    model = build_model()
    with pytest.raises(KeyboardInterrupt):
        fit_model(CrashAtBatch((2, 1), lambda: signal.raise_signal(signal.SIGINT)))
    assert "to resume from before the model was compiled again" in read_stderr()
    with pytest.raises(RunMismatchError, match="holds a different run"):
        fit_model()
