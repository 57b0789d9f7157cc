"""Parses and normalizes user-provided paths and URLs."""

import os
import re
import unicodedata
from pathlib import Path
from urllib.parse import unquote

from tpukit.errors import UsageError

type PathOrUrl = str | os.PathLike[str]

# Matches a URL scheme as typed, or after pathlib has collapsed its slashes or prepended a
# directory.
_URL_SCHEME_PATTERN = re.compile(
    r"""^[\s"'`\u201c\u2018]*(?:(gc?s|s3)(?:\s*[:;]|//)|([a-z][a-z0-9+.-]+):[/\\])"""
    r"|/(gc?s|s3):[/\\]",
    re.I,
)
# Some tools accept s3://KEY:SECRET@bucket, and an error message must not repeat the secret.
_URL_USERINFO_PATTERN = re.compile(r"(?<=/)[^/:]*:.*@")
_DRIVE_NAME_ALIASES = {"MyDrive": "My Drive", "My Drive": "MyDrive"}


def is_bucket_url(location: PathOrUrl) -> bool:
    """Returns whether `location` is a Cloud Storage or S3 URL."""
    return is_gcs_url(location) or is_s3_url(location)


def is_gcs_url(location: PathOrUrl) -> bool:
    """Returns whether `location` is a Cloud Storage URL."""
    # pathlib collapses the two slashes into one.
    return _to_path_string(location).startswith("gs:/")


def is_s3_url(location: PathOrUrl) -> bool:
    """Returns whether `location` is an S3 URL."""
    return _to_path_string(location).startswith("s3:/")


def split_bucket_url(location: PathOrUrl) -> tuple[str, str, str]:
    """Returns the scheme, bucket and prefix of `location`, a URL or a Cloud Storage bucket name."""
    scheme, url = "s3" if is_s3_url(location) else "gs", _to_path_string(location)
    bucket, _, prefix = url.removeprefix(f"{scheme}:").strip("/").partition("/")
    # Some S3 services allow capital letters.
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,221}", bucket, re.I if scheme == "s3" else 0):
        raise UsageError(
            f"{_URL_USERINFO_PATTERN.sub('', url)!r} has no valid bucket name. Write it as "
            f"{scheme}://my-bucket/prefix: bucket names contain only lowercase letters, digits, "
            "dots, dashes and underscores."
        )
    if scheme == "s3":  # Not every service accepts consecutive slashes.
        prefix = re.sub("/+", "/", prefix).lstrip("/")
    return scheme, bucket, prefix


def split_gcs_url(location: PathOrUrl) -> tuple[str, str]:
    """Returns the bucket and prefix of `location`, a `gs://bucket/prefix` URL or a bucket name."""
    scheme, bucket, prefix = split_bucket_url(location)
    if scheme != "gs":
        raise UsageError(
            f"Can't stage data in {location}, because a remote worker reads only Cloud Storage.\n"
            "Pass a gs:// bucket."
        )
    return bucket, prefix


def normalize_bucket_url(location: PathOrUrl) -> str:
    """Returns `location`, a URL or a Cloud Storage bucket name, as `scheme://bucket/prefix`."""
    scheme, bucket, prefix = split_bucket_url(location)
    return f"{scheme}://{bucket}/{prefix}".rstrip("/")


def resolve_local_path(location: PathOrUrl) -> Path:
    """Returns `location` as an absolute path, with each segment spelled as it is on disk."""
    path_string = _to_path_string(location)
    if path_string.startswith("file://"):
        path_string = unquote(path_string.removeprefix("file://").removeprefix("localhost"))
    elif (match := _URL_SCHEME_PATTERN.search(path_string)) and not (
        os.path.isabs(path_string) and os.path.lexists(path_string)
    ):
        scheme = match[match.lastindex or 0].lower().replace("gcs", "gs")
        if service := {"gs": "Cloud Storage", "s3": "S3"}.get(scheme):
            raise UsageError(
                f"{_URL_USERINFO_PATTERN.sub('', path_string)!r} is a malformed {service} URL, "
                "and would be treated as a local directory.\n"
                f"Write it as {scheme}://my-bucket/prefix, with no quotes or spaces around it."
            )
        raise UsageError(
            f"tpukit doesn't support {scheme}:// URLs. Pass a local path, or a gs:// or s3:// URL."
        )
    absolute_path = Path(os.path.expanduser(path_string)).absolute()
    if ".." not in absolute_path.parts and os.path.lexists(absolute_path):
        return absolute_path
    path = Path(absolute_path.anchor)
    for segment in absolute_path.parts[1:]:
        if segment == "..":
            path = Path(os.path.realpath(path)).parent
            continue
        # Names uploaded from macOS have decomposed accents (NFD), but typed names are NFC.
        normalized_forms = [unicodedata.normalize(form, segment) for form in ("NFC", "NFD")]
        spellings = (segment, _DRIVE_NAME_ALIASES.get(segment, segment), *normalized_forms)
        path /= next((name for name in spellings if os.path.lexists(path / name)), segment)
    return path


def _to_path_string(location: PathOrUrl) -> str:
    """Returns `location` as a string, or raises `UsageError` if it cannot be a path."""
    path_string = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(path_string, str) or not path_string.strip() or "\0" in path_string:
        raise UsageError(f"{location!r} is not a path. Pass a directory, a file or a bucket URL.")
    return path_string
