"""Runs notebooks on real kernels, faking only the platform's directories and variables."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import process

PLATFORM_SETUP_CODE = """
import os, pathlib, sys, types
from tpukit import environment
root = pathlib.Path({root!r})
environment.DRIVE_MOUNTS = (root / "content/drive",)
environment.KAGGLE_INPUT = root / "kaggle/input"
environment.KAGGLE_WORKING = root / "kaggle/working"
os.path.ismount = lambda path: os.path.isdir(f"{{path}}/MyDrive")
mount = lambda path: os.makedirs(f"{{path}}/MyDrive", exist_ok=True)
drive = types.SimpleNamespace(mount=mount)
sys.modules["google.colab"] = types.SimpleNamespace(drive=drive, output=None)
"""
# Simulates losing the VM: kills the kernel when the process starts its nth epoch.
KILL_KERNEL_CODE = """
import itertools, os, signal, keras
epoch_counter = itertools.count(1)
def on_epoch_begin(self, epoch, logs=None, original=keras.callbacks.ProgbarLogger.on_epoch_begin):
    if next(epoch_counter) == {epoch_number}:
        os.kill(os.getpid(), signal.SIGKILL)
    original(self, epoch, logs)
keras.callbacks.ProgbarLogger.on_epoch_begin = on_epoch_begin
"""


def find_install_cell(notebook):
    return next(cell for cell in notebook.cells if "%pip" in cell.source)


@pytest.fixture
def run_notebook(working_directory, monkeypatch):
    """Returns a function that executes a notebook and returns its text output and MIME types."""
    monkeypatch.setenv("PYTHONPATH", str(process.ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(working_directory / ".ipython"))

    def execute_notebook(
        name, root=working_directory, kill_at_epoch=None, end_cell_index=None, preset=None
    ):
        notebook = nbformat.read(process.ROOT / f"notebooks/{name}.ipynb", 4)
        notebook.cells.remove(find_install_cell(notebook))  # tested by `make installs`
        for cell in notebook.cells:
            cell.source = cell.source.replace('"/content/', f'"{root}/content/')
            cell.source = re.sub(r"hf://[\w/-]+", str(preset), cell.source)
        setup_code = PLATFORM_SETUP_CODE.format(root=str(root)) + (
            KILL_KERNEL_CODE.format(epoch_number=kill_at_epoch) if kill_at_epoch else ""
        )
        notebook.cells = [nbformat.v4.new_code_cell(setup_code), *notebook.cells[:end_cell_index]]
        NotebookClient(notebook, timeout=300).execute(cwd=working_directory)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        text_output = "".join(output.get("text", "") for output in outputs)
        return text_output, {
            mime_type for output in outputs for mime_type in output.get("data", {})
        }

    return execute_notebook


@pytest.fixture
def tpu_vm(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
