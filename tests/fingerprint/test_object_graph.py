"""Tests which edits change the fields of an object graph, and how callbacks are classified."""

import pytest

from tests.support import cells
from tests.support.training import keras
from tpukit.fingerprint import callback_graphs, comparison
from tpukit.fingerprint.object_graph import ObjectGraph

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]

LOADER_SOURCE = """
WEIGHTS, queue = {"cat": 1.0, "dog": 2.0}, [1, 2]
def load_weight(name, scale=0.5):
    print(name)
    return dict(WEIGHTS).get(name, 0) * scale * len(queue)
"""


@pytest.mark.parametrize(
    ("old_text", "new_text", "is_different"),
    [
        ("scale=0.5", "scale=0.7", True),
        ('"dog"', '"fox"', True),
        ("print(name)", "print(name, queue.pop())", True),
        ("print(name)", "print(name, scale)", False),
    ],
)
def test_edit_to_a_function_changes_its_fields(old_text, new_text, is_different):
    saved, current = (
        ObjectGraph([("loader", "loader", cells.run_cell(source)["load_weight"])], {}).fields
        for source in (LOADER_SOURCE, LOADER_SOURCE.replace(old_text, new_text))
    )
    assert bool(comparison.diff_fields(saved, current, {})) == is_different


@pytest.mark.parametrize(
    ("expression", "modifies_training"),
    [("np.random.rand()", True), ("choice([1, 2])", True), ("np.random.default_rng(0)", False)],
)
def test_callback_that_samples_from_a_global_rng_modifies_training(expression, modifies_training):
    source = (
        "import numpy as np; from random import choice\n"
        f"callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: {expression})"
    )
    callback = cells.run_cell(source, keras=keras)["callback"]
    [entry] = callback_graphs.traverse_callbacks([callback], {}, set())
    assert entry.modifies_training == modifies_training
