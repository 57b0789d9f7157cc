"""Kills a real worker at random times during many runs, and times each recovery.

python -m benchmarks.soak_worker [--kills 100]

A third of the kills are followed by a second kill, during or just after the recovery. Training then
makes progress before the next kill, because `fit` stops by design after three failures with no
progress. The worker restarts at a new address half of the time.
"""

import argparse
import contextlib
import gc
import io
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from functools import partial

import numpy as np
import psutil

import tpukit
from benchmarks.common import print_table, run_interleaved
from tests.support.worker import WorkerProcess, find_free_address, restrict_to_loopback

KILLS_PER_RUN, SAVE_FREQ = 10, 5


class WorkerKiller(threading.Thread):
    """A thread that kills and restarts `worker` at random times, at most `max_kills` times."""

    def __init__(self, worker, rng, max_kills):
        super().__init__(daemon=True)
        self.worker, self.rng, self.max_kills = worker, rng, max_kills
        self.restart_times = []
        self.step_semaphore, self.training_ended = threading.Semaphore(0), threading.Event()
        self.kill_lock = threading.Lock()

    def run(self):
        while len(self.restart_times) < self.max_kills and not self.training_ended.is_set():
            self.step_semaphore = threading.Semaphore(0)
            for _ in range(self.rng.randint(SAVE_FREQ + 4, 25)):
                while not (
                    self.step_semaphore.acquire(timeout=0.1) or self.training_ended.is_set()
                ):
                    pass
            self.kill_and_restart(max_delay_seconds=0.3)
            if self.rng.random() < 1 / 3:
                self.kill_and_restart(max_delay_seconds=2)

    def kill_and_restart(self, max_delay_seconds):
        self.training_ended.wait(self.rng.uniform(0, max_delay_seconds))
        with self.kill_lock:
            if self.training_ended.is_set() or len(self.restart_times) == self.max_kills:
                return
            self.worker.kill()
            if self.rng.random() < 1 / 2:
                self.worker.cluster[0] = find_free_address()
            self.worker.start()
            self.restart_times.append(time.monotonic())


def run_soak(worker, total_kills):
    """Trains until `worker` was killed `total_kills` times; returns the number of inexact runs."""
    import keras
    import tensorflow as tf

    class Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
        def cluster_spec(self):
            return tf.train.ClusterSpec({"worker": worker.cluster})

    strategy = tpukit.connect(Resolver(tf.train.ClusterSpec({}), worker.address, rpc_layer="grpc"))
    x = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")
    recovery_seconds = {}  # keyed by the worker's restart time

    class RecoveryTimer(keras.callbacks.Callback):
        # With `get_state`, the callback also receives the steps that a recovery replays.
        def get_state(self):
            return {}

        def set_state(self, state):
            pass

        def on_train_batch_begin(self, batch, logs=None):
            self.step_start_time = time.monotonic()

        def on_train_batch_end(self, batch, logs=None):
            for restart_time in killer.restart_times[-1:]:
                if restart_time < self.step_start_time:
                    recovery_seconds.setdefault(restart_time, self.step_start_time - restart_time)
            killer.step_semaphore.release()

        def on_train_end(self, logs=None):
            # Stop the kills, because nothing recovers the model after `fit` returns.
            with killer.kill_lock:
                killer.training_ended.set()

    def train_model(*callbacks, epochs=20):
        keras.utils.set_random_seed(0)
        dataset = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).shuffle(64).batch(8)
        with strategy.scope():
            hidden_layers = keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.2)
            model = keras.Sequential([keras.Input((8,)), *hidden_layers, keras.layers.Dense(1)])
            model.compile("adam", "mse")
        fit_kwargs = {
            "validation_data": dataset.take(2),
            "epochs": epochs,
            "shuffle": False,
            "verbose": 0,
        }
        history = model.fit(dataset, callbacks=list(callbacks), **fit_kwargs).history
        return history | {"weights": [weight.tobytes() for weight in model.get_weights()]}

    def measure_step_seconds(*callbacks):
        start_times = []
        record_start = lambda batch, logs: start_times.append(time.perf_counter())  # noqa: E731
        train_model(
            keras.callbacks.LambdaCallback(on_train_batch_begin=record_start), *callbacks, epochs=5
        )
        return statistics.median(np.diff(start_times))

    with tempfile.TemporaryDirectory() as directory:
        idle_checkpoint = tpukit.SafeCheckpoint(directory, save_freq=10**9, resume=False)
        step_seconds = run_interleaved(
            {
                "none": measure_step_seconds,
                "tpukit": partial(measure_step_seconds, idle_checkpoint),
            },
            5,
        )
    print_table("A tiny model's step on the worker, ms", step_seconds, 1e-3)

    expected, rng, process = train_model(), random.Random(0), psutil.Process()
    kill_count = mismatch_count = 0
    print("kills  memory MB  threads  open files")
    while kill_count < total_kills:
        killer = WorkerKiller(worker, rng, min(KILLS_PER_RUN, total_kills - kill_count))
        killer.start()
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stderr(io.StringIO()):
            checkpoint = tpukit.SafeCheckpoint(directory, save_freq=SAVE_FREQ)
            actual = train_model(checkpoint, RecoveryTimer())
        if differing_parts := [name for name in expected if actual[name] != expected[name]]:
            mismatch_count += 1
            print(f"This run differed in: {', '.join(differing_parts)}")
        killer.join()
        kill_count += len(killer.restart_times)
        gc.collect()
        megabytes = process.memory_info().rss / 1e6
        print(
            f"{kill_count:5} {megabytes:10.0f} {process.num_threads():8} {process.num_fds():11}",
            flush=True,
        )
    print(
        f"{kill_count} kills. Every fit returned, and {mismatch_count} differed from the "
        "uninterrupted run."
    )
    print("From the worker's return to the next step, excluding that step's tracing:")
    print(
        f"  median {statistics.median(recovery_seconds.values()):.2f} s, "
        f"at most {max(recovery_seconds.values()):.2f} s"
    )
    return mismatch_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    restrict_to_loopback()
    with tempfile.TemporaryDirectory() as os.environ["TPUKIT_CACHE_DIR"], WorkerProcess() as worker:
        sys.exit(bool(run_soak(worker, parser.parse_args().kills)))
