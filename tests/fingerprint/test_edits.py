"""Tests that no edit that changes the weights resumes, and that nearly every other edit does."""

import contextlib
import shutil

import pytest

import tpukit
from tests.fingerprint.edits import (
    BACKEND_DEPENDENT_MISMATCHES,
    FALSE_MISMATCHES,
    MISMATCHES_WITHOUT_SOURCE,
    MISMATCHES_WITHOUT_TRACE,
    NONDETERMINISTIC_EDITS,
    NOTEBOOKS,
    RESUMED_IF_UNSEEDED,
    Edit,
)
from tests.support import cells
from tests.support.training import (
    IS_LEGACY_KERAS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    keras,
    requires_tensorflow,
    reset_process_state,
)
from tpukit.fingerprint import sections

pytestmark = [
    pytest.mark.keras,
    pytest.mark.skipif(IS_LEGACY_KERAS, reason="the notebooks are written for Keras 3"),
]

CRASH_POSITION = (1, 2)
NOTEBOOK_NAMES = [
    pytest.param(name, marks=[requires_tensorflow] if name == "tf.data" else [])
    for name in NOTEBOOKS
]
SEEDS = [1, pytest.param(None, marks=pytest.mark.backend_independent)]


def run_notebook(source, seed, *extra_callbacks, has_source=True):
    """Trains as a new process would, and returns the weights, or None after a crash."""
    reset_process_state()
    if seed is not None:
        keras.utils.set_random_seed(seed)
    namespace = cells.run_cell(source, has_source, keras=keras, SEED=seed)
    model, callbacks = namespace["model"], [*namespace["callbacks"], *extra_callbacks]
    with contextlib.suppress(SimulatedCrash):
        model.fit(**namespace["fit_kwargs"], epochs=4, verbose=0, callbacks=callbacks)
        return [weight.tobytes() for weight in model.get_weights()]
    return None


class CrashedNotebook:
    """Crashes `source` at `CRASH_POSITION`, and reruns edits against copies of its checkpoints."""

    def __init__(self, source, seed, has_source=True):
        self.source, self.seed, self.has_source = source, seed, has_source
        self._run(source, CrashAtBatch(CRASH_POSITION))
        shutil.move("tpukit-checkpoints", "crashed")

    def _run(self, source, *callbacks):
        checkpoint = tpukit.SafeCheckpoint(save_freq=1)
        return run_notebook(source, self.seed, checkpoint, *callbacks, has_source=self.has_source)

    def apply_edit(self, edit):
        assert edit.old in self.source
        return self.source.replace(edit.old, edit.new)

    def rerun(self, edit, should_finish=False):
        """Returns the first position that is trained after `edit`, and the final weights."""
        shutil.copytree("crashed", "tpukit-checkpoints")
        recorder, crash = BatchRecorder(), CrashAtBatch(None if should_finish else (0, 0))
        weights = self._run(self.apply_edit(edit), recorder, crash)
        shutil.rmtree("tpukit-checkpoints")
        return recorder.batches[0], weights


def assert_recorded_outcomes(name, notebook, read_stderr, extra_mismatches=()):
    """Asserts that each edit of the notebook `name` resumes, or reports its recorded fragment."""
    failures = []
    for label, edit in NOTEBOOKS[name][1].items():
        read_stderr()
        start, message = notebook.rerun(edit)[0], read_stderr()
        is_order_ignored = notebook.seed is None and (name, label) in RESUMED_IF_UNSEEDED
        if (name, label) in extra_mismatches:
            is_expected = start == (0, 0)
        elif edit.fragment is None or is_order_ignored:
            is_expected = start == CRASH_POSITION
        else:
            is_reported = edit.fragment in message and 'name="run-0001-' in message
            is_expected = start == (0, 0) and (is_reported or not notebook.has_source)
        if not is_expected:
            failures.append(f"{label} started at {start}:\n{message}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_seeded_edits_have_their_recorded_outcomes(name, read_stderr):
    assert_recorded_outcomes(name, CrashedNotebook(NOTEBOOKS[name][0], 1), read_stderr)


@pytest.mark.backend_independent
@pytest.mark.parametrize(
    "name", [pytest.param("arrays", marks=pytest.mark.slow), *NOTEBOOK_NAMES[1:]]
)
def test_unseeded_edits_have_their_recorded_outcomes(name, read_stderr):
    assert_recorded_outcomes(name, CrashedNotebook(NOTEBOOKS[name][0], None), read_stderr)


def test_at_least_90_percent_of_harmless_edits_resume():
    """`test_edits_agree_with_plain_keras` verifies the recorded outcomes that are counted here."""
    resumed_count = sum(
        edit.fragment is None and (name, label) not in NONDETERMINISTIC_EDITS
        for name, (_, edits) in NOTEBOOKS.items()
        for label, edit in edits.items()
        if edit.old != edit.new
    )
    assert resumed_count >= 0.9 * (resumed_count + len(FALSE_MISMATCHES))


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_edits_agree_with_plain_keras(name):
    source, edits = NOTEBOOKS[name]
    original_weights = run_notebook(source, 1)
    assert run_notebook(source, 1) == original_weights, "Two unedited plain runs differ."
    notebook, failures = CrashedNotebook(source, 1), []
    for label, edit in edits.items():
        if (name, label) in NONDETERMINISTIC_EDITS:
            continue
        is_harmless = run_notebook(notebook.apply_edit(edit), 1) == original_weights
        start, weights = notebook.rerun(edit, should_finish=is_harmless)
        is_false_mismatch = (name, label) in FALSE_MISMATCHES | BACKEND_DEPENDENT_MISMATCHES
        if start != (CRASH_POSITION if is_harmless and not is_false_mismatch else (0, 0)):
            failures.append(f"{label}: started at {start}, with {is_harmless=}")
        elif is_harmless and weights != original_weights:
            failures.append(f"{label}: ended with other weights than plain Keras")
        # Whether a rare augmentation ever applies depends on the Keras version.
        elif not is_false_mismatch and is_harmless != (edit.fragment is None):
            failures.append(f"{label}: the recorded outcome contradicts {is_harmless=}")
    assert not failures, "\n".join(failures)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
def test_edits_on_another_processor(name, seed, read_stderr, monkeypatch):
    """As after an upgrade, the traces are not comparable, so the settings and the code decide."""
    notebook = CrashedNotebook(NOTEBOOKS[name][0], seed)
    monkeypatch.setattr(sections, "_read_processor_features", lambda: "another")
    assert_recorded_outcomes(name, notebook, read_stderr, MISMATCHES_WITHOUT_TRACE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a DataFrame", "a generator"])
def test_edits_to_code_without_source(name, read_stderr):
    notebook = CrashedNotebook(NOTEBOOKS[name][0], 1, has_source=False)
    assert_recorded_outcomes(name, notebook, read_stderr, MISMATCHES_WITHOUT_SOURCE)


@pytest.mark.slow
@pytest.mark.backend_independent
def test_a_seeded_notebook_whose_loader_has_an_unseeded_rng_resumes():
    source, edits = NOTEBOOKS["a DataFrame"]
    notebook = CrashedNotebook(source.replace("default_rng(SEED)", "default_rng()"), 1)
    assert notebook.rerun(edits["none"])[0] == CRASH_POSITION


@pytest.mark.parametrize(
    ("seed", "new_cache", "expected_start"),
    [
        (None, "{100: 1, 102: 1}", CRASH_POSITION),
        (None, "{100: 2, 101: 1}", (0, 0)),
        (1, "{100: 1, 102: 1}", (0, 0)),
    ],
    ids=["other keys", "another value", "other keys with a seed"],
)
@pytest.mark.backend_independent
def test_unseeded_run_compares_only_the_values_of_a_loaders_cache(seed, new_cache, expected_start):
    source = NOTEBOOKS["a DataFrame"][0].replace("config, {}", "config, {100: 1, 101: 1}")
    edit = Edit("{100: 1, 101: 1}", new_cache)
    assert CrashedNotebook(source, seed).rerun(edit)[0] == expected_start
