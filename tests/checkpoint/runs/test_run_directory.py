"""Tests creating, copying and ordering runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoint.helpers import save_steps
from tpukit.checkpoint import policy
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs import default_directory, run_directory
from tpukit.checkpoint.runs.run_directory import RunRecord
from tpukit.storage import open_storage

pytestmark = pytest.mark.version_independent

DIGEST = "0123456789ab"


def test_concurrent_writers_each_create_their_own_run(directory):
    def create_run(name):
        return run_directory.create_run(open_storage(directory), [], DIGEST, RunRecord(name=name))

    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(create_run, "abcd"))
    assert [run.record.name for run in runs] == list("abcd")
    assert sorted(run.name for run in runs) == [f"run-000{n}-{DIGEST}" for n in range(1, 5)]


def test_copy_gets_next_number_if_its_id_is_taken():
    save_steps(f"vm/run-0001-{DIGEST}", 7)
    save_steps(f"drive/run-0001-{DIGEST}", 3)
    [source], root = run_directory.find_runs(open_storage("vm")), open_storage("drive")
    run_directory.copy_run(source, root, run_directory.find_runs(root))
    steps_by_id = {run.name: run.checkpoints[-1].step for run in run_directory.find_runs(root)}
    assert steps_by_id == {f"run-0001-{DIGEST}": 3, f"run-0002-{DIGEST}": 7}


def test_best_checkpoint_ignores_scores_of_another_monitor_or_mode():
    monitors = [["r2", "max"], ["loss", "max"], ["loss", "min"], ["loss", "min"], []]
    checkpoints = [
        Checkpoint(i, score=float(i) if monitor else None, sequence=i, log={"monitor": monitor})
        for i, monitor in enumerate(monitors)
    ]
    assert policy.find_best_checkpoint(checkpoints[:4]).step == 2
    assert policy.get_preserved_sequences(checkpoints[:4], keep=1) == {2, 3}
    assert policy.find_best_checkpoint(checkpoints) is None
    assert policy.find_best_checkpoint([Checkpoint(9, score=0.0), checkpoints[3]]).step == 9


@pytest.mark.parametrize(
    ("run_type", "expected", "unexpected"),
    [("Interactive", "Persistence", "add"), ("Batch", "as an input", "Persistence")],
)
def test_kaggle_hints_fit_the_run_type(monkeypatch, run_type, expected, unexpected):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", run_type)
    warning = default_directory.get_durability_warning("/kaggle/working/fold0")
    assert expected in warning
    assert unexpected not in warning + default_directory.get_resume_hint()
