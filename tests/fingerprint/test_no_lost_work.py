"""Tests that the newest work is resumed or named, and that following a message loses none."""

import os
import re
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
    X,
    Y,
    compile_model,
    keras,
    requires_keras3,
    reset_process_state,
)
from tpukit import environment
from tpukit.checkpoint.runs import run_directory
from tpukit.errors import RunMismatchError, UsageError
from tpukit.fingerprint.process_state import process_state
from tpukit.storage import open_storage

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]


def build_model(learning_rate=0.01, seed=1, **compile_kwargs):
    if seed is not None:
        keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    return compile_model(model, keras.optimizers.SGD(learning_rate), **compile_kwargs)


def run_cell(model=None, *callbacks, epochs=4, crash_at=None, labels=Y, **checkpoint_kwargs):
    """Runs `fit` in this process, and returns the batches that it trained before any crash."""
    recorder, checkpoint = BatchRecorder(), tpukit.SafeCheckpoint(save_freq=1, **checkpoint_kwargs)
    callbacks = [*callbacks, checkpoint, CrashAtBatch(crash_at), recorder]
    fit_kwargs = ARRAY_FIT_KWARGS | {"y": labels, "epochs": epochs, "verbose": 0}
    try:
        (model or build_model()).fit(**fit_kwargs, callbacks=callbacks)
    except SimulatedCrash:
        reset_process_state()
    return recorder.batches


def list_runs(directory="tpukit-checkpoints"):
    return run_directory.find_runs(open_storage(directory))


def parse_arguments(message, lead_in):
    """Returns the keyword arguments that `message` recommends after `lead_in`."""
    return dict(re.findall(r'(\w+)="(.*?)"', message.rpartition(lead_in)[2].partition("\n")[0]))


def test_recommended_arguments_can_stay_in_the_cell():
    run_cell(directory="run", crash_at=(1, 0))
    with pytest.raises(RunMismatchError) as error:
        run_cell(build_model(0.02), directory="run")
    assert not re.search(r'resume=(False|"run-)', str(error.value))
    continuing = parse_arguments(str(error.value), "To continue it")
    for epoch, learning_rate in (1, 0.02), (2, 0.03):  # Each edit continues from the newest work.
        model = build_model(learning_rate)
        assert run_cell(model, directory="run", crash_at=(epoch + 1, 0), **continuing)[0] == (
            epoch,
            0,
        )
    starting = parse_arguments(str(error.value), "To start a new run")
    assert run_cell(directory="run", crash_at=(2, 0), **starting)[0] == (0, 0)
    assert run_cell(directory="run", **starting)[0] == (2, 0)


@pytest.mark.parametrize("kwargs", [{"resume": False}, {"name": "fold0"}], ids=str)
def test_start_from_zero_names_the_unfinished_run(kwargs, read_stderr):
    run_cell(crash_at=(2, 1))
    assert run_cell(crash_at=(0, 0), **kwargs) == []
    message = read_stderr()
    assert f"{list_runs()[0].name} (step 13, 2 of 4 epochs done)" in message
    assert run_cell(**parse_arguments(message, "To continue it"))[0] == (2, 1)


def test_more_epochs_in_the_same_kernel_continue_the_finished_run():
    assert [len(run_cell(epochs=epochs)) for epochs in (2, 3)] == [12, 6]
    for epochs in 3, 2:
        reset_process_state()
        assert run_cell(epochs=epochs) == []


@pytest.mark.slow
def test_unseeded_run_with_more_epochs_names_the_finished_run(read_stderr):
    assert [len(run_cell(build_model(seed=None), epochs=count)) for count in (2, 3)] == [12, 18]
    assert f"{list_runs()[0].name} (step 12, 2 of 2 epochs done)" in read_stderr()


def test_rerun_of_a_finished_cell_with_latest_stores_no_further_run(read_stderr):
    kwargs = {"name": "a", "resume": "latest", "epochs": 1}
    run_cell(model := build_model(), **kwargs)
    for rerun_model in model, build_model(0.02):
        assert run_cell(rerun_model, **kwargs) == []
        assert "raise epochs" in read_stderr()
    np.testing.assert_equal(rerun_model.get_weights(), model.get_weights())
    assert len(list_runs()) == 1


def test_older_run_is_resumed_only_with_the_newer_one_named(read_stderr):
    run_cell(model := build_model(), epochs=1)
    run_cell(model, crash_at=(3, 2))
    first, second = list_runs()
    assert second.record.parent == first.name
    read_stderr()
    assert run_cell(crash_at=(1, 1)) == [(1, 0)]
    assert run_cell(**parse_arguments(read_stderr(), "To continue it"))[0] == (3, 2)


def test_run_on_the_vm_is_copied_once_drive_is_mounted(monkeypatch):
    monkeypatch.setenv("TPUKIT_CHECKPOINT_DIR", "drive")
    run_cell(labels=-Y, crash_at=(0, 1))  # It has the id that the next run gets.
    monkeypatch.delenv("TPUKIT_CHECKPOINT_DIR")
    run_cell(crash_at=(2, 0))
    monkeypatch.setenv("TPUKIT_CHECKPOINT_DIR", "drive")
    assert run_cell(crash_at=(3, 0))[0] == (2, 0)
    assert run_cell(crash_at=(3, 1))[0] == (3, 0)
    shutil.rmtree("tpukit-checkpoints")
    assert run_cell()[0] == (3, 1)
    assert len(list_runs("drive")) == 2


def test_named_directory_is_found_in_a_kaggle_input(working_directory, monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setattr(environment, "KAGGLE_WORKING", working_directory / "working")
    monkeypatch.setattr(environment, "KAGGLE_INPUT", working_directory / "input")
    run_cell(directory="working/fold0", crash_at=(2, 0))
    os.renames("working", "input/version-1")
    assert run_cell(directory="working/fold1", crash_at=(0, 1)) == [(0, 0)]
    assert run_cell(directory="working/fold0")[0] == (2, 0)


def test_failure_in_one_fold_does_not_retrain_the_others():
    def raise_error():
        raise OSError("The upload failed.")

    run_cell(build_model(seed=None), epochs=1)
    with pytest.raises(OSError, match="upload"):
        run_cell(build_model(seed=None), CrashAtBatch((0, 2), raise_error), labels=-Y, epochs=1)
    run_cell(build_model(seed=None), labels=2 * Y, epochs=1)
    process_state.close_runs()
    reset_process_state()
    assert run_cell(build_model(seed=None), epochs=1) == []


def test_explicit_keep_is_honoured_in_the_default_directory():
    run_cell(keep=5)
    reset_process_state()
    run_cell(build_model(0.02), epochs=1)
    assert [len(run.checkpoints) for run in list_runs()] == [5, 2]


@pytest.mark.parametrize("crash_epoch", [0, 2])
def test_resume_removes_only_its_own_rows_from_a_shared_csv_file(crash_epoch):
    def log_to_file(learning_rate, path="log.csv", **kwargs):
        logger = keras.callbacks.CSVLogger(path, append=True)
        model = build_model(learning_rate)
        checkpoint = tpukit.SafeCheckpoint(save_freq=4, name=f"{path} {learning_rate}")
        callbacks = [logger, checkpoint, CrashAtBatch(kwargs.get("crash_at"))]
        model.fit(**ARRAY_FIT_KWARGS, epochs=4, verbose=0, callbacks=callbacks)

    for learning_rate in 0.01, 0.02:
        log_to_file(learning_rate, "expected.csv")
    with pytest.raises(SimulatedCrash):  # In epoch 2, its last row follows its last checkpoint.
        log_to_file(0.01, crash_at=(crash_epoch + bool(crash_epoch), 5 * (not crash_epoch)))
    log_to_file(0.02)
    reset_process_state()
    log_to_file(0.01)
    expected, actual = (Path(name).read_text().split() for name in ("expected.csv", "log.csv"))
    assert sorted(actual) == sorted(expected)


class Diverge(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.model.set_weights([weight * np.nan for weight in self.model.get_weights()])


@pytest.mark.slow
def test_fork_skips_a_run_that_has_only_nan():
    run_cell(name="a", crash_at=(1, 0))
    run_cell(None, Diverge(), name="a", resume="latest", crash_at=(2, 0))
    assert run_cell(model := build_model(0.02), name="a", resume="latest")[0] == (1, 0)
    assert np.isfinite(model.get_weights()[0]).all()


def test_edited_monitor_keeps_no_stale_best():
    run_cell(epochs=2, monitor="mae", mode="max")
    reset_process_state()
    run_cell(monitor="loss")
    best = tpukit.restore(build_model(), "tpukit-checkpoints", "best")
    assert (best.epoch, best.log["monitor"]) == (4, ["loss", "min"])


def test_mode_is_not_guessed_from_a_name():
    def accuracy_gap(labels, predictions):
        return labels - predictions

    with pytest.raises(UsageError, match='mode="min"'):
        run_cell(build_model(metrics=[accuracy_gap]), monitor="accuracy_gap")


@requires_keras3
@pytest.mark.slow
def test_per_class_metric_is_averaged():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "categorical_crossentropy", metrics=[keras.metrics.F1Score()])
    run_cell(model, labels=np.eye(3)[np.arange(44) % 3], epochs=1, monitor="f1_score")
    expected = np.mean(model.history.history["f1_score"][0])
    assert list_runs()[0].checkpoints[-1].score == pytest.approx(-expected)


def test_final_checkpoint_reports_the_epoch_of_its_weights():
    stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    # Training passes these labels on its way from the initial predictions to `Y`.
    labels = (np.array((model := build_model())(X)) + Y) / 2
    history = model.fit(
        **ARRAY_FIT_KWARGS,
        validation_data=(X, labels),
        epochs=30,
        verbose=0,
        callbacks=[stopping, tpukit.SafeCheckpoint("run")],
    )
    checkpoint = tpukit.restore(model := build_model(), "run")
    assert checkpoint.epoch == np.argmin(history.history["val_loss"]) + 1 < len(history.epoch)
    actual_loss = model.evaluate(X, labels, batch_size=8, verbose=0)[0]
    assert checkpoint.metrics["val_loss"] == pytest.approx(actual_loss)


def test_spared_time_excludes_the_first_step(monkeypatch):
    offsets, read_clock = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: read_clock() + sum(offsets))
    compile_slowly = CrashAtBatch((0, 0), lambda: offsets.append(5000))
    run_cell(None, compile_slowly, CrashAtBatch((0, 3), lambda: offsets.append(1000)))
    assert 1000 < list_runs()[0].checkpoints[-1].log["seconds"][0] < 2000
