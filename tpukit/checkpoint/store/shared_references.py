"""Finds the manifests that reference shared weights, and the shared directory of a run."""

import contextlib
import os
from pathlib import Path

from tpukit import environment, parallel
from tpukit.checkpoint.format.manifest import (
    MANIFEST_NAME_PATTERN,
    RUN_NAME_PATTERN,
    SHARED_DIRECTORY_NAME,
)
from tpukit.checkpoint.store.checkpoint_directory import CheckpointDirectory
from tpukit.checkpoint.store.directory_scan import DirectoryScan
from tpukit.checkpoint.store.failover import FailoverStorage
from tpukit.checkpoint.store.shared_weights import SharedWeightsStore
from tpukit.console import log_warning
from tpukit.storage import open_storage
from tpukit.storage.retry import RetryingStorage

_IGNORED_NAMES = "", "lost+found"  # A bucket allows the first, and only root can read the second.


def scan_directory_tree(
    root: RetryingStorage, shared_weights: SharedWeightsStore
) -> dict[str, DirectoryScan]:
    """Returns a scan of each directory at any depth in `root`, by relative path.

    A user may rename, copy or move a run, so a directory's name doesn't show what it holds.
    """

    def scan_directory(path: str) -> tuple[DirectoryScan, list[str]]:
        storage = root.get_child(path) if path else root
        try:
            listing = storage.list()
        except PermissionError as error:
            log_warning(f"Can't read {storage.url}, which may need shared weights, so they stay.")
            return DirectoryScan({}, {}, {0: str(error)}), []
        scan = DirectoryScan({}, {}, {})
        has_manifest = any(map(MANIFEST_NAME_PATTERN.fullmatch, listing.file_sizes))
        if has_manifest or RUN_NAME_PATTERN.fullmatch(path):
            scan = CheckpointDirectory(FailoverStorage(storage), shared_weights).scan_manifests()
        # A link may lead to a cycle, or to a whole file system.
        names = [] if path and os.path.islink(storage.url) else listing.directories
        return scan, [
            f"{path}/{name}" if path else name for name in names if name not in _IGNORED_NAMES
        ]

    scans: dict[str, DirectoryScan] = {}
    paths = [""]
    while paths:
        results = list(parallel.map_in_threads(scan_directory, paths))
        scans |= {path: scan for path, (scan, _) in zip(paths, results, strict=True)}
        paths = [path for _, child_paths in results for path in child_paths]
    return scans


def open_shared_weights(run_storage: RetryingStorage) -> SharedWeightsStore:
    """Returns the shared weights of the run in `run_storage`.

    If the run is a symlink, they are beside its target, unless the run was moved away from them.
    """
    beside_run = SharedWeightsStore(run_storage.get_parent().get_child(SHARED_DIRECTORY_NAME))
    path = Path(run_storage.url)
    # Drive has no symlinks, and each call to it is slow.
    if (
        not path.is_absolute()
        or environment.find_drive_root(path.parent)
        or not os.path.islink(path)
    ):
        return beside_run
    target_parent = Path(os.path.realpath(path)).parent
    beside_target = SharedWeightsStore(open_storage(target_parent / SHARED_DIRECTORY_NAME))
    with contextlib.suppress(OSError):  # The first read of the run reports the error.
        scan = CheckpointDirectory(run_storage, beside_run).scan_manifests()
        for shared_weights in beside_target, beside_run:
            shared_weights.refresh_listing()
            if not scan.referenced_files.isdisjoint(shared_weights.file_sizes.items()):
                return shared_weights
    return beside_target
