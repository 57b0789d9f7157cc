"""Compares a job that is killed and restarted about every minute with an uninterrupted run.

python -m benchmarks.goodput [--repeats 5]

The input pipeline is the bottleneck, and each job has one core. Each Keras callback runs twice:
with its default of one save per epoch, and with the save interval that tpukit chose. Callbacks
that don't resume automatically get the code that a user would add, which loads the latest file and
passes its epoch as `initial_epoch`.
"""

import contextlib
import hashlib
import json
import os
import queue
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import tpukit
from benchmarks.common import ROOT, build_command, print_report, run_sections

KERAS_CALLBACK_NAMES = "BackupAndRestore", "ModelCheckpoint", "OrbaxCheckpoint"
# An epoch must fit between two kills, or the jobs that use Keras's callbacks would never finish.
EPOCHS, STEPS_PER_EPOCH = 5, 1000
FREE_CORES = queue.Queue()


def prepare_checkpointing(name, model, directory, save_freq):
    """Returns the callback `name` and the `initial_epoch` for `fit`.

    If the callback does not resume automatically, `model` is first restored from `directory`.
    """
    import keras

    if name == "tpukit":
        return tpukit.SafeCheckpoint(directory), 0
    if name == "BackupAndRestore":
        return keras.callbacks.BackupAndRestore(directory, save_freq, double_checkpoint=True), 0
    if name == "ModelCheckpoint":
        for path in sorted(Path(directory).iterdir(), key=os.path.getmtime, reverse=True):
            with contextlib.suppress(KeyError, OSError):  # A kill may have truncated the file.
                model.load_weights(path)
                break
        pattern = directory + "/{epoch}.weights.h5"
        callback = keras.callbacks.ModelCheckpoint(
            pattern, save_weights_only=True, save_freq=save_freq
        )
    else:
        if any(entry.isdigit() for entry in os.listdir(directory)):
            model.load_weights(directory)
        callback = keras.callbacks.OrbaxCheckpoint(directory, save_freq=save_freq)
    return callback, int(model.optimizer.iterations) // STEPS_PER_EPOCH


def run_training_job(name, work_directory, save_freq, core):
    """Trains on `core` with the callback `name`, and prints a hash of the final weights.

    A `save_freq` of 0 saves once per epoch.
    """
    os.sched_setaffinity(0, [int(core)])
    import keras

    from benchmarks import images

    with open(f"{work_directory}/imports", "a") as file:
        print(time.time() - float(os.environ["STARTED"]), file=file)
    keras.utils.set_random_seed(0)
    dataset = images.shuffle_and_batch(images.load_decoded_dataset(os.environ["IMAGES"]))
    layers = [keras.layers.Flatten(), keras.layers.Dense(256, "relu"), keras.layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    step_log_fd = os.open(f"{work_directory}/steps", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    class StepCounter(keras.callbacks.Callback):
        """Appends one byte per step to a file, so that the count survives a kill."""

        def on_train_batch_begin(self, batch, logs=None):
            os.write(step_log_fd, b".")

    callbacks, initial_epoch = [StepCounter()], 0
    if name != "unbroken":
        callback, initial_epoch = prepare_checkpointing(
            name, model, f"{work_directory}/saved", int(save_freq) or "epoch"
        )
        callbacks.append(callback)
    kwargs = {"epochs": EPOCHS, "steps_per_epoch": STEPS_PER_EPOCH, "initial_epoch": initial_epoch}
    model.fit(dataset, verbose=0, callbacks=callbacks, **kwargs)
    print(json.dumps(hashlib.sha256(b"".join(map(bytes, model.get_weights()))).hexdigest()))


def run_until_complete(name, seed, save_freq=0):
    """Kills and restarts the job `name` until it finishes; returns its metrics and weights hash.

    `seed` determines the kill times, so that every callback gets identical kills.
    """
    rng, core, result = random.Random(seed), FREE_CORES.get(), None
    with tempfile.TemporaryDirectory() as work_directory:
        os.mkdir(f"{work_directory}/saved")
        start_time = time.monotonic()
        while result is None:
            with contextlib.suppress(subprocess.TimeoutExpired):  # The timeout sends SIGKILL.
                result = subprocess.run(
                    build_command("goodput", "--job", name, work_directory, save_freq, core),
                    timeout=None if name == "unbroken" else rng.uniform(50, 70),
                    env=os.environ
                    | {"TPUKIT_CACHE_DIR": f"{work_directory}/cache", "STARTED": str(time.time())},
                    cwd=ROOT,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    check=True,
                )
        metrics = {
            "time to finish, s": time.monotonic() - start_time,
            "of that, importing, s": sum(
                map(float, Path(work_directory, "imports").read_text().split())
            ),
            "steps done again, %": 100
            * (os.path.getsize(f"{work_directory}/steps") / EPOCHS / STEPS_PER_EPOCH - 1),
        }
        if name == "tpukit":
            saved_steps = tpukit.list_checkpoints(f"{work_directory}/saved")[-1].log["saves"]
            metrics["steps between saves"] = statistics.median(
                next_step - step for step, next_step in pairwise(saved_steps)
            )
    FREE_CORES.put(core)
    return metrics, result.stdout.split()[-1]


def benchmark_goodput(repeats):
    from benchmarks import images

    images.write_tfrecords(os.environ.setdefault("IMAGES", os.environ["TPUKIT_CACHE_DIR"]))
    for core in os.sched_getaffinity(0):
        FREE_CORES.put(core)
    with ThreadPoolExecutor(FREE_CORES.qsize()) as pool:

        def submit_jobs(name, save_freq=0):
            return [
                pool.submit(run_until_complete, name, seed, save_freq) for seed in range(repeats)
            ]

        jobs = {name: submit_jobs(name) for name in ("tpukit", "unbroken", *KERAS_CALLBACK_NAMES)}
        save_freq = int(
            statistics.median(
                future.result()[0]["steps between saves"] for future in jobs["tpukit"]
            )
        )
        jobs |= {f"{name}, as often": submit_jobs(name, save_freq) for name in KERAS_CALLBACK_NAMES}
    results = {name: [future.result()[0] for future in futures] for name, futures in jobs.items()}
    print_report("Killed about every minute", results)
    for name, futures in jobs.items():
        match_count = sum(
            future.result()[1] == jobs["unbroken"][0].result()[1] for future in futures
        )
        print(f"  {name}: the unbroken run's weights in {match_count} of {repeats}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        run_training_job(*sys.argv[2:])
    else:
        run_sections(__doc__, {"goodput": benchmark_goodput})
