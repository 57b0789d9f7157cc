"""Tests the accelerator code path on four CPU devices that simulate accelerators."""

import pytest

from tests.support import process

pytest.importorskip("jax")


def simulate_accelerators(free_bytes):
    """Makes CPU devices act as accelerators with `free_bytes` of memory.

    Returns a list that records the size and sharding of each later device-to-host read.
    """
    import jax

    from tpukit.checkpoint import device_arrays

    reads, original_read = [], device_arrays.read_to_host
    device_arrays.is_on_host = lambda array: False
    device_arrays.read_to_host = lambda array: (
        reads.append((array.nbytes, array.sharding)) or original_read(array)
    )
    type(jax.devices()[0]).memory_stats = lambda self: {
        "bytes_limit": free_bytes,
        "peak_bytes_in_use": 0,
    }
    return reads


def make_shardings():
    import jax

    mesh = jax.sharding.Mesh(jax.devices(), ["all"])
    return [jax.NamedSharding(mesh, jax.P(*axes)) for axes in ([], ["all"], [None, "all"])]


def check_save_copies_only_changed_arrays():
    from unittest import mock

    import jax
    import numpy as np

    import tpukit
    from tpukit.checkpoint import device_arrays, memory_limits

    def save_and_get_memory_kinds(directory, free_bytes):
        reads, values = (
            simulate_accelerators(free_bytes),
            np.arange(1 << 19, dtype="float32").reshape(512, -1),
        )
        state = {
            "base": [
                jax.device_put(values + i, sharding) for i, sharding in enumerate(make_shardings())
            ]
        }
        state["head"] = jax.device_put(np.zeros(8, "float32"), make_shardings()[1])
        train_step = jax.jit(lambda state: state | {"head": state["head"] + 1}, donate_argnums=0)
        with tpukit.Checkpointer(directory) as checkpointer:
            for step in (1, 2, 3):
                checkpointer.wait()
                reads.clear()
                checkpointer.save(step, state := train_step(state))
            state = train_step(state)  # Donation frees the arrays that were just saved.
        # The unchanged arrays were not transferred to the host.
        assert {size_bytes for size_bytes, _ in reads} <= {32}, reads
        memory_kinds = {sharding.memory_kind for _, sharding in reads}
        expected = {"base": [values + i for i in range(3)], "head": np.full(8, 3)}
        np.testing.assert_equal(checkpointer.restore(), (3, expected))
        return memory_kinds

    device_mock = device_arrays.copy_on_device = mock.Mock(wraps=device_arrays.copy_on_device)
    host_mock = device_arrays.copy_to_host = mock.Mock(wraps=device_arrays.copy_to_host)
    assert save_and_get_memory_kinds("TPU", 1e9) == set()
    assert (host_mock.call_args.args[1], len(host_mock.call_args.args[0])) == (False, 1)
    device_arrays.should_use_pinned_memory = lambda array: True
    for free_bytes, expected_call_count in (1e9, 3), (0, 0):
        device_mock.reset_mock()
        assert save_and_get_memory_kinds(f"with {free_bytes}", free_bytes) == {"pinned_host"}
        assert device_mock.call_count == expected_call_count
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    device_mock.side_effect = host_mock.side_effect = error
    assert save_and_get_memory_kinds("no pinned memory", 1e9) == {"device"}
    with mock.patch.object(np, "copyto", side_effect=error):
        assert save_and_get_memory_kinds("full device", 1e9) == {"device"}
    with mock.patch.object(memory_limits, "can_allocate", return_value=False):
        save_and_get_memory_kinds("full host", 1e9)


def check_save_under_mesh_with_offloaded_and_unhashable_arrays():
    import jax
    import numpy as np

    import tpukit
    from tpukit.checkpoint import device_arrays

    def hash_except_int32(array, original=device_arrays._compute_fingerprint):
        if array.dtype == "int32":
            raise NotImplementedError("The device can't bitcast this dtype.")
        return original(array)

    simulate_accelerators(1e9)
    device_arrays._compute_fingerprint = hash_except_int32
    values = np.arange(1 << 19, dtype="float32").reshape(512, -1)
    for axis_type in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        mesh = jax.make_mesh((4,), ("all",), (axis_type,))
        replicated, sharded = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("all")))
        shardings = replicated, sharded, sharded.with_memory_kind("pinned_host"), jax.devices()[1]
        state = [jax.device_put(values + i, sharding) for i, sharding in enumerate(shardings)]
        with jax.set_mesh(mesh), tpukit.Checkpointer(axis_type.name) as checkpointer:
            for step in 1, 2:
                counts = jax.device_put(np.full(1 << 19, step, "int32"), sharded)
                checkpointer.save(step, tree := [*state, counts])
            assert all(device_arrays.compute_device_fingerprints([state[0], state[1], state[3]]))
            into = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in tree]
            for restored, saved in zip(checkpointer.restore(into)[1], tree, strict=True):
                assert restored.sharding == saved.sharding
                np.testing.assert_array_equal(restored, saved)


def check_compiles_are_few_and_excluded_from_save_cost():
    import time

    import jax
    import numpy as np

    import tpukit

    compile_events, clock_offsets = [], [0]
    real_clock = time.perf_counter
    time.perf_counter = lambda: real_clock() + sum(clock_offsets)

    def record_slow_compile(event, seconds, **kwargs):
        if "backend_compile" in event:
            compile_events.append(event)
            clock_offsets.append(1000)

    simulate_accelerators(1e9)
    jax.monitoring.register_event_duration_secs_listener(record_slow_compile)
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(1, [jax.device_put(np.ones((300 + i, 128), "f4")) for i in range(8)])
        checkpointer.wait()
        assert len(compile_events) == 2
        assert checkpointer._writer.save_timing.cost_seconds < 1000


def check_restore_into_abstract_tree_on_explicit_mesh():
    import jax
    import jax.numpy as jnp

    import tpukit

    def make_state():
        return jax.lax.broadcast(2.0, (4, 4), out_sharding=jax.P("all")), jnp.array(1.5)

    with jax.set_mesh(jax.make_mesh((4,), ("all",), (jax.sharding.AxisType.Explicit,))):
        state, into = (*make_state(), jax.random.key(1)), jax.eval_shape(make_state)
        into = *into, jax.eval_shape(jax.random.key, 0)
        with tpukit.Checkpointer("run") as checkpointer:
            checkpointer.save(1, state)
        restored = checkpointer.restore(into)[1]
        assert all((array == saved).all() for array, saved in zip(restored, state, strict=True))
        assert [array.weak_type for array in restored[:2]] == [state[0].weak_type, True]
        assert restored[0].sharding.is_equivalent_to(state[0].sharding, 2), (
            into,
            restored[0].sharding,
        )
    with pytest.raises(tpukit.TpukitError, match="set_mesh"):
        checkpointer.restore(into)


def check_fingerprints_depend_on_values_not_sharding():
    import jax
    import jax.numpy as jnp
    import numpy as np

    from tpukit.checkpoint import device_arrays

    grid = np.arange(64).reshape(8, 8) % 2
    for dtype in ("bool", "int4", "float8_e5m2", "bfloat16", "float32", "complex64"):
        modified, mirrored = grid.copy(), grid[:, ::-1]
        modified[7, 7] = 0
        arrays = [
            jnp.asarray(values).astype(dtype) for values in (grid, modified, mirrored, grid.T)
        ]
        assert len(set(device_arrays.compute_device_fingerprints(arrays))) == 4
        sharded_arrays = [jax.device_put(arrays[0], sharding) for sharding in make_shardings()]
        assert set(device_arrays.compute_device_fingerprints(sharded_arrays)) == set(
            device_arrays.compute_device_fingerprints(arrays[:1])
        )
    assert (
        len(set(device_arrays.compute_device_fingerprints([jnp.array(0.0), jnp.array(-0.0)]))) == 2
    )


def check_restore_preserves_shardings():
    import jax
    import jax.numpy as jnp
    import numpy as np

    import tpukit

    def make_state():
        dtypes_and_shardings = zip(
            ("int4", "float8_e4m3b11fnuz", "float32"), make_shardings(), strict=True
        )
        grid = jnp.arange(64).reshape(8, 8) % 7
        return [
            jax.device_put(grid.astype(dtype), sharding) for dtype, sharding in dtypes_and_shardings
        ], jax.random.key(3)

    arrays, key = make_state()
    into = [
        jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding) for array in arrays
    ]
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(jnp.int32(1), (arrays, key))
        with jax.transfer_guard_device_to_device("disallow_explicit"):
            _, (restored_arrays, restored_key) = checkpointer.restore(
                (into, jax.eval_shape(make_state)[1])
            )
    assert [array.sharding for array in restored_arrays] == make_shardings()
    assert [np.asarray(array).tobytes() for array in restored_arrays] == [
        array.tobytes() for array in arrays
    ]
    assert restored_key == key


@pytest.mark.parametrize(
    "scenario",
    [
        check_save_copies_only_changed_arrays,
        check_fingerprints_depend_on_values_not_sharding,
        check_restore_preserves_shardings,
        check_save_under_mesh_with_offloaded_and_unhashable_arrays,
        check_compiles_are_few_and_excluded_from_save_cost,
        check_restore_into_abstract_tree_on_explicit_mesh,
    ],
)
def test_scenario_passes_on_four_devices(scenario):
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    process.call_in_subprocess(scenario, env=env)
