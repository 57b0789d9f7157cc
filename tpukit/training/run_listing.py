"""Lists the runs in a directory, and the checkpoints of one run."""

from tpukit.checkpoint.runs.display import CheckpointList, RunList
from tpukit.checkpoint.runs.summary import get_short_names, summarize_run
from tpukit.fingerprint import comparison, migration
from tpukit.storage.paths import PathOrUrl
from tpukit.training.run_lookup import RunLookup


def list_runs(directory: PathOrUrl | None = None) -> RunList:
    """Lists the runs in `directory`, in the order of their creation.

    Example:

    ```python
    runs = tpukit.list_runs()
    print({run.name: run.best for run in runs})
    runs.plot().savefig("runs.png")
    ```

    Args:
        directory: A local directory, a directory on Google Drive, a bucket URL, or the root or
            the `_output_.zip` of a Kaggle output. Defaults to that of `SafeCheckpoint()`.

    Returns:
        A list of runs, each with `.name`, `.id`, `.step`, `.epoch`, `.status`, `.best` and
        `.parent`. A notebook displays the list as a table, which includes the settings in which
        the runs differ. Its `.plot()` method overlays their curves.

    Raises:
        UsageError: If `directory` is not a valid path or URL.
        StorageError: If `directory` cannot be read.
    """
    return summarize_runs(RunLookup(directory))


def summarize_runs(lookup: RunLookup) -> RunList:
    """Returns a summary of each run that `lookup` selects, and how it differs from all others."""
    settings_per_run = comparison.list_distinguishing_fields(
        [migration.read_fingerprint(run.record) for run in lookup.all_runs],
        get_short_names([(lookup.get_name(run), run.name) for run in lookup.all_runs]),
    )
    settings_by_run = dict(zip(lookup.all_runs, settings_per_run, strict=True))
    return RunList(
        summarize_run(run, lookup.get_name(run), settings_by_run[run]) for run in lookup.runs
    )


def list_checkpoints(
    directory: PathOrUrl | None = None, *, name: str | None = None
) -> CheckpointList:
    """Lists the checkpoints of one run, oldest first.

    Example:

    ```python
    checkpoints = tpukit.list_checkpoints(name="fold0")
    print(checkpoints[-1].step, checkpoints[-1].metrics)
    checkpoints.plot().savefig("run.png")
    ```

    Args:
        directory: A directory as for `list_runs`, or the directory of one run.
        name: The name or the id of the run. Among several runs, the last trained one is used.

    Returns:
        A list of checkpoints, each with `.step`, `.epoch` (the number of finished epochs) and
        `.metrics`. The list is empty if `directory` has no checkpoint. A notebook displays the
        list as a table, and its `.plot()` method plots the run.

    Raises:
        UsageError: If `directory` is not a valid path or URL.
        StorageError: If `directory` cannot be read.
        CheckpointError: If no run in `directory` has `name`.
    """
    run = RunLookup(directory, name).find_last_trained_run()
    return CheckpointList(run.checkpoints if run else [])
