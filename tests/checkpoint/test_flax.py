"""Tests `Checkpointer` with the state classes of Flax and Optax."""

import pytest

import tpukit
from tests.support import process

nnx = pytest.importorskip("flax.nnx")

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import optax  # noqa: E402
from flax import core, linen  # noqa: E402
from flax.training.train_state import TrainState  # noqa: E402

DENSE, ADAM = linen.Dense(2), optax.chain(optax.clip(1), optax.adamw(0.1))


def make_train_state(seed):
    params = core.freeze(DENSE.init(jax.random.key(seed), jnp.ones(3)))
    state = TrainState.create(apply_fn=DENSE.apply, params=params, tx=ADAM)
    return state.apply_gradients(grads=params)


def make_nnx_state(seed):
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    return nnx.state((model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)))


@pytest.mark.parametrize("make_state", [make_train_state, make_nnx_state])
@pytest.mark.parametrize("is_abstract", [False, True])
def test_restore_preserves_state_classes_and_values(make_state, is_abstract):
    saved, into = (
        make_state(0),
        jax.eval_shape(lambda: make_state(1)) if is_abstract else make_state(1),
    )
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(1, saved)
        _, restored = checkpointer.restore(into)
    assert jax.tree.structure(restored) == jax.tree.structure(saved)
    assert jax.tree.all(jax.tree.map(lambda x, y: jnp.all(x == y), restored, saved))


def test_flax_example_resumes_to_same_weights():
    stdout, _ = process.run_python("""
from examples.flax_loop import train_model
uninterrupted = train_model("a", 20)
train_model("b", 13)
print(train_model("b", 20) == uninterrupted != train_model("c", 10))
""")
    assert stdout.splitlines()[-3:] == ["Starting after step 13.", "Starting after step 0.", "True"]
