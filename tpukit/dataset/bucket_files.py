"""Resolves a bucket URL to the objects that the URL selects."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, override

import google_crc32c

from tpukit import environment
from tpukit.dataset import local_files, range_reader
from tpukit.dataset.glob_patterns import is_glob_match, is_glob_pattern
from tpukit.dataset.range_reader import ReadRangeFn
from tpukit.dataset.selection import Selection, join_path, make_file_changed_error
from tpukit.errors import DatasetError, StorageError
from tpukit.storage import gcs
from tpukit.storage.gcs_objects import BucketClient, ObjectMetadata, fetch_missing_checksums
from tpukit.storage.paths import PathOrUrl, split_bucket_url


@dataclasses.dataclass(frozen=True, kw_only=True)
class ObjectSelection(Selection):
    """Holds the selected objects under `prefix` in `bucket`."""

    bucket: Any  # A `BucketClient` or an `S3BucketReader`.
    prefix: str  # Empty, or ends with a slash.
    listed_objects: dict[str, ObjectMetadata]

    @functools.cached_property
    def objects(self) -> dict[str, ObjectMetadata]:
        """Returns `listed_objects` with the checksums that the listing omitted."""
        with translate_read_errors(self.root):
            return fetch_missing_checksums(self.bucket, self.prefix, self.listed_objects)

    def validate_file_names(self) -> None:
        """Raises `DatasetError` if the name of an object can't be a path on local disk."""
        for name in (*self.names, *self.empty_directories):
            if {"", ".", ".."} & set(name.split("/")):
                raise DatasetError(
                    f"{self.root} contains {name!r}, which is not a valid file name. Rename it."
                )

    @override
    def get_size_bytes(self, name: str) -> int:
        return self.objects[name].size_bytes

    @override
    def get_fingerprints(self) -> dict[str, str]:
        return {
            name: f"{self.get_path(name)} {metadata.size_bytes} {metadata.content_id}"
            for name, metadata in self.objects.items()
        }

    @override
    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[tuple[ReadRangeFn, int]]:
        with self._open_unverified(name) as reader_and_size:
            yield reader_and_size
        self._verify_unchanged(name)

    @override
    def read_chunks(self, name: str, thread_count: int = 1) -> Iterator[bytes]:
        """Yields the object `name`, and verifies it without a further request where possible."""
        expected, checksum = self.objects[name], 0
        with self._open_unverified(name) as (read_range, size_bytes):
            for chunk in range_reader.read_chunks(read_range, size_bytes, thread_count):
                checksum = google_crc32c.extend(checksum, chunk)
                yield chunk
        if expected.crc32c is None:
            if size_bytes > range_reader.RANGE_BYTES:  # The ranges may be of two versions.
                self._verify_unchanged(name)
        elif not expected.is_gzip_encoded and checksum != expected.crc32c:
            raise make_file_changed_error(self.get_path(name))

    @contextlib.contextmanager
    def _open_unverified(self, name: str) -> Iterator[tuple[ReadRangeFn, int]]:
        """Yields a range read function for the object `name`, and the size of its contents."""

        def read_range(start: int, stop: int) -> bytes:
            with translate_read_errors(self.get_path(name)):
                data = self.bucket.read_range(self.prefix + name, start, stop)
            if len(data) != stop - start:
                raise make_file_changed_error(self.get_path(name))
            return data

        if not self.objects[name].is_gzip_encoded:
            yield read_range, self.objects[name].size_bytes
            return
        # A gzip-encoded object does not support range reads, so download the whole object first.
        with tempfile.TemporaryFile(dir=environment.get_cache_directory()) as file:
            with translate_read_errors(self.get_path(name)):
                self.bucket.download_decompressed(self.prefix + name, file)
            file.flush()
            yield lambda start, stop: os.pread(file.fileno(), stop - start, start), file.tell()

    def _verify_unchanged(self, name: str) -> None:
        """Raises `DatasetError` if the object `name` has been replaced since it was listed."""
        with translate_read_errors(self.get_path(name)):
            current_metadata = self.bucket.get_metadata(self.prefix + name)
        if current_metadata.content_id != self.objects[name].content_id:
            raise make_file_changed_error(self.get_path(name))


@contextlib.contextmanager
def translate_read_errors(source: PathOrUrl) -> Iterator[None]:
    """Converts an `OSError` from reading `source` to a `StorageError` with a hint."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Can't read {source}: {error.strerror or error}.\n"
            "Check the URL and your access to it, then run this again."
        ) from error


def select_objects(source: PathOrUrl) -> ObjectSelection:
    """Returns the objects that `source` selects as an object name, a prefix or a glob pattern.

    A name that exists is never interpreted as a pattern.
    """

    def make_selection(
        depth: int, objects: dict[str, ObjectMetadata], empty_directories: Sequence[str] = ()
    ) -> ObjectSelection:
        return ObjectSelection(
            join_path(f"{scheme}://{bucket_name}", "/".join(segments[:depth])).rstrip("/"),
            list(objects),
            "/".join(segments[depth:]),
            empty_directories,
            bucket=bucket,
            prefix="/".join([*segments[:depth], ""]),
            listed_objects=objects,
        )

    scheme, bucket_name, path = split_bucket_url(source)
    segments = path.split("/") if path else []
    last_index = max(0, len(segments) - 1)
    wildcard_indexes = (index for index, name in enumerate(segments) if is_glob_pattern(name))
    with translate_read_errors(source):
        bucket = open_bucket(scheme, bucket_name)
        # Try the whole path as a prefix, then split it before the first wildcard or object name.
        for depth in dict.fromkeys([len(segments), next(wildcard_indexes, last_index)]):
            try:
                objects, empty_directories = _list_matches(bucket, segments, depth)
            except PermissionError:  # Reading a single object does not require list permission.
                with contextlib.suppress(OSError):
                    if path:
                        return make_selection(last_index, {segments[-1]: bucket.get_metadata(path)})
                raise
            if objects:
                return make_selection(depth, objects, empty_directories)
    command = "aws s3 ls" if scheme == "s3" else "gcloud storage ls"
    raise DatasetError(f"{source} contains no files.\nCheck the URL with: {command}")


def _list_matches(
    bucket: Any, segments: list[str], depth: int
) -> tuple[dict[str, ObjectMetadata], list[str]]:
    """Returns the objects and the empty directories in `bucket` that the path `segments` selects.

    The first `depth` segments are a literal prefix, to which the returned names are relative.
    """
    prefix, pattern = "/".join([*segments[:depth], ""]), "/".join(segments[depth:])
    name_prefix = "" if is_glob_pattern(pattern) else pattern
    listing = {name_prefix + name: item for name, item in bucket.list_objects(prefix + name_prefix)}
    is_object_name = pattern and pattern in listing
    names = [pattern] if is_object_name else _filter_matching_names(listing, segments[depth:])
    directory_markers = (name[:-1] for name in listing if name.endswith("/"))
    directories = _filter_matching_names(directory_markers, segments[depth:])
    empty_directories = local_files.find_empty_directories(directories, names)
    return {name: listing[name] for name in names}, empty_directories


def open_bucket(scheme: str, bucket_name: str) -> Any:
    """Returns a client that reads the bucket `bucket_name` of the service that `scheme` names."""
    if scheme == "gs":
        return BucketClient(bucket_name, gcs.get_read_credentials())
    from tpukit.storage.s3_objects import S3BucketReader

    return S3BucketReader(bucket_name)


def _filter_matching_names(names: Iterable[str], pattern_segments: list[str]) -> list[str]:
    """Returns the sorted `names` that match `pattern_segments`, without directory markers."""
    file_names = (name for name in names if name and not name.endswith("/"))
    return sorted(name for name in file_names if is_glob_match(name.split("/"), pattern_segments))
