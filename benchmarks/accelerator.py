"""Times saves of 3 GB of state from an accelerator on JAX, and checks that a resume is exact.

python -m benchmarks.accelerator [--repeats 5] [SECTION ...]
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial

import jax
import keras
import keras_hub
import numpy as np

import tpukit
from benchmarks.checkpoints import (
    StepTimer,
    get_state_variables,
    make_checkpoint_callback,
    restore_model,
)
from benchmarks.common import (
    build_command,
    format_median_and_range,
    measure_seconds,
    print_table,
    run_in_subprocess,
    run_sections,
)
from tpukit.checkpoint.device_arrays import compute_device_fingerprints
from tpukit.hashing import hash_value

DEVICE_LIMIT_BYTES, FULL_DEVICE_STATE_BYTES, WIDTH = 16e9, 14.5e9, 4096
SAVE_FREQ, SLEEP_SECONDS = 40, 8  # Long enough for each save to finish before the next is due.
WARMUP_SAVE_COUNT = 3  # The first saves compile the copy and comparison functions.


def build_language_model(layer_count, width, use_lora):
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.GPT2Backbone(32768, layer_count, 16, width, 4 * width)
    if use_lora:
        backbone.enable_lora(8)
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def fit_model(model, step_count, *callbacks, epochs=1):
    tokens = np.random.default_rng(0).integers(0, 32768, (step_count * 8, 256), "int32")
    x = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    y = np.roll(tokens, -1, 1)
    model.fit(x, y, batch_size=8, epochs=epochs, verbose=0, callbacks=list(callbacks))


class AsyncStepTimer(StepTimer):
    """A timer that sleeps between saves and, like Keras's progress bar, lets JAX queue steps."""

    async_safe = True

    def on_train_batch_begin(self, batch, logs=None):
        if batch > SAVE_FREQ and batch % SAVE_FREQ == SAVE_FREQ - 10:
            time.sleep(SLEEP_SECONDS)


class BlockingStepTimer(AsyncStepTimer):
    """A timer that, like a user-defined callback, prevents JAX from queuing steps."""

    async_safe = False


def measure_saves(title, model, repeats):
    """Prints the blocking time of each callback's saves of `model`, and the restore time.

    Blocking time is the interval between the step ends around a save, minus the median step time.
    """
    fit_model(model, 2)
    # These arrays are valid only until the next step frees them.
    arrays = [variable.value for variable in get_state_variables(model)]
    copy_arrays = jax.jit(lambda arrays: [array.copy() for array in arrays])
    copy_seconds = [
        measure_seconds(lambda: jax.block_until_ready(copy_arrays(arrays)))
        for _ in range(repeats + 1)
    ]
    size_gigabytes = sum(array.nbytes for array in arrays) / 1e9
    print(f"\n{title}: {size_gigabytes:.2f} GB in {len(arrays)} arrays")
    print(f"  One copy on the device, ms: {format_median_and_range(copy_seconds[1:], 1e-3)}")
    for label, timer in {
        "tpukit": AsyncStepTimer(),
        "tpukit, no steps queued": BlockingStepTimer(),
        "OrbaxCheckpoint": AsyncStepTimer(),
        "ModelCheckpoint": StepTimer(),
    }.items():
        callback_name = label.partition(",")[0]
        with tempfile.TemporaryDirectory() as work_directory:
            directory = f"{work_directory}/run"
            fit_model(
                model,
                (WARMUP_SAVE_COUNT + repeats) * SAVE_FREQ + 1,
                timer,
                make_checkpoint_callback(callback_name, directory, SAVE_FREQ),
            )
            step_seconds = np.diff(sorted(timer.end_times))
            blocked_seconds = step_seconds[SAVE_FREQ - 1 :: SAVE_FREQ] - np.median(step_seconds)
            restore_seconds = [
                measure_seconds(partial(restore_model, callback_name, model, directory))
                for _ in range(repeats)
            ]
        results = {
            "blocked by the first saves": blocked_seconds[:WARMUP_SAVE_COUNT],
            "blocked by a later save": blocked_seconds[WARMUP_SAVE_COUNT:],
            "restore": restore_seconds,
        }
        print_table(f"{label}, ms", results, 1e-3)


def benchmark_full_training(repeats):
    measure_saves("Full training", build_language_model(4, 2048, use_lora=False), repeats)


def benchmark_fine_tuning(repeats):
    measure_saves("LoRA", build_language_model(14, 2048, use_lora=True), repeats)


def run_training_job(training_mode, directory, kill_step):
    """Trains a small model, and prints the number of steps run and a hash of the final state.

    A `directory` of "-" disables checkpointing, and a `kill_step` of -1 disables the kill.
    """

    class KillAtStep(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if len(batch_indices) == int(kill_step):
                signal.raise_signal(signal.SIGKILL)
            batch_indices.append(batch)

    model, batch_indices = build_language_model(2, 1024, use_lora=training_mode == "LoRA"), []
    callbacks = [] if directory == "-" else [tpukit.SafeCheckpoint(directory, save_freq=7)]
    fit_model(model, 20, *callbacks, KillAtStep(), epochs=3)
    digest = hashlib.sha256(
        b"".join(variable.numpy().tobytes() for variable in get_state_variables(model))
    )
    print(json.dumps([len(batch_indices), digest.hexdigest()]))


def check_exact_resume(repeats):
    """Kills and resumes a run, and compares its final state with that of an uninterrupted run."""
    # By default a GPU sums in a nondeterministic order, so even uninterrupted runs would differ.
    env = {"XLA_FLAGS": "--xla_gpu_deterministic_ops=true", "XLA_PYTHON_CLIENT_PREALLOCATE": "0"}
    for mode in ("full", "LoRA"):
        with tempfile.TemporaryDirectory() as directory:
            _, expected = run_in_subprocess("accelerator", "--job", mode, "-", -1, **env)
            command = build_command("accelerator", "--job", mode, directory, 33)
            assert subprocess.run(command, env=os.environ | env).returncode == -signal.SIGKILL
            step_count, actual = run_in_subprocess(
                "accelerator", "--job", mode, directory, -1, **env
            )
        print(f"{mode}: resumed for {step_count} of 60 steps. Bit-equal: {actual == expected}")


def run_full_device_job(training_mode, directory, kill_step):
    """Trains a model whose state fills most of the device, and prints what the process did."""
    keras.utils.set_random_seed(0)
    is_frozen = training_mode == "frozen"
    # Adam keeps two more arrays for each weight.
    layer_count = int(FULL_DEVICE_STATE_BYTES / (4 * WIDTH**2 * (1 if is_frozen else 3)))
    layers = [keras.layers.Dense(WIDTH, trainable=not is_frozen) for _ in range(layer_count)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-6), "mse")
    batch_indices = []

    class KillAtStep(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == int(kill_step):
                signal.raise_signal(signal.SIGTERM)
            batch_indices.append(batch)

    x = np.random.default_rng(0).random((64, WIDTH), "float32")
    callbacks = [] if directory == "-" else [tpukit.SafeCheckpoint(directory, save_freq=3, keep=1)]
    model.fit(x, x[:, :1], batch_size=8, verbose=0, callbacks=[*callbacks, KillAtStep()])
    stats = jax.devices()[0].memory_stats() or {"peak_bytes_in_use": 0, "bytes_limit": 1}
    arrays = [variable.value for variable in get_state_variables(model)]
    digest = hash_value(compute_device_fingerprints(arrays))
    print(
        json.dumps([len(batch_indices), stats["peak_bytes_in_use"], stats["bytes_limit"], digest])
    )


def check_full_device(repeats):
    """Stops and resumes a run whose state fills 90% of a device that is limited to 16 GB."""
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    total_bytes = int(subprocess.check_output(command).split()[0]) << 20
    env = {
        "XLA_FLAGS": "--xla_gpu_deterministic_ops=true",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": str(DEVICE_LIMIT_BYTES / total_bytes),
    }
    for mode in "frozen", "full":
        with tempfile.TemporaryDirectory() as directory:
            results = [run_in_subprocess("accelerator", "--fill", mode, "-", -1, **env)]
            command = build_command("accelerator", "--fill", mode, directory, 4)
            assert subprocess.run(command, env=os.environ | env).returncode == -signal.SIGTERM
            results.append(run_in_subprocess("accelerator", "--fill", mode, directory, -1, **env))
        for label, (step_count, peak_bytes, limit_bytes, _) in zip(
            ("plain", "resumed"), results, strict=True
        ):
            print(f"{mode}, {label}: {step_count} steps, peak {peak_bytes / limit_bytes:.1%}")
        print(f"{mode}: bit-equal: {results[0][3] == results[1][3]}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        run_training_job(*sys.argv[2:])
    elif sys.argv[1:2] == ["--fill"]:
        run_full_device_job(*sys.argv[2:])
    else:
        run_sections(
            __doc__,
            {
                "resuming": check_exact_resume,
                "memory": check_full_device,
                "saving": benchmark_full_training,
                "finetuning": benchmark_fine_tuning,
            },
        )
