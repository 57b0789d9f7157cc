"""Runs high-latency file operations concurrently in threads."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

FILE_THREAD_COUNT = 32  # Drive has high latency, but serves many operations concurrently
# After items take over SLOW_ITEM_SECONDS, the next PARALLEL_BATCH_SIZE items run in threads.
SLOW_ITEM_SECONDS, PARALLEL_BATCH_SIZE = 0.004, 1024


def map_in_threads[T, R](
    operation: Callable[[T], R],
    items: Iterable[T],
    thread_count: int = FILE_THREAD_COUNT,
    prefetch_factor: int = 8,
) -> Iterator[R]:
    """Yields `operation(item)` for each of `items` in order, using `thread_count` threads.

    At most `thread_count * prefetch_factor` items are pending, so unlike with `Executor.map`,
    memory use doesn't grow with the number of items.
    """
    executor = ThreadPoolExecutor(thread_count, "tpukit-data")
    try:
        futures = (executor.submit(operation, item) for item in items)
        pending_futures = deque(itertools.islice(futures, thread_count * prefetch_factor))
        while pending_futures:
            yield pending_futures.popleft().result()
            pending_futures.extend(itertools.islice(futures, 1))
    finally:
        executor.shutdown(cancel_futures=True)


def map_adaptively[T, R](operation: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yields `operation(item)` for each of `items` in order, using threads only after slow calls.

    A local disk completes an operation in less time than it takes to dispatch one to a thread.
    A single slow call after a fast one is ignored, because it usually means a busy processor.
    """
    was_slow = True
    for item in (remaining_items := iter(items)):
        start_time = time.perf_counter()
        result = operation(item)
        is_slow = time.perf_counter() - start_time > SLOW_ITEM_SECONDS
        yield result
        if is_slow and was_slow:
            yield from map_in_threads(
                operation, itertools.islice(remaining_items, PARALLEL_BATCH_SIZE)
            )
        was_slow = is_slow


def run_in_threads[T](
    operation: Callable[[T], object], items: Iterable[T], thread_count: int = FILE_THREAD_COUNT
) -> None:
    """Calls `operation` on each of `items` in `thread_count` threads, and discards the results."""
    deque(map_in_threads(operation, items, thread_count), maxlen=0)
