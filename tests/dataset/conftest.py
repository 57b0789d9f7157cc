import pytest

from tpukit.storage.paths import split_gcs_url


@pytest.fixture
def write_files(working_directory):
    """Returns a function that writes `files`, a map of names to contents, under `directory`."""

    def write_tree(files, directory="flowers"):
        for name, content in files.items():
            path = working_directory / directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return working_directory / directory

    return write_tree


@pytest.fixture
def read_bucket_files(gcs):
    """Returns a function that maps each object name under `url` in the emulator to its contents."""

    def read_objects(url):
        bucket, prefix = split_gcs_url(url)
        names = (name for name in gcs.list_object_names(bucket) if name.startswith(prefix + "/"))
        return {name[len(prefix) + 1 :]: gcs.read_object(bucket, name) for name in names}

    return read_objects


@pytest.fixture
def no_tensorflow(monkeypatch):
    """Hides TensorFlow, as on a Colab TPU, so that bucket data is copied to local disk."""
    monkeypatch.setattr("tpukit.dataset.stager.find_spec", lambda name: None)


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr("tpukit.dataset.range_reader.RANGE_BYTES", 30)
    monkeypatch.setattr("tpukit.dataset.download.LARGE_FILE_BYTES", 500)
    monkeypatch.setattr("tpukit.dataset.download.SMALL_FILE_BYTES", 100)
