"""Implements the public dataset functions, `prepare_dataset` and `list_files`."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tpukit import parallel
from tpukit.dataset import local_files
from tpukit.dataset.selection import join_path
from tpukit.dataset.stager import DatasetStager, select_source
from tpukit.errors import DatasetError, UsageError
from tpukit.storage.paths import PathOrUrl, is_bucket_url, resolve_local_path


def prepare_dataset(
    source: Any, bucket: str | None = None, *, force: bool = False, extract: bool = False
) -> Any:
    """Makes `source` readable by training, and returns the location to read from.

    For a remote worker, files are staged in a bucket. Otherwise, files on Google Drive are copied
    to local disk if they fit, as are `gs://` objects if TensorFlow is not installed, and other
    files stay in place. `s3://` objects are always copied. Unchanged files are never transferred
    twice. Hidden files are skipped unless `source` names them.

    Example:

    ```python
    path = tpukit.prepare_dataset("/content/drive/MyDrive/flowers")
    dataset = tf.data.TFRecordDataset(tf.io.gfile.glob(path + "/*.tfrec"))
    ```

    Args:
        source: A file, a directory or a glob pattern (local, `gs://` or `s3://`), a list of such
            paths, or a `tf.data.Dataset`.
        bucket: The staging bucket, as a name or `gs://name/prefix`. Defaults to `TPUKIT_BUCKET`,
            or else to a private bucket that tpukit finds or creates in your project.
        force: Whether to stage local files in a bucket even if training runs on this machine.
        extract: Whether `source` is a zip or tar archive to extract. All archives that a pattern
            matches are extracted into one directory. A list gives one directory per element.

    Returns:
        For a path or a pattern, the prepared path or pattern as a `str`, which is the output
        directory if `extract=True`. For a list, a list of prepared paths in the same order. For a
        `tf.data.Dataset`, a dataset with the same elements that reads the prepared files.

    Raises:
        UsageError: If `source` has an unsupported type, `source` or `bucket` is malformed, or
            `extract=True` and `source` is a directory or a dataset.
        DatasetError: If `source` is missing, empty, unreadable or a corrupt archive, changes while
            being read, or is a dataset whose file paths cannot be rewritten.
        StorageError: If a bucket cannot be read or written.
    """
    stager = DatasetStager(bucket, force)
    if isinstance(source, str | os.PathLike):
        return stager.prepare_archive(source) if extract else stager.prepare_source(source)
    if extract:
        if not isinstance(source, list | tuple):
            raise UsageError(
                f"extract=True takes the path of an archive, and got a {type(source).__name__}.\n"
                "Extract the archive first, and build the dataset from the returned directory."
            )
        return list(map(stager.prepare_archive, source))
    if (tf := sys.modules.get("tensorflow")) and isinstance(source, tf.data.Dataset):
        from tpukit.dataset import rewrite_tf_data

        return rewrite_tf_data.relocate_dataset(source, stager)
    if isinstance(source, list | tuple) or (hasattr(source, "tolist") and np.ndim(source)):
        return _prepare_source_list(list(source), stager)
    raise UsageError(
        "prepare_dataset takes a path, a list of paths or a tf.data.Dataset, "
        f"and got a {type(source).__name__}.\nData that is already in memory needs no preparation."
    )


def _prepare_source_list(sources: list[Any], stager: DatasetStager) -> list[str]:
    """Prepares `sources` with `stager`, and returns their locations in the same order.

    All local files share one copy, which preserves the names of their parent directories.
    """
    if not sources:
        raise DatasetError("The list of files is empty.\nCheck the pattern that produced it.")

    def resolve_local_file(source: PathOrUrl) -> Path | None:
        if is_bucket_url(source):
            return None
        path = resolve_local_path(source)
        return path if path.is_file() else None

    resolved_paths = list(parallel.map_adaptively(resolve_local_file, sources))
    paths = dict(zip(sources, resolved_paths, strict=True))
    locations = {source: stager.prepare_source(source) for source in paths if not paths[source]}
    if files := {source: path for source, path in paths.items() if path}:
        root = local_files.find_common_root(files.values())
        prepared_root = stager.prepare_files(list(files.values()), root)
        for source, path in files.items():
            locations[source] = join_path(prepared_root, str(path.relative_to(root)))
    return [locations[source] for source in sources]


def list_files(source: PathOrUrl) -> list[str]:
    """Lists the files that `source` selects, skipping hidden files unless `source` names them.

    Example:

    ```python
    path = tpukit.prepare_dataset("data")
    dataset = tf.data.TFRecordDataset(tpukit.list_files(path))
    ```

    Args:
        source: A file, a directory or a glob pattern, local or in a bucket. Directories are listed
            recursively, and `**` matches any number of directories.

    Returns:
        A sorted list of absolute paths or bucket URLs.

    Raises:
        UsageError: If `source` is not a valid path or bucket URL.
        DatasetError: If `source` selects no files, or a local directory cannot be read.
        StorageError: If the bucket cannot be read.
    """
    selection = select_source(source)
    return list(map(selection.get_path, selection.names))
