"""Tests the probe that runs on an untested Keras, with edited copies of the installed `fit`."""

import inspect
import os
import sys
from pathlib import Path

import pytest

import tpukit
from tests.support import process
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    build_linear_model,
    keras,
    mark_slow_except,
    run_training,
)
from tpukit import TpukitError
from tpukit.training import compatibility

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]

RESET_CALL, EPOCH_BEGIN_CALL = "self.reset_metrics()", "callbacks.on_epoch_begin(epoch)"
INCOMPATIBLE_EDITS = {
    "omits a call": (RESET_CALL, "pass"),
    "uses another argument": (RESET_CALL, f"{RESET_CALL} if shuffle else None"),
    "changes weights": (RESET_CALL, f"{RESET_CALL}; self.weights[0].assign(self.weights[0] * 0.9)"),
    "calls another hook": (EPOCH_BEGIN_CALL, f"{EPOCH_BEGIN_CALL}; callbacks.on_predict_begin()"),
    "renames val_x": ("val_x", "x_val"),
}
# The probe's process imports this as `sitecustomize`, so that it sees the same edited Keras.
SITE_CODE = """
import importlib, inspect, textwrap
keras = importlib.import_module({package!r})
fit = inspect.unwrap(keras.Model.fit)
namespace = dict(fit.__globals__)
exec(textwrap.dedent(inspect.getsource(fit)).replace({old!r}, {new!r}), namespace)
keras.Model.fit = namespace["fit"]
"""


def make_job():
    return build_linear_model(), ARRAY_FIT_KWARGS


@pytest.fixture
def install_next_keras(monkeypatch):
    """Returns a function that gives Keras an untested version, and replaces text in its `fit`."""

    def install(old, new):
        assert old in inspect.getsource(keras.Model.fit)
        Path("site").mkdir()
        code = SITE_CODE.format(package=keras.__name__, old=old, new=new)
        Path("site/sitecustomize.py").write_text(code)
        monkeypatch.setattr(sys, "path", [os.path.abspath("site"), str(process.ROOT), *sys.path])

    monkeypatch.setattr(keras, "__version__", "9.0.0")
    compatibility._find_differences.cache_clear()
    return install


def test_equivalent_loop_trains_and_is_probed_once_per_version(install_next_keras, read_stderr):
    install_next_keras(RESET_CALL, f"{RESET_CALL}; new_name = sorted([epoch])")
    assert run_training(make_job, tpukit.SafeCheckpoint("first")) == run_training(make_job)
    stderr = read_stderr()
    assert "Comparing" in stderr
    assert "9.0.0, but the two loops agree" in stderr
    compatibility._find_differences.cache_clear()
    run_training(make_job, tpukit.SafeCheckpoint("second"))
    assert "Comparing" not in read_stderr()


@pytest.mark.parametrize("edit_name", mark_slow_except(INCOMPATIBLE_EDITS, "omits a call"))
def test_different_loop_is_rejected_before_training_or_writing(install_next_keras, edit_name):
    install_next_keras(*INCOMPATIBLE_EDITS[edit_name])
    recorder = BatchRecorder()
    with pytest.raises(TpukitError, match=r"(?s)9\.0\.0 trains differently.*Nothing was trained"):
        run_training(make_job, tpukit.SafeCheckpoint("run"), recorder)
    assert (recorder.batches, Path("run").exists()) == ([], False)


@pytest.mark.usefixtures("install_next_keras")
def test_probe_that_cannot_run_warns_and_is_not_cached(monkeypatch, read_stderr):
    monkeypatch.setattr(compatibility, "PROBE_TIMEOUT_SECONDS", 0.01)
    run_training(make_job, tpukit.SafeCheckpoint("run"))
    assert "could not run" in read_stderr()
    assert not Path(".cache/probes").exists()


def test_tested_version_is_not_probed(read_stderr):
    run_training(make_job, tpukit.SafeCheckpoint("run"))
    assert "not tested" not in read_stderr()
