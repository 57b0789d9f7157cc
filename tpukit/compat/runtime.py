"""Queries the frameworks loaded in this process, without importing or initializing any."""

import sys
from typing import Any


def _get_tensorflow_context() -> Any:
    """Returns TensorFlow's eager context, or None if it has not been created."""
    module = sys.modules.get("tensorflow.python.eager.context")
    return module and module.context_safe()


def get_remote_jobs() -> dict[str, dict[int, str]]:
    """Returns the remote addresses that TensorFlow is connected to, by job name and task index."""
    context = _get_tensorflow_context()
    server_def = context and context.get_server_def()
    jobs = server_def.cluster.job if server_def else []
    return {job.name: dict(job.tasks) for job in jobs if job.name != server_def.job_name}


def get_worker_addresses() -> list[str]:
    """Returns the address of each remote task."""
    return [address for tasks in get_remote_jobs().values() for _, address in sorted(tasks.items())]


def get_op_seed_rng() -> Any:
    """Returns the `random.Random` that seeds eager ops after `tf.random.set_seed`, or None."""
    return getattr(_get_tensorflow_context(), "_rng", None)


def get_global_seed() -> int | None:
    """Returns the seed passed to `keras.utils.set_random_seed` or `tf.random.set_seed`, or None."""
    global_state: Any = sys.modules.get("keras.src.backend.common.global_state")
    keras_seed = global_state and global_state.get_global_attribute("global_random_seed")
    context = _get_tensorflow_context()
    return keras_seed if keras_seed is not None else context and context._seed
