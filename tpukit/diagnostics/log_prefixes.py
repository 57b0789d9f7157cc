"""Removes the timestamp or process name that a log puts before each line."""

import re

MAX_PREFIX_LENGTH = 200

# A time zone is listed explicitly, because some logs put no space between it and the message.
_TIMESTAMP_PATTERN = re.compile(
    r"(\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d([.,]\d{1,9})?"
    r"( ?(Z|[+-]\d\d:?\d\d|UTC|GMT|[CEW]ET|[A-Z]{1,2}?[SD]T))?"
)
_FRAME_PREFIX_PATTERN = re.compile(rf'(.{{0,{MAX_PREFIX_LENGTH}}}?)File "[^"]{{0,400}}", line \d')


def remove_prefixes(log_text: str) -> list[list[str]]:
    """Returns one or two candidates for the lines of `log_text` without their prefix.

    The text before a traceback's frame is certainly a prefix. The text with which all lines begin
    may be a prefix or a repeated message, so the lines are returned both with and without it.
    """
    lines = _strip_pattern(_TIMESTAMP_PATTERN, log_text.splitlines())
    frames = [_FRAME_PREFIX_PATTERN.match(line) for line in lines]
    if frame := next(filter(None, frames), None):
        pattern = _compile_prefix(frame[1].rstrip(" \t|"))
        other_lines = (line for line, match in zip(lines, frames, strict=True) if not match)
        if any(map(pattern.match, other_lines)):
            return [_strip_pattern(pattern, lines)]
    line_starts = [re.sub(r"\d+", "0", line[:MAX_PREFIX_LENGTH]) for line in lines if line]
    common_prefix = min(line_starts) if line_starts[1:] else ""
    last_start = max(line_starts, default="")
    while not last_start.startswith(common_prefix):
        common_prefix = common_prefix[:-1]
    # The messages themselves may begin with the same letters.
    if common_prefix := re.sub(r"[^\W\d]+$", "", common_prefix).rstrip(" "):
        return [lines, _strip_pattern(_compile_prefix(common_prefix), lines)]
    return [lines]


def _compile_prefix(prefix: str) -> re.Pattern[str]:
    """Returns a pattern that matches `prefix` with any numbers in place of its numbers."""
    return re.compile(re.sub(r"\d+", r"\\d++", re.escape(prefix)))


def _strip_pattern(pattern: re.Pattern[str], lines: list[str]) -> list[str]:
    """Returns `lines` without the match of `pattern` at the start of each line."""
    return [line[match.end() :] if (match := pattern.match(line)) else line for line in lines]
