"""Converts failed Cloud Storage requests into `OSError`s that include a hint."""

import contextlib
import errno
import re
from collections.abc import Iterator
from typing import Any

import google.auth.exceptions
import requests
import urllib3

from tpukit import environment

# Keyed by the service's error message, because the HTTP status does not distinguish these causes.
HINT_BY_ERROR_PATTERN = {
    r"(?i)requester.?pays": "The bucket bills its readers, and tpukit never bills your project "
    "implicitly. Copy the data first: "
    "gcloud storage cp --recursive --billing-project=MY_PROJECT gs://BUCKET/PREFIX .",
    r"(?i)billing account .{0,80}(disabled|closed|delinquent)|closed billing account": "Turn "
    "billing on for the bucket's project: "
    "gcloud billing projects link PROJECT --billing-account=ACCOUNT",
    r"(?i)scope\(s\) are not authorized|insufficient authentication scopes"
    r"|Insufficient Permission\b": "This VM's access scope is read-only. Give it the scope "
    "storage-full, or sign in as yourself: gcloud auth application-default login",
    r"(?i)retention policy|under active .{0,20}hold": "The objects in that bucket can't be "
    "replaced or deleted yet. Use a bucket with no retention policy or hold",
    r"(?i)appendable objects": "This is a zonal bucket, which refuses ordinary uploads. Use a "
    "regional bucket: gcloud storage buckets create gs://NAME --location=REGION",
}
_ERRNO_BY_HTTP_STATUS = {400: errno.EINVAL, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}


def get_sign_in_hint() -> str:
    """Returns the instructions for signing in to Google Cloud on the current platform."""
    return {
        "colab": "Sign in with: from google.colab import auth; auth.authenticate_user()",
        "kaggle": "Attach an account under Add-ons > Google Cloud SDK, then run:\n"
        "  from kaggle_secrets import UserSecretsClient\n"
        "  secrets = UserSecretsClient()\n"
        "  secrets.set_tensorflow_credential(secrets.get_gcloud_credential())",
        "other": "Sign in with: gcloud auth application-default login",
    }[environment.detect_platform()]


@contextlib.contextmanager
def translate_gcs_errors(url: str, is_signed_in: bool = True) -> Iterator[None]:
    """Converts errors from Google's clients into `OSError`s for `url` that contain no secrets."""
    try:
        yield
    except google.auth.exceptions.RefreshError as error:
        # The token server's response may contain secrets, so the message omits it.
        error_code = errno.EIO if error.retryable else errno.EACCES
        raise OSError(
            error_code, f"The Google credentials have expired. {get_sign_in_hint()}"
        ) from None
    except (
        google.auth.exceptions.GoogleAuthError,
        requests.RequestException,
        urllib3.exceptions.HTTPError,
    ) as error:
        if isinstance(error, google.auth.exceptions.InvalidOperation) and not is_signed_in:
            # After a 401, the client has tried to refresh its anonymous credentials.
            raise make_http_error(401, "", url, is_signed_in) from None
        if (response := getattr(error, "response", None)) is None:
            raise make_connection_error(error, url) from None
        raise _make_response_error(response, url, is_signed_in) from None
    except Exception as error:  # API calls, uploads and downloads raise different classes.
        if not hasattr(error, "response"):
            raise
        raise _make_response_error(error.response, url, is_signed_in) from None


def _make_response_error(response: Any, url: str, is_signed_in: bool) -> OSError:
    """Returns the `OSError` for a request to `url` that failed with `response`."""
    if response is None or response.ok:  # The request succeeded, but the checksum did not match.
        return OSError(errno.EIO, "The data was corrupted in transit", url)
    try:
        reason = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):  # A download error has a plain-text body.
        reason = response.text
    return make_http_error(response.status_code, reason, url, is_signed_in)


def make_http_error(
    status: int | None, reason: str, url: str, is_signed_in: bool = True
) -> OSError:
    """Returns the `OSError` for an HTTP `status` from `url`, with `reason` from the body."""
    if status in (401, 403) and not is_signed_in:
        return OSError(errno.EACCES, f"The data is not public. {get_sign_in_hint()}", url)
    summary, default_hint = {
        401: ("Cloud Storage rejected the credentials (401)", get_sign_in_hint()),
        403: ("Access denied (403)", "The account needs roles/storage.objectAdmin on the bucket"),
        404: ("No such bucket or object (404)", ""),
    }.get(status or 0, (f"The transfer failed (HTTP status {status})", ""))
    # A resumable upload URL is a credential, so its ID is removed.
    reason = re.sub(r"upload_id=\S+", "", " ".join(reason.split()))[:400].rstrip(".")
    hint = next(
        (hint for pattern, hint in HINT_BY_ERROR_PATTERN.items() if re.search(pattern, reason)),
        default_hint,
    )
    message = ". ".join(filter(None, (summary, reason * (status != 404), hint)))
    is_checksum_mismatch = "match calculated" in reason  # Corrupted in transit, so retryable.
    return OSError(
        errno.EIO if is_checksum_mismatch else _ERRNO_BY_HTTP_STATUS.get(status or 0, errno.EIO),
        message,
        url,
    )


def make_connection_error(cause: BaseException, url: str) -> OSError:
    """Returns the `OSError` for a request to `url` that received no response because of `cause`.

    The message of `cause` is omitted, because it may contain a secret URL.
    """
    return OSError(errno.EIO, f"The connection failed ({type(cause).__name__})", url)
