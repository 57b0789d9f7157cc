"""Tests that a resume restores callback state, and that checkpoints contain no secrets."""

import collections
import os
import secrets
import time
from pathlib import Path

import numpy as np
import pytest

import tpukit
from tests.support import cells
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    X,
    Y,
    assert_exact_resume,
    compile_model,
    keras,
    mark_slow_except,
    requires_keras3,
    run_training,
)
from tpukit.checkpoint.runs import run_directory
from tpukit.storage import open_storage

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]


def make_job():
    return compile_model(), ARRAY_FIT_KWARGS


def run_with_and_without_crash(make_callback, crash_position=(2, 3)):
    """Returns the callback of an uninterrupted run, and that of a run resumed after a crash."""
    run_training(make_job, expected := make_callback())
    checkpoint = tpukit.SafeCheckpoint("run", save_freq=1)
    with pytest.raises(SimulatedCrash):
        run_training(make_job, make_callback(), checkpoint, CrashAtBatch(crash_position))
    resumed, recorder = make_callback(), BatchRecorder()
    run_training(make_job, resumed, tpukit.SafeCheckpoint("run"), recorder)
    assert recorder.batches[0] == crash_position
    return expected, resumed


class RunningMean:
    def __init__(self):
        self.total, self.count = 0.0, 0


class StatisticsCollector(keras.callbacks.Callback):
    epoch_count = 0

    def __init__(self):
        super().__init__()
        self.losses, self.samples_by_epoch = [], collections.defaultdict(list)
        self.recent_batches, self.epoch_numbers = collections.deque(maxlen=3), set()
        self.sums, self.mean, self.rng = np.zeros(2), RunningMean(), np.random.default_rng(0)
        self.repeated_losses, self.records, self.phase = [], [], "early"

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch_count += 1
        self.batch_count = 0

    def on_train_batch_end(self, batch, logs=None):
        loss = float(logs["loss"])
        self.batch_count += 1
        self.losses.append(loss)
        self.repeated_losses += [loss] * 40
        self.records += [{"name": "loss", "value": loss} for _ in range(40)]
        self.samples_by_epoch[self.epoch_count].append((batch, self.rng.random()))
        self.recent_batches.append(batch)
        self.epoch_numbers.add(self.epoch_count)
        self.sums += loss
        self.mean.total, self.mean.count = self.mean.total + loss, self.mean.count + 1

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            self.first_weights, self.phase = self.model.get_weights(), "late"
            self.filename = f"model-{epoch}-{logs['loss']:.3f}.keras"


def test_numbers_arrays_and_containers_are_restored_and_manifest_stays_small():
    def get_attributes(collector):
        names = (
            "epoch_count batch_count losses repeated_losses records samples_by_epoch "
            "recent_batches epoch_numbers sums first_weights phase filename"
        )
        return {name: getattr(collector, name) for name in names.split()} | vars(collector.mean)

    expected, resumed = run_with_and_without_crash(StatisticsCollector)
    np.testing.assert_equal(get_attributes(resumed), get_attributes(expected))
    assert (resumed.recent_batches.maxlen, resumed.samples_by_epoch.default_factory) == (3, list)
    assert max(path.stat().st_size for path in Path("run").glob("*/0*.json")) < 30_000


@pytest.mark.parametrize("clock_name", mark_slow_except(["monotonic", "time"], "monotonic"))
def test_lazily_initialized_numbers_are_restored_except_timestamps(clock_name):
    source = f"""
class ProgressMeter(keras.callbacks.Callback):
    start_time = first_batch = first_loss = None

    def on_train_batch_end(self, batch, logs=None):
        if self.start_time is None:
            self.start_time = time.{clock_name}()
        if self.first_loss is None:
            self.first_batch, self.first_loss = batch, float(logs["loss"])
"""
    creation_times = []

    def make_meter():
        creation_times.append(getattr(time, clock_name)())
        return cells.run_cell(source, keras=keras, time=time)["ProgressMeter"]()

    expected, resumed = run_with_and_without_crash(make_meter)
    assert (resumed.first_batch, resumed.first_loss) == (0, expected.first_loss)
    assert resumed.start_time >= creation_times[-1]


class Reporter(keras.callbacks.Callback):
    def __init__(self, output_directory):
        super().__init__()
        self.token, self.chat_id = os.environ["TOKEN"], 5550123456
        self.output_directory = output_directory
        self.state = {"token": self.token, "chat_id": self.chat_id, "sent_count": 0}

    def on_epoch_end(self, epoch, logs=None):
        self.session = {"key": os.environ["SESSION_KEY"]}
        self.url = f"https://example.org/{self.token}/{epoch}"
        self.last_path = os.path.join(self.output_directory, f"{epoch}.txt")
        self.epochs_by_path = {self.last_path: epoch}
        self.state["sent_count"] += 1
        self.model.optimizer.learning_rate = 0.01 / self.state["sent_count"]


def test_checkpoint_contains_no_secret_or_path(working_directory, monkeypatch):
    token, session_key = f"hf_{secrets.token_hex(12)}", f"ya29{secrets.token_hex(12)}"
    monkeypatch.setenv("TOKEN", token)
    monkeypatch.setenv("SESSION_KEY", session_key)
    model_checkpoint = keras.callbacks.ModelCheckpoint(
        str(working_directory / "out/{epoch}.weights.h5"), save_weights_only=True
    )
    (working_directory / "out").mkdir(exist_ok=True)
    with pytest.raises(SimulatedCrash):
        run_training(
            make_job,
            Reporter(str(working_directory)),
            model_checkpoint,
            tpukit.SafeCheckpoint("run", save_freq=1),
            CrashAtBatch((2, 3)),
        )
    monkeypatch.setenv("TOKEN", rotated_token := f"hf_{secrets.token_hex(12)}")
    with pytest.raises(SimulatedCrash):
        run_training(
            make_job,
            resumed := Reporter(str(working_directory)),
            tpukit.SafeCheckpoint("run"),
            CrashAtBatch((2, 4)),
        )
    assert resumed.state == {"token": rotated_token, "chat_id": 5550123456, "sent_count": 2}
    expected_path = f"{working_directory}/1.txt"
    assert (resumed.last_path, resumed.epochs_by_path) == (expected_path, {expected_path: 1})
    stored_bytes = b"".join(path.read_bytes() for path in working_directory.glob("run/*/*"))
    stored_bytes += repr(run_directory.find_runs(open_storage("run"))[0].record).encode()
    for secret in (token, session_key, working_directory.name, "5550123456"):
        assert secret.encode() not in stored_bytes


WARMUP_SOURCE = """
class Warmup(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.batch_count = 0
    def on_train_batch_begin(self, batch, logs=None):
        self.batch_count += 1
        self.model.optimizer.learning_rate = 0.001 * self.batch_count
callback = Warmup()
"""


def test_state_is_restored_after_renaming_class_and_attribute():
    renamed_source = WARMUP_SOURCE.replace("Warmup", "Ramp").replace("batch_count", "step_count")
    sources = iter([WARMUP_SOURCE, WARMUP_SOURCE, renamed_source])
    expected, resumed = run_with_and_without_crash(
        lambda: cells.run_cell(next(sources), keras=keras)["callback"]
    )
    assert resumed.step_count == expected.batch_count == 24


def test_stateful_rnn_with_reset_callback_resumes_exactly():
    class ResetStates(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            for layer in self.model.layers[1:2]:
                layer.reset_states()

    def make_rnn_job():
        layers = keras.layers
        inputs = keras.Input((4,), batch_size=4)
        model = keras.Sequential(
            [inputs, layers.Reshape((2, 2)), layers.GRU(3, stateful=True), layers.Dense(1)]
        )
        return compile_model(model), ARRAY_FIT_KWARGS | {
            "batch_size": 4,
            "shuffle": False,
            "callbacks": [ResetStates()],
        }

    assert_exact_resume(make_rnn_job, [(1, 3)])


@requires_keras3
@pytest.mark.parametrize("seed", [1, None])
@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_quantized_model_with_lora_resumes(mode, seed):
    def make_lora_job():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(1)])
        model.quantize(mode)
        model.layers[0].enable_lora(2)
        return compile_model(model), ARRAY_FIT_KWARGS

    with pytest.raises(SimulatedCrash):
        run_training(
            make_lora_job, tpukit.SafeCheckpoint(save_freq=1), CrashAtBatch((1, 3)), seed=seed
        )
    recorder = BatchRecorder()
    result = run_training(make_lora_job, tpukit.SafeCheckpoint(), recorder, seed=seed)
    assert recorder.batches[0] == (1, 3)
    assert seed is None or result == run_training(make_lora_job)


def test_negative_infinity_mask_does_not_count_as_divergence():
    class MaskedSoftmax(keras.layers.Layer):
        def build(self, shape):
            mask = keras.initializers.Constant([0, 0, 0, -np.inf])
            self.mask = self.add_weight(shape=(4,), initializer=mask, trainable=False, name="mask")

        def call(self, x):
            return keras.activations.softmax(x + self.mask)

    def build_masked_model():
        return keras.Sequential([keras.Input((4,)), MaskedSoftmax(), keras.layers.Dense(1)])

    run_training(
        lambda: (compile_model(build_masked_model()), {"x": X, "y": Y}),
        tpukit.SafeCheckpoint("run", monitor="loss"),
    )
    assert tpukit.restore(build_masked_model(), "run", "best").epoch == 4
