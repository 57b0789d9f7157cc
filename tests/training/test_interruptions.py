"""Tests that an exception or an interrupt loses no work, and that the rerun is exact."""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tpukit
from tests.support.outputs import delete_files, read_files
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    CrashAtBatch,
    ProbeCallback,
    PyDataset,
    SimulatedCrash,
    X,
    Y,
    build_linear_model,
    get_training_result,
    keras,
    mark_slow_except,
    reset_process_state,
    run_training,
)
from tpukit.checkpoint.runs import run_directory
from tpukit.errors import RunMismatchError
from tpukit.storage import open_storage

pytestmark = [pytest.mark.keras]
HOOKS = "on_epoch_begin", "on_train_batch_begin", "on_train_batch_end", "on_epoch_end"


class ActAtCall(ProbeCallback):
    """Calls `action` in call number `call_number` of `hook`."""

    def __init__(self, hook, call_number, action):
        super().__init__(hook=hook, remaining_calls=call_number, action=action)

    def count_call(self, hook):
        state = self.probe_state
        state.remaining_calls -= hook == state.hook
        if hook == state.hook and state.remaining_calls == 0:
            state.action()

    def on_epoch_begin(self, epoch, logs=None):
        self.count_call("on_epoch_begin")

    def on_train_batch_begin(self, batch, logs=None):
        self.count_call("on_train_batch_begin")

    def on_train_batch_end(self, batch, logs=None):
        self.count_call("on_train_batch_end")

    def on_test_batch_end(self, batch, logs=None):
        self.count_call("on_test_batch_end")

    def on_epoch_end(self, epoch, logs=None):
        self.count_call("on_epoch_end")

    def on_train_end(self, logs=None):
        self.count_call("on_train_end")


class CountingSchedule(keras.callbacks.Callback):
    """Changes the learning rate in every hook, so that a repeated or missed call shows."""

    def scale_rate(self, index, logs=None):
        self.model.optimizer.learning_rate = (
            float(self.model.optimizer.learning_rate.numpy()) * 0.99
        )

    on_epoch_begin = on_train_batch_begin = on_train_batch_end = on_epoch_end = scale_rate


class Timer(keras.callbacks.Callback):
    """Fails if an end hook is called without its begin hook."""

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch_time = time.time()

    def on_train_batch_begin(self, batch, logs=None):
        self.batch_time = time.time()

    def on_train_batch_end(self, batch, logs=None):
        assert self.batch_time

    def on_epoch_end(self, epoch, logs=None):
        assert self.epoch_time


def raise_upload_error():
    raise OSError("The upload failed.")


def send_interrupt():
    signal.raise_signal(signal.SIGINT)


def make_job():
    return build_linear_model(), ARRAY_FIT_KWARGS | {"validation_data": (X, -Y)}


def create_checkpoint(**kwargs):
    return tpukit.SafeCheckpoint(**{"save_freq": 1000} | kwargs)


def list_runs():
    return run_directory.find_runs(open_storage("tpukit-checkpoints"))


@pytest.mark.core
@pytest.mark.parametrize(
    ("hook", "call_number", "saved_step"),
    [
        ("on_epoch_begin", 3, 12),
        ("on_train_batch_begin", 9, 8),
        ("on_train_batch_end", 9, 9),
        pytest.param("on_train_batch_end", 12, 12, marks=pytest.mark.slow),
        ("on_epoch_end", 2, 12),
        pytest.param("on_epoch_end", 4, 24, marks=pytest.mark.slow),
    ],
)
def test_exception_in_a_callback_saves_the_completed_steps(hook, call_number, saved_step):
    def train_model(failing_call_number, *callbacks):
        failing = ActAtCall(hook, failing_call_number, raise_upload_error)
        surrounded = CountingSchedule(), Timer(), failing, CountingSchedule(), Timer()
        return run_training(make_job, *surrounded, *callbacks)

    expected = train_model(-1)
    with pytest.raises(OSError, match="upload"):
        train_model(call_number, create_checkpoint())
    assert list_runs()[0].checkpoints[-1].step == saved_step
    assert train_model(-1, create_checkpoint()) == expected
    assert len(list_runs()) == 1


def test_model_checkpoint_that_fails_to_write_tries_again_after_the_resume():
    def train_model(*callbacks):
        callback = keras.callbacks.ModelCheckpoint(
            "out/best.weights.h5", save_best_only=True, save_weights_only=True
        )
        run_training(make_job, callback, *callbacks)
        return read_files(Path())

    expected = train_model()
    delete_files(Path())
    os.mkdir("out/best.weights.h5")
    for _ in range(2):  # The resume repeats the hook, whose error must stay its own.
        with pytest.raises(OSError, match=r"best\.weights\.h5"):
            train_model(create_checkpoint())
    os.rmdir("out/best.weights.h5")
    assert train_model(create_checkpoint(), recorder := BatchRecorder()) == expected
    assert recorder.batches[0] == (1, 0)


class FailingSchedule(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = 0.5
        raise_upload_error()


@pytest.mark.slow
def test_callback_that_raises_while_it_modifies_training_saves_nothing():
    with pytest.raises(OSError, match="upload"):
        run_training(make_job, FailingSchedule(), create_checkpoint())
    assert list_runs()[0].checkpoints == []


class NoisyLoader(PyDataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        noise = np.random.normal(0, 0.1, (4, 4)).astype("float32")
        os.stat("mounted")
        return X[index::11] + noise, Y[index::11]


def test_exception_in_the_data_saves_the_completed_steps():
    def train_model(*callbacks):
        Path("mounted").touch()
        fit_kwargs = {"x": NoisyLoader(), "shuffle": False, "callbacks": [CountingSchedule()]}
        return run_training(lambda: (build_linear_model(), fit_kwargs), *callbacks)

    expected = train_model()
    with pytest.raises(Exception, match="mounted"):
        train_model(create_checkpoint(), CrashAtBatch((1, 1), lambda: os.remove("mounted")))
    assert 12 <= list_runs()[0].checkpoints[-1].step < 22
    assert train_model(create_checkpoint()) == expected
    assert len(list_runs()) == 1


def build_seeded_model():
    reset_process_state()
    keras.utils.set_random_seed(1)
    return build_linear_model()


def fit_model(model, *callbacks, **checkpoint_kwargs):
    stopping = keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
    callbacks = [stopping, create_checkpoint(**checkpoint_kwargs), *callbacks]
    history = model.fit(
        **ARRAY_FIT_KWARGS, validation_data=(X, Y), epochs=2, verbose=0, callbacks=callbacks
    )
    return get_training_result(model, history)


INTERRUPT_POINTS = {
    "the first epoch's start": ("on_epoch_begin", 1),
    "the first step": ("on_train_batch_end", 1),
    "the last step": ("on_train_batch_end", 12),
    "the last validation": ("on_test_batch_end", 8),
    "the last epoch's end": ("on_epoch_end", 2),
    "the end of training": ("on_train_end", 1),
}


@pytest.mark.parametrize("point", mark_slow_except(INTERRUPT_POINTS, "the last step"))
def test_rerun_of_the_cell_after_an_interrupt_is_exact(point):
    expected, model = fit_model(build_seeded_model(), directory="reference"), build_seeded_model()
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, ActAtCall(*INTERRUPT_POINTS[point], send_interrupt))
    assert fit_model(model) == expected
    assert len(list_runs()) == 1


def test_rerun_after_an_interrupt_of_the_last_cache_upload_is_exact(monkeypatch):
    @contextlib.contextmanager
    def interrupt_last_upload():
        yield
        send_interrupt()

    expected, model = fit_model(build_seeded_model(), directory="reference"), build_seeded_model()
    with monkeypatch.context() as patch:
        patch.setattr("tpukit.compile_cache.activation.upload_in_background", interrupt_last_upload)
        with pytest.raises(KeyboardInterrupt):
            fit_model(model)
    assert fit_model(model) == expected


class CallCounter:
    """Counts the calls of tpukit's functions in this thread, and interrupts call `call_number`."""

    def __init__(self, call_number=0):
        self.call_count, self._call_number = 0, call_number

    def __enter__(self):
        sys.setprofile(self._count_call)
        return self

    def __exit__(self, *exception_info):
        sys.setprofile(None)

    def _count_call(self, frame, event, argument):
        is_function = not frame.f_code.co_name.startswith(("<", "__"))
        if event == "call" and is_function and frame.f_globals["__name__"].startswith("tpukit"):
            self.call_count += 1
            if self.call_count == self._call_number:
                send_interrupt()


@pytest.mark.slow
@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_interrupt_at_any_call_is_followed_by_an_exact_rerun(has_checkpoint):
    def prepare_model():
        shutil.rmtree("tpukit-checkpoints", ignore_errors=True)
        with contextlib.suppress(SimulatedCrash):
            if has_checkpoint:
                fit_model(build_seeded_model(), CrashAtBatch((1, 2)), save_freq=4)
        return build_seeded_model()

    expected, model = fit_model(prepare_model()), prepare_model()
    with CallCounter() as counter:
        fit_model(model)
    # The run is complete before the last few calls, which only return control to Keras.
    call_count = counter.call_count - 10
    last_calls = range(call_count - 150, call_count, 30)
    for call_number in [*range(1, call_count, call_count // 25), *last_calls]:
        model = prepare_model()
        try:
            with CallCounter(call_number):
                result = fit_model(model)
        except KeyboardInterrupt:
            result = fit_model(model)
        assert result == expected, call_number


def send_two_interrupts():
    send_interrupt()
    send_interrupt()


def send_three_interrupts():
    send_two_interrupts()
    send_interrupt()


def test_second_interrupt_before_the_first_save_is_followed_by_an_exact_rerun():
    expected, model = fit_model(build_seeded_model(), directory="reference"), build_seeded_model()
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, ActAtCall("on_train_batch_end", 3, send_two_interrupts))
    assert fit_model(model) == expected


def test_abort_before_the_first_step_is_followed_by_an_exact_run():
    expected, model = fit_model(build_seeded_model(), directory="reference"), build_seeded_model()
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, ActAtCall("on_train_batch_begin", 1, send_three_interrupts))
    assert fit_model(model) == expected


def test_partly_trained_model_without_a_checkpoint_is_never_a_fresh_start():
    expected, model = fit_model(build_seeded_model(), directory="reference"), build_seeded_model()
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, ActAtCall("on_train_batch_end", 3, send_three_interrupts))
    with pytest.raises(RunMismatchError, match="Create the model again"):
        fit_model(model)
    assert fit_model(model) != expected
    assert list_runs()[1].record.parent == list_runs()[0].name
    assert fit_model(build_seeded_model()) == expected


@pytest.mark.parametrize("kwargs", [{"resume": False}, {"name": "other"}], ids=str)
def test_new_run_on_an_interrupted_model_records_its_parent(kwargs):
    expected, model = fit_model(build_seeded_model(), directory="reference"), build_seeded_model()
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, CrashAtBatch((0, 3), send_interrupt))
    with pytest.raises(SimulatedCrash):
        fit_model(model, CrashAtBatch((1, 3)), save_freq=1, **kwargs)
    parent, child = list_runs()
    assert (child.record.parent, child.record.is_fork) == (parent.name, False)
    assert fit_model(build_seeded_model()) == expected


@pytest.mark.slow
def test_interrupted_run_is_copied_to_the_directory_of_the_rerun():
    expected, model = fit_model(build_seeded_model(), directory="reference"), build_seeded_model()
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, CrashAtBatch((1, 3), send_interrupt), directory="vm")
    assert fit_model(model, recorder := BatchRecorder(), directory="drive") == expected
    assert recorder.batches[0] == (1, 4)
