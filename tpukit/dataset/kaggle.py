"""Locates the copies of Kaggle inputs that Kaggle hosts in Cloud Storage."""

from pathlib import Path

from tpukit import environment
from tpukit.console import log_info


def split_input_path(path: Path) -> tuple[str, tuple[str, ...]] | None:
    """Splits `path` into the slug of its Kaggle input and the remaining path segments.

    The slug is the input's whole path under /kaggle/input, and is empty for a model. The result
    is `None` if `path` is not inside a Kaggle input.
    """
    if environment.detect_platform() != "kaggle" or not path.is_relative_to(
        environment.KAGGLE_INPUT
    ):
        return None
    segments = path.relative_to(environment.KAGGLE_INPUT).parts
    layout = next(
        pattern
        for pattern in environment.KAGGLE_INPUT_PATTERNS
        if "/".join([*segments, ""]).startswith(pattern.partition("*")[0])
    )
    if len(segments) < (depth := layout.count("/") + 1):
        return None
    return "" if layout.startswith("models") else "/".join(segments[:depth]), segments[depth:]


def is_input_root(path: Path) -> bool:
    """Returns whether `path` is the mount point of a Kaggle input."""
    return bool(split_input_path(path)) and not split_input_path(path.parent)


def find_hosted_url(path: Path) -> str | None:
    """Returns the gs:// URL of Kaggle's hosted copy of `path`, or `None` if there is none."""
    slug, segments = split_input_path(path) or ("", ())
    if not slug:
        return None
    try:
        from kaggle_datasets import KaggleDatasets

        url = KaggleDatasets().get_gcs_path(slug)
    except Exception as error:  # Kaggle's client raises ConnectionError for HTTP 401 and 403.
        log_info(
            f"Kaggle has no hosted copy of {slug} ({type(error).__name__}), so it will be staged."
        )
        return None
    return "/".join([url.rstrip("/"), *segments]) if url.startswith("gs://") else None
