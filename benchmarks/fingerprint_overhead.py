"""Measures the cost of fingerprinting a run, as the time to the first step and the peak memory.

python -m benchmarks.fingerprint_overhead [data] [model] [--repeats 5]
"""

import json
import os
import resource
import sys
import tempfile
import time
from functools import partial

from benchmarks.common import (
    PeakMemoryMonitor,
    SimulatedKill,
    measure_seconds,
    print_report,
    run_in_subprocess,
    run_interleaved,
    run_sections,
)


def make_arrays(gigabytes, width):
    """Returns `gigabytes` of 64-byte-aligned features with `width` columns, and their labels."""
    import numpy as np

    row_count = int(gigabytes * 1e9 / 4 / width)
    buffer = np.empty(row_count * width + 16, "float32")
    x = buffer[-buffer.ctypes.data % 64 // 4 :][: row_count * width].reshape(row_count, width)
    x[:] = np.random.default_rng(0).random(width, "float32")
    x[:, 0] = np.arange(len(x))
    return x, x[:, 1].copy()


def build_dense_workload(input_type, gigabytes, width):
    """Returns a linear model, its `fit` arguments for `input_type`, and the arrays to checksum."""
    import keras

    x, y = make_arrays(gigabytes, width)

    class ArrayPyDataset(keras.utils.PyDataset):
        def __len__(self):
            return len(x) // 32

        def __getitem__(self, index):
            return x[index * 32 : index * 32 + 32], y[index * 32 : index * 32 + 32]

    fit_kwargs = (
        {"x": ArrayPyDataset()} if input_type == "PyDataset" else {"x": x, "y": y, "shuffle": False}
    )
    if input_type == "tf.data":
        import tensorflow as tf

        # DLPack shares the buffer, because a second copy would not fit in memory.
        tensor = tf.experimental.dlpack.from_dlpack(x.__dlpack__())
        fit_kwargs = {"x": tf.data.Dataset.from_tensor_slices((tensor, y)).shuffle(1000).batch(32)}
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model, fit_kwargs, [x]


def build_distilbert_workload():
    """Returns DistilBERT with LoRA, its `fit` arguments, and the arrays to checksum."""
    import keras_hub

    preset = "hf://distilbert/distilbert-base-uncased"
    model = keras_hub.models.TextClassifier.from_preset(preset, num_classes=2)
    model.preprocessor.sequence_length = 32
    model.backbone.enable_lora(4)
    sentences = [f"Sentence number {index} of a few thousand." for index in range(4000)]
    return model, {"x": sentences, "y": [0, 1] * 2000, "batch_size": 8}, model.get_weights()


def measure_startup(directory, *workload):
    """Prints the time and memory from the `fit` call to the start of the second step.

    An empty `directory` disables tpukit, and an empty `workload` selects DistilBERT.
    """
    import google_crc32c
    import keras
    import numpy as np

    import tpukit

    # With this limit, a second copy of 10 GB fails instead of exhausting the machine's memory.
    resource.setrlimit(resource.RLIMIT_DATA, (18 << 30, 18 << 30))
    keras.utils.set_random_seed(0)
    model, fit_kwargs, arrays = (
        build_dense_workload(*workload) if workload else build_distilbert_workload()
    )
    checksum_seconds = measure_seconds(
        lambda: [google_crc32c.value(array.reshape(-1).view(np.uint8)) for array in arrays]
    )
    metrics = {"reading the arrays once, s": checksum_seconds}

    class FirstStepTimer(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            batch_indices.append(batch)
            if len(batch_indices) == 2:
                # JAX dispatches asynchronously, so this read waits for the first step.
                float(np.asarray(self.model.optimizer.iterations))
                metrics["to the first step, s"] = time.perf_counter() - start_time
                metrics["rise in peak memory, MB"] = monitor.peak_bytes / 1e6
            elif len(batch_indices) == 4:
                raise SimulatedKill

    batch_indices, start_time = [], time.perf_counter()
    callbacks = [
        FirstStepTimer(),
        *([tpukit.SafeCheckpoint(directory, save_freq=3)] if directory else []),
    ]
    with PeakMemoryMonitor() as monitor:
        try:
            model.fit(**fit_kwargs, epochs=2, verbose=0, callbacks=callbacks)
        except SimulatedKill:
            print(json.dumps(metrics))


def compare_startup(title, workload, repeats):
    """Prints the startup cost of `workload` without tpukit, in a new run, and in a resumed run."""

    def run_and_resume():
        with tempfile.TemporaryDirectory() as directory:
            return [
                run_in_subprocess(
                    "fingerprint_overhead", "measure", json.dumps([directory, *workload])
                )
                for _ in range(2)
            ]

    run_baseline = partial(
        run_in_subprocess, "fingerprint_overhead", "measure", json.dumps(["", *workload])
    )
    results = run_interleaved({"plain Keras": run_baseline, "both": run_and_resume}, repeats)
    results["a new run"], results["a resume, with its restore"] = zip(
        *results.pop("both"), strict=True
    )
    print_report(f"{title} on {os.environ['KERAS_BACKEND']}", results)


def benchmark_large_inputs(repeats):
    # On TensorFlow, Keras copies the arrays twice.
    max_gigabytes = 10 if os.environ["KERAS_BACKEND"] == "jax" else 4
    for input_type, gigabytes, width in [
        *(
            (input_type, gigabytes, 3072)
            for input_type in ("arrays", "PyDataset")
            for gigabytes in (1, max_gigabytes)
        ),
        ("arrays", 1, 32),
        ("tf.data", 1, 3072),
        ("tf.data", 5, 3072),  # TensorFlow itself makes one copy.
    ]:
        # Large inputs run once, because initializing 10 GB takes far longer than the fit.
        run_count = repeats if gigabytes == 1 else 1
        compare_startup(
            f"{gigabytes} GB in {input_type}, {width} wide",
            [input_type, gigabytes, width],
            run_count,
        )


def benchmark_pretrained_model(repeats):
    compare_startup("DistilBERT with LoRA", [], repeats)


if __name__ == "__main__":
    os.environ.setdefault("KERAS_BACKEND", "jax")
    if sys.argv[1:2] == ["measure"]:
        measure_startup(*json.loads(sys.argv[2]))
    else:
        run_sections(__doc__, {"data": benchmark_large_inputs, "model": benchmark_pretrained_model})
