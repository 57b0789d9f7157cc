"""Detects unchanged arrays by hashing their contents, never by trusting a flag."""

from collections.abc import Mapping

from tpukit.checkpoint import device_arrays
from tpukit.checkpoint.format import arrays
from tpukit.checkpoint.format.arrays import LazyArray, LazyArrays
from tpukit.checkpoint.format.manifest import ArrayMetadata
from tpukit.checkpoint.store.deduplication import MIN_REUSE_BYTES, DeduplicationIndex

# An array that changed in this many consecutive saves is copied without being fingerprinted.
MAX_CONSECUTIVE_CHANGES = 2


class ChangeDetector:
    """Classifies arrays as frozen, unchanged or changed by comparing fingerprints across saves.

    The fingerprint of a host array is its checksum. The fingerprint of an array on an
    accelerator is a hash computed on the device.
    """

    def __init__(self) -> None:
        self._baseline_fingerprints: dict[str, str] = {}  # Of the frozen weights, before training.
        self._current_fingerprints: dict[str, str] = {}  # At the save in progress.
        # The fingerprint and checksum of each array at the last save.
        self._saved_hashes: dict[str, tuple[str | None, str]] = {}
        self._consecutive_changes: dict[str, int] = {}

    def record_baseline(self, lazy_arrays: LazyArrays) -> dict[str, str]:
        """Fingerprints the frozen weights in `lazy_arrays` as the program loaded them.

        Returns the fingerprints of the host arrays, which are also their checksums.
        """
        frozen_weights = {
            name: array for name, array in lazy_arrays.items() if array.role == "base"
        }
        self._baseline_fingerprints = _compute_fingerprints_if_large(frozen_weights)
        return {
            name: fingerprint
            for name, fingerprint in self._baseline_fingerprints.items()
            if frozen_weights[name].device_array is None
        }

    def classify_arrays(
        self, lazy_arrays: LazyArrays, deduplication_index: DeduplicationIndex
    ) -> LazyArrays:
        """Returns `lazy_arrays` with each array's detected role and, if known, its checksum."""
        candidate_arrays = {
            name: array
            for name, array in lazy_arrays.items()
            # Writing an array computes its checksum anyway, but not its device fingerprint.
            if array.role == "base"
            or array.device_array is not None
            or deduplication_index.has_dtype_and_shape(array)
            if self._get_consecutive_changes(name, array) < MAX_CONSECUTIVE_CHANGES
        }
        self._current_fingerprints = _compute_fingerprints_if_large(candidate_arrays)
        return {name: self._classify_array(name, array) for name, array in lazy_arrays.items()}

    def record_save(
        self, lazy_arrays: LazyArrays, array_metadata: Mapping[str, ArrayMetadata]
    ) -> None:
        """Records that the last classified `lazy_arrays` were stored as `array_metadata`."""
        previous_hashes, self._saved_hashes = self._saved_hashes, {}
        for name, array in lazy_arrays.items():
            self._saved_hashes[name] = (
                self._current_fingerprints.get(name),
                (checksum := array_metadata[name].checksum),
            )
            if name in previous_hashes:
                has_changed = previous_hashes[name][1] != checksum
                self._consecutive_changes[name] = (
                    self._get_consecutive_changes(name, array) + 1 if has_changed else 0
                )

    def _get_consecutive_changes(self, name: str, array: LazyArray) -> int:
        """Returns the number of consecutive saves in which the array `name` changed.

        A "gathered" `array` always counts as the maximum, so that it is read only once. A
        "changing" `array` starts at the maximum.
        """
        if array.role == "gathered":
            return MAX_CONSECUTIVE_CHANGES
        return self._consecutive_changes.get(
            name, MAX_CONSECUTIVE_CHANGES if array.role == "changing" else 0
        )

    def _classify_array(self, name: str, array: LazyArray) -> LazyArray:
        """Returns `array` with the role and checksum implied by the fingerprint for `name`."""
        if not (fingerprint := self._current_fingerprints.get(name)):
            return array._replace(role="changing") if array.role == "base" else array
        saved_fingerprint, saved_checksum = self._saved_hashes.get(name, (None, ""))
        array = array._replace(checksum=fingerprint if array.device_array is None else "")
        if is_unchanged := fingerprint == saved_fingerprint or bool(
            saved_checksum and saved_checksum == array.checksum
        ):
            array = array._replace(checksum=saved_checksum)
        if fingerprint == self._baseline_fingerprints.get(name):
            return array._replace(role="base")
        return array._replace(role="steady" if is_unchanged else "unknown")


def compute_fingerprints(lazy_arrays: LazyArrays) -> dict[str, str]:
    """Returns a content hash of each array in `lazy_arrays`, computed on its device if possible."""
    fingerprints = _compute_device_fingerprints(lazy_arrays)
    return fingerprints | _compute_checksums(
        {name: array for name, array in lazy_arrays.items() if name not in fingerprints}
    )


def _compute_fingerprints_if_large(lazy_arrays: LazyArrays) -> dict[str, str]:
    """Returns the fingerprints of `lazy_arrays` that need no transfer from an accelerator.

    Returns {} below `MIN_REUSE_BYTES` or out of memory. An omitted array is treated as changed.
    """
    if arrays.get_total_bytes(lazy_arrays) < MIN_REUSE_BYTES:
        return {}
    host_arrays = {name: array for name, array in lazy_arrays.items() if array.device_array is None}
    try:
        return _compute_device_fingerprints(lazy_arrays) | _compute_checksums(host_arrays)
    except Exception as error:
        if not device_arrays.is_out_of_memory(error):
            raise
        return {}


def _compute_device_fingerprints(lazy_arrays: LazyArrays) -> dict[str, str]:
    """Returns the fingerprint of each array in `lazy_arrays` that its accelerator can hash."""
    names = [name for name, array in lazy_arrays.items() if array.device_array is not None]
    fingerprints = device_arrays.compute_device_fingerprints(
        [lazy_arrays[name].device_array for name in names]
    )
    return {name: value for name, value in zip(names, fingerprints, strict=True) if value}


def _compute_checksums(lazy_arrays: LazyArrays) -> dict[str, str]:
    """Returns the checksum of each array in `lazy_arrays`, in the order of `lazy_arrays`."""
    hashed_arrays = dict(arrays.add_checksums(lazy_arrays.items()))
    return {name: hashed_arrays[name].checksum for name in lazy_arrays}
