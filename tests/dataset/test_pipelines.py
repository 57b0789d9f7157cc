"""Tests that a prepared `tf.data.Dataset` reads the copies and yields the original elements."""

import shutil

import numpy as np
import pytest

import tpukit
from tpukit import TpukitError

tf = pytest.importorskip("tensorflow")


def read_elements(dataset):
    return [
        [
            tensor.numpy().tolist() if tensor.shape.rank else tensor.numpy()
            for tensor in tf.nest.flatten(element)
        ]
        for element in dataset
    ]


@pytest.fixture
def flowers_directory(working_directory):
    directory = working_directory / "MyDrive/my flowers (é)"
    for index in range(6):
        name = directory / "images" / ["daisy", "rose"][index % 2] / f"{index}.png"
        tf.io.write_file(str(name), tf.io.encode_png(np.full((2, 2, 3), index, "uint8")))
        tf.io.write_file(str(directory / f"lines/{index}.txt"), f"{index}a\n{index}b")
        (directory / "records").mkdir(exist_ok=True)
        with tf.io.TFRecordWriter(str(directory / f"records/{index}.tfrec")) as writer:
            writer.write(b"record %d" % index)
    return directory


def read_file_and_labels(path):
    return tf.io.read_file(path), tf.strings.split(path, "/")[-2], tf.strings.split(path, "/")[3]


def build_image_dataset(directory):
    import keras

    return keras.utils.image_dataset_from_directory(
        directory / "images", image_size=(2, 2), batch_size=2, seed=3
    )


def build_joined_path_dataset(directory):
    names = tf.data.Dataset.from_tensor_slices(
        ([f"{index}.txt" for index in range(6)], ["MyDrive"] * 6)
    )
    return names.map(lambda name, label: (tf.io.read_file(f"{directory}/lines/" + name), label))


PIPELINES = {
    "records": lambda root: tf.data.TFRecordDataset(tpukit.list_files(root / "records")).shuffle(
        6, 1
    ),
    "one file": lambda root: tf.data.TFRecordDataset(str(root / "records/0.tfrec")),
    "text lines with relative paths": lambda root: tf.data.TextLineDataset(
        [str(path.relative_to(root.parents[1])) for path in sorted(root.glob("lines/*"))]
    ),
    "interleaved": lambda root: (
        tf.data.Dataset.list_files(f"{root}/records/*", seed=1)
        .interleave(tf.data.TFRecordDataset)
        .prefetch(1)
    ),
    "labels from directories": lambda root: tf.data.Dataset.list_files(
        f"{root}/images/*/*", seed=2
    ).map(read_file_and_labels),
    "image_dataset_from_directory": build_image_dataset,
    "names joined to a directory": build_joined_path_dataset,
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("force", [True, False], ids=["staged", "cached"])
def test_prepared_dataset_yields_same_elements_in_same_order(
    flowers_directory, bucket, name, force
):
    original = PIPELINES[name](flowers_directory)
    read_elements(original)  # Iterating advances the shuffle state.
    prepared = tpukit.prepare_dataset(original, bucket, force=force)
    expected = read_elements(original), read_elements(original)
    shutil.rmtree(flowers_directory)
    assert (read_elements(prepared), read_elements(prepared)) == expected
    assert prepared.element_spec == original.element_spec
    assert prepared.cardinality() == original.cardinality()
    assert getattr(prepared, "class_names", None) == getattr(original, "class_names", None)


def test_dataset_of_paths_yields_staged_urls(flowers_directory, bucket):
    names = tf.data.Dataset.list_files(f"{flowers_directory}/images/rose/*", shuffle=False)
    prepared = tpukit.prepare_dataset(names, bucket, force=True)
    expected = [element[:2] for element in read_elements(names.map(read_file_and_labels))]
    shutil.rmtree(flowers_directory)
    assert all(name.startswith(b"gs://") for [name] in read_elements(prepared))
    assert [
        element[:2] for element in read_elements(prepared.map(read_file_and_labels))
    ] == expected


@pytest.mark.parametrize("force", [True, False])
def test_directory_passed_as_record_file_is_expanded(
    flowers_directory, bucket, working_directory, force
):
    directory = shutil.move(flowers_directory / "records", working_directory / "records")
    prepared = tpukit.prepare_dataset(tf.data.TFRecordDataset(f"{directory}/"), bucket, force=force)
    assert read_elements(prepared) == [[b"record %d" % index] for index in range(6)]


def test_dataset_without_files_to_relocate_is_returned_unchanged(
    flowers_directory, working_directory, gcs
):
    shutil.move(flowers_directory / "records", working_directory / "records")
    local_dataset = tf.data.TFRecordDataset(["records/0.tfrec"])
    text_dataset = tf.data.Dataset.from_tensor_slices(["records", "/", "a cat"])
    assert tpukit.prepare_dataset(local_dataset) is local_dataset
    assert tpukit.prepare_dataset(text_dataset, force=True) is text_dataset
    assert gcs.requests == []


def test_error_names_path_that_cannot_be_rewritten(flowers_directory, working_directory, bucket):
    image = flowers_directory / "images/rose/1.png"
    (working_directory / "index.txt").write_text(f"{image}\n")
    indirect_dataset = tf.data.TextLineDataset("index.txt").map(tf.io.read_file)
    with pytest.raises(TpukitError, match=r"rose/1\.png, and tpukit can't rewrite"):
        tpukit.prepare_dataset(indirect_dataset, bucket, force=True)
    missing_file_dataset = tf.data.TFRecordDataset(
        [str(flowers_directory / f"records/{index}.tfrec") for index in (0, 9)]
    )
    with pytest.raises(TpukitError, match=r"9\.tfrec does not exist"):
        tpukit.prepare_dataset(missing_file_dataset, bucket, force=True)


def test_tensorflow_can_glob_copy_of_directory_with_special_characters(write_files, bucket):
    directory = write_files({"a b.txt": b"a", "é.txt": b"b"}, "data [v2] *?")
    for force in (False, True):
        result = tpukit.prepare_dataset(directory, bucket, force=force)
        names = sorted(tf.io.gfile.glob(result + "/*"))
        assert [tf.io.read_file(name).numpy() for name in names] == [b"a", b"b"]
