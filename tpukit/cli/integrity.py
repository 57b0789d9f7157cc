"""Finds the integrity errors of a run that are detectable without reading its arrays."""

import re

from tpukit import parallel
from tpukit.checkpoint.format import manifest
from tpukit.checkpoint.runs.run_directory import READ_THREAD_COUNT, RunDirectory
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore, translate_read_errors
from tpukit.checkpoint.store.directory_scan import DirectoryScan
from tpukit.training import model_config

# Drive names the second upload of "000001.json" "000001 (1).json".
_DRIVE_DUPLICATE_PATTERN = re.compile(r"(\d{6,12}) \(\d+\)\.json")


def find_errors_per_run(runs: list[RunDirectory]) -> list[list[str]]:
    """Returns, for each of `runs`, one message for each corrupt or missing file."""

    def find_errors(run: RunDirectory) -> list[str]:
        with translate_read_errors(run.store.url):
            scan = run.store.directory.scan_manifests()
            manifest_errors = [message for _, message in sorted(scan.integrity_errors.items())]
            return [*manifest_errors, *find_non_manifest_errors(scan, run.store).values()]

    return list(parallel.map_in_threads(find_errors, runs, READ_THREAD_COUNT))


def find_non_manifest_errors(scan: DirectoryScan, store: CheckpointStore) -> dict[str, str]:
    """Returns the error messages by file name for the managed non-manifest files in `scan`."""
    errors = {name: _get_file_error(name, scan, store) for name in sorted(scan.file_sizes)}
    # Format 1 array files have no ownership marker, so a run record identifies them.
    is_run = manifest.RUN_RECORD_FILENAME in scan.file_sizes
    return {
        name: message
        for name, message in errors.items()
        if message
        if (is_run and manifest.ARRAY_FILE_PATTERN.fullmatch(name))
        or store.directory.is_managed_file(name, scan)
    }


def _get_file_error(name: str, scan: DirectoryScan, store: CheckpointStore) -> str:
    """Returns the integrity error of the file `name` in `store`, or "" if there is none."""
    duplicate_match = _DRIVE_DUPLICATE_PATTERN.fullmatch(name)
    if duplicate_match and int(duplicate_match[1]) not in scan.sequences:
        return f"{name} is ignored because of its name. Rename it to {duplicate_match[1]}.json"
    if manifest.ARRAY_FILE_PATTERN.fullmatch(name) and not scan.sequences:
        return f"{name} has no manifest, so its checkpoint is lost or incomplete"
    try:
        if name in (manifest.RUN_RECORD_FILENAME, model_config.MODEL_CONFIG_FILENAME):
            manifest.read_json(store.storage, name)
    except manifest.CorruptCheckpointError as error:
        return str(error)
    return ""
