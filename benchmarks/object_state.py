"""Measures what large Python objects add to the time for which a save blocks training.

python -m benchmarks.object_state [objects] [--repeats 5]
"""

import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial

from benchmarks.common import print_report, run_in_subprocess, run_interleaved, run_sections
from benchmarks.fingerprint_overhead import make_arrays

WIDTH = 64
STEPS_PER_EPOCH = 10
SLEEP_SECONDS = 0.02  # in each step, so that a save never waits for the previous one
WORKLOADS = "small objects", "a DataFrame of 1M rows", "10 GB of arrays", "500k tokens"


def build_workload(name):
    """Returns a small model and a loader, one of which holds the large object called `name`."""
    import keras
    import numpy as np
    import pandas as pd

    row_count = 1_000_000 if "DataFrame" in name else 1000
    token_count = 500_000 if "tokens" in name else 10

    class Loader(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.x, _ = make_arrays(10 if "GB" in name else 0.001, WIDTH)
            self.table = pd.DataFrame(
                {"id": [f"row {i}" for i in range(row_count)], "label": np.arange(row_count) % 2}
            )

        def __len__(self):
            return STEPS_PER_EPOCH

        def __getitem__(self, index):
            rows = slice(index * 32, index * 32 + 32)
            return self.x[rows], self.table["label"].iloc[rows].to_numpy("float32")

    class VocabularyLayer(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.token_ids = {f"token{index}": index for index in range(token_count)}

        def call(self, inputs):
            return inputs / len(self.token_ids)

    model = keras.Sequential([keras.Input((WIDTH,)), VocabularyLayer(), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model, Loader()


def measure_saves(name):
    """Prints the time to the first step, and that between two steps if a save is due there."""
    import keras

    import tpukit

    keras.utils.set_random_seed(0)
    model, loader = build_workload(name)
    clock_readings = []

    class StepTimer(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            clock_readings.append(time.perf_counter())
            time.sleep(SLEEP_SECONDS)

    with tempfile.TemporaryDirectory() as directory:
        callbacks = [StepTimer(), tpukit.SafeCheckpoint(directory, save_freq=5)]
        start_time = time.perf_counter()
        model.fit(loader, epochs=8, shuffle=False, verbose=0, callbacks=callbacks)

    def get_median_milliseconds(step):
        steps = range(STEPS_PER_EPOCH + step, len(clock_readings), STEPS_PER_EPOCH)
        return 1000 * statistics.median(
            clock_readings[index] - clock_readings[index - 1] - SLEEP_SECONDS for index in steps
        )

    metrics = {
        "to the first step, s": clock_readings[1] - start_time,
        "a step, ms": get_median_milliseconds(3),
        "with a save, ms": get_median_milliseconds(5),
        "with an epoch's end and a save, ms": get_median_milliseconds(10),
    }
    print(json.dumps(metrics))


def benchmark_objects(repeats):
    runs = {name: partial(run_in_subprocess, "object_state", "measure", name) for name in WORKLOADS}
    print_report("Saves of a small model", run_interleaved(runs, repeats))


if __name__ == "__main__":
    os.environ.setdefault("KERAS_BACKEND", "jax")
    if sys.argv[1:2] == ["measure"]:
        measure_saves(sys.argv[2])
    else:
        run_sections(__doc__, {"objects": benchmark_objects})
