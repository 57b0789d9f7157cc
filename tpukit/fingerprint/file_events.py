"""Tells listeners about each file that Python, HDF5 or tf_keras is about to open or remove."""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, Literal, Protocol

type FileAccess = Literal["read", "write", "append", "remove"]
_ACCESS_BY_HDF5_MODE: dict[str, FileAccess] = {"r": "read", "a": "append"}


class FileListener(Protocol):
    """Receives file events in the thread that causes them, before the file changes."""

    def record_access(self, path: str, access: FileAccess) -> None:
        """Is called with `path` as the program gave it."""


_listeners: weakref.WeakSet[FileListener] = weakref.WeakSet()


def add_listener(listener: FileListener) -> None:
    """Starts sending events to `listener`."""
    _install_hooks()
    _listeners.add(listener)


def remove_listener(listener: FileListener) -> None:
    """Stops sending events to `listener`."""
    _listeners.discard(listener)


def _notify_listeners(path: Any, access: FileAccess) -> None:
    if isinstance(path, str | bytes | os.PathLike):  # not a descriptor or a file object
        for listener in list(_listeners):
            listener.record_access(os.fsdecode(path), access)


def _handle_audit_event(event: str, args: tuple[Any, ...]) -> None:
    match event:
        case "open" if args[2] & os.O_APPEND:
            _notify_listeners(args[0], "append")
        case "open":
            _notify_listeners(args[0], "write" if args[2] & (os.O_WRONLY | os.O_RDWR) else "read")
        case "os.remove":
            _notify_listeners(args[0], "remove")
        case "os.rename":
            _notify_listeners(args[0], "remove")
            _notify_listeners(args[1], "write")


@functools.cache
def _install_hooks() -> None:
    """Adds an audit hook, and wraps the functions whose files are opened in C.

    An audit hook can't be removed, so none of this happens until there is a listener.
    """
    sys.addaudithook(_handle_audit_event)
    if h5py := sys.modules.get("h5py"):
        _wrap_method(
            h5py.File,
            "__init__",
            lambda name, mode="r", *_, **__: (name, _ACCESS_BY_HDF5_MODE.get(mode, "write")),
        )
    for name in ("save", "save_weights") if "tf_keras" in sys.modules else ():
        _wrap_method(
            sys.modules["tf_keras"].Model, name, lambda filepath, *_, **__: (filepath, "write")
        )


def _wrap_method(cls: type, name: str, get_event: Callable[..., tuple[Any, FileAccess]]) -> None:
    """Makes the method `name` of `cls` send the event that `get_event` finds in its arguments."""
    method = getattr(cls, name)

    @functools.wraps(method)
    def notify_and_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        _notify_listeners(*get_event(*args, **kwargs))
        return method(self, *args, **kwargs)

    setattr(cls, name, notify_and_call)
