"""Runs Python code in subprocesses."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
INEXACT_RESUME_MESSAGE = "is not exact: in step"


def start_python(code, *args, env=None, prefix=(), **kwargs):
    command = [*prefix, sys.executable, "-c", code, *map(str, args)]
    env = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, **pipes | kwargs)


def run_python(code, *args, expected_exit_code=0, **kwargs):
    """Runs `code`, asserts `expected_exit_code`, and returns `(stdout, stderr)`."""
    with start_python(code, *args, **kwargs) as process:
        try:
            stdout, stderr = process.communicate(timeout=500)
        finally:
            process.kill()
    assert process.returncode == expected_exit_code, (
        f"exit {process.returncode}\n{stdout}\n{stderr[-6000:]}"
    )
    assert INEXACT_RESUME_MESSAGE not in stderr, stderr
    return stdout, stderr


def call_in_subprocess(function, *args, **kwargs):
    """Calls the module-level `function` in a subprocess, with `args` converted to strings."""
    code = (
        f"import sys; from {function.__module__} import {function.__name__} as f; f(*sys.argv[1:])"
    )
    return run_python(code, *args, **kwargs)


def can_mount():
    command = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", "/tmp"]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False
