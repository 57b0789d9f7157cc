"""Tests that the state of the user's Python objects is restored, with plain Keras as the oracle.

Each program is the source of a notebook cell, so that every simulated process has new globals.
"""

import logging
import random
import secrets
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tpukit
from tests.support import cells
from tests.support.training import (
    IS_JAX_BACKEND,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    X,
    Y,
    assert_exact_resume,
    keras,
    mark_slow_except,
    requires_keras3,
    requires_tensorflow,
    requires_tf_backend,
    run_training,
)
from tpukit.fingerprint import mutable_state
from tpukit.training.data import loader_state

pytestmark = pytest.mark.keras

CRASH_POSITION = (2, 3)
UNSTORABLE_MESSAGE = "can't store"

PROLOGUE = """
import collections, dataclasses, functools, os, queue, threading, types
import numpy as np

Callback, LambdaCallback = keras.callbacks.Callback, keras.callbacks.LambdaCallback
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
compile_kwargs = {"optimizer": keras.optimizers.SGD(0.02), "loss": "mse"}
callbacks, data = [], None

class Loader(keras.utils.Sequence):
    def __len__(self):
        return 5
"""


class Program:
    """A cell that may set `model`, `compile_kwargs`, `callbacks` and `data`.

    Calling the program returns a job for `run_training`. `namespace` has the last call's globals.
    """

    def __init__(self, source):
        self.source, self.namespace = PROLOGUE + textwrap.dedent(source), {}

    def __call__(self):
        self.namespace = cells.run_cell(self.source, keras=keras, X=X.copy(), Y=Y.copy())
        model, data = self.namespace["model"], self.namespace["data"]
        model.compile(**self.namespace["compile_kwargs"])
        inputs = {"x": X, "y": Y, "batch_size": 8} if data is None else {"x": data}
        return model, inputs | {"callbacks": self.namespace["callbacks"], "shuffle": data is None}


def crash_program(program):
    with pytest.raises(SimulatedCrash):
        run_training(
            program, tpukit.SafeCheckpoint("run", save_freq=1), CrashAtBatch(CRASH_POSITION)
        )


def resume_program(program):
    """Asserts that `program` resumes at `CRASH_POSITION`, and returns its training result."""
    result = run_training(program, tpukit.SafeCheckpoint("run"), recorder := BatchRecorder())
    assert recorder.batches[0] == CRASH_POSITION
    return result


def list_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture(params=mark_slow_except([1, "epoch"], 1))
def assert_program_resumes(request, caplog):
    """Returns a function that asserts an exact resume without warnings, for each `save_freq`."""

    def assert_resumes(source):
        program = Program(source)
        assert_exact_resume(program, [CRASH_POSITION], save_freq=request.param)
        assert not list_warnings(caplog)
        return program.namespace

    return assert_resumes


CALLBACK_PROGRAMS = {
    "global": """
        rate = 0.05
        def decay_rate(epoch, logs):
            global rate
            rate *= 0.5
            model.optimizer.learning_rate = rate
        callbacks = [LambdaCallback(on_epoch_end=decay_rate)]
    """,
    "closure_variable": """
        def make_schedule(rate):
            def compute_rate(epoch):
                nonlocal rate
                rate *= 0.5
                return rate
            return compute_rate
        callbacks = [keras.callbacks.LearningRateScheduler(make_schedule(0.05))]
    """,
    "config_class": """
        class Config:
            rate = 0.05
        class Decay(Callback):
            def on_train_batch_end(self, batch, logs=None):
                Config.rate *= 0.9
                self.model.optimizer.learning_rate = Config.rate
        callbacks = [Decay()]
    """,
    "created_objects": """
        @dataclasses.dataclass
        class EpochRecord:
            epoch: int
            loss: float
        class Decay(Callback):
            first_record = None
            def on_epoch_end(self, epoch, logs=None):
                if self.first_record is None:
                    self.first_record, self.records = EpochRecord(epoch, logs["loss"]), []
                    self.rng, self.window = np.random.default_rng(3), collections.deque(maxlen=2)
                self.records.append(EpochRecord(epoch, logs["loss"]))
                self.window.append(self.rng.random())
                ratio = self.records[-1].loss / self.first_record.loss
                factor = ratio * sum(self.window) / len(self.records)
                self.model.optimizer.learning_rate = 0.02 * factor
        callbacks = [Decay()]
    """,
    "removed_objects": """
        class Decay(Callback):
            def __init__(self):
                super().__init__()
                self.factors, self.rates = {"a": 0.9, "b": 0.8, "c": 0.7}, [0.04, 0.03, 0.02, 0.01]
                self.warmup_factor = 0.1
            def on_epoch_end(self, epoch, logs=None):
                factor = self.factors.pop(min(self.factors)) if self.factors else 1
                if hasattr(self, "warmup_factor"):
                    factor *= self.warmup_factor
                    del self.warmup_factor
                self.model.optimizer.learning_rate = factor * self.rates.pop(0)
        callbacks = [Decay()]
    """,
    # A squared error of house prices has the magnitude of a Unix time.
    "large_float": """
        class Decay(Callback):
            total_error = 0.0
            def on_epoch_end(self, epoch, logs=None):
                self.total_error += 1.3e9 + 0.125
                self.model.optimizer.learning_rate = 1e7 / self.total_error
        callbacks = [Decay()]
    """,
    # Keras negates `min_delta` at the end of the first epoch that each process trains.
    "plateau_min_delta": """
        callbacks = [keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=10)]
    """,
    "punctuated_log_keys": """
        class AddScores(Callback):
            def on_epoch_end(self, epoch, logs=None):
                logs.update({"f1 (macro)": epoch + 0.5, "top-5 [%]": epoch + 1.5, "é/ü": 2.5})
        callbacks = [AddScores()]
    """,
}


@pytest.mark.backend_independent
@pytest.mark.parametrize(
    "name",
    mark_slow_except(
        CALLBACK_PROGRAMS,
        "global",
        "created_objects",
        "large_float",
        "plateau_min_delta",
        "punctuated_log_keys",
    ),
)
def test_callback_state_is_restored(assert_program_resumes, name):
    assert_program_resumes(CALLBACK_PROGRAMS[name])


@pytest.mark.backend_independent
def test_aliases_are_preserved(assert_program_resumes):
    namespace = assert_program_resumes("""
        totals, losses = np.zeros(2), []
        initial_rates = np.full(1, 0.02)
        class Recorder(Callback):
            def __init__(self):
                super().__init__()
                self.totals, self.losses, self.rates = totals, losses, initial_rates
            def on_epoch_end(self, epoch, logs=None):
                self.totals += 1
                self.losses.append(logs["loss"])
                self.rates = self.rates * 0.5
                if epoch == 0:
                    self.epochs = self.epochs_alias = []
                self.epochs.append(epoch)
                self.model.optimizer.learning_rate = float(self.rates[0])
        callbacks = [recorder := Recorder()]
    """)
    recorder = namespace["recorder"]
    assert recorder.totals is namespace["totals"]
    assert recorder.losses is namespace["losses"]
    assert recorder.epochs is recorder.epochs_alias
    assert (list(recorder.totals), len(recorder.losses), recorder.epochs) == (
        [4, 4],
        4,
        [0, 1, 2, 3],
    )
    assert namespace["initial_rates"][0] == 0.02


@pytest.mark.backend_independent
@pytest.mark.parametrize(
    ("size_mebibytes", "hook"),
    [(2, "on_train_batch_end"), pytest.param(65, "on_epoch_end", marks=pytest.mark.slow)],
)
def test_one_changed_element_of_a_large_callback_array_is_restored(size_mebibytes, hook):
    program = Program(f"""
        counts = np.zeros({size_mebibytes} << 20, np.uint8)
        def count_call(index, logs):
            counts[1] += 1
        callbacks = [LambdaCallback({hook}=count_call)]
    """)
    run_training(program)
    expected_count = program.namespace["counts"][1]
    with pytest.raises(SimulatedCrash):  # The only saves are within epochs.
        run_training(program, tpukit.SafeCheckpoint("run", save_freq=7), CrashAtBatch((2, 3)))
    run_training(program, tpukit.SafeCheckpoint("run"), recorder := BatchRecorder())
    assert (recorder.batches[0], program.namespace["counts"][1]) == ((2, 2), expected_count)


LOADER_PROGRAMS = {
    "callback_shuffles_indices": """
        class IndexLoader(Loader):
            def __init__(self):
                super().__init__()
                self.indices, self.rng = np.arange(40), np.random.default_rng(5)
            def __getitem__(self, index):
                rows = self.indices[index * 8 : index * 8 + 8]
                return X[rows], Y[rows]
        data = IndexLoader()
        def shuffle_indices(epoch, logs):
            data.rng.shuffle(data.indices)
        callbacks = [LambdaCallback(on_epoch_end=shuffle_indices)]
    """,
    "callback_sets_attribute_from_loss": """
        class ScaledLoader(Loader):
            scale = 1.0
            def __getitem__(self, index):
                return X[index::5][:8] * self.scale, Y[index::5][:8]
        class Curriculum(Callback):
            def __init__(self, loader):
                super().__init__()
                self.loader = loader
            def on_epoch_end(self, epoch, logs=None):
                self.loader.scale /= 1 + float(logs["loss"]) / 10
        data = ScaledLoader()
        callbacks = [Curriculum(data)]
    """,
    "callback_changes_config_of_loader": """
        config = types.SimpleNamespace(offset=0.0)
        class OffsetLoader(Loader):
            def __getitem__(self, index):
                return X[index::5][:8] + config.offset, Y[index::5][:8]
        def increase_offset(epoch, logs):
            config.offset += 0.25
        data, callbacks = OffsetLoader(), [LambdaCallback(on_epoch_end=increase_offset)]
    """,
    "shuffled_data_frame": """
        import pandas as pd
        class TableLoader(Loader):
            def __init__(self):
                super().__init__()
                self.table = pd.DataFrame(np.hstack([X, Y]), columns=list("abcdy"))
            def __getitem__(self, index):
                rows = self.table.iloc[index * 8 : index * 8 + 8].to_numpy()
                return rows[:, :4], rows[:, 4:]
            def on_epoch_end(self):
                self.table = self.table.sample(frac=1).reset_index(drop=True)
        data = TableLoader()
    """,
}


@pytest.mark.parametrize(
    "name", mark_slow_except(LOADER_PROGRAMS, "callback_shuffles_indices", "shuffled_data_frame")
)
def test_loader_state_is_restored(assert_program_resumes, name):
    if name == "shuffled_data_frame":
        pytest.importorskip("pandas")
    assert_program_resumes(LOADER_PROGRAMS[name])


LARGE_ARRAY_LOADER = """
    class ArrayLoader(Loader):
        def __init__(self):
            super().__init__()
            self.rows, self.rng = np.tile(np.hstack([X, Y]), (200, 1)), np.random.default_rng(2)
        def __getitem__(self, index):
            rows = self.rows[index * 8 : index * 8 + 8]
            return rows[:, :4], rows[:, 4:]
        def shuffle_rows(self):
            self.rows = self.rows[self.rng.permutation(len(self.rows))]
    data = ArrayLoader()
"""


@pytest.fixture
def small_storage_limit(monkeypatch):
    """Lowers `MAX_STORED_BYTES` below the 176 kB array of `LARGE_ARRAY_LOADER`."""
    monkeypatch.setattr(loader_state, "MAX_STORED_BYTES", 10_000)


@pytest.mark.backend_independent
@pytest.mark.usefixtures("small_storage_limit")
def test_array_over_size_limit_is_replayed_and_not_stored(assert_program_resumes):
    assert_program_resumes(
        LARGE_ARRAY_LOADER + "    ArrayLoader.on_epoch_end = ArrayLoader.shuffle_rows"
    )
    assert max(path.stat().st_size for path in Path("run").glob("*/*")) < 100_000


SHUFFLING_CALLBACK = """
    callbacks = [LambdaCallback(on_epoch_end=lambda epoch, logs: data.shuffle_rows())]
"""
RELABELING_CALLBACK = """
    data.rows = np.tile(data.rows, (8, 1))  # A quick check samples it, and misses row 1.
    def relabel_row(epoch, logs):
        data.rows[1, 4] += 1
    callbacks = [LambdaCallback(on_epoch_end=relabel_row)]
"""


@pytest.mark.backend_independent
@pytest.mark.usefixtures("small_storage_limit")
@pytest.mark.parametrize(
    "callback_source", [SHUFFLING_CALLBACK, RELABELING_CALLBACK], ids=["shuffle", "relabel"]
)
def test_large_array_that_callback_changes_is_stored(
    assert_program_resumes, monkeypatch, callback_source
):
    monkeypatch.setattr(mutable_state, "FULL_CHECK_BYTES", 10_000)
    assert_program_resumes(LARGE_ARRAY_LOADER + callback_source)


@requires_keras3  # tf_keras loads the next epoch's batches early, so plain runs differ.
@pytest.mark.usefixtures("small_storage_limit")
def test_array_that_callback_changes_within_epoch_is_stored(assert_program_resumes):
    assert_program_resumes(
        LARGE_ARRAY_LOADER
        + """
    def relabel_trained_rows(batch, logs):
        data.rows[batch * 8 : batch * 8 + 8, 4] *= 0.5
    callbacks = [LambdaCallback(on_train_batch_end=relabel_trained_rows)]
    """
    )


@pytest.mark.backend_independent
@pytest.mark.usefixtures("small_storage_limit")
def test_array_over_size_limit_that_replay_does_not_reproduce_is_named(caplog, monkeypatch):
    monkeypatch.setattr(loader_state, "MAX_STORED_BYTES_WITH_CALLBACK", 10_000)
    program = Program(LARGE_ARRAY_LOADER + SHUFFLING_CALLBACK)
    crash_program(program)
    resume_program(program)
    [warning] = [message for message in list_warnings(caplog) if "didn't reproduce" in message]
    assert ".rows" in warning


@requires_tensorflow
def test_callback_that_previews_shuffled_dataset(assert_program_resumes):
    assert_program_resumes("""
        import tensorflow as tf
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(44).batch(8)
        class Preview(Callback):
            def on_epoch_end(self, epoch, logs=None):
                for features, labels in data.take(1):
                    print(labels[0])
        callbacks = [Preview()]
    """)


PYTHON_LOSS_WEIGHT = """
    class PenalizedError(keras.losses.Loss):
        penalty = 0.0
        def call(self, labels, predictions):
            return (labels - predictions) ** 2 + self.penalty * predictions**2
    compile_kwargs["loss"] = loss = PenalizedError()
    class Anneal(Callback):
        def on_epoch_end(self, epoch, logs=None):
            loss.penalty += 0.5
            if SHOULD_RETRACE and epoch == 0:
                self.model.make_train_function(force=True)
    callbacks = [Anneal()]
"""


@pytest.mark.parametrize("mode", mark_slow_except(["compiled", "retraced", "eager"], "compiled"))
def test_callback_that_changes_python_loss_weight(assert_program_resumes, mode):
    """A compiled step keeps the weight that it was traced with, in a resumed run too."""
    if mode == "retraced" and IS_JAX_BACKEND:
        pytest.skip("for the TensorFlow backend")
    settings = f"""
    SHOULD_RETRACE = {mode == "retraced"}
    compile_kwargs["run_eagerly"] = {mode == "eager"}
    """
    assert assert_program_resumes(PYTHON_LOSS_WEIGHT + settings)["loss"].penalty == 2


@requires_tf_backend
def test_callback_that_assigns_variable_outside_model(assert_program_resumes):
    assert_program_resumes("""
        import tensorflow as tf
        penalty = tf.Variable(0.0, trainable=False)
        def compute_loss(labels, predictions):
            return (labels - predictions) ** 2 + penalty * predictions**2
        compile_kwargs["loss"] = compute_loss
        callbacks = [LambdaCallback(on_epoch_end=lambda epoch, logs: penalty.assign_add(0.5))]
    """)


@requires_tf_backend
def test_train_step_that_trains_network_outside_model(assert_program_resumes):
    assert_program_resumes("""
        import tensorflow as tf
        teacher = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        teacher_optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
        def minimize_error(network, optimizer, features, targets):
            with tf.GradientTape() as tape:
                error = tf.reduce_mean(tf.square(network(features) - targets))
            weights = network.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(error, weights), weights))
            return error
        class Student(keras.Sequential):
            def train_step(self, batch):
                features, labels = batch
                minimize_error(teacher, teacher_optimizer, features, labels)
                return {"loss": minimize_error(self, self.optimizer, features, teacher(features))}
        model = Student([keras.Input((4,)), keras.layers.Dense(1)])
    """)


@requires_tf_backend
@pytest.mark.parametrize("should_retrace", mark_slow_except([True, False], True))
def test_callback_that_unfreezes_layer(assert_program_resumes, should_retrace):
    namespace = assert_program_resumes(f"""
        encoder = keras.layers.Dense(3, trainable=False)
        model = keras.Sequential([keras.Input((4,)), encoder, keras.layers.Dense(1)])
        compile_kwargs["optimizer"].build(model.weights)
        class Unfreeze(Callback):
            def on_epoch_end(self, epoch, logs=None):
                if epoch == 0:
                    encoder.trainable = True
                    self.model.make_train_function(force={should_retrace})
        callbacks = [Unfreeze()]
    """)
    assert namespace["encoder"].trainable


@requires_tf_backend
def test_python_state_of_metric_is_restored(assert_program_resumes):
    assert_program_resumes("""
        class ErrorRange(keras.metrics.Metric):
            def __init__(self):
                super().__init__(name="error_range")
                self.reset_state()
            def reset_state(self):
                self.batch_errors = []
            def update_state(self, labels, predictions, sample_weight=None):
                self.batch_errors.append(float(np.mean(labels - predictions)))
            def result(self):
                return float(np.ptp([0, *self.batch_errors]) + len(self.batch_errors))
        compile_kwargs |= {"metrics": [ErrorRange()], "run_eagerly": True}
    """)


UNSTORABLE_PROGRAMS = {
    "upload_thread": """
        class Uploader(Callback):
            upload_thread = None
            def on_epoch_end(self, epoch, logs=None):
                if self.upload_thread:
                    self.upload_thread.join()
                self.upload_thread = threading.Thread(target=int)
                self.upload_thread.start()
        callbacks = [Uploader()]
    """,
    "log_file": """
        class LossLogger(Callback):
            log_file = None
            def on_epoch_end(self, epoch, logs=None):
                self.log_file = self.log_file or open("losses.txt", "a")
                print(logs["loss"], file=self.log_file, flush=True)
        callbacks = [LossLogger()]
    """,
}


@pytest.mark.backend_independent
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("attribute", mark_slow_except(UNSTORABLE_PROGRAMS, "upload_thread"))
def test_unstorable_attribute_is_named_once_and_run_resumes(read_stderr, attribute):
    expected = run_training(program := Program(UNSTORABLE_PROGRAMS[attribute]))
    crash_program(program)
    [message] = [line for line in read_stderr().splitlines() if UNSTORABLE_MESSAGE in line]
    assert attribute in message
    assert resume_program(program) == expected


@pytest.mark.slow
@pytest.mark.backend_independent
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_file_that_callback_reads_from_is_named_when_first_seen(read_stderr):
    Path("rates.txt").write_text("0.04\n0.03\n0.02\n0.01\n")
    program = Program("""
        rate_file = open("rates.txt")
        def read_rate(epoch, logs):
            model.optimizer.learning_rate = float(rate_file.readline())
        callbacks = [LambdaCallback(on_epoch_end=read_rate)]
    """)
    crash_program(program)
    assert read_stderr().count("rate_file") == 1
    resume_program(program)


@pytest.mark.backend_independent
def test_checkpoint_contains_no_secret(working_directory, monkeypatch):
    secret_values = {name: f"hf_{secrets.token_hex(12)}" for name in ("HUB", "ACCOUNT", "CHANNEL")}
    for name, value in secret_values.items():
        monkeypatch.setenv(name, value)
    program = Program("""
        class Backbone(keras.layers.Layer):
            def __init__(self, cache_directory, token):
                super().__init__()
                self.projection = keras.layers.Dense(1)
            def call(self, inputs):
                return self.projection(inputs)
        class Notifier(Callback):
            def __init__(self):
                super().__init__()
                self.counts = {os.environ["ACCOUNT"]: 0}
            def on_epoch_end(self, epoch, logs=None):
                self.counts[os.environ["ACCOUNT"]] += 1
                self.counts[os.environ["CHANNEL"]] = epoch
        backbone = Backbone(os.path.abspath("models"), token=os.environ["HUB"])
        model, callbacks = keras.Sequential([keras.Input((4,)), backbone]), [Notifier()]
    """)
    crash_program(program)
    for path in filter(Path.is_file, Path("run").rglob("*")):
        for secret in (*secret_values.values(), working_directory.name):
            assert secret.encode() not in path.read_bytes(), path.name
    resume_program(program)
    assert program.namespace["callbacks"][0].counts[secret_values["ACCOUNT"]] == 4


SIDE_EFFECT_PROGRAMS = {
    "file_and_log": """
        import logging
        def compute_rate(epoch, rate):
            logging.getLogger("notebook").warning("epoch %d", epoch)
            with open("rates.txt", "a") as rate_file:
                print(epoch, file=rate_file)
            return rate * np.random.uniform(0.5, 1)
        callbacks = [keras.callbacks.LearningRateScheduler(compute_rate)]
    """,
    "disk_cache": """
        class CachingLoader(Loader):
            def __getitem__(self, index):
                if not os.path.exists(path := f"batch{index}.npy"):
                    np.save(path, X[index::5][:8] * np.random.uniform(0.5, 1))
                with open("loads.txt", "a") as load_file:
                    print(index, file=load_file)
                return np.load(path), Y[index::5][:8]
        data = CachingLoader()
    """,
    "memory_cache": """
        @functools.cache
        def load_batch(index):
            return X[index::5][:8] * np.random.uniform(0.5, 1), Y[index::5][:8]
        class CachingLoader(Loader):
            def __getitem__(self, index):
                return load_batch(index)
        data = CachingLoader()
    """,
    "queue": """
        row_queue = queue.SimpleQueue()
        for row in range(100):
            row_queue.put(row % 36)
        class QueueLoader(Loader):
            def __getitem__(self, index):
                row = row_queue.get_nowait()
                return X[row : row + 8], Y[row : row + 8]
        data = QueueLoader()
    """,
}


@pytest.mark.parametrize("name", mark_slow_except(SIDE_EFFECT_PROGRAMS, "disk_cache", "queue"))
def test_run_without_crash_has_side_effects_of_plain_keras(
    working_directory, monkeypatch, caplog, name
):
    def collect_side_effects(directory_name, *callbacks):
        (directory := working_directory / directory_name).mkdir()
        monkeypatch.chdir(directory)
        caplog.clear()
        result = run_training(program := Program(SIDE_EFFECT_PROGRAMS[name]), *callbacks)
        row_queue = program.namespace.get("row_queue")
        return {
            "result": result,
            "files": {path.name: path.read_bytes() for path in directory.iterdir()},
            "log": [record.getMessage() for record in caplog.records if record.name == "notebook"],
            "queue_size": row_queue and row_queue.qsize(),
            "next_random_values": (random.random(), np.random.random()),
        }

    checkpoint = tpukit.SafeCheckpoint(working_directory / "run", save_freq=2)
    assert collect_side_effects("checkpointed", checkpoint) == collect_side_effects("plain")
