"""Tests of model export. Each export starts a subprocess, so each test checks several behaviors."""

import json
import os
import shutil
import zipfile
from datetime import timedelta

import h5py
import numpy as np
import pytest

import tpukit
from tests.support import process
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    IS_LEGACY_KERAS,
    X,
    Y,
    build_linear_model,
    compile_model,
    keras,
    requires_keras3,
    requires_tensorflow,
    requires_tf_backend,
    reset_process_state,
)
from tpukit import TpukitError, cli, environment
from tpukit.model_export import model_loading, samples
from tpukit.model_export.destination import ExportDestination
from tpukit.training import partial_training

pytestmark = [pytest.mark.keras, pytest.mark.export]


@keras.saving.register_keras_serializable("tests")
class Scale(keras.layers.Layer):
    def __init__(self, factor=1.0, omit_factor=False, **kwargs):
        super().__init__(**kwargs)
        self.factor, self.omit_factor = factor, omit_factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return {"name": self.name} | ({} if self.omit_factor else {"factor": self.factor})


class Unregistered(keras.layers.Layer):
    def call(self, x):
        return x + 1


@keras.saving.register_keras_serializable("tests")
class Noise(keras.layers.Layer):
    """Adds noise at inference, and omits `stddev` from its config."""

    def __init__(self, is_seeded=True, stddev=1.0, **kwargs):
        super().__init__(**kwargs)
        self.is_seeded, self.stddev = is_seeded, stddev
        self.seed_generator = keras.random.SeedGenerator() if is_seeded else None

    def call(self, x):
        if self.is_seeded:
            return x + keras.random.normal((4,), stddev=self.stddev, seed=self.seed_generator)
        import tensorflow as tf

        return x + tf.random.normal((4,), stddev=self.stddev)

    def get_config(self):
        return {"name": self.name, "is_seeded": self.is_seeded}


@keras.saving.register_keras_serializable("tests")
class ThirdPartyScale(keras.layers.Layer):
    def call(self, x):
        import xxhash

        return x * len(xxhash.xxh32_digest(b""))


def build_model_with_layer(layer):
    model = compile_model(keras.Sequential([keras.Input((4,)), layer, keras.layers.Dense(1)]))
    model.train_on_batch(X, Y)
    return model


def test_keras_export_omits_optimizer_and_replaces_existing_file(gcs, bucket, working_directory):
    model, path = build_model_with_layer(Scale(3.0)), f"gs://{bucket}/my models/a.keras"
    tpukit.storage.open_storage(f"gs://{bucket}/my models").create("a.keras", [b"old"])
    assert tpukit.export(model, path) == path
    (working_directory / "a.keras").write_bytes(gcs.read_object(bucket, "my models/a.keras"))
    loaded = keras.models.load_model("a.keras")
    np.testing.assert_array_equal(loaded.predict_on_batch(X), model.predict_on_batch(X))
    with zipfile.ZipFile("a.keras") as archive, h5py.File(archive.open("model.weights.h5")) as h5:
        assert "optimizer" not in h5
        assert not json.loads(archive.read("config.json")).get("compile_config")
        requirements_text = (
            archive.comment if IS_LEGACY_KERAS else archive.read("requirements.txt")
        ).decode()
    assert f"keras>={keras.__version__[:4]}" in requirements_text
    assert "definition of Scale" in requirements_text
    assert np.isfinite(model.train_on_batch(X, Y)).all()


@pytest.mark.parametrize(
    ("make_layer", "message"),
    [
        (lambda: Unregistered(name="custom"), r"(?s)'custom' uses Unregistered.*register_keras"),
        (lambda: keras.layers.Lambda(lambda x: x, name="fn"), r"(?s)'fn'.*lambda.*saved_model"),
        (lambda: Scale(3.0, omit_factor=True), r"(?s)predicts differently.*get_config"),
    ],
)
def test_failed_export_preserves_existing_file(working_directory, make_layer, message):
    (working_directory / "a.keras").write_text("old")
    with pytest.raises(TpukitError, match=message):
        tpukit.export(build_model_with_layer(make_layer()), "a.keras")
    assert (working_directory / "a.keras").read_text() == "old"


def test_export_accepts_unregistered_loss_and_sparse_sample():
    def compute_loss(labels, predictions):
        return (labels - predictions) ** 2

    sparse = pytest.importorskip("scipy.sparse")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", compute_loss)
    model.auxiliary_loss = lambda predictions: predictions
    tpukit.export(model, "a.keras", sample=sparse.coo_matrix(X))
    np.testing.assert_array_equal(keras.models.load_model("a.keras")(X), model(X))


@requires_tensorflow
def test_sparse_samples_of_each_library_become_dense():
    import tensorflow as tf
    from scipy import sparse

    dense = np.eye(100, 4, dtype="float32")
    batch = {"scipy": sparse.csc_array(dense), "tf": tf.sparse.from_dense(dense), "numpy": dense}
    expected = dict.fromkeys(batch, dense[: samples.MAX_SPARSE_ROW_COUNT])
    np.testing.assert_equal(samples.convert_to_arrays(batch), expected)


def test_model_without_call_is_told_to_export_its_parts():
    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = compile_model(), compile_model()

    with pytest.raises(TpukitError, match=r"(?s)no call.*encoder, decoder.*export\(model.encoder"):
        tpukit.export(Autoencoder(), "a.keras")


@requires_keras3
@pytest.mark.slow
def test_seeded_noise_is_verified_exactly_and_seeds_do_not_advance():
    model = build_model_with_layer(Noise())
    original_values = [np.array(variable) for variable in model.variables]
    tpukit.export(model, "a.keras")
    np.testing.assert_equal([np.array(variable) for variable in model.variables], original_values)
    with pytest.raises(TpukitError, match="predicts differently"):
        tpukit.export(build_model_with_layer(Noise(stddev=1.01)), "a.keras")


@requires_tf_backend
@pytest.mark.slow
@pytest.mark.parametrize(("path", "format"), [("a.keras", "keras"), ("served", "saved_model")])
def test_unseeded_noise_is_verified_by_its_distribution(path, format, read_stderr):
    tpukit.export(build_model_with_layer(Noise(is_seeded=False)), path, format=format)
    assert "mean and spread" in read_stderr()


def test_distributions_differ_by_mean_or_spread():
    rng = np.random.default_rng(0)

    def compare_with_standard_normal(mean, stddev):
        expected = list(rng.normal(size=(64, 2, 500)))
        actual = list(rng.normal(mean, stddev, (64, 2, 500)))
        return samples.has_same_distribution(expected, actual, 1e-4)

    assert compare_with_standard_normal(0, 1)
    assert not compare_with_standard_normal(1, 1)
    assert not compare_with_standard_normal(0, 3)
    assert not compare_with_standard_normal(0, 0)


@requires_keras3
@pytest.mark.slow
def test_requirements_include_packages_that_layers_import():
    tpukit.export(build_model_with_layer(ThirdPartyScale()), "a.keras")
    with zipfile.ZipFile("a.keras") as archive:
        requirements_text = archive.read("requirements.txt").decode()
    assert "xxhash>=" in requirements_text
    assert ("scipy>=" in requirements_text) == (keras.backend.backend() == "jax")


def test_export_rejects_invalid_arguments(working_directory):
    (working_directory / "user_files").mkdir()
    (working_directory / "user_files/notes.txt").touch()
    for path, kwargs, message in [
        ("a.h5", {}, r"model\.keras"),
        ("a.keras", {"format": "onnx"}, "format must be"),
        ("drive/MyDrive/a.keras", {}, "not mounted"),
        ("user_files", {"format": "saved_model"}, "didn't export"),
    ]:
        with pytest.raises(TpukitError, match=message):
            tpukit.export(compile_model(), path, **kwargs)
    with pytest.raises(TpukitError, match="built"):
        tpukit.export(keras.Sequential([keras.layers.Dense(1)]), "a.keras")


@pytest.mark.slow
def test_weights_export_supports_subclassed_model_with_named_inputs():
    class TwoInputModel(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = keras.layers.Dense(1)

        def call(self, inputs):
            return self.dense(inputs["a"] + inputs["b"])

    model, clone, batch = TwoInputModel(), TwoInputModel(), {"a": X, "b": X}
    initial_outputs = model(batch), clone(batch)
    tpukit.export(model, "a.weights.h5", format="weights")
    clone.load_weights("a.weights.h5")
    np.testing.assert_array_equal(clone(batch), initial_outputs[0])


@requires_tensorflow
def test_saved_model_loads_without_custom_layer_code(working_directory):
    import tensorflow as tf

    model = build_model_with_layer(Unregistered())
    tpukit.export(model, "served/", format="saved_model")
    loaded = tf.saved_model.load("served")
    outputs = loaded.serve(X)
    np.testing.assert_allclose(outputs, model.predict_on_batch(X), atol=1e-5)
    assert (
        (working_directory / "served/assets.extra/requirements.txt")
        .read_text()
        .startswith("tensorflow>=")
    )


@pytest.mark.slow
def test_cli_exports_best_checkpoint_without_training_script():
    normalization = keras.layers.Normalization()
    normalization.adapt(X * 3)
    model = build_model_with_layer(normalization)
    early_stopping = keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
    checkpoint = tpukit.SafeCheckpoint("run", monitor="val_loss")
    outputs_by_val_loss = {}
    record_outputs = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: outputs_by_val_loss.update(
            {logs["val_loss"]: np.array(model(X))}
        )
    )
    model.fit(
        **ARRAY_FIT_KWARGS,
        validation_data=(X, -Y),
        epochs=4,
        verbose=0,
        callbacks=[checkpoint, record_outputs, early_stopping],
    )
    assert cli.main(["export", "run", "--best", "best.keras"]) == 0
    exported = keras.models.load_model("best.keras")
    np.testing.assert_allclose(
        exported(X), outputs_by_val_loss[min(outputs_by_val_loss)], atol=1e-6
    )


def test_export_warns_until_a_paused_run_has_finished(read_stderr):
    def train_fold(name, max_time=None):
        keras.utils.set_random_seed(0)
        checkpoint = tpukit.SafeCheckpoint(name=name, max_time=max_time)
        (model := build_linear_model()).fit(X, Y, epochs=2, verbose=0, callbacks=[checkpoint])
        return model

    models = [train_fold(name, timedelta(microseconds=1)) for name in ("fold0", "fold1")]
    assert all("paused" in partial_training.find_reason(model) for model in models)
    read_stderr()
    assert cli.main(["export", "--name", "fold0", "fold0.keras"]) == 0
    assert "only partly trained: fold0" in read_stderr()
    reset_process_state()
    assert not partial_training.find_reason(train_fold("fold0"))
    tpukit.restore(models[0], name="fold0")
    assert not partial_training.find_reason(models[0])


@requires_tf_backend
def test_load_model_restores_adapted_vocabulary():
    import tensorflow as tf

    texts = tf.constant(["a b", "b c c", "é"])
    vectorization = keras.layers.TextVectorization(output_mode="tf_idf")
    vectorization.adapt(texts)
    layers = [keras.Input((), dtype="string"), vectorization, keras.layers.Dense(1)]
    model = compile_model(keras.Sequential(layers))
    model.fit(texts, Y[:3], verbose=0, callbacks=[tpukit.SafeCheckpoint("run")])
    np.testing.assert_array_equal(model_loading.load_model("run", "latest")(texts), model(texts))


@pytest.mark.parametrize(
    ("make_layer", "expected_hint"),
    [(Unregistered, "--import"), (lambda: keras.layers.Lambda(lambda x: x), "code is not stored")],
)
def test_cli_export_never_runs_stored_code(
    read_stderr, working_directory, make_layer, expected_hint
):
    build_model_with_layer(make_layer()).fit(
        X, Y, verbose=0, callbacks=[tpukit.SafeCheckpoint("run")]
    )
    assert cli.main(["export", "run", "a.keras"]) == 1
    assert expected_hint in read_stderr()
    assert not any(
        __file__.encode() in path.read_bytes() for path in working_directory.glob("run/*/*")
    )


@pytest.mark.skipif(not IS_LEGACY_KERAS, reason="for tf_keras")
def test_cli_export_recovers_saved_model_with_missing_optimizer_slots(read_stderr):
    model = compile_model()
    model.fit(X, Y, verbose=0)
    expected = model.predict_on_batch(X)
    model.save("corrupt")
    model.compile(keras.optimizers.Adam(), "mse", metrics=["mae"])
    model.evaluate(X, Y, verbose=0)
    model.save("without_slots")
    shutil.copytree("without_slots/variables", "corrupt/variables", dirs_exist_ok=True)
    with pytest.raises(
        AssertionError, match="were not bound to checkpointed values"
    ) as exception_info:
        keras.models.load_model("corrupt")
    assert "tpukit export" in tpukit.explain(exception_info.value).fix
    assert cli.main(["export", "corrupt", "recovered.keras"]) == 0
    np.testing.assert_array_equal(
        keras.models.load_model("recovered.keras").predict_on_batch(X), expected
    )

    smaller_model = keras.Sequential(model.layers[:1])
    smaller_model(X)
    smaller_model.save("smaller")
    shutil.copytree("smaller/variables", "corrupt/variables", dirs_exist_ok=True)
    assert cli.main(["export", "corrupt", "wrong.keras"]) == 1
    assert not os.path.exists("wrong.keras")


@requires_keras3
@pytest.mark.slow
def test_selftest_reports_each_check_and_deletes_its_files(gcs, bucket):
    code = "import sys; from tpukit.cli import main; sys.exit(main())"
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=8"}
    stdout, _ = process.run_python(code, "selftest", "--bucket", bucket, "--json", env=env)
    report = json.loads(stdout)
    assert "bit-equal from step 20" in report["resume"]["found"]
    assert "loads on a CPU" in report["export"]["found"]
    assert "verified" in report["stage"]["found"]
    assert gcs.list_object_names(bucket) == []


@requires_keras3
def test_export_preserves_stateful_rnn_states():
    layers = [keras.layers.LSTM(3, stateful=True), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(batch_shape=(2, 4, 1)), *layers])
    model(np.ones((2, 4, 1)))
    original_states = [np.array(state) for state in layers[0].states]
    tpukit.export(model, "model.keras")
    np.testing.assert_equal([np.array(state) for state in layers[0].states], original_states)


@requires_keras3
@pytest.mark.parametrize("mode", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_quantized_lora_is_verified_against_rounded_weights(mode, read_stderr, monkeypatch):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(16), keras.layers.Dense(1)])
    model.quantize(mode)
    model.layers[0].enable_lora(2, lora_alpha=8)
    compile_model(model).fit(X, Y, epochs=3, verbose=0, callbacks=[tpukit.SafeCheckpoint("run")])
    original_weights = model.get_weights()
    tpukit.export(model, "a.keras")
    assert "rounds LoRA" in read_stderr()
    np.testing.assert_equal(model.get_weights(), original_weights)
    np.testing.assert_equal(
        model_loading.load_model("run", "latest").get_weights(), original_weights
    )

    def save_with_perturbed_bias(model, path, original_save=keras.Model.save):
        # Injects an error that is far smaller than the LoRA rounding error.
        model.layers[1].bias.assign_add([0.003])
        original_save(model, path)

    monkeypatch.setattr(keras.Model, "save", save_with_perturbed_bias)
    with pytest.raises(TpukitError, match="predicts differently"):
        tpukit.export(model, "a.keras")


def build_shared_layer_model():
    layer, inner_input, outer_input = keras.layers.Dense(4), keras.Input((4,)), keras.Input((4,))
    return keras.Model(
        outer_input, layer(keras.Model(inner_input, layer(inner_input))(outer_input))
    )


@requires_keras3
@pytest.mark.slow
def test_weights_export_is_verified_without_usable_config(working_directory, monkeypatch):
    for build_model in (
        build_shared_layer_model,
        lambda: build_model_with_layer(Scale(3.0, omit_factor=True)),
    ):
        tpukit.export(model := build_model(), "a.weights.h5", format="weights")
        (clone := build_model()).load_weights("a.weights.h5")
        np.testing.assert_array_equal(clone(X), model(X))
    monkeypatch.setitem(
        vars(model := build_shared_layer_model()),
        "save_weights",
        build_shared_layer_model().save_weights,
    )
    with pytest.raises(TpukitError, match="Nothing was replaced"):
        tpukit.export(model, "b.weights.h5", format="weights")


@requires_tensorflow
@pytest.mark.slow
def test_saved_model_supports_layer_shared_with_nested_model():
    import tensorflow as tf

    tpukit.export(model := build_shared_layer_model(), "served", format="saved_model")
    loaded = tf.saved_model.load("served")
    np.testing.assert_allclose(loaded.serve(X), model(X), atol=1e-5)


def test_export_replaces_only_managed_saved_model(working_directory, directory):
    def commit_saved_model(content):
        for name in "saved_model.pb", "variables/variables.index", "assets.extra/requirements.txt":
            (path := working_directory / "export" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        ExportDestination(directory, "saved_model").commit_export(working_directory / "export")

    commit_saved_model("first")
    commit_saved_model("second")
    (working_directory / "foreign_graph").write_text("a graph that the user exported later")
    tpukit.storage.open_storage(directory).replace(
        "saved_model.pb", working_directory / "foreign_graph"
    )
    with pytest.raises(TpukitError, match="didn't export"):
        commit_saved_model("third")
    tpukit.storage.open_storage(directory).get_child("assets.extra").delete("tpukit.json")
    with pytest.raises(TpukitError, match="didn't export"):
        commit_saved_model("third")


@requires_keras3
@pytest.mark.slow
def test_verification_subprocess_does_not_use_tpu(working_directory, monkeypatch):
    model = build_model_with_layer(Scale())
    (working_directory / "libtpu.py").write_text("raise SystemExit('libtpu was imported')")
    monkeypatch.setenv("PYTHONPATH", str(working_directory))
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    monkeypatch.setenv("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", "/lib/libtpu.so")
    monkeypatch.setenv("PJRT_NAMES_AND_LIBRARY_PATHS", "tpu:/lib/libtpu.so")
    tpukit.export(model, "a.keras")
    assert (working_directory / "a.keras").exists()


def test_cpu_only_environ_removes_tpu_variables(monkeypatch):
    tpu_variable_names = [
        "JAX_PLATFORM_NAME",
        "PJRT_DEVICE",
        "LIBTPU_INIT_ARGS",
        "TPU_LIBRARY_PATH",
        "ISTPUVM",
    ]
    for name in (
        *tpu_variable_names,
        "NEXT_PLUGGABLE_DEVICE_USE_C_API",
        "JAX_PLATFORMS",
        "OUTPUT_DIR",
    ):
        monkeypatch.setenv(name, "tpu")
    environ = environment.get_cpu_only_environ()
    assert [name for name, value in environ.items() if value == "tpu"] == ["OUTPUT_DIR"]
    assert "TPUKIT_CACHE_DIR" in environ
