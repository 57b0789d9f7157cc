"""Tests the errors for data that a remote worker can't read."""

from pathlib import Path

import pytest

import tpukit
from examples import demo
from tests.support import process
from tests.support.training import compile_model, keras, requires_tf_backend
from tests.support.worker import WorkerProcess
from tpukit import TpukitError

pytestmark = requires_tf_backend


def run_unreadable_data_scenario(bucket):
    import tensorflow as tf

    drive_path = Path("MyDrive").absolute()
    drive_path.mkdir()
    with WorkerProcess(hidden_directory=drive_path) as worker:
        demo.write_tfrecords(drive_path / "train", *demo.load_digits_data()[1])
        strategy = tpukit.connect(worker.address)

        def fit_model(dataset, strategy=strategy):
            with strategy.scope():
                model = compile_model(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
            return model.fit(
                dataset, verbose=0, callbacks=[tpukit.SafeCheckpoint("run", resume=False)]
            )

        records = tf.data.TFRecordDataset(tpukit.list_files(drive_path / "train"))
        dataset = records.map(lambda record: ([1.0], [2.0])).batch(128)
        for candidate_strategy in (strategy, tf.distribute.get_strategy()):
            with pytest.raises(TpukitError) as exc_info:
                fit_model(dataset, candidate_strategy)
            assert f"prepare_dataset({str(drive_path / 'train')!r})" in str(exc_info.value)
        assert fit_model(tpukit.prepare_dataset(dataset, bucket)).epoch == [0]
        with pytest.raises(TpukitError, match=r"add-iam-policy-binding.*service-\d+@cloud-tpu"):
            tpukit.prepare_dataset(drive_path / "train", f"gs://{bucket}/locked")


@pytest.mark.skipif(not process.can_mount(), reason="this machine can't create a mount namespace")
def test_unstaged_data_and_worker_403_errors_include_fix(gcs, bucket):
    gcs.fault_hook = lambda method, path: (
        method == "GET" and "locked" in path and "tfrec" in path and 403
    )
    process.call_in_subprocess(run_unreadable_data_scenario, bucket)


def test_tpu_local_file_error_suggests_prepare_dataset(monkeypatch):
    tf = pytest.importorskip("tensorflow")
    from tpukit.remote import data_access

    monkeypatch.setattr("tpukit.compat.runtime.get_worker_addresses", lambda: ["a worker"])
    local_file_message = (
        "File system scheme '[local]' not implemented (file: '/content/drive/My Drive/a/0.tfrec')"
    )
    error = data_access.make_unstaged_file_error(
        tf.errors.UnimplementedError(None, None, local_file_message)
    )
    assert "prepare_dataset('/content/drive/My Drive/a')" in str(error)
    missing_file_message = "/nowhere/0.tfrec; No such file or directory"
    assert (
        data_access.make_unstaged_file_error(
            tf.errors.NotFoundError(None, None, missing_file_message)
        )
        is None
    )
