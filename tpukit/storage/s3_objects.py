"""Reads the objects of a dataset in an S3 bucket, with the interface of `BucketClient`."""

from collections.abc import Iterator

from tpukit.storage.gcs_objects import ObjectMetadata
from tpukit.storage.retry import call_with_retries
from tpukit.storage.s3_client import S3Client


class S3BucketReader:
    """Reads the bucket `name`, retrying transient failures before raising an `OSError`."""

    def __init__(self, name: str) -> None:
        self._client = S3Client(name)

    def list_objects(self, prefix: str) -> Iterator[tuple[str, ObjectMetadata]]:
        """Yields the relative name and the metadata of each object under `prefix`."""
        for page in call_with_retries(lambda: list(self._client.list_pages(prefix))):
            for entry in page.get("Contents", []):
                yield entry["Key"][len(prefix) :], _make_metadata(entry["Size"], entry["ETag"])

    def get_metadata(self, name: str) -> ObjectMetadata:
        """Returns the metadata of the object `name`, which needs no list permission."""
        response = call_with_retries(lambda: self._client.call_api("head_object", name))
        return _make_metadata(response["ContentLength"], response["ETag"])

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        """Returns bytes `start` to `stop` of the object `name`."""
        return call_with_retries(lambda: self._client.read_range(name, start, stop))


def _make_metadata(size_bytes: int, etag: str) -> ObjectMetadata:
    return ObjectMetadata(size_bytes, None, None, "", is_gzip_encoded=False, etag=etag.strip('"'))
