"""`tpukit verify` checks every checkpoint against its checksums."""

import contextlib
from argparse import ArgumentParser, Namespace
from typing import Any

from tpukit import parallel
from tpukit.checkpoint.format.manifest import CorruptCheckpointError, format_manifest_name
from tpukit.checkpoint.runs.run_directory import READ_THREAD_COUNT
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore, translate_read_errors
from tpukit.checkpoint.store.directory_scan import DirectoryScan
from tpukit.cli import integrity
from tpukit.cli.common import OMITTED_WEIGHTS_MESSAGE, CommandResult, add_run_arguments
from tpukit.training.run_lookup import RunLookup


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `tpukit verify` to `parser`."""
    add_run_arguments(parser)


def run_command(options: Namespace) -> CommandResult:
    """Returns the verification result of each checkpoint in `options.directory`."""
    verified_files: set[Any] = set()  # so that each shared file is read only once
    # Verify one run first, so that the weights that most runs share are not read by every thread.
    first_run, *other_runs = RunLookup(options.directory, options.name).get_runs_or_raise()
    entries = _verify_run(first_run.store, verified_files)
    for run_entries in parallel.map_in_threads(
        lambda run: _verify_run(run.store, verified_files), other_runs, READ_THREAD_COUNT
    ):
        entries += run_entries
    text = "\n".join(map(_format_entry, entries)) or "No checkpoint has been saved yet."
    is_valid = bool(entries) and not any(entry["damage"] for entry in entries)
    return CommandResult(entries, text, is_valid)


def _format_entry(entry: dict[str, Any]) -> str:
    """Returns the line of text for the JSON `entry`."""
    valid_status = f"valid, {OMITTED_WEIGHTS_MESSAGE}" if entry["needs_base"] else "valid"
    return f"{entry['checkpoint']}: {entry['damage'] or valid_status}"


def _verify_run(store: CheckpointStore, verified_files: set[Any]) -> list[dict[str, Any]]:
    """Returns a JSON entry for each manifest in `store`, and for each other corrupt file."""
    with translate_read_errors(store.url):
        scan = store.directory.scan_manifests()
        results = [
            (
                format_manifest_name(sequence),
                _find_checkpoint_error(store, scan, sequence, verified_files),
                sequence in scan.checkpoints and scan.checkpoints[sequence].unstored_bytes > 0,
            )
            for sequence in sorted(scan.sequences)
        ]
        file_errors = integrity.find_non_manifest_errors(scan, store)
    results += [(name, error, False) for name, error in file_errors.items()]
    return [
        {
            "checkpoint": f"{store.storage.get_storage_for(name).url}/{name}",
            "damage": error,
            "needs_base": has_omitted_weights,
        }
        for name, error, has_omitted_weights in results
    ]


def _find_checkpoint_error(
    store: CheckpointStore, scan: DirectoryScan, sequence: int, verified_files: set[Any]
) -> str | None:
    """Reads the files of checkpoint `sequence`, and returns its first integrity error, if any.

    Files in `verified_files` are skipped, and each file that passes is added to it.
    """
    try:
        for file in scan.get_valid_checkpoint(sequence).files:
            url = store.directory.shared_weights.storage.url if file.is_shared else store.url
            if (url, file) not in verified_files:
                with contextlib.ExitStack() as stack:
                    store.directory.read_file(file, stack)
                verified_files.add((url, file))
    except CorruptCheckpointError as error:
        return str(error)
    return None
