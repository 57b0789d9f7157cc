"""Selects the stored run that a `fit` call resumes or forks, without modifying any run."""

from tpukit import parallel
from tpukit.checkpoint import policy
from tpukit.checkpoint.runs import run_directory
from tpukit.checkpoint.runs.run_directory import RunDirectory, RunRecord
from tpukit.console import log_info, log_warning
from tpukit.errors import RunMismatchError, UsageError
from tpukit.fingerprint import comparison, migration, selection_policy
from tpukit.fingerprint.fingerprinter import RunFingerprinter
from tpukit.fingerprint.process_state import process_state
from tpukit.fingerprint.selection_policy import Candidate, Request, Selection
from tpukit.hashing import hash_value
from tpukit.training import run_comparison, stop_conditions
from tpukit.training.options import SafeCheckpointOptions

MAX_RECENT_RUN_COUNT = 20  # how many runs with other settings are read, to find the nearest


class RunSelector:
    """Selects among `runs`, for the `fit` call of `fingerprinter` that saves to `directory_url`.

    Attributes:
        settings_digest: What the id of each run with the settings of this call ends with.
        known_runs: Those of `runs` that may be selected, the last trained last.
        request: Describes the call to `selection_policy`.
    """

    def __init__(
        self,
        fingerprinter: RunFingerprinter,
        options: SafeCheckpointOptions,
        directory_url: str,
        runs: list[RunDirectory],
    ) -> None:
        self._fingerprinter, self._resume, self._url = fingerprinter, options.resume, directory_url
        self.settings_digest = hash_value(fingerprinter.fingerprint[comparison.SETTINGS].fields)[1:]
        is_any_run_eligible = options.name or isinstance(options.resume, str)
        recent_runs = runs if is_any_run_eligible else runs[-MAX_RECENT_RUN_COUNT:]
        eligible_runs = [r for r in runs if self.settings_digest in r.name or r in recent_runs]
        # The records are read concurrently, since Drive is slow.
        parallel.run_in_threads(lambda r: r.record, eligible_runs, run_directory.READ_THREAD_COUNT)
        self.known_runs = sorted(
            (run for run in eligible_runs if run.record != RunRecord()),
            key=lambda run: run.logical_save_time,
        )
        self.request = Request(
            None if options.directory is None else directory_url,
            self.known_runs,
            options.name,
            process_state.count_equal_runs(fingerprinter.fingerprint, directory_url),
            any(map(_is_finished_in_process, runs)),
        )

    def select_run(self) -> Selection:
        """Returns what the `resume` and `name` options select, as docs/runs.md describes."""
        resume, name = self._resume, self.request.name
        if not resume:
            return Selection()
        named_runs = [run for run in reversed(self.known_runs) if not name or run.has_name(name)]
        resumable_runs = [run for run in named_runs if not _is_finished_in_process(run)]
        if isinstance(resume, str) and resume not in ("latest", "best"):
            return self._select_fork_by_id(resume, resumable_runs)
        forked_ids = {run.record.parent for run in self.known_runs if run.record.is_fork}
        # A run with an old fingerprint that has been forked is from then on judged by its fork.
        candidates = self._list_candidates(
            [
                run
                for run in resumable_runs
                if migration.has_current_fingerprint(run.record) or run.name not in forked_ids
            ]
        )
        match = selection_policy.find_match(candidates, self.request)
        if resume is True:
            shorter_run = None if match else self._find_shorter_run(named_runs)
            return shorter_run or selection_policy.select_run(candidates, self.request)
        if match and migration.has_current_fingerprint(match.run.record):
            return Selection(match.run)
        parent = next((run for run in named_runs if run.checkpoints), None)
        if parent and resume == "latest" and self._has_nothing_to_train(parent):
            return Selection(
                parent, message=f"{parent.name} has no epoch left. To train on, raise epochs."
            )
        return self._select_fork(parent) if parent else Selection()

    def find_source(self, selection: Selection) -> RunDirectory | None:
        """Returns the run whose checkpoint training continues from, if any.

        A resumed fork that has no usable checkpoint of its own continues from its parent again.
        """
        if not (run := selection.resumed):
            return selection.parent
        are_exact = [run_comparison.is_exact(c, run, self._fingerprinter) for c in run.checkpoints]
        # A store whose manifests are all corrupt is not empty, and loading from it raises.
        is_usable = any(are_exact) if are_exact else not run.store.is_empty()
        return run if is_usable else self._find_fork_parent(run)

    def _find_fork_parent(self, run: RunDirectory) -> RunDirectory | None:
        parents = (other for other in self.known_runs if other.name == run.record.parent)
        return next(parents, None) if run.record.is_fork else None

    def _list_candidates(self, runs: list[RunDirectory]) -> list[Candidate]:
        finished_count = sum(url.startswith(f"{self._url}/") for url in process_state.finished_runs)
        return run_comparison.list_candidates(
            runs, self._fingerprinter, self.request.order, finished_count
        )

    def _has_nothing_to_train(self, run: RunDirectory) -> bool:
        """Returns whether a fork of `run` would only store the same weights again."""
        edited_sections = run_comparison.compare_fingerprint(run, self._fingerprinter).differences
        code_sections = comparison.TRAIN_STEP, comparison.CALLBACKS, comparison.STOPPING
        return (
            stop_conditions.is_complete(run, [], self._fingerprinter)
            and run.checkpoints[-1].finite
            and run_comparison.has_equal_shapes(run, self._fingerprinter)
            and edited_sections.keys().isdisjoint(code_sections)
        )

    def _find_shorter_run(self, runs: list[RunDirectory]) -> Selection | None:
        """Returns a fork of the newest equal run that this process finished, if it has epochs left.

        The finished run keeps its result, as a loop over epoch counts needs.
        """
        request = self.request
        for run in filter(_is_finished_in_process, runs if request.order else ()):
            candidate = run_comparison.create_candidate(run, self._fingerprinter)
            if candidate.differences:
                continue
            is_extendable = run.is_finished and not run.checkpoints[-1].log.get("recompiled")
            if stop_conditions.is_complete(run, [], self._fingerprinter) or not is_extendable:
                return None
            heading = f"{selection_policy.describe_run(run)} has finished with fewer epochs."
            if request.directory or request.name or not candidate.uncompared:
                return Selection(parent=run, message=f"{heading} Continuing it in a new run.")
            hint = selection_policy.format_continue_hint(run, request)
            return Selection(message=f"Starting a new run, which has no seed. {heading}\n{hint}")
        return None

    def _select_fork_by_id(self, run_id: str, runs: list[RunDirectory]) -> Selection:
        """Returns the matching fork of `run_id` among `runs`, or else a new fork."""
        saved_runs = [run for run in self.known_runs if not run.store.is_empty()]
        if not (parent := next((run for run in saved_runs if run.name == run_id), None)):
            newest_ids = ", ".join(run.name for run in saved_runs[-5:])
            hint = (
                f"The newest runs there are {newest_ids}." if saved_runs else "Check the directory."
            )
            raise UsageError(f"{self._url} holds no checkpoint of {run_id}.\n{hint}")
        fork = self._select_fork(parent)
        children = [run for run in runs if self._find_fork_parent(run) is fork.parent]
        matches = (c.run for c in self._list_candidates(children) if not c.differences)
        return next(map(Selection, matches), fork)

    def _select_fork(self, run: RunDirectory) -> Selection:
        """Returns a fork of `run`, or of its nearest ancestor if `run` has only NaN checkpoints."""
        ancestor: RunDirectory | None = run
        for _ in self.known_runs:  # This bounds the search, since stored parents may form a cycle.
            if ancestor and not has_finite_checkpoint(ancestor):
                ancestor = self._find_fork_parent(ancestor)
        run = ancestor or run
        if not run_comparison.has_equal_shapes(run, self._fingerprinter):
            raise RunMismatchError(
                f"{run.storage.url} holds weights of other shapes. Nothing was changed.\n"
                "Build the model as it was for that run, or pass "
                f"{selection_policy.format_new_name(self.known_runs)}."
            )
        if self._resume == "best" and not policy.find_best_checkpoint(run.checkpoints):
            raise UsageError(
                f'resume="best" needs a best checkpoint, and {run.storage.url} has none.\n'
                'Pass resume="latest". To keep a best checkpoint in a run, pass monitor=.'
            )
        return Selection(parent=run, message=f"Forking {run.name} into a new run.")

    def report_selection(self, selection: Selection) -> None:
        """Logs the message of `selection`, and names the work that it doesn't continue.

        That is the last trained run with the model's shapes, and the last trained unfinished one.
        """
        if selection.message:
            log_warning(selection.message)
        runs, source = self.known_runs, self.find_source(selection)
        parent_ids = {run.record.parent for run in runs if run.checkpoints}
        model_run_id = process_state.find_training_run(self._fingerprinter.fit.model)
        skipped_runs = [
            run
            for run in runs[runs.index(source) + 1 if source else 0 :]
            if run.checkpoints
            and run is not selection.resumed
            and (not self.request.name or run.record.name in ("", self.request.name))
            and run_comparison.has_equal_shapes(run, self._fingerprinter)
        ]
        unfinished_runs = [r for r in skipped_runs if not (r.is_finished or r.name in parent_ids)]
        for run in dict.fromkeys(skipped_runs[-1:] + unfinished_runs[-1:]):
            checkpoint_url = f"{run.storage.url}/{run.checkpoints[-1].manifest_name}"
            # Restoring several finished folds would otherwise name the last one for each.
            is_repeated = source and checkpoint_url in process_state.reported_urls
            is_continued_in_memory = not source and run.name == model_run_id
            process_state.reported_urls.add(checkpoint_url)
            if not (is_repeated or is_continued_in_memory or run.name in selection.message):
                log = log_info if _is_finished_in_process(run) else log_warning
                log(selection_policy.describe_skipped_run(run, self.request))


def _is_finished_in_process(run: RunDirectory) -> bool:
    return run.storage.url in process_state.finished_runs


def has_finite_checkpoint(run: RunDirectory) -> bool:
    """Returns whether `run` has a checkpoint without NaN that training can continue from."""
    return any(checkpoint.finite and checkpoint.kind != "final" for checkpoint in run.checkpoints)
