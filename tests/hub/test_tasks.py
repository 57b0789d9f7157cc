"""Tests typical use of KerasHub tasks and KerasTuner. `make hub` provides the environment."""

import shutil
import signal
import string

import numpy as np
import pytest
from nbclient.exceptions import DeadKernelError

import tpukit
from tests.support import process
from tests.support.training import (
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    X,
    Y,
    compile_model,
    keras,
    mark_slow_except,
    requires_jax_backend,
    requires_tf_backend,
    run_training,
)
from tpukit import cli

keras_hub = pytest.importorskip("keras_hub")
keras_tuner = pytest.importorskip("keras_tuner")
pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore")]

WORDS = ["the", "film", "was", "good", "bad", "long", "and", "dull"]
RNG = np.random.default_rng(0)
TEXTS = [" ".join(RNG.choice(WORDS, 5)) for _ in range(24)]
LABELS = [int("good" in text) for text in TEXTS]


def make_classifier_job(sequence_length=8, lora_rank=2, labels=LABELS, words=WORDS):
    models = keras_hub.models
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokenizer = models.DistilBertTokenizer(vocabulary=vocabulary)
    backbone = models.DistilBertBackbone(len(vocabulary), 1, 2, 8, 16, max_sequence_length=8)
    backbone.enable_lora(lora_rank)
    preprocessor = models.DistilBertTextClassifierPreprocessor(
        tokenizer, sequence_length=sequence_length
    )
    model = models.DistilBertTextClassifier(backbone, 2, preprocessor)
    return model, {"x": TEXTS, "y": labels, "batch_size": 4, "epochs": 3}


def make_causal_lm_job():
    models = keras_hub.models
    tokens = ["<|endoftext|>", "Ġ", *"abcdefghijklmnopqrstuvwxyz", "th"]
    tokenizer = models.GPT2Tokenizer({token: index for index, token in enumerate(tokens)}, ["t h"])
    backbone = models.GPT2Backbone(len(tokens), 1, 2, 8, 16, max_sequence_length=12)
    backbone.enable_lora(2)
    model = models.GPT2CausalLM(backbone, models.GPT2CausalLMPreprocessor(tokenizer, 12))
    return model, {"x": TEXTS, "batch_size": 4, "epochs": 3}


def make_quantized_lm_job():
    backbone = keras_hub.models.GemmaBackbone(20, 1, 2, 1, 8, 16, 4)
    backbone.quantize("int8")
    backbone.enable_lora(2)
    tokens = np.random.default_rng(1).integers(0, 20, (24, 6), "int32")
    x = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    model = keras_hub.models.GemmaCausalLM(backbone)
    return model, {"x": x, "y": np.roll(tokens, -1, 1), "batch_size": 4, "epochs": 3}


def train_until_sigkill(task_name):
    kill_callback = CrashAtBatch((1, 3), lambda: signal.raise_signal(signal.SIGKILL))
    run_training(globals()[task_name], tpukit.SafeCheckpoint(save_freq=4), kill_callback)


@pytest.mark.parametrize(
    "make_job", [make_classifier_job, make_causal_lm_job, make_quantized_lm_job]
)
def test_task_resumes_exactly_after_sigkill_mid_epoch(make_job, read_stderr):
    process.call_in_subprocess(
        train_until_sigkill, make_job.__name__, expected_exit_code=-signal.SIGKILL
    )
    assert run_training(
        make_job, tpukit.SafeCheckpoint(), recorder := BatchRecorder()
    ) == run_training(make_job)
    # The last save may have been in progress at the kill.
    assert recorder.batches[0] in [(0, 4), (1, 2)]
    assert "Couldn't check" not in read_stderr()


@pytest.mark.parametrize(
    "make_job",
    mark_slow_except(
        [make_classifier_job, make_causal_lm_job, make_quantized_lm_job], make_causal_lm_job
    ),
)
def test_lora_run_exports_from_checkpoints_alone(make_job, read_stderr):
    model, fit_kwargs = make_job()
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(**fit_kwargs, verbose=0, callbacks=[tpukit.SafeCheckpoint("run")])
    assert cli.main(["export", "run", "a.keras"]) == 0
    assert "keras_hub>=" in read_stderr()
    expected, actual = (
        predictor.predict(fit_kwargs["x"], verbose=0)
        for predictor in (model, keras.models.load_model("a.keras"))
    )
    tolerance = 0.05 if make_job is make_quantized_lm_job else 1e-4
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.slow
def test_export_includes_and_verifies_task_preprocessor(monkeypatch):
    model, _ = make_classifier_job()
    for sample in TEXTS[:2], model.preprocessor(TEXTS[:2]):
        tpukit.export(model, "a.keras", sample=sample)

    def save_assets(self, directory):
        with open(f"{directory}/vocabulary.txt", "w") as file:
            file.write("\n".join(self.vocabulary[::-1]))

    monkeypatch.setattr(type(model.preprocessor.tokenizer), "save_assets", save_assets)
    with pytest.raises(tpukit.TpukitError, match="predicts differently"):
        tpukit.export(model, "a.keras")


@requires_tf_backend
@pytest.mark.slow
def test_saved_model_with_tokenizer_serves_raw_text():
    import tensorflow as tf

    task, inputs = make_classifier_job()[0], keras.Input((), dtype="string")
    model = keras.Model(inputs, task(task.preprocessor(inputs)))
    tpukit.export(model, "served", format="saved_model")
    loaded_model, texts = tf.saved_model.load("served"), tf.constant(TEXTS)
    np.testing.assert_allclose(loaded_model.serve(texts), model(texts), atol=1e-5)


@requires_jax_backend
@pytest.mark.slow
def test_colab_lora_notebook_resumes_after_kernel_kill_and_exports(
    run_notebook, tpu_vm, working_directory
):
    """A small model with random weights replaces the preset."""
    models, letters = keras_hub.models, [*string.ascii_lowercase]
    vocabulary = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *letters,
        *(f"##{letter}" for letter in letters),
    ]
    models.DistilBertBackbone(len(vocabulary), 1, 2, 8, 16).save_to_preset(
        preset := working_directory / "tiny"
    )
    models.DistilBertTokenizer(vocabulary=vocabulary).save_to_preset(preset)
    with pytest.raises(DeadKernelError):
        run_notebook("colab_lora", preset=preset, kill_at_epoch=3)
    # A new VM retains only the files on Drive.
    shutil.rmtree(working_directory / ".cache")
    output, _ = run_notebook("colab_lora", preset=preset)
    assert "Resuming at step" in output
    assert "The topic is" in output
    run_notebook(
        "colab_lora", working_directory / "uninterrupted", preset=preset, end_cell_index=-2
    )
    resumed_arrays, uninterrupted_arrays = (
        tpukit.list_checkpoints(root / "content/drive/MyDrive/tpukit-checkpoints")[-1].arrays
        for root in (working_directory, working_directory / "uninterrupted")
    )
    assert [array.checksum for array in resumed_arrays.values() if array.path] == [
        array.checksum for array in uninterrupted_arrays.values() if array.path
    ]


def test_unseeded_task_resumes_with_more_epochs_but_restarts_after_edit(read_stderr):
    def get_start_position(fit_overrides=None, **job_kwargs):
        def make_job():
            model, fit_kwargs = make_classifier_job(**job_kwargs)
            return model, fit_kwargs | (fit_overrides or {})

        with pytest.raises(SimulatedCrash):
            run_training(
                make_job,
                tpukit.SafeCheckpoint(save_freq=1),
                recorder := BatchRecorder(),
                CrashAtBatch((0, 1)),
                seed=None,
            )
        return recorder.batches[0]

    assert (get_start_position(), get_start_position({"epochs": 9})) == ((0, 0), (0, 1))
    assert get_start_position(sequence_length=6) == (0, 0)
    assert "sequence_length: found 8, now 6" in read_stderr()
    assert get_start_position(words=WORDS[::-1]) == (0, 0)
    assert (
        get_start_position(labels=LABELS[::-1]) == get_start_position({"batch_size": 8}) == (0, 0)
    )


def test_resumed_tuner_returns_model_matching_its_best_score():
    class CrashAtThirdEpoch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise SimulatedCrash

    def run_search(*extra_callbacks):
        def build_model(_):
            keras.utils.set_random_seed(0)
            return compile_model(
                keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), metrics=[]
            )

        tuner = keras_tuner.RandomSearch(build_model, "val_loss", max_trials=1)
        callbacks = [tpukit.SafeCheckpoint(save_freq="epoch"), *extra_callbacks]
        tuner.search(X, Y + 9, validation_data=(X, Y - 9), epochs=4, verbose=0, callbacks=callbacks)
        return tuner

    with pytest.raises(SimulatedCrash):
        run_search(CrashAtThirdEpoch())
    tuner = run_search()
    [trial], [model] = tuner.oracle.get_best_trials(), tuner.get_best_models()
    assert trial.best_step == 0
    assert model.evaluate(X, Y - 9, verbose=0) == pytest.approx(trial.score)
