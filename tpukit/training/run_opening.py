"""Opens the run that a `fit` call saves to, and the run that it continues, on every host."""

from typing import Any, NamedTuple

from tpukit import parallel
from tpukit.checkpoint.runs import default_directory, run_directory
from tpukit.checkpoint.runs.run_directory import RunDirectory, RunRecord
from tpukit.checkpoint.store import maintenance
from tpukit.checkpoint.store.multihost import (
    MultiHostCheckpointStore,
    ProcessGroup,
    run_on_all_hosts,
)
from tpukit.console import log_info, log_warning
from tpukit.errors import StorageError
from tpukit.fingerprint import comparison
from tpukit.fingerprint.fingerprinter import RunFingerprinter
from tpukit.fingerprint.process_state import process_state
from tpukit.hashing import hash_value
from tpukit.storage import open_storage
from tpukit.training import run_discovery, stop_conditions
from tpukit.training.interruption import Interruption
from tpukit.training.options import SafeCheckpointOptions
from tpukit.training.run_selection import MAX_RECENT_RUN_COUNT, RunSelector


class OpenedRuns(NamedTuple):
    """Holds the runs that concern one `fit` call."""

    run: RunDirectory  # the run to save to
    source: RunDirectory | None  # the run to restore from: `run` itself, or the parent of a fork
    known_runs: list[RunDirectory]  # those that the first host considered, the last trained last


def open_runs(
    fingerprinter: RunFingerprinter,
    options: SafeCheckpointOptions,
    process_group: ProcessGroup,
    interruption: Interruption | None,
) -> OpenedRuns:
    """Opens or creates the run for the `fit` call that `fingerprinter` describes.

    `interruption` is given if `fingerprinter` has been rewound to the start of an interrupted call.
    """
    if process_group.process_count == 1:
        return _open_selected_runs(fingerprinter, options, interruption)
    # Each host has its own shard of the data, so the run's fingerprint combines theirs.
    encoded = comparison.encode_fingerprint(fingerprinter.fingerprint)
    merged = _merge_host_values(process_group.all_gather("fingerprint", encoded))
    fingerprinter.fingerprint.update(comparison.decode_fingerprint(merged))
    known_runs: list[RunDirectory] = []

    def select_urls() -> list[str]:
        if process_group.process_index:  # The first host selects for all.
            return []
        opened = _open_selected_runs(fingerprinter, options, interruption)
        known_runs.extend(opened.known_runs)
        return [run.storage.url for run in (opened.run, opened.source) if run]

    urls = run_on_all_hosts(process_group, "run", select_urls)[0]
    run, *sources = (_open_shared_run(url, process_group) for url in urls)
    return OpenedRuns(run, sources[0] if sources else None, known_runs)


def _open_selected_runs(
    fingerprinter: RunFingerprinter,
    options: SafeCheckpointOptions,
    interruption: Interruption | None,
) -> OpenedRuns:
    """Selects among the stored runs, and creates or copies the run if the directory lacks it."""
    is_default = options.directory is None
    root = open_storage(options.directory or default_directory.get_default_directory())
    maintenance.upload_pending_files()
    own_runs = run_directory.find_runs(root)
    interrupted_url = interruption.run_url if interruption else ""
    runs = run_discovery.add_inherited_runs(own_runs, root, is_default, interrupted_url)
    selector = RunSelector(fingerprinter, options, root.url, runs)
    selection = selector.select_run()
    if interruption and interruption.has_trained and not selector.find_source(selection):
        interruption.handle_missing_checkpoint(fingerprinter, selection.resumed)
        selector = RunSelector(fingerprinter, options, root.url, runs)
        selection = selector.select_run()
    selector.report_selection(selection)
    if is_default:  # or old runs would fill a directory that the user never chose
        _prune_old_runs(own_runs, selection.resumed or selection.parent)

    run, source = selection.resumed, selector.find_source(selection)
    if not run:
        parent_id = (
            source.name if source else process_state.find_training_run(fingerprinter.fit.model)
        )
        origin = RunRecord(
            {"forked": bool(source)}, selector.request.order, parent_id, options.name
        )
        record = create_record(origin, fingerprinter, selector.known_runs)
        run = run_directory.create_run(root, runs, selector.settings_digest, record)
    elif run not in own_runs:
        log_info(f"Found this run in {run.storage.url}, and copying it.")
        run = run_directory.copy_run(run, root, runs)
        source = run if source is selection.resumed else source
    elif not (source or run.checkpoints):
        log_warning("This run was interrupted before its first checkpoint, so it starts again.")
    is_complete = stop_conditions.is_complete(run, [], fingerprinter)
    if run.checkpoints and run.checkpoints[-1].log.get("recompiled") and not is_complete:
        log_warning("A callback compiled the model again, so the steps since then are repeated.")
    if not is_complete:
        warning = default_directory.get_durability_warning(root.url)
        log = log_warning if warning else log_info
        log(f"Saving checkpoints to {run.storage.url}. {warning}".strip())
    return OpenedRuns(run, source, selector.known_runs)


def create_record(
    origin: RunRecord, fingerprinter: RunFingerprinter, known_runs: list[RunDirectory]
) -> RunRecord:
    """Returns a record with the order, parent and name of `origin`, and the current fingerprint."""
    fingerprint = {
        "version": comparison.FINGERPRINT_VERSION,
        "signature": fingerprinter.signature,
        "sections": comparison.encode_fingerprint(fingerprinter.fingerprint),
        "outputs": fingerprinter.outputs.encode(),
        "forked": origin.is_fork,
        # The job needs these until this run has finished too, so `tpukit clean` keeps them.
        "finished_runs": [url.rpartition("/")[2] for url in process_state.finished_runs],
    }
    previous_save_time = run_directory.get_latest_save_time(known_runs)
    return RunRecord(fingerprint, origin.order, origin.parent, origin.name, previous_save_time)


def _prune_old_runs(runs: list[RunDirectory], selected_run: RunDirectory | None) -> None:
    """Prunes the runs of earlier processes, whose last checkpoint Drive has uploaded by now."""
    old_runs = [
        run
        for run in runs[-MAX_RECENT_RUN_COUNT:]
        if run.storage.url not in process_state.opened_urls
        and (run is not selected_run or run.is_finished)
        and not any(checkpoint.log.get("keep") for checkpoint in run.checkpoints[-1:])
    ]
    parallel.run_in_threads(
        lambda run: maintenance.try_prune_run(run.store), old_runs, run_directory.READ_THREAD_COUNT
    )


def _open_shared_run(url: str, process_group: ProcessGroup) -> RunDirectory:
    """Opens the run at `url`, and raises on all hosts of `process_group` if one can't see it."""
    storage = open_storage(url)
    run = RunDirectory(storage, MultiHostCheckpointStore(storage, process_group))

    def check_is_shared() -> None:
        if run.record == RunRecord():
            raise StorageError(
                f"{url} is not the same directory on every host.\n"
                "Pass a gs:// or s3:// directory, or set TPUKIT_BUCKET."
            )

    run_on_all_hosts(process_group, "run", check_is_shared)
    return run


def _merge_host_values(values: list[Any]) -> Any:
    """Returns one value that represents the `values` of all hosts."""
    if isinstance(values[0], dict):
        keys = (key for key in values[0] if all(key in value for value in values))
        return {key: _merge_host_values([value[key] for value in values]) for key in keys}
    is_equal = values.count(values[0]) == len(values)
    return values[0] if is_equal or isinstance(values[0], list) else hash_value(values)
