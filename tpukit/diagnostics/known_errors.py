"""Loads known_errors.toml, and defines the functions that its entries refer to by name."""

import functools
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from string import Template
from typing import NamedTuple

from tpukit import environment


class KnownError(NamedTuple):
    """One entry of known_errors.toml, whose header describes the fields."""

    patterns: list[str]
    cause: str
    fix: str | Callable[[], str]
    condition: Callable[[], bool] | None


# These two import lazily, because tpukit.storage loads Google's client libraries.
def _get_sign_in_hint() -> str:
    from tpukit.storage.gcs_errors import get_sign_in_hint

    return get_sign_in_hint()


def _get_gcs_error_hint(reason: str) -> str:
    from tpukit.storage.gcs_errors import HINT_BY_ERROR_PATTERN

    return next(
        hint for pattern, hint in HINT_BY_ERROR_PATTERN.items() if re.search(pattern, reason)
    )


_FIX_FUNCTIONS: dict[str, Callable[..., str]] = {
    "get_sign_in_hint": _get_sign_in_hint,
    "get_gcs_error_hint": _get_gcs_error_hint,
}
_CONDITIONS: dict[str, Callable[[], bool]] = {
    "is_colab": lambda: environment.detect_platform() == "colab",
    "is_colab_tpu": lambda: _CONDITIONS["is_colab"]() and environment.has_tpu_chips(),
}


def _load_known_errors() -> list[KnownError]:
    """Returns the entries of known_errors.toml in order, with snippets and functions resolved."""
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    snippets = {
        "mount_drive": environment.MOUNT_DRIVE_SNIPPET,
        "remount_drive": f"{environment.MOUNT_DRIVE_SNIPPET[:-1]}, force_remount=True)",
    }

    def expand_snippets(template: str) -> str:
        return Template(template).substitute(snippets)

    for name, template in table["snippets"].items():
        snippets[name] = expand_snippets(template)
    return [
        KnownError(
            list(map(expand_snippets, entry["patterns"])),
            expand_snippets(entry["cause"]),
            expand_snippets(fix)
            if isinstance(fix := entry["fix"], str)
            else functools.partial(_FIX_FUNCTIONS[fix[0]], *fix[1:]),
            _CONDITIONS[entry["condition"]] if "condition" in entry else None,
        )
        for entry in table["errors"]
    ]


KNOWN_ERRORS = _load_known_errors()
