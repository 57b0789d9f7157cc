"""`tpukit clean` keeps the finished runs that an unfinished job needs."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support import process
from tpukit import TpukitError, cli
from tpukit.checkpoint.format import array_conversion
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs import run_directory
from tpukit.cli import clean
from tpukit.storage import open_storage

pytestmark = pytest.mark.version_independent


def save_checkpoint(run, kind):
    lazy_arrays = {"w": array_conversion.to_lazy_array(np.ones(3), "")}
    with run.store.acquire_write_lock():
        run.store.save(Checkpoint(1, kind=kind), lazy_arrays, keep=1, parallel=False)


def create_run(kind, parent="", **fingerprint):
    """Creates a run whose last checkpoint has `kind`, or that has none if `kind` is None."""
    record = run_directory.RunRecord({"version": 1} | fingerprint, parent=parent)
    run = run_directory.create_run(open_storage("all"), [], "0123456789ab", record)
    if kind:
        save_checkpoint(run, kind)
    return run


def clean_and_list_runs(*flags):
    assert cli.main(["clean", "all", "--yes", *flags]) == 0
    return sorted(os.listdir("all"))


@pytest.mark.parametrize("last_kind", [None, "progress"])
def test_folds_and_ancestors_of_unfinished_run_are_kept(last_kind, read_stderr):
    create_run("finished", finished_runs=[])
    ancestor = create_run("finished", finished_runs=[])
    fold = create_run("finished", ancestor.name, finished_runs=[])
    last_fold = create_run(last_kind, finished_runs=[fold.name])
    assert clean_and_list_runs() == [ancestor.name, fold.name, last_fold.name]
    assert "Keeping 2 finished runs" in read_stderr()
    save_checkpoint(last_fold, "finished")
    assert clean_and_list_runs() == []


def test_unfinished_run_of_older_format_keeps_runs_that_are_not_closed():
    create_run("finished").mark_closed()
    expected_names = [create_run("finished").name, create_run("progress").name]
    assert (clean_and_list_runs(), clean_and_list_runs("--unfinished")) == (expected_names, [])


def finish_two_folds(exit_type):
    """Finishes two runs, then ends this process as `exit_type` describes."""
    folds = [create_run("finished", finished_runs=[])]
    folds.append(create_run("finished", finished_runs=[folds[0].name]))
    if exit_type == "clean":
        for fold in folds:
            fold.mark_closed()
        return
    if exit_type == "runs clean itself":
        subprocess.run([sys.executable, "-m", "tpukit", "clean", "all", "--yes"], check=True)
    signal.raise_signal(signal.SIGKILL)


def test_folds_of_job_that_is_killed_between_two_runs_are_kept(read_stderr):
    process.call_in_subprocess(finish_two_folds, "clean")
    process.call_in_subprocess(finish_two_folds, "killed", expected_exit_code=-signal.SIGKILL)
    assert [name[:8] for name in clean_and_list_runs()] == ["run-0003", "run-0004"]
    assert "Pass --finished" in read_stderr()
    unfinished_run = create_run("progress", finished_runs=["run-0003-0123456789ab"])
    assert clean_and_list_runs("--finished") == ["run-0003-0123456789ab", unfinished_run.name]


def test_running_job_can_clean_its_own_finished_runs():
    process.call_in_subprocess(
        finish_two_folds, "runs clean itself", expected_exit_code=-signal.SIGKILL
    )
    assert os.listdir("all") == []


def test_run_that_trains_during_confirmation_is_kept():
    run = create_run("finished")
    candidates = clean.find_deletion_candidates("all", unfinished=False)
    save_checkpoint(run, "progress")
    with pytest.raises(TpukitError, match="Another process"):
        clean.delete_candidates(candidates)
    assert "run.json" in os.listdir(run.storage.url)
