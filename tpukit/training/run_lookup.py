"""Finds the runs that a directory and a name select, for everything that reads them."""

from pathlib import Path

from tpukit import environment
from tpukit.checkpoint.runs import default_directory, run_directory
from tpukit.checkpoint.runs.default_directory import DEFAULT_DIRECTORY_NAME
from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.console import log_info
from tpukit.errors import CheckpointError
from tpukit.storage import open_storage
from tpukit.storage.paths import PathOrUrl, is_bucket_url
from tpukit.training import kaggle_outputs, run_discovery

MAX_LISTED_NAMES = 20


class RunLookup:
    """Finds the runs in `directory`, which is None for the default directory.

    Attributes:
        url: The absolute path or the URL of `directory`.
        all_runs: Every run there, oldest first. A `Checkpointer`'s directory counts as one run.
        runs: Those of `all_runs` whose name or id is `name`, or all of them if `name` is None.
    """

    def __init__(self, directory: PathOrUrl | None, name: str | None = None) -> None:
        is_default = directory is None
        root = open_storage(
            default_directory.get_default_directory() if directory is None else directory
        )
        self.url = root.url
        self._names_by_directory: dict[str, str] = {}
        if root.url.endswith(".zip") and Path(root.url).is_file():
            runs = self._find_output_runs(Path(root.url))
        elif not (runs := run_directory.find_runs(root)):
            if not (root_run := RunDirectory(root)).store.is_empty():
                runs = [root_run]
            elif not (is_default or is_bucket_url(root.url)):
                runs = self._find_output_runs(Path(root.url))
        if is_default:
            runs = run_discovery.add_inherited_runs(runs, root, is_default, "")
        self.all_runs = run_directory.preload_manifests(runs)
        self.runs = [run for run in runs if name in (None, run.name, self.get_name(run))]
        if name is not None and not self.runs:
            names = list(dict.fromkeys(self.get_name(run) or run.name for run in runs))
            hint = f"Pass one of: {', '.join(names[-MAX_LISTED_NAMES:])}."
            hint = hint if names else "Check the directory."
            raise CheckpointError(f"{self.url} has no run named {name!r}.\n{hint}")

    def _find_output_runs(self, path: Path) -> list[RunDirectory]:
        """Returns the runs below `path`, which may be the root or the archive of an output."""
        archive_path = path if path.is_file() else path / kaggle_outputs.KAGGLE_OUTPUT_ARCHIVE
        if archive_path.is_file():
            path = kaggle_outputs.extract_checkpoints(archive_path)
        patterns = ["run-*/", f"{DEFAULT_DIRECTORY_NAME}/run-*/"]
        if not environment.find_drive_root(path):  # Listing every subdirectory on Drive is slow.
            patterns += ["*/run-*/", "*/*/run-*/"]
        directories = sorted({match.parent for pattern in patterns for match in path.glob(pattern)})
        self._names_by_directory = {
            str(directory): str(directory.relative_to(path))
            for directory in directories
            if directory not in (path, path / DEFAULT_DIRECTORY_NAME)
        }
        return [run for d in directories for run in run_directory.find_runs(open_storage(d))]

    def get_name(self, run: RunDirectory) -> str:
        """Returns the name of `run`, or else its directory's path within an output, if any."""
        return run.record.name or self._names_by_directory.get(run.storage.get_parent().url, "")

    def get_unique_name(self, run: RunDirectory) -> str:
        """Returns the name of `run` if that selects no other run, and otherwise its id."""
        names = list(map(self.get_name, self.all_runs))
        return name if (name := self.get_name(run)) and names.count(name) == 1 else run.name

    def get_runs_or_raise(self) -> list[RunDirectory]:
        """Returns `runs`, or raises `CheckpointError` if there is none."""
        if not self.runs:
            raise self._make_empty_error()
        return self.runs

    def _make_empty_error(self) -> CheckpointError:
        """Returns the error for a directory that has nothing to read."""
        return CheckpointError(
            f"{self.url} holds no checkpoint.\nPass the directory that SafeCheckpoint logged when "
            "training began. To select a run by its name, use name= or --name."
        )

    def find_last_trained_run(self) -> RunDirectory | None:
        """Returns the last trained of `runs`, and logs which it is if there are several."""
        run = run_directory.find_last_trained_run(self.runs)
        if run and len(self.runs) > 1:
            log_info(
                f"Of {len(self.runs)} runs in {self.url}, {run.label} was trained last. To select "
                "another, pass its name or id as name=. tpukit.list_runs shows how they differ."
            )
        return run

    def get_lineage(self) -> list[RunDirectory]:
        """Returns the last trained of `runs`, followed by the runs that it was forked from."""
        if not (run := self.find_last_trained_run()):
            raise self._make_empty_error()
        runs_by_id = {
            other.name: other
            for other in self.all_runs
            if other is not run and other.storage.get_parent().url == run.storage.get_parent().url
        }
        lineage = [run]
        while run.record.is_fork and (run := runs_by_id.pop(run.record.parent, None)):
            lineage.append(run)
        return lineage
