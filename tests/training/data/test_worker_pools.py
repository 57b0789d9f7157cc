"""A `PyDataset` with workers resumes and handles signals under every start method."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import tpukit
from tests.support import process
from tests.support.training import (
    IS_LEGACY_KERAS,
    CrashAtBatch,
    PyDataset,
    SimulatedCrash,
    X,
    Y,
    build_linear_model,
    mark_slow_except,
    run_training,
)

pytestmark = [pytest.mark.keras, pytest.mark.core]

BATCH_COUNT = 80


class LoggedDataset(PyDataset):
    def __len__(self):
        return BATCH_COUNT

    def __getitem__(self, index):
        with open("loads.log", "a") as log:
            print(index, file=log)
        return X[index % 36 :][:8], Y[index % 36 :][:8]


class AugmentedDataset(LoggedDataset):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.rng.normal(size=x.shape).astype("float32"), y


class SlowDataset(LoggedDataset):
    def __getitem__(self, index):
        time.sleep(0.3)
        return super().__getitem__(index)


class SlowStartingDataset(LoggedDataset):
    """Signals the process group once, while the parent is still sending the dataset to a worker."""

    def __reduce__(self):
        return create_dataset_and_signal, (), vars(self) | {"padding": bytes(1 << 20)}


def create_dataset_and_signal():
    if os.path.exists("armed"):
        os.remove("armed")
        os.killpg(0, signal.SIGTERM)
    return SlowStartingDataset()


def configure_start_method(start_method):
    multiprocessing.set_start_method(start_method)
    multiprocessing.set_forkserver_preload([__name__])  # imports Keras once for all workers


def create_job(dataset_class, worker_count, **fit_kwargs):
    worker_kwargs = {"workers": worker_count, "use_multiprocessing": True}
    model = build_linear_model()
    # Build the model now. Otherwise Keras prefetches a varying number of batches to build it.
    model.train_on_batch(X[:8], Y[:8])
    input_kwargs = (
        {"x": dataset_class(), **worker_kwargs}
        if IS_LEGACY_KERAS
        else {"x": dataset_class(**worker_kwargs)}
    )
    return model, input_kwargs | {"epochs": 1, "shuffle": False} | fit_kwargs


def print_reload_count(start_method, dataset_name, worker_count):
    configure_start_method(start_method)

    def build_job():
        return create_job(globals()[dataset_name], int(worker_count))

    expected = run_training(build_job)
    with pytest.raises(SimulatedCrash):
        run_training(build_job, tpukit.SafeCheckpoint("run", save_freq=10), CrashAtBatch((0, 75)))
    os.remove("loads.log")
    assert run_training(build_job, tpukit.SafeCheckpoint("run")) == expected
    print(sum(int(index) < 70 for index in Path("loads.log").read_text().split()))


@pytest.mark.parametrize(
    "start_method", mark_slow_except(["fork", "forkserver", "spawn"], "forkserver")
)
@pytest.mark.parametrize("worker_count", mark_slow_except([1, 2], 2))
def test_resume_skips_batches_without_loading_them(start_method, worker_count):
    stdout, stderr = process.call_in_subprocess(
        print_reload_count, start_method, "LoggedDataset", worker_count
    )
    assert "Resuming at step 70" in stderr
    assert int(stdout) < 50  # Keras prefetches a varying number before it calls any callback.


@pytest.mark.parametrize("start_method", mark_slow_except(["fork", "forkserver"], "fork"))
def test_resume_is_exact_when_a_single_worker_samples_random_values(start_method):
    stdout, stderr = process.call_in_subprocess(
        print_reload_count, start_method, "AugmentedDataset", 1
    )
    assert "Resuming at step 70" in stderr
    assert int(stdout) >= 70


def train_until_signal(start_method, dataset_name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    configure_start_method(start_method)

    def report_progress():
        Path("armed").touch()
        print(flush=True)

    run_training(
        lambda: create_job(globals()[dataset_name], 2, epochs=3),
        tpukit.SafeCheckpoint("run", save_freq=1000),
        CrashAtBatch((0, 9), report_progress),
    )


def send_to_process_group(pid, signal_number):
    os.killpg(pid, signal_number)


def send_to_each_process(pid, signal_number):
    """Signals every process, as systemd does when a spot VM shuts down."""
    parent = psutil.Process(pid)
    for member in (parent, *parent.children(recursive=True)):
        member.send_signal(signal_number)


def assert_saves_and_exits(start_method, dataset_name, signal_name, send_signal):
    code = f"from {__name__} import *; train_until_signal({start_method!r}, {dataset_name!r})"
    with process.start_python(code, start_new_session=True) as child:
        try:
            child.stdout.readline()
            send_signal(child.pid, signal.Signals[signal_name])
            _, stderr = child.communicate(timeout=60)  # the workers keep these pipes open too
        except BaseException:
            os.killpg(child.pid, signal.SIGKILL)
            raise
    assert child.returncode == -signal.Signals[signal_name], stderr
    assert "Saved step" in stderr


@pytest.mark.parametrize(
    "start_method", mark_slow_except(["fork", "forkserver", "spawn"], "forkserver")
)
@pytest.mark.parametrize(
    ("signal_name", "send_signal"),
    [
        ("SIGTERM", send_to_process_group),
        pytest.param("SIGINT", send_to_process_group, marks=pytest.mark.slow),
        pytest.param("SIGTERM", send_to_each_process, marks=pytest.mark.slow),
    ],
)
def test_signal_to_all_processes_saves_and_ends_the_workers(start_method, signal_name, send_signal):
    assert_saves_and_exits(start_method, "SlowDataset", signal_name, send_signal)


@pytest.mark.slow
def test_signal_while_workers_start_saves_and_ends_the_workers():
    assert_saves_and_exits("forkserver", "SlowStartingDataset", "SIGTERM", lambda *_: None)
