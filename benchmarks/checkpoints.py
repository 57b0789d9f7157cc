"""Compares SafeCheckpoint with Keras's callbacks, on the backend that KERAS_BACKEND selects.

python -m benchmarks.checkpoints [--repeats 5] [SECTION ...]
"""

import contextlib
import io
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import keras
import numpy as np

import tpukit
from benchmarks.common import (
    PeakMemoryMonitor,
    fsync_files,
    get_size_bytes,
    measure_seconds,
    print_report,
    print_table,
    run_in_subprocess,
    run_interleaved,
    run_sections,
)

WIDTH, DEPTH = 2048, 8  # 134 MB of weights, and 403 MB with Adam's state


def build_model(width=WIDTH, depth=DEPTH):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, "tanh") for _ in range(depth)]
    model = keras.Sequential([keras.Input((width,)), *layers])
    model.compile("adam", "mse", jit_compile=True)  # as on a TPU
    return model


def make_checkpoint_callback(name, directory, save_freq):
    """Returns the callback `name`, with its best usual settings for weights and optimizer state."""
    if name == "tpukit":
        return tpukit.SafeCheckpoint(directory, save_freq=save_freq, keep=1, resume=False)
    if name == "BackupAndRestore":
        return keras.callbacks.BackupAndRestore(
            directory, save_freq=save_freq, delete_checkpoint=False
        )
    if name == "ModelCheckpoint":
        path = f"{directory}/model.weights.h5"
        return keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=save_freq)
    return keras.callbacks.OrbaxCheckpoint(directory, save_freq=save_freq, max_to_keep=1)


CALLBACK_NAMES = "tpukit", "BackupAndRestore", "ModelCheckpoint", "OrbaxCheckpoint"


class StepTimer(keras.callbacks.Callback):
    """Records when each step starts, and when its computation finishes."""

    def __init__(self):
        super().__init__()
        self.start_times, self.end_times = [], []

    def on_train_batch_begin(self, batch, logs=None):
        self.start_times.append(time.perf_counter())

    def on_train_batch_end(self, batch, logs=None):
        # Keras has read the values in `logs`, which blocks until the step finishes.
        self.end_times.append(time.perf_counter())


def fit_model(model, step_count, *callbacks):
    x = np.ones((step_count * 2, model.input_shape[1]), "float32")
    with contextlib.redirect_stderr(io.StringIO()):
        model.fit(x, x, batch_size=2, shuffle=False, verbose=0, callbacks=list(callbacks))


def get_state_variables(model):
    return [*model.variables, *model.optimizer.variables]


def restore_model(name, model, directory):
    """Restores `model` from the files of the callback `name`, and waits for the assignments."""
    if name == "tpukit":
        tpukit.restore(model, directory)
    elif name == "OrbaxCheckpoint":
        model.load_weights(directory)
    else:
        model.load_weights(
            f"{directory}/{'model' if name == 'ModelCheckpoint' else 'latest'}.weights.h5"
        )
    float(np.asarray(get_state_variables(model)[-1].value).ravel()[0])


class FsyncCallback(keras.callbacks.Callback):
    """Calls fsync on the files of a Keras callback after each save, to match tpukit."""

    def __init__(self, directory, save_freq):
        super().__init__()
        self.directory, self.save_freq = directory, save_freq

    def on_train_batch_end(self, batch, logs=None):
        if (batch + 1) % self.save_freq == 0:
            fsync_files(self.directory)

    def on_train_end(self, logs=None):
        fsync_files(self.directory)


def measure_ten_saves(title, model, save_freq, repeats):
    """Prints the cost of ten saves of `model`, `save_freq` steps apart, for each callback."""
    fit_model(model, 2)

    def run_trial(name):
        timer = StepTimer()
        with tempfile.TemporaryDirectory() as work_directory:
            directory = f"{work_directory}/run"
            callbacks = (
                [make_checkpoint_callback(name.partition(",")[0], directory, save_freq)]
                if name != "none"
                else []
            )
            if name == "tpukit, base stored already":
                fit_model(model, 1, make_checkpoint_callback("tpukit", directory, save_freq))
            elif name in CALLBACK_NAMES[1:]:
                callbacks.append(FsyncCallback(directory, save_freq))
            metrics = {
                "whole fit, s": measure_seconds(
                    lambda: fit_model(model, 10 * save_freq, timer, *callbacks)
                )
            }
            gap_seconds = np.subtract(timer.start_times[1:], timer.end_times[:-1])
            if name in CALLBACK_NAMES:
                metrics |= {
                    "blocked per save, ms": 1000 * statistics.median(sorted(gap_seconds)[-9:]),
                    "stored, MB": get_size_bytes(directory) / 1e6,
                    "restore, ms": 1000
                    * measure_seconds(lambda: restore_model(name, model, directory)),
                }
        return metrics

    has_frozen_weights = len(model.trainable_weights) < len(model.weights)
    names = "none", *CALLBACK_NAMES, *["tpukit, base stored already"] * has_frozen_weights
    results = run_interleaved({name: partial(run_trial, name) for name in names}, repeats)
    baseline_seconds = statistics.median(run["whole fit, s"] for run in results["none"])
    for run in (run for name in names[1:] for run in results[name]):
        run["added by ten saves, s"] = run.pop("whole fit, s") - baseline_seconds
    print_report(title, results)


def benchmark_full_training(repeats):
    measure_ten_saves("403 MB of state", build_model(), 10, repeats)


def build_lora_model():
    """Returns a model with 1.07 GB of frozen weights. One LoRA layer keeps the steps short."""
    model = build_model(4096, 16)
    for layer in model.layers[:-1]:
        layer.trainable = False
    model.layers[-1].enable_lora(64)
    model.compile("adam", "mse", jit_compile=True)
    return model


def benchmark_fine_tuning(repeats):
    measure_ten_saves("A frozen base of 1.07 GB, with LoRA", build_lora_model(), 5, repeats)


def benchmark_deduplication(repeats):
    """Prints the write amplification of a save, and the disk usage of three fine-tuning runs."""
    model = build_lora_model()
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(3):
            fit_model(model, 3, tpukit.SafeCheckpoint(directory, save_freq=1, resume=False))
        *_, previous, latest = tpukit.list_checkpoints(directory)
        array_file_bytes = sum(file.size for file in latest.files if latest.is_writer_of(file.name))
        written_bytes = array_file_bytes + max(
            map(get_size_bytes, Path(directory).glob(f"run-0003*/{latest.manifest_name}"))
        )
        previous_keys = {metadata.content_key for metadata in previous.arrays.values()}
        changed_bytes = sum(
            metadata.nbytes
            for metadata in latest.arrays.values()
            if metadata.content_key not in previous_keys
        )
        frozen_bytes = sum(np.prod(weight.shape) * 4 for weight in model.non_trainable_weights)
        print(f"\nA later save writes {written_bytes / changed_bytes:.3f} times what changed.")
        print(f"Three experiments store {get_size_bytes(directory) / frozen_bytes:.3f} bases.")


def benchmark_idle_overhead(repeats):
    """Prints the step time with and without SafeCheckpoint, when no save is due."""
    model = build_model(4, 1)
    fit_model(model, 2)

    def measure_step_seconds(*callback_factories):
        class StepStartRecorder(keras.callbacks.Callback):
            def on_train_batch_begin(self, batch, logs=None):
                start_times.append(time.perf_counter())

        start_times = []
        with tempfile.TemporaryDirectory() as directory:
            fit_model(
                model,
                2000,
                StepStartRecorder(),
                *(make_callback(directory) for make_callback in callback_factories),
            )
        return statistics.median(np.diff(start_times))

    make_checkpoint = partial(tpukit.SafeCheckpoint, resume=False)
    make_idle_checkpoint = partial(make_checkpoint, save_freq=10**9)
    results = run_interleaved(
        {
            "none": measure_step_seconds,
            "tpukit": partial(measure_step_seconds, make_idle_checkpoint),
        },
        repeats * 2,
    )
    print_table("A tiny model's step, microseconds", results, 1e-6)


def benchmark_auto_save_freq(repeats):
    """Prints the overhead of `save_freq="auto"`, measured as all the time outside the steps.

    Comparing two long fits would not work, because their durations vary by far more than 1%. Each
    save is made synchronous, so its background work and disk I/O count in full. Steps are
    throttled, so that the fit takes ten minutes.
    """
    from tpukit.checkpoint.writer.async_writer import AsyncWriter

    class ThrottledStepTimer(StepTimer):
        def on_train_batch_end(self, batch, logs=None):
            time.sleep(max(0, self.start_times[-1] + 2 - time.perf_counter()))
            super().on_train_batch_end(batch)

    model, timer, original_save = build_model(), ThrottledStepTimer(), AsyncWriter.save
    fit_model(model, 2)
    AsyncWriter.save = lambda self, *args, **kwargs: (
        original_save(self, *args, **kwargs),
        self.wait_until_finished(),
    )
    with tempfile.TemporaryDirectory() as directory:
        total_seconds = measure_seconds(
            lambda: fit_model(model, 300, timer, tpukit.SafeCheckpoint(directory))
        )
        save_count = len(tpukit.list_checkpoints(directory)[-1].log["saves"])
    AsyncWriter.save = original_save
    training_seconds = sum(timer.end_times) - sum(timer.start_times)
    print(
        f'\nsave_freq="auto": {save_count} saves in {total_seconds:.0f} s '
        f"added {total_seconds / training_seconds - 1:.2%}"
    )


def print_peak_memory(name):
    """Prints the peak memory increase of a fit with the callback `name`. Runs in a subprocess."""
    model = build_model()
    fit_model(model, 3)
    if name == "tpukit, streaming":
        tpukit.checkpoint.memory_limits.HEADROOM_BYTES = 1 << 60
    with tempfile.TemporaryDirectory() as directory, PeakMemoryMonitor() as monitor:
        callbacks = (
            [make_checkpoint_callback(name.partition(",")[0], directory, 2)]
            if name != "none"
            else []
        )
        fit_model(model, 5, *callbacks)
    print(json.dumps(monitor.peak_bytes))


def benchmark_peak_memory(repeats):
    candidates = {
        name: partial(run_in_subprocess, "checkpoints", "--peak-of", name)
        for name in ("none", "tpukit, streaming", *CALLBACK_NAMES)
    }
    print_table("Rise in peak memory during fit, MB", run_interleaved(candidates, repeats), 1e6)


if __name__ == "__main__":
    tpukit.SafeCheckpoint()  # Triggers the lazy imports, so that they are not measured.
    print(f"Keras {keras.__version__} on {keras.backend.backend()}")
    if sys.argv[1:2] == ["--peak-of"]:
        print_peak_memory(sys.argv[2])
    else:
        run_sections(
            __doc__,
            {
                "saving": benchmark_full_training,
                "finetuning": benchmark_fine_tuning,
                "sharing": benchmark_deduplication,
                "idling": benchmark_idle_overhead,
                "auto": benchmark_auto_save_freq,
                "memory": benchmark_peak_memory,
            },
        )
