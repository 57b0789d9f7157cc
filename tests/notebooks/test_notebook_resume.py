"""Kills and reruns realistic notebooks. Plain Keras decides whether an edit changes the weights."""

import importlib.util
import os
import subprocess

import pytest

from tests.conftest import PLATFORM_ENV_PREFIXES
from tests.notebooks.catalog import NOTEBOOKS, SCRIPT_DIRECTORY
from tests.notebooks.runner import NotebookRunner
from tests.support.process import start_python
from tests.support.training import requires_jax_backend

pytestmark = [
    pytest.mark.keras,
    pytest.mark.backend_independent,
    pytest.mark.xdist_group("notebook_resume"),  # One worker has the cached results.
    requires_jax_backend,
]
MIN_KEPT_FRACTION = 0.9


def list_missing_modules(notebook):
    return [name for name in notebook.required_modules if not importlib.util.find_spec(name)]


def create_parameter(notebook, *edits):
    missing_modules = list_missing_modules(notebook)
    marks = [pytest.mark.skipif(bool(missing_modules), reason=f"requires {missing_modules}")]
    marks += [pytest.mark.slow] * notebook.is_slow
    test_id = "-".join(value.name for value in (notebook, *edits))
    return pytest.param(notebook, *edits, marks=marks, id=test_id)


parametrize_notebooks = pytest.mark.parametrize("notebook", list(map(create_parameter, NOTEBOOKS)))


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    code = "from tests.notebooks.fork_server import serve_requests; serve_requests()"
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in [name for name in os.environ if name.startswith(PLATFORM_ENV_PREFIXES)]:
            monkeypatch.delenv(name)
        server = start_python(code, stdin=subprocess.PIPE, stderr=None)
    with server:
        yield NotebookRunner(server, tmp_path_factory.mktemp("notebooks"))


def get_reference_result(runner, notebook):
    """Returns a plain run of `notebook`, after checking that a second plain run agrees."""
    first, second = (runner.run_plain(notebook, repetition=index) for index in range(2))
    assert first.weight_digests
    assert first.weight_digests == second.weight_digests, "Plain Keras is not deterministic here."
    return first


def is_harmless(runner, notebook, edit):
    expected = get_reference_result(runner, notebook)
    return runner.run_plain(notebook, edit).weight_digests == expected.weight_digests


def test_catalog_lists_every_script_and_each_edit_applies():
    assert {notebook.name for notebook in NOTEBOOKS} == {
        path.stem for path in SCRIPT_DIRECTORY.glob("*.py")
    }
    for notebook in NOTEBOOKS:
        for edit in notebook.edits:
            compile(notebook.read_source(edit, is_seeded=False), notebook.name, "exec")


@parametrize_notebooks
def test_uninterrupted_run_changes_no_weight_rng_or_log(runner, notebook):
    expected, actual = get_reference_result(runner, notebook), runner.run_uninterrupted(notebook)
    assert actual.weight_digests == expected.weight_digests
    assert actual.rng_digests == expected.rng_digests
    assert actual.fit_outputs == expected.fit_outputs


@parametrize_notebooks
def test_seeded_resume_is_bit_equal_and_verified(runner, notebook):
    expected, actual = get_reference_result(runner, notebook), runner.rerun_after_crash(notebook)
    assert actual.has_resumed(notebook), actual.stderr
    all_steps = runner.run_uninterrupted(notebook).steps
    assert actual.steps == all_steps[-len(actual.steps) :]
    repeated_step_count = actual.steps.index(notebook.crash_step) + 1
    assert 3 <= repeated_step_count <= 5
    assert actual.weight_digests == expected.weight_digests, actual.stderr
    assert "The resume was checked" in actual.stderr


@parametrize_notebooks
@pytest.mark.parametrize("is_new_vm", [False, True])
def test_each_fit_leaves_the_outputs_of_plain_keras(runner, notebook, is_new_vm):
    expected = get_reference_result(runner, notebook)
    actual = runner.rerun_after_crash(notebook, is_new_vm=is_new_vm)
    assert actual.has_resumed(notebook), actual.stderr
    assert len(actual.fit_outputs) == len(expected.fit_outputs)
    for actual_outputs, expected_outputs in zip(
        actual.fit_outputs, expected.fit_outputs, strict=True
    ):
        assert actual_outputs["attributes"] == expected_outputs["attributes"]
        # On the same disk, an early fit also finds the files of the later ones.
        assert actual_outputs["files"].items() >= expected_outputs["files"].items()
    assert actual.fit_outputs[-1] == expected.fit_outputs[-1]


@parametrize_notebooks
def test_unseeded_rerun_resumes(runner, notebook):
    actual = runner.rerun_after_crash(notebook, is_seeded=False)
    assert actual.has_resumed(notebook), actual.stderr
    assert actual.steps[0][0] == notebook.crash_step[0], actual.stderr


@pytest.mark.parametrize(
    ("notebook", "edit"),
    [create_parameter(notebook, edit) for notebook in NOTEBOOKS for edit in notebook.edits],
)
def test_edited_rerun_ends_with_the_weights_of_plain_keras(runner, notebook, edit):
    actual = runner.rerun_after_crash(notebook, edit)
    if not is_harmless(runner, notebook, edit):
        assert not actual.has_resumed(notebook), actual.stderr
    assert actual.weight_digests == runner.run_plain(notebook, edit).weight_digests, actual.stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)  # Without cached results, this test runs every edit.
def test_most_harmless_edits_keep_the_run(runner, capsys):
    notebooks = [notebook for notebook in NOTEBOOKS if not list_missing_modules(notebook)]
    edits = [(notebook, edit) for notebook in notebooks for edit in notebook.edits]
    harmless_edits = [pair for pair in edits if is_harmless(runner, *pair)]
    restarted_edits = [
        f"{notebook.name}-{edit.name}"
        for notebook, edit in harmless_edits
        if not runner.rerun_after_crash(notebook, edit).has_resumed(notebook)
    ]
    kept_count = len(harmless_edits) - len(restarted_edits)
    with capsys.disabled():
        print(
            f"\n{kept_count} of {len(harmless_edits)} harmless edits kept the run, and "
            f"{len(edits) - len(harmless_edits)} edits changed the weights. "
            f"Harmless edits that started a new run: {restarted_edits}"
        )
    assert 0 < len(harmless_edits) < len(edits)
    assert kept_count >= MIN_KEPT_FRACTION * len(harmless_edits), restarted_edits
