"""Times a new process on a new VM, from its start to its second resumed step, by phase.

KERAS_BACKEND=jax python -m benchmarks.restart [--repeats 5] [MODEL ...]

Each contender saves after two epochs and is killed in the third. A restart gets a copy of the
durable storage and an empty local cache. The models have random weights.
"""

import hashlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from benchmarks.common import (
    build_command,
    print_report,
    run_in_subprocess,
    run_interleaved,
    run_sections,
)

BATCH_SIZE, STEPS_PER_EPOCH, EPOCH_COUNT = 2, 2, 3
PARALLEL_JOB_COUNT = max(1, (os.cpu_count() or 1) // 2)  # for the untimed first processes
CACHED_PEER = "BackupAndRestore with JAX's cache"
CONTENDERS = "tpukit", "BackupAndRestore", "ModelCheckpoint", "OrbaxCheckpoint", CACHED_PEER


def build_job(model_name):
    """Returns the compiled model `model_name` and its inputs."""
    import jax
    import keras
    import keras_hub
    import numpy as np

    keras.utils.set_random_seed(0)
    rng, row_count = np.random.default_rng(0), BATCH_SIZE * STEPS_PER_EPOCH
    # Smaller inputs keep a step on a CPU short, as it is on an accelerator.
    image_size, token_count = (64, 32) if jax.default_backend() == "cpu" else (224, 128)
    image_shape = image_size, image_size, 3
    x = rng.random((row_count, *image_shape), "float32")
    if model_name == "efficientnet":
        model = keras.applications.EfficientNetB0(weights=None, input_shape=image_shape, classes=2)
    elif model_name == "vit":
        backbone = keras_hub.models.ViTBackbone(image_shape, 16, 12, 12, 768, 3072)
        model = keras_hub.models.ViTImageClassifier(backbone, 2, activation="softmax")
    else:
        backbone = keras_hub.models.DistilBertBackbone(30522, 6, 12, 768, 3072)
        backbone.enable_lora(8)
        model = keras_hub.models.DistilBertTextClassifier(backbone, 2, activation="softmax")
        tokens = rng.integers(0, 30522, (row_count, token_count), "int32")
        x = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    model.compile(keras.optimizers.Adam(1e-4), "sparse_categorical_crossentropy")
    return model, x, rng.integers(0, 2, row_count)


def prepare_contender(contender, model, directory):
    """Returns the callbacks and `initial_epoch` for `contender`, after any manual restore."""
    import keras

    if contender == "uninterrupted":
        return [], 0
    if contender == "tpukit":
        import tpukit

        return [tpukit.SafeCheckpoint(directory, save_freq="epoch")], 0
    if contender.startswith("BackupAndRestore"):
        return [keras.callbacks.BackupAndRestore(directory)], 0
    path = directory if contender == "OrbaxCheckpoint" else f"{directory}/model.weights.h5"
    if has_checkpoint := os.path.exists(path):
        model.optimizer.build(model.trainable_variables)
        model.load_weights(path)
    if contender == "OrbaxCheckpoint":
        callback = keras.callbacks.OrbaxCheckpoint(path)
    else:
        callback = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    return [callback], (EPOCH_COUNT - 1) * has_checkpoint


def run_job(model_name, contender, directory, mode):
    """Trains, and prints the seconds of each phase and a hash of the final weights.

    If `mode` is "kill", the process is killed at the start of the last epoch.
    """
    end_times = {"start": psutil.Process().create_time() - psutil.boot_time()}
    cpu_seconds, batch_indices = {}, []

    def end_phase(name):
        end_times.setdefault(name, time.clock_gettime(time.CLOCK_BOOTTIME))
        cpu_seconds.setdefault(name, time.process_time())

    import jax
    import keras
    import keras_hub  # noqa: F401

    jax.devices()
    if contender == "tpukit":
        import tpukit

        tpukit.connect()
    end_phase("imports")
    model, x, y = build_job(model_name)
    end_phase("building the model")

    class KillInLastEpoch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            time.sleep(3)  # A real epoch lasts longer than a background write.
            if epoch == EPOCH_COUNT - 1:
                signal.raise_signal(signal.SIGKILL)

    class PhaseTimer(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            end_phase("restoring")

        def on_train_batch_end(self, batch, logs=None):
            end_phase("second step" if batch_indices else "first step")
            batch_indices.append(batch)

    callbacks, initial_epoch = prepare_contender(contender, model, directory)
    model.fit(
        x,
        y,
        batch_size=BATCH_SIZE,
        epochs=EPOCH_COUNT,
        initial_epoch=initial_epoch,
        verbose=0,
        callbacks=[*callbacks, PhaseTimer(), *[KillInLastEpoch()] * (mode == "kill")],
    )
    assert contender == "uninterrupted" or len(batch_indices) == STEPS_PER_EPOCH, (
        f"{contender} trained {len(batch_indices)} steps instead of {STEPS_PER_EPOCH}."
    )
    seconds = {
        name: end_time - start_time
        for (_, start_time), (name, end_time) in itertools.pairwise(end_times.items())
    }
    digest = hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights()))
    seconds |= {"total": sum(seconds.values()), "total CPU time": cpu_seconds["second step"]}
    print(json.dumps([seconds, digest.hexdigest()]))


def get_vm_environ(contender, vm_directory):
    """Returns the environment of a VM whose disk and durable storage are in `vm_directory`."""
    env = {
        "TPUKIT_CACHE_DIR": f"{vm_directory}/local",
        "TPUKIT_COMPILE_CACHE": f"{vm_directory}/durable/compiled",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "0",
    }
    if contender == CACHED_PEER:
        env["JAX_COMPILATION_CACHE_DIR"] = f"{vm_directory}/durable/compiled"
        env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    return env


def train_until_killed(model_name, contender, vm_directory):
    """Runs the first process of `contender`, and keeps its durable storage as `saved`."""
    command = build_command(
        "restart", "--job", model_name, contender, vm_directory / "durable/run", "kill"
    )
    result = subprocess.run(command, env=os.environ | get_vm_environ(contender, vm_directory))
    assert result.returncode == -signal.SIGKILL, f"{contender} exited with {result.returncode}"
    (vm_directory / "durable").rename(vm_directory / "saved")


def measure_restart(model_name, contender, vm_directory):
    """Returns the phase durations of one restart of `contender` on a new VM."""
    for name in "durable", "local":
        shutil.rmtree(vm_directory / name, ignore_errors=True)
    shutil.copytree(vm_directory / "saved", vm_directory / "durable")
    os.sync()  # Otherwise the first fsync of the restart would wait for that copy.
    arguments = model_name, contender, vm_directory / "durable/run", "resume"
    env = get_vm_environ(contender, vm_directory)
    seconds, digest = run_in_subprocess("restart", "--job", *arguments, **env)
    phases = ", ".join(f"{name} {value:.1f}" for name, value in seconds.items())
    print(f"  {contender}: {phases}; weights {digest[:8]}", flush=True)
    return seconds


def benchmark_model(model_name, repeats):
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(PARALLEL_JOB_COUNT) as pool:
        directories = {name: Path(root, str(index)) for index, name in enumerate(CONTENDERS)}
        arguments = "--job", model_name, "uninterrupted", root, "resume"
        env = get_vm_environ("uninterrupted", root)
        uninterrupted = pool.submit(run_in_subprocess, "restart", *arguments, **env)
        list(pool.map(partial(train_until_killed, model_name), CONTENDERS, directories.values()))
        print(f"  {model_name}, uninterrupted: weights {uninterrupted.result()[1][:8]}")
        restarts = {
            name: partial(measure_restart, model_name, name, directory)
            for name, directory in directories.items()
        }
        print_report(f"{model_name}, s", run_interleaved(restarts, repeats))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        run_job(*sys.argv[2:])
    else:
        model_names = "efficientnet", "distilbert", "vit"
        run_sections(__doc__, {name: partial(benchmark_model, name) for name in model_names})
