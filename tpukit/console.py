"""Logging, progress bars and number formatting. Messages use the logger named "tpukit"."""

import contextlib
import functools
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any, cast, override

logger = logging.getLogger("tpukit")


class _StderrHandler(logging.Handler):
    """Writes records to standard error, unless one of the application's handlers already does."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        handlers = [*logger.handlers, *(logging.root.handlers if logger.propagate else [])]
        streams = (
            getattr(handler, "stream", None)
            for handler in handlers
            if handler.level <= record.levelno
        )
        if sys.stderr not in streams:  # not cached, because notebooks replace sys.stderr
            with contextlib.suppress(OSError, ValueError):  # A closed stream must not end training.
                print(f"tpukit: {record.getMessage()}", file=sys.stderr, flush=True)


logger.addHandler(_StderrHandler())
logger.setLevel(logger.level or logging.INFO)
log_info, log_warning = logger.info, logger.warning


@contextlib.contextmanager
def ignore_thread_warnings() -> Iterator[None]:
    """Ignores the warnings that this thread issues within the context.

    `warnings.catch_warnings` affects every thread, and two that overlap leave a filter behind.
    """
    thread_id = threading.get_ident()

    class ThreadMatcher(type):
        @override
        def __subclasscheck__(cls, category: type) -> bool:
            return threading.get_ident() == thread_id

    category: Any = ThreadMatcher("ThreadWarning", (Warning,), {})
    warnings.simplefilter("ignore", category)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # Other code has replaced the filters.
            cast(list[Any], warnings.filters).remove(("ignore", None, category, None, 0))


@functools.cache
def log_info_once(message: str) -> None:
    """Logs each distinct `message` once per process, for hints that need no repetition."""
    log_info(message)


def make_progress_bar(description: str, total: int, unit: str = "B", delay: float = 0) -> Any:
    """Returns a tqdm bar that counts to `total`, and is shown only in a notebook or terminal."""
    from tqdm.auto import tqdm

    is_interactive = "ipykernel" in sys.modules or (not sys.stderr.closed and sys.stderr.isatty())
    is_visible = is_interactive and logger.isEnabledFor(logging.INFO)
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=delay,
        disable=not is_visible,
    )


def format_size(size_bytes: float) -> str:
    """Returns `size_bytes` as a human-readable string, such as "2.10MB"."""
    from tqdm import tqdm

    return tqdm.format_sizeof(size_bytes, "B")


def format_duration(seconds: float) -> str:
    """Returns `seconds` as a human-readable string, such as "0.25 s" or "3.5 min"."""
    if seconds < 120:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_count(count: int, noun: str) -> str:
    """Returns `count` followed by the singular or plural of `noun`, such as "2,000 steps"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
