"""Records the source path of each dataset copy that this process has prepared.

The path of a copy changes with any of its contents, so a run is identified by the source path
instead.
"""

from typing import NamedTuple


class RegisteredCopy(NamedTuple):
    """Holds the source path of a copy, and the CRC32C of each file by relative name."""

    source: str
    checksums: dict[str, int]


_copies_by_root: dict[str, RegisteredCopy] = {}


def register_copy(root: str, source: str, checksums: dict[str, int]) -> str:
    """Records `root` as a copy of `source` with the file `checksums`, and returns `root`."""
    _copies_by_root[root] = RegisteredCopy(restore_source_paths(source).rstrip("/"), checksums)
    return root


def restore_source_paths(string: str) -> str:
    """Returns `string` with the path of each registered copy replaced by its source path."""
    for root, (source, _) in _copies_by_root.items():
        string = string.replace(root, source)
    return string


def find_copy(path: str) -> tuple[RegisteredCopy, str] | None:
    """Returns the copy whose root or source contains `path` and the relative path, or `None`."""
    for root, copy in reversed(_copies_by_root.items()):
        for prefix in (root, copy.source):
            if copy.checksums and f"{path}/".startswith(f"{prefix}/"):
                return copy, path[len(prefix) :].strip("/")
    return None


def get_name_and_checksum(path: str) -> tuple[str, int] | None:
    """Returns the relative name and CRC32C of `path`, or `None` if `path` was not prepared."""
    copy, name = find_copy(path) or (None, "")
    return (name, copy.checksums[name]) if copy and name in copy.checksums else None
