"""Tests `connect` on JAX."""

import re

import pytest

import tpukit
from tests.support import process
from tests.support.training import X, Y, compile_model, keras, requires_jax_backend

pytestmark = [pytest.mark.keras, requires_jax_backend]


def call_on_devices(function, device_count):
    env = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={device_count}"}
    return process.call_in_subprocess(function, env=env | {"JAX_PLATFORMS": "cpu"})


def check_single_device():
    import jax

    compiled_names = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, fun_name="", **kwargs: (
            "backend_compile" in event and compiled_names.append(fun_name)
        )
    )
    with (strategy := tpukit.connect()).scope():
        compile_model().fit(X[:32], Y[:32], batch_size=16, epochs=3, verbose=0)
    assert sum("train_step" in name for name in compiled_names) == 1
    assert strategy.num_replicas_in_sync == 1


def test_train_step_compiles_once_on_one_device():
    call_on_devices(check_single_device, 1)


def check_four_devices():
    assert tpukit.connect().num_replicas_in_sync == 4
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.predict(X[:38], verbose=0)
    model.fit(X[:14], Y[:14], batch_size=8, epochs=2, verbose=0)
    tpukit.console.log_info("separator")
    for _ in range(2):
        model.fit(X[:12], Y[:12], batch_size=6, epochs=2, verbose=0)
    mesh = keras.distribution.DeviceMesh((2, 2), ["data", "model"])
    layout_map = keras.distribution.LayoutMap(mesh)
    model_parallel = keras.distribution.ModelParallel(layout_map=layout_map, batch_dim_name="data")
    keras.distribution.set_distribution(model_parallel)
    assert tpukit.connect() is keras.distribution.distribution() is model_parallel
    assert model_parallel.num_replicas_in_sync == 2


def test_connect_keeps_distribution_and_warns_once_per_fit_with_replicated_batches():
    _, stderr = call_on_devices(check_four_devices, 4)
    assert [text.count("multiple of 4") for text in stderr.split("separator")] == [0, 2]
    assert "Keeping the ModelParallel" in stderr


@pytest.mark.slow
def test_selftest_times_both_transfer_routes():
    stdout, _ = process.run_python("from tpukit.cli import main; main(['selftest'])")
    assert re.search(r"pinned memory .*B/s, asynchronous copy .*B/s; saves use asynchr", stdout)
