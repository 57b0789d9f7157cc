"""Replaces attributes of framework objects temporarily."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patch_attributes(owner: Any, **replacements: Any) -> Iterator[None]:
    """Sets attributes of `owner` to `replacements`, and restores the originals on exit."""
    with contextlib.ExitStack() as exit_stack:
        for name, replacement in replacements.items():
            original, was_own_attribute = getattr(owner, name), name in vars(owner)
            setattr(owner, name, replacement)
            if name in vars(owner) and not was_own_attribute:  # It shadows a member of the class.
                exit_stack.callback(delattr, owner, name)
            else:
                exit_stack.callback(setattr, owner, name, original)
        yield
