"""Tests `prepare_dataset` and `SafeCheckpoint` on a real worker that can't read local files."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import tpukit
from examples import demo
from tests.support import process
from tests.support.training import keras, requires_keras3, requires_tf_backend
from tests.support.worker import WorkerProcess

pytestmark = [pytest.mark.keras, requires_tf_backend, requires_keras3]
IS_KERAS_313 = keras.__version__.startswith("3.13.")


def run_end_to_end_scenario(bucket, connect_manually):
    import tensorflow as tf

    drive_path = Path("drive/MyDrive").absolute()
    drive_path.mkdir(parents=True)
    can_hide_directory = process.can_mount()
    with WorkerProcess(hidden_directory=drive_path if can_hide_directory else None) as worker:
        data_directory = drive_path / "tfrecords-jpeg-192x192/train"
        (images, labels), (test_images, test_labels) = demo.load_digits_data()
        demo.write_tfrecords(data_directory, images, labels)
        if connect_manually == "yes":
            resolver = tf.distribute.cluster_resolver.TPUClusterResolver(f"grpc://{worker.address}")
            tf.config.experimental_connect_to_cluster(resolver)
            strategy = tf.distribute.get_strategy()
        else:
            strategy = tpukit.connect(worker.address)
        os.environ["TPUKIT_BUCKET"] = bucket
        path = tpukit.prepare_dataset(data_directory)
        assert path.startswith("gs://")

        def train_model(path, *callbacks):
            return demo.train_model(strategy, str(path), (8, 8, 1), 3, list(callbacks))

        if not can_hide_directory:
            shutil.rmtree(data_directory)
        # Without tpukit, Keras 3.13 can't end an epoch of unknown length on a remote worker.
        baseline_callbacks = [tpukit.SafeCheckpoint("baseline")] if IS_KERAS_313 else []
        baseline_model, expected_history = train_model(path, *baseline_callbacks)
        expected_weights = baseline_model.get_weights()
        model, history = train_model(
            path, tpukit.SafeCheckpoint(save_freq=5), demo.make_kill_callback(worker, 1)
        )
        assert history == expected_history
        assert all(map(np.array_equal, model.get_weights(), expected_weights))
        predicted_labels = model.predict(test_images.astype("float32") / 255, verbose=0).argmax(1)
        assert np.mean(predicted_labels == test_labels) > 0.6

        # The negative controls run last, because each leaves TensorFlow unusable.
        if connect_manually == "yes":
            with pytest.raises(
                (tf.errors.OpError, ValueError) if IS_KERAS_313 else tf.errors.OpError
            ):
                train_model(path, demo.make_kill_callback(worker, 0))
        elif can_hide_directory:
            with pytest.raises(tf.errors.NotFoundError, match="MyDrive"):
                train_model(data_directory)


@pytest.mark.parametrize("connect_manually", ["no", pytest.param("yes", marks=pytest.mark.slow)])
def test_training_on_staged_data_recovers_from_worker_kill_and_finishes(bucket, connect_manually):
    _, stderr_output = process.call_in_subprocess(run_end_to_end_scenario, bucket, connect_manually)
    assert "Recovered" in stderr_output
    assert tpukit.list_checkpoints(f"gs://{bucket}/tpukit-checkpoints")[-1].step == 36
