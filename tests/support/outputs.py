"""Reads what callbacks have left, in a form that is equal for equal runs."""

import hashlib
import io
import re
import zipfile

import h5py
import numpy as np

# Keras's callbacks set up these attributes for their own use, in each process.
_INTERNAL_NAME_PATTERN = re.compile(r"_.*|monitor_op|min_delta|append_header")


def list_files(directory):
    """Returns the files in `directory`, except checkpoints and hidden files."""
    return [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file()
        and not any(p.startswith((".", "tpukit-")) for p in path.relative_to(directory).parts)
    ]


def delete_files(directory):
    """Deletes what a lost VM loses: every file but the checkpoints."""
    for path in list_files(directory):
        path.unlink()


def read_files(directory):
    """Returns a digest of each file in `directory`, by relative path."""
    return {
        str(path.relative_to(directory)): hashlib.sha256(_read_contents(path)).hexdigest()[:16]
        for path in list_files(directory)
    }


def _read_contents(path):
    """Returns the bytes of `path`, or only the weights of a model, whose names and date vary."""
    if path.suffix not in (".h5", ".keras"):
        return path.read_bytes()
    content = path.read_bytes()
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            content = archive.read("model.weights.h5")
    nodes = []
    with h5py.File(io.BytesIO(content)) as file:
        file.visititems(lambda _, node: nodes.append(node))
        return b"".join(node[()].tobytes() for node in nodes if isinstance(node, h5py.Dataset))


def read_attributes(callbacks):
    """Returns the public numbers, arrays and strings of `callbacks`, as JSON values."""
    return [
        {
            name: _describe_value(value)
            for name, value in vars(callback).items()
            if not _INTERNAL_NAME_PATTERN.fullmatch(name)
        }
        for callback in callbacks
        if type(callback).__name__ not in ("Callback", "SafeCheckpoint")
    ]


def _describe_value(value):
    if isinstance(value, dict):
        return {str(key): _describe_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_describe_value, value))
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()[:16]
    return repr(value) if isinstance(value, str | int | float | np.number | None) else "object"
