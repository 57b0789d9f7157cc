"""Interrupts each recipe of `docs/recipes.md`, and compares its result with plain Keras."""

import itertools
import os
import shutil

import numpy as np
import pytest

from tests.support.recipes import get_weight_bytes, read_cells, run_recipe, run_with_plain_keras
from tests.support.training import SimulatedCrash, requires_jax_backend
from tpukit import environment
from tpukit.training import time_limit

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent, requires_jax_backend]


def crash_and_rerun(source_code, crash_epoch_count):
    with pytest.raises(SimulatedCrash):
        run_recipe(source_code, crash_epoch_count)
    return run_recipe(source_code)


def test_added_epochs_continue_the_run():
    first_cell, second_cell = read_cells("Add epochs")
    run_recipe(first_cell)
    namespace, trained_epochs = crash_and_rerun(second_cell, 1)
    assert trained_epochs == [4]
    assert get_weight_bytes(namespace) == get_weight_bytes(run_with_plain_keras(second_cell))


def test_lower_learning_rate_continues_the_run():
    first_cell, second_cell = read_cells("Lower the learning rate")
    run_recipe(first_cell)
    namespace, trained_epochs = crash_and_rerun(second_cell, 1)
    expected = run_with_plain_keras(
        "schedule = keras.callbacks.LearningRateScheduler(lambda i: 0.01 if i < 3 else 0.001)\n"
        "model = build_model()\nmodel.fit(x, y, epochs=5, callbacks=[schedule])"
    )
    assert trained_epochs == [4]
    assert get_weight_bytes(namespace) == get_weight_bytes(expected)


def test_second_phase_resumes_after_first_is_restored():
    [cell] = read_cells("Freeze")
    namespace, trained_epochs = crash_and_rerun(cell, 3)
    assert trained_epochs == [1, 2]
    assert get_weight_bytes(namespace) == get_weight_bytes(run_with_plain_keras(cell))


def test_best_experiment_is_restored():
    [cell] = read_cells("Compare experiments")
    namespace, trained_epochs = crash_and_rerun(cell, 7)
    # The validation loss of the best run is lowest after two of its three epochs.
    expected = run_with_plain_keras(
        "model = build_model(0.03)\nmodel.fit(x, y, validation_split=0.25, epochs=2)"
    )
    assert (trained_epochs, namespace["best_run"].name) == ([1, 2], "lr-0.03")
    assert get_weight_bytes(namespace) == get_weight_bytes(expected)


def test_folds_span_kaggle_versions_and_predict_from_last_output(working_directory, monkeypatch):
    def attach_output_as_only_input():
        shutil.rmtree(environment.KAGGLE_INPUT, ignore_errors=True)
        os.renames(environment.KAGGLE_WORKING, environment.KAGGLE_INPUT / "notebooks/me/training")
        environment.KAGGLE_WORKING.mkdir()

    def is_second_fold_under_way(max_time):
        is_second_fold = any(environment.KAGGLE_WORKING.glob("*/run-0002-*"))
        return is_second_fold and next(boundary_counter) > 8  # within its second epoch

    boundary_counter = itertools.count()
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setattr(environment, "KAGGLE_INPUT", working_directory / "kaggle/input")
    monkeypatch.setattr(environment, "KAGGLE_WORKING", working_directory / "kaggle/working")
    environment.KAGGLE_WORKING.mkdir(parents=True)
    [training_cell], [inference_cell] = read_cells("Train folds"), read_cells("Predict offline")
    with monkeypatch.context() as clock_patch:
        clock_patch.setattr(time_limit, "is_time_limit_reached", is_second_fold_under_way)
        namespace, _ = run_recipe(training_cell)
    assert (namespace["fold"], namespace["checkpoint"].paused) == (1, True)
    attach_output_as_only_input()
    namespace, trained_epochs = run_recipe(training_cell)
    assert not namespace["checkpoint"].paused
    assert trained_epochs.count(0) == 1
    attach_output_as_only_input()
    predictions = run_recipe(inference_cell)[0]["predictions"]
    # The validation loss falls in every epoch, so each fold's last weights are its best.
    expected = run_with_plain_keras(
        f"outputs = []\n{training_cell}    outputs.append(model.predict(x))"
    )["outputs"]
    assert np.array_equal(predictions, np.mean(expected, axis=0))
