"""Detects from its first bytes whether tpukit wrote a file, since any file can have any name."""

import re

from tpukit.checkpoint.format.arrays import HEADER_PREFIX
from tpukit.storage.base import Storage

_JSON_PREFIX = b'{"format": '
_JSON_HEADER_PATTERN = re.compile(
    rb'\{"format": \d+, "(crc32c|evidence|files|fingerprint|identity|keras|losses|step)": '
)


def is_managed_file(storage: Storage, name: str) -> bool:
    """Returns whether tpukit wrote `name` in `storage`, counting truncated and empty files."""
    try:
        header = storage.read_header(name, 8 + len(HEADER_PREFIX))
    except FileNotFoundError:
        return False
    is_array_file = len(header) > 8 and HEADER_PREFIX.startswith(header[8:])
    return (
        is_array_file or bool(_JSON_HEADER_PATTERN.match(header)) or _JSON_PREFIX.startswith(header)
    )
