"""Uploads local files to a bucket as an immutable, verified copy."""

import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import google_crc32c

from tpukit import parallel
from tpukit.console import format_size, log_info, log_warning, make_progress_bar
from tpukit.dataset import copy_registry, hash_cache
from tpukit.dataset.local_files import FileSelection, get_parent_directories
from tpukit.dataset.selection import make_file_changed_error
from tpukit.errors import DatasetError, StorageError
from tpukit.storage import gcs_objects
from tpukit.storage.gcs_buckets import DATASETS_PREFIX, EXPIRY_DAYS
from tpukit.storage.gcs_objects import BucketClient, ObjectMetadata, fetch_missing_checksums

PARTS_SUFFIX = ".parts"
RENEW_AFTER = timedelta(days=7)
MAX_UPLOAD_ATTEMPTS = 3
EMPTY_SHA256 = hashlib.sha256().hexdigest()

# The product of each size and its thread count bounds the memory usage.
PART_BYTES, PART_THREAD_COUNT = 4 << 20, 44
SMALL_FILE_BYTES, SMALL_FILE_THREAD_COUNT = 512 << 10, gcs_objects.MAX_CONNECTIONS


class UploadItem(NamedTuple):
    """Describes a file to upload."""

    name: str
    size_bytes: int
    sha256: str
    crc32c: int

    @property
    def part_offsets(self) -> range:
        """Returns the offset of each part of a multipart upload of this file."""
        return range(0, self.size_bytes, PART_BYTES)

    def is_stored_as(self, metadata: ObjectMetadata | None) -> bool:
        """Returns whether `metadata` has the size, CRC32C and SHA-256 of this file."""
        return metadata is not None and metadata[:3] == (self.size_bytes, self.crc32c, self.sha256)


def stage_selection(selection: FileSelection, bucket_name: str, prefix: str) -> str:
    """Stages `selection` under `prefix` in `bucket_name`, and returns the verified copy's URL.

    Only the files that the bucket lacks are uploaded.
    """
    base_prefix = "/".join(filter(None, (prefix, DATASETS_PREFIX, selection.label)))
    # The version suffix and the slash that follows take 22 bytes.
    _validate_object_names(selection, gcs_objects.MAX_NAME_BYTES - len(base_prefix.encode()) - 22)
    total_bytes = sum(map(selection.get_size_bytes, selection.names))
    try:
        bucket = BucketClient(bucket_name)
        list_versions = functools.cache(lambda: list(bucket.list_prefixes(f"{base_prefix}-")))
        with make_progress_bar(f"Checking {selection.label}", total_bytes) as progress_bar:
            digests = hash_cache.load_cached_digests(selection)
            if uncached_names := [name for name in selection.names if name not in digests]:
                list_versions()  # Fail on an unusable bucket before the slow hashing step.
                progress_bar.update(sum(map(selection.get_size_bytes, digests)))
                digests |= hash_cache.compute_digests(
                    selection, uncached_names, progress_bar.update
                )
            items = [
                UploadItem(name, selection.get_size_bytes(name), *digests[name])
                for name in selection.names
            ]
            version_prefix = f"{base_prefix}-{_hash_contents(items, selection.empty_directories)}"
            items += (
                UploadItem(f"{name}/", 0, EMPTY_SHA256, 0) for name in selection.empty_directories
            )
            progress_bar.reset()
            progress_bar.set_description(f"Staging {selection.label}")
            uploader = _DatasetUploader(selection, bucket, version_prefix, progress_bar)
            uploader.upload_and_verify(items, list_versions)
    except OSError as error:
        hint = "Run this again: files that were already uploaded are skipped."
        if isinstance(error, FileNotFoundError):
            hint = f"Check its name, or create it: gcloud storage buckets create gs://{bucket_name}"
        raise StorageError(
            f"Can't stage to gs://{bucket_name}: {error.strerror or error}.\n{hint}"
        ) from error
    url = f"gs://{bucket_name}/{version_prefix}"
    sent_sizes = uploader.uploaded_sizes_bytes
    summary = f"{format_size(sum(sent_sizes))} sent" if sent_sizes else "nothing to send"
    log_info(f"Staged {len(digests):,} files ({format_size(total_bytes)}, {summary}) at {url}")
    checksums = {name: digests[name].crc32c for name in selection.names}
    return copy_registry.register_copy(url, selection.root, checksums)


def _hash_contents(files: list[UploadItem], empty_directories: Sequence[str]) -> str:
    """Returns a hash that changes with the names or contents of `files` or `empty_directories`."""
    entries = [f"{file.name}\0{file.sha256}" for file in files]
    entries += (f"{name}/\0" for name in empty_directories)
    return hashlib.sha256(os.fsencode("".join(entries))).hexdigest()[:20]


def _validate_object_names(selection: FileSelection, max_name_bytes: int) -> None:
    """Requires every name in `selection` to be single-line UTF-8 of at most `max_name_bytes`."""
    for name in (*selection.names, *selection.empty_directories):
        encoded_name = os.fsencode(name)
        if (
            len(encoded_name) > max_name_bytes
            or encoded_name.decode(errors="ignore") != name
            or (b"\n" in encoded_name or b"\r" in encoded_name)
        ):
            raise DatasetError(
                f"{name!r} in {selection.root} is not a valid Cloud Storage object name.\n"
                "Rename it: a name must be UTF-8, on one line, and here at most "
                f"{max_name_bytes} bytes long."
            )


class _DatasetUploader:
    """Uploads `selection` to `prefix` in `bucket`, and records the size of each upload."""

    def __init__(
        self, selection: FileSelection, bucket: BucketClient, prefix: str, progress_bar: Any
    ) -> None:
        self.selection, self.bucket, self.progress_bar = selection, bucket, progress_bar
        self.prefix, self.parts_prefix = f"{prefix}/", f"{prefix}{PARTS_SUFFIX}/"
        self.uploaded_sizes_bytes: list[int] = []

    def upload_and_verify(
        self, items: list[UploadItem], list_versions: Callable[[], list[str]]
    ) -> None:
        """Uploads `items`, reusing identical objects under the prefixes from `list_versions`.

        Each attempt lists the copy to verify it, then replaces missing or mismatched objects.
        """
        for attempt in range(MAX_UPLOAD_ATTEMPTS + 1):
            objects, parts = self._list_objects_and_parts()
            missing_items = [
                item for item in items if not item.is_stored_as(objects.get(item.name))
            ]
            missing_bytes = sum(item.size_bytes for item in missing_items)
            self.progress_bar.update(self.progress_bar.total - missing_bytes - self.progress_bar.n)
            if not missing_items:
                break
            self.bucket.delete_objects(
                self.prefix + item.name for item in missing_items if item.name in objects
            )
            if attempt == MAX_UPLOAD_ATTEMPTS:
                raise DatasetError(
                    f"{missing_items[0].name} failed its checksum after "
                    f"{MAX_UPLOAD_ATTEMPTS} uploads.\n"
                    "Check that nothing is writing to it, then run this again."
                )
            for version in list_versions() if attempt == 0 else []:
                if version != self.prefix and not version.endswith(f"{PARTS_SUFFIX}/"):
                    missing_items = self._copy_from_previous_version(missing_items, version)
            self._upload_items(missing_items, parts)
        self.bucket.delete_objects(self.parts_prefix + name for name in parts)
        self._reject_foreign_objects(set(objects), {item.name for item in items})
        self._extend_expiration(objects)

    def _list_objects_and_parts(
        self,
    ) -> tuple[dict[str, ObjectMetadata], dict[str, ObjectMetadata]]:
        """Returns the objects under `prefix` and under `parts_prefix`, from a single listing."""
        objects_by_suffix: dict[str, dict[str, ObjectMetadata]] = {"": {}, PARTS_SUFFIX: {}}
        for path, metadata in self.bucket.list_objects(self.prefix[:-1]):
            suffix, _, name = path.partition("/")
            objects_by_suffix.get(suffix, {})[name] = metadata
        return (
            fetch_missing_checksums(self.bucket, self.prefix, objects_by_suffix[""]),
            fetch_missing_checksums(
                self.bucket, self.parts_prefix, objects_by_suffix[PARTS_SUFFIX]
            ),
        )

    def _copy_from_previous_version(
        self, items: list[UploadItem], version_prefix: str
    ) -> list[UploadItem]:
        """Copies `items` server-side from `version_prefix`, and returns the items not copied."""

        def try_copy_item(item: UploadItem) -> bool:
            name = names_by_hash.get(item.sha256, "")
            if item.is_stored_as(objects.get(name)):
                with contextlib.suppress(FileNotFoundError):  # The source may have just expired.
                    self._compose_object([version_prefix + name], item)
                    self.progress_bar.update(item.size_bytes)
                    return True
            return False

        required_hashes = {item.sha256 for item in items}
        listing = self.bucket.list_objects(version_prefix) if items else ()
        objects = {
            name: metadata for name, metadata in listing if metadata.sha256 in required_hashes
        }
        objects = fetch_missing_checksums(self.bucket, version_prefix, objects)
        names_by_hash = {metadata.sha256: name for name, metadata in objects.items()}
        copy_results = parallel.map_in_threads(try_copy_item, items, SMALL_FILE_THREAD_COUNT)
        return [item for item, is_copied in zip(items, copy_results, strict=True) if not is_copied]

    def _upload_items(
        self, items: list[UploadItem], existing_parts: dict[str, ObjectMetadata]
    ) -> None:
        """Uploads `items`, in parts if over `PART_BYTES`, and reuses valid `existing_parts`."""

        def upload_part(item: UploadItem, offset: int = 0) -> None:
            data = b""
            if item.size_bytes:  # An empty item may be the marker of a directory.
                with self.selection.open(item.name) as (read_range, size_bytes):
                    data = read_range(offset, min(offset + PART_BYTES, size_bytes))
            if item.size_bytes <= PART_BYTES:
                name = self.prefix + item.name
                if google_crc32c.value(data) != item.crc32c:
                    raise make_file_changed_error(self.selection.get_path(item.name))
            else:
                name = f"{self.parts_prefix}{item.sha256}-{offset}"
                if part := existing_parts.get(name.removeprefix(self.parts_prefix)):
                    if (part.size_bytes, part.crc32c) == (len(data), google_crc32c.value(data)):
                        self.progress_bar.update(len(data))
                        return
                    self.bucket.delete_object(name)
            self.bucket.create_object(name, data, item.sha256)
            self.uploaded_sizes_bytes.append(len(data))
            self.progress_bar.update(len(data))

        def compose_parts(item: UploadItem) -> None:
            part_names = [
                f"{self.parts_prefix}{item.sha256}-{offset}" for offset in item.part_offsets
            ]
            # A concurrent process may have composed this file and deleted the parts.
            with contextlib.suppress(FileNotFoundError):
                self._compose_object(part_names, item)

        small_items = (item for item in items if item.size_bytes <= SMALL_FILE_BYTES)
        parallel.run_in_threads(upload_part, small_items, SMALL_FILE_THREAD_COUNT)
        large_items = (item for item in items if item.size_bytes > SMALL_FILE_BYTES)
        parts = ((item, offset) for item in large_items for offset in item.part_offsets)
        parallel.run_in_threads(lambda part: upload_part(*part), parts, PART_THREAD_COUNT)
        parallel.run_in_threads(
            compose_parts, (item for item in items if item.size_bytes > PART_BYTES)
        )

    def _compose_object(self, part_names: Sequence[str], item: UploadItem) -> None:
        """Concatenates `part_names` server-side into the object for `item`.

        More than `MAX_COMPOSE_PARTS` parts are composed through intermediate objects.
        """

        def compose_intermediate_object(group: Sequence[str]) -> str:
            name = self.parts_prefix + os.urandom(8).hex()
            self.bucket.compose_objects(name, group, item.sha256)
            return name

        while len(part_names) > gcs_objects.MAX_COMPOSE_PARTS:
            groups = itertools.batched(part_names, gcs_objects.MAX_COMPOSE_PARTS)
            part_names = list(parallel.map_in_threads(compose_intermediate_object, groups))
        self.bucket.compose_objects(self.prefix + item.name, part_names, item.sha256)

    def _reject_foreign_objects(self, stored_names: set[str], expected_names: set[str]) -> None:
        """Raises `DatasetError` if `stored_names` has a file that is not in `expected_names`."""
        # TensorFlow and the Cloud Console create directory markers, so allow them.
        directory_markers = {"", *(f"{name}/" for name in get_parent_directories(expected_names))}
        if foreign_names := sorted(stored_names - expected_names - directory_markers):
            raise DatasetError(
                f"gs://{self.bucket.name}/{self.prefix} contains {foreign_names[0]}, which is not "
                f"part of {self.selection.root}.\nMove that object elsewhere, then run this again."
            )

    def _extend_expiration(self, objects: dict[str, ObjectMetadata]) -> None:
        """Renews `objects` last used over `RENEW_AFTER` ago, so a returned copy lasts for weeks."""
        cutoff_time = gcs_objects.format_timestamp(datetime.now(UTC) - RENEW_AFTER)
        stale_objects = (
            (self.prefix + name, metadata.sha256)
            for name, metadata in objects.items()
            if metadata.sha256 and metadata.last_used_time < cutoff_time
        )
        try:
            parallel.run_in_threads(
                lambda name_and_hash: self.bucket.renew_expiry(*name_and_hash),
                stale_objects,
                SMALL_FILE_THREAD_COUNT,
            )
        except OSError as error:  # The copy is verified, so it is usable.
            log_warning(
                f"Can't renew gs://{self.bucket.name}/{self.prefix}: {error.strerror}. "
                f"It may expire {EXPIRY_DAYS} days after its last renewal."
            )
