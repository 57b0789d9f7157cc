"""Validates the destination of an export, and copies the exported files there."""

import contextlib
import hashlib
import json
from pathlib import Path

from tpukit.errors import StorageError, UsageError
from tpukit.storage import open_storage
from tpukit.storage.base import Storage
from tpukit.storage.paths import PathOrUrl, is_bucket_url, normalize_bucket_url, resolve_local_path

FORMAT_SUFFIXES = {"keras": ".keras", "weights": ".weights.h5", "saved_model": ""}
EXTRA_ASSETS_DIRECTORY = "assets.extra"  # where a SavedModel keeps files that TensorFlow ignores
MARKER_PATH = f"{EXTRA_ASSETS_DIRECTORY}/tpukit.json"
GRAPH_FILENAME = "saved_model.pb"
# These two files identify a SavedModel, because the index contains each variable's checksum.
_FINGERPRINTED_FILES = (GRAPH_FILENAME, "variables/variables.index")


class ExportDestination:
    """The target of an export. The constructor raises if `path` is unsuitable for `format`."""

    def __init__(self, path: PathOrUrl, format: str) -> None:
        if format not in FORMAT_SUFFIXES:
            raise UsageError(f"format must be one of {', '.join(FORMAT_SUFFIXES)}. Got {format!r}.")
        self.url = (
            normalize_bucket_url(path) if is_bucket_url(path) else str(resolve_local_path(path))
        )
        parent_url, _, self._name = self.url.rpartition("/")
        if not self._name or not self._name.endswith(FORMAT_SUFFIXES[format]):
            raise UsageError(
                f"The {format} format needs a name such as model{FORMAT_SUFFIXES[format]}: {path}"
            )
        self._parent_storage = open_storage(parent_url or "/")
        self._is_directory = format == "saved_model"
        self._validate_destination()

    def commit_export(self, export_path: Path) -> None:
        """Copies the file or directory `export_path` to this destination.

        The marker is written first and the graph last, so that the files left by an interruption
        are recognized as tpukit's.
        """
        if self._is_directory:
            digests = [
                _hash_bytes((export_path / name).read_bytes()) for name in _FINGERPRINTED_FILES
            ]
            (export_path / MARKER_PATH).write_text(
                json.dumps(digests + self._validate_destination())
            )
        file_names = [
            file.relative_to(export_path).as_posix()
            for file in export_path.rglob("*")
            if file.is_file()
        ]
        try:
            for name in sorted(
                file_names, key=lambda name: (name != MARKER_PATH, name == GRAPH_FILENAME)
            ) or [""]:
                storage, basename = self._resolve_path(name)
                storage.replace(basename, export_path / name)
        except OSError as error:
            raise StorageError(
                f"Can't write {self.url}: {error.strerror}.\n"
                "The model is intact in memory. Export it to another path."
            ) from error

    def _validate_destination(self) -> list[str]:
        """Returns the digests of the existing SavedModel, or raises if tpukit didn't write it."""
        try:
            listing = self._parent_storage.list()
            is_nonempty_directory = self._name in listing.directories and any(
                self._parent_storage.get_child(self._name).list()
            )
            marker, *file_contents = (
                map(self._read_file, (MARKER_PATH, *_FINGERPRINTED_FILES))
                if is_nonempty_directory
                else [None]
            )
        except OSError as error:
            raise StorageError(
                f"Can't export to {self.url}: {error.strerror}.\nChoose another path."
            ) from error
        digests = [_hash_bytes(content) for content in file_contents if content is not None]
        is_managed = (
            self._is_directory and marker and all(digest.encode() in marker for digest in digests)
        )
        if (is_nonempty_directory and not is_managed) or (
            self._is_directory and self._name in listing.file_sizes
        ):
            raise UsageError(
                f"{self.url} contains files that tpukit didn't export. Choose another path."
            )
        return digests

    def _read_file(self, relative_path: str) -> bytes | None:
        """Returns the content of `relative_path` in the destination, or None if it is missing."""
        storage, basename = self._resolve_path(relative_path)
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            storage.open(basename) as file,
        ):
            return file.read()
        return None

    def _resolve_path(self, relative_path: str) -> tuple[Storage, str]:
        """Returns the parent storage and the base name of `relative_path` in the destination."""
        *parents, basename = filter(None, (self._name, *relative_path.split("/")))
        storage = self._parent_storage
        for parent in parents:
            storage = storage.get_child(parent)
        return storage, basename


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
