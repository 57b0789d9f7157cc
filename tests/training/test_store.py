"""Tests the guarantees of the checkpoint store through `fit`."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

import tpukit
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    build_mlp,
    compile_model,
    keras,
    run_training,
)
from tpukit import TpukitError

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]


def make_job():
    return compile_model(), ARRAY_FIT_KWARGS


def list_steps(directory):
    return [checkpoint.step for checkpoint in tpukit.list_checkpoints(directory)]


class ScriptedAccuracy(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.weights = {}

    def on_epoch_end(self, epoch, logs=None):
        logs["val_accuracy"] = [np.nan, 0.9, 0.5, np.nan][epoch]
        self.weights[epoch] = self.model.get_weights()


def test_best_checkpoint_survives_restart_and_ignores_nan():
    def train_model(*extra_callbacks):
        accuracy_callback = ScriptedAccuracy()
        checkpoint = tpukit.SafeCheckpoint(
            "run", save_freq=5, keep=1, monitor="val_accuracy", mode="max"
        )
        run_training(make_job, checkpoint, accuracy_callback, *extra_callbacks)
        return accuracy_callback

    with pytest.raises(SimulatedCrash):
        train_model(CrashAtBatch((2, 4)))
    accuracy_callback = train_model()
    assert list_steps("run") == [12, 24]
    model = build_mlp()
    for which, epoch in [("best", 1), ("latest", 3), (12, 1)]:
        assert tpukit.restore(model, "run", which).epoch == epoch + 1
        np.testing.assert_equal(model.get_weights(), accuracy_callback.weights[epoch])


def test_restore_reports_cause_of_failure_and_leaves_model_unchanged():
    with pytest.raises(TpukitError, match="holds no checkpoint"):
        tpukit.restore(build_mlp(), "run")
    run_training(make_job, tpukit.SafeCheckpoint("run"))
    for which, expected_message in [("best", "monitored nothing"), (3, "24"), ("last", "which")]:
        with pytest.raises(TpukitError, match=expected_message):
            tpukit.restore(build_mlp(), "run", which)
    mismatched_model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)])
    original_weights = mismatched_model.get_weights()
    with pytest.raises(TpukitError, match=r"found \(8,\), expected nothing"):
        tpukit.restore(mismatched_model, "run")
    np.testing.assert_equal(mismatched_model.get_weights(), original_weights)


def test_monitor_with_unknown_direction_requires_mode():
    with pytest.raises(TpukitError, match='mode="max"'):
        run_training(make_job, tpukit.SafeCheckpoint(monitor="val_bleu"))


def test_later_process_prunes_only_valid_old_runs_in_default_directory(
    read_stderr,
):
    finished = tpukit.SafeCheckpoint(save_freq=2, monitor="val_accuracy", mode="max")
    run_training(make_job, finished, ScriptedAccuracy())
    assert read_stderr().count(finished.run_directory) == 1
    # A second fit in the same process must not prune the finished run.
    compile_model().fit(**ARRAY_FIT_KWARGS, verbose=0, callbacks=[tpukit.SafeCheckpoint()])
    assert list_steps(finished.run_directory) == [12, 22, 24]
    abandoned, corrupt = (tpukit.SafeCheckpoint(save_freq=2, resume=False) for _ in range(2))
    for checkpoint in abandoned, corrupt:
        with pytest.raises(SimulatedCrash):
            run_training(make_job, checkpoint, CrashAtBatch((1, 1)))
    newest_file = max(Path(corrupt.run_directory).glob("*.safetensors"))
    newest_file.write_bytes(newest_file.read_bytes()[:-1] + b"?")
    run_training(make_job, tpukit.SafeCheckpoint(resume=False))
    steps_by_run = [
        list_steps(callback.run_directory) for callback in (finished, abandoned, corrupt)
    ]
    assert steps_by_run == [[12, 24], [6], [2, 4, 6]]


def test_next_fit_uploads_checkpoints_pending_after_outage(working_directory, faults, monkeypatch):
    outage = CrashAtBatch(
        (1, 0), lambda: faults.inject_error(str(working_directory / "run"), error_code=errno.EACCES)
    )
    run_training(make_job, tpukit.SafeCheckpoint("run", save_freq=100), outage)
    faults.clear()
    run_training(make_job, tpukit.SafeCheckpoint("another"))
    monkeypatch.setenv("TPUKIT_CACHE_DIR", str(working_directory / "new machine"))
    assert list_steps("run") == [24]


def test_training_continues_during_outage_and_resumes_from_local_disk(working_directory, faults):
    outage = CrashAtBatch((1, 0), lambda: faults.inject_error(str(working_directory / "run")))
    with pytest.raises(SimulatedCrash):
        run_training(
            make_job, tpukit.SafeCheckpoint("run", save_freq=4), outage, CrashAtBatch((2, 5))
        )
    faults.clear()
    recorder = BatchRecorder()
    assert run_training(make_job, tpukit.SafeCheckpoint("run"), recorder) == run_training(make_job)
    assert recorder.batches[0] == (2, 4)


def test_fit_raises_if_final_save_fails_and_leaves_model_intact(faults):
    expected = run_training(make_job)[0]
    disk_full = CrashAtBatch(
        (1, 0), lambda: faults.inject_error(operations=["create"], error_code=errno.ENOSPC)
    )
    with pytest.raises(TpukitError, match="model is intact"):
        run_training(make_job, tpukit.SafeCheckpoint("run", save_freq=4), disk_full)
    assert [weight.tobytes() for weight in disk_full.model.get_weights()] == expected


def test_corrupt_run_raises_instead_of_restarting(working_directory):
    with pytest.raises(SimulatedCrash):
        run_training(make_job, tpukit.SafeCheckpoint(save_freq=4), CrashAtBatch((1, 3)))
    for path in working_directory.glob("tpukit-checkpoints/*/*.safetensors"):
        path.write_bytes(b"")
    original_paths = sorted(working_directory.glob("tpukit-checkpoints/*/*"))
    with pytest.raises(TpukitError, match="No checkpoint"):
        run_training(make_job, tpukit.SafeCheckpoint())
    assert sorted(working_directory.glob("tpukit-checkpoints/*/*")) == original_paths


def test_copied_run_resumes_without_run_record(working_directory):
    checkpoint = tpukit.SafeCheckpoint(save_freq=4)
    with pytest.raises(SimulatedCrash):
        run_training(make_job, checkpoint, CrashAtBatch((1, 3)))
    shutil.copytree(checkpoint.run_directory, "my copy", ignore=lambda *_: ["run.json"])
    recorder = BatchRecorder()
    assert run_training(make_job, tpukit.SafeCheckpoint("my copy/"), recorder) == run_training(
        make_job
    )
    assert recorder.batches[0] == (1, 2)


def test_format_1_checkpoint_restores():
    directory = Path(__file__).parents[1] / "fixtures/format-1/fit"
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    checkpoint = tpukit.restore(model, directory)
    assert (checkpoint.step, checkpoint.epoch, checkpoint.metrics) == (2, 2, {"loss": 0.25})
    assert [weight.tolist() for weight in model.get_weights()] == [[[0.375]], [0.375]]
