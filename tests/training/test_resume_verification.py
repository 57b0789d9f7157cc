"""Tests the comparison of a resumed run's first losses with those of the interrupted run."""

import signal
from datetime import timedelta
from pathlib import Path

import pytest

import tpukit
from tests.support.process import INEXACT_RESUME_MESSAGE
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    build_linear_model,
    keras,
    mark_slow_except,
    run_training,
)
from tpukit import cli
from tpukit.checkpoint.format import manifest

pytestmark = pytest.mark.keras

CHECKED_MESSAGE = "The resume was checked"
# An epoch has 6 steps, so the last save before the crash is at step 8, and two steps follow.
SAVE_FREQ, RESUME_STEP, RESUME_POSITION, CRASH_POSITION = 4, 8, (1, 2), (1, 4)


def make_job():
    return build_linear_model(), ARRAY_FIT_KWARGS


class RateFromFile(keras.callbacks.Callback):
    """Reads the learning rate from a file, which is state outside the checkpoint."""

    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = float(Path("rate.txt").read_text())


def crash_training(*callbacks, position=CRASH_POSITION, seed=1, **options):
    checkpoint = tpukit.SafeCheckpoint("run", **{"save_freq": SAVE_FREQ} | options)
    with pytest.raises(SimulatedCrash):
        run_training(make_job, *callbacks, checkpoint, CrashAtBatch(position), seed=seed)


def resume_training(*callbacks, expected_position=RESUME_POSITION, seed=1):
    """Asserts that the run resumes at `expected_position`, and returns its training result."""
    checkpoint, recorder = tpukit.SafeCheckpoint("run", save_freq=SAVE_FREQ), BatchRecorder()
    result = run_training(make_job, *callbacks, checkpoint, recorder, seed=seed)
    assert recorder.batches[0] == expected_position
    return result


def list_sidecars():
    return sorted(Path("run").glob("*/losses-*"))


def get_inexact_resumes():
    return tpukit.list_checkpoints("run")[-1].log.get("inexact_resumes", [])


@pytest.mark.parametrize(
    ("crash_position", "resume_position"),
    [
        pytest.param(CRASH_POSITION, RESUME_POSITION, id="mid_epoch"),
        pytest.param((2, 2), (2, 0), id="epoch_boundary", marks=pytest.mark.slow),
    ],
)
def test_exact_resume_reports_check(read_stderr, crash_position, resume_position):
    crash_training(position=crash_position)
    assert CHECKED_MESSAGE not in read_stderr()
    assert resume_training(expected_position=resume_position) == run_training(make_job)
    assert read_stderr().count(CHECKED_MESSAGE) == 1
    assert get_inexact_resumes() == []


@pytest.mark.slow
def test_checked_steps_may_span_two_epochs(read_stderr):
    crash_training(position=(1, 1), save_freq=5)
    resume_training(expected_position=(0, 5))
    assert CHECKED_MESSAGE in read_stderr()


@pytest.mark.inexact_resume
def test_different_hidden_state_warns_and_marks_history(read_stderr, caplog):
    Path("rate.txt").write_text("0.01")
    crash_training(RateFromFile())
    Path("rate.txt").write_text("0.1")
    resume_training(RateFromFile())
    [warning] = [r for r in caplog.records if INEXACT_RESUME_MESSAGE in r.getMessage()]
    assert warning.levelname == "WARNING"
    # A step computes its loss before its update, so the learning rate affects only the second.
    assert (
        f"at step {RESUME_STEP} is not exact: in step 2 after it, loss is" in warning.getMessage()
    )
    assert CHECKED_MESSAGE not in read_stderr()
    assert get_inexact_resumes() == [RESUME_STEP]


@pytest.mark.slow
@pytest.mark.inexact_resume
@pytest.mark.backend_independent
def test_history_mark_persists_across_later_resumes():
    Path("rate.txt").write_text("0.01")
    crash_training(RateFromFile())
    Path("rate.txt").write_text("0.1")
    crash_training(RateFromFile(), position=(3, 0))
    resume_training(RateFromFile(), expected_position=(2, 4))
    assert get_inexact_resumes() == [RESUME_STEP]


@pytest.mark.slow
@pytest.mark.backend_independent
def test_unseeded_run_with_different_losses_neither_warns_nor_reports_check(read_stderr):
    Path("rate.txt").write_text("0.01")
    crash_training(RateFromFile(), seed=None)
    Path("rate.txt").write_text("0.1")
    resume_training(RateFromFile(), seed=None)
    assert CHECKED_MESSAGE not in read_stderr()
    assert get_inexact_resumes() == []


@pytest.mark.backend_independent
def test_resume_after_sigterm_reports_no_check(read_stderr):
    def raise_crash(signal_number, frame):
        raise SimulatedCrash

    send_sigterm = CrashAtBatch(CRASH_POSITION, lambda: signal.raise_signal(signal.SIGTERM))
    previous_handler = signal.signal(signal.SIGTERM, raise_crash)
    try:
        with pytest.raises(SimulatedCrash):
            run_training(make_job, tpukit.SafeCheckpoint("run", save_freq=SAVE_FREQ), send_sigterm)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert list_sidecars()  # They belong to earlier checkpoints.
    resume_training(expected_position=(1, 5))
    assert CHECKED_MESSAGE not in read_stderr()


@pytest.mark.backend_independent
def test_resume_after_max_time_reports_no_check(read_stderr):
    run_training(make_job, tpukit.SafeCheckpoint("run", max_time=timedelta(0)))
    assert not list_sidecars()
    resume_training(expected_position=(0, 1))
    assert CHECKED_MESSAGE not in read_stderr()


@pytest.mark.slow
@pytest.mark.backend_independent
def test_resume_reports_no_check_if_only_one_step_followed_save(read_stderr):
    crash_training(position=(1, 3))
    resume_training()
    assert CHECKED_MESSAGE not in read_stderr()


SIDECAR_FAULTS = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "binary": lambda path: path.write_bytes(bytes(range(255, 0, -1))),
    "changed_digit": lambda path: path.write_text(path.read_text().replace(".", "1.", 1)),
    "no_losses_field": lambda path: path.write_bytes(manifest.encode_json({})),
}


@pytest.mark.backend_independent
@pytest.mark.parametrize("fault", mark_slow_except(SIDECAR_FAULTS, "missing", "changed_digit"))
def test_unreadable_sidecar_only_skips_check(read_stderr, caplog, fault):
    crash_training()
    SIDECAR_FAULTS[fault](list_sidecars()[-1])
    assert resume_training() == run_training(make_job)
    assert CHECKED_MESSAGE not in read_stderr()
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.backend_independent
def test_pruning_deletes_sidecars_of_deleted_checkpoints():
    crash_training(position=(3, 4), keep=2)
    checkpoints = tpukit.list_checkpoints("run")
    assert [checkpoint.step for checkpoint in checkpoints] == [16, 20]
    assert [path.name for path in list_sidecars()] == [
        manifest.format_sidecar_name(checkpoint.sequence) for checkpoint in checkpoints
    ]


@pytest.mark.backend_independent
def test_clean_command_deletes_sidecars():
    crash_training()
    assert list_sidecars()
    assert cli.main(["clean", "run", "--unfinished", "--yes"]) == 0
    assert not [path for path in Path("run").rglob("*") if path.is_file()]
