"""The command line. Exits with 0 on success, 1 on a failure or a problem found, 2 on bad usage."""

import argparse
import contextlib
import json
import os
import sys
from importlib import import_module

import tpukit
from tpukit import console
from tpukit.errors import TpukitError, UsageError

# Each key names a module that defines `add_arguments(parser)` and `run_command(options)`.
COMMANDS = {
    "stage": "Upload files to a bucket, and print their URL.",
    "ls": "List the runs and checkpoints in a directory.",
    "verify": "Read every checkpoint in a directory, and check it against its checksums.",
    "export": "Export a model from checkpoints, or from a Keras 2 SavedModel that fails to load.",
    "clean": "Remove cached datasets, or a directory's finished runs and staged data.",
    "doctor": "Report the environment, with a fix for each problem. Changes nothing.",
    "selftest": "Test staging, saving and resuming on this machine, and print a report.",
    "explain": "Print the cause and the fix for the error text on standard input.",
}


def main(arguments: list[str] | None = None) -> int:
    """Runs the command in `arguments` (default: `sys.argv[1:]`), and returns the exit code."""
    try:
        return _run_command(_parse_arguments(sys.argv[1:] if arguments is None else arguments))
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except BrokenPipeError:  # The interpreter would flush again at exit, and report it.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run_command(options: argparse.Namespace) -> int:
    """Runs the command that `options` selects, prints its result, and returns the exit code."""
    try:
        # Frameworks print to standard output, which would corrupt the JSON output.
        with contextlib.redirect_stdout(sys.stderr):
            result = options.run(options)
    except (TpukitError, OSError) as error:
        console.logger.error(str(error))
        if options.json:
            _print_output(json.dumps({"error": str(error)}))
        return 2 if isinstance(error, UsageError) else 1
    _print_output(json.dumps(result.json_data, indent=2) if options.json else result.text)
    return 0 if result.is_success else 1


def _print_output(output: str) -> None:
    """Prints `output`, of which a reader such as `head` may accept only a part."""
    with contextlib.suppress(BrokenPipeError):
        print(output)


def _parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Parses `arguments`, and sets `run` in the result to the selected command's function."""
    parser = argparse.ArgumentParser("tpukit", description=__doc__)
    parser.add_argument("--version", action="version", version=tpukit.__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--json", action="store_true", help="print JSON")
        if name in arguments[:1]:  # importing the other commands would slow down startup
            command_module = import_module(f"tpukit.cli.{name}")
            command_module.add_arguments(subparser)
            subparser.set_defaults(run=command_module.run_command)
            # Early releases of Python 3.12 allow an option between two positional arguments only
            # in `parse_intermixed_args`, and "--" only in `parse_args`.
            if "--" not in arguments:
                return subparser.parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)
