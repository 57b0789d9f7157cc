"""Tests that every input type resumes exactly at the saved position."""

import inspect
import random
from types import SimpleNamespace

import numpy as np
import pytest

import tpukit
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    IS_JAX_BACKEND,
    IS_LEGACY_KERAS,
    BatchRecorder,
    CrashAtBatch,
    PyDataset,
    SimulatedCrash,
    X,
    Y,
    assert_exact_resume,
    build_linear_model,
    keras,
    mark_slow_except,
    requires_keras3,
    requires_tensorflow,
    run_training,
)

pytestmark = [
    pytest.mark.keras,
    pytest.mark.core,
    pytest.mark.filterwarnings("ignore:.*(shuffle=True|ran out of data)"),
]


@pytest.fixture(autouse=True, params=["cpu", "tpu"] if IS_JAX_BACKEND else ["cpu"])
def device(request, monkeypatch):
    """Also simulates a TPU, because Keras 3.16 prefetches a batch only on a JAX accelerator."""
    if request.param == "tpu":
        from keras.src.backend.jax import trainer

        if "default_backend" not in inspect.getsource(trainer.JAXEpochIterator):
            pytest.skip("this Keras version prefetches on every device")
        jax = SimpleNamespace(**vars(trainer.jax) | {"default_backend": lambda: "tpu"})
        monkeypatch.setattr(trainer, "jax", jax)


@pytest.mark.parametrize(
    "fit_kwargs",
    [
        {},
        {"validation_split": 0.2, "validation_freq": 2, "shuffle": "batch"},
        {"initial_epoch": 1},
        {"steps_per_epoch": 3, "batch_size": 2},
    ],
    ids=str,
)
def test_arrays_resume_exactly(fit_kwargs):
    crash_positions = (1, 2), (2, 0), (3, 2)
    assert_exact_resume(
        lambda: (build_linear_model(), ARRAY_FIT_KWARGS | fit_kwargs), crash_positions
    )


@pytest.mark.parametrize("save_freq", ["epoch", 4])
@pytest.mark.slow
def test_steps_after_last_save_are_retrained(save_freq):
    assert_exact_resume(
        lambda: (build_linear_model(), ARRAY_FIT_KWARGS), [(1, 5), (3, 1)], save_freq
    )


def test_resume_is_exact_with_multiple_steps_per_execution():
    fit_kwargs = {"x": X[:40], "y": Y[:40], "batch_size": 4, "validation_data": (X[:40], Y[:40])}
    assert_exact_resume(
        lambda: (build_linear_model(steps_per_execution=4), fit_kwargs), [(1, 4), (2, 8)]
    )
    assert tpukit.list_checkpoints("run")[-1].step == 40


def make_dataset():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y))


def add_noise(x, y):
    import tensorflow as tf

    return x + tf.random.normal(tf.shape(x), stddev=0.1), y


def make_augmented_dataset():
    import tensorflow as tf

    noise = keras.layers.RandomBrightness(0.2, (-9, 9), seed=3)
    dataset = (
        make_dataset().batch(8).map(lambda x, y: (noise(x[:, :, None], training=True)[..., 0], y))
    )
    # Keras reads a batch before training. Prefetching there would consume an unknown number of
    # additional random values.
    (options := tf.data.Options()).autotune.enabled = False
    return dataset.with_options(options)


PIPELINES = {
    "finite": lambda: {"x": make_dataset().shuffle(44).batch(8).prefetch(2)},
    "unknown length": lambda: {"x": make_dataset().shuffle(9).filter(lambda x, y: True).batch(8)},
    "repeat": lambda: {"x": make_dataset().shuffle(44).repeat().batch(8), "steps_per_epoch": 4},
    "two shuffles": lambda: {"x": make_dataset().shuffle(44).batch(8).shuffle(3)},
    "repeat twice": lambda: {"x": make_dataset().shuffle(44).repeat(2).batch(16)},
    "cached shuffle": lambda: {"x": make_dataset().shuffle(44).cache().batch(8)},
    "random ops": lambda: {"x": make_dataset().shuffle(44).batch(8).map(add_noise)},
    "augmentation layer": lambda: {"x": make_augmented_dataset()},
    "shuffled validation": lambda: {
        "x": make_dataset().batch(8),
        "validation_data": make_dataset().shuffle(44).batch(8),
        "validation_steps": 6 if IS_LEGACY_KERAS else None,
    },
}


@requires_tensorflow
@pytest.mark.parametrize("name", mark_slow_except(PIPELINES, "finite", "repeat", "unknown length"))
def test_tf_data_resumes_exactly(name):
    assert_exact_resume(lambda: (build_linear_model(), PIPELINES[name]()))


@requires_tensorflow
@pytest.mark.slow
def test_resume_is_exact_after_last_batch_of_unknown_length_epoch():
    class CrashInValidation(keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            raise SimulatedCrash

    def make_job():
        return build_linear_model(), PIPELINES["unknown length"]() | {"validation_data": (X, Y)}

    with pytest.raises(SimulatedCrash):
        run_training(make_job, tpukit.SafeCheckpoint("run", save_freq=1), CrashInValidation())
    assert run_training(make_job, tpukit.SafeCheckpoint("run")) == run_training(make_job)


@requires_tensorflow
def test_unseeded_shuffle_keeps_step_count_and_reports_new_order(read_stderr):
    def make_job():
        return build_linear_model(), PIPELINES["repeat"]()

    with pytest.raises(SimulatedCrash):
        run_training(make_job, tpukit.SafeCheckpoint(save_freq=1), CrashAtBatch((2, 1)), seed=None)
    recorder = BatchRecorder()
    run_training(make_job, tpukit.SafeCheckpoint(), recorder, seed=None)
    assert recorder.batches == [(2, 1), (2, 2), (2, 3), (3, 0), (3, 1), (3, 2), (3, 3)]
    assert "no seed" in read_stderr()


class OrderedDataset(PyDataset):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.order = np.arange(len(X))

    def __len__(self):
        return 5

    def __getitem__(self, index):
        row_indices = self.order[index * 8 : index * 8 + 8]
        return X[row_indices], Y[row_indices]


class ReshuffledDataset(OrderedDataset):
    def on_epoch_end(self):
        np.random.shuffle(self.order)


class NoisyDataset(ReshuffledDataset):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(5)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.rng.normal(size=x.shape).astype("float32"), y


@pytest.mark.parametrize("dataset_class", [OrderedDataset, ReshuffledDataset])
def test_py_dataset_resumes_exactly(dataset_class):
    assert_exact_resume(
        lambda: (build_linear_model(), {"x": dataset_class(), "validation_data": dataset_class()})
    )


def test_py_dataset_that_samples_random_values_resumes_exactly():
    assert_exact_resume(lambda: (build_linear_model(), {"x": NoisyDataset()}))


@requires_keras3
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("use_multiprocessing", [False, True])
@pytest.mark.slow
def test_py_dataset_with_workers_resumes_exactly(use_multiprocessing):
    def make_job():
        return build_linear_model(), {
            "x": OrderedDataset(workers=2, use_multiprocessing=use_multiprocessing)
        }

    assert_exact_resume(make_job, [(2, 4)])


def test_resume_does_not_reload_batches_of_stateless_py_dataset(working_directory):
    class LoggedDataset(OrderedDataset):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            with open("loads", "a") as file:
                file.write(".")
            return super().__getitem__(index % 5)

    def make_job():
        return build_linear_model(), {"x": LoggedDataset()}

    with pytest.raises(SimulatedCrash):
        run_training(make_job, tpukit.SafeCheckpoint("run", save_freq=5), CrashAtBatch((3, 55)))
    (working_directory / "loads").unlink()
    run_training(make_job, tpukit.SafeCheckpoint("run"))
    # 235 batches were trained before the crash.
    assert len((working_directory / "loads").read_text()) < 60


def test_generator_resumes_exactly():
    def generate_batches():
        row_indices, rng = list(range(len(X))), random.Random(2)
        while True:
            batch_indices = rng.sample(row_indices, 8)
            yield X[batch_indices], Y[batch_indices]

    assert_exact_resume(
        lambda: (build_linear_model(), {"x": generate_batches(), "steps_per_epoch": 5})
    )


@requires_keras3
@pytest.mark.parametrize("is_infinite", [False, True])
@pytest.mark.slow
def test_grain_dataset_resumes_exactly(is_infinite):
    import grain

    def make_job():
        dataset = grain.MapDataset.source(list(zip(X, Y, strict=True))).shuffle(seed=4)
        dataset = (dataset.repeat() if is_infinite else dataset).to_iter_dataset().batch(8)
        return build_linear_model(), {"x": dataset, "steps_per_epoch": 4 if is_infinite else None}

    assert_exact_resume(make_job)
