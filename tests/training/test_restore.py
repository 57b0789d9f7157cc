"""Tests restoring a checkpoint outside `fit`."""

import json
import os

import numpy as np
import pytest

import tpukit
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    CrashAtBatch,
    SimulatedCrash,
    Y,
    build_linear_model,
    compile_model,
    keras,
    requires_keras3,
    requires_tf_backend,
    run_training,
)
from tpukit import TpukitError, cli
from tpukit.compat import compile_state, models

pytestmark = pytest.mark.keras


def make_job_factory(learning_rate, labels=Y):
    return lambda: (
        compile_model(optimizer=keras.optimizers.Adam(learning_rate)),
        ARRAY_FIT_KWARGS | {"y": labels},
    )


def test_restore_selects_last_trained_run_and_ls_shows_differences(working_directory, capsys):
    with pytest.raises(SimulatedCrash):
        run_training(
            make_job_factory(0.05), tpukit.SafeCheckpoint(save_freq=1), CrashAtBatch((1, 1))
        )
    run_training(make_job_factory(0.001, -Y), tpukit.SafeCheckpoint())
    weights = run_training(make_job_factory(0.05), tpukit.SafeCheckpoint())[0]
    first_run, second_run = sorted(working_directory.glob("tpukit-checkpoints/run-*"))
    capsys.readouterr()
    tpukit.restore(model := compile_model(), "tpukit-checkpoints")
    assert [weight.tobytes() for weight in model.get_weights()] == weights
    assert f"{first_run.name} was trained last" in capsys.readouterr().err
    assert tpukit.list_checkpoints(first_run.parent) == tpukit.list_checkpoints(first_run)
    tpukit.restore(model, second_run)
    assert [weight.tobytes() for weight in model.get_weights()] != weights

    assert cli.main(["ls", "tpukit-checkpoints"]) == 0
    first_row, second_row, last_line = capsys.readouterr().out.splitlines()[2:]
    assert "learning rate: 0.05; labels: float32[44, 1]" in first_row
    assert "learning rate: 0.001; labels: float32[44, 1]" in second_row
    assert second_row.endswith(f"mean {-Y.mean():.4g}")
    assert last_line == f"{first_run.name} was trained last."
    cli.main(["ls", "tpukit-checkpoints", "--json"])
    assert len(json.loads(capsys.readouterr().out)[0]["differs"]) == 2


def fit_with_checkpoint(model, epochs=1, callbacks=(), **checkpoint_kwargs):
    checkpoint = tpukit.SafeCheckpoint(**checkpoint_kwargs)
    model.fit(**ARRAY_FIT_KWARGS, epochs=epochs, verbose=0, callbacks=[*callbacks, checkpoint])
    return model


def test_restore_skips_nan_and_warns_if_a_step_with_nan_is_requested(read_stderr):
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 1e30 if epoch else 0.01)
    fit_with_checkpoint(build_linear_model(), 3, [scheduler], save_freq="epoch")
    read_stderr()
    model = build_linear_model()
    assert tpukit.restore(model).epoch == 1
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert "step 18 contain NaN" in read_stderr()
    tpukit.restore(model, which=18)
    assert "NaN or infinity in its weights" in read_stderr()
    assert tpukit.list_runs()[0].status == "diverged"


def test_best_names_a_better_run_with_the_same_monitor(read_stderr):
    for name, rate, monitor in ("mae", 0.1, "mae"), ("fast", 0.1, "loss"), ("slow", 0.0, "loss"):
        keras.utils.set_random_seed(0)
        (model := build_linear_model()).optimizer.learning_rate = rate
        fit_with_checkpoint(model, name=name, monitor=monitor)
    _, fast_run, slow_run = tpukit.list_runs()
    read_stderr()
    assert tpukit.restore(model, which="best").metrics["loss"] == slow_run.best
    assert f"fast ({fast_run.id}) has a better loss" in read_stderr()
    for name in "fast", fast_run.id, "mae":
        tpukit.restore(model, which="best", name=name)
        assert "has a better" not in read_stderr()
    with pytest.raises(TpukitError, match="Pass one of: mae, fast, slow"):
        tpukit.restore(model, name="fold9")


@requires_keras3
def test_lora_mismatch_names_the_settings():
    def build_model(*lora_args):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        if lora_args:
            model.layers[0].enable_lora(*lora_args)
        return compile_model(model)

    fit_with_checkpoint(build_model(2), name="lora")
    fit_with_checkpoint(build_model(), name="plain")
    tpukit.restore(build_model(2), name="lora")
    for lora_args in (), (3,), (2, 8):
        with pytest.raises(TpukitError, match=r"trained with enable_lora\(2\) on 1 layer,"):
            tpukit.restore(build_model(*lora_args), name="lora")
    with pytest.raises(TpukitError, match="call enable_lora afterwards"):
        tpukit.restore(build_model(2), name="plain")


def get_optimizer_state(model):
    return [
        np.array(variable) for variable in compile_state.get_optimizer_variables(model.optimizer)
    ]


@pytest.mark.parametrize("use_ema", [False, True])
def test_restore_loads_state_into_unbuilt_optimizer(use_ema):
    def build_model(learning_rate=0.01):
        return compile_model(optimizer=keras.optimizers.Adam(learning_rate, use_ema=use_ema))

    scheduler = keras.callbacks.LearningRateScheduler(
        lambda epoch, learning_rate: learning_rate / 2
    )
    (model := build_model()).fit(
        **ARRAY_FIT_KWARGS, verbose=0, callbacks=[scheduler, tpukit.SafeCheckpoint("run")]
    )
    restored_model = build_model()
    assert tpukit.restore(restored_model, "run").kind == ("final" if use_ema else "finished")
    np.testing.assert_equal(
        (get_optimizer_state(restored_model), restored_model.get_weights()),
        (get_optimizer_state(model), model.get_weights()),
    )

    tpukit.restore(low_rate_model := build_model(1e-5), "run")
    assert int(low_rate_model.optimizer.iterations.numpy()) == 6
    assert low_rate_model.optimizer.learning_rate.numpy() == np.float32(1e-5)
    tpukit.restore(sgd_model := compile_model(optimizer=keras.optimizers.SGD()), "run")
    assert not models.is_built(sgd_model.optimizer)


@requires_tf_backend
def test_restore_loads_adapted_vocabulary(working_directory):
    import tensorflow as tf

    texts = tf.constant(["red fox", "blue fox", "red hen", "old hen"])

    def build_model(*corpora):
        vectorizer = keras.layers.TextVectorization(max_tokens=10, output_sequence_length=2)
        for corpus in corpora:
            vectorizer.adapt(corpus)
        head_layers = keras.layers.Embedding(10, 2), keras.layers.Flatten(), keras.layers.Dense(1)
        return keras.Sequential([keras.Input((), dtype="string"), vectorizer, *head_layers])

    model = compile_model(build_model(texts))
    model.fit(texts, Y[:4], verbose=0, callbacks=[tpukit.SafeCheckpoint("run")])
    (traced_model := build_model(texts[2:])).predict_on_batch(texts)
    for restored_model in build_model(), traced_model:
        tpukit.restore(restored_model, "run")
        np.testing.assert_array_equal(
            restored_model.predict_on_batch(texts), model.predict_on_batch(texts)
        )
    os.remove(*working_directory.glob("run/*/model.json"))
    with pytest.raises(TpukitError, match="Call adapt"):
        tpukit.restore(build_model(), "run")
    tpukit.restore(build_model(texts), "run")
