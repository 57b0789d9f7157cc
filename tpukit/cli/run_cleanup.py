"""Finds the runs and shared weights that `tpukit clean` may delete, and deletes them."""

import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Collection, Iterator

from tpukit import console, parallel
from tpukit.checkpoint.format import manifest
from tpukit.checkpoint.runs import run_directory
from tpukit.checkpoint.runs.run_directory import RunDirectory, RunRecord
from tpukit.checkpoint.store import deletion, last_writer, shared_references
from tpukit.checkpoint.store.checkpoint_directory import CheckpointDirectory
from tpukit.checkpoint.store.shared_weights import SharedWeightsStore
from tpukit.cli.common import DeletionCandidate
from tpukit.storage.retry import RetryingStorage
from tpukit.training import model_config

_RUN_METADATA_PATTERN = re.compile(
    f"{manifest.RUN_RECORD_FILENAME}|{model_config.MODEL_CONFIG_FILENAME}"
    f"|{run_directory.CLOSED_MARKER_PATTERN.pattern}"
)


def find_candidates(
    root: RetryingStorage, include_unfinished: bool, include_unclosed: bool
) -> Iterator[DeletionCandidate]:
    """Yields the deletable runs in `root`, then the shared weights that nothing else there uses."""
    runs = run_directory.preload_manifests(run_directory.find_runs(root))
    deletable_runs = runs if include_unfinished else _select_unneeded_runs(runs, include_unclosed)
    yield from parallel.map_in_threads(
        _make_run_candidate, deletable_runs, run_directory.READ_THREAD_COUNT
    )
    shared_weights = SharedWeightsStore(root.get_child(manifest.SHARED_DIRECTORY_NAME))
    shared_weights.refresh_listing()
    if not shared_weights.file_sizes:
        return
    deleted_paths = {run.storage.url[len(root.url) :].strip("/") for run in deletable_runs}
    plan = _plan_shared_weights(root, shared_weights, deleted_paths)
    # The first candidate to run deletes all the sets, so that `root` is scanned once more in total.
    delete_fn = functools.cache(lambda: _delete_shared_weights(root, shared_weights, plan))
    for stem, names in plan.items():
        yield DeletionCandidate(
            f"{shared_weights.storage.url}/{stem}",
            "weights that no run needs",
            sum(shared_weights.file_sizes[name] for name in names),
            delete_fn,
        )


def _select_unneeded_runs(runs: list[RunDirectory], include_unclosed: bool) -> list[RunDirectory]:
    """Returns the finished `runs` that the rerun of an unfinished job would not train again.

    A job may end between two runs. So unless `include_unclosed`, it is also unfinished if it has
    not closed its runs, which a process does as it exits cleanly.
    """
    # Some S3 services still list a directory whose files were deleted.
    needed_runs = [run for run in runs if not run.is_finished and run.record != RunRecord()]
    has_older_job = any("finished_runs" not in run.record.fingerprint for run in needed_runs)

    def is_job_unfinished(run: RunDirectory) -> bool:
        # An older record doesn't list its job's runs, but an unfinished job closed none of them.
        if has_older_job:
            return not run.is_closed
        # Older formats may have no marker. A notebook that runs `tpukit clean` has its results.
        is_exempt = include_unclosed or "finished_runs" not in run.record.fingerprint
        return not (is_exempt or run.is_closed or last_writer.is_called_by_writer(run.store.url))

    finished_runs = [run for run in runs if run.is_finished]
    needed_runs += itertools.compress(
        finished_runs, parallel.map_in_threads(is_job_unfinished, finished_runs)
    )
    unneeded_runs = {run.name: run for run in finished_runs if run not in needed_runs}
    for run in needed_runs:  # The list grows with each run that is needed.
        for name in [run.record.parent, *run.record.fingerprint.get("finished_runs", [])]:
            if name in unneeded_runs:
                needed_runs.append(unneeded_runs.pop(name))
    if kept_count := len(finished_runs) - len(unneeded_runs):
        console.log_info(
            f"Keeping {console.format_count(kept_count, 'finished run')} that a rerun would need: "
            "the job has an unfinished run, or its process has not exited cleanly. "
            "Pass --finished to ignore how the process ended, or --unfinished to remove every run."
        )
    return list(unneeded_runs.values())


def _plan_shared_weights(
    root: RetryingStorage, shared_weights: SharedWeightsStore, deleted_paths: Collection[str] = ()
) -> dict[str, list[str]]:
    """Plans to delete the `shared_weights` that nothing in `root` but `deleted_paths` needs."""
    scans = shared_references.scan_directory_tree(root, shared_weights)
    remaining_scans = {path: scan for path, scan in scans.items() if path not in deleted_paths}
    return deletion.plan_weight_deletion(
        shared_weights.file_sizes, shared_weights.indexes, remaining_scans
    )


def _delete_shared_weights(
    root: RetryingStorage, shared_weights: SharedWeightsStore, plan: dict[str, list[str]]
) -> None:
    """Deletes the sets in `plan` from `shared_weights`, unless a run has started to use them.

    The indexes are deleted first, so that no new run can find the weights. A run that found them
    earlier is visible in `root` by then, and in that case the index is restored.
    """
    index_names = [names[0] for names in plan.values() if names[0] in shared_weights.indexes]
    confirmed_names = []
    try:
        deletion.delete_files(shared_weights.storage, index_names)
        for stem in plan.keys() & _plan_shared_weights(root, shared_weights).keys():
            confirmed_names += plan[stem]
    finally:
        for name in set(index_names).difference(confirmed_names):
            shared_weights.write_index(name, shared_weights.indexes[name])
    shared_weights.delete_files(confirmed_names)


def _make_run_candidate(run: RunDirectory) -> DeletionCandidate:
    """Returns a candidate that deletes the managed files of `run`, including pending uploads."""
    planned_deletions, size_bytes = [], 0
    for storage in run.store.storage.fallback_storage, run.store.storage.primary_storage:
        directory = CheckpointDirectory(storage, run.store.directory.shared_weights)
        scan = directory.scan_manifests()
        plan = deletion.plan_deletion(scan, preserved_sequences=set(), max_sequence=math.inf)
        plan += sorted(filter(_RUN_METADATA_PATTERN.fullmatch, scan.file_sizes))
        planned_deletions.append((directory, plan, scan))
        size_bytes += sum(
            scan.file_sizes[name] for name in plan if directory.is_managed_file(name, scan)
        )

    def delete_run() -> None:
        with run.store.acquire_local_lock():  # raises if the run is being trained
            if run.store.list_checkpoints() != run.checkpoints:  # trained during the prompt
                raise run.store.directory.make_second_writer_error()
            for directory, plan, scan in planned_deletions:
                directory.delete_files(plan, scan)
        with contextlib.suppress(OSError):
            os.rmdir(run.storage.url)

    description = "a finished run" if run.is_finished else "an unfinished run"
    return DeletionCandidate(run.storage.url, description, size_bytes, delete_run, True)
