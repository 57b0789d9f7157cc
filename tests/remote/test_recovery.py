"""Tests that `fit` recovers with exact results when a real worker is killed in any phase."""

import collections
import contextlib
import functools
import os
import signal
import socket
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tpukit
from tests.support.training import (
    IS_LEGACY_KERAS,
    CrashAtBatch,
    ProbeCallback,
    PyDataset,
    X,
    Y,
    build_linear_model,
    build_mlp,
    compile_model,
    keras,
    mark_slow_except,
    requires_tf_backend,
    run_training,
)
from tests.support.worker import find_free_address
from tests.training.data.test_fast_forward import PIPELINES, assert_skips_batches
from tpukit.checkpoint.runs import run_directory
from tpukit.errors import WorkerError
from tpukit.remote import health_check
from tpukit.storage import open_storage

pytestmark = [pytest.mark.keras, requires_tf_backend, pytest.mark.xdist_group("connected")]
tf = pytest.importorskip("tensorflow")

X, Y = X[:32], Y[:32]
PACKAGE_PATH = tpukit.__path__[0] + os.sep


def make_dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(32).batch(8)


def make_cluster_job(
    cluster, inputs_fn=lambda: {"x": make_dataset()}, model_fn=compile_model, **kwargs
):
    def build_job():
        with cluster.strategy.scope():
            model = model_fn()
        return model, {"epochs": 3} | inputs_fn() | kwargs

    return build_job


def make_safe_checkpoint(**kwargs):
    return tpukit.SafeCheckpoint("run", **{"save_freq": 3, "resume": False} | kwargs)


def run_baseline_training(job):
    """Trains `job` without `SafeCheckpoint`. Keras 3.13 can hang or fail on streamed remote ops."""
    from tpukit.compat.tf import remote

    with remote.enable_fail_fast():
        return run_training(job)


def make_hook_callback(hook_name, action, skip_count=0):
    """Returns a callback that calls `action` once, in `hook_name`, after `skip_count` calls."""
    actions = iter([None] * skip_count + [action])
    method = lambda self, *args, **kwargs: (next(actions, None) or (lambda: None))()  # noqa: E731
    return type("Hook", (keras.callbacks.Callback,), {hook_name: method})()


def patch_with_action(target, action, skip_count=0):
    """Patches `target` to call `action` once, before the call that follows `skip_count` calls."""
    import pkgutil

    original_function, actions = pkgutil.resolve_name(target), iter([None] * skip_count + [action])

    def call_with_action(*args, **kwargs):
        (next(actions, None) or (lambda: None))()
        return original_function(*args, **kwargs)

    return mock.patch(target, call_with_action)


class EventRecorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.events = []

    def on_train_begin(self, logs=None):
        self.events.append("begin")

    def on_train_batch_end(self, batch, logs=None):
        self.events.append(batch)

    def on_epoch_end(self, epoch, logs=None):
        logs["extra"] = epoch
        self.events.append(("epoch", epoch, logs["loss"]))

    def on_train_end(self, logs=None):
        self.events.append("end")


def run_batch_skipping_scenario(cluster, name):
    job = make_cluster_job(
        cluster,
        lambda: dict(zip(("x", "steps_per_epoch"), PIPELINES[name](), strict=True)),
        build_linear_model,
    )
    kill_callbacks = [
        CrashAtBatch(position, cluster.worker.kill_and_restart) for position in [(1, 2), (2, 3)]
    ]
    expected = run_baseline_training(job)
    with assert_skips_batches():
        assert run_training(job, make_safe_checkpoint(), *kill_callbacks) == expected


@pytest.mark.parametrize(
    "cluster_type", ["mirrored", pytest.param("default", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", mark_slow_except(["standard", "augmented, finite"], "the usual"))
def test_recovery_skips_batches_without_decoding(client_pool, cluster_type, name):
    client_pool.run_scenario(cluster_type, run_batch_skipping_scenario, name)


def run_every_phase_scenario(cluster):
    restart_worker = cluster.worker.kill_and_restart

    def build_job():
        model, fit_kwargs = make_cluster_job(
            cluster, lambda: {"x": make_dataset(), "validation_data": (X, -Y)}
        )()
        stateful_callbacks = [
            keras.callbacks.ReduceLROnPlateau(patience=0),
            keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        ]
        return model, fit_kwargs | {"epochs": 5, "callbacks": stateful_callbacks}

    baseline_recorder, recorder = EventRecorder(), EventRecorder()
    expected = run_training(build_job, baseline_recorder)
    kill_callbacks = [
        CrashAtBatch((0, 0), restart_worker),
        CrashAtBatch((1, 1), restart_worker),
        make_hook_callback("on_test_batch_begin", restart_worker, skip_count=1),
        make_hook_callback("on_epoch_end", restart_worker, skip_count=3),
        make_hook_callback("on_train_end", restart_worker),
    ]
    with (
        patch_with_action(
            "tpukit.checkpoint.writer.snapshot.SnapshotCopier.copy_arrays",
            restart_worker,
            skip_count=5,
        ),
        patch_with_action("tpukit.compat.tf.remote.rebuild_variable", restart_worker, skip_count=3),
    ):
        assert (
            run_training(build_job, recorder, *kill_callbacks, make_safe_checkpoint()) == expected
        )
    assert recorder.events == baseline_recorder.events

    model = recorder.model
    assert model.evaluate(X, Y, verbose=0)[0] > 0
    model.save("model.keras")
    previous_predictions = model.predict(X, verbose=0)
    model.fit(X, Y, verbose=0)
    assert not np.array_equal(model.predict(X, verbose=0), previous_predictions)


@pytest.mark.core
@pytest.mark.parametrize(
    "cluster_type", [pytest.param("mirrored", marks=pytest.mark.slow), "default"]
)
def test_recovers_from_kills_in_step_validation_snapshot_recovery_and_train_end(
    client_pool, cluster_type
):
    stderr_output = client_pool.run_scenario(cluster_type, run_every_phase_scenario)
    assert stderr_output.count("Lost the worker") == stderr_output.count("steps lost") == 6


def run_shared_shuffle_scenario(cluster):
    job = make_cluster_job(cluster, make_shared_shuffle_inputs)
    expected, restart_worker = run_baseline_training(job), cluster.worker.kill_and_restart
    with contextlib.ExitStack() as exit_stack:

        def restart_worker_twice():
            # The second kill comes when only the training data has its new seed generator.
            target = "tpukit.compat.tf.shuffle_state._find_seed_generators"
            exit_stack.enter_context(patch_with_action(target, restart_worker))
            restart_worker()

        kill_callback = CrashAtBatch((1, 1), restart_worker_twice)
        assert run_training(job, make_safe_checkpoint(), kill_callback) == expected


def test_shuffle_stays_shared_with_validation_after_failed_recovery(client_pool):
    assert "Recovered" in client_pool.run_scenario("mirrored", run_shared_shuffle_scenario)


def run_every_call_site_scenario(cluster):
    from tensorflow.python import pywrap_tfe

    call_counts, killed_sites = collections.Counter(), set()

    def execute_after_kill(execute_fn, *args):
        frames = [(f.f_code, line) for f, line in traceback.walk_stack(sys._getframe())]
        stack = tuple(frame for frame in frames if frame[0].co_filename.startswith(PACKAGE_PATH))
        if any(code.co_name == "_recover_from_failure" for code, _ in stack):
            call_counts[stack] += 1
            # The last call of a loop finds the most state changed, and the first the least.
            site = stack, call_counts[stack].bit_length() // 3
            if site not in killed_sites:
                killed_sites.add(site)
                call_counts.clear()
                cluster.worker.kill_and_restart()
        return execute_fn(*args)

    job = make_cluster_job(cluster, make_shared_shuffle_inputs, build_linear_model)
    expected = run_baseline_training(job)
    patches = {
        name: functools.partial(execute_after_kill, getattr(pywrap_tfe, name))
        for name in ("TFE_Py_Execute", "TFE_Py_FastPathExecute")
    }
    kill_callback = CrashAtBatch((1, 2), cluster.worker.kill_and_restart)
    checkpoint = make_safe_checkpoint(save_freq=2, max_restarts=999)
    with mock.patch.multiple(pywrap_tfe, **patches):
        assert run_training(job, checkpoint, kill_callback) == expected
    assert len(killed_sites) > 20


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_recovery_is_exact_after_a_kill_at_each_of_its_call_sites(client_pool):
    assert "Recovered" in client_pool.run_scenario("mirrored", run_every_call_site_scenario)


def run_tracing_scenario(cluster):
    # A recovery would otherwise roll back the list, and the worker's process with it.
    state = ProbeCallback(pending_kills=[]).probe_state

    class KillDuringTracing(keras.layers.Layer):
        def call(self, x, training=None):
            if training and state.pending_kills:
                state.pending_kills.pop()()
            return x

    job = make_cluster_job(
        cluster,
        model_fn=lambda: compile_model(
            keras.Sequential([*build_mlp().layers, KillDuringTracing()])
        ),
    )
    expected = run_training(job)
    state.pending_kills.append(cluster.worker.kill_and_restart)
    assert run_training(job, make_safe_checkpoint()) == expected


@pytest.mark.parametrize(
    "cluster_type", [pytest.param("mirrored", marks=pytest.mark.slow), "default"]
)
def test_recovers_from_kill_during_tracing(client_pool, cluster_type):
    assert "Recovered" in client_pool.run_scenario(cluster_type, run_tracing_scenario)


def run_train_end_scenario(cluster):
    job = make_cluster_job(cluster, epochs=1)
    expected = run_training(job)
    assert (
        run_training(
            job,
            make_safe_checkpoint(),
            make_hook_callback("on_train_end", cluster.worker.kill_and_restart),
        )
        == expected
    )


def test_kill_after_last_save_leaves_usable_model(client_pool):
    assert "Recovered" in client_pool.run_scenario("default", run_train_end_scenario)


def run_two_worker_scenario(cluster):
    job = make_cluster_job(cluster)
    kill_callbacks = [
        CrashAtBatch((1 + i, 1), worker.kill_and_restart)
        for i, worker in enumerate(cluster.workers)
    ]
    expected = run_training(job)
    assert run_training(job, make_safe_checkpoint(), *kill_callbacks) == expected


@pytest.mark.slow
def test_recovers_from_loss_of_either_of_two_workers(client_pool):
    assert client_pool.run_scenario("pair", run_two_worker_scenario).count("Recovered") == 2


def run_unavailable_worker_scenario(cluster, failure_mode):
    worker = cluster.worker

    def make_worker_unavailable():
        if failure_mode == "hangs":
            worker.process.send_signal(signal.SIGSTOP)
            return threading.Timer(7, worker.kill_and_restart).start()
        if failure_mode == "pauses":
            worker.process.send_signal(signal.SIGSTOP)
            return threading.Timer(7, worker.process.send_signal, [signal.SIGCONT]).start()
        worker.kill()
        worker.cluster[0] = find_free_address()
        return threading.Timer(4, worker.fork_process).start()

    job = make_cluster_job(cluster)
    expected = run_training(job)
    with mock.patch("tpukit.remote.health_check.WORKER_TIMEOUT_SECONDS", 2.5):
        assert (
            run_training(job, make_safe_checkpoint(), CrashAtBatch((1, 1), make_worker_unavailable))
            == expected
        )


@pytest.mark.parametrize(
    "failure_mode", ["hangs", pytest.param("pauses", marks=pytest.mark.slow), "moves"]
)
def test_recovery_waits_for_unavailable_worker(client_pool, failure_mode):
    stderr_output = client_pool.run_scenario(
        "mirrored", run_unavailable_worker_scenario, failure_mode
    )
    assert "Waiting up to" in stderr_output
    assert "Recovered" in stderr_output
    assert failure_mode == "moves" or "health check timed out" in stderr_output


def run_busy_worker_scenario(cluster):
    """Occupies every compute thread of the worker, as a long compilation does."""

    def sleep_on_worker():
        with remote.enable_fail_fast(), tf.device("/job:worker/task:0/device:CPU:0"):
            dataset = tf.data.Dataset.range(1)
            output_spec = {"output_types": [tf.int64], "output_shapes": [[]]}
            sleep_dataset = tf.raw_ops.SleepDataset(
                input_dataset=dataset._variant_tensor, sleep_microseconds=6_000_000, **output_spec
            )
            tf.raw_ops.DatasetToSingleElement(dataset=sleep_dataset, **output_spec)[0].numpy()

    from tpukit.compat.tf import remote

    watchdog = health_check.WorkerWatchdog()
    with mock.patch.object(health_check, "WORKER_TIMEOUT_SECONDS", 3):
        watchdog.watch_workers([cluster.worker.address])
    with ThreadPoolExecutor(thread_count := os.cpu_count()) as pool:
        futures = [pool.submit(sleep_on_worker) for _ in range(thread_count)]
    assert not watchdog.stop()
    assert not any(future.exception() for future in futures)


@pytest.mark.slow
def test_watchdog_does_not_time_out_busy_worker(client_pool):
    client_pool.run_scenario("default", run_busy_worker_scenario)


def run_second_address_change_scenario(cluster, function_name):
    def change_worker_address():
        cluster.worker.kill()
        cluster.worker.cluster[0] = find_free_address()
        cluster.worker.start()

    job = make_cluster_job(cluster)
    expected = run_training(job)
    with patch_with_action(f"tpukit.compat.tf.remote.{function_name}", change_worker_address):
        assert (
            run_training(job, make_safe_checkpoint(), CrashAtBatch((1, 1), change_worker_address))
            == expected
        )


@pytest.mark.parametrize(
    "function_name", mark_slow_except(["reconnect", "clear_error"], "reconnect")
)
def test_recovers_when_worker_address_changes_during_recovery(client_pool, function_name):
    """By default, TensorFlow would block indefinitely on the address that it just received."""
    assert "Recovered" in client_pool.run_scenario(
        "mirrored", run_second_address_change_scenario, function_name
    )


def run_broken_connection_scenario(cluster):
    def shut_down_connections():
        for descriptor in health_check._find_socket_descriptors(cluster.worker.address):
            with socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as connection:
                connection.shutdown(socket.SHUT_RDWR)
        time.sleep(1)

    def suspend_worker():
        cluster.worker.process.send_signal(signal.SIGSTOP)
        threading.Timer(7, cluster.worker.kill_and_restart).start()

    job = make_cluster_job(cluster)
    expected = run_training(job)
    assert (
        run_training(job, make_safe_checkpoint(), CrashAtBatch((0, 1), shut_down_connections))
        == expected
    )
    with mock.patch("tpukit.remote.health_check.WORKER_TIMEOUT_SECONDS", 2.5):
        assert (
            run_training(
                job,
                make_safe_checkpoint(),
                CrashAtBatch((0, 1), shut_down_connections),
                CrashAtBatch((2, 1), suspend_worker),
            )
            == expected
        )


def test_recovers_from_broken_connection_and_still_detects_hang(client_pool):
    assert "health check timed out" in client_pool.run_scenario(
        "default", run_broken_connection_scenario
    )


class ShuffledPyDataset(PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(32)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        row_indices = self.order[index * 8 : index * 8 + 8]
        return X[row_indices], Y[row_indices]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def make_iterated_dataset():
    dataset = make_dataset()
    next(iter(dataset))
    return dataset


def make_table_lookup_dataset():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2.0]), 0.0)
    return make_dataset().map(lambda x, y: (x * table.lookup(tf.constant(1)), y))


def make_py_function_dataset():
    def double_features(x, y):
        return tf.ensure_shape(tf.py_function(lambda x: x * 2, [x], tf.float32), [None, 4]), y

    return make_dataset().map(double_features)


def make_augmented_dataset():
    brightness_layer = keras.layers.RandomBrightness(0.2, (-9, 9), seed=3)
    return make_dataset().map(
        lambda x, y: (brightness_layer(x[:, :, None], training=True)[..., 0], y)
    )


def make_shared_shuffle_inputs():
    dataset = make_dataset()
    return {"x": dataset.skip(1), "validation_data": dataset.take(1)}


def make_self_zipped_dataset():
    dataset = make_dataset()
    return tf.data.Dataset.zip(dataset, dataset).map(
        lambda left, right: (left[0] + right[0], left[1] + right[1])
    )


def make_shared_augmentation_inputs():
    dataset = make_augmented_dataset()
    return {"x": dataset, "validation_data": dataset.map(lambda x, y: (x, -y))}


def make_variable_scale_inputs():
    scale = tf.Variable(1.0)

    class ScaleScheduler(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            scale.assign(2.0 + epoch)

    return {"x": make_dataset().map(lambda x, y: (x * scale, y)), "callbacks": [ScaleScheduler()]}


INPUT_FACTORIES = {
    "variable set by callback": lambda strategy: make_variable_scale_inputs(),
    "shared shuffle": lambda strategy: make_shared_shuffle_inputs(),
    "shuffle zipped with itself": lambda strategy: {"x": make_self_zipped_dataset()},
    "shared dataset": lambda strategy: dict.fromkeys(("x", "validation_data"), make_dataset()),
    "shared augmentation": lambda strategy: make_shared_augmentation_inputs(),
    "arrays": lambda strategy: {
        "x": X,
        "y": Y,
        "batch_size": 8,
        "validation_data": make_iterated_dataset(),
    },
    "PyDataset": lambda strategy: {
        "x": ShuffledPyDataset(),
        "validation_data": ShuffledPyDataset(),
    },
    "previously iterated": lambda strategy: {
        "x": make_iterated_dataset().repeat(),
        "steps_per_epoch": 3,
    },
    "table": lambda strategy: {"x": make_table_lookup_dataset()},
    "py_function": lambda strategy: {"x": make_py_function_dataset()},
    "augmented": lambda strategy: {"x": make_augmented_dataset()},
    "distributed": lambda strategy: {
        "x": strategy.experimental_distribute_dataset(make_dataset().repeat()),
        "steps_per_epoch": 4,
    },
    "from function": lambda strategy: {
        "x": strategy.distribute_datasets_from_function(
            lambda _: tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(3)
        ),
        "steps_per_epoch": 4,
    },
}


FAST_INPUT_NAMES = "arrays", "PyDataset", "distributed", "shared shuffle", "shared augmentation"


def run_input_type_scenario(cluster, name):
    job = make_cluster_job(cluster, lambda: INPUT_FACTORIES[name](cluster.strategy))
    expected = run_baseline_training(job)
    assert (
        run_training(
            job, make_safe_checkpoint(), CrashAtBatch((1, 2), cluster.worker.kill_and_restart)
        )
        == expected
    )


@pytest.mark.parametrize("name", mark_slow_except(INPUT_FACTORIES, *FAST_INPUT_NAMES))
def test_recovery_is_exact_for_each_input_type(client_pool, name):
    cluster_type = (
        "mirrored" if name in ("distributed", "from function", "previously iterated") else "default"
    )
    assert "Recovered" in client_pool.run_scenario(cluster_type, run_input_type_scenario, name)


def run_late_epoch_scenario(cluster, steps_per_epoch):
    job = make_cluster_job(
        cluster,
        make_shared_shuffle_inputs,
        epochs=7,
        steps_per_epoch=steps_per_epoch,
        validation_steps=steps_per_epoch and 1,
    )
    expected = run_baseline_training(job)
    kill_callbacks = [
        CrashAtBatch((4, 0), cluster.worker.kill_and_restart),
        CrashAtBatch((6, 0), cluster.worker.kill_and_restart),
    ]
    assert run_training(job, make_safe_checkpoint(), *kill_callbacks) == expected


@pytest.mark.slow
# tf_keras stops training when the dataset is exhausted.
@pytest.mark.parametrize("steps_per_epoch", [None] if IS_LEGACY_KERAS else [None, 2])
def test_recovers_from_kills_after_many_epochs(client_pool, steps_per_epoch):
    assert (
        client_pool.run_scenario("mirrored", run_late_epoch_scenario, steps_per_epoch).count(
            "Recovered"
        )
        == 2
    )


def run_unknown_length_scenario(cluster):
    def make_filtered_dataset():
        return make_dataset().filter(lambda *batch: True)

    job = make_cluster_job(
        cluster, lambda: {"x": make_filtered_dataset(), "validation_data": make_filtered_dataset()}
    )
    expected = run_baseline_training(job)
    assert (
        run_training(
            job, make_safe_checkpoint(), CrashAtBatch((1, 2), cluster.worker.kill_and_restart)
        )
        == expected
    )


def test_recovers_with_dataset_of_unknown_length(client_pool):
    assert client_pool.run_scenario("default", run_unknown_length_scenario).count("Recovered") == 1


def run_batch_fetch_scenario(cluster):
    from tensorflow.python.distribute.input_lib import DistributedIteratorBase as Iterator

    def make_uneven_dataset():  # One replica gets no rows of the last batch.
        return make_dataset().unbatch().take(25).batch(8)

    def record_fetch(iterator):
        eager_flags.append(tf.executing_eagerly())
        return original_function(iterator)

    job = make_cluster_job(
        cluster,
        lambda: {"x": make_uneven_dataset(), "validation_data": make_uneven_dataset()},
        build_linear_model,
        epochs=2,
    )
    expected, original_function, eager_flags = (
        run_baseline_training(job),
        Iterator.get_next_as_optional,
        [],
    )
    with mock.patch.object(Iterator, "get_next_as_optional", record_fetch):
        assert run_training(job, make_safe_checkpoint()) == expected
    assert not any(eager_flags)


def test_distributed_batch_is_fetched_in_one_worker_call(client_pool):
    client_pool.run_scenario("mirrored", run_batch_fetch_scenario)


def run_text_model_scenario(cluster):
    sentences = np.array([f"w{i % 5} w{i % 3}" for i in range(32)], object)

    def build_model():
        layers = keras.layers
        vectorizer = layers.TextVectorization(output_mode="tf_idf")
        vectorizer.adapt(sentences.astype(str))
        lookup = layers.StringLookup(vocabulary=["w0 w0", "w1 w1"], output_mode="one_hot")
        text_input = keras.Input((), dtype="string")
        features = layers.Concatenate()(
            [
                vectorizer(text_input),
                keras.layers.Lambda(lambda x: tf.cast(x, "float32"), output_shape=(3,))(
                    lookup(text_input)
                ),
            ]
        )
        normalized_features = layers.Normalization(mean=np.arange(9.0), variance=np.ones(9))(
            features
        )
        return compile_model(keras.Model(text_input, layers.Dense(1)(normalized_features)))

    def make_fit_inputs():
        return {"x": tf.data.Dataset.from_tensor_slices((sentences, Y)).batch(8)}

    job = make_cluster_job(cluster, make_fit_inputs, build_model)
    expected = run_training(job)
    assert (
        run_training(
            job, make_safe_checkpoint(), CrashAtBatch((1, 2), cluster.worker.kill_and_restart)
        )
        == expected
    )


def test_recovery_rebuilds_layer_tables_and_tensors(client_pool):
    stderr_output = client_pool.run_scenario("default", run_text_model_scenario)
    assert "Recovered" in stderr_output
    assert "can't be rebuilt" not in stderr_output


def run_dataset_reuse_scenario(cluster):
    dataset, unused_dataset = make_dataset(), make_dataset()
    crash_callback = CrashAtBatch((1, 2), cluster.worker.kill_and_restart)
    with mock.patch(
        "tpukit.checkpoint.store.checkpoint_store.CheckpointStore.load", side_effect=AssertionError
    ):
        run_training(
            make_cluster_job(cluster, lambda: {"x": dataset}),
            make_safe_checkpoint(),
            crash_callback,
        )
    assert sum(len(x) for x, _ in dataset.map(lambda x, y: (x + 1, y))) == 32
    crash_callback.model.fit(
        dataset,
        verbose=0,
        callbacks=[make_safe_checkpoint(), CrashAtBatch((0, 2), cluster.worker.kill_and_restart)],
    )
    first_fingerprint, second_fingerprint = (
        run.record.fingerprint["sections"] for run in run_directory.find_runs(open_storage("run"))
    )
    # The rebuilt dataset keeps its fingerprint, so a new process would find the run too.
    assert first_fingerprint["data"]["fields"] == second_fingerprint["data"]["fields"]
    with pytest.raises(tpukit.TpukitError, match="Rebuild it"):
        crash_callback.model.evaluate(unused_dataset, verbose=0)


def test_recovery_from_memory_rebuilds_fit_datasets_and_invalidates_others(client_pool):
    stderr_output = client_pool.run_scenario("mirrored", run_dataset_reuse_scenario)
    assert "from step 6, with 0 steps lost" in stderr_output


def run_external_variable_scenario(cluster):
    def build_model():
        external_variable = tf.Variable(2.0, name="external")
        scale = keras.layers.Lambda(lambda x: x * external_variable.read_value(), output_shape=(4,))
        return compile_model(keras.Sequential([keras.Input((4,)), scale, keras.layers.Dense(1)]))

    job = make_cluster_job(cluster, model_fn=build_model)
    expected = run_training(job)
    with pytest.raises(WorkerError, match=r"(?s)variable external.*run this again"):
        run_training(
            job, make_safe_checkpoint(), CrashAtBatch((1, 2), cluster.worker.kill_and_restart)
        )
    reconnect_to_cluster(cluster)
    assert run_training(job, make_safe_checkpoint(resume=True)) == expected


def reconnect_to_cluster(cluster):
    from tpukit.compat.tf import remote

    health_check.query_incarnation(cluster.worker.address, 60, wait_for_ready=True)
    for _ in range(25):  # TensorFlow briefly rejects an address that has just failed.
        time.sleep(0.2 * remote.has_unreachable_worker(cluster.resolver.cluster_spec()))
    remote.reconnect(cluster.resolver.cluster_spec())
    remote.rebuild_strategy(cluster.strategy)


@pytest.mark.skipif(IS_LEGACY_KERAS, reason="tf_keras itself rejects such a Lambda")
def test_unrecoverable_variable_is_reported_before_worker_loss(client_pool):
    stderr_output = client_pool.run_scenario("default", run_external_variable_scenario)
    assert stderr_output.index("can't be rebuilt") < stderr_output.index("Lost the worker")


def run_silent_failure_scenario(cluster):
    def restart_worker_and_disable_updates():
        cluster.worker.kill_and_restart()
        vars(crash_callback.model.optimizer)["apply_gradients"] = lambda *args, **kwargs: None

    crash_callback = CrashAtBatch((1, 2), restart_worker_and_disable_updates)
    with pytest.raises(WorkerError, match="did not advance the optimizer"):
        run_training(make_cluster_job(cluster), make_safe_checkpoint(), crash_callback)
    original_function = tpukit.training.state.variables.assign_arrays

    def assign_all_but_first(variables_by_name, saved_arrays):
        return original_function(dict(list(variables_by_name.items())[1:]), saved_arrays)

    with (
        mock.patch("tpukit.training.state.variables.assign_arrays", assign_all_but_first),
        pytest.raises(WorkerError, match="weights/0 differs from its saved value"),
    ):
        run_training(
            make_cluster_job(cluster),
            make_safe_checkpoint(),
            CrashAtBatch((1, 2), cluster.worker.kill_and_restart),
        )


def test_recovery_verifies_optimizer_progress_and_restored_variables(client_pool):
    client_pool.run_scenario("default", run_silent_failure_scenario)
