"""Tests `fit` on a model with large frozen weights."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import tpukit
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    assert_exact_resume,
    compile_model,
    keras,
    requires_jax_backend,
    run_training,
)
from tpukit.checkpoint import device_arrays
from tpukit.checkpoint.writer.async_writer import AsyncWriter

pytestmark = pytest.mark.keras

PRETRAINED_KERNEL = np.random.default_rng(0).normal(0, 0.05, (600, 600)).astype("float32")


def build_model():
    layers = keras.layers
    frozen_layer = layers.Dense(600, "tanh", use_bias=False, trainable=False)
    model_layers = [layers.Dense(600), frozen_layer, layers.BatchNormalization(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *model_layers])
    frozen_layer.set_weights([PRETRAINED_KERNEL])
    return model


def make_job(learning_rate=0.01):
    return compile_model(build_model(), keras.optimizers.Adam(learning_rate)), ARRAY_FIT_KWARGS


def get_stored_bytes(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*.safetensors"))


@pytest.mark.parametrize(
    "array_location", ["host", pytest.param("device", marks=requires_jax_backend)]
)
def test_runs_share_frozen_weights_and_resume_exactly(array_location, monkeypatch):
    if array_location == "device":
        monkeypatch.setattr(device_arrays, "is_on_host", lambda array: False)
        monkeypatch.setattr(device_arrays, "has_memory_for_copy", lambda arrays: True)
    assert_exact_resume(make_job)
    recorder = BatchRecorder()
    run_training(
        lambda: make_job(0.02), tpukit.SafeCheckpoint("run", resume=False, keep=1), recorder
    )
    assert PRETRAINED_KERNEL.nbytes < get_stored_bytes("run") < 1.3 * PRETRAINED_KERNEL.nbytes
    (model := build_model()).layers[1].set_weights([0 * PRETRAINED_KERNEL])
    checkpoint = tpukit.restore(model, "run")
    np.testing.assert_equal(model.get_weights(), recorder.model.get_weights())
    assert "kernel" in checkpoint.arrays["weights/2"].path


@pytest.mark.slow
def test_resume_succeeds_without_shared_weights_file_and_rewrites_it(working_directory):
    with pytest.raises(SimulatedCrash):
        run_training(make_job, tpukit.SafeCheckpoint("run", save_freq=4), CrashAtBatch((2, 1)))
    shutil.rmtree("run/shared-arrays")
    recorder = BatchRecorder()
    assert run_training(make_job, tpukit.SafeCheckpoint("run"), recorder) == run_training(make_job)
    assert (recorder.batches[0], get_stored_bytes("run/shared-arrays") // 10**5) == ((2, 0), 14)


class DecayFrozenWeights(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        frozen_layer = self.model.layers[1]
        if epoch in (1, 3):
            frozen_layer.set_weights([0.9 * frozen_layer.get_weights()[0]])


def test_frozen_weight_modified_by_callback_is_saved():
    assert_exact_resume(
        lambda: (make_job()[0], ARRAY_FIT_KWARGS | {"callbacks": [DecayFrozenWeights()]}),
        [(0, 2), (1, 2), (3, 2)],
    )


def test_format_2_checkpoint_restores():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(64), keras.layers.Dense(1)])
    checkpoint = tpukit.restore(model, Path(__file__).parents[1] / "fixtures/format-2/fit")
    assert (checkpoint.step, model.get_weights()[0].tolist()) == (2, [list(range(64))])


@requires_jax_backend
def test_save_cost_excludes_waiting_for_queued_steps(monkeypatch):
    from tpukit.compat.keras.jax_trainer import JaxFitAdapter

    def convert_logs_slowly(adapter, logs):
        time.sleep(0.5)
        return original_convert(adapter, logs)

    def record_save(writer, pending_checkpoint, lazy_arrays, elapsed_seconds, outputs):
        save_seconds.append(elapsed_seconds)
        original_save(writer, pending_checkpoint, lazy_arrays, elapsed_seconds, outputs)

    save_seconds, original_convert, original_save = (
        [],
        JaxFitAdapter.to_python_values,
        AsyncWriter.save,
    )
    monkeypatch.setattr(JaxFitAdapter, "to_python_values", convert_logs_slowly)
    monkeypatch.setattr(AsyncWriter, "save", record_save)
    run_training(
        lambda: (compile_model(), ARRAY_FIT_KWARGS | {"epochs": 1}),
        tpukit.SafeCheckpoint("run", save_freq=2),
    )
    assert (len(save_seconds), min(save_seconds) < 0.5) == (3, True)
