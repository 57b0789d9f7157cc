"""Encodes and decodes manifests, the JSON files that commit checkpoints. Input is untrusted."""

import contextlib
import dataclasses
import json
import math
import re
from typing import Any, Literal, NamedTuple, get_args

import google_crc32c
import ml_dtypes
import numpy as np

from tpukit.errors import CheckpointError
from tpukit.storage.base import Storage

FORMAT_VERSION = 3
MAX_MANIFEST_BYTES = 64 << 20
MAX_FILE_BYTES = 1 << 42
MAX_LOG_SEGMENTS = 32

MANIFEST_NAME_PATTERN = re.compile(r"(\d{6,12})\.json")
ARRAY_FILE_PATTERN = re.compile(r"(\d{6,12})-[0-9a-f]{8}-\d+\.safetensors")
PARTIAL_FILE_PATTERN = re.compile(
    r"(\d{6,12})(?:\.json|-[0-9a-f]{8}-\d+\.safetensors)\.[0-9a-f]{8}\.partial"
)
SIDECAR_PATTERN = re.compile(r"losses-(\d{6,12})\.json(?:\.[0-9a-f]{8}\.partial)?")
RUN_RECORD_FILENAME = "run.json"
RUN_NAME_PATTERN = re.compile(r"run-(\d{4,12})-([0-9a-f]{12})")
SHARED_DIRECTORY_NAME = "shared-arrays"
SHARED_PATH_PREFIX = f"../{SHARED_DIRECTORY_NAME}/"
SHARED_FILE_PATTERN = re.compile(
    rf"{re.escape(SHARED_PATH_PREFIX)}(?P<stem>(?P<run>{RUN_NAME_PATTERN.pattern})\.[0-9a-f]{{8}})"
    r"(?P<end>(\.json|-\d+\.safetensors)(\.[0-9a-f]{8}\.partial)?)"
)

# "start": saved before the first step.
# "finished": no epoch remains to be trained.
# "final": the weights that `fit` returned, if EMA or a callback changed them after training.
type CheckpointKind = Literal["start", "progress", "finished", "final"]

_DECODE_ERRORS = AttributeError, KeyError, OverflowError, SyntaxError, TypeError, ValueError


class CorruptCheckpointError(Exception):
    """Raised when a checkpoint file is missing or differs from what was written."""


@dataclasses.dataclass(frozen=True)
class ArrayFileInfo:
    """The name, size in bytes and CRC32C of one array file."""

    name: str
    size: int
    crc32c: int

    @property
    def is_shared(self) -> bool:
        """Returns whether the file is in the shared directory, rather than in the run's own."""
        return self.name.startswith(SHARED_PATH_PREFIX)

    @property
    def basename(self) -> str:
        """Returns the file name without `SHARED_PATH_PREFIX`."""
        return self.name.removeprefix(SHARED_PATH_PREFIX)


@dataclasses.dataclass(frozen=True)
class ArrayMetadata:
    """The manifest entry of one array, which is stored under `key` in `file`.

    `file` is empty if only the checksum of the array is stored.
    """

    dtype: str
    shape: tuple[int, ...]
    checksum: str
    finite: bool
    file: str
    key: str
    path: str  # the path of the Keras variable

    @property
    def content_key(self) -> tuple[str, tuple[int, ...], str]:
        """Returns the dtype name, shape and checksum, which equal arrays have in common."""
        return self.dtype, self.shape, self.checksum

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """Returns `dtype` as a NumPy dtype, including names that only `ml_dtypes` defines."""
        return np.dtype(getattr(ml_dtypes, self.dtype, self.dtype))

    @property
    def nbytes(self) -> int:
        """Returns the size of the array in bytes."""
        return math.prod(self.shape) * self.numpy_dtype.itemsize


class OutputInfo(NamedTuple):
    """The manifest entry of a file that a callback wrote. It is stored as a list, in this order."""

    callback_key: str
    path_parts: list[str]  # numbers, separators and references to the callback's strings
    suffix: str  # empty unless the file has a format that is stored
    checksum: str = ""  # empty if the file could not be read
    file: str = ""  # the array file that has the contents, or empty if they are not stored


class ArrayIndex(NamedTuple):
    """Array metadata by name, and the files that store those arrays."""

    files: tuple[ArrayFileInfo, ...]
    arrays: dict[str, ArrayMetadata]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The metadata of one saved checkpoint, as `tpukit.list_checkpoints` returns it.

    Example:

    ```python
    checkpoint = tpukit.list_checkpoints("run")[-1]
    print(checkpoint.step, checkpoint.epoch, checkpoint.metrics["loss"])
    ```

    Attributes:
        step: The number of batches trained, counted across epochs.
        epoch: The number of finished epochs, or None for a `Checkpointer` save.
        metrics: The latest Keras logs, by metric name.
    """

    step: int
    epoch: int | None = None
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    kind: CheckpointKind = "progress"
    mid_epoch: bool = dataclasses.field(default=False, repr=False)
    score: float | None = dataclasses.field(default=None, repr=False)  # lower is better
    finite: bool = dataclasses.field(default=True, repr=False)
    sequence: int = dataclasses.field(default=0, repr=False)
    identity: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)
    files: tuple[ArrayFileInfo, ...] = dataclasses.field(default=(), repr=False)
    arrays: dict[str, ArrayMetadata] = dataclasses.field(default_factory=dict, repr=False)
    # For plots: the metrics by step under "epochs", and the steps of "saves", "crashes", "resumes".
    log: dict[str, list[Any]] = dataclasses.field(default_factory=dict, repr=False)
    state: Any = dataclasses.field(default=None, repr=False)  # a structure from `tree.flatten`
    outputs: tuple[OutputInfo, ...] = dataclasses.field(default=(), repr=False)
    # The name and epoch count of each file that stores leading entries of `log["epochs"]`.
    log_segments: tuple[tuple[str, int], ...] = dataclasses.field(default=(), repr=False)

    @property
    def segment_epoch_count(self) -> int:
        """Returns how many leading entries of `log["epochs"]` are stored outside the manifest."""
        return sum(epoch_count for _, epoch_count in self.log_segments)

    @property
    def manifest_name(self) -> str:
        """Returns the file name of the manifest."""
        return format_manifest_name(self.sequence)

    @property
    def unstored_bytes(self) -> int:
        """Returns the total size of the arrays for which only a checksum is stored."""
        return sum(metadata.nbytes for metadata in self.arrays.values() if not metadata.file)

    def is_writer_of(self, filename: str) -> bool:
        """Returns whether `filename` was written for this checkpoint, rather than reused."""
        return filename.startswith(f"{self.sequence:06d}-")


def format_manifest_name(sequence: int) -> str:
    """Returns the file name of the manifest with number `sequence`.

    The name sorts after the array files of `sequence`, and before all files of later checkpoints.
    """
    return f"{sequence:06d}.json"


def format_sidecar_name(sequence: int) -> str:
    """Returns the name of the file with the losses that followed checkpoint `sequence`."""
    return f"losses-{sequence:06d}.json"


def read_json_bytes(storage: Storage, name: str) -> bytes:
    """Returns the contents of the JSON file `name` in `storage`, up to `MAX_MANIFEST_BYTES`."""
    with storage.open(name) as file:
        if len(data := file.read(MAX_MANIFEST_BYTES + 1)) > MAX_MANIFEST_BYTES:
            raise CorruptCheckpointError(f"{name} exceeds the limit of {MAX_MANIFEST_BYTES} bytes")
    return data


def read_json(storage: Storage, name: str) -> dict[str, Any]:
    """Reads the file `name` in `storage`, and returns its fields as `decode_json` does."""
    return decode_json(read_json_bytes(storage, name), name)


def encode_manifest(checkpoint: Checkpoint) -> bytes:
    """Returns the manifest of `checkpoint`, or raises if `decode_manifest` could not load it."""
    # Strict JSON has no NaN, so metrics are written as strings.
    metrics = {name: repr(value) for name, value in checkpoint.metrics.items()}
    fields = vars(checkpoint) | {"metrics": metrics} | _serialize_index(checkpoint)
    if start := checkpoint.segment_epoch_count:
        fields["log"] = checkpoint.log | {"epochs": checkpoint.log["epochs"][start:]}
    data = encode_json(fields)
    if len(data) > MAX_MANIFEST_BYTES or not _is_valid_checkpoint(checkpoint):
        raise CheckpointError(
            f"Step {checkpoint.step} has {len(checkpoint.arrays):,} arrays, which is too many for "
            "a manifest, or an invalid training position.\n"
            "Earlier checkpoints are intact. Concatenate small arrays into larger ones."
        )
    return data


def decode_manifest(data: bytes, name: str) -> Checkpoint:
    """Returns the checkpoint in `data`, the manifest `name`, or raises `CorruptCheckpointError`."""
    fields = decode_json(data, name)
    with contextlib.suppress(*_DECODE_ERRORS):
        fields["metrics"] = {key: float(value) for key, value in fields["metrics"].items()}
        fields["outputs"] = tuple(OutputInfo(*entry) for entry in fields.get("outputs", ()))
        fields["log_segments"] = tuple(map(tuple, fields.get("log_segments", ())))
        checkpoint = Checkpoint(**fields | _deserialize_index(fields)._asdict())
        if _is_valid_checkpoint(checkpoint) and checkpoint.manifest_name == name:
            return checkpoint
    raise CorruptCheckpointError(f"{name} has an invalid file name, size or training position")


def encode_index(index: ArrayIndex) -> bytes:
    """Returns `index` as JSON, the form in which shared frozen weights store their index."""
    return encode_json(_serialize_index(index))


def decode_index(data: bytes, name: str, max_sequence: int = -1) -> ArrayIndex:
    """Returns the index in `data`, the file `name`, or raises `CorruptCheckpointError`.

    The index may reference shared files, and files of a run up to number `max_sequence`.
    """
    with contextlib.suppress(*_DECODE_ERRORS):
        if _is_valid_index(index := _deserialize_index(decode_json(data, name)), max_sequence):
            return index
    raise CorruptCheckpointError(f"{name} has an invalid file name or size")


def _serialize_index(index: ArrayIndex | Checkpoint) -> dict[str, Any]:
    """Returns the "files" and "arrays" JSON fields for `index`."""
    arrays = {name: vars(metadata) for name, metadata in index.arrays.items()}
    return {"files": [vars(file) for file in index.files], "arrays": arrays}


def _deserialize_index(fields: dict[str, Any]) -> ArrayIndex:
    """Returns the index in the "files" and "arrays" entries of `fields`."""
    arrays = {
        name: ArrayMetadata(**array_fields | {"shape": tuple(array_fields["shape"])})
        for name, array_fields in fields.get("arrays", {}).items()  # Format 1 has no "arrays".
    }
    return ArrayIndex(
        tuple(ArrayFileInfo(**file_fields) for file_fields in fields["files"]), arrays
    )


def _is_valid_checkpoint(checkpoint: Checkpoint) -> bool:
    """Returns whether the fields of `checkpoint` have valid types and values."""
    filenames = {"", *(file.name for file in checkpoint.files)}
    return (
        isinstance(checkpoint.step, int)
        and isinstance(checkpoint.sequence, int)
        and isinstance(checkpoint.epoch, int | None)
        and isinstance(checkpoint.score, float | None)
        and isinstance(checkpoint.mid_epoch, bool)
        and all(isinstance(value, list) for value in checkpoint.log.values())
        and checkpoint.kind in get_args(CheckpointKind.__value__)
        and all(isinstance(value, str) for value in checkpoint.identity.values())
        and _is_valid_index(checkpoint, checkpoint.sequence)
        and len(checkpoint.log_segments) <= MAX_LOG_SEGMENTS
        and all(
            name in filenames and ARRAY_FILE_PATTERN.fullmatch(name) and type(epoch_count) is int
            for name, epoch_count in checkpoint.log_segments
        )
        and all(
            output.file in filenames and type(value) is str
            for output in checkpoint.outputs
            for value in (output.callback_key, *output.path_parts, output.suffix, output.checksum)
        )
    )


def _is_valid_index(index: ArrayIndex | Checkpoint, max_sequence: int) -> bool:
    """Returns whether `index` is well formed and references only allowed files.

    The allowed files are shared files, and files of the run up to number `max_sequence`.
    """

    def is_allowed_filename(name: str) -> bool:
        match = ARRAY_FILE_PATTERN.fullmatch(name)
        return int(match[1]) <= max_sequence if match else bool(SHARED_FILE_PATTERN.fullmatch(name))

    filenames = {"", *(file.name for file in index.files)}
    dtype_samples = {metadata.dtype: metadata for metadata in index.arrays.values()}.values()
    return (
        all(
            is_allowed_filename(file.name) and 0 <= file.size <= MAX_FILE_BYTES
            for file in index.files
        )
        and all(metadata.file in filenames for metadata in index.arrays.values())
        and all(type(value) is int for file in index.files for value in (file.size, file.crc32c))
        and all(
            type(value) is int and value >= 0
            for metadata in index.arrays.values()
            for value in metadata.shape
        )
        and all(
            type(value) is str
            for metadata in index.arrays.values()
            for value in (metadata.checksum, metadata.key, metadata.dtype)
        )
        and not any(metadata.numpy_dtype.hasobject for metadata in dtype_samples)
    )


def encode_json(fields: dict[str, Any]) -> bytes:
    """Returns `fields` as JSON, with the format version and a checksum added."""
    fields = {"format": FORMAT_VERSION} | fields
    return json.dumps(fields | {"crc32c": _compute_json_checksum(fields)}, allow_nan=False).encode()


def decode_json(data: bytes, name: str) -> dict[str, Any]:
    """Verifies `data` from `encode_json` and returns its fields. Errors identify it by `name`."""
    try:
        fields = dict(json.loads(data))
        version, checksum = fields.pop("format"), fields.pop("crc32c", None)
        # If only the version field is corrupt, the checksum still matches the original version.
        # That distinguishes corruption from a newer format.
        matching_versions = [
            candidate_version
            for candidate_version in range(1, FORMAT_VERSION + 1)
            if checksum == _compute_json_checksum({"format": candidate_version} | fields)
        ]
    except (KeyError, RecursionError, TypeError, ValueError):
        raise CorruptCheckpointError(f"{name} is truncated or corrupt") from None
    if version in matching_versions:
        return fields
    if (
        not matching_versions
        and checksum is not None
        and isinstance(version, int)
        and version > FORMAT_VERSION
    ):
        raise CheckpointError(
            f"{name} has format version {version}, and this tpukit reads up to version "
            f"{FORMAT_VERSION}.\nNothing was changed. Upgrade tpukit to open it."
        )
    raise CorruptCheckpointError(f"{name} (format version {version!r:.20}) fails its checksum")


def _compute_json_checksum(fields: dict[str, Any]) -> int:
    """Returns the CRC32C of `fields` serialized as JSON with sorted keys."""
    return google_crc32c.value(json.dumps(fields, sort_keys=True).encode())
