"""Tests resuming after an edit: by run id, past an early stop, or from format 1."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import tpukit
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    IS_LEGACY_KERAS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    X,
    Y,
    compile_model,
    keras,
    requires_jax_backend,
    requires_keras3,
    run_training,
)
from tpukit.errors import RunMismatchError, UsageError

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]

Adam = keras.optimizers.Adam
FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1/unfinished"


def create_checkpoint(directory=None, **options):
    return tpukit.SafeCheckpoint(directory, **{"save_freq": 1} | options)


def create_job(rate=0.01, **options):
    return lambda: (compile_model(None, Adam(rate)), ARRAY_FIT_KWARGS | options)


def crash_run(make_job, position=(2, 2), directory=None):
    """Crashes the job at `position`, and returns the run's id."""
    checkpoint = create_checkpoint(directory)
    with pytest.raises(SimulatedCrash):
        run_training(make_job, checkpoint, CrashAtBatch(position))
    return Path(checkpoint.run_directory).name


def test_a_fork_uses_the_new_rate_and_does_not_modify_its_parent(working_directory, read_stderr):
    run_id = crash_run(create_job(), directory="run")
    before = {path: path.read_bytes() for path in working_directory.glob(f"run/{run_id}/*")}
    # On tf_keras, the learning rate's variable also counts among the starting weights.
    extra_line = "  starting weights: changed\n" if IS_LEGACY_KERAS else ""
    message_pattern = f'now 0.001\n{extra_line}.*name="{run_id}", resume="latest"'
    with pytest.raises(RunMismatchError, match=message_pattern):
        run_training(create_job(0.001), create_checkpoint("run"))
    lower_rate = CrashAtBatch(
        (2, 2), lambda: lower_rate.model.optimizer.learning_rate.assign(0.001)
    )
    expected, first, second = (
        run_training(create_job(), lower_rate),
        BatchRecorder(),
        BatchRecorder(),
    )
    with pytest.raises(SimulatedCrash):
        run_training(
            create_job(0.001), create_checkpoint("run", resume=run_id), first, CrashAtBatch((3, 1))
        )
    assert (
        run_training(create_job(0.001), create_checkpoint("run", resume=run_id), second) == expected
    )
    assert (first.batches[0], second.batches[0]) == ((2, 2), (3, 1))
    assert {path: path.read_bytes() for path in working_directory.glob(f"run/{run_id}/*")} == before
    assert len(list(working_directory.glob("run/run-*"))) == 2


def test_a_fork_that_crashes_before_saving_restarts_from_its_parent():
    run_id = crash_run(create_job())
    for _ in range(2):
        with pytest.raises(SimulatedCrash):
            run_training(
                create_job(0.5),
                create_checkpoint(resume=run_id),
                recorder := BatchRecorder(),
                CrashAtBatch((0, 0)),
            )
        assert recorder.batches == [(2, 2)]


@pytest.mark.parametrize(
    ("make_edited_job", "expected_start"),
    [
        (create_job(batch_size=22), (2, 0)),
        (create_job(y=-Y), (2, 2)),
        (create_job(x=X[:8], y=Y[:8]), (2, 0)),
        (create_job(keras.optimizers.schedules.CosineDecay(0.1, 9)), (2, 2)),
        (lambda: (compile_model(None, "sgd"), ARRAY_FIT_KWARGS), (2, 2)),
    ],
)
def test_a_run_id_forks_after_any_edit(make_edited_job, expected_start):
    run_id = crash_run(create_job())
    _, history, epochs = run_training(
        make_edited_job, create_checkpoint(resume=run_id), recorder := BatchRecorder()
    )
    assert (recorder.batches[0], epochs) == (expected_start, [0, 1, 2, 3])
    assert history["loss"][:16] == run_training(create_job())[1]["loss"][:16]


def test_the_best_checkpoint_may_be_in_the_parent_run():
    checkpoint = create_checkpoint("run", monitor="loss", mode="max")
    run_training(create_job(epochs=2), checkpoint)
    run_id = Path(checkpoint.run_directory).name
    run_training(
        create_job(0.02), create_checkpoint("run", monitor="loss", mode="max", resume=run_id)
    )
    assert tpukit.restore(compile_model(), "run", "best").epoch == 1


def test_an_unusable_run_id_raises_and_creates_no_run(working_directory):
    run_id = crash_run(create_job(), directory="run")
    with pytest.raises(UsageError, match=f"newest runs there are {run_id}"):
        run_training(create_job(), create_checkpoint("run", resume="run-0009-0123456789ab"))

    def make_linear_job():
        return compile_model(
            keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        ), ARRAY_FIT_KWARGS

    with pytest.raises(RunMismatchError, match="other shapes"):
        run_training(make_linear_job, create_checkpoint("run", resume=run_id))
    assert len(list(working_directory.glob("run/*"))) == 1


@pytest.mark.parametrize("resume", ["yes", "newest", "run-1", 1, None, "../run-0001-0123456789ab"])
def test_an_invalid_resume_raises(resume):
    with pytest.raises(UsageError, match="resume must be"):
        tpukit.SafeCheckpoint(resume=resume)


def create_early_stopping_job(patience, **options):
    def make_job():
        stop = keras.callbacks.EarlyStopping(patience=patience, **options)
        return create_job(validation_data=(X, -Y), epochs=30, callbacks=[stop])()

    return make_job


@pytest.mark.parametrize("restores_best", [False, True])
def test_more_patience_resumes_and_less_is_another_run(restores_best, read_stderr):
    short, long = (
        create_early_stopping_job(patience, restore_best_weights=restores_best)
        for patience in (2, 4)
    )
    epochs = len(run_training(short, create_checkpoint())[2])
    assert run_training(long, create_checkpoint(), recorder := BatchRecorder()) == run_training(
        long
    )
    assert recorder.batches[0] == (epochs, 0)
    shorter = create_early_stopping_job(1, restore_best_weights=restores_best)
    assert run_training(shorter, create_checkpoint()) == run_training(shorter)
    assert f"it would have stopped after epoch {epochs - 1}" in read_stderr()


def test_added_early_stopping_sees_the_previous_epochs():
    crash_run(create_job(validation_data=(X, -Y), epochs=30), (1, 2))
    assert run_training(
        create_early_stopping_job(2), create_checkpoint(), recorder := BatchRecorder()
    ) == run_training(create_early_stopping_job(2))
    assert recorder.batches[0] == (1, 2)


class StopAfterEpochs(keras.callbacks.Callback):
    def __init__(self, epochs):
        super().__init__()
        self.epochs = epochs

    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = epoch + 1 >= self.epochs


def test_a_user_defined_stop_is_evaluated_again():
    for epochs, start in (2, (0, 0)), (3, (2, 0)):
        recorder = BatchRecorder()
        assert run_training(
            create_job(), StopAfterEpochs(epochs), create_checkpoint(), recorder
        ) == run_training(create_job(), StopAfterEpochs(epochs))
        assert recorder.batches[0] == start
    with pytest.raises(RunMismatchError, match="might have stopped earlier") as error:
        run_training(create_job(), StopAfterEpochs(1), create_checkpoint())
    run_id = re.search(r'name="(run-.+?)"', str(error.value))[1]
    weights = run_training(
        create_job(), StopAfterEpochs(1), create_checkpoint(name=run_id, resume="latest")
    )[0]
    assert weights == run_training(create_job(), StopAfterEpochs(3))[0]


def test_an_added_metric_starts_at_the_resume():
    crash_run(create_job())

    def make_job_with_added_metric():
        return compile_model(metrics=["mse", "mae"]), ARRAY_FIT_KWARGS

    weights, history, _ = run_training(make_job_with_added_metric, create_checkpoint())
    assert (weights, {key: history[key] for key in ("loss", "mae")}) == run_training(create_job())[
        :2
    ]
    assert len(np.frombuffer(history["mse"])) == 2


def make_format_1_job(rate=0.125, activation="tanh"):
    x = np.arange(16, dtype="float32").reshape(8, 2) / 16
    layers = [keras.Input((2,)), keras.layers.Dense(2, activation), keras.layers.Dense(1)]
    model = compile_model(keras.Sequential(layers), Adam(rate))
    callbacks = [keras.callbacks.ReduceLROnPlateau("loss")]
    options = {"batch_size": 2, "epochs": 3, "shuffle": False}
    return model, {"x": x, "y": x.sum(1), "callbacks": callbacks} | options


@requires_keras3
def test_format_1_in_a_directory_resumes_if_the_comparable_fields_agree(read_stderr):
    shutil.copytree(FORMAT_1, "run")
    for edit, fragment in ({"rate": 0.5}, "learning rate"), ({"activation": "relu"}, "found tanh"):
        with pytest.raises(RunMismatchError, match=fragment):
            run_training(
                lambda edit=edit: make_format_1_job(**edit), create_checkpoint("run"), seed=3
            )
    _, _, epochs = run_training(
        make_format_1_job, create_checkpoint("run"), recorder := BatchRecorder(), seed=3
    )
    assert (recorder.batches[0], epochs) == ((1, 2), [0, 1, 2])
    assert "an earlier tpukit began it" in read_stderr()

    def make_negated_job():
        model, fit_kwargs = make_format_1_job()
        return model, fit_kwargs | {"y": -fit_kwargs["y"]}

    with pytest.raises(RunMismatchError, match="labels"):
        run_training(make_negated_job, create_checkpoint("run"), seed=3)


@requires_jax_backend
def test_format_1_with_no_directory_is_offered_by_run_id(read_stderr):
    shutil.copytree(FORMAT_1, "tpukit-checkpoints")
    expected = run_training(
        make_format_1_job, create_checkpoint(), recorder := BatchRecorder(), seed=3
    )
    assert recorder.batches[0] == (0, 0)
    run_id = re.search(r'name="(.*?)"', read_stderr())[1]
    resumed = run_training(
        make_format_1_job,
        create_checkpoint(name=run_id, resume="latest"),
        recorder := BatchRecorder(),
        seed=3,
    )
    assert recorder.batches[0] == (1, 2)
    # Other library versions wrote the fixture, so rounding may differ.
    for actual, expected_weight in zip(resumed[0], expected[0], strict=True):
        np.testing.assert_allclose(
            np.frombuffer(actual, "f"), np.frombuffer(expected_weight, "f"), atol=1e-5
        )
