"""`tpukit explain` prints the cause and the fix for an error's text."""

import sys
from argparse import ArgumentParser, Namespace

from tpukit.cli.common import CommandResult
from tpukit.diagnostics.error_matching import explain


def add_arguments(parser: ArgumentParser) -> None:
    """Adds nothing to `parser`, because `tpukit explain` takes no arguments."""


def run_command(options: Namespace) -> CommandResult:
    """Returns the explanation of the error on standard input, or a failure if it is unknown."""
    explanation = explain(sys.stdin.buffer.read().decode(errors="replace"))
    if explanation is None:
        return CommandResult(None, "tpukit doesn't know this error.", is_success=False)
    return CommandResult(explanation._asdict(), str(explanation))
