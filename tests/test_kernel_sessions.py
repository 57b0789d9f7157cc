"""Drives a real IPython kernel through random sequences of what people do between runs.

After every `fit`, the most recent work that still exists has been continued or named, and each run
that started from a new model has the losses of plain Keras.
"""

import functools
import os
import random
import shutil
import signal

import pytest
from jupyter_client.manager import start_new_kernel

import tpukit
from tests.support import process
from tests.support.notebooks import PLATFORM_SETUP_CODE
from tests.support.training import reset_process_state

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent, pytest.mark.soak]

ACTION_COUNT = 16
MAX_EPOCHS = 12
TIMEOUT_SECONDS = 300
MOUNT_CELL = "from google.colab import drive; drive.mount('{root}/content/drive')"
IMPORT_CELL = """
import time, keras, numpy as np, tpukit
x = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
y = np.sin(x.sum(axis=1, keepdims=True))

class PrintBatch(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        print("batch", flush=True)
        time.sleep(0.03)
"""
MODEL_CELL = """
keras.utils.set_random_seed(0)
layers = keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(1)
model = keras.Sequential([keras.Input((4,)), *layers])
model.compile(keras.optimizers.Adam({learning_rate}), "mse")
"""
FIT_CELL = """
checkpoint = tpukit.SafeCheckpoint(save_freq="epoch", {arguments})
model.fit(x, y, batch_size=8, epochs={epochs}, verbose=0, callbacks=[checkpoint, PrintBatch()])
"""


@functools.cache
def compute_reference_losses(learning_rate):
    reset_process_state()
    exec(IMPORT_CELL + MODEL_CELL.format(learning_rate=learning_rate), namespace := {})
    model, x, y = (namespace[name] for name in ("model", "x", "y"))
    return model.fit(x, y, batch_size=8, epochs=MAX_EPOCHS, verbose=0).history["loss"]


class ColabNotebook:
    """A notebook on a VM under `root`, whose `fit` cell passes `arguments` to `SafeCheckpoint`."""

    def __init__(self, root, arguments, rng):
        self.root, self.arguments, self.rng = root, arguments, rng
        self.learning_rate, self.epochs, self.has_mount_cell = 0.01, 3, False
        self.manager = self.client = None
        self.trained_runs = []  # the path of each run that made progress, most recent last
        self.skipped_paths = []  # the runs that a `fit` neither continued nor named
        self.messages = ""  # the output since the last progress

    def execute_cell(self, code, signal_number=None):
        """Returns the output of `code`, and sends `signal_number` at a random batch."""
        if not self.manager:
            (working_directory := self.root / "vm").mkdir(exist_ok=True)
            self.manager, self.client = start_new_kernel(TIMEOUT_SECONDS, cwd=working_directory)
            self.execute_cell(PLATFORM_SETUP_CODE.format(root=str(self.root)))
        message_id, output = self.client.execute(code, stop_on_error=False), ""
        signal_batch_count = self.rng.randint(1, 8) if signal_number else None
        while True:
            message = self.client.get_iopub_msg(timeout=TIMEOUT_SECONDS)
            content = message["content"]
            if message["parent_header"].get("msg_id") != message_id:
                continue
            output += content.get("text", "")
            assert content.get("ename") in (None, "KeyboardInterrupt"), content["traceback"]
            if content.get("execution_state") == "idle":
                return output
            if signal_batch_count and output.count("batch\n") >= signal_batch_count:
                signal_batch_count = None
                if signal_number == signal.SIGKILL:
                    self.stop_kernel()
                    return output
                self.manager.interrupt_kernel()

    def stop_kernel(self, is_killed=True):
        if self.manager:
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=is_killed)
        self.manager = None

    def read_steps(self):
        """Returns the last saved step of each run on the VM and on Drive, by its path."""
        paths = self.root.glob("**/tpukit-checkpoints/run-*")
        return {path: run.step for path in paths for run in tpukit.list_runs(path)}

    def run_fit_cell(self, signal_number=None):
        """Runs the `fit` cell, and checks what became of the most recent work."""
        previous_steps = self.read_steps()
        newest_path = next((p for p in reversed(self.trained_runs) if p in previous_steps), None)
        code = FIT_CELL.format(arguments=self.arguments, epochs=self.epochs)
        output = self.execute_cell(code, signal_number)
        batch_count, messages = output.count("batch\n"), output.replace("batch\n", "")
        print(f"{messages}({batch_count} batches)")
        assert process.INEXACT_RESUME_MESSAGE not in messages
        steps = self.read_steps()
        advanced_paths = [p for p in steps if batch_count and steps[p] > previous_steps.get(p, 0)]
        self.messages += messages
        # A message that resumes, copies or restores a run has its id too.
        is_named = not newest_path or newest_path.name in self.messages
        parent_ids = {tpukit.list_runs(path)[0].parent for path in steps.keys() - previous_steps}
        if not (is_named or newest_path in advanced_paths or newest_path.name in parent_ids):
            print(f"SKIPPED {newest_path}")
            self.skipped_paths.append(newest_path)
        if advanced_paths:
            self.trained_runs += advanced_paths
            self.messages = ""
        for path in advanced_paths:
            self.check_losses(path)

    def check_losses(self, path):
        [run] = tpukit.list_runs(path)
        if not run.parent:
            losses = [logs["loss"] for _, logs in run.checkpoints[-1].log["epochs"]]
            expected = compute_reference_losses(self.learning_rate)[: len(losses)]
            assert losses == pytest.approx(expected, rel=1e-5)

    def run_all(self, signal_number=None):
        if self.has_mount_cell:
            self.execute_cell(MOUNT_CELL.format(root=self.root))
        self.execute_cell(IMPORT_CELL)
        self.execute_cell(MODEL_CELL.format(learning_rate=self.learning_rate))
        self.run_fit_cell(signal_number)

    def rerun_fit_cell(self, signal_number=None):
        (self.run_fit_cell if self.manager else self.run_all)(signal_number)

    def interrupt_training(self):
        self.rng.choice([self.rerun_fit_cell, self.run_all])(signal.SIGINT)

    def edit_learning_rate(self):
        self.learning_rate = self.rng.choice(sorted({0.01, 0.03, 0.1} - {self.learning_rate}))
        self.run_all(self.rng.choice([None, signal.SIGINT]))

    def add_epochs(self):
        self.epochs = min(MAX_EPOCHS, self.epochs + 2)
        run_cells = self.rng.choice([self.rerun_fit_cell, self.run_all])
        run_cells(self.rng.choice([None, signal.SIGINT]))

    def restart_kernel(self):
        self.stop_kernel(is_killed=False)
        self.run_all(self.rng.choice([None, signal.SIGINT]))

    def lose_vm(self):
        self.run_all(signal.SIGKILL)
        self.stop_kernel()
        shutil.rmtree(self.root / "vm")

    def mount_drive(self):
        self.has_mount_cell = True
        if self.manager:
            self.execute_cell(MOUNT_CELL.format(root=self.root))
        self.rng.choice([self.rerun_fit_cell, self.run_all])()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("TPUKIT_SOAK_SEEDS", "2"))))
def test_newest_work_is_resumed_or_named_after_every_action(seed, working_directory, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(process.ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(working_directory / ".ipython"))
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    monkeypatch.setenv("TPUKIT_CACHE_DIR", str(working_directory / "vm/.cache"))
    rng = random.Random(seed)
    arguments = 'name="job", resume="latest"' if seed % 2 else ""
    notebook = ColabNotebook(working_directory, arguments, rng)
    actions = [
        notebook.rerun_fit_cell,
        notebook.interrupt_training,
        notebook.edit_learning_rate,
        notebook.add_epochs,
        notebook.restart_kernel,
        notebook.lose_vm,
        notebook.mount_drive,
        notebook.run_all,
    ]
    try:
        # Every action occurs, in a random order.
        for action in rng.sample(actions * (ACTION_COUNT // len(actions)), ACTION_COUNT):
            print(f"--- {action.__name__}")
            action()
    finally:
        notebook.stop_kernel()
    assert not notebook.skipped_paths
