"""Runs the example notebooks end to end on real Jupyter kernels."""

import os
import re
import shutil

import pytest
from nbclient.exceptions import DeadKernelError

import tpukit
from tests.support.worker import WorkerProcess


@pytest.mark.slow
def test_colab_notebook_resumes_after_kernel_kill(
    run_notebook, tpu_vm, working_directory, monkeypatch
):
    monkeypatch.setenv("COLAB_TPU_1VM", "1")
    with pytest.raises(DeadKernelError):
        run_notebook("colab_jax_drive", kill_at_epoch=9)
    # A new VM retains only the files on Drive.
    shutil.rmtree(working_directory / ".cache")
    output, mime_types = run_notebook("colab_jax_drive")
    assert re.search(r"Resuming at step \d+, in epoch [89]", output)
    assert {"text/html", "image/png"} <= mime_types
    assert (working_directory / "content/drive/MyDrive/digits.keras").exists()

    run_notebook("colab_jax_drive", working_directory / "uninterrupted", end_cell_index=-3)
    resumed, uninterrupted = (
        tpukit.list_checkpoints(root / "content/drive/MyDrive/tpukit-checkpoints")[-1]
        for root in (working_directory, working_directory / "uninterrupted")
    )
    assert resumed.log["epochs"] == uninterrupted.log["epochs"]
    assert len(resumed.log["resumes"]) == 1


@pytest.mark.slow
def test_kaggle_notebook_resumes_from_read_only_output_of_previous_version(
    run_notebook, tpu_vm, working_directory, monkeypatch
):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setenv("ISTPUVM", "1")
    with pytest.raises(DeadKernelError):
        run_notebook("kaggle_folds", kill_at_epoch=16)
    os.renames(
        working_directory / "kaggle/working",
        previous_output := working_directory / "kaggle/input/notebooks/me/version-1",
    )
    original_mtimes = {path: path.stat().st_mtime_ns for path in previous_output.rglob("*")}
    output, mime_types = run_notebook("kaggle_folds")
    assert output.count("already finished") == 1
    assert re.search(r"Resuming at step \d+, in epoch [56]", output)
    assert "out-of-fold accuracy: 0.9" in output
    assert {"text/html", "image/png"} <= mime_types
    runs = tpukit.list_runs(working_directory / "kaggle/working")
    assert [(run.name, run.status) for run in runs] == [(f"fold{i}", "finished") for i in range(3)]
    assert {path: path.stat().st_mtime_ns for path in previous_output.rglob("*")} == original_mtimes


def test_tensorflow_notebook_trains_with_remote_worker_and_bucket(
    run_notebook, gcs, bucket, working_directory, monkeypatch
):
    pytest.importorskip("tensorflow")
    with WorkerProcess() as worker:
        monkeypatch.setenv("COLAB_TPU_ADDR", worker.address)
        monkeypatch.setenv("TPUKIT_BUCKET", bucket)
        output, _ = run_notebook("tensorflow_remote_worker")
    assert f"Saving checkpoints to gs://{bucket}/" in output
    assert "verified it in a fresh process" in output
