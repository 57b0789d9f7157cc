"""Tests that a resumed or skipped `fit` leaves what its callbacks leave in plain Keras."""

import dataclasses
import io
import json
import os
import pickle
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import tpukit
from tests.support import cells
from tests.support.outputs import delete_files, read_files
from tests.support.process import call_in_subprocess
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    IS_LEGACY_KERAS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    X,
    Y,
    build_linear_model,
    keras,
    mark_slow_except,
    requires_keras3,
    requires_tensorflow,
    run_training,
)
from tpukit import cli
from tpukit.checkpoint.format import manifest
from tpukit.checkpoint.runs import run_directory
from tpukit.checkpoint.store import output_files
from tpukit.errors import CheckpointError
from tpukit.fingerprint import output_formats
from tpukit.storage import open_storage
from tpukit.training.state import outputs

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]
DIRECTORY = "tpukit-checkpoints"
SLOW = pytest.mark.slow
CALLBACK_TEMPLATE = """
import os, pathlib, pickle, shutil
import numpy as np
class Writer(keras.callbacks.Callback):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        os.makedirs(directory, exist_ok=True)
    def on_epoch_end(self, epoch, logs=None):
        values = np.array([logs["loss"], epoch])
        {statement}
callback = Writer({directory!r})
"""
SAVE_ONCE = 'epoch or np.save(f"{self.directory}/first.npy", values)'
WRITE_STATEMENTS = {
    "save_weights": 'self.model.save_weights(f"{self.directory}/e{epoch:02d}.weights.h5")',
    "save": 'epoch or self.model.save(os.path.join(self.directory, "model.keras"))',
    "added_suffix": 'np.save(f"{self.directory}/{values[0]}", values)',
    "pathlib": 'np.savetxt(pathlib.Path(self.directory, f"{epoch}").with_suffix(".csv"), values)',
    "absolute": 'np.save(os.path.abspath(f"{self.directory}/{epoch}.npy"), values)',
    "rename": 'np.save("new.npy", values); os.replace("new.npy", f"{self.directory}/{epoch}.npy")',
    "copy": 'np.save("last.npy", values); epoch or shutil.copy("last.npy", "first.npy")',
    "delete": 'np.save(f"{epoch}.npy", values); epoch and os.remove(f"{epoch - 1}.npy")',
}


def make_job():
    return build_linear_model(), ARRAY_FIT_KWARGS | {"validation_data": (X, -Y)}


def make_writer(statement, directory="./é [1]"):
    source = CALLBACK_TEMPLATE.format(statement=statement, directory=directory)
    return cells.run_cell(source, keras=keras)["callback"]


def train(*callbacks, crash_position=None, **checkpoint_kwargs):
    """Trains with `callbacks` as a new process would, and returns the batches that were trained."""
    checkpoint = tpukit.SafeCheckpoint(**{"save_freq": "epoch"} | checkpoint_kwargs)
    recorder = BatchRecorder()
    try:
        run_training(make_job, *callbacks, checkpoint, CrashAtBatch(crash_position), recorder)
    except SimulatedCrash:
        assert crash_position
    return recorder.batches


def collect_reference_files(*callbacks):
    """Returns the files that `callbacks` leave in plain Keras, and deletes them."""
    delete_files(Path())
    run_training(make_job, *callbacks)
    files = read_files(Path())
    delete_files(Path())
    return files


def get_last_checkpoint():
    return run_directory.find_runs(open_storage(DIRECTORY))[-1].checkpoints[-1]


def get_run_path():
    return max(Path(DIRECTORY).glob("run-*"))


@pytest.mark.parametrize("name", mark_slow_except(WRITE_STATEMENTS, "save_weights", "rename"))
def test_files_are_restored_on_a_new_vm(name):
    expected = collect_reference_files(make_writer(WRITE_STATEMENTS[name]))
    train(make_writer(WRITE_STATEMENTS[name]), crash_position=(2, 3))
    for expected_batch_count in 12, 0:
        delete_files(Path())
        assert len(train(make_writer(WRITE_STATEMENTS[name]))) == expected_batch_count
        assert read_files(Path()) == expected


@pytest.mark.core
@pytest.mark.parametrize(
    "filepath",
    ["best.weights.h5", "{epoch:02d}-{loss:.3f}.weights.h5", *["tf/best"] * IS_LEGACY_KERAS],
)
def test_model_checkpoint_files_replace_those_of_a_later_fit(filepath):
    def make_callback():
        return keras.callbacks.ModelCheckpoint(
            filepath, save_best_only=True, save_weights_only=True
        )

    def read_weight_files():
        return {
            name: digest for name, digest in read_files(Path()).items() if name != "tf/checkpoint"
        }

    train(make_callback())
    expected = read_weight_files()
    assert expected.keys() == collect_reference_files(make_callback()).keys() - {"tf/checkpoint"}
    for name in expected:
        Path(name).write_text("the weights of a later fold")
    assert train(make_callback()) == []
    assert read_weight_files() == expected


class EpochBeginWriter(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        previous = np.load(f"{epoch - 1}.npy") if epoch else 0
        np.save(f"{epoch}.npy", previous + self.model.get_weights()[0])


def test_repeated_on_epoch_begin_finds_its_files_and_changes_none():
    expected = collect_reference_files(EpochBeginWriter())
    train(EpochBeginWriter(), crash_position=(2, 3), save_freq=1)
    delete_files(Path())
    assert train(EpochBeginWriter())[0] == (2, 3)
    assert read_files(Path()) == expected


def test_outputs_follow_a_timestamped_directory():
    statement = SAVE_ONCE + '; self.last_path = f"{self.directory}/first.npy"'
    train(make_writer(statement, "runs/20270107-1200"))
    assert train(callback := make_writer(statement, "runs/20270108-0900")) == []
    assert callback.last_path == "runs/20270108-0900/first.npy"
    assert len(set(read_files(Path("runs")).values())) == 1 < len(read_files(Path("runs")))


@pytest.mark.slow
def test_timestamped_directory_is_no_edit_to_a_callback_that_modifies_training():
    statement = SAVE_ONCE + '; logs["custom"] = 1.0'
    train(make_writer(statement, "runs/20270107-1200"), crash_position=(2, 3))
    assert train(make_writer(statement, "runs/20270108-0900"))[0] == (2, 0)
    assert Path("runs/20270108-0900/first.npy").exists()


@pytest.mark.slow
def test_reordered_model_checkpoints_keep_their_own_files():
    def make_callbacks():
        return [
            keras.callbacks.ModelCheckpoint(path, save_best_only=is_best, save_weights_only=True)
            for path, is_best in (("best.weights.h5", True), ("last.weights.h5", False))
        ]

    expected = collect_reference_files(*make_callbacks())
    train(*make_callbacks(), crash_position=(2, 3))
    delete_files(Path())
    assert len(train(*reversed(make_callbacks()))) == 12
    assert read_files(Path()) == expected


def test_new_callback_with_outputs_is_named_and_makes_a_finished_run_different(read_stderr):
    train(crash_position=(2, 3))
    assert len(train(make_writer(SAVE_ONCE))) == 12
    assert "have not seen steps 1 to 12 as they are now:\n  Writer is new" in read_stderr()
    assert train(make_writer(SAVE_ONCE), make_writer("print(values)")) == []
    assert len(train(make_writer(SAVE_ONCE.replace("values", "-values")))) == 24
    assert "Writer was edited: the code of Writer.on_epoch_end" in read_stderr()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "is_output"),
    [
        ("self.values = values", True),
        ("import time; self.end_time = time.time(); print(values)", False),
        ('print(values, file=open("log.txt", "a"))', False),
    ],
)
def test_only_a_callback_with_outputs_trains_a_finished_run_again(statement, is_output):
    train()
    assert len(train(make_writer(statement))) == 24 * is_output


GLOBALS_TEMPLATE = """
import numpy as np
results, factor, inputs = {results}, {factor}, np.full((9, 4), {input_value})
session_id = {session_id!r}
def record_predictions(epoch, logs):
    assert session_id
    values = factor * (inputs @ callback.model.get_weights()[0])
    {statement}
callback = keras.callbacks.LambdaCallback(on_epoch_end=record_predictions)
"""


@pytest.mark.parametrize(
    ("statement", "seed", "edit", "should_train"),
    [
        ("results.append(values)", 1, {"factor": 2}, True),
        pytest.param("results.append(values)", 1, {}, False, marks=SLOW),
        ("results.append(values)", None, {"input_value": 2}, True),
        ("results.append(values)", 1, {"session_id": "second"}, False),
        ("results.append(values)", None, {"session_id": "second", "results": [1]}, False),
        pytest.param('np.save("a.npy", values)', None, {"input_value": 2}, True, marks=SLOW),
        pytest.param('values.tofile("preview.raw")', None, {"factor": 2}, True, marks=SLOW),
        pytest.param('values.tofile("preview.raw")', 1, {"input_value": 2}, True, marks=SLOW),
        ('values.tofile("preview.raw")', None, {"input_value": 2}, False),
    ],
)
def test_edited_global_that_a_callback_reads_trains_a_finished_run_again(
    statement, seed, edit, should_train
):
    """The exceptions are values that an unedited program may have: strings, and random arrays."""

    def has_trained(**values):
        values = {"factor": 1, "input_value": 1, "session_id": "first", "results": []} | values
        source_code = GLOBALS_TEMPLATE.format(statement=statement, **values)
        namespace = cells.run_cell(source_code, keras=keras)
        recorder = BatchRecorder()
        run_training(make_job, namespace["callback"], tpukit.SafeCheckpoint(), recorder, seed=seed)
        return bool(recorder.batches)

    assert [has_trained(), has_trained(**edit)] == [True, should_train]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, None])
def test_edited_validation_data_changes_the_best_file(seed):
    def fit_with_labels(labels):
        callback = keras.callbacks.ModelCheckpoint("a.weights.h5", save_weights_only=True)
        fit_kwargs = ARRAY_FIT_KWARGS | {"validation_data": (X, labels)}
        recorder = BatchRecorder()
        run_training(
            lambda: (build_linear_model(), fit_kwargs),
            callback,
            tpukit.SafeCheckpoint(),
            recorder,
            seed=seed,
        )
        return len(recorder.batches)

    assert [fit_with_labels(labels) for labels in (Y, Y, -Y)] == [24, 0, 24]


def test_unchanged_output_is_read_once_and_off_the_training_thread(monkeypatch):
    threads, open_file = [], outputs._open_file

    def record_open(path):
        threads.append(threading.current_thread())
        return open_file(path)

    monkeypatch.setattr(outputs, "_open_file", record_open)
    train(make_writer(SAVE_ONCE), save_freq=2)
    assert len(threads) == 1
    assert threading.main_thread() not in threads


@pytest.mark.slow
def test_equal_contents_are_stored_once():
    train(make_writer('np.save(f"{self.directory}/{epoch}.npy", np.zeros(3))'))
    stored_names = [output.file for output in get_last_checkpoint().outputs]
    assert len(stored_names) == 4
    assert len(set(stored_names)) == 1


@pytest.mark.slow
def test_callback_waits_for_the_copy_before_it_overwrites_a_file(monkeypatch):
    compute_checksum = output_files.compute_file_checksum
    monkeypatch.setattr(
        output_files,
        "compute_file_checksum",
        lambda file: threading.Event().wait(0.3) or compute_checksum(file),
    )
    train(make_writer('np.save("last.npy", values)'), keep=4)
    checksums = {c.outputs[0].checksum for c in tpukit.list_checkpoints(DIRECTORY)}
    assert len(checksums - {""}) == 4


def test_past_the_size_limit_a_missing_file_is_named_and_another_is_an_error(
    monkeypatch, read_stderr
):
    monkeypatch.setattr(outputs, "MAX_STORED_BYTES", 100)
    train(make_writer(SAVE_ONCE, "out"))
    assert "out/first.npy, which a resume won't restore" in read_stderr()
    assert train(make_writer(SAVE_ONCE, "out")) == []
    np.save("out/first.npy", np.zeros(2))
    with pytest.raises(CheckpointError, match=r"first\.npy is no longer the file that Writer"):
        train(make_writer(SAVE_ONCE, "out"))
    os.remove("out/first.npy")
    assert train(make_writer(SAVE_ONCE, "out")) == []
    assert "out/first.npy, from Writer" in read_stderr()


@pytest.mark.slow
def test_unstored_file_that_the_resumed_run_writes_again_is_no_error(monkeypatch):
    monkeypatch.setattr(outputs, "MAX_STORED_BYTES", 100)
    statement = 'np.save("last.npy", values)'
    train(make_writer(statement), crash_position=(2, 3), save_freq=10)
    assert train(make_writer(statement))[0] == (1, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    [
        'pickle.dump(values, open("best.pkl", "wb"))',
        'pickle.dump(values, open("best.csv", "wb"))',
        'np.save("best.npy", values.astype(object))',
        'open("best.txt", "w").write("a report")',
    ],
)
def test_pickles_and_reports_are_named_and_never_stored(statement, read_stderr):
    train(make_writer(statement))
    assert [output.file for output in get_last_checkpoint().outputs] == [""]
    delete_files(Path())
    read_stderr()
    assert train(make_writer(statement)) == []
    assert not read_files(Path())
    assert "These files are missing" in read_stderr()


def test_log_that_is_opened_for_appending_is_never_overwritten():
    statement = 'with open("log.csv", "a" if epoch else "w") as file: print(epoch, file=file)'
    train(make_writer(statement))
    Path("log.csv").write_text("rows of a later run")
    assert train(make_writer(statement)) == []
    assert Path("log.csv").read_text() == "rows of a later run"


def rewrite_last_manifest(**output_fields):
    checkpoint = get_last_checkpoint()
    entries = tuple(output._replace(**output_fields) for output in checkpoint.outputs)
    content = manifest.encode_manifest(dataclasses.replace(checkpoint, outputs=entries))
    (get_run_path() / checkpoint.manifest_name).write_bytes(content)


def test_manifest_cannot_choose_a_path(working_directory, monkeypatch):
    (working_directory / "vm").mkdir()
    monkeypatch.chdir("vm")
    train(make_writer(SAVE_ONCE, "out"))
    directory_reference = get_last_checkpoint().outputs[0].path_parts[0]
    for fields in (
        {"path_parts": ["../stolen"]},
        {"path_parts": [".", ".", "/", "1"]},
        {"path_parts": [directory_reference, *"/../../1"]},
        {"path_parts": [directory_reference, "/", "1"], "suffix": ".py"},
        {"path_parts": [directory_reference, "/", "1"], "suffix": ""},
    ):
        delete_files(Path())
        rewrite_last_manifest(**fields)
        assert train(make_writer(SAVE_ONCE, "out")) == []
        assert not read_files(working_directory), fields
    restored_paths = []
    monkeypatch.setattr(outputs, "_restore_output", lambda o, store: restored_paths.append(o.path))
    rewrite_last_manifest(path_parts=[*"/1"], suffix=".npy")
    train(make_writer(SAVE_ONCE, "out"))
    assert restored_paths == []


def test_manifest_cannot_supply_a_pickle():
    train(make_writer(SAVE_ONCE, "out"))
    [output], content = get_last_checkpoint().outputs, pickle.dumps(print, 0)
    stored_path = get_run_path() / output.file
    header = stored_path.read_bytes()[: -Path("out/first.npy").stat().st_size]
    stored_path.write_bytes(header + content)
    rewrite_last_manifest(checksum=output_files.compute_file_checksum(io.BytesIO(content)))
    delete_files(Path())
    assert train(make_writer(SAVE_ONCE, "out")) == []
    assert not os.listdir("out")


def test_object_arrays_are_not_storable():
    for suffix, save in (".npy", np.save), (".npz", np.savez_compressed):
        for dtype in float, object:
            save(file := io.BytesIO(), np.ones(3, dtype))
            assert output_formats.is_storable(file, suffix) == (dtype is float)


def kill_during_write_back():
    def write_half_and_die(store, name, checksum, destination):
        destination.write(b"\x93NUMPY")
        destination.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    output_files.read_output = write_half_and_die
    train(make_writer(SAVE_ONCE, "out"))


@pytest.mark.slow
def test_kill_during_write_back_leaves_the_old_file():
    train(make_writer(SAVE_ONCE, "out"))
    expected = read_files(Path())
    Path("out/first.npy").write_text("a later fold")
    call_in_subprocess(kill_during_write_back, expected_exit_code=-signal.SIGKILL)
    assert Path("out/first.npy").read_text() == "a later fold"
    train(make_writer(SAVE_ONCE, "out"))
    assert read_files(Path()) == expected
    assert os.listdir("out") == ["first.npy"]


def test_stored_outputs_are_verified_pruned_and_cleaned(capsys):
    train(make_writer(f'np.save("last.npy", values); {SAVE_ONCE}'), keep=1)
    checkpoint = get_last_checkpoint()
    stored_names = {path.name for path in get_run_path().glob("*.safetensors")}
    assert stored_names == {file.name for file in checkpoint.files}
    assert len({output.file for output in checkpoint.outputs} & stored_names) == 2
    assert cli.main(["verify", DIRECTORY]) == 0
    stored_path = get_run_path() / min(output.file for output in checkpoint.outputs)
    stored_path.write_bytes(stored_path.read_bytes()[:-1] + b"!")
    capsys.readouterr()
    assert cli.main(["verify", DIRECTORY, "--json"]) == 1
    assert stored_path.name in json.loads(capsys.readouterr().out)[0]["damage"]
    assert cli.main(["clean", DIRECTORY, "--yes"]) == 0
    assert not os.listdir(DIRECTORY)


@pytest.mark.slow
def test_outputs_are_restored_from_a_bucket_and_carried_into_a_fork(bucket):
    kwargs = {"directory": f"gs://{bucket}/runs", "name": "a", "resume": "latest"}
    train(make_writer(SAVE_ONCE), crash_position=(2, 3), **kwargs)
    expected = read_files(Path())
    for expected_batch_count in 12, 0:
        delete_files(Path())
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.001)
        assert len(train(make_writer(SAVE_ONCE), schedule, **kwargs)) == expected_batch_count
        assert read_files(Path()) == expected


@pytest.mark.slow
def test_attributes_are_restored_although_an_edited_callback_refers_to_them():
    def make_callbacks(title):
        writer = make_writer("self.last_epoch = epoch if epoch < 2 else self.last_epoch")
        printer = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: epoch and print(title.upper(), writer.last_epoch)
        )
        return printer, writer

    train(*make_callbacks("first"), crash_position=(2, 3))
    train(*(callbacks := make_callbacks("second")))
    assert callbacks[1].last_epoch == 1


TABLE_SOURCE = """
import pandas as pd
folds = pd.DataFrame({"id": [f"row {index}" for index in range(44)], "prediction": 0.0})
class Predictions(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            values = self.model.predict(X, verbose=0)[:, 0]
            folds.loc[:9, "prediction"] = values[:10]
            self.table = pd.DataFrame({"prediction": values}, index=range(5, 49))
            self.names = pd.Series(["fetched " + str(logs)])
callback = Predictions()
"""


def test_tables_are_restored_and_unstorable_attributes_are_named_by_the_resume(read_stderr):
    pandas = pytest.importorskip("pandas")
    expected, actual = (cells.run_cell(TABLE_SOURCE, keras=keras, X=X) for _ in range(2))
    train(expected["callback"])
    read_stderr()
    assert train(actual["callback"]) == []
    pandas.testing.assert_frame_equal(actual["folds"], expected["folds"])
    pandas.testing.assert_frame_equal(actual["callback"].table, expected["callback"].table)
    assert "can't store Predictions.names" in read_stderr()


@requires_tensorflow
@requires_keras3
@pytest.mark.hub
def test_tensorboard_continues_its_step_count():
    pytest.importorskip("tensorboard")
    import tensorflow as tf

    def read_steps(directory):
        paths = map(str, Path(directory).glob("*/events.*"))
        events = (e for path in paths for e in tf.compat.v1.train.summary_iterator(path))
        return {(value.tag, event.step) for event in events for value in event.summary.value}

    def make_callback(directory):
        return keras.callbacks.TensorBoard(directory, update_freq="batch", write_graph=False)

    run_training(make_job, make_callback("plain"))
    train(crashed := make_callback("resumed"), crash_position=(2, 3))
    crashed.on_train_end()
    train(make_callback("resumed"))
    assert read_steps("resumed") == read_steps("plain")


@requires_keras3
@pytest.mark.hub
def test_orbax_callback_saves_the_steps_of_an_uninterrupted_run(working_directory, read_stderr):
    pytest.importorskip("orbax.checkpoint")

    def make_callback():
        kwargs = {"save_freq": 7, "max_to_keep": None, "save_on_background": False}
        return keras.callbacks.OrbaxCheckpoint(working_directory / "orbax", **kwargs)

    train(make_callback(), crash_position=(2, 3))
    train(make_callback())
    assert sorted(filter(str.isdigit, os.listdir("orbax")), key=int) == ["7", "14", "21"]
    shutil.rmtree("orbax")
    train(make_callback())
    assert "OrbaxCheckpoint has no step in" in read_stderr()
