"""Transfers many objects in one bucket through gcsfs.

Only the gcsfs calls that take one exact name are used. The other calls interpret `[` as a glob
pattern and cache listings.
"""

import base64
import contextlib
import json
import os
import secrets
import ssl
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import aiohttp
import fsspec.asyn
import google.auth.exceptions
import requests
from gcsfs.retry import HttpError
from google.auth.credentials import AnonymousCredentials

from tpukit import parallel
from tpukit.compat.gcsfs import NoRetryGCSFileSystem
from tpukit.storage import gcs, gcs_errors
from tpukit.storage.gcs_buckets import MANAGED_BUCKET_NAME_PATTERN
from tpukit.storage.retry import call_with_retries

MAX_COMPOSE_PARTS = 32
MAX_NAME_BYTES = 1024
MAX_CONNECTIONS = 100  # The size of aiohttp's connection pool.
READ_TIMEOUT_SECONDS = 60
MAX_COPIED_BODY_BYTES = 512 << 10
SHA256_METADATA_KEY = "tpukit-sha256"
OBJECT_FIELDS = "name,size,crc32c,metadata,customTime,contentEncoding"


class ObjectMetadata(NamedTuple):
    """Holds the metadata that Cloud Storage reports for one object."""

    size_bytes: int
    crc32c: int | None  # Listings omit the checksum under customer-managed encryption keys.
    sha256: str | None  # Set only on objects that tpukit staged.
    last_used_time: str  # When tpukit last returned the object's URL; expiry counts from then.
    # If true, downloads are decompressed, but the size and checksum are of the compressed bytes.
    is_gzip_encoded: bool
    etag: str = ""  # Set only by S3, which has no CRC32C.

    @property
    def content_id(self) -> int | str | None:
        """Returns a value that changes with the contents of the object."""
        return self.etag or self.crc32c

    @classmethod
    def from_resource(cls, resource: dict[str, Any]) -> "ObjectMetadata":
        """Parses `resource`, an object resource of the JSON API."""
        return cls(
            int(resource["size"]),
            int.from_bytes(base64.b64decode(resource["crc32c"])) if "crc32c" in resource else None,
            resource.get("metadata", {}).get(SHA256_METADATA_KEY),
            sys.intern(resource.get("customTime", "")),
            resource.get("contentEncoding") == "gzip",
        )


def format_timestamp(timestamp: datetime | None = None) -> str:
    """Returns `timestamp`, by default the current time, in the API's RFC 3339 format."""
    return (timestamp or datetime.now(UTC)).strftime("%Y-%m-%dT%H:%M:%SZ")


def _make_staging_metadata(sha256: str) -> dict[str, Any]:
    return {"metadata": {SHA256_METADATA_KEY: sha256}, "customTime": format_timestamp()}


def _encode_multipart_body(metadata: dict[str, Any], data: bytes) -> aiohttp.Payload:
    """Returns the request body that uploads `data` as an object with `metadata`."""
    if len(data) > MAX_COPIED_BODY_BYTES:
        writer = aiohttp.MultipartWriter("related")
        writer.append_json(metadata)
        writer.append(data)
        return writer
    # `MultipartWriter` doesn't copy `data`, but makes a small upload a third slower.
    boundary = secrets.token_hex()
    head = (
        f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{json.dumps(metadata)}\r\n"
        f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
    )
    body = b"".join([head.encode(), data, f"\r\n--{boundary}--".encode()])
    return aiohttp.BytesPayload(body, content_type=f"multipart/related; boundary={boundary}")


def _get_session_options() -> dict[str, Any]:
    """Returns aiohttp options with the proxy and CA certificates that Google's client would use."""
    endpoint = os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com"
    settings = requests.Session().merge_environment_settings(endpoint, {}, None, None, None)
    ca_file = requests.certs.where() if settings["verify"] is True else settings["verify"]
    ssl_context = (
        ssl.create_default_context(cafile=ca_file) if endpoint.startswith("https:") else True
    )
    proxy = requests.utils.select_proxy(endpoint, settings["proxies"])
    return {
        "connector": aiohttp.TCPConnector(ssl=ssl_context, loop=fsspec.asyn.get_loop()),
        "proxy": proxy and requests.utils.prepend_scheme_if_needed(proxy, "http"),
    }


class BucketClient:
    """Accesses the bucket `name`, retrying transient failures before raising an `OSError`."""

    def __init__(self, name: str, credentials: Any = None) -> None:
        self.name, self._credentials = name, credentials or gcs.get_credentials_and_project()[0]
        self._is_anonymous = isinstance(self._credentials, AnonymousCredentials)
        self._filesystem = NoRetryGCSFileSystem(
            token="anon" if self._is_anonymous else self._credentials,
            requests_timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=READ_TIMEOUT_SECONDS),
            session_kwargs=_get_session_options(),
        )

    def list_objects(self, prefix: str) -> Iterator[tuple[str, ObjectMetadata]]:
        """Yields the relative name and the metadata of each object under `prefix`."""
        for page in self._iter_listing_pages(prefix):
            for resource in page.get("items", []):
                yield resource["name"][len(prefix) :], ObjectMetadata.from_resource(resource)

    def list_prefixes(self, prefix: str) -> Iterator[str]:
        """Yields the directory prefixes that start with `prefix`, up to the next slash."""
        for page in self._iter_listing_pages(prefix, delimiter="/"):
            yield from page.get("prefixes", [])

    def get_metadata(self, name: str) -> ObjectMetadata:
        """Returns the metadata of the object `name`.

        Unlike a listing, this request needs no list permission and always returns the checksum.
        """
        return ObjectMetadata.from_resource(
            self._call_api("GET", "b/{}/o/{}", name, fields=OBJECT_FIELDS)
        )

    def create_object(self, name: str, data: bytes, sha256: str) -> None:
        """Creates the object `name` from `data`, tagged with `sha256`, unless it already exists.

        gcsfs's `pipe_file` would hold three copies of `data`, and drop a trailing carriage return.
        """

        def upload_data(_: str) -> None:
            body = _encode_multipart_body(_make_staging_metadata(sha256) | {"name": name}, data)
            self._filesystem.call(
                "POST", url, data=body, uploadType="multipart", ifGenerationMatch="0"
            )

        url = self._filesystem.base.replace("/storage/v1/", f"/upload/storage/v1/b/{self.name}/o")
        with contextlib.suppress(FileExistsError):
            self._run_with_retries(name, upload_data)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Returns bytes `start` to `stop` of the object `name`, which must not be gzip-encoded."""
        return self._run_with_retries(
            name, lambda path: self._filesystem.cat_file(path, start, stop)
        )

    def download_decompressed(self, name: str, file: Any) -> None:
        """Decompresses the gzip-encoded object `name` into `file`.

        Google's client is used because it verifies the checksum and streams the data.
        """

        def download_object(_: str) -> None:
            file.seek(0)
            file.truncate()
            blob = gcs.create_client(self._credentials).bucket(self.name).blob(name)
            blob.download_to_file(file, checksum="crc32c", retry=None)

        self._run_with_retries(name, download_object)

    def compose_objects(self, name: str, parts: Any, sha256: str) -> None:
        """Concatenates the objects `parts` into the object `name`, unless it already exists.

        The operation is server-side, so a single part is copied without transferring data.
        """
        with contextlib.suppress(FileExistsError):
            self._send_compose_request(name, parts, sha256, ifGenerationMatch="0")

    def _send_compose_request(
        self, name: str, parts: Any, sha256: str, **preconditions: str
    ) -> None:
        """Writes `parts` as `name`. gcsfs's `merge` takes neither `sha256` nor `preconditions`."""
        body = {
            "sourceObjects": [{"name": part} for part in parts],
            "destination": _make_staging_metadata(sha256),
        }
        self._call_api("POST", "b/{}/o/{}/compose", name, json=body, **preconditions)

    def renew_expiry(self, name: str, sha256: str) -> None:
        """Sets the custom time of the object `name`, which has `sha256`, to postpone its expiry."""
        try:
            self._call_api("PATCH", "b/{}/o/{}", name, json={"customTime": format_timestamp()})
        except PermissionError:
            # PATCH needs the scope full_control, but a rewrite doesn't. Only a managed bucket has
            # an expiry rule, and another may bill for the replaced object.
            if MANAGED_BUCKET_NAME_PATTERN.fullmatch(self.name):
                self._send_compose_request(name, [name], sha256)

    def delete_object(self, name: str) -> None:
        """Deletes the object `name`, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            self._run_with_retries(name, self._filesystem.rm_file)

    def delete_objects(self, names: Iterable[str]) -> None:
        """Deletes those of the objects `names` that exist, concurrently."""
        parallel.run_in_threads(self.delete_object, names, MAX_CONNECTIONS)

    def _iter_listing_pages(self, prefix: str, **query: str) -> Iterator[dict[str, Any]]:
        """Yields the listing of `prefix` one page at a time, with extra `query` parameters.

        gcsfs's `find` would hold every field of every object in memory.
        """
        query |= {"prefix": prefix, "fields": f"nextPageToken,prefixes,items({OBJECT_FIELDS})"}
        while True:
            yield (page := self._call_api("GET", "b/{}/o", "", **query))
            if "nextPageToken" not in page:
                return
            query["pageToken"] = page["nextPageToken"]

    def _call_api(self, method: str, route: str, name: str, **kwargs: Any) -> Any:
        """Sends a `method` request to `route` for the object `name`, and returns the JSON body."""
        return self._run_with_retries(
            name,
            lambda _: self._filesystem.call(
                method, route, self.name, name, json_out=True, **kwargs
            ),
        )

    def _run_with_retries[T](self, name: str, operation: Callable[[str], T]) -> T:
        """Calls `operation` with the gcsfs path of the object `name`, retrying transient errors."""
        url = f"gs://{self.name}/{name}".rstrip("/")

        @gcs_errors.translate_gcs_errors(url)
        def attempt_operation() -> T:
            try:
                return operation(f"{self.name}/{name}")
            except Exception as error:
                raise self._translate_error(error, url) from None

        return call_with_retries(attempt_operation)

    def _translate_error(self, error: Exception, url: str) -> BaseException:
        """Returns the exception to raise for the gcsfs `error` from a request to `url`.

        gcsfs raises a different exception class for nearly every HTTP status.
        """
        if isinstance(error.__cause__, google.auth.exceptions.RefreshError):
            return error.__cause__
        first_line, _, reason = str(error).partition("\n")
        match error:
            case HttpError(code=status, message=reason):
                if status == 401:
                    self._credentials.token = None  # Makes the next attempt refresh the token.
                return gcs_errors.make_http_error(status, reason, url, not self._is_anonymous)
            case FileNotFoundError():
                return gcs_errors.make_http_error(404, "", url)
            case FileExistsError():
                return gcs_errors.make_http_error(412, "", url)
            case OSError() if first_line.startswith("Forbidden"):
                return gcs_errors.make_http_error(403, reason, url)
            case ValueError() if first_line.startswith("Bad Request"):
                return gcs_errors.make_http_error(400, reason, url)
            case aiohttp.ClientError() | TimeoutError():
                return gcs_errors.make_connection_error(error, url)
        return error


def fetch_missing_checksums(
    bucket: BucketClient, prefix: str, objects: dict[str, ObjectMetadata]
) -> dict[str, ObjectMetadata]:
    """Returns `objects`, under `prefix` in `bucket`, with the checksums that a listing omitted."""
    names = [name for name, metadata in objects.items() if metadata.content_id is None]
    fetched_metadata = parallel.map_in_threads(
        bucket.get_metadata, (prefix + name for name in names), MAX_CONNECTIONS
    )
    return objects | dict(zip(names, fetched_metadata, strict=True))
