"""Tests the compilation cache with Keras on JAX, in one process for each VM."""

import json
import logging
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

import tpukit
from tests.support import process
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    CrashAtBatch,
    SimulatedCrash,
    build_linear_model,
    requires_jax_backend,
    run_training,
)

pytestmark = [pytest.mark.keras, pytest.mark.core, requires_jax_backend]


@pytest.fixture(autouse=True)
def remove_test_suite_cache(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")


def train_and_print_misses(mode):
    import jax

    def kill_after_upload():
        while not any(
            len(json.loads(path.read_text())) == len(list(Path(".cache/compiled").iterdir()))
            for path in Path("durable").glob("*.json")
        ):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    missed_names = []
    logging.getLogger("jax._src.compiler").addFilter(
        lambda record: "CACHE MISS" in record.msg and missed_names.append(record.args[0])
    )
    jax.config.update("jax_explain_cache_misses", True)
    tpukit.connect()
    crash_callback = CrashAtBatch((2, 0) if mode == "kill" else None, kill_after_upload)
    weights, *_ = run_training(make_job, tpukit.SafeCheckpoint("run", save_freq=3), crash_callback)
    print(json.dumps([missed_names, b"".join(weights).hex()]))


def make_job():
    return build_linear_model(), ARRAY_FIT_KWARGS


def test_resume_on_new_vm_compiles_no_step_and_is_exact(monkeypatch):
    monkeypatch.setenv("TPUKIT_COMPILE_CACHE", "durable")
    process.call_in_subprocess(train_and_print_misses, "kill", expected_exit_code=-signal.SIGKILL)
    shutil.rmtree(".cache")
    monkeypatch.setenv("TPUKIT_CACHE_DIR", "new vm")
    stdout, stderr = process.call_in_subprocess(train_and_print_misses, "resume")
    missed_names, weights = json.loads(stdout)
    assert "Resuming at step" in stderr
    assert missed_names == []
    assert weights == b"".join(run_training(make_job)[0]).hex()
    assert {path.suffix for path in Path("run").rglob("*.*")} == {".json", ".safetensors"}


def resume_and_print_compiling_threads():
    import jax

    def make_distributed_job():
        tpukit.connect()
        return make_job()

    def record_thread(event, duration_seconds, fun_name="", **metadata):
        if event.endswith("backend_compile_duration") and "train_step" in fun_name:
            thread_names.append(threading.current_thread().name)

    thread_names = []
    with pytest.raises(SimulatedCrash):
        run_training(
            make_distributed_job, tpukit.SafeCheckpoint("run", save_freq=1), CrashAtBatch((1, 0))
        )
    jax.monitoring.register_event_duration_secs_listener(record_thread)
    run_training(make_distributed_job)
    baseline_count = len(thread_names)
    run_training(make_distributed_job, tpukit.SafeCheckpoint("run"))
    print(json.dumps([baseline_count, thread_names[baseline_count:]]))


@pytest.mark.parametrize("device_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_resume_compiles_step_while_reading_checkpoint(device_count):
    env = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={device_count}"}
    stdout, _ = process.call_in_subprocess(resume_and_print_compiling_threads, env=env)
    baseline_count, thread_names = json.loads(stdout)
    assert thread_names[0].startswith("tpukit-compile")
    assert len(thread_names) <= baseline_count


def check_user_settings_take_precedence():
    import jax

    def count_files_after_compile(size):
        tpukit.SafeCheckpoint()
        jax.numpy.ones(size)
        return [len(list(Path(name).glob("*-cache"))) for name in (".cache/compiled", "mine")]

    assert count_files_after_compile(1) == [entry_count := count_files_after_compile(1)[0], 0]
    assert entry_count > 0
    os.environ["TPUKIT_COMPILE_CACHE"] = "off"
    assert count_files_after_compile(2) == [entry_count, 0]
    del os.environ["TPUKIT_COMPILE_CACHE"]
    tpukit.connect()
    jax.config.update("jax_compilation_cache_dir", "mine")
    assert count_files_after_compile(3) == [entry_count, 1]


def test_callback_enables_cache_unless_it_is_off_or_user_configured():
    process.call_in_subprocess(check_user_settings_take_precedence)
