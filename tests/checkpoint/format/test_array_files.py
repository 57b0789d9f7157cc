"""Array files have the layout that the safetensors package writes."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors

import tpukit
from tpukit.checkpoint.format import arrays

FLOAT8_CODES = {
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}


def save_and_read_file(tree):
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(1, tree)
    [path] = Path("run").glob("*.safetensors")
    return path.read_bytes()


def test_each_array_is_aligned_to_its_dtype():
    sizes = {"uint8": 101, "float16": 33, "float32": 9, "float64": 1}
    data = save_and_read_file([np.ones(size, dtype) for dtype, size in sizes.items()])
    data_start = 8 + int.from_bytes(data[:8], "little")
    _, *entries = json.loads(data[8:data_start]).values()
    remainders = {
        entry["dtype"]: (data_start + entry["data_offsets"][0]) * 8 % int(entry["dtype"][1:])
        for entry in entries
    }
    assert remainders == {"U8": 0, "F16": 0, "F32": 0, "F64": 0}


@pytest.mark.parametrize("dtype_name", FLOAT8_CODES)
def test_float8_has_the_name_that_safetensors_defines(dtype_name):
    [(_, entry)] = safetensors.deserialize(
        save_and_read_file(np.ones(3, getattr(ml_dtypes, dtype_name)))
    )
    assert entry["dtype"] == FLOAT8_CODES[dtype_name]


@pytest.mark.parametrize("dtype_name", FLOAT8_CODES)
def test_float8_that_was_stored_as_bytes_still_opens(dtype_name, monkeypatch):
    values = np.array([1, 2, 4], getattr(ml_dtypes, dtype_name))
    with monkeypatch.context() as patch:
        patch.delitem(arrays._CODE_BY_DTYPE, values.dtype)
        assert b'"U8"' in save_and_read_file(values)
    restored = tpukit.Checkpointer("run").restore()[1]
    assert (restored.dtype, restored.tobytes()) == (values.dtype, values.tobytes())
