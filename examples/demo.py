"""Demonstrates staging and recovery, with a real worker process and a Cloud Storage emulator.

    python -m examples.demo [--fashion-mnist]

Trains twice on images that the worker can read only from the bucket: once uninterrupted, and once
with the worker killed halfway. Exits with a nonzero status unless the weights are bit-identical.
"""

import argparse
import gzip
import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import tpukit
from tests.support.gcs import LocalGCS
from tests.support.worker import WorkerProcess, restrict_to_loopback

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
BATCH_SIZE, SHARD_COUNT = 128, 8


def load_digits_data():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images = (images.reshape(-1, 8, 8, 1) * 15).astype("uint8")
    return (images[:1536], labels[:1536]), (images[1536:], labels[1536:])


def load_fashion_mnist_data():
    if not FASHION_MNIST_DIRECTORY.exists():
        sys.exit("Install the data first: sudo apt-get install dataset-fashion-mnist")

    def read_idx_file(name, header_bytes):
        content = gzip.decompress((FASHION_MNIST_DIRECTORY / name).read_bytes())
        return np.frombuffer(content, "uint8")[header_bytes:]

    return [
        (
            read_idx_file(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1),
            read_idx_file(f"{split}-labels-idx1-ubyte.gz", 8),
        )
        for split in ("train", "t10k")
    ]


def write_tfrecords(directory, images, labels):
    import tensorflow as tf

    directory.mkdir(parents=True)
    for shard in range(SHARD_COUNT):
        with tf.io.TFRecordWriter(str(directory / f"{shard:02d}.tfrec")) as writer:
            for image, label in zip(
                images[shard::SHARD_COUNT], labels[shard::SHARD_COUNT], strict=True
            ):
                example = tf.train.Example()
                png = tf.io.encode_png(image).numpy()
                example.features.feature["image"].bytes_list.value.append(png)
                example.features.feature["class"].int64_list.value.append(int(label))
                writer.write(example.SerializeToString())


def train_model(strategy, path, image_shape, epochs, callbacks):
    import keras
    import tensorflow as tf

    def parse_record(record):
        spec = {"image": tf.io.FixedLenFeature([], tf.string)}
        spec["class"] = tf.io.FixedLenFeature([], tf.int64)
        example = tf.io.parse_single_example(record, spec)
        image = tf.ensure_shape(tf.io.decode_png(example["image"], 1), image_shape)
        return tf.cast(image, tf.float32) / 255, example["class"]

    keras.utils.set_random_seed(0)
    records = tf.data.TFRecordDataset(tf.io.gfile.glob(path + "/*.tfrec"))
    dataset = records.shuffle(2048).map(parse_record).batch(BATCH_SIZE)
    with strategy.scope():
        model = keras.Sequential(
            [
                keras.Input(image_shape),
                keras.layers.Flatten(),
                keras.layers.Dense(256, "relu"),
                keras.layers.Dropout(0.2),
                keras.layers.Dense(10, "softmax"),
            ]
        )
        model.compile(keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy")
    history = model.fit(dataset, epochs=epochs, shuffle=False, callbacks=callbacks, verbose=0)
    return model, history.history


def make_kill_callback(worker, kill_epoch):
    import keras

    class KillWorker(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_train_batch_begin(self, batch, logs=None):
            if (self.epoch, batch) == (kill_epoch, 5):
                print(f"   Worker killed with SIGKILL in epoch {kill_epoch + 1}.", flush=True)
                worker.kill_and_restart()

    return KillWorker()


def run_demo(worker, work_directory, train_set, test_set, epochs):
    """Trains with and without a kill of `worker`, and returns whether the results are equal."""
    directory = work_directory / "drive/MyDrive/tfrecords/train"
    write_tfrecords(directory, *train_set)
    strategy = tpukit.connect(worker.address)

    print(f"1. Staging {len(train_set[0]):,} images from Drive.", flush=True)
    path = tpukit.prepare_dataset(directory, bucket="demo")
    directory.rename(work_directory / "moved")  # The worker must read the staged copy.

    image_shape = train_set[0].shape[1:]
    print(f"2. Training for {epochs} epochs with plain Keras and no crash.", flush=True)
    baseline_model, expected_history = train_model(strategy, path, image_shape, epochs, [])
    expected_weights = baseline_model.get_weights()

    print("3. Training again with SafeCheckpoint.", flush=True)
    callbacks = [tpukit.SafeCheckpoint("gs://demo/run"), make_kill_callback(worker, epochs // 2)]
    model, history = train_model(strategy, path, image_shape, epochs, callbacks)

    images, labels = test_set
    predictions = model.predict(images.astype("float32") / 255, BATCH_SIZE, verbose=0).argmax(1)
    is_equal = (
        all(map(np.array_equal, expected_weights, model.get_weights()))
        and history == expected_history
    )
    print(f"4. Accuracy on {len(labels):,} unseen images: {np.mean(predictions == labels):.1%}.")
    print(
        f"5. Weights and History {'equal' if is_equal else 'DIFFER from'} the uninterrupted run's."
    )
    return is_equal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion-mnist", action="store_true", help="60,000 images, not 1,536")
    use_fashion_mnist = parser.parse_args().fashion_mnist
    splits = load_fashion_mnist_data() if use_fashion_mnist else load_digits_data()
    restrict_to_loopback()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as work_directory, LocalGCS(["demo"]) as gcs:
        os.environ.update(gcs.env, TPUKIT_CACHE_DIR=work_directory, KERAS_BACKEND="tensorflow")
        os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
        with WorkerProcess() as worker:
            epochs = 5 if use_fashion_mnist else 12
            return 0 if run_demo(worker, Path(work_directory), *splits, epochs) else 1


if __name__ == "__main__":
    sys.exit(main())
