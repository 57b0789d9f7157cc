"""Finds the runs that a `fit` call may continue outside the directory that it saves to."""

from pathlib import Path

from tpukit import environment
from tpukit.checkpoint.runs import run_directory
from tpukit.checkpoint.runs.default_directory import DEFAULT_DIRECTORY_NAME
from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.fingerprint import comparison, migration
from tpukit.storage import open_storage
from tpukit.storage.retry import RetryingStorage
from tpukit.training import kaggle_outputs


def add_inherited_runs(
    own_runs: list[RunDirectory], root: RetryingStorage, is_default: bool, interrupted_url: str
) -> list[RunDirectory]:
    """Returns the `own_runs` of `root` and the runs that were saved elsewhere, oldest first.

    Those are in the output of an earlier Kaggle version, on this VM's disk from before Drive was
    mounted, or at `interrupted_url`. `is_default` tells that the user named no directory.
    """
    kaggle_directories = _find_kaggle_directories(root.url, is_default)
    vm_directories = [Path.cwd(), environment.KAGGLE_WORKING] if is_default else []
    older = _list_runs([str(path) for path in kaggle_directories], root)
    newer = _list_runs([str(path / DEFAULT_DIRECTORY_NAME) for path in vm_directories], root)
    if interrupted_url and not interrupted_url.startswith(f"{root.url}/"):
        newer.append(RunDirectory(open_storage(interrupted_url)))
    kept = list(own_runs)
    for run in sorted(older + newer, key=_get_last_sequence, reverse=True):
        if run.checkpoints and not any(_is_copy(other, run) for other in kept):
            kept.append(run)
    if len(kept) == len(own_runs):
        return own_runs
    return sorted(kept, key=lambda run: (run in newer, run.name, _get_last_sequence(run)))


def _find_kaggle_directories(url: str, is_default: bool) -> list[Path]:
    """Returns what the directory `url` became in each input of a Kaggle notebook."""
    if is_default:
        return kaggle_outputs.find_previous_outputs()
    if not Path(url).is_relative_to(environment.KAGGLE_WORKING):
        return []
    return kaggle_outputs.find_previous_outputs(Path(url).relative_to(environment.KAGGLE_WORKING))


def _list_runs(directories: list[str], root: RetryingStorage) -> list[RunDirectory]:
    storages = (open_storage(path) for path in dict.fromkeys(directories) if Path(path).is_dir())
    return [run for s in storages if s.url != root.url for run in run_directory.find_runs(s)]


def _get_last_sequence(run: RunDirectory) -> int:
    return run.checkpoints[-1].sequence if run.checkpoints else 0


def _is_copy(copy: RunDirectory, original: RunDirectory) -> bool:
    """Returns whether `copy` is the run `original`, and has trained at least as many steps."""
    if copy.name.rpartition("-")[2] != original.name.rpartition("-")[2] or not copy.checkpoints:
        return False
    records = copy.record, original.record
    fingerprints = map(migration.read_fingerprint, records)
    return (
        copy.checkpoints[-1].step >= original.checkpoints[-1].step
        and len({(record.name, record.order) for record in records}) == 1
        and not comparison.compare_fingerprints(*fingerprints).differences
    )
