"""Matches an error's text against the known errors, to find its cause and its fix."""

import contextlib
import itertools
import re
import traceback
from collections.abc import Iterator
from typing import NamedTuple, override

from tpukit.diagnostics import log_prefixes
from tpukit.diagnostics.known_errors import KNOWN_ERRORS


class Explanation(NamedTuple):
    """The result of `explain`.

    Attributes:
        cause: Why the error occurred.
        fix: The next step, usually with a command or a line of code to run.
    """

    cause: str
    fix: str

    @override
    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}"

    @override
    def __repr__(self) -> str:  # displayed when this is the result of a notebook cell
        return str(self)


_ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[0-9;]*m")
_PYTHON_FRAME_PATTERN = re.compile(r'File "(?P<path>[^"]*)", line \d+(, in (?P<function>\S+))?')
_NOTEBOOK_FRAME_PATTERN = re.compile(
    r"(?P<path>(File |\[?[/~<]).{0,400}?) in (?P<function>[\w.]+|<[\w :]+>)(\(.*)?$"
)
_NOTEBOOK_SOURCE_PATTERN = re.compile(r"(-+> *| {2,})\d+( |$)")


def explain(error: BaseException | str) -> Explanation | None:
    """Returns the cause and the fix of a known JAX, TensorFlow, Drive or Cloud Storage error.

    This function never raises an exception.

    Example:

    ```python
    explanation = tpukit.explain("File system scheme '[local]' not implemented")
    print(explanation.cause, explanation.fix)
    ```

    Args:
        error: An exception, or its message or traceback as a string, such as one pasted from a
            notebook or a log. The exceptions chained to an exception are matched too.

    Returns:
        An `Explanation` with the strings `cause` and `fix`, or `None` if `error` is unknown.
    """
    # This runs while another exception is propagating, and must not mask that exception.
    with contextlib.suppress(Exception):
        if isinstance(error, BaseException):
            error = "".join(traceback.format_exception(error))
        messages = [
            " ".join(" ".join(_extract_message_lines(lines)).split())  # joins wrapped lines
            for lines in log_prefixes.remove_prefixes(_ANSI_COLOR_PATTERN.sub("", str(error)))
        ]
        for (patterns, cause, fix, condition), message in itertools.product(KNOWN_ERRORS, messages):
            if all(re.search(pattern, message) for pattern in patterns) and (
                condition is None or condition()
            ):
                return Explanation(
                    cause,
                    fix() if callable(fix) else fix.format(**_extract_template_values(message)),
                )
    return None


def _extract_message_lines(lines: list[str]) -> Iterator[str]:
    """Yields the message lines among `lines`, and "name()" for each non-tpukit frame.

    Paths and source lines are omitted, because they would cause false matches.
    """
    frame_indent = None
    for line in lines:
        content = line.lstrip(" \t|")  # exception groups prefix lines with "|"
        indent = len(line) - len(content)
        if frame_indent is not None and indent > frame_indent:
            continue
        frame_indent = None
        if frame_match := _PYTHON_FRAME_PATTERN.match(content):
            frame_indent = indent
        if frame_match := frame_match or _NOTEBOOK_FRAME_PATTERN.match(content):
            if frame_match["function"] and "tpukit/" not in frame_match["path"]:
                yield f"{frame_match['function']}()"
            yield content[frame_match.end() :]
        elif not _NOTEBOOK_SOURCE_PATTERN.match(line):
            yield content


def _extract_template_values(message: str) -> dict[str, str]:
    """Returns the values from `message` for the placeholders in a fix.

    Users paste the fix into a shell, so only shell-safe characters are extracted.
    """
    pid_match = re.search(r"in use by process with pid ([0-9]{1,10})", message)
    buckets = set(
        re.findall(r"(?:gs://|/storage/v1/b/)([a-z0-9][a-z0-9._-]{0,220}[a-z0-9])", message)
    )
    role = "objectViewer"
    if re.search(r"storage\.objects\.(create|delete|update)", message):
        role = "objectAdmin"
    elif "storage.buckets.get" in message:
        role = "legacyBucketReader"
    return {
        "pid": pid_match[1] if pid_match else "$(pgrep -d, python)",
        # Never suggest an IAM grant on an ambiguous bucket.
        "bucket": buckets.pop() if len(buckets) == 1 else "BUCKET",
        "role": f"roles/storage.{role}",
        "member": _extract_iam_member(message),
    }


def _extract_iam_member(message: str) -> str:
    """Returns the account that `message` reports as denied, as an IAM member identifier."""
    if "@cloud-tpu.iam" in message:
        project_match = re.search(r"service-([0-9]{1,20})@cloud-tpu\.iam", message)
        project_number = project_match[1] if project_match else "PROJECT_NUMBER"
        return f"serviceAccount:service-{project_number}@cloud-tpu.iam.gserviceaccount.com"
    prefix = message.partition(" does not have storage.")[0][-200:]
    account_match = re.search(r"\w[\w.+-]*@[\w.-]+$", prefix, re.ASCII)
    if not account_match:
        return "user:EMAIL"
    member_type = "serviceAccount" if account_match[0].endswith(".gserviceaccount.com") else "user"
    return f"{member_type}:{account_match[0]}"
