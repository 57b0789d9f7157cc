import contextlib

import numpy as np

import tpukit
from tpukit.checkpoint.format import array_conversion
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore
from tpukit.checkpoint.writer.async_writer import AsyncWriter
from tpukit.storage import open_storage


def make_tree(step):
    return {"w": np.full((3, 5), step, "float32"), "step": step}


def save_steps(directory, *steps, **kwargs):
    with tpukit.Checkpointer(directory, **kwargs) as checkpointer:
        for step in steps:
            checkpointer.save(step, make_tree(step))


def restore_latest_step(directory):
    """Returns the step that a new process would resume from, after checking its tree."""
    restored = tpukit.Checkpointer(directory).restore()
    if restored:
        np.testing.assert_equal(restored[1], make_tree(restored[0]))
    return restored and restored[0]


def list_steps(directory):
    return [checkpoint.step for checkpoint in tpukit.list_checkpoints(directory)]


def list_file_names(directory):
    return sorted(open_storage(directory).list().file_sizes)


def rewrite_file(directory, name, transform):
    """Replaces the file `name` with `transform(data)`, or deletes it if that returns None."""
    storage = open_storage(directory)
    with storage.open(name) as file:
        data = transform(file.read())
    storage.delete(name)
    if data is not None:
        storage.create(name, [data])


def open_run_store(directory, run_index):
    return CheckpointStore(open_storage(f"{directory}/run-{run_index:04d}-0123456789ab"))


class FineTuningRun:
    """A run that saves frozen weights and a small head as `fit` does, without Keras."""

    def __init__(self, directory, run_index, frozen_weights):
        self.store, self.frozen_weights, self._exit_stack = (
            open_run_store(directory, run_index),
            frozen_weights,
            contextlib.ExitStack(),
        )
        self._exit_stack.enter_context(self.store.acquire_write_lock())
        self.writer = AsyncWriter(self.store, keep=1)
        self._exit_stack.callback(self.writer.close)
        self.writer.record_baseline(self._make_lazy_arrays(0))
        self.close = self._exit_stack.close

    def save(self, step, kind="progress"):
        self.writer.save(Checkpoint(step, kind=kind), self._make_lazy_arrays(step))
        self.writer.flush()

    def _make_lazy_arrays(self, step):
        frozen_weights, head = (
            array_conversion.to_lazy_array(self.frozen_weights, ""),
            array_conversion.to_lazy_array(np.full(3, step), ""),
        )
        return {
            "base": frozen_weights._replace(role="base"),
            "head": head._replace(role="changing"),
        }


def restore_run_step(directory, run_index, frozen_weights):
    """Returns the latest step of run `run_index`, restored without any live array."""
    with open_run_store(directory, run_index).load() as (checkpoint, lazy_arrays):
        restored = {name: lazy_array.read() for name, lazy_array in lazy_arrays.items()}
    np.testing.assert_equal(restored, {"base": frozen_weights, "head": np.full(3, checkpoint.step)})
    return checkpoint.step
