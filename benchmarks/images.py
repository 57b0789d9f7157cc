"""Input pipelines in which JPEG decoding is the bottleneck."""

import os
import time

import grain
import keras
import numpy as np
import tensorflow as tf

STEPS_PER_EPOCH, BATCH_SIZE, SHARD_COUNT, IMAGE_SIZE = 100, 32, 8, 8
_pixels = tf.image.resize(np.random.default_rng(0).uniform(0, 255, (40, 40, 3)), (320, 320))
JPEG_BYTES = tf.io.encode_jpeg(tf.cast(_pixels, "uint8"), quality=90).numpy()


def write_tfrecords(directory):
    """Writes one epoch of TFRecords to `directory`. Labels are distinct, so order matters."""
    for shard_index in range(SHARD_COUNT):
        with tf.io.TFRecordWriter(f"{directory}/{shard_index}.tfrec") as writer:
            for record_index in range(shard_index, STEPS_PER_EPOCH * BATCH_SIZE, SHARD_COUNT):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(JPEG_BYTES)
                example.features.feature["label"].float_list.value.append(np.sin(record_index))
                writer.write(example.SerializeToString())


def load_records(directory):
    files = tf.data.Dataset.list_files(os.path.join(directory, "*.tfrec"))
    return files.interleave(tf.data.TFRecordDataset, 4, num_parallel_calls=2)


def _decode_image(jpeg_bytes):
    return tf.image.resize(tf.io.decode_jpeg(jpeg_bytes, 3), (IMAGE_SIZE, IMAGE_SIZE)) / 255


def decode_record(record):
    dtypes = {"image": tf.string, "label": tf.float32}
    features = tf.io.parse_single_example(
        record, {name: tf.io.FixedLenFeature([], dtype) for name, dtype in dtypes.items()}
    )
    return _decode_image(features["image"]), features["label"]


def load_decoded_dataset(directory):
    return load_records(directory).map(decode_record, tf.data.AUTOTUNE)


def augment_image(image, label):
    return tf.image.random_brightness(tf.image.random_flip_left_right(image), 0.1), label


def shuffle_and_batch(dataset):
    return dataset.repeat().shuffle(256).batch(BATCH_SIZE).prefetch(tf.data.AUTOTUNE)


def make_batch(index):
    images = np.stack([_decode_image(JPEG_BYTES) for _ in range(BATCH_SIZE)])
    return images, np.full(BATCH_SIZE, np.sin(index), "float32")


class AugmentedPyDataset(keras.utils.PyDataset):
    def __len__(self):
        return STEPS_PER_EPOCH

    def __getitem__(self, index):
        x, y = make_batch(index)
        return x * np.float32(np.random.rand()), y


def make_infinite_grain_dataset():
    dataset = grain.MapDataset.range(STEPS_PER_EPOCH).shuffle(0).repeat().map(make_batch)
    return dataset.to_iter_dataset(grain.ReadOptions(0, 0))


def generate_batches():
    while True:
        yield make_batch(0)


def measure_batch_seconds():
    start_time = time.perf_counter()
    for index in range(10):
        make_batch(index)
    return (time.perf_counter() - start_time) / 10
