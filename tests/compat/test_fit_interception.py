"""Tests that SafeCheckpoint replaces the loop of a supported `fit`."""

import copy
import inspect
import textwrap

import numpy as np
import pytest

import tpukit
from tests.support import process
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    IS_LEGACY_KERAS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    X,
    Y,
    assert_exact_resume,
    build_linear_model,
    keras,
    requires_keras3,
    requires_tf_backend,
    run_training,
)
from tpukit import TpukitError

pytestmark = [pytest.mark.keras, pytest.mark.core]

VERSIONS_PATTERN = r"Keras 3\.13 to 3\.16.*tf_keras 2\.20 to 2\.22"
LOOP_SKIP_SOURCE = (
    "data_handler.enumerate_epochs()" if IS_LEGACY_KERAS else "self._initial_epoch or initial_epoch"
)


def make_job():
    return build_linear_model(), ARRAY_FIT_KWARGS | {"validation_data": (X, -Y)}


@pytest.fixture
def patch_fit(monkeypatch):
    """Returns a function that replaces `Model.fit` with a copy whose source has been edited."""

    def apply_edits(*edits):
        original_fit = inspect.unwrap(keras.Model.fit)
        source = original_source = textwrap.dedent(inspect.getsource(original_fit))
        for old, new in edits:
            source = source.replace(old, new)
        assert source != original_source
        namespace = dict(original_fit.__globals__)
        exec(source, namespace)
        monkeypatch.setattr(keras.Model, "fit", namespace["fit"])

    return apply_edits


def test_fit_without_required_local_is_rejected_before_training(patch_fit, working_directory):
    name = "data_handler" if IS_LEGACY_KERAS else "epoch_iterator"
    patch_fit((f" {name}", " batch_source"), (f"={name}", "=batch_source"))
    with pytest.raises(TpukitError, match=f"(?s){name}.*Nothing was trained.*{VERSIONS_PATTERN}"):
        run_training(make_job, tpukit.SafeCheckpoint("run"))
    assert not (working_directory / "run").exists()


def test_fit_with_renamed_loop_variables_resumes_exactly(patch_fit):
    patch_fit(("epoch_logs", "summary"), ("val_logs", "val_summary"))
    assert_exact_resume(make_job, [(1, 3)])


@requires_keras3
def test_unskipped_keras_loop_raises_and_keeps_trained_weights(patch_fit):
    expected = run_training(make_job)
    patch_fit((LOOP_SKIP_SOURCE, "(self._initial_epoch, initial_epoch)[1]"))
    recorder = BatchRecorder()
    with pytest.raises(TpukitError, match=f"(?s)train the model again.*{VERSIONS_PATTERN}"):
        run_training(make_job, tpukit.SafeCheckpoint("run"), recorder)
    assert len(recorder.batches) == 24
    assert [weight.tobytes() for weight in recorder.model.get_weights()] == expected[0]


@requires_keras3
def test_missing_required_attribute_is_reported_before_training(monkeypatch):
    monkeypatch.delattr(keras.callbacks.CallbackList, "_flush_futures")
    with pytest.raises(TpukitError, match="missing attribute _flush_futures"):
        run_training(make_job, tpukit.SafeCheckpoint("run"))


def test_each_compile_call_creates_a_compile_config():
    model = build_linear_model()
    previous_config = model._compile_config
    model.compile(model.optimizer, "mse")
    assert model._compile_config is not previous_config


def test_incompatible_callbacks_and_use_outside_fit_are_rejected():
    for other_callback in (tpukit.SafeCheckpoint(), keras.callbacks.BackupAndRestore("backup")):
        with pytest.raises(TpukitError, match="Remove"):
            run_training(make_job, tpukit.SafeCheckpoint(), other_callback)
    with pytest.raises(TpukitError, match="Checkpointer"):
        tpukit.SafeCheckpoint().on_train_begin()


def test_subclass_receives_same_hook_calls_as_plain_callback():
    def record_hook_calls(base_class, *init_args):
        def make_hook(name):
            return lambda self, *args, **kwargs: events.append((name, *args[:1]))

        events = []
        hook_types = "epoch", "train_batch", "test_batch"
        hook_names = {
            f"on_{hook_type}_{event}" for hook_type in hook_types for event in ("begin", "end")
        }
        members = {name: make_hook(name) for name in hook_names}
        members["on_train_begin"] = lambda self, logs=None: events.append("begin")
        members["on_train_end"] = lambda self, logs=None: events.append("end")
        return run_training(make_job, type("Recorder", (base_class,), members)(*init_args)), events

    assert record_hook_calls(tpukit.SafeCheckpoint, "run") == record_hook_calls(
        keras.callbacks.Callback
    )
    assert tpukit.list_checkpoints("run")[-1].step == 24


class DecayingCheckpoint(tpukit.SafeCheckpoint):
    def on_train_begin(self, logs=None):
        super().on_train_begin(logs)
        self.batch_count = 0

    def on_train_batch_end(self, batch, logs=None):
        self.batch_count += 1

    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate.assign(0.1 / self.batch_count)


def test_stateful_subclass_that_sets_learning_rate_resumes_exactly(read_stderr):
    expected = run_training(make_job, DecayingCheckpoint("uninterrupted"))
    assert expected != run_training(make_job)
    with pytest.raises(SimulatedCrash):
        run_training(make_job, DecayingCheckpoint("run", save_freq=1), CrashAtBatch((2, 3)))
    assert run_training(make_job, DecayingCheckpoint("run", keep=5)) == expected
    assert "Resuming at step 15" in read_stderr()


@pytest.mark.parametrize("copy_function", [copy.copy, copy.deepcopy])
def test_copied_callback_saves_checkpoints(copy_function):
    callback = copy_function(tpukit.SafeCheckpoint("run"))
    run_training(make_job, callback)
    assert tpukit.list_checkpoints(callback.run_directory)[-1].step == 24


def test_import_and_callback_construction_do_not_patch_keras():
    code = """
import importlib, inspect, sys
keras = importlib.import_module(sys.argv[1])
modules = [
    module for name, module in list(sys.modules.items()) if name.startswith(f"{sys.argv[1]}.src")
]
classes = [value for module in modules for value in vars(module).values() if inspect.isclass(value)]
owners = [*modules, *classes]
snapshots = [dict(vars(owner)) for owner in owners]
import tpukit
[getattr(tpukit, name) for name in tpukit.__all__], tpukit.SafeCheckpoint()
for owner, snapshot in zip(owners, snapshots):
    current = {name: value for name, value in vars(owner).items() if callable(value)}
    assert not [name for name, value in current.items() if snapshot.get(name) is not value], owner
print(len(owners))
"""
    assert int(process.run_python(code, keras.__name__)[0]) > 1000


@requires_tf_backend
def test_tf_keras_imported_alongside_keras3_is_supported():
    tf_keras = pytest.importorskip("tf_keras")
    model = tf_keras.Sequential([tf_keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    history = model.fit(X, X[:, :1], epochs=2, callbacks=[callback := DecayingCheckpoint("run")])
    assert (history.epoch, tpukit.list_checkpoints("run")[-1].step) == ([0, 1], 4)
    assert (callback.batch_count, np.array(model.optimizer.learning_rate)) == (4, np.float32(0.025))
