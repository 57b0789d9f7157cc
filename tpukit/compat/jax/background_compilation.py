"""Compiles a traced train step while a resume reads its checkpoint."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any


@contextlib.contextmanager
def compile_in_background(lowered_step: Any) -> Iterator[None]:
    """Compiles `lowered_step` in a thread, and waits for that thread when the context exits.

    JAX caches the executable, so the first step does not compile. The result is not read: after an
    error, the first step compiles again and raises. The context must end before any variable is
    assigned, because compiling for a GPU needs device memory.
    """
    with ThreadPoolExecutor(1, "tpukit-compile") as pool:
        pool.submit(lowered_step.compile)
        yield
