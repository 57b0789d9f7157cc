"""Replaces the pools in which Keras loads `PyDataset` batches, under every start method."""

import contextlib
import functools
import multiprocessing
import multiprocessing.pool
import operator
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from types import ModuleType
from typing import Any, override

from tpukit import signals

# `submit(function, index)` runs `function(dataset, index)` in a worker. It returns an AsyncResult.
type Submit = Callable[[Callable[[Any, int], Any], int], Any]
# Takes the index of a batch and a `Submit`, and returns an object whose `get()` is that batch.
type LoadInterceptor = Callable[[int, Submit], Any]

_interceptors_by_dataset_id: dict[int, LoadInterceptor] = {}
_replacement_lock = threading.Lock()
_original_pool_getters: dict[ModuleType, list[Any]] = {}  # one entry for each open context


@contextlib.contextmanager
def replace_pools(enqueuer_module: ModuleType) -> Iterator[None]:
    """Makes the enqueuers of `enqueuer_module` use `_WorkerPool` within the context.

    The contexts of concurrent `fit` calls may end in any order, so the last one reverts this.
    """
    with _replacement_lock:
        originals = _original_pool_getters.setdefault(enqueuer_module, [])
        get_pool_class = originals[0] if originals else enqueuer_module.get_pool_class
        originals.append(get_pool_class)
        vars(enqueuer_module)["get_pool_class"] = lambda use_multiprocessing: functools.partial(
            _WorkerPool, enqueuer_module.__name__, get_pool_class(use_multiprocessing)
        )
    try:
        yield
    finally:
        with _replacement_lock:
            originals.pop()
            if not originals:
                vars(enqueuer_module)["get_pool_class"] = get_pool_class


@contextlib.contextmanager
def intercept_loads(dataset: Any, interceptor: LoadInterceptor) -> Iterator[None]:
    """Calls `interceptor` in this process, in order, for each batch requested from `dataset`."""
    _interceptors_by_dataset_id[id(dataset)] = interceptor
    try:
        yield
    finally:
        _interceptors_by_dataset_id.pop(id(dataset), None)


class _WorkerPool:
    """Wraps the Keras pool for one epoch, and starts workers only when a batch must be loaded."""

    def __init__(self, module_name: str, pool_class: Any, worker_count: int, **kwargs: Any):
        self._module_name, self._pool_class = module_name, pool_class
        self._worker_count, self._options = worker_count, kwargs
        self._pool: Any = None

    def apply_async(self, get_index: Any, args: tuple[int, int]) -> Any:
        """Requests a batch. `args` is the dataset UID and batch index; `get_index` is unused."""
        dataset_uid, batch_index = args

        def submit(function: Callable[[Any, int], Any], index: int) -> Any:
            self._pool = self._pool or self._start_workers()
            task = self._module_name, dataset_uid, function, index
            return self._pool.apply_async(_call_with_dataset, task)

        dataset = _get_dataset(self._module_name, dataset_uid)
        if interceptor := _interceptors_by_dataset_id.get(id(dataset)):
            return interceptor(batch_index, submit)
        return submit(operator.getitem, batch_index)

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _start_workers(self) -> Any:
        """Returns a new thread or process pool, according to the pool class that Keras chose."""
        # A process pool's constructor is a method of its multiprocessing context.
        if not (context := getattr(self._pool_class, "__self__", None)):
            return self._pool_class(self._worker_count)
        initargs = self._options["initializer"], *self._options["initargs"]
        create_pool = functools.partial(
            _ProcessPool, self._worker_count, _initialize_worker, initargs, context=context
        )
        try:
            return create_pool()
        except (ConnectionError, EOFError):  # a signal killed a worker before its initializer ran
            time.sleep(1)  # multiprocessing replaces a killed fork server only once it has exited
            return create_pool()


class _ProcessPool(multiprocessing.pool.Pool):
    """A pool that terminates its workers with SIGKILL, since they ignore SIGTERM."""

    @staticmethod
    @override
    def Process(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        process = ctx.Process(*args, **kwargs)
        process.terminate = process.kill
        return process


def _initialize_worker(initializer: Callable[..., None], *initargs: Any) -> None:
    """Makes this worker ignore termination signals and exit with the training process.

    Keras waits indefinitely for the batch of a killed worker, so a signal to the process group
    would otherwise prevent the save.
    """
    for signal_number in signals.DEFERRED_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    initializer(*initargs)


def _exit_with_parent() -> None:
    """Waits for the parent process to exit, then exits this process."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _get_dataset(module_name: str, dataset_uid: int) -> Any:
    """Returns the dataset that the enqueuer module `module_name` registered as `dataset_uid`."""
    return import_module(module_name)._SHARED_SEQUENCES[dataset_uid]


def _call_with_dataset(
    module_name: str, dataset_uid: int, function: Callable[[Any, int], Any], index: int
) -> Any:
    """Returns `function(dataset, index)` for the dataset `dataset_uid`. Runs in a worker."""
    return function(_get_dataset(module_name, dataset_uid), index)
