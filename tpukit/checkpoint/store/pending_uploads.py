"""Locates pending checkpoints on local disk, and the markers that record their destinations."""

import contextlib
import hashlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tpukit import environment
from tpukit.checkpoint.format import manifest
from tpukit.storage.local import LocalStorage
from tpukit.storage.paths import is_bucket_url


def get_fallback_path(url: str) -> Path:
    """Returns the local directory for the files that are pending upload to `url`."""
    return (
        environment.get_cache_directory()
        / "pending"
        / hashlib.sha256(url.encode()).hexdigest()[:16]
    )


def list_pending_destinations() -> Iterator[str]:
    """Returns the URL of each destination that has a pending upload marker."""
    paths = sorted(get_fallback_path("").parent.glob("*.json"))
    return (fields["url"] for fields in map(_read_marker, paths) if fields)


class PendingUploadMarker:
    """A local file that records `url` and the files there, to detect deletion of the run."""

    def __init__(self, url: str) -> None:
        self._url, self._path = url, get_fallback_path(url).with_suffix(".json")

    def write(self, primary_files: Collection[str]) -> None:
        """Replaces the marker with one that records `primary_files`."""
        fields = {"files": sorted(_filter_run_specific_files(primary_files)), "url": self._url}
        self.remove()
        LocalStorage(self._path.parent).create(self._path.name, [manifest.encode_json(fields)])

    def remove(self) -> None:
        """Deletes the marker, which indicates that no upload is pending."""
        self._path.unlink(missing_ok=True)

    def is_run_deleted(
        self, primary_files: Collection[str], pending_files: Collection[str]
    ) -> bool:
        """Returns whether `primary_files` shows that the run of `pending_files` was deleted."""
        if not (fields := _read_marker(self._path)):
            return False
        if not fields["files"]:
            return not (is_bucket_url(self._url) or os.path.isdir(self._url))
        return _filter_run_specific_files(primary_files).isdisjoint(
            [*fields["files"], *pending_files]
        )


def _filter_run_specific_files(names: Collection[str]) -> set[str]:
    """Returns the run record and array files in `names`, which identify a run.

    Manifests are excluded, because a new run in the same directory would reuse their names.
    """
    return {
        name
        for name in names
        if name == manifest.RUN_RECORD_FILENAME or manifest.ARRAY_FILE_PATTERN.fullmatch(name)
    }


def _read_marker(path: Path) -> dict[str, Any]:
    """Returns the fields of the marker at `path`, or an empty dict if it is unreadable."""
    with contextlib.suppress(manifest.CorruptCheckpointError, OSError):
        return manifest.decode_json(path.read_bytes(), path.name)
    return {}
