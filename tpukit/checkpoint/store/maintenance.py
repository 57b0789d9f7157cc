"""Maintains other runs before a writer starts. A failure here never stops that writer."""

import contextlib

from tpukit.checkpoint.format import array_files
from tpukit.checkpoint.format.manifest import CorruptCheckpointError
from tpukit.checkpoint.store import deletion, pending_uploads
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore
from tpukit.console import log_info
from tpukit.errors import TpukitError
from tpukit.storage import open_storage
from tpukit.storage.retry import RetryingStorage

# `TpukitError` includes the lock error for a run that is being trained.
_IGNORED_ERRORS = CorruptCheckpointError, OSError, TpukitError


def upload_pending_files() -> None:
    """Uploads the pending files on local disk to each destination that is writable again."""
    for url in pending_uploads.list_pending_destinations():
        with contextlib.suppress(*_IGNORED_ERRORS):
            store = CheckpointStore(RetryingStorage(open_storage(url).wrapped_storage, 0))
            with store.acquire_local_lock():
                store.storage.list()
                if store.storage.has_pending_files and store.storage.upload_pending_files():
                    log_info(f"Uploaded pending checkpoints from local disk to {url}.")


def try_prune_run(store: CheckpointStore) -> None:
    """Prunes `store` to its latest and best checkpoints, if both pass verification."""
    with contextlib.suppress(*_IGNORED_ERRORS):
        scan = store.directory.scan_manifests()
        latest_sequence = max(scan.sequences, default=0)
        plan = deletion.plan_pruning(scan, 1, latest_sequence)
        preserved = [c for c in scan.checkpoints.values() if c.manifest_name not in plan]
        if (
            len(preserved) < len(scan.sequences)
            and latest_sequence not in scan.integrity_errors
            and not store.storage.has_pending_files
        ):
            # Older checkpoints depend on the same shared weights, so they are no backup of those.
            run_files = {file for c in preserved for file in c.files if not file.is_shared}
            with store.acquire_local_lock():
                for file_info in run_files:
                    with store.storage.open(file_info.name) as file:
                        array_files.verify_file(file, file_info)
                store.directory.delete_files(plan, scan)
