"""Checkpoints are found in the outputs that a Kaggle notebook has as inputs."""

import zipfile
from pathlib import Path

import pytest

from tests.checkpoint.helpers import save_steps
from tpukit import cli, environment
from tpukit.training import kaggle_outputs

pytestmark = pytest.mark.version_independent

RUN_ID = "run-0001-0123456789ab"


@pytest.fixture(autouse=True)
def create_zipped_and_unzipped_outputs(monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setattr(environment, "KAGGLE_INPUT", inputs := Path("input").absolute())
    save_steps(inputs / f"unzipped/cv/fold0/{RUN_ID}", 1)
    (inputs / "zipped").mkdir()
    with zipfile.ZipFile(inputs / "zipped/_output_.zip", "w") as archive:
        archive.writestr("cv/fold0/images/0.png", "")
        for path in inputs.glob("unzipped/**/*.*"):
            archive.write(path, path.relative_to(inputs / "unzipped"))


def test_named_directory_is_found_in_zipped_and_unzipped_outputs():
    outputs = kaggle_outputs.find_previous_outputs(Path("cv/fold0"))
    assert [[path.name for path in output.iterdir()] for output in outputs] == [[RUN_ID]] * 2
    assert kaggle_outputs.find_previous_outputs() == []


def test_clean_deletes_extracted_checkpoints():
    _, extracted_path = kaggle_outputs.find_previous_outputs(Path("cv/fold0"))
    assert cli.main(["clean", "--yes"]) == 0
    assert not extracted_path.exists()
