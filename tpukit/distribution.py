"""Connects to the available accelerator, and sets up distributed training on its devices."""

import contextlib
import os
from importlib.util import find_spec
from typing import Any

from tpukit import environment
from tpukit.compile_cache import activation
from tpukit.console import format_count, log_info
from tpukit.errors import UsageError, WorkerError
from tpukit.remote import health_check
from tpukit.training import accelerator

CONNECT_TIMEOUT_SECONDS = 60

# Keeps the cluster resolver alive, so that recovery from a worker failure can query it again.
_active_resolvers: list[Any] = []


def connect(tpu: Any = None) -> Any:
    """Connects to the available accelerator, and returns the strategy to build a model under.

    On JAX, also enables the compilation cache, so call this function before building the model.
    Logs a warning with the fix if a TPU VM would train on its CPU.

    Example:

    ```python
    with tpukit.connect().scope():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
    ```

    Args:
        tpu: A TPU name, a worker address such as `"grpc://10.0.0.2:8470"`, a cluster resolver,
            or `"local"` for this VM's TPU. Defaults to the TPU that the platform provides, if any.

    Returns:
        On TensorFlow, the `tf.distribute.Strategy` for the hardware. On JAX, the Keras
        distribution that is already set, or else a `DataParallel` over all devices, which is set
        as the global distribution if there are several. Each has `scope()` and
        `num_replicas_in_sync`.

    Raises:
        UsageError: If the Keras backend is neither JAX nor TensorFlow, or if `tpu` is a remote
            worker and the backend is JAX.
        WorkerError: If `tpu` cannot be resolved, a worker does not respond in time, or this
            TensorFlow build cannot initialize the TPU.
    """
    is_legacy_keras = environment.is_legacy_keras_enabled()
    if not find_spec("tensorflow"):
        os.environ.setdefault("KERAS_BACKEND", "jax")
    if not is_legacy_keras:
        import keras

        if (backend := keras.backend.backend()) == "jax":
            return _connect_jax(tpu)
        if backend != "tensorflow":
            raise UsageError(
                f"tpukit doesn't support Keras's {backend} backend.\n"
                'Set KERAS_BACKEND to "jax" or "tensorflow" before importing Keras.'
            )
    return _connect_tensorflow(tpu or environment.get_remote_tpu_address())


def _connect_jax(tpu: Any) -> Any:
    """Returns the current Keras distribution or a `DataParallel`. `tpu` must be None or "local"."""
    import jax
    import keras

    from tpukit.compat.jax import partial_batches

    if tpu not in (None, "local"):
        raise UsageError(
            f"JAX can't train on the remote worker {tpu!r}.\n"
            'Run this on the TPU VM itself, or set KERAS_BACKEND to "tensorflow".'
        )
    distribution = keras.distribution.distribution()
    if not distribution and environment.is_multihost() and not jax.distributed.is_initialized():
        jax.distributed.initialize()
    activation.enable_cache()
    partial_batches.enable_partial_batches()
    if distribution:
        log_info(f"Keeping the {type(distribution).__name__} distribution that is already set.")
    elif jax.device_count() > 1:
        keras.distribution.set_distribution(distribution := keras.distribution.DataParallel())
    else:
        # An active distribution gains nothing on one device, and makes the step compile 3 times.
        distribution = keras.distribution.DataParallel()
        distribution.scope = contextlib.nullcontext
    mesh = distribution.device_mesh
    axis_sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    distribution.num_replicas_in_sync = axis_sizes.get(distribution.batch_dim_name, 1)
    devices = format_count(mesh.devices.size, f"{jax.default_backend().upper()} device")
    log_info(f"Training on {devices} with JAX.")
    accelerator.warn_if_tpu_unused()
    return distribution


def _connect_tensorflow(tpu: Any) -> Any:
    """Returns the strategy for `tpu`, or for the local devices if `tpu` is None."""
    import tensorflow as tf

    if tpu is None and not environment.has_tpu_chips():
        gpus = tf.config.list_physical_devices("GPU")
        if not environment.is_tpu_vm():
            log_info(f"Found no TPU. Training on {f'{len(gpus)} GPUs' if gpus else 'the CPU'}.")
        accelerator.warn_if_tpu_unused()
        return tf.distribute.MirroredStrategy() if len(gpus) > 1 else tf.distribute.get_strategy()
    resolver = _make_cluster_resolver(tpu or "local")
    for address in health_check.get_task_addresses(resolver.cluster_spec()):
        if (
            health_check.query_incarnation(address, CONNECT_TIMEOUT_SECONDS, wait_for_ready=True)
            is None
        ):
            raise WorkerError(
                f"No TensorFlow worker answers at {address}.\n"
                "Check the address, and that the TPU is running."
            )
    tf.config.experimental_connect_to_cluster(resolver)
    devices = tf.config.list_logical_devices()
    if tpu in (None, "local") or any(device.device_type == "TPU" for device in devices):
        try:
            tf.tpu.experimental.initialize_tpu_system(resolver)
        except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError) as error:
            raise WorkerError(
                "This TensorFlow build can't initialize the TPU: Colab's and Kaggle's TPU "
                "runtimes use JAX.\n" + accelerator.USE_JAX_HINT
            ) from error
        strategy = tf.distribute.TPUStrategy(resolver)
    else:
        first_task_devices = [
            device for device in devices if "/job:" in device.name and "/task:0/" in device.name
        ]
        gpus = [device for device in first_task_devices if device.device_type == "GPU"]
        strategy = tf.distribute.MirroredStrategy(
            [device.name for device in gpus or first_task_devices]
        )
    _active_resolvers[:] = [resolver]
    log_info(
        f"Training on {strategy.num_replicas_in_sync} devices at {resolver.master() or 'this VM'}."
    )
    return strategy


def _make_cluster_resolver(tpu: Any) -> Any:
    """Returns a cluster resolver for `tpu`, which is a name, an address or already a resolver."""
    import tensorflow as tf

    resolvers = tf.distribute.cluster_resolver
    if isinstance(tpu, resolvers.ClusterResolver):
        return tpu
    try:
        is_host_and_port = ":" in tpu and "://" not in tpu
        return resolvers.TPUClusterResolver(f"grpc://{tpu}" if is_host_and_port else tpu)
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        raise WorkerError(
            f"Can't find the TPU {tpu!r}: {error}\n"
            'Pass its address, such as "grpc://10.0.0.2:8470", or a cluster resolver.'
        ) from error
