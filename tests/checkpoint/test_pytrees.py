"""Tests that `Checkpointer` restores any pytree exactly, on one host and on several."""

import enum
import functools
import os
import socket
from pathlib import Path

import numpy as np
import pytest

import tpukit
from tests.support import process
from tpukit import TpukitError
from tpukit.checkpoint import checkpointer as checkpointer_module
from tpukit.errors import RunMismatchError
from tpukit.parallel import run_in_threads

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.backend_independent


class Phase(enum.Enum):
    WARMUP = "warmup"
    DECAY = "decay"


def save_and_restore(tree, into=None):
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(1, tree)
    return tpukit.Checkpointer("run").restore(into)[1]


def test_functions_come_from_target_tree_and_other_leaves_from_checkpoint():
    code = [jax.nn.relu, jnp.tanh, functools.partial(jax.nn.gelu), np.dtype("int8"), jnp.bfloat16]
    tree = {Phase.WARMUP: [b"\0\xff", 1 - 2j, Phase.DECAY, bytes(100_000)], "code": code}
    assert save_and_restore(tree, tree | {Phase.WARMUP: [b"", 0j, Phase.WARMUP, b""]}) == tree


def test_callable_object_with_state_is_rejected():
    schedule = type("Schedule", (), {"__call__": lambda self: 0})()
    with pytest.raises(TpukitError, match="tree/0: unsupported type Schedule"):
        save_and_restore([schedule])


def test_equinox_model_is_restored():
    equinox = pytest.importorskip("equinox")
    saved, into = (equinox.nn.MLP(3, 1, 4, 1, key=jax.random.key(seed)) for seed in (0, 1))
    assert equinox.tree_equal(save_and_restore(saved, into), saved)


def test_state_of_jax_example_optimizer_is_restored():
    from jax.example_libraries import optimizers

    initialize, _, get_params = optimizers.adam(0.1)
    saved, into = (initialize({"w": np.full(2, value, "float32")}) for value in (1, 0))
    assert get_params(save_and_restore(saved, into))["w"].tolist() == [1, 1]


@pytest.mark.parametrize("make_target", [lambda: jnp.array(7), lambda: 0, lambda: None])
def test_scalars_keep_value_dtype_and_weak_type(make_target):
    tree = [jnp.float32(0.75), jnp.array(0.5), jnp.array(3), 0.1, np.float64(0.1), np.array(2**40)]
    restored = save_and_restore(tree, [make_target() for _ in tree])
    for leaves in restored, tpukit.Checkpointer("run").restore()[1]:
        for leaf, saved in zip(leaves, tree, strict=True):
            assert np.asarray(leaf).dtype == np.asarray(saved).dtype
            assert np.asarray(leaf) == np.asarray(saved)
            assert getattr(leaf, "weak_type", False) == getattr(saved, "weak_type", False)


def test_variable_that_would_change_saved_value_is_rejected_before_any_assignment():
    class Variable:
        shape = ()

        def __init__(self, dtype):
            self.dtype, self.assigned_values = np.dtype(dtype), []

        def assign(self, value):
            self.assigned_values.append(value)

    into = [Variable("float32"), Variable("int32")]
    with pytest.raises(TpukitError, match=r"0\.75.*int32"):
        save_and_restore([2, 0.75], into)
    assert into[0].assigned_values == []


def test_uncommitted_array_stays_uncommitted():
    assert not save_and_restore(jnp.ones(2), jnp.zeros(2)).committed


@pytest.mark.parametrize("is_target_aliased", [False, True])
def test_equal_leaves_never_share_memory(is_target_aliased):
    values = np.arange(1 << 19, dtype="float32")
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(1, [values, -values])
        checkpointer.save(2, [values, values])
        for into in None, [values, values if is_target_aliased else -values]:
            first, second = checkpointer.restore(into)[1]
            assert np.array_equal(first, second)
            assert not np.shares_memory(first, second)


@pytest.mark.parametrize(
    ("calls_restore", "key", "step", "expected_result"),
    [
        (True, "encoder", 31, "silent"),
        (True, "encoder", 1, "error"),
        (False, "encoder", 1, "error"),
        (False, "encoder", 100, "warning"),
        (True, "policy", 100, "error"),
        (True, "policy", 1, "error"),
        (False, "policy", 100, "error"),
    ],
)
def test_other_experiment_is_never_replaced_silently(
    read_stderr, calls_restore, key, step, expected_result
):
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(30, {"encoder": np.ones(2)})
    with tpukit.Checkpointer("run") as checkpointer:
        if calls_restore:
            checkpointer.restore()
        try:
            checkpointer.save(step, {key: np.zeros(2)})
            result = "warning" if "run holds step 30" in read_stderr() else "silent"
        except RunMismatchError:
            result = "error"
    assert result == expected_result
    assert (tpukit.Checkpointer("run").restore()[0] == 30) == (result == "error")


def run_host(process_index, address):
    process_index = int(process_index)
    jax.distributed.initialize(address, 2, process_index, coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(jax.devices(), ["all"])

    def make_global_array(values, *axes):
        sharding = jax.NamedSharding(mesh, jax.P(*axes))
        return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])

    def make_local_state(step):
        return {"position": step + process_index, "order": np.full(2, step + process_index)}

    def make_state(step):
        values = np.arange(8, dtype="float32") + step
        sharded, replicated = make_global_array(values, "all"), make_global_array(values)
        return make_local_state(step) | {"sharded": sharded, "replicated": replicated}

    def get_local_values(state):
        return jax.tree.map(
            lambda x: np.asarray(x.addressable_data(0)) if hasattr(x, "sharding") else x, state
        )

    for directory, make_tree in {
        "shared": make_state,
        f"unshared{process_index}": make_state,
        "local values": make_local_state,
    }.items():
        with tpukit.Checkpointer(directory, keep=2) as checkpointer:
            for step in 1, 2, 3:
                checkpointer.save(step, make_tree(step))
            step, restored = checkpointer.restore(make_tree(0))
        np.testing.assert_equal(*map(get_local_values, (restored, make_tree(3))))
    with (
        pytest.raises(TpukitError, match=r"different steps.*\[4, 5\]"),
        tpukit.Checkpointer("shared") as checkpointer,
    ):
        checkpointer.save(4 + process_index, make_state(4))
    checkpointer_module.JOIN_TIMEOUT_SECONDS = 0.2
    if process_index == 0:
        with tpukit.Checkpointer("first host") as checkpointer:
            checkpointer.save(1, make_local_state(1))


def test_hosts_save_their_own_shards_and_values(read_stderr):
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe_socket.getsockname()[1]}"

    def call_host(index):
        env = {"TPUKIT_CACHE_DIR": os.path.abspath(f"cache{index}"), "XLA_FLAGS": ""}
        process.call_in_subprocess(run_host, index, address, env=env)

    run_in_threads(call_host, range(2))
    for directory in "shared", "unshared0", "unshared1":
        step, state = tpukit.Checkpointer(directory).restore()
        assert (step, state["sharded"].tolist()) == (3, list(range(3, 11)))
    assert read_stderr().count("2 hosts saved step 3") == 1
    assert tpukit.Checkpointer("first host").restore()[0] == 1
    assert not list(Path("shared").glob("*.partial"))
