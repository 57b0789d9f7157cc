"""Stores a copy of a callback's output file in a run, as an array file with one array of bytes.

The manifest lists the copy among its `files`, so it is verified, copied and pruned as they are.
"""

import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from tpukit.checkpoint.format import arrays
from tpukit.checkpoint.format.arrays import LazyArray
from tpukit.checkpoint.format.manifest import ArrayFileInfo, CorruptCheckpointError
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore
from tpukit.storage.base import CHUNK_BYTES, Chunk, ChunkIterable, iter_file_chunks


def compute_file_checksum(file: Any) -> str:
    """Returns the XXH3-128 hex digest of the contents of the binary `file`."""
    hasher = xxhash.xxh3_128()
    for chunk in iter_file_chunks(file):
        hasher.update(chunk)
    return hasher.hexdigest()


def write_output(store: CheckpointStore, file: Any, size_bytes: int) -> ArrayFileInfo:
    """Copies `file`, which has `size_bytes`, to `store` as a file of its next checkpoint."""
    contents = LazyArray(np.dtype(np.uint8), (size_bytes,), lambda: np.empty(0))

    def generate_chunks() -> Iterator[Chunk]:
        yield arrays.encode_header({"contents": contents})
        yield from iter_file_chunks(file)

    name = f"{store.last_sequence + 1:06d}-{secrets.token_hex(4)}-0.safetensors"
    store.storage.create(name, chunks := ChunkIterable(generate_chunks))
    return ArrayFileInfo(name, *chunks.size_and_checksum)


def read_output(store: CheckpointStore, name: str, checksum: str, destination: Any) -> None:
    """Writes the contents of the stored output `name` to the binary file `destination`.

    Raises `CorruptCheckpointError` if the contents don't have `checksum`.
    """
    hasher = xxhash.xxh3_128()
    with store.storage.open(name) as file:
        file.seek(8 + min(int.from_bytes(file.read(8), "little"), arrays.MAX_HEADER_BYTES))
        while chunk := file.read(CHUNK_BYTES):
            hasher.update(chunk)
            destination.write(chunk)
    if hasher.hexdigest() != checksum:
        raise CorruptCheckpointError(f"{name} fails its checksum")
