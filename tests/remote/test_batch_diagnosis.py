"""Tests that user errors are never retried, and that repeated worker crashes are diagnosed."""

import contextlib
import os
import threading
from unittest import mock

import numpy as np
import psutil
import pytest

from tests.remote.test_recovery import (
    X,
    Y,
    make_cluster_job,
    make_dataset,
    make_safe_checkpoint,
    reconnect_to_cluster,
    tf,
)
from tests.support.training import (
    CrashAtBatch,
    compile_model,
    keras,
    requires_tf_backend,
    run_training,
)
from tpukit.errors import WorkerError
from tpukit.remote import failure_policy
from tpukit.remote.failure_policy import WorkerFailure

pytestmark = [pytest.mark.keras, requires_tf_backend, pytest.mark.xdist_group("connected")]

TPU_ERROR_MESSAGES = {
    "AbortedError": "RecvTensor expects a different device incarnation: 123 vs. 456. Your worker "
    'job ("/job:worker/replica:0/task:0") was probably restarted. Check your worker job for the '
    "reason why it was restarted.",
    "UnavailableError": "Socket closed\nAdditional GRPC error information from remote target",
}


def make_raising_callback(error, position=(1, 1)):
    def raise_error():
        raise error

    return CrashAtBatch(position, raise_error)


def run_user_error_scenario(cluster):
    for error in (KeyError("user_key"), tf.errors.UnavailableError(None, None, "my database")):
        with pytest.raises(type(error)) as exc_info:
            run_training(
                make_cluster_job(cluster), make_safe_checkpoint(), make_raising_callback(error)
            )
        assert exc_info.value is error

    def make_invalid_inputs():
        scales = tf.data.Dataset.from_tensor_slices(["1", "1", "oops", "1"]).map(
            tf.strings.to_number
        )
        return {
            "x": tf.data.Dataset.zip(make_dataset(), scales).map(
                lambda batch, scale: (batch[0] * scale, batch[1])
            )
        }

    with pytest.raises(tf.errors.InvalidArgumentError, match="oops"):
        run_training(make_cluster_job(cluster, make_invalid_inputs), make_safe_checkpoint())
    with pytest.raises(ValueError, match=r"shape|[Dd]imensions"):
        run_training(
            make_cluster_job(cluster, lambda: {"x": X[:, :3], "y": Y}), make_safe_checkpoint()
        )


def test_user_errors_propagate_unchanged(client_pool):
    assert "Lost" not in client_pool.run_scenario("default", run_user_error_scenario)


def run_tpu_error_scenario(cluster):
    errors = [
        getattr(tf.errors, name)(None, None, message)
        for name, message in TPU_ERROR_MESSAGES.items()
    ]
    callbacks = [make_raising_callback(errors[0], (1, 1)), make_raising_callback(errors[1], (2, 1))]
    expected = run_training(make_cluster_job(cluster))
    assert run_training(make_cluster_job(cluster), make_safe_checkpoint(), *callbacks) == expected


def test_tpu_connection_errors_trigger_recovery(client_pool):
    assert client_pool.run_scenario("mirrored", run_tpu_error_scenario).count("Recovered") == 2


def run_fatal_record_scenario(cluster, steps_per_execution):
    """A NaN input makes the worker exceed its file size limit, so the kernel kills the worker."""
    worker, stop_event = cluster.worker, threading.Event()

    def restart_worker_until_stopped():
        while not stop_event.wait(0.05):
            if worker.process.is_running():
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.process.rlimit(psutil.RLIMIT_CORE, (0, 0))
                    worker.process.rlimit(psutil.RLIMIT_FSIZE, (1000, 1000))
            else:
                worker.fork_process()

    threading.Thread(target=restart_worker_until_stopped, daemon=True).start()
    oversized_file_path = os.path.abspath("oversized_file")

    class CrashOnNaN(keras.layers.Layer):
        def call(self, x):
            if tf.reduce_any(tf.math.is_nan(x)):
                tf.io.write_file(
                    oversized_file_path, tf.strings.reduce_join(tf.fill([1 << 20], "x"))
                )
            return x

        def compute_output_shape(self, shape):
            return shape

    CrashOnNaN.call = tf.function(CrashOnNaN.call)
    x_with_nan = X.copy()
    x_with_nan[22, 1] = np.nan

    def build_model():
        layers = [keras.Input((4,)), CrashOnNaN(), keras.layers.Dense(1)]
        return compile_model(keras.Sequential(layers), steps_per_execution=steps_per_execution)

    def make_fit_inputs():
        return {"x": tf.data.Dataset.from_tensor_slices((x_with_nan, Y)).batch(4)}

    with pytest.raises(WorkerError) as exc_info:
        run_training(
            make_cluster_job(cluster, make_fit_inputs, build_model),
            make_safe_checkpoint(),
            probe := CrashAtBatch(None),
        )
    message = str(exc_info.value)
    stop_event.set()
    for fragment in ("3 times in epoch 1 at step 6", "float32 (4, 4), from", "1 NaN", "1.0 times"):
        assert fragment in message, message
    assert np.isfinite(probe.model.predict(X, verbose=0)).all()


@pytest.mark.parametrize("steps_per_execution", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_batch_that_crashes_worker_is_diagnosed(client_pool, steps_per_execution):
    assert (
        client_pool.run_scenario("default", run_fatal_record_scenario, steps_per_execution).count(
            "Lost"
        )
        == 3
    )


def run_recovery_limit_scenario(cluster):
    restart_worker = cluster.worker.kill_and_restart

    def crash_during_recovery(*args):
        restart_worker()
        tf.random.uniform([]).numpy()

    with (
        mock.patch("tpukit.training.loop.TrainingLoop.fast_forward", crash_during_recovery),
        pytest.raises(WorkerError, match=r"lost 3 times.*max_restarts=2"),
    ):
        run_training(
            make_cluster_job(cluster),
            make_safe_checkpoint(max_restarts=2),
            CrashAtBatch((1, 1), restart_worker),
        )
    reconnect_to_cluster(cluster)
    with (
        mock.patch("tpukit.remote.rebuild.RESTART_TIMEOUT_SECONDS", 1),
        pytest.raises(WorkerError, match=r"Timed out after .* minutes waiting for the worker"),
    ):
        run_training(
            make_cluster_job(cluster),
            make_safe_checkpoint(),
            CrashAtBatch((1, 1), cluster.worker.kill),
        )
    cluster.worker.start()
    reconnect_to_cluster(cluster)


@pytest.mark.slow
def test_recovery_stops_at_max_restarts_and_restart_timeout(client_pool):
    client_pool.run_scenario("default", run_recovery_limit_scenario)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [([5, 5], False), ([5, 5, 5], True), ([5, 6, 5], True), ([5, 6, 7], False), ([1, 9, 9], False)],
)
def test_repeated_failure_requires_same_position_without_progress(steps, expected):
    assert (
        failure_policy.is_repeated_failure([WorkerFailure(0, step, step, True) for step in steps])
        is expected
    )
