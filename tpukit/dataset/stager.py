"""Decides whether a dataset is read in place, copied to local disk or staged in a bucket."""

import contextlib
import os
from importlib.util import find_spec
from pathlib import Path

from tpukit import environment
from tpukit.compat import runtime
from tpukit.dataset import download, extract, kaggle, local_cache, local_files
from tpukit.dataset.glob_patterns import is_glob_pattern
from tpukit.dataset.local_files import FileSelection
from tpukit.dataset.selection import Selection, join_path
from tpukit.errors import DatasetError, StorageError
from tpukit.remote import data_access
from tpukit.storage.paths import (
    PathOrUrl,
    is_bucket_url,
    normalize_bucket_url,
    resolve_local_path,
    split_bucket_url,
    split_gcs_url,
)


def _is_on_drive(path: Path) -> bool:
    """Returns whether `path` is on Drive. A Kaggle input is not, whatever its directory names."""
    return bool(environment.find_drive_root(path)) and not kaggle.split_input_path(path)


def select_source(source: PathOrUrl, first_only: bool = False) -> Selection:
    """Returns the bucket objects or the local files that `source` selects.

    `first_only` stops after one local file.
    """
    if not is_bucket_url(source):
        return local_files.select_path(resolve_local_path(source), first_only)
    from tpukit.dataset import bucket_files

    return bucket_files.select_objects(source)


class DatasetStager:
    """Makes data readable by training.

    Attributes:
        should_stage: Whether local files are staged in `bucket`, because training runs on a remote
            worker or because of `force`. Otherwise only files on Drive are copied, to local disk.
    """

    def __init__(self, bucket: str | None, force: bool) -> None:
        bucket = os.environ.get("TPUKIT_BUCKET") or None if bucket is None else bucket
        self._bucket_url = None if bucket is None else normalize_bucket_url(bucket)
        self._force = force
        is_remote = bool(runtime.get_worker_addresses() or environment.get_remote_tpu_address())
        self.should_stage = force or is_remote

    def prepare_source(self, source: PathOrUrl) -> str:
        """Prepares the local path or bucket URL `source`, and returns its location."""
        if is_bucket_url(source):
            return self._prepare_url(source)
        path = resolve_local_path(source)
        # Data that is not copied may be very large, and one file shows that the path is valid.
        is_sample = bool(kaggle.split_input_path(path)) or not (
            self.should_stage or _is_on_drive(path)
        )
        selection = local_files.select_path(path, first_only=is_sample)
        if not (root := self._find_readable_root(selection)):
            root = self._copy_selection(local_files.select_path(path) if is_sample else selection)
        if root == selection.root and is_glob_pattern(root) and not path.is_file():
            root = local_cache.create_glob_safe_symlink(Path(root))
        return join_path(root, selection.relative_pattern)

    def prepare_archive(self, source: PathOrUrl) -> str:
        """Extracts the archives that `source` matches, and returns the prepared directory."""
        # `extract_archives` rejects a directory, so its files need not be listed.
        is_directory = not is_bucket_url(source) and resolve_local_path(source).is_dir()
        archives = select_source(source, first_only=is_directory)
        return self._prepare_local_copy(extract.extract_archives(archives))

    def _prepare_local_copy(self, directory: str) -> str:
        """Returns `directory`, which is in the local cache, or the URL of its staged copy."""
        if not self.should_stage:
            return directory
        # The copy holds only what was selected or extracted, so its hidden files are data.
        return self._copy_selection(local_files.select_path(Path(directory), include_hidden=True))

    def prepare_files(self, paths: list[Path], root: Path) -> str:
        """Prepares the files at `paths`, and returns the location that replaces `root` for them."""
        selection = local_files.select_files(paths, root)
        return self._find_readable_root(selection) or self._copy_selection(selection)

    def _find_readable_root(self, selection: FileSelection) -> str | None:
        """Returns where training can read `selection` without a new copy, or `None`."""
        if not self.should_stage:
            return None if _is_on_drive(Path(selection.root)) else selection.root
        if not self._force and (url := kaggle.find_hosted_url(Path(selection.root))):
            with contextlib.suppress(StorageError):  # A worker has no access to a private input.
                data_access.verify_workers_can_read(join_path(url, selection.names[0]))
                return url
        return None

    def _copy_selection(self, selection: FileSelection) -> str:
        """Copies `selection` to local disk or to a bucket, and returns the location to read."""
        if not self.should_stage:
            return download.cache_selection(selection) or selection.root
        from tpukit.dataset.upload import stage_selection
        from tpukit.storage import gcs_buckets

        if self._bucket_url is None:
            self._bucket_url = gcs_buckets.find_or_create_bucket(gcs_buckets.get_tpu_region())
        url = stage_selection(selection, *split_gcs_url(self._bucket_url))
        nonempty_name = next(filter(selection.get_size_bytes, selection.names), selection.names[0])
        data_access.verify_workers_can_read(join_path(url, nonempty_name))
        return url

    def _prepare_url(self, url: PathOrUrl) -> str:
        """Prepares the object, prefix or glob pattern at `url`, and returns its location."""
        scheme = split_bucket_url(url)[0]
        normalized_url = f"{scheme}://" + os.fspath(url).removeprefix(f"{scheme}:").lstrip("/")
        if scheme == "gs" and (self.should_stage or find_spec("tensorflow")):
            return normalized_url  # TensorFlow reads gs:// URLs, here or on the worker.
        from tpukit.dataset import bucket_files

        selection = bucket_files.select_objects(url)
        selection.validate_file_names()
        if root := download.cache_selection(selection):
            return join_path(self._prepare_local_copy(root), selection.relative_pattern)
        if scheme == "s3":
            raise DatasetError(
                f"{normalized_url} doesn't fit on local disk, and training can't read it in place."
                "\nSelect fewer files, or set TPUKIT_CACHE_DIR to a directory on a larger disk."
            )
        return normalized_url
