import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tpukit
from tests.checkpoint.helpers import list_file_names, rewrite_file, save_steps
from tests.support import process
from tpukit import cli

pytestmark = pytest.mark.version_independent

FINISHED_RUNS_DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1/fit"


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Returns a function that runs a command with `--json`, and returns its code and output."""

    def run_command(*args, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        exit_code = cli.main([*map(str, args), "--json"])
        return exit_code, json.loads(capsys.readouterr().out)

    return run_command


def read_directory_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize(
    "command", ["stage", "ls", "verify", "export", "clean", "doctor", "explain"]
)
def test_help_exits_with_0_and_bad_usage_with_2(command, capsys):
    for option, exit_code in ("--help", 0), ("--nonsense", 2):
        with pytest.raises(SystemExit, match=str(exit_code)):
            cli.main([command, option])
    assert "--json" in capsys.readouterr().out


def test_cli_runs_as_module():
    command = [sys.executable, "-m", "tpukit", "explain"]
    result = subprocess.run(command, input=b"\xff?", capture_output=True, cwd=process.ROOT)
    assert (result.returncode, result.stdout) == (1, b"tpukit doesn't know this error.\n")


def test_explain_prints_fix_for_error_on_stdin(run_cli):
    exit_code, output = run_cli("explain", stdin="File system scheme '[local]' not implemented")
    assert (exit_code, "prepare_dataset" in output["fix"]) == (0, True)


def test_ls_lists_checkpoints_and_verify_detects_corruption(run_cli, directory):
    assert run_cli("ls", directory)[0] == run_cli("verify", directory)[0] == 1
    save_steps(directory, 1, 2)
    assert [checkpoint["step"] for checkpoint in run_cli("ls", directory)[1][0]["checkpoints"]] == [
        1,
        2,
    ]
    assert run_cli("verify", directory)[0] == 0
    rewrite_file(directory, name := list_file_names(directory)[0], lambda data: data[:-1] + b"\0")
    exit_code, output = run_cli("verify", directory)
    assert (exit_code, [entry["damage"] for entry in output]) == (
        1,
        [f"{name} fails its checksum", None],
    )


def test_ls_prints_text_table(capsys):
    assert cli.main(["ls", str(FINISHED_RUNS_DIRECTORY)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == str(FINISHED_RUNS_DIRECTORY)
    assert lines[1].split() == ["id", "status", "progress", "last"]
    assert lines[2].endswith("finished  epoch 2, step 2  loss 0.25")
    assert lines[3:] == ["", "step  epoch  loss", "2     2      0.25"]


def test_clean_confirms_and_deletes_only_managed_files_of_finished_runs(run_cli, working_directory):
    [finished_run] = Path(
        shutil.copytree(FINISHED_RUNS_DIRECTORY, working_directory / "runs")
    ).iterdir()
    (finished_run / "notes.txt").write_text("user notes")
    unfinished_run = working_directory / "runs/run-0002-0123456789ab"
    save_steps(unfinished_run, 1)
    original_tree = read_directory_tree(working_directory / "runs")
    for answer in ("", "n\n"):
        assert run_cli("clean", "runs", stdin=answer)[0] == 1
    assert read_directory_tree(working_directory / "runs") == original_tree
    assert run_cli("clean", "runs", stdin="y\n")[0] == 0
    assert (list_file_names(finished_run), len(list_file_names(unfinished_run))) == (
        ["notes.txt"],
        2,
    )
    assert run_cli("clean", "runs", "--unfinished", "--yes")[0] == 0
    assert not unfinished_run.exists()


def test_clean_identifies_managed_files_by_content(run_cli, working_directory):
    [finished_run] = Path(
        shutil.copytree(FINISHED_RUNS_DIRECTORY, working_directory / "runs")
    ).iterdir()
    foreign_files = ["000009-0badf00d-0.safetensors", "20270101.json", "model.json"]
    for name in foreign_files:
        (finished_run / name).write_text('{"user_key": 1}')
    assert (run_cli("clean", "runs", "--yes")[0], list_file_names(finished_run)) == (
        0,
        foreign_files,
    )


CORRUPTIONS = {
    "missing manifest": lambda path: (path / "000001.json").unlink(),
    "renamed manifest": lambda path: (path / "000001.json").rename(path / "000001 (1).json"),
    "truncated arrays": lambda path: next(path.glob("*.safetensors")).write_bytes(b""),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_commands_fail_if_one_of_several_runs_is_corrupt(run_cli, working_directory, corruption):
    [run_directory] = Path(
        shutil.copytree(FINISHED_RUNS_DIRECTORY, working_directory / "runs")
    ).iterdir()
    save_steps(working_directory / "runs/run-0002-0123456789ab", 1)
    assert run_cli("ls", "runs")[0] == 0
    CORRUPTIONS[corruption](run_directory)
    assert [run_cli(*args, "runs")[0] for args in (["ls"], ["verify"], ["clean", "--yes"])] == [
        1,
        1,
        1,
    ]


def test_failures_exit_with_1_and_invalid_urls_with_2(run_cli, working_directory):
    [run_directory] = Path(
        shutil.copytree(FINISHED_RUNS_DIRECTORY, working_directory / "runs")
    ).iterdir()
    (run_directory / "model.json").write_text("{")
    save_steps("loop", 1)
    assert run_cli("verify", "runs")[0] == run_cli("clean", "missing", "--yes")[0] == 1
    assert (run_cli("clean", "loop", "--unfinished", "--yes")[0], len(list_file_names("loop"))) == (
        1,
        2,
    )
    assert run_cli("ls", "az://bucket")[0] == run_cli("ls", "gs://UPPER")[0] == 2


def test_clean_deletes_staged_and_cached_data_but_not_foreign_files(
    run_cli, working_directory, gcs, bucket
):
    (working_directory / "MyDrive/data").mkdir(parents=True)
    (working_directory / "MyDrive/data/a").write_text("a")
    exit_code, staged = run_cli("stage", "MyDrive/data", "--bucket", bucket)
    assert (exit_code, len(tpukit.list_files(staged["path"]))) == (0, 1)
    tpukit.storage.open_storage(staged["path"]).create("user_file", [b"x"])
    assert run_cli("clean", f"gs://{bucket}", "--yes")[0] == 0
    assert [name[-10:] for name in gcs.list_object_names(bucket)] == ["/user_file"]

    cached_directory = Path(tpukit.prepare_dataset("MyDrive/data"))
    (cached_directory / "user_file").write_text("x")
    (empty_directory := cached_directory.parent / "empty").mkdir()
    (link := cached_directory.parents[1] / "links/user_link").parent.mkdir()
    link.symlink_to(working_directory)
    assert run_cli("clean", "--yes")[1]["found"][0]["size"] == 1
    assert empty_directory.is_dir()
    assert link.is_symlink()
    assert [path.name for path in cached_directory.parent.rglob("*") if path.is_file()] == [
        "user_file"
    ]
    assert (working_directory / "MyDrive/data/a").exists()
    assert run_cli("stage", "absent")[0] == 1


def test_doctor_writes_nothing_and_reports_fix_for_each_problem(
    run_cli, working_directory, monkeypatch
):
    exit_code, output = run_cli("doctor")
    assert (exit_code, output["platform"]["found"]) == (0, "other")
    monkeypatch.setenv("COLAB_RELEASE_TAG", "1")
    monkeypatch.setenv("COLAB_TPU_ADDR", "127.0.0.1:9")
    exit_code, output = run_cli("doctor")
    assert exit_code == 1
    assert [topic for topic in output if output[topic]["fix"]] == [
        "drive",
        "credentials",
        "checkpoints",
    ]
    assert read_directory_tree(working_directory) == {}


@pytest.mark.parametrize(("backend", "exit_code"), [("jax", 0), ("tensorflow", 0), ("torch", 1)])
def test_doctor_reports_an_unsupported_backend(run_cli, monkeypatch, backend, exit_code):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    actual_code, report = run_cli("doctor")
    assert actual_code == exit_code
    assert backend in report["backend"]["found"]
    assert ("not supported" in report["backend"]["found"]) == bool(exit_code)


def test_doctor_only_reads_bucket_and_prints_no_secret(run_cli, gcs, bucket, monkeypatch):
    monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "s3cret")
    for bucket_name, expected_exit_code in (bucket, 0), ("absent", 1):
        monkeypatch.setenv("TPUKIT_BUCKET", bucket_name)
        exit_code, output = run_cli("doctor")
        assert (exit_code, "s3cret" in str(output)) == (expected_exit_code, False)
    assert {method for method, _, _ in gcs.requests} == {"GET"}
