"""Times each function and command against its usual alternative, on a small and a large input.

    KERAS_BACKEND=jax python -m benchmarks.features [SECTION ...] [--sizes ...] [--only ...]

Each cell is one run in a new process. Memory is the peak increase during a function call, or the
peak of a command's process. The rows of a section run in order in one working directory.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import tpukit
from benchmarks import bucket
from benchmarks.common import PeakMemoryMonitor, fsync_files, measure_seconds, run_in_subprocess
from tests.support import drive
from tests.support.worker import restrict_to_loopback

TPUKIT = f"{sys.executable} -m tpukit"

# A row is `(label, job, baseline_label, baseline_job)`, or `(None, job)` for unreported setup.
# A job is a shell command, or a function that does untimed setup and returns the function to time.


def build_model(layer_count=1, width=8, learning_rate=0.01, **compile_kwargs):
    import keras

    keras.utils.set_random_seed(0)
    inputs = keras.Input((width,))
    branches = [
        keras.layers.Dense(width, kernel_initializer="ones")(inputs) for _ in range(layer_count)
    ]
    model = keras.Model(inputs, keras.layers.Add()([inputs, *branches]))
    model.compile(keras.optimizers.SGD(learning_rate), "mae", **compile_kwargs)
    return model


def prepare_fit(model, *callbacks, row_count=2, **kwargs):
    x = np.ones((row_count, model.input_shape[1]), "float32")
    return partial(model.fit, x, x, batch_size=1, verbose=0, callbacks=list(callbacks), **kwargs)


def add_fsync(operation, path):
    return lambda: (operation(), fsync_files(path))


def make_model_rows(is_large):
    """Returns the rows for 3 GB in 2,000 variables if `is_large`, or else for 30 MB in 20."""
    make_model = partial(build_model, 1000 if is_large else 10, 866)
    make_arrays = lambda: {  # noqa: E731
        str(i): np.full(375_000, i, "f") for i in range(2000 if is_large else 20)
    }

    def prepare_baseline_fit():
        import keras

        callback = keras.callbacks.ModelCheckpoint("a.weights.h5", save_weights_only=True)
        return add_fsync(prepare_fit(make_model(), callback), "a.weights.h5")

    def save_tree(tree):
        with tpukit.Checkpointer("loop") as checkpointer:
            checkpointer.save(1, tree)

    prepare_tpukit_fit = lambda: prepare_fit(make_model(), tpukit.SafeCheckpoint("run"))  # noqa: E731
    prepare_load = lambda: partial(make_model().load_weights, "a.weights.h5")  # noqa: E731
    resave_code = "import keras; keras.models.load_model('b.keras', False, False).save('c.keras')"
    return [
        ("fit", prepare_tpukit_fit, "ModelCheckpoint", prepare_baseline_fit),
        ("fit again", prepare_tpukit_fit, "load_weights", prepare_load),
        (
            "restore",
            lambda: partial(tpukit.restore, make_model(), "run"),
            "load_weights",
            prepare_load,
        ),
        (
            "export",
            lambda: partial(tpukit.export, make_model(), "a.keras"),
            "model.save",
            lambda: add_fsync(partial(make_model().save, "b.keras"), "b.keras"),
        ),
        (
            "tpukit export",
            f"{TPUKIT} export run a.keras",
            "load_model, save",
            f'{sys.executable} -c "{resave_code}"',
        ),
        (
            "Checkpointer.save",
            lambda: partial(save_tree, make_arrays()),
            "np.savez",
            lambda: add_fsync(partial(np.savez, "a.npz", **make_arrays()), "a.npz"),
        ),
        (
            "Checkpointer.restore",
            lambda: tpukit.Checkpointer("loop").restore,
            "np.load",
            lambda: lambda: dict(np.load("a.npz")),
        ),
        *make_maintenance_rows("run"),
    ]


def make_maintenance_rows(directory):
    """Returns the rows that list, verify and delete the checkpoints in `directory`."""

    def stat_files():
        return [
            [Path(parent, name).stat() for name in names] for parent, _, names in os.walk(directory)
        ]

    return [
        (
            "list_checkpoints",
            lambda: partial(tpukit.list_checkpoints, directory),
            "os.walk",
            lambda: stat_files,
        ),
        ("tpukit ls", f"{TPUKIT} ls {directory}", "ls -lR", f"ls -lR {directory}"),
        ("tpukit verify", f"{TPUKIT} verify {directory}", "cksum", f"cksum {directory}/*/*"),
        (
            None,
            f"cp -r {directory.replace('drive/', 'cloud/')} "
            f"{directory.replace('drive/', 'cloud/')}2",
        ),
        ("tpukit clean", f"{TPUKIT} clean {directory} --yes", "rm", f"rm {directory}2/*/*"),
    ]


def make_history_rows(is_large):
    """Returns the rows for 10,000 epochs of 100 steps if `is_large`, or else for 100 epochs."""
    epochs = 10_000 if is_large else 100

    def prepare_long_fit(*callbacks):
        return prepare_fit(
            build_model(steps_per_execution=100), *callbacks, row_count=100, epochs=epochs
        )

    def prepare_plot():
        import matplotlib.pyplot  # noqa: F401

        return lambda: tpukit.list_checkpoints("run").plot().savefig("a.png")

    def prepare_baseline_plot():
        from matplotlib import pyplot

        return lambda: (pyplot.plot(np.random.rand(epochs), ".-"), pyplot.savefig("a.png"))

    prepare_tpukit_fit = lambda: prepare_long_fit(tpukit.SafeCheckpoint("run"))  # noqa: E731
    return [
        ("fit", prepare_tpukit_fit, "plain fit", prepare_long_fit),
        ("fit again", prepare_tpukit_fit, "one epoch", lambda: prepare_fit(build_model())),
        ("plot", prepare_plot, "pyplot", prepare_baseline_plot),
        *make_maintenance_rows("run"),
    ]


def make_drive_rows(is_large):
    """Returns the rows for 200 runs in one directory if `is_large`, or else for 3 runs.

    The directory is on a fake Drive mount that adds 20 ms to each operation.
    """
    directory = "drive/MyDrive/runs"

    def create_runs():
        model = build_model()
        for run_index in range(200 if is_large else 3):
            model.optimizer.learning_rate = 1 / (run_index + 1)
            prepare_fit(model, tpukit.SafeCheckpoint("cloud/runs", resume=False, save_freq=1))()
        model.save_weights("cloud/MyDrive/a.weights.h5")
        os.rename("cloud/runs", "cloud/MyDrive/runs")

    def prepare_tpukit_fit():
        os.environ["TPUKIT_CHECKPOINT_DIR"] = directory
        return prepare_fit(build_model(), tpukit.SafeCheckpoint())

    def prepare_baseline_fit():
        import keras

        return prepare_fit(build_model(), keras.callbacks.ModelCheckpoint("drive/MyDrive/a.keras"))

    prepare_load = lambda: partial(build_model().load_weights, "drive/MyDrive/a.weights.h5")  # noqa: E731
    return [
        (None, lambda: create_runs),
        ("fit", prepare_tpukit_fit, "ModelCheckpoint", prepare_baseline_fit),
        ("fit again", prepare_tpukit_fit, "load_weights", prepare_load),
        (
            "restore",
            lambda: partial(tpukit.restore, build_model(), directory),
            "load_weights",
            prepare_load,
        ),
        *make_maintenance_rows(directory),
    ]


def make_dataset_rows(is_large):
    """Returns the rows for 200,000 files of 1 KB if `is_large`, or else for 2,000 files.

    The bucket is on loopback, and adds no latency.
    """
    source = "MyDrive/data"

    def create_files():
        for index in range(200_000 if is_large else 2000):
            os.makedirs(f"{source}/{index % 100}", exist_ok=True)
            Path(f"{source}/{index % 100}/{index}.jpg").write_bytes(os.urandom(1000))
        shutil.make_archive("packed", "zip", source)
        shutil.make_archive("tarred", "gztar", source)

    def prepare_gcsfs_put():
        from gcsfs.core import GCSFileSystem

        return partial(GCSFileSystem(token="anon").put, source, "bench/baseline", recursive=True)

    def make_job(*args, **kwargs):
        return lambda: partial(tpukit.prepare_dataset, *args, **kwargs)

    prepare_glob = lambda: lambda: sorted(map(str, Path(source).glob("*/*")))  # noqa: E731
    return [
        (None, lambda: create_files),
        ("list_files", lambda: partial(tpukit.list_files, source), "glob", prepare_glob),
        ("prepare_dataset", make_job(source), "cp -r", f"cp -r {source} copy"),
        ("prepare_dataset again", make_job(source), "cp -ru", f"cp -ru {source}/. copy"),
        (
            "extract a zip",
            make_job("packed.zip", extract=True),
            "unzip",
            "unzip -q packed.zip -d a",
        ),
        (
            "extract again",
            make_job("packed.zip", extract=True),
            "unzip -n",
            "unzip -qn packed.zip -d a",
        ),
        (
            "extract a tar.gz",
            make_job("tarred.tar.gz", extract=True),
            "tar x",
            "mkdir b && tar xf tarred.tar.gz -C b",
        ),
        ("tpukit clean", f"{TPUKIT} clean --yes", "rm -r", "rm -r copy a b"),
        (
            "tpukit stage",
            f"{TPUKIT} stage {source} --bucket bench",
            "gcsfs's put",
            prepare_gcsfs_put,
        ),
    ]


def make_diagnostic_rows(is_large):
    """Returns the rows for `explain` on a log of 10 MB if `is_large`, or else of 10 kB.

    The rows that take no input run only with the small size.
    """
    log = "Epoch 1/5 - loss: 0.5 - accuracy: 0.9 - 5ms/step\n" * (200_000 if is_large else 200)

    def bind_keras(operation):
        import keras

        return partial(operation, keras)

    rows = [
        (None, lambda: partial(Path("log").write_text, log)),
        ("explain", lambda: partial(tpukit.explain, log), "str.split", lambda: log.split),
        ("tpukit explain", f"{TPUKIT} explain < log || true", "grep", "grep -c Error log || true"),
    ]
    return rows + (not is_large) * [
        (
            "connect",
            lambda: bind_keras(lambda _, connect=tpukit.connect: connect()),
            "DataParallel",
            lambda: bind_keras(lambda keras: keras.distribution.DataParallel()),
        ),
        ("tpukit doctor", f"{TPUKIT} doctor", "pip list", f"{sys.executable} -m pip list"),
        (
            "tpukit selftest",
            f"{TPUKIT} selftest",
            "import keras",
            f"{sys.executable} -c 'import keras'",
        ),
    ]


SECTIONS = {
    "model": make_model_rows,
    "history": make_history_rows,
    "runs": make_drive_rows,
    "files": make_dataset_rows,
    "others": make_diagnostic_rows,
}


def measure_function(work_directory, section, size, row_index, column_index):
    """Prints the seconds and peak memory increase of one cell's function. Runs in a subprocess."""
    os.chdir(work_directory)
    operation = SECTIONS[section](size == "large")[int(row_index)][int(column_index)]()
    with PeakMemoryMonitor() as monitor:
        seconds = measure_seconds(operation)
    print(json.dumps([seconds, monitor.peak_bytes]))


def measure_command(command, work_directory):
    """Runs the shell `command` in `work_directory`, and returns its seconds and peak bytes."""
    start_time = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, shell=True, cwd=work_directory, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read()[-3000:].decode())
    return time.perf_counter() - start_time, usage.ru_maxrss * 1024


def run_section(section, size, work_directory, selected_labels):
    def measure_cell(row_index, column_index):
        with contextlib.ExitStack() as stack:
            if section == "runs":  # Remount for each cell, so that the kernel's cache is cold.
                stack.enter_context(
                    drive.mount_fake_drive(work_directory / "cloud", work_directory / "drive", 0.02)
                )
            if isinstance(job := rows[row_index][column_index], str):
                return measure_command(job, work_directory)
            return run_in_subprocess(
                "features", "--child", work_directory, section, size, row_index, column_index
            )

    print(f"\n{section}, {size}: seconds and MB")
    for row_index, row in enumerate(rows := SECTIONS[section](size == "large")):
        if row[0] and selected_labels and row[0] not in selected_labels:
            continue
        seconds, peak_bytes = measure_cell(row_index, 1)
        if row[0]:
            baseline_seconds, baseline_peak_bytes = measure_cell(row_index, 3)
            tpukit_cell = f"{row[0]:22} {seconds:8.3f} {peak_bytes / 1e6:6.0f}"
            baseline_cell = f"{row[2]:17} {baseline_seconds:8.3f} {baseline_peak_bytes / 1e6:6.0f}"
            print(
                f"  {tpukit_cell}   {baseline_cell}   {seconds / baseline_seconds:6.2f}x",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
    parser.add_argument("--sizes", nargs="+", default=["small", "large"])
    parser.add_argument("--only", nargs="+", help="the labels of the rows to run")
    options = parser.parse_args()
    restrict_to_loopback()
    for section in options.sections:
        for size in options.sizes:
            with (
                tempfile.TemporaryDirectory() as work_directory,
                bucket.run_server(shaped=False) as env,
            ):
                os.environ |= env | {"TPUKIT_CACHE_DIR": f"{work_directory}/cache"}
                run_section(section, size, Path(work_directory), options.only)


if __name__ == "__main__":
    measure_function(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
