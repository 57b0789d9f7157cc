"""Tests `name=`, `resume="latest"` and `resume="best"`, finished runs, and the seed hint."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest

import tpukit
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    X,
    Y,
    build_linear_model,
    compile_model,
    keras,
    reset_process_state,
    run_training,
)
from tpukit.errors import RunMismatchError, UsageError
from tpukit.fingerprint.process_state import process_state

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]

SEED_HINT = 'keras.utils.set_random_seed(0), or name= with resume="latest"'


class Session(NamedTuple):
    """Holds the outcome of one `fit` call. `start` is None if it trained no batch."""

    run_id: str
    start: tuple[int, int] | None
    result: Any


def create_job(rate=0.01, **fit_kwargs):
    def make_job():
        model = compile_model(build_linear_model(), keras.optimizers.SGD(rate))
        return model, ARRAY_FIT_KWARGS | fit_kwargs

    return make_job


def run_session(make_job, crash_position=None, *callbacks, seed=1, **options):
    """Trains as a new process would, with `SafeCheckpoint(**options)`, until `crash_position`."""
    checkpoint, recorder = tpukit.SafeCheckpoint(**{"save_freq": 1} | options), BatchRecorder()
    callbacks = [*callbacks, checkpoint, recorder, CrashAtBatch(crash_position)]
    result = None
    if crash_position:
        with pytest.raises(SimulatedCrash):
            run_training(make_job, *callbacks, seed=seed)
    else:
        result = run_training(make_job, *callbacks, seed=seed)
    return Session(Path(checkpoint.run_directory).name, next(iter(recorder.batches), None), result)


def train_with_rate_change(position, rate):
    """Returns the result of plain Keras with the learning rate set to `rate` at `position`."""
    callback = CrashAtBatch(position, lambda: callback.model.optimizer.learning_rate.assign(rate))
    return run_training(create_job(), callback)


def list_run_ids():
    return sorted(path.name for path in Path("tpukit-checkpoints").glob("run-*"))


@pytest.mark.parametrize("resume", ["latest", "best"])
def test_latest_and_best_need_a_name(resume):
    with pytest.raises(UsageError, match=f'resume="{resume}" needs a name'):
        tpukit.SafeCheckpoint("run", resume=resume)


@pytest.mark.parametrize("name", ["", "  ", "two\nlines", 0, True, b"fold0", ["fold0"]])
def test_an_invalid_name_raises(name):
    with pytest.raises(UsageError, match="name must be"):
        tpukit.SafeCheckpoint(name=name)


def test_a_name_selects_among_the_runs_with_that_name():
    first = run_session(create_job(), (1, 2), name="a")
    second = run_session(create_job(), (2, 1), name="b")
    assert (first.start, second.start) == ((0, 0), (0, 0))
    assert run_session(create_job(), (0, 0), name="a")[:2] == (first.run_id, (1, 2))
    assert run_session(create_job(), (0, 0), name="b")[:2] == (second.run_id, (2, 1))


@pytest.mark.slow
def test_without_a_name_a_matching_named_run_resumes():
    named = run_session(create_job(), (1, 2), name="a")
    assert run_session(create_job()) == (named.run_id, (1, 2), run_training(create_job()))


@pytest.mark.slow
def test_a_name_alone_does_not_resume_edited_code(read_stderr):
    run_session(create_job(), (1, 2), name="a")
    assert run_session(create_job(0.02), (0, 0), name="a").start == (0, 0)
    message = read_stderr()
    assert "learning rate: found 0.01, now 0.02" in message
    assert 'resume="latest"' in message


def test_latest_can_stay_in_the_cell():
    options = {"name": "a", "resume": "latest"}
    parent = run_session(create_job(), (1, 2), **options)
    assert parent.start == (0, 0)
    assert run_session(create_job(), (2, 2), **options)[:2] == (parent.run_id, (1, 2))
    fork = run_session(create_job(0.02), (3, 1), **options)
    assert fork.start == (2, 2)
    expected = train_with_rate_change((2, 2), 0.02)
    assert run_session(create_job(0.02), **options) == (fork.run_id, (3, 1), expected)
    assert run_session(create_job(0.02), **options) == (fork.run_id, None, expected)
    assert list_run_ids() == [parent.run_id, fork.run_id]


@pytest.mark.slow
def test_latest_forks_the_newest_run_with_the_name():
    run_session(create_job(0.01), (2, 4), name="a")
    run_session(create_job(0.02), (1, 2), name="a")
    run_session(create_job(0.03), (3, 1), name="b")
    assert run_session(create_job(0.04), (0, 0), name="a", resume="latest").start == (1, 2)
    assert run_session(create_job(0.05), (0, 0), name="c", resume="latest").start == (0, 0)


@pytest.mark.slow
def test_latest_prefers_a_matching_run_to_a_newer_one():
    matching = run_session(create_job(), (1, 2), name="a")
    run_session(create_job(0.02), (2, 4), name="a")
    resumed = run_session(create_job(), (0, 0), name="a", resume="latest")
    assert resumed[:2] == (matching.run_id, (1, 2))


@pytest.mark.slow
def test_latest_returns_to_the_parent_if_the_fork_never_saved():
    run_session(create_job(), (1, 2), name="a")
    for rate in 0.02, 0.02, 0.03:
        assert run_session(create_job(rate), (0, 0), name="a", resume="latest").start == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("uses_run_id", [False, True])
def test_a_fork_starts_from_the_last_finite_checkpoint(uses_run_id):
    diverge = CrashAtBatch((1, 2), lambda: diverge.model.optimizer.learning_rate.assign(np.inf))
    parent = run_session(create_job(), (2, 3), diverge, name="a")
    fork = run_session(
        create_job(0.02), name="a", resume=parent.run_id if uses_run_id else "latest"
    )
    assert fork[1:] == ((1, 2), train_with_rate_change((1, 2), 0.02))


@pytest.mark.slow
def test_best_can_stay_in_the_cell():
    # The loss decreases, so with mode="max" the best checkpoint follows the first epoch.
    options = {"name": "a", "resume": "best", "monitor": "loss", "mode": "max"}
    parent = run_session(create_job(), (2, 2), **options)
    assert parent.start == (0, 0)
    assert run_session(create_job(), (3, 2), **options)[:2] == (parent.run_id, (2, 2))
    fork = run_session(create_job(0.02), (2, 1), **options)
    assert fork.start == (1, 0)
    expected = train_with_rate_change((1, 0), 0.02)
    assert run_session(create_job(0.02), **options) == (fork.run_id, (2, 1), expected)
    assert list_run_ids() == [parent.run_id, fork.run_id]


@pytest.mark.slow
def test_a_fork_that_is_impossible_raises_and_creates_no_run():
    parent = run_session(create_job(), (1, 2), name="a")
    with pytest.raises(UsageError, match="needs a best checkpoint"):
        run_session(create_job(0.02), name="a", resume="best")
    with pytest.raises(RunMismatchError, match="other shapes"):
        run_session(lambda: (compile_model(), ARRAY_FIT_KWARGS), name="a", resume="latest")
    assert list_run_ids() == [parent.run_id]


@pytest.mark.slow
def test_latest_keeps_named_folds_apart():
    def train_folds(rate, crash_fold=None):
        reset_process_state()
        starts = []
        for fold in range(3):
            model, fit_kwargs = create_job(rate, x=X[fold::2], y=Y[fold::2])()
            checkpoint = tpukit.SafeCheckpoint(name=f"fold{fold}", resume="latest", save_freq=1)
            recorder = BatchRecorder()
            callbacks = [checkpoint, recorder, CrashAtBatch((1, 2) if fold == crash_fold else None)]
            model.fit(**fit_kwargs, epochs=2, verbose=0, callbacks=callbacks)
            starts.append(recorder.batches[:1])
        return starts

    with pytest.raises(SimulatedCrash):
        train_folds(0.01, crash_fold=1)
    assert train_folds(0.02) == [[], [(1, 2)], [(0, 0)]]


@pytest.mark.slow
def test_a_fully_compared_finished_run_is_restored_after_a_clean_exit(read_stderr):
    finished = run_session(create_job())
    process_state.close_runs()
    assert run_session(create_job()) == (finished.run_id, None, finished.result)
    message = read_stderr()
    assert "already finished" in message
    assert "Couldn't check" not in message
    assert run_session(create_job(), resume=False).start == (0, 0)


@pytest.mark.slow
def test_a_partly_compared_finished_run_is_restored_only_until_a_clean_exit(read_stderr):
    finished = run_session(create_job(), seed=None)
    assert run_session(create_job(), seed=None) == (finished.run_id, None, finished.result)
    process_state.close_runs()
    read_stderr()
    assert run_session(create_job(), seed=None).start == (0, 0)
    message = read_stderr()
    assert finished.run_id in message
    assert re.search("couldn't be compared: .*the random initial values", message)


@pytest.mark.slow
def test_a_finished_run_is_restored_if_its_process_left_a_later_fit_unfinished():
    finished = run_session(create_job(), seed=None)
    model, fit_kwargs = create_job(0.02)()
    with pytest.raises(SimulatedCrash):
        model.fit(
            **fit_kwargs, verbose=0, callbacks=[tpukit.SafeCheckpoint(), CrashAtBatch((0, 2))]
        )
    process_state.close_runs()
    assert run_session(create_job(), seed=None) == (finished.run_id, None, finished.result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"name": "a"}, {"directory": "run"}], ids=["name", "directory"]
)
def test_a_requested_finished_run_is_always_restored_with_a_warning(options, caplog):
    finished = run_session(create_job(), seed=None, **options)
    process_state.close_runs()
    restored = run_session(create_job(), seed=None, **options)
    assert restored == (finished.run_id, None, finished.result)
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert any(re.search("Couldn't check: .*the random initial values", line) for line in warnings)


def make_random_split_job():
    indices = np.random.permutation(len(X))[:24]
    return create_job(x=X[indices], y=Y[indices])()


@pytest.mark.slow
def test_an_unseeded_split_gets_a_hint_and_both_of_its_fixes_work(read_stderr):
    for _ in range(2):
        assert run_session(make_random_split_job, (1, 2), seed=None).start == (0, 0)
    assert SEED_HINT in read_stderr()
    for options in {"seed": 0}, {"seed": None, "name": "a", "resume": "latest"}:
        starts = [run_session(make_random_split_job, (1, 2), **options).start for _ in range(2)]
        assert starts == [(0, 0), (1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "edit"), [(1, {"y": -Y}), (None, {"rate": 0.02})])
def test_no_seed_hint_if_a_seed_would_not_avoid_the_mismatch(seed, edit, read_stderr):
    run_session(create_job(), (1, 2), seed=seed)
    assert run_session(create_job(**edit), (0, 0), seed=seed).start == (0, 0)
    assert SEED_HINT not in read_stderr()
