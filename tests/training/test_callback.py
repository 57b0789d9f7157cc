"""Tests the arguments of `SafeCheckpoint`, its directory, and resuming after a real crash."""

import signal
from datetime import timedelta

import pytest

import tpukit
from tests.support import process
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    CrashAtBatch,
    build_linear_model,
    run_training,
)
from tpukit import TpukitError

pytestmark = pytest.mark.keras


def make_job():
    return build_linear_model(), ARRAY_FIT_KWARGS


def train_until_sigkill(directory):
    def kill_process():
        signal.raise_signal(signal.SIGKILL)

    run_training(
        make_job, tpukit.SafeCheckpoint(directory, save_freq=2), CrashAtBatch((2, 3), kill_process)
    )


def test_new_process_resumes_automatically_after_sigkill(directory):
    process.call_in_subprocess(train_until_sigkill, directory, expected_exit_code=-signal.SIGKILL)
    recorder = BatchRecorder()
    assert run_training(make_job, tpukit.SafeCheckpoint(directory), recorder) == run_training(
        make_job
    )
    # The last save may have been in progress at the kill.
    assert recorder.batches[0] in [(2, 0), (2, 2)]


@pytest.mark.parametrize(
    ("save_freq", "expected_steps"),
    [("epoch", [6, 12, 18, 24]), (10, [10, 20, 24]), (timedelta(hours=1), [24])],
)
def test_save_freq_determines_checkpoint_steps(save_freq, expected_steps):
    run_training(make_job, tpukit.SafeCheckpoint("run", save_freq=save_freq, keep=9))
    checkpoints = tpukit.list_checkpoints("run")
    assert [(checkpoint.step, checkpoint.epoch) for checkpoint in checkpoints] == [
        (step, step // 6) for step in expected_steps
    ]
    assert all(checkpoint.metrics.keys() == {"loss", "mae"} for checkpoint in checkpoints)


@pytest.mark.parametrize(
    "kwargs",
    [{"save_freq": 0}, {"save_freq": "hourly"}, {"save_freq": 1.5}, {"keep": 0}, {"mode": "up"}],
    ids=str,
)
def test_invalid_argument_error_names_the_argument(kwargs):
    with pytest.raises(TpukitError, match=next(iter(kwargs))):
        tpukit.SafeCheckpoint(**kwargs)


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [
        ("file/run", "Not a directory"),
        ("/proc/run", "Can't write"),
        ("drive/MyDrive/run", "not mounted"),
        ("gs://absent/run", "No such bucket"),
    ],
)
def test_unwritable_directory_fails_before_training(working_directory, gcs, path, expected_message):
    (working_directory / "file").touch()
    recorder = BatchRecorder()
    with pytest.raises(TpukitError, match=expected_message):
        run_training(make_job, tpukit.SafeCheckpoint(path), recorder)
    assert recorder.batches == []
    assert not (working_directory / "drive").exists()
