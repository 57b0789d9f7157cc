"""Defers SIGTERM, SIGHUP and SIGINT (Ctrl-C) until the current progress is saved."""

import contextlib
import ctypes
import errno
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

from tpukit.patching import patch_attributes

DEFERRED_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
_libc = ctypes.CDLL(None)


class DeferredSignalHandler:
    """Records a received signal in `pending_signal`, so that it can be raised after a save.

    A second Ctrl-C is raised at once. While `has_checkpoint` returns False, only a third one is,
    because an abort would leave a partly trained model that nothing can resume.
    """

    def __init__(self, has_checkpoint: Callable[[], bool] = lambda: True) -> None:
        self.pending_signal: int | None = None
        self._has_checkpoint, self._signal_count = has_checkpoint, 0
        self._previous_handlers: dict[int, Any] = {}
        self._owner_pid = os.getpid()

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defers the signals received in this context until `raise_pending_signal` is called."""
        if threading.current_thread() is not threading.main_thread():  # It receives no signals.
            yield
            return
        self._install_handlers()
        try:
            with _discard_output_after_hangup():
                yield
        finally:
            self._uninstall_handlers()

    @contextlib.contextmanager
    def defer_and_raise_signals(self) -> Iterator[None]:
        """Defers signals in this context, and raises the pending signal on exit."""
        with self.raise_signal_on_exit(), self.defer_signals():
            yield

    @contextlib.contextmanager
    def raise_signal_on_exit(self) -> Iterator[None]:
        """Raises, on exit, a signal that was deferred within this context."""
        try:
            yield
        finally:
            self.raise_pending_signal()

    def raise_pending_signal(self) -> None:
        """Raises `pending_signal`, if any, with the previous handlers restored.

        If the previous handler returns, deferral is reinstated and training continues.
        """
        signal_number, self.pending_signal = self.pending_signal, None
        if signal_number is not None:
            was_deferring = bool(self._previous_handlers)
            self._uninstall_handlers()
            signal.raise_signal(signal_number)
            if was_deferring:
                self._install_handlers()

    def _install_handlers(self) -> None:
        """Replaces and records the handlers of `DEFERRED_SIGNALS`."""
        for signal_number in DEFERRED_SIGNALS:
            if signal.getsignal(signal_number) not in (None, signal.SIG_IGN):
                # `signal` can't see a native handler, such as that of `jax.distributed`.
                native_action = ctypes.create_string_buffer(512)
                _libc.sigaction(signal_number, None, native_action)
                self._previous_handlers[signal_number] = (
                    signal.signal(signal_number, self._handle_signal),
                    native_action,
                )

    def _uninstall_handlers(self) -> None:
        """Restores the previous Python and native handlers."""
        while self._previous_handlers:
            signal_number, (handler, native_action) = self._previous_handlers.popitem()
            signal.signal(signal_number, handler)
            _libc.sigaction(signal_number, native_action, None)

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        """Records `signal_number`, and raises it at once on a repeated Ctrl-C or in a child."""
        self._signal_count = self._signal_count + 1 if signal_number == self.pending_signal else 1
        self.pending_signal = signal_number
        abort_count = 2 if self._has_checkpoint() else 3
        is_abort = signal_number == signal.SIGINT and self._signal_count >= abort_count
        # Forked processes inherit this handler, and must not defer signals.
        if is_abort or os.getpid() != self._owner_pid:
            self.raise_pending_signal()


@contextlib.contextmanager
def _discard_output_after_hangup() -> Iterator[None]:
    """Makes a write to standard output or standard error succeed although its reader has gone.

    A terminal closes before its SIGHUP is handled. A progress bar that writes in between, in any
    thread, would otherwise end training with an error before the checkpoint is saved.
    """
    with contextlib.ExitStack() as exit_stack:
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            write, flush = (
                functools.partial(_call_or_redirect, stream, method)
                for method in (stream.write, stream.flush)
            )
            exit_stack.enter_context(patch_attributes(stream, write=write, flush=flush))
        yield


def _call_or_redirect(stream: IO[str], method: Callable[..., Any], *args: Any) -> Any:
    """Calls `method` of `stream`, which is redirected to the null device if it has no reader."""
    try:
        return method(*args)
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EPIPE):
            raise
    with open(os.devnull, "wb") as null_file:
        os.dup2(null_file.fileno(), stream.fileno())
    return method(*args)
