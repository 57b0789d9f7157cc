"""Small training jobs and crash injection for the Keras that the environment selects."""

import gc
import logging
import os
import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest

import tpukit

IS_LEGACY_KERAS = os.environ.get("TF_USE_LEGACY_KERAS") == "1"
keras = import_module("tf_keras" if IS_LEGACY_KERAS else "keras")
IS_JAX_BACKEND = not IS_LEGACY_KERAS and keras.backend.backend() == "jax"
PyDataset = keras.utils.Sequence
gc.freeze()  # otherwise every garbage collection traverses the framework's objects

requires_tensorflow = pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
requires_tf_backend = pytest.mark.skipif(IS_JAX_BACKEND, reason="for the TensorFlow backend")
requires_jax_backend = pytest.mark.skipif(not IS_JAX_BACKEND, reason="for the JAX backend")
requires_keras3 = pytest.mark.skipif(IS_LEGACY_KERAS, reason="for Keras 3")

# 44 rows make 6 batches, and the last batch is partial.
X = np.random.default_rng(0).normal(size=(44, 4)).astype("float32")
Y = np.sin(X.sum(axis=1, keepdims=True))
ARRAY_FIT_KWARGS = {"x": X, "y": Y, "batch_size": 8}


def mark_slow_except(cases, *fast_cases):
    return [
        pytest.param(case, marks=[] if case in fast_cases else pytest.mark.slow) for case in cases
    ]


class SimulatedCrash(BaseException):
    pass


class _ProbeState(logging.Filter):
    """Passes for a logging object, which an object graph doesn't traverse."""

    __module__ = "logging"

    def __init__(self, **attributes):
        vars(self).update(attributes)


class ProbeCallback(keras.callbacks.Callback):
    """Stores test state in `probe_state`, which checkpoints neither save nor restore."""

    def __init__(self, **initial_state):
        super().__init__()
        self.probe_state = _ProbeState(**initial_state)

    def on_epoch_begin(self, epoch, logs=None):
        self.probe_state.epoch = epoch


class CrashAtBatch(ProbeCallback):
    """Calls `action` once, before the first batch at or after `position`, an `(epoch, batch)`.

    Raises `SimulatedCrash` instead if `action` is `None`.
    """

    def __init__(self, position, action=None):
        super().__init__(position=position, action=action)

    def on_train_batch_begin(self, batch, logs=None):
        state = self.probe_state
        if state.position and (state.epoch, batch) >= state.position:
            state.position = None
            if not state.action:
                raise SimulatedCrash
            state.action()


class BatchRecorder(ProbeCallback):
    """Records the `(epoch, batch)` position of each training batch."""

    def __init__(self):
        super().__init__(batches=[])

    @property
    def batches(self):
        return self.probe_state.batches

    def on_train_batch_begin(self, batch, logs=None):
        self.batches.append((self.probe_state.epoch, batch))


def reset_process_state():
    """Resets global state to simulate a new process. Automatic layer names keep incrementing."""
    import random

    from tpukit.fingerprint.process_state import ProcessState, process_state

    vars(process_state).update(vars(ProcessState()))
    random.seed()
    np.random.seed()
    if IS_LEGACY_KERAS:
        keras.backend.clear_session()
        import_module("tf_keras.src.backend")._SEED_GENERATOR.generator = random.Random()
    # A test on tf_keras may have used Keras 3 too.
    if global_state := sys.modules.get("keras.src.backend.common.global_state"):
        for name in ("global_random_seed", "global_seed_generator"):
            global_state.set_global_attribute(name, None)
    if find_spec("tensorflow"):
        import_module("tensorflow").random.set_seed(None)


def build_mlp(activation="relu"):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(8, activation),
            layers.BatchNormalization(),
            layers.Dropout(0.3),
            layers.Dense(1),
        ]
    )


def compile_model(model=None, optimizer=None, **compile_kwargs):
    model = build_mlp() if model is None else model
    optimizer = optimizer or keras.optimizers.Adam(0.01)
    model.compile(optimizer=optimizer, **{"loss": "mse", "metrics": ["mae"]} | compile_kwargs)
    return model


def build_linear_model(**compile_kwargs):
    """Returns a compiled one-layer model, which traces in a third of the MLP's time."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    return compile_model(model, keras.optimizers.SGD(0.01), **compile_kwargs)


def get_training_result(model, history):
    """Returns the weights, metrics and epochs that must be bit-identical after a resume."""
    metrics = {
        name: np.array(values, "float64").tobytes() for name, values in history.history.items()
    }
    # tf_keras includes vocabularies, which are object arrays, in the weights.
    weights = [
        weight.tolist() if weight.dtype.hasobject else weight.tobytes()
        for weight in model.get_weights()
    ]
    return weights, metrics, history.epoch


def run_training(make_job, *extra_callbacks, seed=1):
    """Trains as a new process would, and returns the result of `get_training_result`.

    `make_job()` returns a model and the keyword arguments for `fit`.
    """
    reset_process_state()
    if seed is not None:
        keras.utils.set_random_seed(seed)
    model, fit_kwargs = make_job()
    fit_kwargs = {"epochs": 4, "verbose": 0} | fit_kwargs
    fit_kwargs["callbacks"] = [*fit_kwargs.get("callbacks", []), *extra_callbacks]
    return get_training_result(model, model.fit(**fit_kwargs))


def find_start_batch(make_job, seed=1):
    """Returns the first `(epoch, batch)` that `make_job` trains, and crashes the run at (1, 1)."""
    recorder = BatchRecorder()
    with pytest.raises(SimulatedCrash):
        run_training(
            make_job, tpukit.SafeCheckpoint(save_freq=1), recorder, CrashAtBatch((1, 1)), seed=seed
        )
    return recorder.batches[0]


def assert_exact_resume(make_job, crash_positions=((1, 3), (3, 2)), save_freq=1):
    """Asserts that the job resumes after crashes at `crash_positions`, with identical results."""
    expected = run_training(make_job)
    for position in crash_positions:
        with pytest.raises(SimulatedCrash):
            run_training(
                make_job, tpukit.SafeCheckpoint("run", save_freq=save_freq), CrashAtBatch(position)
            )
    recorder = BatchRecorder()
    assert (
        run_training(make_job, tpukit.SafeCheckpoint("run", save_freq=save_freq), recorder)
        == expected
    )
    if save_freq == 1:
        assert recorder.batches[0] >= crash_positions[-1]
    assert recorder.batches[0] > (0, 0)
