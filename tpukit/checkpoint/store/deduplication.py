"""Indexes the stored arrays by content, and decides which of them a save reuses."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tpukit.checkpoint.format import arrays
from tpukit.checkpoint.format.arrays import LazyArray, LazyArrays
from tpukit.checkpoint.format.manifest import ArrayFileInfo, ArrayIndex, ArrayMetadata

# A smaller amount is rewritten, so that a small checkpoint is self-contained.
MIN_REUSE_BYTES = 1 << 20
# A file is reused only if this fraction of it is still needed. Rewriting a smaller fraction adds at
# most a fifth to the bytes that have changed.
MIN_REUSE_FRACTION = 1 / 6


class DeduplicationIndex:
    """The arrays of `indexes` by content, limited to files that match `file_sizes`.

    Files in `excluded_names` are omitted. If an array occurs more than once, the earlier index is
    preferred.
    """

    def __init__(
        self,
        indexes: Iterable[ArrayIndex],
        file_sizes: Mapping[str, int],
        excluded_names: Collection[str] = (),
    ) -> None:
        self.files: dict[str, ArrayFileInfo] = {}
        # By file name, then by content key. The name "" has arrays that are only a checksum.
        self._entries_by_file: dict[str, dict[Any, ArrayMetadata]] = collections.defaultdict(dict)
        for index in indexes:
            self.files |= {
                file.name: file
                for file in index.files
                if file_sizes.get(file.name) == file.size and file.name not in excluded_names
            }
            for metadata in index.arrays.values():
                if not metadata.file or metadata.file in self.files:
                    self._entries_by_file[metadata.file][metadata.content_key] = metadata
        self._dtypes_and_shapes = {
            metadata.content_key[:2]
            for file_entries in self._entries_by_file.values()
            for metadata in file_entries.values()
        }

    def has_dtype_and_shape(self, lazy_array: LazyArray) -> bool:
        """Returns whether any stored array has the dtype and shape of `lazy_array`."""
        return lazy_array.content_key[:2] in self._dtypes_and_shapes

    def find_duplicate(self, metadata: ArrayMetadata) -> ArrayMetadata | None:
        """Returns an array in a file with the same contents as `metadata`, or None."""
        candidates = (
            file_entries.get(metadata.content_key)
            for filename, file_entries in self._entries_by_file.items()
            if filename
        )
        return next(filter(None, candidates), None)

    def find_reusable_arrays(
        self, lazy_arrays: LazyArrays, require_file: bool = False
    ) -> dict[str, ArrayMetadata]:
        """Returns, by name, the stored metadata of the `lazy_arrays` that need not be written.

        `require_file` excludes frozen weights for which only a checksum is stored.
        """
        sizes_by_content = {
            array.content_key: array.nbytes for array in lazy_arrays.values() if array.checksum
        }
        reusable = {} if require_file else dict(self._entries_by_file.get("", {}))
        for filename, file in reversed(self.files.items()):  # An earlier file overrides a later.
            entries = self._entries_by_file.get(filename, {})
            needed_bytes = sum(sizes_by_content.get(key, 0) for key in entries)
            if needed_bytes >= max(MIN_REUSE_BYTES, MIN_REUSE_FRACTION * file.size):
                reusable |= entries
        return {
            name: dataclasses.replace(metadata, path=lazy_array.variable_path)
            for name, lazy_array in lazy_arrays.items()
            if lazy_array.checksum
            and (metadata := reusable.get(lazy_array.content_key))
            and (metadata.file or lazy_array.role == "base")
        }


def add_candidate_checksums(lazy_arrays: LazyArrays, index: DeduplicationIndex) -> LazyArrays:
    """Returns `lazy_arrays` with a checksum for each array that may have a duplicate in `index`."""
    return {
        name: lazy_array._replace(checksum=arrays.compute_checksum(lazy_array.read()))
        if lazy_array.role in ("base", "steady", "unknown")
        and not lazy_array.checksum
        and index.has_dtype_and_shape(lazy_array)
        else lazy_array
        for name, lazy_array in lazy_arrays.items()
    }
