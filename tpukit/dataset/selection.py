"""Defines the interface through which local files and bucket objects are copied and extracted."""

import dataclasses
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from tpukit.dataset import range_reader
from tpukit.dataset.range_reader import ReadRangeFn
from tpukit.errors import DatasetError


@dataclasses.dataclass(frozen=True)
class Selection(ABC):
    """Holds the files under the directory or URL `root` that a path or a glob pattern selects."""

    root: str
    names: list[str]  # Sorted, relative to `root`, and with forward slashes.
    relative_pattern: str = ""  # The user's path after `root`: a file name or a glob pattern.
    empty_directories: Sequence[str] = ()  # Preserved because each may be a class label.

    @property
    def label(self) -> str:
        """Returns the name prefix for copies of this selection."""
        return make_label(posixpath.basename(self.root))

    def get_path(self, name: str) -> str:
        """Returns the absolute path or the URL of the file `name`."""
        return join_path(self.root, name)

    @abstractmethod
    def get_size_bytes(self, name: str) -> int:
        """Returns the stored size of the file `name`."""

    @abstractmethod
    def get_fingerprints(self) -> dict[str, str]:
        """Maps each file name to a string that changes whenever that file changes."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[tuple[ReadRangeFn, int]]:
        """Yields a range read function for the file `name`, and the size in bytes of its contents.

        Raises `DatasetError` on exit if the file has changed since it was selected.
        """

    def read_chunks(self, name: str, thread_count: int = 1) -> Iterator[bytes]:
        """Yields the contents of the file `name`, which `thread_count` threads read."""
        with self.open(name) as (read_range, size_bytes):
            yield from range_reader.read_chunks(read_range, size_bytes, thread_count)


def join_path(root: str, relative_path: str) -> str:
    """Appends `relative_path`, which may be empty, to the path or URL `root`."""
    return f"{root.rstrip('/')}/{relative_path}" if relative_path else root


def make_label(name: str) -> str:
    """Returns `name` shortened and without characters that are special in a glob or a URL."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:40] or "data"


def make_file_changed_error(path: str) -> DatasetError:
    """Returns the error for a file at `path` that changed while being read."""
    return DatasetError(
        f"{path} changed while it was being read.\n"
        "Wait until the process that writes it has finished, then run this again."
    )
