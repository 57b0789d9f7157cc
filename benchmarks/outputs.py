"""Measures what storing a callback's files adds to a fit, beside the same fit without tpukit.

python -m benchmarks.outputs [large] [none] [--repeats 5]
"""

import json
import os
import sys
import tempfile
import time
from functools import partial

from benchmarks.common import print_report, run_in_subprocess, run_interleaved, run_sections

EPOCH_COUNT = 5
OUTPUT_BYTES = 400_000_000
# The steps sleep, as the host does while an accelerator computes.
SLEEPING_STEPS, SLEEP_SECONDS = 40, 0.05
FAST_STEPS = 4000


def measure_fit(output, has_tpukit):
    """Prints the seconds of a fit whose callback writes `output`: "changing", "once" or "none"."""
    import keras
    import numpy as np

    import tpukit

    is_writing = output != "none"
    make_values = partial(np.full, OUTPUT_BYTES // 4, dtype="float32")

    class Writer(keras.callbacks.Callback):
        def __init__(self, directory):
            super().__init__()
            self.directory = directory

        def on_train_batch_begin(self, batch, logs=None):
            if is_writing:
                time.sleep(SLEEP_SECONDS)

        def on_epoch_end(self, epoch, logs=None):
            if output == "changing" or (output == "once" and epoch == 0):
                np.save(f"{self.directory}/predictions.npy", make_values(epoch))

    x = np.ones((SLEEPING_STEPS if is_writing else FAST_STEPS, 8), "float32")
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x[:2], x[:2], batch_size=1, verbose=0)
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = tpukit.SafeCheckpoint(f"{directory}/runs", save_freq="epoch")
        callbacks = [Writer(directory), *[checkpoint] * has_tpukit]
        start_time = time.perf_counter()
        model.fit(x, x, batch_size=1, epochs=EPOCH_COUNT, verbose=0, callbacks=callbacks)
        print(json.dumps({"the whole fit, s": time.perf_counter() - start_time}))


def compare_fits(title, output, repeats):
    runs = {
        name: partial(run_in_subprocess, "outputs", "measure", json.dumps([output, has_tpukit]))
        for name, has_tpukit in (("plain Keras", False), ("tpukit", True))
    }
    print_report(title, run_interleaved(runs, repeats))


def benchmark_large_outputs(repeats):
    compare_fits("400 MB in each epoch", "changing", repeats)
    compare_fits("400 MB in the first epoch", "once", repeats)


def benchmark_no_outputs(repeats):
    compare_fits("A callback that writes no file", "none", repeats)


if __name__ == "__main__":
    os.environ.setdefault("KERAS_BACKEND", "jax")
    if sys.argv[1:2] == ["measure"]:
        measure_fit(*json.loads(sys.argv[2]))
    else:
        run_sections(__doc__, {"large": benchmark_large_outputs, "none": benchmark_no_outputs})
