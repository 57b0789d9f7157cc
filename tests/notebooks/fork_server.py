"""Imports the frameworks once, and runs each requested notebook in a forked process.

Each line of stdin is a JSON request. The reply is a line with the exit code of the forked process.
"""

import atexit
import contextlib
import gc
import hashlib
import importlib
import json
import os
import pickle
import random
import signal
import sys
import threading
import traceback
from pathlib import Path

import keras
import numpy as np
from jax._src import xla_bridge
from keras.src.backend.common import global_state

import tpukit
from tests.support.cells import run_cell
from tests.support.outputs import read_attributes, read_files
from tpukit.training.callback_dispatcher import CallbackDispatcher
from tpukit.training.session import TrainingSession

TIMEOUT_SECONDS = 200


def record_steps(steps, crash_step):
    """Appends `[fit index, epoch, batch]` of each step to `steps`, and crashes after `crash_step`.

    A callback would be part of the run's fingerprint, so tpukit's dispatcher is patched instead.
    """
    run_training, dispatch = TrainingSession.run_training, CallbackDispatcher.dispatch_batch_end
    fit_index = -1

    def count_and_run_training(session):
        nonlocal fit_index
        fit_index += 1
        return run_training(session)

    def dispatch_and_record(dispatcher, epoch, batch, logs):
        dispatch(dispatcher, epoch, batch, logs)
        steps.append([fit_index, epoch, batch])
        if steps[-1] == crash_step:
            for thread in threading.enumerate():
                if thread.name == "tpukit-writer":
                    thread.join()
            os.kill(os.getpid(), signal.SIGKILL)

    TrainingSession.run_training = count_and_run_training
    CallbackDispatcher.dispatch_batch_end = dispatch_and_record


def record_outputs(fit_outputs):
    """Appends the files and the callbacks' attributes to `fit_outputs` after each `fit` call."""
    original_fit = keras.Model.fit

    def fit_and_record(model, *args, **kwargs):
        history = original_fit(model, *args, **kwargs)
        attributes = read_attributes([history, *kwargs.get("callbacks", [])])
        fit_outputs.append({"files": read_files(Path()), "attributes": attributes})
        return history

    keras.Model.fit = fit_and_record


def hash_arrays(arrays):
    return [hashlib.sha256(np.asarray(array).tobytes()).hexdigest()[:16] for array in arrays]


def hash_global_rngs():
    seed_generator = global_state.get_global_attribute("global_seed_generator")
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "keras": seed_generator and seed_generator.state.numpy().tolist(),
    }
    return {name: hashlib.sha256(pickle.dumps(state)).hexdigest() for name, state in states.items()}


def execute_notebook(request):
    """Runs the cells in `request`, and writes the results to its `result_path`."""
    fit_outputs = []
    record_outputs(fit_outputs)
    np.random.seed()  # A fork reseeds Python's global RNG, but not NumPy's.
    steps = []
    if request["is_plain"]:
        tpukit.SafeCheckpoint = lambda **kwargs: keras.callbacks.Callback()
    else:
        record_steps(steps, request["crash_step"])
    # `run_cell` copies its globals, so the cells run as one, and their functions share a namespace.
    weights = run_cell(request["source_code"])["final_weights"]
    assert all(np.isfinite(array).all() for array in weights), "Training has diverged."
    result = {
        "weight_digests": hash_arrays(weights),
        "rng_digests": hash_global_rngs(),
        "fit_outputs": fit_outputs,
        "steps": steps,
    }
    Path(request["result_path"]).write_text(json.dumps(result))


def run_in_child(request):
    """Runs `request` in this forked process, and exits."""
    exit_code = 1
    try:
        signal.alarm(TIMEOUT_SECONDS)
        os.chdir(request["working_directory"])
        os.environ.update(request["env"])
        with open(os.devnull, "r+") as null_file, open(request["stderr_path"], "w") as stderr_file:
            for descriptor, file in enumerate([null_file, null_file, stderr_file]):
                os.dup2(file.fileno(), descriptor)
        execute_notebook(request)
        atexit._run_exitfuncs()
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(exit_code)


def serve_requests():
    for module_name in ("pandas", "tensorflow", "tpukit.training.callback"):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module_name)
    assert not xla_bridge.backends_are_initialized(), "A JAX backend does not survive a fork."
    gc.freeze()
    for line in sys.stdin:
        if not (process_id := os.fork()):
            run_in_child(json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), flush=True)
