"""Contract tests for the internals of TensorFlow contexts, functions, variables and strategies."""

import inspect
import random
import sys
from importlib import import_module
from unittest import mock

import numpy as np
import pytest

import tpukit
from tests.support.training import build_mlp, requires_tf_backend

tf = pytest.importorskip("tensorflow")
pytestmark = [pytest.mark.keras, pytest.mark.core, requires_tf_backend]

from tpukit.compat import runtime  # noqa: E402
from tpukit.compat.tf import random_ops, remote  # noqa: E402


def test_the_context_holds_the_seed_and_the_cluster():
    from tensorflow.python.eager import context, executor
    from tensorflow.python.framework import ops

    assert sys.modules["tensorflow.python.eager.context"] is context
    tf.random.set_seed(5)
    assert (context.context()._seed, runtime.get_remote_jobs()) == (5, {})
    assert context.context()._rng is runtime.get_op_seed_rng()
    assert runtime.get_op_seed_rng().getstate() == random.Random(5).getstate()
    assert not executor.new_executor(False, enable_streaming_enqueue=False).is_async()
    assert isinstance(tf.zeros([]), ops.EagerTensor)
    context.context().ones_rank_cache().put(1, tf.ones([]))
    context.context()._clear_caches()
    assert context.context().ones_rank_cache().get(1) is None


def test_tf_function_looks_up_call_on_the_instance():
    function = tf.function(lambda value: value + 1)
    call = function._call
    vars(function)["_call"] = lambda value: call(value) * 10
    assert function(tf.constant(1)) == 20


def test_fail_fast_reuses_executor_that_tensorflow_may_reference():
    from tensorflow.python.eager import executor

    with mock.patch.object(executor, "new_executor", wraps=executor.new_executor) as new_executor:
        for _ in range(2):
            with remote.enable_fail_fast():
                assert tf.add(1, 1) == 2
    assert new_executor.call_count <= 1


def test_function_traces_can_be_listed_and_cleared():
    function = tf.function(lambda x: x + 1)
    function(1), function(2)
    assert (
        len(function._list_all_concrete_functions())
        == len(random_ops.get_concrete_functions(function))
        == 2
    )
    function._function_cache.clear()
    assert function.experimental_get_tracing_count() == 0


def test_rebuild_variable_replaces_handle():
    from tensorflow.python.ops import resource_variable_ops

    variable = resource_variable_ops.ResourceVariable([5.0, 6.0])
    old_handle = variable._handle
    remote.rebuild_variable(variable, {})
    assert variable._handle._handle_data == old_handle._handle_data
    assert (variable._handle is old_handle, variable.numpy().tolist()) == (False, [0, 0])


def test_table_resource_handle_can_be_replaced():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
    table._resource_handle = handle = table._create_resource()
    assert (table.resource_handle is handle, int(table.size())) == (True, 0)


def test_rebuild_strategy_recreates_mirrored_collective_ops():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        variable = tf.Variable(5.0)
    [replica], extended = variable._values, strategy.extended
    assert replica._handle._distributed_container() is variable
    old_ops, old_key_base = extended._collective_ops, extended._collective_key_base
    with mock.patch.object(extended, "_initialize_strategy", wraps=extended._initialize_strategy):
        remote.rebuild_strategy(strategy)
        extended._initialize_strategy.assert_called_once()
    assert extended._collective_ops is not old_ops
    assert extended._collective_key_base > old_key_base
    assert extended._cross_device_ops in (None, extended._collective_ops)
    assert [launcher._ordering_token.dtype for launcher in extended._collective_ops._launchers] == [
        tf.float32
    ]


@pytest.mark.parametrize("op_name", ["uniform", "normal", "truncated_normal"])
def test_stateless_replacement_matches_stateful_random_op(op_name):
    from tensorflow.python.ops import gen_random_ops

    assert {"shape", "dtype", "seed", "seed2"} <= {
        *inspect.signature(gen_random_ops.random_uniform).parameters
    }

    def make_function():
        return tf.function(lambda: getattr(tf.random, op_name)([3, 5], seed=4))

    tf.random.set_seed(1)
    stateful, stateless, streams = make_function(), make_function(), random_ops.RandomOpStreams()
    with streams.patch_random_ops():
        samples = [stateless()]
    np.testing.assert_array_equal(
        [*samples, stateless(), stateless()], [stateful() for _ in range(3)]
    )
    assert (
        len(random_ops.find_stateful_random_ops(stateful)),
        random_ops.find_stateful_random_ops(stateless),
    ) == (1, set())


@pytest.fixture
def mock_tpu():
    """Yields a real TPU resolver and strategy, mocking only the calls that reach hardware."""
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver("grpc://127.0.0.1:9")
    device = mock.Mock()
    device.name = "/job:worker/replica:0/task:0/device:TPU:0"
    metadata = tf.tpu.experimental.TPUSystemMetadata(1, 1, 1, None, [device])
    with (
        mock.patch.object(
            resolver, "get_tpu_system_metadata", autospec=True, return_value=metadata
        ),
        mock.patch.object(tf.tpu.experimental, "initialize_tpu_system", autospec=True),
    ):
        yield resolver, tf.distribute.TPUStrategy(resolver)


def test_rebuild_strategy_reinitializes_tpu(mock_tpu):
    resolver, strategy = mock_tpu
    assert (
        remote.find_cluster_resolver(strategy, None)
        is strategy.extended._tpu_cluster_resolver
        is resolver
    )
    strategy.extended._tpu_function_cache[build_mlp] = "a trace that holds stale handles"
    remote.rebuild_strategy(strategy)
    tf.tpu.experimental.initialize_tpu_system.assert_called_once_with(resolver)
    assert not strategy.extended._tpu_function_cache
    assert strategy.extended._tpu_metadata.num_cores == 1
    assert resolver.get_tpu_system_metadata.call_count == 2


def test_wait_until_healthy_calls_cloud_tpu_client(mock_tpu):
    resolver, _ = mock_tpu
    remote.wait_until_healthy(resolver, 9)  # a TPU specified by address has no API to query
    assert "timeout_s" in inspect.signature(resolver._cloud_tpu_client.wait_for_healthy).parameters
    resolver._cloud_tpu_client = client = mock.create_autospec(resolver._cloud_tpu_client)
    remote.wait_until_healthy(resolver, 9)
    client.wait_for_healthy.assert_called_once_with(timeout_s=9, interval=5)


def test_connect_returns_tpu_strategy(mock_tpu):
    resolver, _ = mock_tpu
    device = tf.config.LogicalDevice("/job:worker/replica:0/task:0/device:TPU:0", "TPU")
    with (
        mock.patch("tpukit.remote.health_check.query_incarnation", return_value=b"up"),
        mock.patch.object(
            tf.config, "experimental_connect_to_cluster", autospec=True
        ) as connect_to_cluster,
        mock.patch.object(tf.config, "list_logical_devices", return_value=[device]),
    ):
        assert isinstance(tpukit.connect(resolver), tf.distribute.TPUStrategy)
    connect_to_cluster.assert_called_once_with(resolver)
    tf.tpu.experimental.initialize_tpu_system.assert_called_once_with(resolver)


def test_connect_uses_default_strategy_without_tpu_and_raises_if_unreachable(monkeypatch):
    assert tpukit.connect() is tf.distribute.get_strategy()
    monkeypatch.setattr(import_module("tpukit.distribution"), "CONNECT_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(tpukit.TpukitError, match="No TensorFlow worker answers"):
        tpukit.connect("127.0.0.1:9")


def test_rebuild_variable_replaces_tpu_style_packed_handle():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    strategy._enable_packed_variable_in_eager_mode = True
    with strategy.scope():
        variable = tf.Variable(5.0)
    old_packed_variable = variable._packed_var
    remote.rebuild_variable(variable, {})
    variable.assign_add(1.0)
    assert (variable._packed_var is old_packed_variable, variable.numpy()) == (False, 1.0)
