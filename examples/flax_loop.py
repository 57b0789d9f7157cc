"""A Flax loop that resumes automatically, and keeps its best checkpoint.

python examples/flax_loop.py DIRECTORY
"""

import sys

import jax
import jax.numpy as jnp
import optax
from flax import linen
from flax.training.train_state import TrainState

import tpukit

MODEL = linen.Sequential([linen.Dense(32), linen.tanh, linen.Dense(1)])
OPTIMIZER = optax.adam(0.01)


def create_train_state():
    params = MODEL.init(jax.random.key(0), jnp.ones((1, 1)))
    return TrainState.create(apply_fn=MODEL.apply, params=params, tx=OPTIMIZER)


@jax.jit
def train_step(state):
    # The batch depends only on the step, so a resumed run gets identical data.
    x = jax.random.normal(jax.random.key(state.step), (64, 1))

    def compute_loss(params):
        return jnp.mean((state.apply_fn(params, x) - jnp.sin(x)) ** 2)

    loss, grads = jax.value_and_grad(compute_loss)(state.params)
    return state.apply_gradients(grads=grads), loss


def train_model(directory, step_count):
    with tpukit.Checkpointer(directory) as checkpointer:
        abstract_state = jax.eval_shape(create_train_state)
        last_step, state = checkpointer.restore(into=abstract_state) or (0, create_train_state())
        print(f"Starting after step {last_step}.")
        for step in range(last_step + 1, step_count + 1):
            state, loss = train_step(state)
            if checkpointer.due() or step == step_count:
                checkpointer.save(step, state, score=loss)
    return [leaf.tolist() for leaf in jax.tree.leaves(state.params)]


if __name__ == "__main__":
    train_model(sys.argv[1], 100_000)
