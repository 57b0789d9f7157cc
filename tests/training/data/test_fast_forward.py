"""Tests that a resume fast-forwards the input exactly, without reloading skipped batches."""

import contextlib
import itertools
import os
import random
import shutil
from unittest import mock

import numpy as np
import pytest

import tpukit
from tests.support import process
from tests.support.training import (
    IS_LEGACY_KERAS,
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
    requires_tf_backend,
    run_training,
)
from tpukit.training.data import fast_forward, iterator_state

pytestmark = [
    pytest.mark.keras,
    pytest.mark.core,
    pytest.mark.filterwarnings("ignore:.*(shuffle=True|ran out of data)"),
]


def record_load():
    with open("loads", "a") as file:
        file.write(".")


def load_batch(index):
    record_load()
    # Copy the rows: under a strategy, TensorFlow may compute in place in an input view's memory.
    return X[index % 5 * 8 :][:8].copy(), Y[index % 5 * 8 :][:8].copy()


class AugmentedDataset(PyDataset):
    def __init__(self):
        super().__init__()
        self.order, self.rng = np.arange(100), np.random.default_rng(5)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        x, y = load_batch(self.order[index])
        return x * np.float32(np.random.rand() + self.rng.random() + random.random()), y

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class StatefulDataset(PyDataset):
    count = 0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.count += 1
        return load_batch(self.count**2)

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


def make_grain_input(variant):
    import grain

    if variant == "loader":
        sampler = grain.samplers.IndexSampler(100, shuffle=True, num_epochs=1, seed=1)
        load_operation = type(
            "Load", (grain.transforms.Map,), {"map": lambda self, index: load_batch(index)}
        )()
        return grain.DataLoader(
            data_source=grain.sources.RangeDataSource(0, 100, 1),
            sampler=sampler,
            operations=[load_operation],
            read_options=grain.ReadOptions(0, 0),
        )
    dataset = grain.MapDataset.range(100).shuffle(seed=4)
    dataset = (dataset.repeat() if variant == "infinite" else dataset).map(load_batch)
    dataset = dataset.random_map(
        lambda batch, rng: (batch[0] * np.float32(rng.random()), batch[1]), seed=2
    )
    return dataset.to_iter_dataset(grain.ReadOptions(2, 2))


LOADERS = {
    "random PyDataset": lambda: {"x": AugmentedDataset()},
    "stateful PyDataset": lambda: {"x": StatefulDataset()},
    "Grain": lambda: {"x": make_grain_input("finite")},
    "infinite Grain": lambda: {"x": make_grain_input("infinite"), "steps_per_epoch": 100},
    "Grain DataLoader": lambda: {"x": make_grain_input("loader")},
}


@requires_keras3
@pytest.mark.parametrize("name", mark_slow_except(LOADERS, "random PyDataset", "infinite Grain"))
def test_resume_reloads_few_batches_from_python_loader(name):
    def make_job():
        return build_linear_model(), LOADERS[name]() | {"epochs": 3}

    expected = run_training(make_job)
    # Crash after a save at the end of an epoch, and after a save in the middle of an epoch.
    for position in (1, 1), (2, 91):
        with pytest.raises(SimulatedCrash):
            run_training(
                make_job, tpukit.SafeCheckpoint("run", save_freq=10), CrashAtBatch(position)
            )
    os.remove("loads")
    assert run_training(make_job, tpukit.SafeCheckpoint("run")) == expected
    # 290 batches were trained before the crash.
    assert os.path.getsize("loads") < 50


class ShortAugmentedDataset(PyDataset):
    """Samples from `rng` as it loads, and has no epoch hook."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(5)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        x, y = load_batch(index)
        return x * np.float32(self.rng.random()), y


class ReseededDataset(ShortAugmentedDataset):
    def on_epoch_begin(self):
        self.rng = np.random.default_rng(self.rng.integers(1000))

    on_epoch_end = on_epoch_begin


@requires_keras3
def test_resume_is_exact_when_epoch_hooks_replace_an_rng():
    assert_exact_resume(
        lambda: (build_linear_model(), {"x": ReseededDataset()}), [(1, 1), (2, 0), (3, 2)]
    )


@requires_keras3
def test_resume_does_not_traverse_loader_for_each_finished_epoch():
    def make_job():
        return build_linear_model(), {"x": ShortAugmentedDataset(), "epochs": 10}

    with pytest.raises(SimulatedCrash):
        run_training(make_job, tpukit.SafeCheckpoint("run", save_freq=4), CrashAtBatch((9, 2)))
    with mock.patch.object(
        iterator_state, "list_state_nodes", wraps=iterator_state.list_state_nodes
    ) as list_state_nodes:
        assert run_training(make_job, tpukit.SafeCheckpoint("run")) == run_training(make_job)
    assert list_state_nodes.call_count < 5


def test_resume_replays_generator_and_logs_hint_once(read_stderr, monkeypatch):
    def make_job():
        return build_linear_model(), {
            "x": (load_batch(index) for index in itertools.count()),
            "steps_per_epoch": 5,
        }

    monkeypatch.setattr(fast_forward, "SLOW_THRESHOLD_SECONDS", 0)
    assert_exact_resume(make_job, [(2, 2)])
    assert read_stderr().count("get_state and set_state") == 1


def write_tfrecords():
    import tensorflow as tf

    os.makedirs("data", exist_ok=True)
    for shard_index in range(4):
        with tf.io.TFRecordWriter(f"data/{shard_index}.tfrec") as writer:
            for row_index in range(shard_index, 44, 4):
                writer.write(np.append(X[row_index], Y[row_index]).tobytes())
    return tf.data.Dataset.list_files(os.path.abspath("data/*.tfrec"))


def make_record_dataset():
    import tensorflow as tf

    return write_tfrecords().interleave(tf.data.TFRecordDataset, 2, num_parallel_calls=2)


def decode_record(record):
    import tensorflow as tf

    row = tf.reshape(tf.io.decode_raw(record, "float32"), [5])
    return row[:4], row[4:]


def make_labeled_dataset():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(([row.tobytes() + bytes(4) for row in X], Y))
    return dataset.map(lambda record, y: (decode_record(record)[0], y))


def add_seeded_noise(index, example):
    import tensorflow as tf

    return example[0] + tf.random.stateless_normal([4], [index, 1]), example[1]


def augment_image(x, y):
    import tensorflow as tf

    image = tf.image.random_flip_left_right(tf.reshape(x, [2, 2, 1]))
    return tf.reshape(tf.image.random_brightness(image, 0.5), [4]), y


def apply_augmentation_layer(dataset, shape):
    import tensorflow as tf

    def apply_layer(x, y):
        return tf.reshape(layer(tf.reshape(x, [-1, 2, 2, 1]), training=True), shape), y

    layer = keras.layers.RandomBrightness(0.5, (-9, 9), seed=3)
    # Keras reads a batch before training. Prefetching there would consume an unknown number of
    # additional random values.
    (options := tf.data.Options()).autotune.enabled = False
    return dataset.map(apply_layer).with_options(options)


def make_self_zipped_dataset():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(44)
    return (
        tf.data.Dataset.zip(dataset, dataset)
        .map(lambda left, right: (left[0] + right[0], left[1] + right[1]))
        .batch(8)
    )


PIPELINES = {
    "shuffle zipped with itself": lambda: (make_self_zipped_dataset(), None),
    "augmented": lambda: (
        make_record_dataset().map(decode_record).map(augment_image).repeat().shuffle(9).batch(8),
        5,
    ),
    "augmented, finite": lambda: (
        make_record_dataset().map(decode_record).shuffle(9).map(augment_image).batch(8),
        None,
    ),
    "layer per element": lambda: (
        apply_augmentation_layer(make_record_dataset().map(decode_record), [4]).repeat().batch(8),
        5,
    ),
    "layer per batch": lambda: (
        apply_augmentation_layer(make_labeled_dataset().batch(11, True), [11, 4]),
        None,
    ),
    "standard": lambda: (
        make_record_dataset().map(decode_record, 2).repeat().shuffle(9).batch(8).prefetch(2),
        5,
    ),
    "finite": lambda: (make_record_dataset().map(decode_record).shuffle(9).batch(8), None),
    "partial batches": lambda: (
        make_record_dataset().map(decode_record).shuffle(9).batch(8).repeat(),
        5,
    ),
    "two epochs per pass": lambda: (make_labeled_dataset().shuffle(44).batch(11), 2),
    "filter": lambda: (
        make_labeled_dataset().filter(lambda x, y: y[0] < 0.9).shuffle(9).batch(6),
        None,
    ),
    "cache": lambda: (
        make_record_dataset().map(decode_record).cache().shuffle(44).repeat().batch(8),
        5,
    ),
    "seeded": lambda: (
        make_record_dataset()
        .repeat()
        .enumerate()
        .map(lambda index, record: add_seeded_noise(index, decode_record(record)))
        .batch(8),
        5,
    ),
}


@contextlib.contextmanager
def assert_skips_batches():
    """Asserts that the `with` block skips batches through `BatchSkipper`, which defers maps."""
    from tpukit.compat.tf.batch_skipping import BatchSkipper

    with mock.patch.object(
        BatchSkipper, "skip_batches", autospec=True, side_effect=BatchSkipper.skip_batches
    ) as skip_batches_mock:
        yield
    assert any(call.args[1] for call in skip_batches_mock.call_args_list)


@requires_tensorflow
@pytest.mark.parametrize("name", mark_slow_except(PIPELINES, "standard", "finite", "augmented"))
def test_resume_is_exact_when_pipeline_skips_records(name):
    if IS_LEGACY_KERAS and name.startswith(("layer per", "two epochs per pass")):
        pytest.skip("tf_keras samples random values inside a call, and never restarts the dataset")

    def make_job():
        dataset, steps_per_epoch = PIPELINES[name]()
        return build_linear_model(), {"x": dataset, "steps_per_epoch": steps_per_epoch}

    with assert_skips_batches():
        assert_exact_resume(make_job, [(1, 1), (2, 0), (3, 1)])


def check_two_replicas(*names):
    import tensorflow as tf

    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for name in names:

        def make_job(name=name):
            with strategy.scope():
                model = build_linear_model()
            if name in LOADERS:
                return model, LOADERS[name]() | {"steps_per_epoch": None}
            dataset, steps_per_epoch = PIPELINES[name]()
            return model, {"x": dataset, "steps_per_epoch": steps_per_epoch}

        # The replica split of a partial batch depends on the elements that follow the batch, so
        # that pipeline is read again.
        should_skip_batches = name in PIPELINES and name != "partial batches"
        with assert_skips_batches() if should_skip_batches else contextlib.nullcontext():
            assert_exact_resume(make_job, [(1, 1), (3, 1)])
        shutil.rmtree("run")


@requires_tf_backend
@pytest.mark.parametrize(
    "names",
    [
        ["standard", "finite"],
        pytest.param(["partial batches", "augmented", "filter", "cache"], marks=pytest.mark.slow),
        pytest.param(["Grain"], marks=[pytest.mark.slow, requires_keras3]),
    ],
)
def test_fast_forward_is_exact_under_mirrored_strategy(names):
    process.call_in_subprocess(check_two_replicas, *names)


@requires_tensorflow
def test_fast_forward_is_exact_when_steps_per_execution_does_not_divide_epoch():
    def make_job():
        return build_linear_model(steps_per_execution=2), {
            "x": PIPELINES["standard"]()[0],
            "steps_per_epoch": 5,
        }

    with assert_skips_batches():
        assert_exact_resume(make_job, [(2, 2)])


@requires_tensorflow
def test_resume_skips_image_batches_without_decoding():
    import tensorflow as tf

    for index, row in enumerate(X):
        pixels = tf.cast(tf.reshape(row * 40 + 128, [2, 2, 1]), "uint8")
        tf.io.write_file(f"images/{index % 2}/{index}.png", tf.io.encode_png(pixels))

    def make_job():
        dataset_kwargs = {
            "color_mode": "grayscale",
            "batch_size": 8,
            "image_size": (2, 2),
            "seed": 1,
        }
        dataset = keras.utils.image_dataset_from_directory("images", **dataset_kwargs)
        return build_linear_model(), {
            "x": dataset.map(lambda x, y: (tf.reshape(x / 255, [-1, 4]), y))
        }

    with assert_skips_batches() if not IS_LEGACY_KERAS else contextlib.nullcontext():
        assert_exact_resume(make_job, [(1, 1), (3, 2)])


@requires_tensorflow
@pytest.mark.parametrize(
    "op_sequence", ["repeat shuffle batch", "shuffle batch repeat", "filter batch"]
)
def test_skipped_records_are_never_decoded(op_sequence):
    import tensorflow as tf

    from tpukit.compat.tf.batch_skipping import BatchSkipper

    def make_dataset(corrupt_indices):
        tf.random.set_seed(1)
        serialized_records = [
            b"?" if index in corrupt_indices else np.float32([index] * 5).tobytes()
            for index in range(44)
        ]
        dataset = tf.data.Dataset.from_tensor_slices((serialized_records, np.arange(44)))
        dataset = dataset.map(
            lambda record, index: {"x": augment_image(*decode_record(record))[0], "index": index}
        )
        op_args = {
            "shuffle": (9, 1),
            "batch": (8,),
            "filter": (lambda example: example["index"] != 3,),
        }
        for op_name in op_sequence.split():
            dataset = getattr(dataset, op_name)(*op_args.get(op_name, ()))
        return dataset

    expected = list(make_dataset(()).take(8).as_numpy_iterator())
    actual = BatchSkipper(make_dataset(())).skip_batches(3).take(5).as_numpy_iterator()
    np.testing.assert_equal(list(actual), expected[3:])
    skipped_indices = {index for batch in expected[:3] for index in batch["index"]}
    actual = BatchSkipper(make_dataset(skipped_indices)).skip_batches(3).take(1).as_numpy_iterator()
    np.testing.assert_equal(list(actual), expected[3:4])


@requires_tensorflow
def test_nondeterministic_pipeline_is_not_replayed(read_stderr, monkeypatch):
    def make_job():
        dataset = make_record_dataset().map(decode_record, 2, deterministic=False).repeat().batch(8)
        return build_linear_model(), {"x": dataset, "steps_per_epoch": 5}

    with pytest.raises(SimulatedCrash):
        run_training(make_job, tpukit.SafeCheckpoint("run", save_freq=1), CrashAtBatch((2, 3)))
    monkeypatch.delattr(fast_forward.FastForwarder, "_discard_execution")
    assert run_training(make_job, tpukit.SafeCheckpoint("run"))[2] == [0, 1, 2, 3]
    assert "not deterministic" in read_stderr()
