"""An unchanged array is referenced by later checkpoints instead of being rewritten."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import xxhash

import tpukit
from tests.checkpoint.helpers import (
    FineTuningRun,
    list_file_names,
    open_run_store,
    restore_run_step,
    rewrite_file,
)
from tpukit import TpukitError, cli
from tpukit.checkpoint.format import array_conversion, manifest
from tpukit.checkpoint.store.pending_uploads import get_fallback_path
from tpukit.storage.local import LocalStorage

FROZEN_WEIGHTS = np.arange(1 << 19, dtype="float32")  # 2 MB


def get_written_bytes(directory):
    """Returns the total size of the array files that each checkpoint in `directory` wrote."""
    checkpoints = tpukit.list_checkpoints(directory)
    return [
        sum(file.size for file in checkpoint.files if checkpoint.is_writer_of(file.name))
        for checkpoint in checkpoints
    ]


def run_fine_tuning(
    directory, run_index, *steps, frozen_weights=FROZEN_WEIGHTS, last_kind="progress"
):
    run = FineTuningRun(directory, run_index, frozen_weights)
    for step in steps:
        run.save(step, last_kind if step == steps[-1] else "progress")
    run.close()


def restore_with_live_weights(directory, run_index, frozen_weights=FROZEN_WEIGHTS):
    live_arrays = {"base": array_conversion.to_lazy_array(frozen_weights, "")}
    with open_run_store(directory, run_index).load(get_live_array=live_arrays.get) as (
        checkpoint,
        lazy_arrays,
    ):
        assert lazy_arrays["base"].is_live_array
        return checkpoint.step


def run_cli(*args):
    return cli.main([*map(str, args)])


def test_only_changed_arrays_are_written_across_sessions(directory):
    frozen_weights = FROZEN_WEIGHTS.copy()
    for steps in ([1, 2], [3, 4, 5]):
        with tpukit.Checkpointer(directory, keep=9) as checkpointer:
            for step in steps:
                frozen_weights[7] += step == 4  # an in-place change that tpukit is not told about
                checkpointer.save(step, {"base": frozen_weights, "head": np.full(3, step)})
    assert [size > 1000 for size in get_written_bytes(directory)] == [
        True,
        False,
        False,
        True,
        False,
    ]
    for step, expected in (3, FROZEN_WEIGHTS), (5, frozen_weights):
        np.testing.assert_equal(checkpointer.restore(which=step)[1]["base"], expected)


def test_file_is_deleted_with_last_manifest_that_references_it(directory):
    with tpukit.Checkpointer(directory, keep=1) as checkpointer:
        for step in range(1, 5):
            checkpointer.save(step, [FROZEN_WEIGHTS + (step == 4), np.full(3, step)])
            checkpointer.wait()
            assert any(name.startswith("000001-") for name in list_file_names(directory)) == (
                step < 4
            )


def test_large_file_is_not_kept_for_small_reused_fraction():
    with tpukit.Checkpointer("run", keep=1) as checkpointer:
        for step in range(1, 5):
            checkpointer.save(step, [FROZEN_WEIGHTS, np.full(2 << 20, step, "float64")])
    stored_bytes = sum(map(os.path.getsize, Path("run").glob("*.safetensors")))
    assert (stored_bytes // 10**6, get_written_bytes("run")[0] // 10**6) == (18, 16)


def test_files_deleted_during_run_are_rewritten(directory, read_stderr):
    with tpukit.Checkpointer(directory) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step, [FROZEN_WEIGHTS, np.full(3, step)])
            checkpointer.wait()
            if step == 2:
                rewrite_file(directory, list_file_names(directory)[0], lambda data: None)
    np.testing.assert_equal(checkpointer.restore(), (3, [FROZEN_WEIGHTS, np.full(3, 3)]))
    assert "unchanged arrays are missing" in read_stderr()


def test_restore_into_variables_assigns_only_those_that_differ():
    class Variable:
        def __init__(self, array):
            self.array, self.dtype, self.shape = array.copy(), array.dtype, array.shape

        def __array__(self, dtype=None, copy=None):
            return self.array

        def assign(self, value):
            assigned_variables.append(self)
            self.array[:] = value

    saved_arrays, assigned_variables = [FROZEN_WEIGHTS, -FROZEN_WEIGHTS, 2 * FROZEN_WEIGHTS], []
    variables = [Variable(array) for array in (-FROZEN_WEIGHTS, FROZEN_WEIGHTS, 2 * FROZEN_WEIGHTS)]
    with tpukit.Checkpointer("run") as checkpointer:
        checkpointer.save(1, saved_arrays)
        checkpointer.save(2, saved_arrays)
        checkpointer.restore(into=variables)
    np.testing.assert_equal([variable.array for variable in variables], saved_arrays)
    assert assigned_variables == variables[:2]


def test_runs_share_frozen_weights_readable_without_tpukit(working_directory):
    for run_index in range(3):
        run_fine_tuning("all", run_index, 1, 2)
    assert len(list_file_names("all/shared-arrays")) == 2
    moved_directory = Path(shutil.move("all", "moved"))
    assert [
        restore_run_step(moved_directory, run_index, FROZEN_WEIGHTS) for run_index in range(3)
    ] == [2, 2, 2]
    [manifest_path] = moved_directory.glob("run-0002*/0*2.json")
    metadata = json.loads(manifest_path.read_text())["arrays"]["base"]
    loaded_array = safetensors.numpy.load_file(manifest_path.parent / metadata["file"])[
        metadata["key"]
    ]
    assert metadata["checksum"] == xxhash.xxh3_128_hexdigest(loaded_array.tobytes())
    np.testing.assert_equal(loaded_array, FROZEN_WEIGHTS)


CORRUPTIONS = {
    "truncated": lambda data: data[:-9],
    "modified": lambda data: data[:-1] + b"?",
    "deleted": lambda data: None,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_shared_weights_are_reported_and_restored_from_live_arrays(
    directory, corruption, capsys
):
    run_fine_tuning(directory, 1, 1, 2)
    shared_directory = f"{directory}/shared-arrays"
    rewrite_file(shared_directory, list_file_names(shared_directory)[0], CORRUPTIONS[corruption])
    assert restore_with_live_weights(directory, 1) == 2
    with pytest.raises(TpukitError, match="Load the same pretrained weights"):
        restore_with_live_weights(directory, 1, FROZEN_WEIGHTS + 1)
    assert run_cli("verify", directory) == 1
    assert "shared-arrays" in capsys.readouterr().out


@pytest.mark.parametrize("failure_mode", ["low free space", "write error"])
def test_frozen_weights_are_stored_as_checksums_when_space_is_insufficient(
    working_directory, failure_mode, faults, monkeypatch, read_stderr, capsys
):
    with monkeypatch.context() as patch:
        if failure_mode == "low free space":
            patch.setattr(LocalStorage, "get_free_bytes", lambda self: 1e6)
        else:
            faults.inject_error("shared-arrays", ["create"], errno.EIO)
        run_fine_tuning("all", 1, 1, 2, 3, last_kind="finished")
    assert read_stderr().count("load the same pretrained weights first") == 1
    assert (list_file_names("all/shared-arrays"), restore_with_live_weights("all", 1)) == ([], 3)
    with pytest.raises(TpukitError, match="not stored for lack of space"):
        restore_run_step("all", 1, FROZEN_WEIGHTS)
    assert (run_cli("verify", "all"), run_cli("ls", "all")) == (0, 0)
    assert capsys.readouterr().out.count("frozen weights omitted") == 2


def test_modified_frozen_array_is_stored_despite_low_free_space(monkeypatch):
    monkeypatch.setattr(LocalStorage, "get_free_bytes", lambda self: 1e6)
    run = FineTuningRun("all", 1, frozen_weights := FROZEN_WEIGHTS.copy())
    frozen_weights[3] = -1
    run.save(1)
    run.close()
    assert restore_run_step("all", 1, frozen_weights) == 1


def test_frozen_weights_are_saved_locally_during_outage(directory, faults):
    run = FineTuningRun(directory, 1, FROZEN_WEIGHTS)
    faults.inject_error(directory, ["create"])
    run.save(1)
    run.save(2)
    faults.clear()
    assert restore_run_step(directory, 1, FROZEN_WEIGHTS) == 2
    run.close()
    assert (
        restore_run_step(directory, 1, FROZEN_WEIGHTS),
        list_file_names(get_fallback_path(run.store.url)),
    ) == (2, [])


def test_clean_deletes_shared_weights_only_when_no_run_can_need_them(directory, capsys):
    def clean_and_count_weight_sets(*flags):
        assert run_cli("clean", directory, "--yes", *flags) == 0
        return len(list_file_names(f"{directory}/shared-arrays")) // 2

    run_fine_tuning(directory, 1, 1, last_kind="finished")
    run_fine_tuning(directory, 2, 1, frozen_weights=-FROZEN_WEIGHTS, last_kind="finished")
    run_fine_tuning(directory, 3, 1)
    run_cli("ls", directory)
    assert capsys.readouterr().out.count("2.10MB of shared weights") == 3
    starting_run = FineTuningRun(directory, 4, -FROZEN_WEIGHTS)
    starting_run.store.storage.create("run.json", [manifest.encode_json({})])
    assert clean_and_count_weight_sets() == 2
    starting_run.save(1, "finished")
    starting_run.close()
    assert (
        clean_and_count_weight_sets(),
        restore_run_step(directory, 3, FROZEN_WEIGHTS),
        clean_and_count_weight_sets("--unfinished"),
    ) == (1, 1, 0)
