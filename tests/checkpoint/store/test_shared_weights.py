"""Shared weights stay while any manifest needs them, and are verified and repaired before reuse."""

import errno
import itertools
import os
import shutil
import threading
from pathlib import Path

import pytest

from tests.checkpoint.helpers import FineTuningRun, list_file_names, restore_run_step, rewrite_file
from tests.checkpoint.store.test_deduplication import (
    CORRUPTIONS,
    FROZEN_WEIGHTS,
    run_cli,
    run_fine_tuning,
)
from tests.support.faults import SimulatedProcessKill
from tpukit.checkpoint.format import array_conversion
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.store.checkpoint_store import CheckpointStore
from tpukit.cli import clean
from tpukit.storage import open_storage
from tpukit.storage.local import LocalStorage

pytestmark = pytest.mark.version_independent

RUN_1, RUN_2 = "run-0001-0123456789ab", "run-0002-0123456789ab"


def assert_restores_frozen_weights(run_url):
    with CheckpointStore(open_storage(run_url)).load() as (_, lazy_arrays):
        assert (lazy_arrays["base"].read() == FROZEN_WEIGHTS).all()


def corrupt_shared_file(directory, corruption="modified"):
    shared_directory = f"{directory}/shared-arrays"
    name = next(name for name in list_file_names(shared_directory) if "safetensors" in name)
    rewrite_file(shared_directory, name, CORRUPTIONS[corruption])


@pytest.mark.parametrize("new_path", ["keep this", f"{RUN_1} (1)", f"old/2026/{RUN_1}"])
def test_clean_keeps_weights_of_copied_run(directory, new_path):
    run_fine_tuning(directory, 1, 1, last_kind="finished")
    source, copy = open_storage(f"{directory}/{RUN_1}"), open_storage(f"{directory}/{new_path}")
    for name in source.list().file_sizes:
        with source.open(name) as file:
            copy.create(name, [file.read()])
    assert run_cli("clean", directory, "--yes", "--unfinished") == 0
    assert (source.list().file_sizes, len(list_file_names(f"{directory}/shared-arrays"))) == ({}, 2)
    for name in copy.list().file_sizes:
        copy.delete(name)
    assert run_cli("clean", directory, "--yes") == 0
    assert list_file_names(f"{directory}/shared-arrays") == []


def test_clean_keeps_weights_while_a_directory_is_unreadable(faults, read_stderr):
    run_fine_tuning("all", 1, 1, last_kind="finished")
    Path("all/private").mkdir()
    faults.inject_error("private", error_code=errno.EACCES)
    assert run_cli("clean", "all", "--yes") == 0
    assert (list_file_names(f"all/{RUN_1}"), len(list_file_names("all/shared-arrays"))) == ([], 2)
    assert "private" in read_stderr()


def test_run_is_restored_through_a_symlink_in_either_direction(working_directory):
    run_fine_tuning("all", 1, 1, last_kind="finished")
    run_fine_tuning("other disk", 2, 1, frozen_weights=-FROZEN_WEIGHTS)
    Path("best").symlink_to(f"all/{RUN_1}")
    assert_restores_frozen_weights("best")
    shutil.move(f"all/{RUN_1}", "other disk/moved")
    Path("all/link").symlink_to(working_directory / "other disk/moved")
    Path("all/cycle").symlink_to(working_directory / "all")
    assert run_cli("clean", "all", "--yes") == 0
    assert_restores_frozen_weights("all/link")


def test_clean_keeps_weights_that_substitute_for_unstored_ones(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "get_free_bytes", lambda self: 1e6)
        run_fine_tuning("all", 1, 1)
    run_fine_tuning("all", 2, 1, last_kind="finished")
    assert run_cli("clean", "all", "--yes") == 0
    assert (list_file_names(f"all/{RUN_2}"), restore_run_step("all", 1, FROZEN_WEIGHTS)) == ([], 1)


def test_run_that_starts_during_confirmation_keeps_its_weights():
    run_fine_tuning("all", 1, 1, last_kind="finished")
    candidates = clean.find_deletion_candidates("all", unfinished=False)
    run_fine_tuning("all", 2, 1)
    clean.delete_candidates(candidates)
    assert len(list_file_names("all/shared-arrays")) == 2
    assert restore_run_step("all", 2, FROZEN_WEIGHTS) == 1


def test_new_run_with_the_name_of_a_renamed_one_keeps_weights_without_index():
    run_fine_tuning("all", 1, 1)
    os.rename(f"all/{RUN_1}", "all/renamed")
    next(Path("all/shared-arrays").glob("*.json")).unlink()
    run_fine_tuning("all", 1, 1, frozen_weights=-FROZEN_WEIGHTS)
    assert_restores_frozen_weights("all/renamed")


def test_storage_calls_of_clean_are_linear_in_the_run_count(faults, small_dedup_threshold):
    def count_calls(run_count):
        for index in range(run_count):
            kind = "finished" if index % 2 else "progress"
            weights = FROZEN_WEIGHTS[:64] + index
            run_fine_tuning(f"of{run_count}", index, 1, frozen_weights=weights, last_kind=kind)
        calls = []
        faults.hook = lambda *call: calls.append(call)
        assert run_cli("clean", f"of{run_count}", "--yes") == 0
        faults.clear()
        assert len(list_file_names(f"of{run_count}/shared-arrays")) == run_count
        return len(calls)

    assert count_calls(24) <= 6 * count_calls(4)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("run_index", [1, 2], ids=["resumed run", "new run"])
def test_corrupt_weights_are_repaired_for_every_run(directory, corruption, run_index):
    run_fine_tuning(directory, 1, 1)
    names = list_file_names(f"{directory}/shared-arrays")
    corrupt_shared_file(directory, corruption)
    run_fine_tuning(directory, run_index, 2, 3)
    assert list_file_names(f"{directory}/shared-arrays") == names
    assert restore_run_step(directory, run_index, FROZEN_WEIGHTS) == 3
    assert run_cli("verify", directory) == 0


def test_first_save_of_new_run_is_stored_despite_corrupt_weights():
    run_fine_tuning("all", 1, 1)
    corrupt_shared_file("all")
    run = FineTuningRun("all", 2, FROZEN_WEIGHTS)
    run.writer.save(Checkpoint(1), run._make_lazy_arrays(1))
    run.writer.wait_until_finished()  # Unlike `flush`, this doesn't repeat a failed save.
    assert restore_run_step("all", 2, FROZEN_WEIGHTS) == 1
    run.close()


def test_run_with_part_of_a_corrupt_file_stores_its_own_copy():
    first_run = FineTuningRun("all", 1, FROZEN_WEIGHTS)
    lazy_arrays = {
        name: array_conversion.to_lazy_array(weights, "")._replace(role="base")
        for name, weights in {"base": FROZEN_WEIGHTS, "other": -FROZEN_WEIGHTS}.items()
    }
    first_run.store.save(Checkpoint(1), lazy_arrays, keep=1, parallel=False)
    first_run.close()
    with next(Path("all/shared-arrays").glob("*.safetensors")).open("r+b") as file:
        file.write(bytes(8192))
    run_fine_tuning("all", 2, 1)
    assert restore_run_step("all", 2, FROZEN_WEIGHTS) == 1
    live_arrays = {"other": lazy_arrays["other"]}
    with CheckpointStore(first_run.store.storage.primary_storage).load(
        get_live_array=live_arrays.get
    ) as (_, restored_arrays):
        assert (restored_arrays["base"].read() == FROZEN_WEIGHTS).all()


def test_repair_survives_a_kill_at_each_operation(faults, small_dedup_threshold):
    def kill_at_fault_index(*_):
        if next(event_indexes) >= fault_index:
            raise SimulatedProcessKill

    weights = FROZEN_WEIGHTS[:64]
    for fault_index in itertools.count():
        run_fine_tuning(directory := str(fault_index), 1, 1, frozen_weights=weights)
        corrupt_shared_file(directory)
        run, event_indexes = FineTuningRun(directory, 2, weights), itertools.count()
        faults.hook = kill_at_fault_index
        try:
            try:
                run.save(1)
            finally:
                run.close()
            break
        except SimulatedProcessKill:
            faults.clear()
        run_fine_tuning(directory, 2, 2, 3, frozen_weights=weights)
        assert [restore_run_step(directory, index, weights) for index in (1, 2)] == [1, 3]
    assert fault_index > 8


def test_weights_are_verified_once_per_process_off_the_training_thread(faults):
    def record_read(phase, operation, url):
        if operation == "open" and "shared-arrays" in url and url.endswith("safetensors"):
            reader_threads.append(threading.current_thread())

    reader_threads = []
    faults.hook = record_read
    for run_index in (1, 2, 3):
        run_fine_tuning("all", run_index, 1, 2)
    assert [thread is threading.main_thread() for thread in reader_threads] == [False]
