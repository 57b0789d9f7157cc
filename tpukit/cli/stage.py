"""`tpukit stage` runs `prepare_dataset`, and always uploads to a bucket."""

from argparse import ArgumentParser, Namespace

from tpukit.cli.common import BUCKET_HELP, CommandResult
from tpukit.dataset.prepare import prepare_dataset


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `tpukit stage` to `parser`."""
    parser.add_argument("source", help="a file, a directory or a quoted pattern")
    parser.add_argument("--bucket", help=BUCKET_HELP)
    parser.add_argument("--extract", action="store_true", help="stage the contents of a zip or tar")


def run_command(options: Namespace) -> CommandResult:
    """Stages `options.source` in a bucket, and returns the URL of the copy."""
    path = prepare_dataset(options.source, options.bucket, force=True, extract=options.extract)
    return CommandResult({"path": path}, path)
