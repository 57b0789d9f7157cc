"""Reconnects to a restarted worker, and rebuilds the resources that the previous worker held."""

import contextlib
import copy
import ctypes
import functools
import gc
import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, executor
from tensorflow.python.framework import ops

from tpukit.compat import models


def wait_for_remote_ops() -> None:
    """Waits for pending remote ops, which run asynchronously, and raises their errors."""
    context.async_wait()


def clear_error() -> None:
    """Clears the error of a failed remote op, which TensorFlow would raise for all later ops."""
    context.async_clear_error()
    # A constant that was first sent after the failure is cached with the error.
    context.context()._clear_caches()


@contextlib.contextmanager
def enable_fail_fast() -> Iterator[None]:
    """Makes calls to a lost worker raise, where by default some calls block indefinitely.

    Streamed ops block regardless of `GRPC_FAIL_FAST`, so ops are sent one at a time instead.
    """
    wait_for_remote_ops()
    previous_value = os.environ.get("GRPC_FAIL_FAST", "use_caller")
    os.environ["GRPC_FAIL_FAST"] = "true"
    try:
        with context.executor_scope(_get_sync_executor()):
            yield
    finally:
        with contextlib.suppress(tf.errors.OpError):
            _get_sync_executor().wait()
        _get_sync_executor().clear_error()
        os.environ["GRPC_FAIL_FAST"] = previous_value
    with contextlib.suppress(tf.errors.UnavailableError):
        wait_for_remote_ops()  # A stream whose connection broke inside the block fails once.


@functools.cache
def _get_sync_executor() -> Any:
    """Returns the process-wide synchronous executor, which doesn't stream ops.

    The executor is never freed, because a late response or a wait in another thread would still
    write to it.
    """
    sync_executor = executor.new_executor(False, enable_streaming_enqueue=False)
    # Leak a reference, or the executor would be freed at exit, after its eager context.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(sync_executor))
    return sync_executor


def find_cluster_resolver(strategy: Any, cluster_spec: Any) -> Any:
    """Returns the TPU resolver of `strategy`, else a live resolver for `cluster_spec`, or None."""
    if tpu_resolver := getattr(strategy.extended, "_tpu_cluster_resolver", None):
        return tpu_resolver
    resolvers = find_instances(tf.distribute.cluster_resolver.ClusterResolver)
    return next(
        (resolver for resolver in resolvers if resolver.cluster_spec() == cluster_spec), None
    )


def wait_until_healthy(resolver: Any, timeout_seconds: float) -> None:
    """Waits up to `timeout_seconds` for the Cloud TPU of `resolver` to report that it is healthy.

    A Cloud TPU responds to RPCs before its chips are ready. Other workers have no such state.
    """
    client = getattr(resolver, "_cloud_tpu_client", None)
    if client is not None and client.api_available():
        client.wait_for_healthy(timeout_s=timeout_seconds, interval=5)


def has_unreachable_worker(cluster_spec: Any) -> bool:
    """Returns whether TensorFlow can't reach a worker whose `cluster_spec` address is unchanged."""
    return any(
        not context.check_alive(f"/job:{job.name}/replica:0/task:{task_index}")
        for job in context.get_server_def().cluster.job
        for task_index, address in job.tasks.items()
        if job.name in cluster_spec.jobs
        and address == cluster_spec.task_address(job.name, task_index)
    )


def reconnect(cluster_spec: Any) -> None:
    """Reconnects to the workers at the addresses in `cluster_spec`.

    `experimental_connect_to_cluster` is unsuitable: it advertises a new port for this process but
    keeps listening on the old port, after which no worker can call Python code in this process.
    """
    server_def = copy.deepcopy(context.get_server_def())
    for job in server_def.cluster.job:
        if job.name in cluster_spec.jobs and job.name != server_def.job_name:
            for task_index in cluster_spec.task_indices(job.name):
                job.tasks[task_index] = cluster_spec.task_address(job.name, task_index)
    context.update_server_def(server_def)
    clear_error()
    context.context().clear_kernel_cache()


def rebuild_strategy(strategy: Any) -> None:
    """Reinitializes `strategy`, whose stale internal variables can silently block all updates."""
    extended = strategy.extended
    if resolver := getattr(extended, "_tpu_cluster_resolver", None):
        tf.tpu.experimental.initialize_tpu_system(resolver)
        extended._tpu_function_cache.clear()
        extended._tpu_metadata = resolver.get_tpu_system_metadata()
    elif isinstance(strategy, tf.distribute.MirroredStrategy):
        if extended._cross_device_ops is extended._collective_ops:
            extended._cross_device_ops = None
        # A worker that did not restart still holds the keys of the previous collective group.
        extended._collective_key_base += 1000
        extended._initialize_strategy(extended.worker_devices)


def get_replica_variables(variable: Any) -> list[Any]:
    """Returns the TensorFlow variables that back `variable`, one for each replica."""
    value = models.unwrap_variable(variable)
    return list(value._values) if isinstance(value, tf.distribute.DistributedValues) else [value]


def rebuild_variable(variable: Any, shared_names: dict[int, str]) -> None:
    """Gives `variable` a new zero-filled resource in place, so references to it stay valid.

    `shared_names` maps `id(replica)` to the name by which dataset graphs look up that replica.
    """
    for replica in get_replica_variables(variable):
        old_handle = replica._handle
        with tf.device(replica.device):
            shared_name = shared_names.get(id(replica), context.anonymous_name())
            handle = tf.raw_ops.VarHandleOp(
                dtype=replica.dtype, shape=replica.shape, shared_name=shared_name
            )
            handle._handle_data = old_handle._handle_data
            zeros = tf.zeros([length or 0 for length in replica.shape], replica.dtype)
            tf.raw_ops.AssignVariableOp(resource=handle, value=zeros)
        # Optimizers find the slots of a replica through this attribute.
        if hasattr(old_handle, "_distributed_container"):
            handle._distributed_container = old_handle._distributed_container
        replica._handle = handle  # last, so that a failed recovery leaves a complete handle
    packed_variable = getattr(models.unwrap_variable(variable), "_packed_var", None)
    if packed_variable is not None:  # On a TPU, the replicas also share one packed handle.
        models.unwrap_variable(variable)._packed_var = type(packed_variable)(
            get_replica_variables(variable), name=packed_variable.name
        )


def clear_function_caches(model: Any) -> None:
    """Discards the traces of `model` and of every `tf.function`, including user-defined ones.

    The traces capture handles to the resources of the lost worker.
    """
    for component in models.find_components(model):
        if models.is_framework_instance(component, "Model"):
            component.train_function = component.test_function = component.predict_function = None
            vars(component).pop("train_tf_function", None)
    for function in find_instances(type(tf.function(lambda: None))):
        function._function_cache.clear()


def is_remote_tensor(value: Any) -> bool:
    """Returns whether `value` is an eager tensor on a remote worker."""
    return isinstance(value, ops.EagerTensor) and "/job:localhost/" not in value.device


def find_instances(cls: type) -> list[Any]:
    """Returns the live instances of `cls` that the garbage collector tracks."""
    return [obj for obj in gc.get_objects() if cls in type(obj).__mro__]
