"""Plans each deletion of checkpoint files with a pure function, and executes the plans.

A plan is a list of file names. A manifest or an index precedes the files that it references, so
that an interrupted deletion leaves no dangling reference.
"""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

from tpukit.checkpoint import policy
from tpukit.checkpoint.format import manifest
from tpukit.checkpoint.format.manifest import SHARED_PATH_PREFIX, ArrayIndex
from tpukit.checkpoint.store.directory_scan import DirectoryScan
from tpukit.storage.base import Storage


def plan_pruning(scan: DirectoryScan, keep: int, max_sequence: int) -> list[str]:
    """Plans to delete the checkpoints that the retention policy doesn't preserve for `keep`."""
    preserved = policy.get_preserved_sequences(scan.valid_checkpoints, keep)
    # An unreadable manifest may still be syncing, so keep it as long as a valid one.
    preserved |= {
        sequence
        for sequence in scan.sequences - scan.checkpoints.keys()
        if sum(other_sequence > sequence for other_sequence in preserved) < keep
    }
    return plan_deletion(scan, preserved, max_sequence) if scan.valid_checkpoints else []


def plan_eviction(scan: DirectoryScan) -> list[str]:
    """Plans to delete the oldest checkpoint other than the latest valid one and the best."""
    preserved = policy.get_preserved_sequences(scan.valid_checkpoints, 1)
    oldest = min(scan.checkpoints.keys() - preserved, default=0)
    is_evictable = 0 < oldest < max(preserved, default=0)
    return plan_deletion(scan, scan.sequences - {oldest}, oldest) if is_evictable else []


def plan_deletion(
    scan: DirectoryScan, preserved_sequences: set[int], max_sequence: float
) -> list[str]:
    """Plans to delete the checkpoints outside `preserved_sequences`, and unreferenced files.

    A file that is numbered above `max_sequence` stays, because its save may be in progress.
    """
    referenced_names = {
        file.name
        for sequence in preserved_sequences & scan.checkpoints.keys()
        for file in scan.checkpoints[sequence].files
    }
    # The array files of an unreadable manifest may still be recoverable.
    unreadable_sequences = preserved_sequences - scan.checkpoints.keys()
    names = list(map(manifest.format_manifest_name, sorted(scan.sequences - preserved_sequences)))
    for name in sorted(scan.file_sizes.keys() - referenced_names):
        array_match = manifest.ARRAY_FILE_PATTERN.fullmatch(name)
        if match := array_match or manifest.PARTIAL_FILE_PATTERN.fullmatch(name):
            if int(match[1]) <= max_sequence and int(match[1]) not in unreadable_sequences:
                names.append(name)
        elif (match := manifest.SIDECAR_PATTERN.fullmatch(name)) and (
            int(match[1]) not in preserved_sequences
        ):
            names.append(name)
    return [name for name in names if name in scan.file_sizes]


def plan_weight_deletion(
    file_sizes: Mapping[str, int],
    indexes: Mapping[str, ArrayIndex],
    scans: Mapping[str, DirectoryScan],
    idle_run: str = "",
) -> dict[str, list[str]]:
    """Returns, by stem, a plan for each set of shared weights that nothing in `scans` can need.

    `file_sizes` and `indexes` describe the shared directory, and `scans` is keyed by relative path.
    The caller holds the write lock of `idle_run`, if that is given.
    """
    active_runs = {
        path: scan
        for path, scan in scans.items()
        if manifest.RUN_NAME_PATTERN.fullmatch(path) and scan.file_sizes and path != idle_run
    }
    # A run that is about to make its first save may reference any set that has an index.
    is_any_run_starting = not all(scan.valid_checkpoints for scan in active_runs.values())
    if any(scan.sequences and not scan.checkpoints for scan in scans.values()):
        return {}  # An unreadable manifest may reference any file.
    names_by_stem = collections.defaultdict(list)
    for name in sorted(file_sizes, key=lambda name: not name.endswith(".json")):
        match = manifest.SHARED_FILE_PATTERN.fullmatch(name)
        if match and match["run"] not in active_runs:  # An active run may still be writing.
            names_by_stem[match["stem"]].append(name)
    needed_names = _find_needed_shared_files(file_sizes, indexes, scans)
    return {
        stem: names
        for stem, names in names_by_stem.items()
        if needed_names.isdisjoint(names)
        and not (is_any_run_starting and names[0].endswith(".json"))
    }


def _find_needed_shared_files(
    file_sizes: Mapping[str, int],
    indexes: Mapping[str, ArrayIndex],
    scans: Mapping[str, DirectoryScan],
) -> set[str]:
    """Returns the files that manifests reference, and those that substitute for lost weights."""
    needed_names, lost_content_keys = set(), set()
    for checkpoint in (c for scan in scans.values() for c in scan.checkpoints.values()):
        shared_files = [file for file in checkpoint.files if file.is_shared]
        needed_names |= {file.name for file in shared_files}
        lost_names = {file.name for file in shared_files if file_sizes.get(file.name) != file.size}
        lost_content_keys |= {
            metadata.content_key
            for metadata in checkpoint.arrays.values()
            if not metadata.file or metadata.file in lost_names
        }
    return needed_names | {
        metadata.file
        for index in indexes.values()
        for metadata in index.arrays.values()
        if metadata.content_key in lost_content_keys
    }


def delete_files(
    storage: Storage, names: Iterable[str], is_deletable: Callable[[str], bool] = lambda name: True
) -> None:
    """Deletes from `storage`, in order, the `names` that `is_deletable` accepts without error."""
    for name in names:
        should_delete = False
        with contextlib.suppress(OSError):
            should_delete = is_deletable(name)
        if should_delete:
            storage.delete(name.removeprefix(SHARED_PATH_PREFIX))


@contextlib.contextmanager
def discard_on_error(names: Iterable[str], storage: Storage) -> Iterator[None]:
    """Deletes `names` from `storage` if the block raises, since a full disk needs the space."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            delete_files(storage, names)
        raise
