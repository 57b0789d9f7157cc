"""Tests the tables and plots of runs, and how a directory and a name select runs."""

import json
import shutil
import time
from datetime import timedelta
from pathlib import Path

import pytest

import tpukit
from tests.support.training import X, Y, build_linear_model, keras, reset_process_state
from tpukit import cli, environment
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.runs.display import CheckpointList
from tpukit.fingerprint import comparison
from tpukit.fingerprint.comparison import FingerprintSection

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]


def train_run(name, learning_rate=0.01, epochs=2, directory=None, **checkpoint_kwargs):
    keras.utils.set_random_seed(0)
    (model := build_linear_model()).optimizer.learning_rate = learning_rate
    checkpoint = tpukit.SafeCheckpoint(directory, name=name, **checkpoint_kwargs)
    fit_kwargs = {"validation_data": (X, Y), "batch_size": 8, "verbose": 0}
    return model.fit(X, Y, epochs=epochs, callbacks=[checkpoint], **fit_kwargs).history


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_list_runs_and_ls_compare_the_runs_in_the_default_directory(capsys):
    assert (tpukit.list_runs(), tpukit.list_checkpoints()) == ([], [])
    history = train_run("<b>", monitor="val_loss", mode="max")
    train_run("fast", 0.1, 3, monitor="val_loss")
    first, second = runs = tpukit.list_runs()
    assert (first.name, first.step, first.epoch, first.status) == ("<b>", 12, 2, "finished")
    assert (first.best, first.best_epoch, first.parent) == (max(history["val_loss"]), 1, None)
    assert second.settings == {"learning rate": "0.1"}
    assert "&lt;b&gt;" in runs._repr_html_()
    assert f"val_loss {first.best:.4g} at epoch 1" in runs._repr_html_()
    assert get_legend_labels(runs.plot()) == ["<b>", "fast", "best"]
    assert [c.epoch for c in tpukit.list_checkpoints(name="<b>")] == [1, 2]
    capsys.readouterr()
    assert cli.main(["ls"]) == 0
    assert str(runs) in capsys.readouterr().out
    assert cli.main(["ls", "--name", "fast", "--json"]) == 0
    assert [entry["id"] for entry in json.loads(capsys.readouterr().out)] == [second.id]
    assert cli.main(["verify", "--name", first.id]) == 0
    assert second.id not in capsys.readouterr().out


def test_kaggle_output_is_read_from_its_root_or_its_archive():
    train_run("fold0", directory="output/tpukit-checkpoints")
    train_run(None, 0.1, 1, directory="output/models/fold1")
    Path("zipped").mkdir()
    archive = shutil.make_archive("zipped/_output_", "zip", "output")
    for directory in "output", "zipped", archive:
        assert {run.name for run in tpukit.list_runs(directory)} == {"fold0", "models/fold1"}
        assert tpukit.restore(build_linear_model(), directory, name="fold0").epoch == 2
        assert cli.main(["verify", directory]) == 0


def test_default_directory_includes_the_inputs_of_a_kaggle_notebook(monkeypatch):
    train_run("fold0", directory="input/training/tpukit-checkpoints")
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setattr(environment, "KAGGLE_INPUT", Path("input").absolute())
    monkeypatch.setattr(environment, "KAGGLE_WORKING", Path("working").absolute())
    assert tpukit.restore(build_linear_model(), name="fold0").epoch == 2


def test_last_trained_run_does_not_depend_on_the_clock(monkeypatch):
    def train_with_clock_offset(name, epochs, offset_seconds):
        reset_process_state()
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: time.time_ns() / 1e9 + offset_seconds)
            train_run(name, epochs=epochs)
        return tpukit.list_checkpoints()[-1].epoch

    assert train_with_clock_offset("first", 1, 86400) == 1
    assert train_with_clock_offset("second", 2, 0) == 2
    assert train_with_clock_offset("first", 3, -86400) == 3


def test_paused_run_has_no_best_checkpoint_yet():
    train_run("fold0", monitor="val_loss", max_time=timedelta(microseconds=1))
    [run] = runs = tpukit.list_runs()
    assert (run.status, run.best) == ("paused", None)
    assert "epoch 0/2" in str(runs)
    with pytest.raises(tpukit.TpukitError, match="no saved epoch has a finite val_loss"):
        tpukit.restore(build_linear_model(), which="best")


def test_plot_marks_events_and_escapes_metric_names():
    name = "<script>$\\bad$"
    history = {
        "epochs": [[5, {name: 1, f"val_{name}": 2}]],
        "batches": [[1, {name: 3}], [3, {name: 2}]],
        "monitor": [f"val_{name}", "max"],
        "saves": [3, 5],
        "crashes": [4],
        "interrupts": [2],
    }
    checkpoints = CheckpointList([Checkpoint(5, 1, {name: 0.5}, score=-2.0, log=history)])
    assert ">&lt;script&gt;" in checkpoints._repr_html_()
    (figure := checkpoints.plot()).savefig("plot.png")
    expected_labels = ["training", "validation", "best", "saves", "interrupts", "crashes"]
    assert get_legend_labels(figure) == expected_labels
    training, _, best = (line.get_xydata().tolist() for line in figure.axes[0].lines)
    assert (training, best) == ([[1, 3], [3, 2], [5, 1]], [[5, 2]])


def test_settings_show_values_and_omit_digests_that_other_settings_explain():
    def make_fingerprint(units, code, weights):
        labels = {"units": "units", "code": "code"}
        return {
            "train_step": FingerprintSection({"units": units, "code": code}, labels=labels),
            "initial_values": FingerprintSection({"weights": weights}),
            "settings": FingerprintSection({"rates": f"#{units}"}, summaries={"rates": units}),
        }

    runs = [("8", "#a", "#1"), ("16", "#b", "#2"), ("32", "#b", "#3"), ("8", "#a", "#4")]
    fingerprints = [make_fingerprint(*run) for run in runs]
    assert comparison.list_distinguishing_fields(fingerprints[:3], list("xyz")) == [
        {"units": "8", "code": "original", "rates": "8"},
        {"units": "16", "code": "changed", "rates": "16"},
        {"units": "32", "code": "as in y", "rates": "32"},
    ]
    assert comparison.list_distinguishing_fields(fingerprints[::3], list("xw")) == [
        {"weights": "original"},
        {"weights": "changed"},
    ]
