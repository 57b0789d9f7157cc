"""Tests training and resuming on multiple devices and multiple hosts."""

import os
import signal
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import tpukit
from tests.support import process
from tests.support.training import (
    IS_LEGACY_KERAS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    X,
    Y,
    assert_exact_resume,
    build_mlp,
    compile_model,
    keras,
    mark_slow_except,
    requires_jax_backend,
    requires_tensorflow,
    requires_tf_backend,
    run_training,
)
from tests.support.worker import find_free_address

pytestmark = pytest.mark.keras

FULL_BATCH_FIT_KWARGS = {"x": X[:40], "y": Y[:40], "batch_size": 8}


def make_job():
    return compile_model(), FULL_BATCH_FIT_KWARGS


def make_device_env(device_count):
    return {
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={device_count}",
        "JAX_PLATFORMS": "cpu",
    }


def create_model_parallel(mesh_shape, **kwargs):
    mesh = keras.distribution.DeviceMesh(mesh_shape, ["batch", "model"])
    layout_map = keras.distribution.LayoutMap(mesh)
    layout_map[".*sharded/kernel"] = (None, "model")
    return keras.distribution.ModelParallel(layout_map=layout_map, batch_dim_name="batch", **kwargs)


def build_shardable_model():
    layers = [
        keras.layers.Dense(8, name="sharded"),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(1),
    ]
    return compile_model(keras.Sequential([keras.Input((4,)), *layers]))


def check_partial_last_batch():
    def make_partial_batch_job(batch_size=16, **compile_kwargs):
        fit_kwargs = {"x": X, "y": Y, "batch_size": batch_size, "validation_data": (X[:9], Y[:9])}
        layers = [keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        return compile_model(keras.Sequential(layers), **compile_kwargs), fit_kwargs | {"epochs": 2}

    single_device_result = run_training(make_partial_batch_job)
    tpukit.connect()
    distributed_result = run_training(make_partial_batch_job)
    for actual, expected in zip(distributed_result[0], single_device_result[0], strict=True):
        np.testing.assert_allclose(
            *(np.frombuffer(buffer, "float32") for buffer in (actual, expected)), atol=1e-5
        )
    assert_exact_resume(make_partial_batch_job, crash_positions=[(0, 2), (1, 1)])
    model, fit_kwargs = make_partial_batch_job(steps_per_execution=2)
    model.fit(**fit_kwargs, verbose=0)
    assert model.predict(X[:3], verbose=0).shape == (3, 1)


@requires_jax_backend
def test_batch_not_divisible_by_device_count_matches_single_device():
    process.call_in_subprocess(check_partial_last_batch, env=make_device_env(8))


def check_eight_devices():
    assert tpukit.connect().device_mesh.shape == (8,)
    assert_exact_resume(make_job)
    with pytest.raises(SimulatedCrash):
        run_training(
            make_job,
            tpukit.SafeCheckpoint("interrupted", save_freq=1),
            crash_callback := CrashAtBatch((2, 2)),
        )
    np.savez("weights.npz", *crash_callback.model.get_weights())
    os.rename("run", "data parallel")
    keras.distribution.set_distribution(create_model_parallel((2, 4)))
    assert not build_shardable_model().weights[0].value.is_fully_replicated
    assert_exact_resume(lambda: (build_shardable_model(), FULL_BATCH_FIT_KWARGS))
    model, assigned_values, original_assign = build_shardable_model(), [], keras.Variable.assign
    with mock.patch.object(
        keras.Variable,
        "assign",
        lambda variable, value: assigned_values.append(value) or original_assign(variable, value),
    ):
        tpukit.restore(model, "run")
    # The array is assigned already sharded, so no device holds a full copy.
    assert assigned_values[0].sharding.shard_shape((4, 8)) == (4, 2)


def check_resume_on_one_device():
    model = build_mlp()
    tpukit.restore(model, "interrupted")
    np.testing.assert_equal(model.get_weights(), list(np.load("weights.npz").values()))
    recorder = BatchRecorder()
    with pytest.raises(SimulatedCrash):
        run_training(
            make_job,
            tpukit.SafeCheckpoint("interrupted", save_freq="epoch"),
            recorder,
            CrashAtBatch((2, 4)),
        )
    assert recorder.batches[0] == (2, 2)


@requires_jax_backend
def test_resume_is_exact_on_eight_devices_and_works_on_one():
    process.call_in_subprocess(check_eight_devices, env=make_device_env(8))
    check_resume_on_one_device()


@requires_jax_backend
@requires_tensorflow
def test_jax_checkpoint_resumes_on_tensorflow_backend():
    with pytest.raises(SimulatedCrash):
        run_training(
            make_job,
            tpukit.SafeCheckpoint("interrupted", save_freq=1),
            crash_callback := CrashAtBatch((2, 2)),
        )
    np.savez("weights.npz", *crash_callback.model.get_weights())
    process.call_in_subprocess(check_resume_on_one_device, env={"KERAS_BACKEND": "tensorflow"})


def check_mirrored_strategy():
    import tensorflow as tf

    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def make_distributed_job():
        dataset = tf.data.Dataset.from_tensor_slices((X[:40], Y[:40])).shuffle(40).batch(8)
        with strategy.scope():
            return compile_model(), {
                "x": dataset,
                "validation_data": dataset if not IS_LEGACY_KERAS else None,
            }

    assert_exact_resume(make_distributed_job)


@requires_tf_backend
@pytest.mark.slow
def test_resume_is_exact_under_mirrored_strategy():
    process.call_in_subprocess(check_mirrored_strategy)


def run_host(process_index, coordinator_address, scenario):
    import jax

    process_index = int(process_index)
    jax.distributed.initialize(coordinator_address, num_processes=2, process_id=process_index)
    keras.distribution.set_distribution(distribution := create_model_parallel((1, 4)))
    distribution.auto_shard_dataset = False

    def train_model(*callbacks):
        keras.utils.set_random_seed(1)
        model = build_shardable_model()
        history = model.fit(**FULL_BATCH_FIT_KWARGS, epochs=4, verbose=0, callbacks=list(callbacks))
        shards = [
            shard.data for weight in model.weights for shard in weight.value.addressable_shards
        ]
        return [np.asarray(shard).tobytes() for shard in shards], history.history

    # Simulates a TPU slice on which no distributed client was started.
    if scenario == "resume without client":
        jax.devices()
        mock.patch("jax._src.distributed.global_state", mock.Mock(client=None)).start()
    if scenario == "crash":
        kill_callback = CrashAtBatch(
            (2, 3) if process_index else None, lambda: signal.raise_signal(signal.SIGKILL)
        )
        train_model(tpukit.SafeCheckpoint("run", save_freq=2), kill_callback)
    else:
        recorder = BatchRecorder()
        assert train_model(tpukit.SafeCheckpoint("run"), recorder) == train_model()
        # JAX's preemption handler records SIGTERM and lets the process continue.
        signal.raise_signal(signal.SIGTERM)
        print("resumed at", recorder.batches[0])


@requires_jax_backend
@pytest.mark.parametrize(
    "scenario", mark_slow_except(["resume", "resume without client"], "resume")
)
def test_two_hosts_write_their_own_shards_and_resume_from_the_same_step(
    working_directory, scenario
):
    def launch_hosts(scenario):
        code = f"import sys; from {__name__} import run_host; run_host(*sys.argv[1:])"
        coordinator_address = find_free_address()
        return [
            process.start_python(code, index, coordinator_address, scenario, env=make_device_env(2))
            for index in (0, 1)
        ]

    surviving_host, killed_host = launch_hosts("crash")
    _, stderr = killed_host.communicate()
    surviving_host.kill()  # as the launcher of a TPU pod does
    surviving_host.communicate()
    assert killed_host.returncode == -signal.SIGKILL, stderr
    latest_checkpoint = tpukit.list_checkpoints("run")[-1]
    [run_directory] = working_directory.glob("run/run-*")
    arrays_by_host = [
        safetensors.numpy.load_file(run_directory / file.name) for file in latest_checkpoint.files
    ]
    assert [
        sorted(name for name in arrays if name.startswith("weights/0")) for arrays in arrays_by_host
    ] == [
        ["weights/0[0:4,0:2]", "weights/0[0:4,2:4]"],
        ["weights/0[0:4,4:6]", "weights/0[0:4,6:8]"],
    ]
    for host in launch_hosts(scenario):
        stdout, stderr = host.communicate()
        assert f"resumed at {divmod(latest_checkpoint.step, 5)}" in stdout, stderr
    assert tpukit.restore(build_shardable_model(), "run").step == 20
