import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tpukit
from tests.support import process
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    CrashAtBatch,
    ProbeCallback,
    SimulatedCrash,
    X,
    Y,
    build_linear_model,
    compile_model,
    keras,
    requires_jax_backend,
    requires_keras3,
    requires_tf_backend,
    run_training,
)
from tpukit.checkpoint import policy
from tpukit.training import validation_interrupt

pytestmark = pytest.mark.keras


def make_job():
    return compile_model(), ARRAY_FIT_KWARGS


def raise_sigterm():
    signal.raise_signal(signal.SIGTERM)


def train_until_sigterm():
    run_training(make_job, tpukit.SafeCheckpoint(), CrashAtBatch((2, 2), raise_sigterm))


@pytest.mark.slow
def test_sigterm_saves_at_next_step_and_terminates_process():
    process.call_in_subprocess(train_until_sigterm, expected_exit_code=-signal.SIGTERM)
    recorder = BatchRecorder()
    assert run_training(make_job, tpukit.SafeCheckpoint(), recorder) == run_training(make_job)
    assert recorder.batches[0] == (2, 3)


def test_user_signal_handler_runs_after_save_and_is_restored():
    saved_steps = []

    def handle_signal(signal_number, frame):
        saved_steps.append(tpukit.list_checkpoints("run")[-1].step)

    previous_handler = signal.signal(signal.SIGTERM, handle_signal)
    try:
        run_training(
            make_job,
            tpukit.SafeCheckpoint("run"),
            CrashAtBatch((1, 5), raise_sigterm),
            CrashAtBatch((3, 5), raise_sigterm),
        )
        assert signal.getsignal(signal.SIGTERM) is handle_signal
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert saved_steps == [12, 24]


def test_signal_during_final_save_is_deferred(faults):
    def interrupt_save(phase, operation, url):
        if (phase, operation) == ("before", "create") and url.endswith("safetensors"):
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGINT)

    faults.hook, checkpoint = interrupt_save, tpukit.SafeCheckpoint("run", save_freq=99)
    with pytest.raises(KeyboardInterrupt):
        run_training(make_job, checkpoint)
    assert tpukit.list_checkpoints("run")[-1].step == 24


def test_signal_interrupts_long_validation_and_resumes_exactly(monkeypatch):
    class InterruptValidation(ProbeCallback):
        def on_test_batch_end(self, batch, logs=None):
            if self.probe_state.epoch == 1:
                assert batch == 0
                signal.raise_signal(signal.SIGINT)

    def make_validation_job():
        return compile_model(), ARRAY_FIT_KWARGS | {"validation_data": (X, Y)}

    monkeypatch.setattr(validation_interrupt, "LONG_VALIDATION_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        run_training(
            make_validation_job, tpukit.SafeCheckpoint("run", save_freq=99), InterruptValidation()
        )
    assert run_training(
        make_validation_job, tpukit.SafeCheckpoint("run"), recorder := BatchRecorder()
    ) == run_training(make_validation_job)
    assert recorder.batches[0] == (1, 5)


def crash_while_generator_loads():
    def generate_batches():
        while True:
            time.sleep(1.5 * len(slow_flag))
            yield X[:8], Y[:8]

    slow_flag = []
    callbacks = CrashAtBatch((0, 2), lambda: slow_flag.append(True)), CrashAtBatch((0, 4))
    with pytest.raises(SimulatedCrash):
        run_training(
            lambda: (build_linear_model(), {"x": generate_batches()}),
            tpukit.SafeCheckpoint(),
            *callbacks,
        )


@requires_tf_backend
@pytest.mark.timeout(90)
def test_process_exits_after_crash_while_generator_is_loading():
    process.call_in_subprocess(crash_while_generator_loads)


def train_until_hangup(stream_type):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, it would be ignored.
    read_fd, write_fd = os.openpty() if stream_type == "terminal" else os.pipe()
    for stream_fd in (1, 2):
        os.dup2(write_fd, stream_fd)
    # The progress bar writes in between: Python handles a signal only after the current step.
    run_training(
        lambda: (build_linear_model(), ARRAY_FIT_KWARGS | {"verbose": 1}),
        tpukit.SafeCheckpoint("run"),
        CrashAtBatch((0, 2), lambda: os.close(read_fd)),
        CrashAtBatch((1, 2), lambda: signal.raise_signal(signal.SIGHUP)),
    )


@requires_jax_backend
@pytest.mark.parametrize("stream_type", ["terminal", "pipe"])
def test_hangup_saves_checkpoint_although_output_is_closed(stream_type):
    process.call_in_subprocess(train_until_hangup, stream_type, expected_exit_code=-signal.SIGHUP)
    assert [checkpoint.step for checkpoint in tpukit.list_checkpoints("run")][-1:] == [9]


def test_second_sigint_is_not_deferred_after_a_save():
    def raise_sigint_twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The second SIGINT was deferred")

    with pytest.raises(KeyboardInterrupt):
        run_training(
            make_job, tpukit.SafeCheckpoint(save_freq=4), CrashAtBatch((1, 1), raise_sigint_twice)
        )


def test_fit_saves_checkpoints_outside_main_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(run_training, make_job, tpukit.SafeCheckpoint("run")).result()
    assert tpukit.list_checkpoints("run")[-1].step == 24


def test_auto_save_freq_follows_policy_and_saves_at_end(monkeypatch):
    monkeypatch.setattr(policy, "get_save_interval_seconds", lambda *_: 9999)
    enable_saves = CrashAtBatch(
        (2, 2), lambda: monkeypatch.setattr(policy, "get_save_interval_seconds", lambda *_: 0)
    )
    run_training(make_job, tpukit.SafeCheckpoint("run", keep=99), enable_saves)
    steps = [checkpoint.step for checkpoint in tpukit.list_checkpoints("run")]
    assert (steps[0], steps[-1]) == (15, 24)


@requires_tf_backend
def test_unsavable_random_state_is_reported(read_stderr):
    import tensorflow as tf

    def make_gamma_noise_job():
        noise = keras.layers.Lambda(lambda x: x * tf.random.gamma([], 1.0))
        return compile_model(
            keras.Sequential([keras.Input((4,)), noise, keras.layers.Dense(1)])
        ), ARRAY_FIT_KWARGS

    run_training(make_job, tpukit.SafeCheckpoint())
    assert "can't save" not in read_stderr()
    run_training(make_gamma_noise_job, tpukit.SafeCheckpoint())
    assert "RandomGamma, whose state TensorFlow can't save" in read_stderr()


@requires_keras3
def test_unsupported_backend_error_names_the_backend(monkeypatch):
    model = compile_model()
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(tpukit.TpukitError, match="torch backend"):
        model.fit(**ARRAY_FIT_KWARGS, callbacks=[tpukit.SafeCheckpoint()])
