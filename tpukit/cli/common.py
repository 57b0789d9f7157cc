"""Help strings and result types that the commands share."""

from argparse import ArgumentParser
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

BUCKET_HELP = "a name or gs://name/prefix (default: TPUKIT_BUCKET)"
OMITTED_WEIGHTS_MESSAGE = "frozen weights omitted: load them into the model before restoring"
DIRECTORY_HELP = "a local directory, gs://bucket/prefix or s3://bucket/prefix"
RUNS_DIRECTORY_HELP = f"{DIRECTORY_HELP}, or a Kaggle output (default: that of SafeCheckpoint())"
NAME_HELP = "the name or the id of a run"


class CommandResult(NamedTuple):
    """A command's output: `json_data` is printed with `--json`, and `text` otherwise."""

    json_data: Any
    text: str
    is_success: bool = True


class CheckResult(NamedTuple):
    """One entry of a report. `fix` is empty unless the check found a problem."""

    topic: str
    message: str
    fix: str = ""


class DeletionCandidate(NamedTuple):
    """A run, dataset copy or other group of files that `delete_fn` deletes."""

    url: str
    description: str
    size_bytes: int
    delete_fn: Callable[[], None]
    is_run: bool = False


def add_run_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments that select runs to `parser`."""
    parser.add_argument("directory", nargs="?", help=RUNS_DIRECTORY_HELP)
    parser.add_argument("--name", help=NAME_HELP)


def build_report(checks: Iterable[CheckResult]) -> CommandResult:
    """Returns a report of `checks`, which is a failure if any check has a `fix`."""
    checks = list(checks)
    lines = [
        f"{check.topic:12} {check.message}" + (f"\n{'':12} fix: {check.fix}" if check.fix else "")
        for check in checks
    ]
    json_data = {topic: {"found": message, "fix": fix or None} for topic, message, fix in checks}
    return CommandResult(json_data, "\n".join(lines), not any(check.fix for check in checks))
