"""Tests the save schedule, the retention policy and the default checkpoint directory."""

from datetime import timedelta

import pytest

from tpukit import environment
from tpukit.checkpoint import policy
from tpukit.checkpoint.format.manifest import Checkpoint
from tpukit.checkpoint.policy import SaveTiming
from tpukit.checkpoint.runs import default_directory
from tpukit.storage import open_storage


@pytest.mark.parametrize(
    ("save_freq", "elapsed_seconds", "save_timing", "expected"),
    [
        # The overhead would exceed 1% of the training time.
        ("auto", 99, SaveTiming(cost_seconds=1, min_interval_seconds=1, is_writing=False), False),
        ("auto", 130, SaveTiming(cost_seconds=1, min_interval_seconds=1, is_writing=False), True),
        ("auto", 130, SaveTiming(cost_seconds=1, min_interval_seconds=1, is_writing=True), False),
        (
            "auto",
            130,
            SaveTiming(cost_seconds=1, min_interval_seconds=600, is_writing=False),
            False,
        ),
        (timedelta(minutes=1), 59, SaveTiming(0, 0, False), False),
        (timedelta(minutes=1), 60, SaveTiming(9, 600, False), True),
    ],
)
def test_time_based_save_is_due_after_interval(save_freq, elapsed_seconds, save_timing, expected):
    assert policy.should_save(save_freq, 0, 5, False, elapsed_seconds, save_timing) is expected


def test_step_based_save_is_due_when_execution_skips_exact_multiple():
    decisions = [
        policy.should_save(10, 8, step, False, 0, SaveTiming(0, 0, True)) for step in (8, 9, 12)
    ]
    assert decisions == [False, False, True]


def test_drive_save_interval_stays_under_daily_upload_quota(working_directory):
    get_min_save_interval = open_storage(working_directory / "MyDrive/run").get_min_save_interval
    assert get_min_save_interval(1) >= 60
    assert 4e9 * 86400 / get_min_save_interval(4e9) < 750e9


def test_retention_preserves_best_last_finite_and_latest_checkpoints():
    scores = [None, 0.5, 0.2, 0.2, 0.1, None, None]
    checkpoints = [
        Checkpoint(i, kind="progress" if i else "start", score=score, finite=i < 4, sequence=i)
        for i, score in enumerate(scores)
    ]
    # 2 is the best, 3 is the last without NaN, and 5 and 6 are the latest.
    assert policy.get_preserved_sequences(checkpoints, keep=2) == {2, 3, 5, 6}
    assert policy.get_preserved_sequences(checkpoints[:2], keep=3) == {1}


@pytest.mark.parametrize("kind", ["start", "progress"])
def test_retention_preserves_last_checkpoint_before_a_callback_compiled(kind):
    recompiled = [Checkpoint(i, sequence=i, log={"recompiled": [True]}) for i in (3, 4)]
    checkpoints = [Checkpoint(1, kind=kind, sequence=1), Checkpoint(2, kind=kind, sequence=2)]
    assert policy.get_preserved_sequences(checkpoints + recompiled, keep=1) == {2, 4}


def test_default_directory_is_most_durable_available(working_directory, monkeypatch):
    def get_directory_and_has_warning():
        directory = default_directory.get_default_directory()
        return directory, "is deleted with this VM" in default_directory.get_durability_warning(
            directory
        )

    assert get_directory_and_has_warning() == (f"{working_directory}/tpukit-checkpoints", False)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "1")
    assert get_directory_and_has_warning() == (f"{working_directory}/tpukit-checkpoints", True)
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert get_directory_and_has_warning() == ("/kaggle/working/tpukit-checkpoints", True)
    (working_directory / "drive/My Drive").mkdir(parents=True)
    monkeypatch.setattr(environment, "DRIVE_MOUNTS", (working_directory / "drive",))
    # The Drive path is an ordinary directory, not a mount point, so it is ignored.
    assert get_directory_and_has_warning()[0].startswith("/kaggle")
    monkeypatch.setattr("os.path.ismount", lambda path: True)
    assert get_directory_and_has_warning() == (
        f"{working_directory}/drive/My Drive/tpukit-checkpoints",
        False,
    )
    monkeypatch.setenv("TPUKIT_BUCKET", "gs://lab/me/")
    assert get_directory_and_has_warning() == ("gs://lab/me/tpukit-checkpoints", False)
    monkeypatch.setenv("TPUKIT_CHECKPOINT_DIR", "/mine")
    assert get_directory_and_has_warning() == ("/mine", True)
