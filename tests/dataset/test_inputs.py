"""Tests each supported source type on each platform."""

import errno
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import tpukit
from tests.dataset.helpers import upload_object
from tpukit import TpukitError, environment
from tpukit.dataset import glob_patterns, local_files
from tpukit.dataset.stager import DatasetStager

FILES = {"daisy/1.jpg": b"d1", "rose/1.jpg": b"r1", "rose/2.png": b"r2"}


@pytest.fixture
def stage_dataset(bucket):
    return lambda source: tpukit.prepare_dataset(source, bucket, force=True)


def test_equivalent_directory_paths_share_one_copy(
    write_files, stage_dataset, read_bucket_files, working_directory, monkeypatch
):
    monkeypatch.setenv("HOME", str(working_directory))
    name = "drive/MyDrive/fleurs d'été [v2] #1"
    directory = write_files(FILES, name)
    equivalent_paths = [
        directory,
        f"{directory}/",
        name,
        f"./{name}",
        f"~/{name}",
        directory.as_uri(),
    ]
    [staged_url] = {
        stage_dataset(path) for path in [*equivalent_paths, name.replace("MyDrive", "My Drive")]
    }
    assert read_bucket_files(staged_url) == FILES
    assert not glob_patterns.is_glob_pattern(staged_url)


def test_file_pattern_and_list_sources_are_staged(write_files, stage_dataset, read_bucket_files):
    directory = write_files(FILES)
    assert tpukit.list_files(file_url := stage_dataset(directory / "rose/2.png")) == [file_url]
    pattern = stage_dataset(directory / "*/*.jpg")
    assert [name.split("/")[-2:] for name in tpukit.list_files(pattern)] == [
        ["daisy", "1.jpg"],
        ["rose", "1.jpg"],
    ]
    assert len(read_bucket_files(pattern.removesuffix("/*/*.jpg"))) == 2
    urls = stage_dataset(
        [directory / "rose/2.png", "gs://external/x", "flowers/rose/1.jpg", directory / "daisy"]
    )
    assert urls[1] == "gs://external/x"
    assert [urls[0][-11:], urls[2][-11:]] == ["/rose/2.png", "/rose/1.jpg"]
    assert read_bucket_files(urls[0][:-6]) == {"1.jpg": b"r1", "2.png": b"r2"}
    assert read_bucket_files(urls[3]) == {"1.jpg": b"d1"}


def test_existing_path_is_never_treated_as_pattern(write_files, stage_dataset, read_bucket_files):
    directory = write_files({"a[1]/x": b"literal", "a1/x": b"matched"})
    assert read_bucket_files(stage_dataset(directory / "a[1]")) == {"x": b"literal"}
    assert tpukit.list_files(directory / "a[1]/*") == [f"{directory}/a[1]/x"]
    assert tpukit.list_files(directory / "a[12]/*") == [f"{directory}/a1/x"]


def test_local_directory_with_brackets_can_be_globbed(write_files):
    import glob

    directory = write_files(FILES, "flowers [v2]")
    result = tpukit.prepare_dataset(directory)
    assert len(glob.glob(result + "/*/*")) == 3
    assert Path(result).resolve() == directory


def test_hidden_and_os_metadata_files_are_skipped_unless_named(
    write_files, stage_dataset, read_bucket_files
):
    hidden_names = [".env", ".git/config", "rose/.DS_Store", ".ipynb_checkpoints/a", "__MACOSX/b"]
    directory = write_files(FILES | dict.fromkeys(hidden_names, b"secret"))
    os.mkfifo(directory / "pipe")
    assert (
        read_bucket_files(stage_dataset(directory))
        == read_bucket_files(stage_dataset(directory / "**")[:-3])
        == FILES
    )
    assert read_bucket_files(stage_dataset(directory / ".git")) == {"config": b"secret"}
    assert read_bucket_files(stage_dataset(directory / ".env")[:-5]) == {".env": b"secret"}


def test_symlinks_are_followed_and_cycles_are_skipped(
    write_files, stage_dataset, read_bucket_files
):
    directory, outside = write_files({"a/x": b"x"}), write_files({"y": b"y"}, "outside")
    (directory / "linked").symlink_to(outside)
    (directory / "z").symlink_to(outside / "y")
    (directory / "a/loop").symlink_to(directory)
    (directory / "a/up").symlink_to("../..")
    (outside / "back").symlink_to(directory)
    assert read_bucket_files(stage_dataset(directory)) == {"a/x": b"x", "linked/y": b"y", "z": b"y"}
    for target, expected_message in (
        ("nowhere", "link to a file that doesn't exist"),
        ("bad", "symbolic links"),
    ):
        (directory / "bad").symlink_to(target)
        with pytest.raises(TpukitError, match=expected_message):
            stage_dataset(directory)
        (directory / "bad").unlink()


@pytest.mark.parametrize("name", ["a\nb", os.fsdecode(b"\xff"), "/".join(["d" * 200] * 5)])
def test_invalid_object_name_is_rejected_before_any_request(write_files, stage_dataset, gcs, name):
    with pytest.raises(TpukitError, match="Rename it"):
        stage_dataset(write_files({name: b"x"}))
    assert gcs.requests == []


def test_too_many_files_are_rejected_before_any_request(
    write_files, stage_dataset, gcs, monkeypatch
):
    monkeypatch.setattr(local_files, "MAX_FILES", 4)
    with pytest.raises(TpukitError, match="over 4 files"):
        stage_dataset(write_files(FILES))
    assert gcs.requests == []


@pytest.mark.parametrize(
    "source", [None, 3, [], {"a": 1}, "", "https://example.invalid/a"], ids=repr
)
def test_invalid_source_is_rejected(source):
    with pytest.raises(TpukitError):
        tpukit.prepare_dataset(source)


@pytest.mark.parametrize("failure_count", [2, 10**9])
def test_listing_failure_never_yields_partial_dataset(write_files, monkeypatch, failure_count):
    directory, original_scandir, remaining_failures = (
        write_files(FILES, "MyDrive/flowers"),
        os.scandir,
        [failure_count],
    )

    def scandir_with_errors(path):
        if str(path).endswith("rose") and remaining_failures[0]:
            remaining_failures[0] -= 1
            raise OSError(errno.EIO, "Input/output error", path)
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_with_errors)
    if failure_count == 2:
        assert len(tpukit.list_files(directory)) == 3
    else:
        with pytest.raises(TpukitError, match=r"(?s)rose: Input/output error.*10,000"):
            tpukit.list_files(directory)


COLAB = {"COLAB_RELEASE_TAG": "release-colab"}
KAGGLE = COLAB | {"KAGGLE_KERNEL_RUN_TYPE": "Interactive"}


@pytest.mark.parametrize(
    ("variables", "platform", "is_remote"),
    [
        ({}, "other", False),
        (COLAB | {"COLAB_TPU_1VM": ""}, "colab", False),
        (COLAB | {"COLAB_TPU_1VM": "1", "TPU_NAME": "v5e", "COLAB_TPU_ADDR": ""}, "colab", False),
        (COLAB | {"COLAB_TPU_ADDR": "127.0.0.1:8470"}, "colab", True),
        (KAGGLE, "kaggle", False),
        (KAGGLE | {"ISTPUVM": "1"}, "kaggle", False),
        (KAGGLE | {"TPU_NAME": "grpc://127.0.0.1:8470"}, "kaggle", True),
        ({"TPU_NAME": "local"}, "other", False),
        ({"TPU_NAME": "my-node"}, "other", True),
        ({"KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS": "grpc://127.0.0.1:8470"}, "other", True),
    ],
)
def test_platform_and_remote_worker_are_detected_from_environment(
    monkeypatch, variables, platform, is_remote
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert environment.detect_platform() == platform
    assert DatasetStager(None, False).should_stage is is_remote


@pytest.mark.parametrize(
    ("device", "is_tpu"), [("0x0063", True), ("0x007c", True), ("0x0083", True), ("0x0042", False)]
)
def test_tpu_chips_are_distinguished_from_other_google_devices(write_files, device, is_tpu):
    devices = write_files({"00/vendor": b"0x1ae0\n", "00/device": f"{device}\n".encode()})
    assert environment.has_tpu_chips(devices) is is_tpu


@pytest.fixture
def kaggle_environment(working_directory, monkeypatch):
    for name, value in (KAGGLE | {"TPU_NAME": "grpc://127.0.0.1:9"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(environment, "KAGGLE_INPUT", working_directory / "input")

    def get_gcs_path(slug):
        if slug == "private":
            raise ConnectionError("401")
        assert (environment.KAGGLE_INPUT / slug).is_dir()
        return f"gs://kds-{slug.rpartition('/')[2]}"

    module = SimpleNamespace(KaggleDatasets=lambda: SimpleNamespace(get_gcs_path=get_gcs_path))
    monkeypatch.setitem(sys.modules, "kaggle_datasets", module)


@pytest.mark.parametrize(
    "layout",
    ["", "datasets/someone/", "datasets/organizations/lab/", "competitions/", "notebooks/someone/"],
)
def test_kaggle_inputs_use_hosted_copy(kaggle_environment, write_files, layout):
    directory = write_files(FILES, f"input/{layout}petals")
    assert tpukit.prepare_dataset(directory) == "gs://kds-petals"
    assert tpukit.prepare_dataset(directory / "rose/*.jpg") == "gs://kds-petals/rose/*.jpg"
    files = tpukit.list_files(directory)
    assert tpukit.prepare_dataset(files) == [f"gs://kds-petals/{name}" for name in FILES]
    top_level_file = write_files({"a.tfrec": b"a"}, directory) / "a.tfrec"
    assert tpukit.prepare_dataset([top_level_file]) == ["gs://kds-petals/a.tfrec"]


@pytest.mark.parametrize("name", ["private", "models/keras/gemma/keras/gemma_2b_en/2"])
def test_kaggle_input_without_hosted_copy_is_staged(
    kaggle_environment, write_files, bucket, read_bucket_files, name
):
    assert (
        read_bucket_files(tpukit.prepare_dataset(write_files(FILES, f"input/{name}"), bucket))
        == FILES
    )


def test_pattern_across_kaggle_inputs_stages_every_match(kaggle_environment, write_files, bucket):
    directory = write_files(FILES, "input")
    assert len(tpukit.list_files(tpukit.prepare_dataset(directory / "*/*.jpg", bucket))) == 2


@pytest.mark.parametrize(
    ("is_remote", "has_tensorflow", "force", "expected_actions"),
    [
        # The actions for a local path, Drive, a Kaggle input and a gs:// URL.
        (True, False, False, ["stage", "stage", "hosted", "keep"]),
        (False, True, False, ["keep", "cache", "keep", "keep"]),
        (False, False, False, ["keep", "cache", "keep", "cache"]),
        (False, False, True, ["stage", "stage", "stage", "keep"]),
    ],
)
def test_action_depends_on_origin_and_environment(
    kaggle_environment,
    write_files,
    bucket,
    monkeypatch,
    is_remote,
    has_tensorflow,
    force,
    expected_actions,
):
    def get_action(source):
        result = tpukit.prepare_dataset(source, bucket, force=force)
        if result == str(source):
            return "keep"
        if result.startswith("gs://"):
            return "stage" if result.startswith(f"gs://{bucket}/") else "hosted"
        return "cache"

    if not is_remote:
        monkeypatch.delenv("TPU_NAME")
    monkeypatch.setattr("tpukit.dataset.stager.find_spec", lambda name: has_tensorflow)
    sources = [write_files(FILES, name) for name in ("local", "MyDrive/a", "input/a/MyDrive")]
    assert list(map(get_action, [*sources, upload_object(bucket, "a", b"a")])) == expected_actions
