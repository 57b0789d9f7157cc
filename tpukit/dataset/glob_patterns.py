"""Matches glob patterns in the same way for local paths and for object names."""

import fnmatch
from collections.abc import Sequence

_OS_METADATA_FILES = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"}


def is_glob_pattern(path: str) -> bool:
    """Returns whether `path` contains a wildcard."""
    return any(character in path for character in "*?[")


def is_hidden(name: str) -> bool:
    """Returns whether `name` is a dotfile or an operating system metadata file."""
    return name.startswith(".") or name in _OS_METADATA_FILES


def is_glob_match(
    path_segments: Sequence[str], pattern_segments: Sequence[str], allow_partial: bool = False
) -> bool:
    """Returns whether `pattern_segments` matches `path_segments` or an ancestor directory.

    With `allow_partial`, a possible match of a descendant also counts. A wildcard matches a hidden
    name only if its pattern segment starts with a dot.
    """
    if not path_segments:
        return allow_partial or all(pattern == "**" for pattern in pattern_segments)
    if not pattern_segments:
        return not any(map(is_hidden, path_segments))
    name, pattern = path_segments[0], pattern_segments[0]
    if pattern == "**":
        return is_glob_match(path_segments, pattern_segments[1:], allow_partial) or (
            not is_hidden(name)
            and is_glob_match(path_segments[1:], pattern_segments, allow_partial)
        )
    is_visible = not is_hidden(name) or pattern.startswith(".")
    is_match = name == pattern or (is_visible and fnmatch.fnmatchcase(name, pattern))
    return is_match and is_glob_match(path_segments[1:], pattern_segments[1:], allow_partial)
