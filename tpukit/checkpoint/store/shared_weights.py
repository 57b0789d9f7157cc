"""Stores frozen weights once for all the runs in a directory.

A set of frozen weights consists of array files and an index of their contents, which is written
last. The file names begin with the name of the run that wrote them. Only `tpukit clean` deletes a
set that has an index.
"""

import contextlib
import secrets
from collections.abc import Collection, Iterator

from tpukit.checkpoint.format import array_files, manifest, ownership
from tpukit.checkpoint.format.arrays import LazyArrays
from tpukit.checkpoint.format.manifest import (
    SHARED_PATH_PREFIX,
    ArrayFileInfo,
    ArrayIndex,
    CorruptCheckpointError,
)
from tpukit.checkpoint.store import deletion
from tpukit.storage.base import Storage

_verified_files: set[tuple[str, ArrayFileInfo]] = set()  # with the URL of their directory


class SharedWeightsStore:
    """The frozen weights in `storage`, the shared directory.

    File names in this class begin with `SHARED_PATH_PREFIX`, as they do in manifests.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.file_sizes: dict[str, int] = {}  # the last listing plus later changes
        self.indexes: dict[str, ArrayIndex] = {}  # by index file name
        self._written_files: set[ArrayFileInfo] = set()

    def refresh_listing(self) -> None:
        """Lists the shared directory and reads any new index files."""
        self.file_sizes = {
            SHARED_PATH_PREFIX + name: size_bytes
            for name, size_bytes in self.storage.list().file_sizes.items()
        }
        self.indexes = {
            name: index for name, index in self.indexes.items() if name in self.file_sizes
        }
        for name in self.file_sizes.keys() - self.indexes.keys():
            if (match := manifest.SHARED_FILE_PATTERN.fullmatch(name)) and match["end"] == ".json":
                with contextlib.suppress(CorruptCheckpointError, FileNotFoundError):
                    data = manifest.read_json_bytes(
                        self.storage, name.removeprefix(SHARED_PATH_PREFIX)
                    )
                    self.indexes[name] = manifest.decode_index(data, name)

    def list_indexes(self) -> list[ArrayIndex]:
        """Returns the cached indexes, sorted by file name."""
        return [index for _, index in sorted(self.indexes.items())]

    def write_weights(self, run_name: str, lazy_arrays: LazyArrays, parallel: bool) -> ArrayIndex:
        """Writes `lazy_arrays` and their index for `run_name`, deleting the files on failure."""
        stem = f"{run_name}.{secrets.token_hex(4)}"
        layout = array_files.plan_file_layout([lazy_arrays], stem)
        with deletion.discard_on_error(layout, self.storage):
            index = array_files.write_arrays(self.storage, layout, parallel, SHARED_PATH_PREFIX)
            self.write_index(f"{SHARED_PATH_PREFIX}{stem}.json", index)
        self._written_files.update(index.files)
        return index

    def write_index(self, name: str, index: ArrayIndex) -> None:
        """Writes `index` as the file `name`, which commits its set of weights."""
        self.file_sizes[name] = self.storage.create(
            name.removeprefix(SHARED_PATH_PREFIX), [manifest.encode_index(index)]
        )
        self.file_sizes |= {file.name: file.size for file in index.files}
        self.indexes[name] = index

    def copy_weights_from(
        self, source: "SharedWeightsStore", referenced_names: Collection[str]
    ) -> None:
        """Copies from `source` each valid set of weights that has a file in `referenced_names`."""
        self.refresh_listing()
        source.refresh_listing()
        for name, index in source.indexes.items():
            if name not in self.file_sizes and any(
                file.name in referenced_names for file in index.files
            ):
                with contextlib.suppress(CorruptCheckpointError, FileNotFoundError):
                    for file in index.files:
                        array_files.copy_file(file, source.storage, self.storage)
                    self.write_index(name, index)

    def delete_files(self, names: list[str]) -> None:
        """Deletes those of `names` that tpukit wrote."""
        deletion.delete_files(self.storage, names, self._is_managed_file)

    def _is_managed_file(self, name: str) -> bool:
        """Returns whether tpukit wrote `name`, judging by the index of its set or by its header."""
        index = self.indexes.get(f"{name.rpartition('-')[0]}.json")
        is_indexed = index and any(
            (file.name, file.size) == (name, self.file_sizes[name]) for file in index.files
        )
        return is_indexed or ownership.is_managed_file(
            self.storage, name.removeprefix(SHARED_PATH_PREFIX)
        )

    def is_verified(self, file_info: ArrayFileInfo) -> bool:
        """Returns whether the file `file_info` was just written, or has passed `verify_file`."""
        return file_info in self._written_files or (self.storage.url, file_info) in _verified_files

    def verify_file(self, file_info: ArrayFileInfo) -> None:
        """Raises unless the file `file_info` is intact. A process reads each valid file once."""
        if not self.is_verified(file_info):
            with self.storage.open(file_info.basename) as file:
                array_files.verify_file(file, file_info)
            _verified_files.add((self.storage.url, file_info))

    def repair_files(
        self, corrupt_names: Collection[str], lazy_arrays: LazyArrays, parallel: bool
    ) -> Iterator[ArrayFileInfo]:
        """Rewrites each corrupt or missing file whose arrays are all among `lazy_arrays`.

        The file gets its original bytes, so every manifest that references it is valid again.
        Yields each repaired file.
        """
        arrays_by_content = {array.content_key: array for array in lazy_arrays.values()}
        for index, file in self.list_broken_files(corrupt_names):
            entries = [entry for entry in index.arrays.values() if entry.file == file.name]
            if all(entry.content_key in arrays_by_content for entry in entries):
                file_arrays = {entry.key: arrays_by_content[entry.content_key] for entry in entries}
                deletion.delete_files(self.storage, [file.name])
                written_index = array_files.write_arrays(
                    self.storage, {file.basename: file_arrays}, parallel, SHARED_PATH_PREFIX
                )
                if written_index.files == (file,):  # An older tpukit may have another header.
                    self.file_sizes[file.name] = file.size
                    self._written_files.add(file)
                    yield file

    def list_broken_files(
        self, corrupt_names: Collection[str]
    ) -> list[tuple[ArrayIndex, ArrayFileInfo]]:
        """Returns each file in `corrupt_names`, missing or of the wrong size, with its index."""
        return [
            (index, file)
            for index in self.list_indexes()
            for file in index.files
            if file.name in corrupt_names or self.file_sizes.get(file.name) != file.size
        ]
