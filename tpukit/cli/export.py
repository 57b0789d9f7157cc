"""`tpukit export` exports a model from its checkpoints, without the training script."""

import os
import sys
from argparse import ArgumentParser, Namespace
from importlib import import_module
from importlib.util import find_spec

import tpukit
from tpukit import environment
from tpukit.cli.common import NAME_HELP, RUNS_DIRECTORY_HELP, CommandResult
from tpukit.errors import TpukitError
from tpukit.model_export import model_loading


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `tpukit export` to `parser`."""
    # argparse would leave an optional first argument empty if an option follows it.
    parser.usage = "%(prog)s [options] [directory] out"
    parser.add_argument("directory", help=RUNS_DIRECTORY_HELP)
    parser.add_argument("out", nargs="?", help="the file to write, such as model.keras")
    parser.add_argument("--name", help=NAME_HELP)
    parser.add_argument("--best", action="store_true", help="the best checkpoint, not the latest")
    parser.add_argument("--format", choices=["keras", "saved_model", "weights"], default="keras")
    parser.add_argument(
        "--import",
        action="append",
        default=[],
        dest="imports",
        metavar="MODULE",
        help="a module that registers the model's custom layers",
    )


def run_command(options: Namespace) -> CommandResult:
    """Exports the model in `options.directory` on the CPU, and returns the output path."""
    original_environ = dict(os.environ)
    _replace_environ(environment.get_cpu_only_environ())  # A notebook may be using the TPU.
    try:
        return _load_and_export_model(options)
    finally:
        _replace_environ(original_environ)


def _replace_environ(variables: dict[str, str]) -> None:
    """Makes `variables` the entire environment of this process."""
    os.environ.clear()
    os.environ.update(variables)


def _load_and_export_model(options: Namespace) -> CommandResult:
    """Imports `options.imports`, loads the model, and exports it to `options.out`."""
    if not find_spec("tensorflow"):
        os.environ.setdefault("KERAS_BACKEND", "jax")
    sys.path.append(os.getcwd())
    for module_name in options.imports:
        if not find_spec(module_name.partition(".")[0]):
            raise TpukitError(
                f"Can't find the module {module_name}, passed to --import.\n"
                "Run this command from the directory that contains it."
            )
        import_module(module_name)
    # A single positional argument is the output path.
    directory, out = (
        (options.directory, options.out) if options.out is not None else (None, options.directory)
    )
    model = model_loading.load_model(directory, "best" if options.best else "latest", options.name)
    path = tpukit.export(model, out, format=options.format)
    return CommandResult({"path": path}, path)
