"""Tests runs that pause at a time limit and span several sessions."""

import shutil
import time
from datetime import timedelta

import pytest

import tpukit
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    ProbeCallback,
    X,
    Y,
    compile_model,
    keras,
    run_training,
)
from tpukit import environment
from tpukit.training import time_limit

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]

ZERO_DURATION = timedelta(0)


def make_job(*callbacks):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    fit_kwargs = {"validation_data": (X, -Y), "callbacks": list(callbacks)}
    return compile_model(
        model, keras.optimizers.SGD(use_ema=True), metrics=[]
    ), ARRAY_FIT_KWARGS | fit_kwargs


class ClockAdvancer(ProbeCallback):
    """Advances the clock and the process's age by one hour at step `step_number` of a `fit` call.

    The offset is in `probe_state`, so a resume doesn't restore it.
    """

    def reset(self, step_number):
        self.probe_state.remaining_steps, self.probe_state.offset_seconds = step_number, 0
        return self

    def on_train_batch_begin(self, batch, logs=None):
        state = self.probe_state
        state.remaining_steps -= 1
        if state.remaining_steps == 0:
            state.offset_seconds = 3600


@pytest.fixture
def advance_clock_at(monkeypatch):
    """Returns a function that resets the clock for a `step_number` and returns its callback."""
    callback, original_time = ClockAdvancer(offset_seconds=0), time.time
    state = callback.probe_state
    monkeypatch.setattr(time, "time", lambda: original_time() + state.offset_seconds)
    monkeypatch.setattr(time_limit, "get_process_age", lambda: 1 + state.offset_seconds)
    return callback.reset


def test_max_time_pauses_and_resumed_run_matches_uninterrupted_run(advance_clock_at, read_stderr):
    expected, max_time = run_training(make_job), timedelta(minutes=59)
    for step_count, expected_step in (9, 9), (3, 12):
        run_training(
            make_job,
            checkpoint := tpukit.SafeCheckpoint("run", max_time=max_time),
            advance_clock_at(step_count),
        )
        assert (checkpoint.paused, tpukit.list_checkpoints("run")[-1].step) == (True, expected_step)
        assert "only partly trained" in read_stderr()
    assert run_training(make_job, checkpoint, advance_clock_at(99)) == expected
    assert not checkpoint.paused


@pytest.mark.parametrize("offset_seconds", [7200, -7200])
def test_max_time_ignores_the_wall_clock(monkeypatch, offset_seconds):
    original_time = time.time
    monkeypatch.setattr(time, "time", lambda: original_time() + offset_seconds)
    assert time_limit.is_time_limit_reached(timedelta(milliseconds=1))
    assert not time_limit.is_time_limit_reached(timedelta(hours=1.9))


@pytest.mark.parametrize("max_time", [ZERO_DURATION, None])
def test_fits_after_pause_in_same_process_skip_training(working_directory, read_stderr, max_time):
    run_training(make_job, tpukit.SafeCheckpoint("first", max_time=ZERO_DURATION))
    second_checkpoint, recorder = (
        tpukit.SafeCheckpoint("second", max_time=max_time),
        BatchRecorder(),
    )
    history = make_job()[0].fit(X, Y, callbacks=[second_checkpoint, recorder], verbose=0)
    assert (second_checkpoint.paused, recorder.batches, history.history) == (True, [], {})
    assert "trained nothing" in read_stderr()
    assert not (working_directory / "second").exists()


def test_max_time_must_be_a_timedelta():
    with pytest.raises(tpukit.TpukitError, match=r"timedelta\(hours=8.5\)"):
        tpukit.SafeCheckpoint(max_time=8.5)


class Timer(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.start_time = time.time()


class BatchTimer(Timer):
    def on_train_batch_end(self, batch, logs=None):
        if time.time() - self.start_time > 3000:
            print("Time is up, with", logs)
            self.model.stop_training = True


class EpochTimer(Timer):
    def on_epoch_end(self, epoch, logs=None):
        if time.time() - self.start_time > 3000:
            self.model.stop_training = True


class TimerOrLossTarget(keras.callbacks.Callback):
    """Stops at the first step of the fourth epoch, or earlier if the time limit expires."""

    def on_train_begin(self, logs=None):
        self.start_time, self.low_loss_count = time.time(), 0

    def on_train_batch_end(self, batch, logs=None):
        self.low_loss_count += logs["loss"] < 99
        if self.low_loss_count == 19 or time.time() - self.start_time > 3000:
            self.model.stop_training = True


@pytest.mark.parametrize("callback_class", [BatchTimer, EpochTimer, TimerOrLossTarget])
def test_run_stopped_by_timer_callback_resumes(advance_clock_at, callback_class):
    expected = run_training(lambda: make_job(callback_class()))
    run_training(
        lambda: make_job(callback_class()),
        checkpoint := tpukit.SafeCheckpoint("run"),
        advance_clock_at(8),
    )
    assert not checkpoint.paused
    for expected_first_batches in [(2, 0) if callback_class is EpochTimer else (1, 2)], []:
        recorder = BatchRecorder()
        assert (
            run_training(
                lambda: make_job(callback_class()), checkpoint, recorder, advance_clock_at(99)
            )
            == expected
        )
        assert recorder.batches[:1] == expected_first_batches


def test_run_resumes_across_three_kaggle_versions(working_directory, advance_clock_at, monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setattr(environment, "KAGGLE_INPUT", input_directory := working_directory / "input")
    monkeypatch.setattr(
        environment, "KAGGLE_WORKING", output_directory := working_directory / "working"
    )
    checkpoint = tpukit.SafeCheckpoint(max_time=timedelta(minutes=59))
    run_training(make_job, checkpoint, advance_clock_at(7))
    shutil.make_archive(input_directory / "notebooks/me/one/_output_", "zip", output_directory)
    shutil.rmtree(output_directory)
    run_training(make_job, checkpoint, advance_clock_at(7))
    shutil.rmtree(input_directory)
    shutil.move(output_directory, input_directory / "datasets/organizations/lab/two")
    assert run_training(
        make_job, checkpoint, recorder := BatchRecorder(), advance_clock_at(99)
    ) == run_training(make_job)
    assert recorder.batches[0] == (2, 2)
