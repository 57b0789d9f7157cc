"""Tests that data files are compared by content, and that uncompared files are reported."""

import glob
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

import tpukit
from tests.support.training import (
    PyDataset,
    X,
    Y,
    build_linear_model,
    find_start_batch,
    keras,
    mark_slow_except,
    requires_tensorflow,
    run_training,
)
from tpukit.fingerprint import file_contents, values
from tpukit.fingerprint.process_state import process_state
from tpukit.storage import open_storage

pytestmark = pytest.mark.keras

UNCOMPARED_MESSAGE = "Couldn't check: all files of the training data"


class FileLoader(PyDataset):
    def __init__(self, root, has_full_paths):
        super().__init__()
        self.root = "" if has_full_paths else f"{root}/"
        self.names = [f"{root}/{n}.txt" if has_full_paths else f"{n}.txt" for n in range(40)]

    def __len__(self):
        return 5

    def __getitem__(self, index):
        indices = [int(np.loadtxt(self.root + name)) for name in self.names[index * 8 :][:8]]
        return X[indices], Y[indices]


def build_pipeline(root):
    import tensorflow as tf

    def load_row(name):
        row = tf.strings.to_number(tf.io.read_file(name), tf.int32)
        return tf.gather(X, row), tf.gather(Y, row)

    return tf.data.Dataset.list_files(f"{root}/*.txt", seed=1).map(load_row).batch(8)


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda root: FileLoader(root, has_full_paths=True),
        lambda root: FileLoader(root, has_full_paths=False),
        pytest.param(build_pipeline, marks=requires_tensorflow),
    ],
)
def test_an_added_output_keeps_the_run_and_an_edited_file_does_not(working_directory, make_loader):
    (source := working_directory / "MyDrive/my project").mkdir(parents=True)
    for number in range(40):
        (source / f"{number}.txt").write_text(str(number))

    def make_job():
        return build_linear_model(), {"x": make_loader(tpukit.prepare_dataset(source))}

    assert find_start_batch(make_job) == (0, 0)
    (source / "best.keras").write_text("a model")
    assert find_start_batch(make_job) == (1, 1)
    (source / "20.txt").write_text("21")
    assert find_start_batch(make_job) == (0, 0)


class ReferenceLoader(PyDataset):
    """References `names`, but returns batches that don't depend on their contents."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[:8] * len([self.names]), Y[:8]


def find_start_batch_for(names):
    return find_start_batch(lambda: (build_linear_model(), {"x": ReferenceLoader(names)}))


def write_files(directory, file_count, size_bytes):
    directory.mkdir(parents=True)
    paths = [directory / f"{number}.wav" for number in range(file_count)]
    for path in paths:
        path.write_bytes(bytes(size_bytes))
    return paths


@pytest.mark.parametrize(("file_count", "size_bytes"), [(3000, 10), (2, 40 << 20)])
def test_every_byte_is_compared_and_mtime_is_not(
    working_directory, read_stderr, file_count, size_bytes
):
    paths = write_files(working_directory / "data", file_count, size_bytes)
    assert find_start_batch_for(paths) == (0, 0)
    os.utime(paths[1], (0, 0))
    assert find_start_batch_for(paths) == (1, 1)
    assert UNCOMPARED_MESSAGE not in read_stderr()
    paths[1].write_bytes(bytes(size_bytes // 2) + b"!" + bytes(size_bytes // 2 - 1))
    assert find_start_batch_for(paths) == (0, 0)


def test_drive_files_are_compared_by_size_and_a_new_mtime_is_reported(
    working_directory, read_stderr
):
    paths = write_files(working_directory / "MyDrive/data", 40, 10)
    assert [find_start_batch_for(paths), find_start_batch_for(paths)] == [(0, 0), (1, 1)]
    assert UNCOMPARED_MESSAGE not in read_stderr()
    os.utime(paths[1], (0, 0))
    assert find_start_batch_for(paths) == (1, 1)
    assert UNCOMPARED_MESSAGE in read_stderr()
    paths[1].write_bytes(bytes(11))
    assert find_start_batch_for(paths) == (0, 0)


def test_an_unlisted_drive_directory_is_reported(working_directory, read_stderr):
    write_files(directory := working_directory / "MyDrive/data", 2, 10)
    assert [find_start_batch_for(directory), find_start_batch_for(directory)] == [(0, 0), (1, 1)]
    assert UNCOMPARED_MESSAGE in read_stderr()


def test_objects_in_a_bucket_are_compared_by_checksums(gcs, bucket, read_stderr):
    storage = open_storage(f"gs://{bucket}/my data [1]")
    names = [f"{storage.url}/{number}.tfrec" for number in range(3)]

    def write_and_find_start_batch(*contents):
        for number, content in enumerate(contents):
            storage.delete(f"{number}.tfrec")
            storage.create(f"{number}.tfrec", [content])
        return find_start_batch_for(names)

    assert write_and_find_start_batch(b"a", b"b", b"c") == (0, 0)
    assert write_and_find_start_batch(b"a", b"b", b"c") == (1, 1)
    assert UNCOMPARED_MESSAGE not in read_stderr()
    assert write_and_find_start_batch(b"a", b"B", b"c") == (0, 0)
    gcs.fault_hook = lambda method, path: 403  # only the TPU's own account may read them
    assert find_start_batch_for(names) == (1, 1)
    assert UNCOMPARED_MESSAGE in read_stderr()


@pytest.mark.slow
@pytest.mark.backend_independent
def test_objects_in_s3_are_compared_by_etags(s3_url, read_stderr):
    storage = open_storage(s3_url)

    def write_and_find_start_batch(content):
        storage.delete("rows.npy")
        storage.create("rows.npy", [content])
        return find_start_batch_for([f"{s3_url}/rows.npy"])

    assert list(map(write_and_find_start_batch, [b"a", b"a", b"b"])) == [(0, 0), (1, 1), (0, 0)]
    assert UNCOMPARED_MESSAGE not in read_stderr()


def test_objects_beyond_the_sample_are_reported(bucket, read_stderr, monkeypatch):
    monkeypatch.setattr(file_contents, "SAMPLED_FILE_COUNT", 2)
    storage = open_storage(f"gs://{bucket}")
    for name in "abc":
        storage.create(name, [b"data"])
    names = [f"gs://{bucket}/{name}" for name in "abc"]
    assert [find_start_batch_for(names), find_start_batch_for(names)] == [(0, 0), (1, 1)]
    assert UNCOMPARED_MESSAGE in read_stderr()


@pytest.mark.parametrize("is_in_loader", [False, True])
def test_an_hdf5_array_is_compared_in_full_or_reported(
    working_directory, read_stderr, monkeypatch, is_in_loader
):
    with h5py.File(working_directory / "data.h5", "w") as file:
        file["x"], y = np.tile(X, (10, 1)), np.tile(Y, (10, 1))
        data = (
            {"x": ReferenceLoader(file["x"])}
            if is_in_loader
            else {"x": file["x"], "y": y, "shuffle": False}
        )

        def find_start():
            return find_start_batch(lambda: (build_linear_model(), data))

        assert [find_start(), find_start()] == [(0, 0), (1, 1)]
        assert "Couldn't check" not in read_stderr()
        file["x"][301, 2] = 5
        assert find_start() == (0, 0)
        monkeypatch.setattr(values, "MAX_READ_BYTES", 1000)
        assert [find_start(), find_start()] == [(0, 0), (1, 1)]
        assert "Couldn't check: all rows of inputs" in read_stderr()


def write_rows(directory, indices):
    """Writes one file for each of `indices`, which contains that row index."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index in indices:
        Path(directory, f"row{index:02}.txt").write_text(str(index))


class RowLoader(PyDataset):
    """Loads 5 batches of 4 rows. A subclass's `get_path` names the file of each row."""

    def __len__(self):
        return 5

    def __getitem__(self, index):
        paths = map(self.get_path, range(index * 4, index * 4 + 4))
        indices = [int(Path(path).read_text()) for path in paths]
        batch = {"image": X[indices], "label": Y[indices]}
        return batch["image"], batch["label"]


class FStringLoader(RowLoader):
    def get_path(self, index):
        return f"data/class{index // 10}/row{index:02}.txt"


class GlobLoader(RowLoader):
    def get_path(self, index):
        return sorted(glob.glob("data/*/*.txt"))[index]


class DirectoryListLoader(RowLoader):
    def __init__(self):
        super().__init__()
        self.directories = ["data/class0", "data/class1"]

    def get_path(self, index):
        directory = self.directories[index // 10]
        return os.path.join(directory, sorted(os.listdir(directory))[index % 10])


class IndirectLoader(RowLoader):
    """Reads its directory from a file, so that no string in its object graph names the rows."""

    def get_path(self, index):
        return os.path.join(
            Path("root.txt").read_text(), f"class{index // 10}", f"row{index:02}.txt"
        )


@pytest.fixture
def row_files():
    write_rows("data/class0", range(10))
    write_rows("data/class1", range(10, 20))


def make_loader_job(loader_class):
    return lambda: (build_linear_model(), {"x": loader_class(), "shuffle": False})


@pytest.mark.backend_independent
@pytest.mark.usefixtures("row_files")
@pytest.mark.parametrize(
    "loader_class",
    mark_slow_except([FStringLoader, GlobLoader, DirectoryListLoader], FStringLoader),
)
def test_files_named_by_a_pattern_or_a_directory_are_compared(loader_class, read_stderr):
    make_job = make_loader_job(loader_class)
    assert [find_start_batch(make_job), find_start_batch(make_job)] == [(0, 0), (1, 1)]
    assert "Couldn't check" not in read_stderr()
    Path("data/class1/row17.txt").write_text("18")  # not in the first batch
    assert find_start_batch(make_job) == (0, 0)
    assert "the files of the training data" in read_stderr()


@pytest.mark.slow
@pytest.mark.backend_independent
@pytest.mark.usefixtures("row_files")
@pytest.mark.parametrize("has_previous_output", [False, True])
def test_an_output_directory_named_like_a_batch_key_is_not_data(has_previous_output):
    def write_output(epoch, logs=None):
        Path(f"image/epoch{epoch}.png").write_text(str(logs["loss"]))

    def make_job():
        Path("image").mkdir(exist_ok=True)
        model, fit_kwargs = make_loader_job(FStringLoader)()
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=write_output)]
        return model, fit_kwargs | {"callbacks": callbacks}

    if has_previous_output:
        Path("image").mkdir()
        Path("image/epoch0.png").write_text("from a previous experiment")
    assert [find_start_batch(make_job) for _ in range(3)] == [(0, 0), (1, 1), (1, 1)]


@pytest.mark.slow
@pytest.mark.backend_independent
@pytest.mark.usefixtures("row_files")
def test_files_that_only_the_loader_code_opens_are_reported(read_stderr):
    Path("root.txt").write_text("data")
    make_job = make_loader_job(IndirectLoader)
    assert [find_start_batch(make_job), find_start_batch(make_job)] == [(0, 0), (1, 1)]
    assert "the files that the code of the training data opens" in read_stderr()
    previous_result = run_training(make_job, tpukit.SafeCheckpoint())
    process_state.close_runs()
    Path("data/class1/row17.txt").write_text("18")
    result = run_training(make_job, tpukit.SafeCheckpoint())
    assert result == run_training(make_job) != previous_result
