"""Checkpoints that an earlier commit wrote still resume, and new ones have the same keys."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from tests.checkpoint.format import sample_jobs
from tests.support.process import ROOT
from tests.support.training import requires_jax_backend, reset_process_state

pytestmark = pytest.mark.keras

# Commit 53991b9 wrote format 1, and commit 9711fb1 wrote format 2.
SAMPLE_DIRECTORIES = sorted(ROOT.glob("tests/fixtures/format-*/sample-jobs"))
requires_sample_keras = pytest.mark.skipif(
    tuple(map(int, sample_jobs.keras.__version__.split(".")[:2])) < (3, 16),
    reason="Keras 3.16 trained the samples, and older versions load other batches",
)
for_each_format = pytest.mark.parametrize(
    "samples", SAMPLE_DIRECTORIES, ids=lambda path: path.parent.name
)


@requires_jax_backend
@requires_sample_keras
@for_each_format
def test_stored_fit_resumes(samples, read_stderr):
    expected_model, expected_history = sample_jobs.run_fit()
    shutil.copytree(samples, ".", dirs_exist_ok=True)
    reset_process_state()
    model, history = sample_jobs.run_fit(sample_jobs.create_checkpoint_callback())
    assert "Resuming at step 10, in epoch 3" in read_stderr()
    # The first ten steps ran on another processor, which may round differently.
    assert history.history["loss"] == pytest.approx(expected_history.history["loss"], rel=1e-4)
    for actual, expected in zip(model.get_weights(), expected_model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@for_each_format
def test_stored_loop_resumes(samples):
    _, expected_state = sample_jobs.run_loop(last_step=5)
    shutil.rmtree("loop")
    shutil.copytree(samples / "loop", "loop")
    first_step, state = sample_jobs.run_loop(last_step=5)
    assert first_step == 4
    np.testing.assert_equal(state, expected_state)


def iterate_keys(value, path=""):
    """Yields the path of each key in the JSON `value`, including the keys of a saved tree."""
    if isinstance(value, dict):
        for key, child in value["dict"] if "dict" in value else value.items():
            yield f"{path}/{key}"
            yield from iterate_keys(child, f"{path}/{key}")
    elif isinstance(value, list):
        for child in value:
            yield from iterate_keys(child, path)


def collect_keys(directory):
    """Returns the file names and keys under `directory`, without digests and indices."""
    keys = set()
    for path in filter(Path.is_file, directory.glob("[!.]*/**/*")):
        name = str(path.relative_to(directory))
        if path.suffix == ".json":
            keys |= set(iterate_keys(json.loads(path.read_text()), name))
        else:
            with safe_open(path, "numpy") as file:
                keys |= {f"{name}/{key}" for key in (*file.keys(), *file.metadata())}
    return {re.sub(r"[0-9a-f]{8,}|\d+", "N", key) for key in keys}


@requires_jax_backend
@requires_sample_keras
def test_new_files_have_the_stored_keys():
    sample_jobs.write_samples()
    missing_keys = collect_keys(SAMPLE_DIRECTORIES[-1]) - collect_keys(Path.cwd())
    assert missing_keys == {"fit/run-N-N/N.json/state/files"}  # `outputs` has replaced it.
