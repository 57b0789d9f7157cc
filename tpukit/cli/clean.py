"""`tpukit clean` deletes the files that tpukit wrote and no longer needs, and no other files."""

import contextlib
import functools
import itertools
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from tpukit import console, parallel
from tpukit.checkpoint.runs import run_directory
from tpukit.checkpoint.store import pending_uploads
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore, translate_read_errors
from tpukit.cli import integrity, run_cleanup
from tpukit.cli.common import CommandResult, DeletionCandidate
from tpukit.compile_cache import cleanup
from tpukit.dataset import local_cache
from tpukit.errors import CheckpointError, StorageError, TpukitError
from tpukit.storage import open_storage
from tpukit.storage.paths import is_bucket_url, is_gcs_url, split_bucket_url, split_gcs_url


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `tpukit clean` to `parser`."""
    parser.add_argument("directory", nargs="?", help="a directory or bucket (default: the cache)")
    parser.add_argument("--unfinished", action="store_true", help="remove unfinished runs too")
    parser.add_argument(
        "--finished",
        action="store_true",
        help="remove finished runs even if their process has not exited cleanly",
    )
    parser.add_argument("--yes", action="store_true", help="don't ask for confirmation")


def run_command(options: Namespace) -> CommandResult:
    """Lists the deletion candidates in `options.directory`, and deletes them once confirmed."""
    if options.directory is not None:
        _validate_directory(options.directory)
    candidates = find_deletion_candidates(options.directory, options.unfinished, options.finished)
    for candidate in candidates:
        print(
            f"{candidate.url}: {candidate.description}, "
            f"{console.format_size(candidate.size_bytes)}",
            file=sys.stderr,
        )
    is_confirmed = options.yes or not candidates
    if not is_confirmed:
        print("Remove these? [y/N] ", end="", file=sys.stderr, flush=True)
        is_confirmed = sys.stdin.readline().strip().lower() in ("y", "yes")
    if is_confirmed:
        delete_candidates(candidates)
    entries = [
        {"place": candidate.url, "kind": candidate.description, "size": candidate.size_bytes}
        for candidate in candidates
    ]
    summary = (
        f"Removed {len(candidates)}." if is_confirmed and candidates else "Nothing was removed."
    )
    kept_runs = (
        run_directory.find_runs(open_storage(options.directory)) if options.directory else []
    )
    errors_per_run = integrity.find_errors_per_run(kept_runs)
    corrupt_urls = [run.storage.url for run in itertools.compress(kept_runs, errors_per_run)]
    lines = [
        f"{url} is corrupt, and was not removed. Pass --unfinished to remove it."
        for url in corrupt_urls
    ]
    json_data = {"found": entries, "removed": is_confirmed, "damaged": corrupt_urls}
    return CommandResult(json_data, "\n".join([summary, *lines]), is_confirmed and not corrupt_urls)


def delete_candidates(candidates: list[DeletionCandidate]) -> None:
    """Deletes `candidates`, starting with the runs, which are deleted in parallel.

    Shared weights can be deleted only after the runs that reference them.
    """
    parallel.run_in_threads(
        lambda run: run.delete_fn(),
        (candidate for candidate in candidates if candidate.is_run),
        run_directory.READ_THREAD_COUNT,
    )
    for candidate in (candidate for candidate in candidates if not candidate.is_run):
        candidate.delete_fn()


def _validate_directory(directory: str) -> None:
    """Raises an error if `directory` doesn't exist or contains a `Checkpointer`'s checkpoints."""
    root = open_storage(directory)
    with translate_read_errors(root.url):
        is_bucket = is_bucket_url(directory) and not split_bucket_url(directory)[2]
        if not (any(root.list()) or is_bucket or os.path.isdir(root.url)):
            raise StorageError(f"{root.url} doesn't exist.\nCheck the path.")
    if not (run_directory.find_runs(root) or CheckpointStore(root).is_empty()):
        raise CheckpointError(
            f"{root.url} contains a Checkpointer's checkpoints, which don't record whether "
            "training has finished.\nNothing was removed. Delete the directory if you no longer "
            "need it."
        )


def find_deletion_candidates(
    directory: str | None, unfinished: bool, finished: bool = False
) -> list[DeletionCandidate]:
    """Returns the deletion candidates in `directory`, or in the cache if `directory` is None.

    `unfinished` and `finished` are the values of the flags with those names.
    """
    compiled_code = [
        DeletionCandidate(url, "compiled code", size_bytes, delete_fn)
        for url, size_bytes, delete_fn in cleanup.find_caches(directory)
    ]
    if directory is None:
        return [*_find_cached_datasets(), *_find_stale_pending_uploads(), *compiled_code]
    with translate_read_errors(directory):
        return [
            *run_cleanup.find_candidates(open_storage(directory), unfinished, finished),
            *(_find_staged_datasets(directory) if is_gcs_url(directory) else []),
            *compiled_code,
        ]


def _find_cached_datasets() -> Iterator[DeletionCandidate]:
    """Yields one candidate for all the cached dataset files, if there are any."""
    if file_sizes := local_cache.list_managed_files():
        delete_fn = functools.partial(local_cache.delete_managed_files, list(file_sizes))
        yield DeletionCandidate(
            str(local_cache.get_cache_directory()),
            "copies of data",
            sum(file_sizes.values()),
            delete_fn,
        )


def _find_stale_pending_uploads() -> Iterator[DeletionCandidate]:
    """Yields a candidate for the pending checkpoints of each destination that no longer exists."""
    for url in pending_uploads.list_pending_destinations():
        with contextlib.suppress(OSError, TpukitError):
            (storage := CheckpointStore(open_storage(url)).storage).list()
            if storage.has_stale_pending_files:
                size_bytes = sum(storage.fallback_storage.list().file_sizes.values())
                description = f"checkpoints for {url}, which is gone"
                yield DeletionCandidate(
                    storage.fallback_storage.url,
                    description,
                    size_bytes,
                    storage.clear_fallback_storage,
                )


def _find_staged_datasets(url: str) -> Iterator[DeletionCandidate]:
    """Yields a candidate for each version of a dataset that is staged under `url`."""
    from tpukit.storage.gcs_buckets import DATASETS_PREFIX
    from tpukit.storage.gcs_objects import BucketClient

    bucket_name, prefix = split_gcs_url(url)
    client = BucketClient(bucket_name)

    for version_prefix in list(client.list_prefixes(f"{prefix}/{DATASETS_PREFIX}/".lstrip("/"))):
        sizes_by_name = {
            version_prefix + key: object_info.size_bytes
            for key, object_info in client.list_objects(version_prefix)
            if object_info.sha256  # Only the objects that tpukit uploaded have one.
        }
        yield DeletionCandidate(
            f"gs://{bucket_name}/{version_prefix}",
            "staged data",
            sum(sizes_by_name.values()),
            functools.partial(client.delete_objects, sizes_by_name),
        )
