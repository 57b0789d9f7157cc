"""Decides which run a `fit` call belongs to, and what to say. In doubt, it is a different run."""

import dataclasses
from collections.abc import Sequence

from tpukit.checkpoint.runs.run_directory import RunDirectory
from tpukit.errors import RunMismatchError
from tpukit.fingerprint import migration
from tpukit.fingerprint.comparison import format_list


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A stored run that this process has not finished, compared with the new `fit` call."""

    run: RunDirectory
    differences: Sequence[str] = ()
    uncompared: Sequence[str] = ()
    order: int = 0  # how many equal runs its process had finished in the directory
    has_equal_shapes: bool = True
    may_need_seed: bool = False  # whether it differs in what an unseeded program may sample


@dataclasses.dataclass(frozen=True)
class Request:
    """Describes the new `fit` call. `directory` is None unless the user named one.

    Attributes:
        runs: Every run that was found, the last trained last.
        order: How many equal runs this process has finished in the directory.
        has_finished_runs: Whether this process has finished any run there.
    """

    directory: str | None
    runs: Sequence[RunDirectory] = ()
    name: str = ""
    order: int = 0
    has_finished_runs: bool = False


@dataclasses.dataclass(frozen=True)
class Selection:
    """Holds the run to resume or the parent to fork. With neither, a new run starts from zero."""

    resumed: RunDirectory | None = None
    parent: RunDirectory | None = None
    message: str = ""


def select_run(candidates: Sequence[Candidate], request: Request) -> Selection:
    """Returns what `resume=True` selects among `candidates`, which are ordered newest first."""
    if match := find_match(candidates, request):
        run, hint = match.run, format_continue_hint(match.run, request)
        if migration.has_current_fingerprint(run.record):
            is_requested = request.directory or request.name
            if is_requested or not (match.uncompared and run.is_finished and run.is_closed):
                return Selection(run)
            return Selection(
                message=f"Starting a new run. {run.name} has finished and may be the same, but "
                f"this couldn't be compared: {'; '.join(match.uncompared)}.\n{hint}"
            )
        if request.directory:
            return Selection(parent=run)
        if not run.is_finished:
            heading = (
                f"Starting a new run. An earlier tpukit began {run.name}, which may be the same."
            )
            return Selection(message=f"{heading}\n{hint}")
    # In a named directory, a run that never saved can't be mistaken for this one.
    others = [
        c
        for c in candidates
        if c.differences and not (request.directory and c.run.store.is_empty())
    ]
    if not others:
        return Selection()
    nearest = min(
        others, key=lambda c: (not c.run.checkpoints, len(c.differences), c.run.is_finished)
    )
    lines, hint = list(nearest.differences), _format_mismatch_hint(nearest, request)
    is_in_directory = nearest.run.storage.url.startswith(str(request.directory))
    if is_in_directory and not request.has_finished_runs:
        raise RunMismatchError(
            format_list(f"{request.directory} holds a different run.", lines)
            + f"\nNothing was changed. {hint}\n"
            + f"To start a new run there, pass {format_new_name(request.runs)}."
        )
    heading = f"Starting a new run. The nearest one differs, {describe_run(nearest.run)}:"
    return Selection(message=f"{format_list(heading, lines)}\n{hint}")


def find_match(candidates: Sequence[Candidate], request: Request) -> Candidate | None:
    """Returns the newest of `candidates` that has no differences, and the order of `request`."""
    equal = [candidate for candidate in candidates if not candidate.differences]
    matches = [candidate for candidate in equal if candidate.order == request.order]
    if request.directory or request.name:  # The runs before it may have been deleted.
        matches += [c for c in equal if c.order > request.order and not c.run.is_finished]
    match = next(iter(matches), None)
    for candidate in reversed(equal):  # A fork that only added epochs has all of its parent's work.
        record = candidate.run.record
        if match and record.is_fork and record.parent == match.run.name:
            match = candidate
    return match


def describe_run(run: RunDirectory) -> str:
    """Returns the id, the name and the progress of `run`."""
    details = [f'"{run.record.name}"'] if run.record.name else []
    for checkpoint in [c for c in run.checkpoints if c.kind != "final"][-1:]:
        epoch_count = "".join(f" of {count}" for count in checkpoint.log.get("epoch_count", []))
        details.append(f"step {checkpoint.step}, {checkpoint.epoch}{epoch_count} epochs done")
    return f"{run.name} ({', '.join(details) or 'no checkpoint'})"


def describe_skipped_run(run: RunDirectory, request: Request) -> str:
    """Returns the message for a `run` that may be the user's latest work, and is not selected."""
    return (
        f"This fit doesn't continue {describe_run(run)}, in {run.storage.url.rpartition('/')[0]}. "
        f"That is as it should be if it is another fold or phase.\n"
        + format_continue_hint(run, request)
    )


def format_continue_hint(run: RunDirectory, request: Request) -> str:
    """Returns the arguments that continue `run`. They stay correct after further edits."""
    namesakes = [r for r in request.runs if r.record.name == run.record.name and r.checkpoints]
    is_newest = namesakes[-1:] == [run]
    name = run.record.name if run.record.name and is_newest else run.name
    return f'To continue it, pass name={_quote_name(name)}, resume="latest".'


def format_new_name(runs: Sequence[RunDirectory]) -> str:
    """Returns a `name` argument that none of `runs` has, which starts a run and then resumes it."""
    names = {run.record.name for run in runs}
    candidates = (f"run{number}" for number in range(len(runs) + 1, 2 * len(runs) + 2))
    return f"name={_quote_name(next(name for name in candidates if name not in names))}"


def _quote_name(name: str) -> str:
    return repr(name) if '"' in name or "\\" in name else f'"{name}"'


def _format_mismatch_hint(candidate: Candidate, request: Request) -> str:
    if candidate.run.store.is_empty():
        return "It never saved, so nothing is lost."
    if not candidate.has_equal_shapes:
        return "Its weights have other shapes, so this model can't continue it."
    return format_continue_hint(candidate.run, request) + candidate.may_need_seed * (
        "\nThis program sets no seed, so it may split or sample its data differently each time. "
        'keras.utils.set_random_seed(0), or name= with resume="latest", avoids this mismatch.'
    )
