"""Resolves the symlinks of an archive in memory, so that none is ever created on disk."""

import collections
import posixpath
from collections.abc import Collection, Iterator

from tpukit.dataset import local_files

MAX_SYMLINK_HOPS = 40  # The limit of Linux.


class LinkEscapeError(Exception):
    """Raised with the name of a symlink that points outside the archive's root."""


class LinkResolver:
    """Resolves the symlinks in `link_targets` among `files` and `directories`.

    Attributes:
        dangling_links: The symlinks whose target doesn't exist, or that form a loop.
    """

    def __init__(
        self, files: Collection[str], directories: Collection[str], link_targets: dict[str, str]
    ) -> None:
        self._link_targets = link_targets
        paths = {*files, *directories, *link_targets}
        parents = local_files.get_parent_directories(paths)
        self._directories = {"", *directories, *parents}
        self._children = collections.defaultdict(list)
        for path in sorted(paths | parents):
            self._children[posixpath.dirname(path)].append(path)
        self._real_paths = {name: self._resolve_path(name) for name in link_targets}
        self.dangling_links = [
            name
            for name, path in self._real_paths.items()
            if path not in files and path not in self._directories
        ]
        self._real_paths |= dict.fromkeys(self.dangling_links)

    def iterate_copies(self) -> Iterator[tuple[str, str | None]]:
        """Yields each path at or below a symlink, with the file to copy, or None for a directory.

        A symlink to a directory that contains it would form a cycle, and is skipped.
        """
        # An output path, its source path, and the directories from which symlinks led to it.
        pending: list[tuple[str, str, tuple[str, ...]]] = [
            (name, name, ()) for name in self._link_targets
        ]
        while pending:
            name, source, origins = pending.pop()
            if (path := self._real_paths.get(source, source)) is None:
                continue
            if path not in self._directories:
                yield name, path
                continue
            if path != source:
                origins = (*origins, source)
                is_cycle = not path or any(origin.startswith(f"{path}/") for origin in origins)
                if is_cycle or len(origins) > MAX_SYMLINK_HOPS:
                    continue
            yield name, None
            pending += ((name + item[len(path) :], item, origins) for item in self._children[path])

    def _resolve_path(self, name: str) -> str | None:
        """Returns the path of `name` with all symlinks followed, or None for a loop."""
        pending_segments = name.split("/")[::-1]
        path = ""
        hop_count = 0
        while pending_segments:
            if (segment := pending_segments.pop()) == "..":
                if not path:
                    raise LinkEscapeError(name)
                path = posixpath.dirname(path)
            elif segment not in ("", "."):
                path = posixpath.join(path, segment)
            if (target := self._link_targets.get(path)) is not None:
                if target.startswith("/"):
                    raise LinkEscapeError(path)
                if (hop_count := hop_count + 1) > MAX_SYMLINK_HOPS:
                    return None
                path = posixpath.dirname(path)
                pending_segments += reversed(target.split("/"))
        return path
