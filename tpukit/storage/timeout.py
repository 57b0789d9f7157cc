"""Applies a timeout to file operations on a mount that may hang.

A blocked file operation cannot be interrupted, so each operation runs in a worker thread.
"""

import errno
import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any


class MountExecutor:
    """Runs the file operations of one mount in worker threads.

    Unlike the threads of `ThreadPoolExecutor`, the workers are daemons, so that a blocked
    operation does not prevent the process from exiting.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._idle_workers = threading.Semaphore(0)
        self._timed_out_future: Future[Any] | None = None

    def run_with_timeout[T](self, operation: Callable[[], T], timeout_seconds: float) -> T:
        """Returns the result of `operation`, or raises `OSError` after `timeout_seconds`.

        Raises immediately while an earlier operation that timed out is still blocked.
        """
        if not self._timed_out_future or self._timed_out_future.done():
            future: Future[T] = Future()
            if not self._idle_workers.acquire(blocking=False):
                threading.Thread(target=self._run_tasks, name="tpukit-mount", daemon=True).start()
            self._tasks.put((operation, future))
            if wait([future], timeout_seconds).done:
                return future.result()
            self._timed_out_future = future
        raise OSError(errno.ETIME, "A file operation on the mount timed out")

    def _run_tasks(self) -> None:
        while True:
            self._run_operation(*self._tasks.get())

    def _run_operation(self, operation: Callable[[], Any], future: Future[Any]) -> None:
        """Runs `operation`, marks this worker as idle, and completes `future`."""
        try:
            complete_future = functools.partial(future.set_result, operation())
        except BaseException as error:
            complete_future = functools.partial(future.set_exception, error)
        # The worker must be idle before the caller continues, because no new thread can be
        # started during interpreter shutdown.
        self._idle_workers.release()
        complete_future()


@functools.cache
def get_mount_executor(mount_path: Path) -> MountExecutor:
    """Returns the executor shared by all directories under `mount_path`."""
    return MountExecutor()


os.register_at_fork(after_in_child=get_mount_executor.cache_clear)
