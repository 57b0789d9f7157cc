"""Checks that remote workers can read the training data, and explains their read errors."""

import contextlib
import os
import re
from collections.abc import Iterator

from tpukit.compat import runtime
from tpukit.errors import DatasetError, StorageError
from tpukit.storage.paths import split_gcs_url

_LOCAL_SCHEME_PATTERN = re.compile(
    r"File system scheme '\[local\]' not implemented \(file: '(.*?)'\)"
)
_MISSING_FILE_PATTERN = re.compile(
    r"(?:^|[:}] +)([^\s{][^\n;{}]*); No such file or directory", re.MULTILINE
)


def verify_workers_can_read(url: str) -> None:
    """Reads one byte of `url` on a worker of each remote job, or raises `StorageError`."""
    if not (remote_jobs := runtime.get_remote_jobs()):
        return
    import tensorflow as tf

    from tpukit.compat.tf import remote
    from tpukit.storage.gcs_buckets import format_grant_command

    try:
        for job_name, tasks in remote_jobs.items():
            with tf.device(f"/job:{job_name}/replica:0/task:{min(tasks)}/device:CPU:0"):
                first_byte = tf.data.FixedLengthRecordDataset(url, 1, buffer_size=1).take(1)
                first_byte.reduce(b"", lambda _, byte: byte).numpy()
                remote.wait_for_remote_ops()
    except tf.errors.OpError as error:
        remote.clear_error()
        if isinstance(error, tf.errors.PermissionDeniedError | tf.errors.UnauthenticatedError):
            raise StorageError(
                f"The worker has no permission to read {url}: it authenticates with its own "
                "service account, not with your credentials.\n"
                f"To grant access, run: {format_grant_command(split_gcs_url(url)[0])}"
            ) from error
        raise StorageError(
            f"The worker can't read {url}: {error.message[:300]}\n"
            "Check that the worker is running and can reach Cloud Storage, then run this again."
        ) from error


@contextlib.contextmanager
def translate_unstaged_file_errors() -> Iterator[None]:
    """Converts a worker's error about a local file into a `DatasetError` that gives the fix."""
    try:
        yield
    except Exception as error:
        if dataset_error := make_unstaged_file_error(error):
            from tpukit.compat.tf import remote

            remote.clear_error()
            raise dataset_error from error
        raise


def make_unstaged_file_error(error: BaseException) -> DatasetError | None:
    """Returns a `DatasetError` if `error` was caused by an unstaged local file, or else None."""
    if not runtime.get_worker_addresses() or "tensorflow" not in type(error).__module__:
        return None
    existing_paths = filter(os.path.exists, _MISSING_FILE_PATTERN.findall(str(error)))
    for path in (*_LOCAL_SCHEME_PATTERN.findall(str(error)), *existing_paths):
        directory = os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path))
        return DatasetError(
            f"The remote worker can't read {path}, which is on this machine.\n"
            "Nothing was uploaded. Add this line before fit:\n"
            "  data = tpukit.prepare_dataset(data)\n"
            "Or stage the directory, and build the dataset from the returned path:\n"
            f"  path = tpukit.prepare_dataset({directory!r})"
        )
    return None
