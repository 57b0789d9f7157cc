"""Reads and writes files on a local disk, Google Drive, Cloud Storage or S3."""

import os

from tpukit import environment
from tpukit.storage.local import LocalStorage
from tpukit.storage.paths import is_gcs_url, is_s3_url, resolve_local_path, split_bucket_url
from tpukit.storage.retry import RetryingStorage


def open_storage(location: str | os.PathLike[str]) -> RetryingStorage:
    """Returns a retrying storage for `location`, a user-provided path or bucket URL."""
    retry_seconds = environment.get_retry_seconds()
    if is_gcs_url(location):
        from tpukit.storage.gcs import GCSStorage

        return RetryingStorage(GCSStorage(*split_bucket_url(location)[1:]), retry_seconds)
    if is_s3_url(location):
        _, bucket_name, prefix = split_bucket_url(location)
        from tpukit.storage.s3 import S3Client, S3Storage

        return RetryingStorage(S3Storage(S3Client(bucket_name), prefix), retry_seconds)
    # By default, a stalled save then has 10 s of a spot VM's 30 s preemption notice left to fail
    # over to local disk.
    timeout_seconds = max(2, retry_seconds * 2 / 3)
    return RetryingStorage(
        LocalStorage(resolve_local_path(location), timeout_seconds), retry_seconds
    )
