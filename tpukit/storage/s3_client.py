"""Creates boto3 clients from the AWS variables, and converts their errors into `OSError`s."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Iterator
from typing import Any

from tpukit.errors import StorageError

try:
    import boto3.exceptions
    import botocore.config
    import botocore.exceptions
    import botocore.loaders
    import botocore.parsers
    import botocore.session
    import s3transfer.exceptions
    from boto3.s3 import transfer as transfer
except ImportError:
    raise StorageError(
        "An s3:// URL needs boto3, which is not installed.\n"
        "Install it with: pip install boto3 (the extra tpukit[s3] includes it)"
    ) from None

MAX_CONNECTIONS = 80
CONNECT_TIMEOUT_SECONDS = 5
SEND_TIMEOUT_SECONDS = 60
KEY_VARIABLES = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
MISSING_KEY_HINT = f"No S3 key is set. Set {KEY_VARIABLES}, and AWS_ENDPOINT_URL unless it is AWS"
_KEY_HINT = f"Check {KEY_VARIABLES}, and that AWS_ENDPOINT_URL names the service that issued them"
_ENDPOINT_HINT = (
    "Check the internet connection and AWS_ENDPOINT_URL, such as https://s3.hf.co/MY_USERNAME"
)
# The first pattern that matches "STATUS CODE" applies. Any other failure is transient.
_ERRNO_AND_HINT_BY_PATTERN = {
    r"RequestTimeout|BadDigest|IncompleteBody|SHA256Mismatch|NoSuchUpload": (errno.EIO, ""),
    r"Quota|StorageFull|^507": (errno.EDQUOT, "Free some space in the account"),
    r"NoSuchKey": (errno.ENOENT, ""),
    r"TimeTooSkewed": (errno.EACCES, "Correct this machine's clock"),
    r"AuthorizationHeaderMalformed|Region|Redirect|^30": (
        errno.EINVAL,
        f"Set AWS_REGION to the bucket's region. {_KEY_HINT}",
    ),
    r"AccessDenied": (errno.EACCES, f"The key needs access to this bucket. {_KEY_HINT}"),
    r"AccessKey|Signature|Token|^40[13]": (errno.EACCES, _KEY_HINT),
    r"^404": (errno.ENOENT, "Create the bucket, or check its name and AWS_ENDPOINT_URL"),
    r"^412": (errno.EEXIST, ""),
    r"^(400|405|501)": (errno.EINVAL, _ENDPOINT_HINT),
    r"": (errno.EIO, "If this persists, check AWS_ENDPOINT_URL"),
}
_CONNECTION_ERRORS = (
    boto3.exceptions.Boto3Error,
    botocore.exceptions.BotoCoreError,
    botocore.parsers.ResponseParserError,
    s3transfer.exceptions.RetriesExceededError,
    s3transfer.exceptions.S3DownloadFailedError,
)
# Parsing the API's description takes most of the time that creating a client does.
_get_data_loader = functools.cache(botocore.loaders.create_loader)


class S3Client:
    """Holds the boto3 clients for the bucket `bucket_name`, which are anonymous without a key.

    Error messages omit the text of boto3 and of the service, since either may quote the key.
    """

    def __init__(self, bucket_name: str, is_anonymous: bool = False) -> None:
        self.bucket_name, self._has_connected = bucket_name, False
        try:
            session = botocore.session.Session()
            session.register_component("data_loader", _get_data_loader())
            # Outside EC2, each request to its metadata server would wait for a timeout.
            if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
                session.get_component("credential_provider").remove("iam-role")
            self.has_key = not is_anonymous and session.get_credentials() is not None
            region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
            config = botocore.config.Config(
                region_name=region or "us-east-1",
                signature_version=None if self.has_key else botocore.UNSIGNED,
                # Hugging Face's gateway can't parse the checksums that are sent by default.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
                retries={"mode": "standard"},
                connect_timeout=CONNECT_TIMEOUT_SECONDS,
                max_pool_connections=MAX_CONNECTIONS,
            )
            self.api = session.create_client("s3", config=config)
            # urllib3 applies the connect timeout while it sends a body, which a slow link blocks.
            upload_config = botocore.config.Config(connect_timeout=SEND_TIMEOUT_SECONDS)
            self.upload_api = session.create_client("s3", config=config.merge(upload_config))
        except (botocore.exceptions.BotoCoreError, ValueError) as error:
            raise StorageError(
                f"The S3 settings are incomplete or invalid ({type(error).__name__}).\nSet both "
                f"{KEY_VARIABLES}, or AWS_PROFILE. AWS_ENDPOINT_URL must begin with https://."
            ) from None
        self.endpoint_url = re.sub(r"//.*@", "//", self.api.meta.endpoint_url)

    def call_api(self, operation_name: str, key: str, **parameters: Any) -> Any:
        """Calls boto3's `operation_name` for the object `key`, and returns the response."""
        with self.translate_errors(key):
            api = self.upload_api if "Body" in parameters else self.api
            return getattr(api, operation_name)(Bucket=self.bucket_name, Key=key, **parameters)

    def list_pages(self, prefix: str, **parameters: str) -> Iterator[dict[str, Any]]:
        """Yields the pages of the listing of `prefix`, with the extra request `parameters`."""
        paginator = self.api.get_paginator("list_objects_v2")
        with self.translate_errors(prefix):
            for page in paginator.paginate(Bucket=self.bucket_name, Prefix=prefix, **parameters):
                if "IsTruncated" not in page:  # A web page would otherwise be an empty listing.
                    raise botocore.parsers.ResponseParserError
                self._has_connected = True
                yield page

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        """Returns bytes `start` to `stop` of the object `key`, or fewer if it is shorter."""
        with self.translate_errors(key):
            try:
                response = self.api.get_object(
                    Bucket=self.bucket_name, Key=key, Range=f"bytes={start}-{stop - 1}"
                )
            except botocore.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 416:
                    return b""
                raise
            return response["Body"].read()

    @contextlib.contextmanager
    def translate_errors(self, key: str) -> Iterator[None]:
        """Converts an error from a request for `key` into an `OSError` with a hint."""
        try:
            yield
        except botocore.exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            code = error.response.get("Error", {}).get("Code") or ""
            reason = " ".join(dict.fromkeys([str(status), code])).strip()
            error_code, hint = next(
                errno_and_hint
                for pattern, errno_and_hint in _ERRNO_AND_HINT_BY_PATTERN.items()
                if re.search(pattern, reason)
            )
            raise self._make_error(error_code, f"answered {reason}", hint, key) from None
        except _CONNECTION_ERRORS as error:
            # boto3 has retried, so an endpoint that has never answered is probably mistyped.
            error_code = errno.EIO if self._has_connected else errno.ENODEV
            summary = f"gave no valid response ({type(error).__name__})"
            is_key_suspect = type(error) is botocore.exceptions.HTTPClientError  # a bad header
            hint = _KEY_HINT if is_key_suspect else _ENDPOINT_HINT
            raise self._make_error(error_code, summary, hint, key) from None
        self._has_connected = True

    def _make_error(self, error_code: int, summary: str, hint: str, key: str) -> OSError:
        """Returns the `OSError` for the object `key`, with `summary` of the response and `hint`."""
        hint = MISSING_KEY_HINT if hint and not self.has_key else hint
        message = ". ".join(filter(None, (f"{self.endpoint_url} {summary}", hint)))
        return OSError(error_code, message, f"s3://{self.bucket_name}/{key}")
