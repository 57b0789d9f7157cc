"""A checkpoint with arbitrary file contents either loads correctly or fails quickly."""

import contextlib
import json
import random
import resource
import shutil
import signal
import sys
import zlib
from pathlib import Path

import google_crc32c
import numpy as np
import psutil
import pytest

import tpukit
from tests.support import process
from tpukit import cli
from tpukit.checkpoint.format import arrays, manifest, tree

pytestmark = pytest.mark.version_independent

TREE = {"w": np.arange(12.0).reshape(3, 4), "more": [np.int8([1]), (0.5, "a"), np.float32(2)]}
INVALID_VALUES = [
    *(None, True, -1, 0, 1 << 40, 10**30, 0.5, "", "../x", "O", "V9999999999", "str", "float32"),
    *([], [-1], [1 << 40, 1 << 40], [0, 1 << 62], [[]], [None, None], ["a", "b", "c"], {}),
    *(
        {"array": "tree/w"},
        {"packed": "tree/w"},
        {"scalar": ["U999999999", 1]},
        {"dict": [[[], 1]]},
    ),
    *({"record": ["x y", ["a"], []]}, {"float": "x"}, {"list": 7}, {"scalar": ["int8", 999]}),
]


def mutate_json(node, rng):
    """Returns a copy of `node` with one random value replaced or removed."""
    if not (isinstance(node, dict | list) and node) or rng.random() < 0.05:
        return rng.choice(INVALID_VALUES)
    node_copy = node.copy()
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if rng.random() < 0.1:
        del node_copy[key]
    else:
        node_copy[key] = mutate_json(node[key], rng)
    return node_copy


def corrupt_bytes(data, rng):
    offset = rng.randrange(len(data))
    noise = rng.choice([b"", b"[" * 99_999, b"\xff" * 8, rng.randbytes(4)])
    return data[:offset] + noise + data[offset + rng.choice([0, len(noise), len(data)]) :]


def corrupt_checkpoint(rng):
    """Corrupts a file in "run", and returns whether the manifest fields were mutated.

    A mutated manifest gets a matching checksum, so any restored tree may be correct.
    """
    [array_path], manifest_path = Path("run").glob("*.safetensors"), Path("run/000001.json")
    fields = manifest.decode_json(manifest_path.read_bytes(), "")
    data, mutation = (
        array_path.read_bytes(),
        rng.choice(["bytes", "header", "manifest", "manifest"]),
    )
    if mutation == "bytes":
        target_path = rng.choice([array_path, manifest_path])
        target_path.write_bytes(corrupt_bytes(target_path.read_bytes(), rng))
        return False
    if mutation == "header":
        header_end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(mutate_json(json.loads(data[8:header_end]), rng)).encode()
        array_path.write_bytes(
            data := len(header).to_bytes(8, "little") + header + data[header_end:]
        )
        fields["files"][0] |= {"size": len(data), "crc32c": google_crc32c.value(data)}
    else:
        fields = mutate_json(fields, rng)
    manifest_path.write_bytes(manifest.encode_json(fields if isinstance(fields, dict) else {}))
    return mutation == "manifest"


def run_fuzzer(round_count):
    with tpukit.Checkpointer("valid") as checkpointer:
        checkpointer.save(1, TREE, score=0.5)
    compressor = zlib.compressobj(1)
    zip_bomb = b"".join(
        [*(compressor.compress(b" " * (1 << 24)) for _ in range(130)), compressor.flush()]
    )
    limit_bytes = psutil.Process().memory_info().data + (1 << 30)
    resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
    for seed in range(int(round_count)):
        print(seed, end=" ", file=sys.stderr)
        signal.alarm(10)
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("valid", "run")
        is_manifest_mutated = corrupt_checkpoint(random.Random(seed))
        for target_tree in None, TREE:
            with contextlib.suppress(tpukit.TpukitError):
                restored = tpukit.Checkpointer("run").restore(target_tree)
                assert restored
                np.testing.assert_equal(restored, restored if is_manifest_mutated else (1, TREE))
        with contextlib.redirect_stdout(None):
            assert {cli.main([command, "run"]) for command in ("ls", "verify")} <= {0, 1}
    lazy_array = arrays.LazyArray(np.dtype("uint8"), (len(zip_bomb),), lambda: zip_bomb)
    with pytest.raises(manifest.CorruptCheckpointError):
        tree.unflatten({"packed": "bomb"}, {"bomb": lazy_array})


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
@pytest.mark.parametrize("round_count", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_fuzzed_checkpoints_load_or_fail_within_memory_and_time_limits(round_count):
    process.call_in_subprocess(run_fuzzer, round_count)
