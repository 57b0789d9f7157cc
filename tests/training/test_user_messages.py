"""Tests the summary, error notes and accelerator warnings that users see."""

import json
import re

import pytest

import tpukit
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    IS_JAX_BACKEND,
    IS_LEGACY_KERAS,
    CrashAtBatch,
    SimulatedCrash,
    build_linear_model,
    keras,
    run_training,
)
from tpukit import cli
from tpukit.training import accelerator

pytestmark = pytest.mark.keras


def test_fit_logs_one_line_summary(read_stderr):
    def make_job():
        return build_linear_model(), ARRAY_FIT_KWARGS

    with pytest.raises(SimulatedCrash):
        run_training(make_job, tpukit.SafeCheckpoint(save_freq=6), CrashAtBatch((1, 1)))
    assert "Trained" not in read_stderr()
    run_training(make_job, tpukit.SafeCheckpoint(save_freq=6))
    seconds_pattern = r"([\d.]+) s"
    summary_match = re.fullmatch(
        rf"tpukit: Trained 18 steps in {seconds_pattern}. "
        rf"Saving 3 checkpoints took {seconds_pattern} of that \([\d.]+%\). "
        rf"Resuming spared 6 steps and {seconds_pattern}.",
        read_stderr().splitlines()[-1],
    )
    assert float(summary_match[1]) >= float(summary_match[2])
    assert float(summary_match[3]) > 0


def test_known_error_in_fit_has_explanation_note():
    def raise_disconnect_error():
        raise OSError(107, "Transport endpoint is not connected", "/content/drive/MyDrive/a")

    for action, expected_note_count in (raise_disconnect_error, 1), (lambda: 1 / 0, 0):
        with pytest.raises((OSError, ZeroDivisionError)) as exc_info:
            run_training(
                lambda: (build_linear_model(), ARRAY_FIT_KWARGS),
                tpukit.SafeCheckpoint(),
                CrashAtBatch((0, 0), action),
            )
        assert (
            "".join(getattr(exc_info.value, "__notes__", [])).count("force_remount")
            == expected_note_count
        )


@pytest.mark.parametrize("env_variable", ["COLAB_TPU_1VM", "ISTPUVM", "NO_TPU"])
def test_tpu_vm_training_on_cpu_logs_warning(monkeypatch, capsys, env_variable):
    for name, value in {
        env_variable: "1",
        "KAGGLE_KERNEL_RUN_TYPE": "1",
        "JAX_PLATFORMS": "cpu",
    }.items():
        monkeypatch.setenv(name, value)
    expected_hint = '["JAX_PLATFORMS"] = "tpu"' if IS_JAX_BACKEND else '["KERAS_BACKEND"] = "jax"'
    tpukit.connect()
    if not IS_LEGACY_KERAS:
        keras.distribution.set_distribution(None)
    run_training(
        lambda: (build_linear_model(), ARRAY_FIT_KWARGS | {"epochs": 1}),
        tpukit.SafeCheckpoint("run"),
    )
    cli.main(["doctor", "--json"])
    stdout, stderr = capsys.readouterr()
    messages = stderr + (json.loads(stdout)["accelerator"]["fix"] or "")
    assert messages.count(expected_hint) == (0 if env_variable == "NO_TPU" else 3)


@pytest.mark.parametrize(
    ("backend", "installed_package", "expected_hint"),
    [
        ("jax", "", "jax[tpu]"),
        ("jax", "libtpu", ""),
        ("tensorflow", "tensorflow-cpu", "KERAS_BACKEND"),
        ("tensorflow", "tensorflow-tpu", ""),
        ("torch", "tensorflow-tpu", "KERAS_BACKEND"),
    ],
)
def test_tpu_setup_hint_matches_backend_and_installed_package(
    monkeypatch, backend, installed_package, expected_hint
):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(
        accelerator.metadata, "distributions", lambda name: [1] * (name == installed_package)
    )
    assert expected_hint in accelerator.get_tpu_setup_hint(backend)
    assert bool(expected_hint) == bool(accelerator.get_tpu_setup_hint(backend))
