"""Measures the cost of fast-forwarding the data on resume, relative to the time already trained.

python -m benchmarks.resume_overhead [--repeats 5] [SECTION ...]

The model is tiny, so the input is the bottleneck. A run is interrupted once, and each repeat
resumes a copy of that run. The overhead is the time to the end of the first step, minus the
corresponding time in a new run.
"""

import contextlib
import glob
import logging
import shutil
import statistics
import tempfile
import time

import keras
import numpy as np

import tpukit
from benchmarks import images
from benchmarks.common import SimulatedKill, print_table, run_sections
from benchmarks.images import (
    BATCH_SIZE,
    IMAGE_SIZE,
    STEPS_PER_EPOCH,
    load_decoded_dataset,
    shuffle_and_batch,
)

EARLY_STEP, LATE_STEP = 550, 5550  # Both are halfway through an epoch.


def make_array_kwargs(directory):
    x = np.random.default_rng(0).random(
        (STEPS_PER_EPOCH * BATCH_SIZE, IMAGE_SIZE, IMAGE_SIZE, 3), "float32"
    )
    return {"x": x, "y": x[:, 0, 0, 0], "batch_size": BATCH_SIZE}


def make_infinite_kwargs(dataset):
    return {"x": dataset, "steps_per_epoch": STEPS_PER_EPOCH}


# Each function takes the directory of the TFRecords, and returns the data arguments of `fit`.
LOADERS = {
    "arrays": make_array_kwargs,
    "PyDataset that samples": lambda directory: {"x": images.AugmentedPyDataset()},
    "Grain": lambda directory: make_infinite_kwargs(images.make_infinite_grain_dataset()),
}
PIPELINES = {
    "repeated": lambda directory: make_infinite_kwargs(
        shuffle_and_batch(load_decoded_dataset(directory))
    ),
    "finite": lambda directory: {
        "x": load_decoded_dataset(directory).shuffle(256).batch(BATCH_SIZE)
    },
    "augmented": lambda directory: make_infinite_kwargs(
        shuffle_and_batch(load_decoded_dataset(directory).map(images.augment_image))
    ),
    "filtered": lambda directory: make_infinite_kwargs(
        shuffle_and_batch(load_decoded_dataset(directory).filter(lambda x, y: y > -0.95))
    ),
    "cached": lambda directory: make_infinite_kwargs(
        shuffle_and_batch(load_decoded_dataset(directory).cache())
    ),
}


class InterruptAfterSteps(keras.callbacks.Callback):
    """Records when each step ends, and raises once more than `step_count` steps have run.

    The state is in closures, so that tpukit does not save it with the callback's attributes.
    """

    def __init__(self, step_count, delay_seconds):
        super().__init__()
        end_times = []

        def record_step():
            end_times.append(time.perf_counter())
            if len(end_times) > step_count:
                raise SimulatedKill
            time.sleep(delay_seconds)

        self.get_end_times, self.record_step = lambda: end_times, record_step

    def on_train_batch_end(self, batch, logs=None):
        self.record_step()


def time_steps(make_kwargs, data_directory, checkpoint_directory, step_count, delay_seconds=0):
    """Runs `step_count + 1` steps, and returns their end times in seconds since the `fit` call."""
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((IMAGE_SIZE, IMAGE_SIZE, 3)),
        keras.layers.Flatten(),
        keras.layers.Dense(1),
    ]
    (model := keras.Sequential(layers)).compile("sgd", "mse")
    kwargs, interrupt = make_kwargs(data_directory), InterruptAfterSteps(step_count, delay_seconds)
    checkpoint = tpukit.SafeCheckpoint(checkpoint_directory, save_freq=50)
    start_time = time.perf_counter()
    with contextlib.suppress(SimulatedKill):
        model.fit(**kwargs, epochs=99, verbose=0, callbacks=[checkpoint, interrupt])
    return np.subtract(interrupt.get_end_times(), start_time)


def measure_resume_overhead(inputs, step, repeats):
    """Prints the overhead of resuming at `step`, for each entry in `inputs`."""
    overhead_seconds, overhead_fractions = {}, {}
    for name, make_kwargs in inputs.items():
        with tempfile.TemporaryDirectory() as directory:
            images.write_tfrecords(directory)
            # Arrays need no decoding, so their steps are throttled to the rate of the other inputs.
            delay_seconds = images.measure_batch_seconds() if name == "arrays" else 0
            end_times = time_steps(
                make_kwargs, directory, f"{directory}/stopped", step, delay_seconds
            )
            new_run_seconds, resume_seconds = [], []
            for index in range(repeats):
                run_copy = shutil.copytree(f"{directory}/stopped", f"{directory}/copy {index}")
                new_run_seconds.append(
                    time_steps(make_kwargs, directory, f"{directory}/new {index}", 0)[0]
                )
                resume_seconds.append(time_steps(make_kwargs, directory, run_copy, 0)[0])
                assert not glob.glob("run-0002*", root_dir=run_copy), (
                    f"{name} started a new run instead of resuming"
                )
        overhead_seconds[name] = np.subtract(resume_seconds, statistics.median(new_run_seconds))
        overhead_fractions[name] = overhead_seconds[name] / (end_times[-1] - end_times[0])
    print_table(
        f"Fast-forward to step {step} on {keras.backend.backend()}, ms", overhead_seconds, 1e-3
    )
    print_table("Fast-forward, % of the time trained", overhead_fractions, 0.01)


def benchmark_early_resume(repeats):
    generator_inputs = {
        "generator": lambda directory: make_infinite_kwargs(images.generate_batches())
    }
    measure_resume_overhead(LOADERS | PIPELINES, EARLY_STEP, repeats)
    measure_resume_overhead(generator_inputs, EARLY_STEP, 1)


def benchmark_late_resume(repeats):
    measure_resume_overhead(LOADERS, LATE_STEP, repeats)


if __name__ == "__main__":
    tpukit.SafeCheckpoint()  # Triggers the lazy imports, so that they are not measured.
    logging.getLogger("tpukit").setLevel("ERROR")
    run_sections(__doc__, {"near": benchmark_early_resume, "far": benchmark_late_resume})
