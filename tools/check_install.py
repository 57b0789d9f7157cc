"""Installs tpukit as a user does, in a new environment, then kills and resumes a `fit` there.

    make install-jax

The install cells are read from the README, the manual and the notebooks, so that the check runs
what users copy. Only pip reaches the package index. This script needs only the standard library.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
UNREACHABLE_PROXY = {"http_proxy": "http://127.0.0.1:9", "https_proxy": "http://127.0.0.1:9"}

BUILD_MODEL = """
import os, signal, sys
import keras, numpy as np, tpukit

assert tpukit.__file__.startswith(sys.prefix), tpukit.__file__
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
"""
PRINT_WEIGHTS = "print([weight.tolist() for weight in model.get_weights()])"
TRAIN = """
def kill_process(epoch, logs):
    if sys.argv[1] == "kill" and epoch == 3:
        os.kill(os.getpid(), signal.SIGKILL)

os.makedirs("data", exist_ok=True)
np.save("data/x.npy", np.linspace(0, 1, 256, dtype="float32").reshape(64, 4))
x = np.load(tpukit.prepare_dataset("data") + "/x.npy")
callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=kill_process)]
if sys.argv[1] != "plain":
    callbacks.append(tpukit.SafeCheckpoint(save_freq="epoch"))
model.fit(x, x.sum(axis=1), epochs=5, verbose=0, callbacks=callbacks)
"""
EXPORT = """
import zipfile
tpukit.export(model, "model.keras")
zipfile.ZipFile("model.keras").extract("requirements.txt")
"""
PREDICT = "print(model.predict(keras.ops.ones((1, 4)), verbose=0))"
RUN_CELL = "import sys, IPython; IPython.InteractiveShell().run_cell(sys.argv[1]).raise_error()"


class Environment:
    """A new virtual environment in `directory`, which is also its working directory."""

    def __init__(self, directory: Path, backend: str = "jax") -> None:
        self.directory = directory
        venv.create(directory / "venv", symlinks=True, with_pip=True)
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TPUKIT_", "PYTHONPATH"))
        } | {
            "IPYTHONDIR": str(directory / "ipython"),
            "KERAS_BACKEND": backend,
            "NO_GCE_CHECK": "true",
            "PIP_NO_COMPILE": "0",  # pip reads 0 as the value of `compile`
            "TPU_SKIP_MDS_QUERY": "1",
            "TPUKIT_CACHE_DIR": str(directory / "cache"),
        }

    def run_python(self, *args: str | Path, exit_code: int = 0) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            [self.directory / "venv/bin/python", *args],
            cwd=self.directory,
            env=self.variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == exit_code, f"{args}:\n{result.stdout}\n{result.stderr}"
        return result

    def install(self, *args: str | Path) -> None:
        self.run_python("-m", "pip", "install", *args)

    def list_packages(self) -> set[str]:
        return set(self.run_python("-m", "pip", "list", "--format=freeze").stdout.split())

    def run_install_cell(self, source: str) -> None:
        """Runs the cell `source`, and checks that it replaces no installed package."""
        source = re.sub(r"/(kaggle|tmp)/", rf"{self.directory}/\1/", source)
        (self.directory / "tmp").mkdir(exist_ok=True)
        packages = self.list_packages()
        result = self.run_python("-c", RUN_CELL, source)
        output = result.stdout + result.stderr
        assert "ERROR" not in output, output  # %pip doesn't raise
        assert not (replaced := packages - self.list_packages()), f"Replaced {replaced}"

    def check_resume(self) -> str:
        """Checks that a killed `fit` ends with the weights of plain Keras, and returns those."""
        script = BUILD_MODEL + TRAIN + PRINT_WEIGHTS
        expected_weights = self.run_python("-c", script, "plain").stdout
        self.run_python("-c", script, "kill", exit_code=-signal.SIGKILL)
        resumed = self.run_python("-c", script, "resume")
        assert "Resuming at step" in resumed.stderr, resumed.stderr
        assert resumed.stdout == expected_weights
        return expected_weights


def copy_source(destination: Path) -> Path:
    """Copies the working tree, without ignored files, to `destination`."""
    ignore = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist")
    return shutil.copytree(ROOT, destination, ignore=ignore)


def read_install_cells(path: str) -> list[str]:
    """Returns the cells that call %pip in the notebook or Markdown page at `path`."""
    content = (ROOT / path).read_text()
    if path.endswith(".ipynb"):
        cells = ["".join(cell["source"]) for cell in json.loads(content)["cells"]]
    else:
        cells = re.findall(r"```ipython\n(.*?)\n```", content, re.DOTALL)
    return [cell for cell in cells if "%pip" in cell]


def build_package(directory: Path, package_type: str) -> Path:
    """Builds a "wheel" or an "sdist" in `directory`, and returns its path."""
    builder = Environment(directory / "builder")
    builder.install("build")
    source = copy_source(directory / "source")
    builder.run_python("-m", "build", f"--{package_type}", source)
    [package] = (source / "dist").iterdir()
    return package


def check_jax(directory: Path) -> None:
    environment = Environment(directory)
    environment.install(f"{build_package(directory, 'wheel')}[jax]")
    environment.check_resume()
    assert list(directory.glob("venv/lib/*/site-packages/tpukit/py.typed"))
    assert "tpukit" in environment.run_python(directory / "venv/bin/tpukit", "--help").stdout

    # An export loads in an environment that has only its requirements.
    expected = environment.run_python("-c", BUILD_MODEL + EXPORT + PREDICT).stdout
    consumer = Environment(directory / "consumer")
    consumer.install("-r", directory / "requirements.txt")
    load = "import keras; model = keras.saving.load_model('../model.keras')\n"
    assert consumer.run_python("-c", load + PREDICT).stdout == expected


def check_tensorflow(directory: Path) -> None:
    environment = Environment(directory, backend="tensorflow")
    environment.install(f"tpukit[tensorflow] @ git+{ROOT.as_uri()}")
    environment.check_resume()


def check_plot(directory: Path) -> None:
    """This extra brings no Keras, so the check plots a stored run."""
    environment = Environment(directory)
    environment.install(f"{build_package(directory, 'sdist')}[plot]")
    shutil.copytree(ROOT / "tests/fixtures/format-2/fit", directory / "run")
    script = "import tpukit; tpukit.list_checkpoints('run').plot().savefig('run.png')"
    environment.run_python("-c", script)
    assert (directory / "run.png").stat().st_size


def check_colab(directory: Path) -> None:
    environment = Environment(directory)
    environment.install("-r", ROOT / "environments/colab-image.txt", "ipython")
    copy_source(directory / "tpukit")
    [readme_cell] = read_install_cells("README.md")
    environment.run_install_cell(readme_cell)
    environment.check_resume()
    for name in "colab_jax_drive", "tensorflow_remote_worker":
        assert read_install_cells(f"notebooks/{name}.ipynb") == [readme_cell]
    environment.run_install_cell(*read_install_cells("notebooks/colab_lora.ipynb"))
    environment.run_install_cell("%pip install --quiet ./tpukit[s3]")
    environment.run_python("-c", "import tpukit.storage.s3")
    environment.run_python("-m", "pip", "check")
    environment.run_python("-c", "import datasets, keras_hub")


def check_kaggle(directory: Path) -> None:
    environment = Environment(directory)
    environment.install("-r", ROOT / "environments/kaggle-image.txt", "ipython")
    image_packages = environment.list_packages()
    copy_source(directory / "kaggle/input/tpukit")
    build_cell, offline_cell = read_install_cells("docs/platforms.md")
    environment.run_install_cell(build_cell)
    environment.run_install_cell(*read_install_cells("notebooks/kaggle_folds.ipynb"))
    expected_weights = environment.check_resume()

    # The inference notebook starts from the image, with the wheels attached and no network.
    added_packages = environment.list_packages() - image_packages
    environment.run_python("-m", "pip", "uninstall", "--yes", *added_packages)
    shutil.move(directory / "kaggle/working/wheels", directory / "kaggle/input/tpukit-wheels")
    environment.variables |= UNREACHABLE_PROXY | {"no_proxy": "", "NO_PROXY": ""}
    environment.run_install_cell(offline_cell)
    script = f"{BUILD_MODEL}tpukit.restore(model, 'tpukit-checkpoints')\n{PRINT_WEIGHTS}"
    assert environment.run_python("-c", script).stdout == expected_weights


CHECKS = {
    "jax": check_jax,
    "tensorflow": check_tensorflow,
    "plot": check_plot,
    "colab": check_colab,
    "kaggle": check_kaggle,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=CHECKS)
    check_name = parser.parse_args().name
    with tempfile.TemporaryDirectory() as temporary_directory:
        CHECKS[check_name](Path(temporary_directory))
    print(f"The install check for {check_name} passed.")
