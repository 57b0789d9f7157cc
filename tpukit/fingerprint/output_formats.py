"""Defines which of the files that callbacks write are stored: models, arrays and tables."""

import re
import zipfile
from typing import Any

import numpy as np

_HDF5, _ZIP, _ARROW = b"\x89HDF", b"PK", b"ARROW1"
# What a file with each suffix begins with. A pickle under such a name is not stored or restored.
_DATA_MAGIC_BY_SUFFIX = {
    ".npy": b"\x93NUMPY",
    ".npz": _ZIP,
    ".csv": b"",
    ".tsv": b"",
    ".parquet": b"PAR1",
    ".feather": _ARROW,
    ".arrow": _ARROW,
}
_MAGIC_BY_SUFFIX = {
    ".keras": _ZIP,
    ".weights.h5": _HDF5,
    ".lora.h5": _HDF5,
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".weights.json": b"{",
    ".safetensors": b"",
    **_DATA_MAGIC_BY_SUFFIX,
}
# tf_keras writes several files for one path.
_TENSORFLOW_SUFFIXES = (
    r"(/variables/variables)?\.(index|data-\d+-of-\d+)"
    r"|/(saved_model|keras_metadata|fingerprint)\.pb"
)
SUFFIX_PATTERN = re.compile(
    rf"({'|'.join(map(re.escape, _MAGIC_BY_SUFFIX))}|{_TENSORFLOW_SUFFIXES})\Z"
)
PICKLE_SUFFIXES = ".pkl", ".pickle", ".joblib", ".pt", ".pth"
DATA_SUFFIXES = *_DATA_MAGIC_BY_SUFFIX, *PICKLE_SUFFIXES  # of files that may hold arrays or tables
FORMAT_FIELD_PATTERN = re.compile(r"\{[^{}]*\}|%[\d.]*[dfgs]")


def get_stored_suffix(path: str) -> str:
    """Returns the suffix of `path` if such files are stored, and "" otherwise."""
    return match[0] if (match := SUFFIX_PATTERN.search(path)) else ""


def describe_path_template(string: str) -> list[str]:
    """Returns what, in the path `string`, decides which files are written and in what format."""
    return [*FORMAT_FIELD_PATTERN.findall(string), get_stored_suffix(string)]


def is_storable(file: Any, suffix: str) -> bool:
    """Returns whether the binary `file` has the format of `suffix`, with no pickle in it."""
    file.seek(0)
    header = file.read(16)
    # A safetensors file begins with a length, which can look like a pickle's first opcode.
    if header.startswith(b"\x80") and (suffix, header[8:9]) != (".safetensors", b"{"):
        return False
    file.seek(0)
    try:
        if suffix == ".npz":
            with zipfile.ZipFile(file) as archive:
                if any(_has_objects(archive.open(name)) for name in archive.namelist()):
                    return False
        is_pickled_array = suffix == ".npy" and _has_objects(file)
    except (ValueError, zipfile.BadZipFile):
        return False
    return header.startswith(_MAGIC_BY_SUFFIX.get(suffix, b"")) and not is_pickled_array


def _has_objects(file: Any) -> bool:
    """Returns whether the NumPy `file` holds Python objects, which are pickled."""
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    read_header = (
        np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    )
    return read_header(file)[2].hasobject
