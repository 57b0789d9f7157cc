"""Compares Checkpointer with Orbax's CheckpointManager, in a Flax loop with 403 MB of state.

python -m benchmarks.flax_loop [--repeats 5]
"""

import statistics
import tempfile
import time
from functools import partial

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import linen
from flax.training.train_state import TrainState

import tpukit
from benchmarks.common import (
    fsync_files,
    measure_seconds,
    print_report,
    run_interleaved,
    run_sections,
)

MODEL = linen.Sequential([layer for _ in range(8) for layer in (linen.Dense(2048), linen.tanh)])
X = jnp.ones((2, 2048))


@partial(jax.jit, donate_argnums=0)
def train_step(state):
    grads = jax.grad(lambda params: jnp.mean((state.apply_fn(params, X) - X) ** 2))(state.params)
    return state.apply_gradients(grads=grads)


class OrbaxCheckpointer:
    """Adapts Orbax's `CheckpointManager` to the interface of `tpukit.Checkpointer`."""

    def __init__(self, directory, keep):
        options = ocp.CheckpointManagerOptions(max_to_keep=keep)
        self.directory, self.manager = directory, ocp.CheckpointManager(directory, options=options)

    def save(self, step, state):
        self.manager.save(step, args=ocp.args.StandardSave(state))

    def wait(self):
        self.manager.wait_until_finished()
        fsync_files(self.directory)

    def restore(self, into):
        return self.manager.restore(None, args=ocp.args.StandardRestore(into))

    def close(self):
        self.manager.close()


def benchmark_ten_saves(repeats):
    params = MODEL.init(jax.random.key(0), X)
    state = train_step(TrainState.create(apply_fn=MODEL.apply, params=params, tx=optax.adam(1e-4)))

    def run_trial(cls):
        nonlocal state
        with tempfile.TemporaryDirectory() as directory:
            checkpointer, blocked_seconds = cls and cls(directory, keep=1), []
            start_time = time.perf_counter()
            for step in range(1, 101):
                state = jax.block_until_ready(train_step(state))
                if checkpointer and step % 10 == 0:
                    blocked_seconds.append(measure_seconds(partial(checkpointer.save, step, state)))
            if not checkpointer:
                return {"whole loop, s": time.perf_counter() - start_time}
            checkpointer.wait()
            metrics = {"whole loop, s": time.perf_counter() - start_time}
            abstract_state = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding),
                state,
            )
            restore_seconds = measure_seconds(
                lambda: jax.block_until_ready(checkpointer.restore(abstract_state))
            )
            checkpointer.close()
        return metrics | {
            "blocked per save, ms": 1000 * statistics.median(blocked_seconds),
            "restore, ms": 1000 * restore_seconds,
        }

    classes = {"none": None, "tpukit": tpukit.Checkpointer, "Orbax": OrbaxCheckpointer}
    print_report(
        "A Flax loop",
        run_interleaved({name: partial(run_trial, cls) for name, cls in classes.items()}, repeats),
    )


if __name__ == "__main__":
    run_sections(__doc__, {"ten_saves": benchmark_ten_saves})
