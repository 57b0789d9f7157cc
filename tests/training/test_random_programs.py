"""Composes random training programs, crashes and edits, with plain Keras as the oracle.

TPUKIT_SOAK_SEEDS=20 runs 20 times as many programs, as `make soak` does.
"""

import contextlib
import os
import random
import re
import shutil
import textwrap
from pathlib import Path

import pytest

import tpukit
from tests.support import cells
from tests.support.outputs import delete_files, read_attributes, read_files
from tests.support.training import (
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    X,
    Y,
    keras,
    mark_slow_except,
    run_training,
)

pytestmark = [pytest.mark.keras, pytest.mark.soak]

# This is read at import, because a fixture removes the TPUKIT_ variables before each test.
PROGRAM_COUNT = 6 * int(os.environ.get("TPUKIT_SOAK_SEEDS", 1))
DEFAULT_DIRECTORY = "tpukit-checkpoints"


# In a template, `<<a|b>>` is a choice between source fragments. An edit changes one choice.
CHOICE_PATTERN = re.compile(r"<<(.*?)>>")

PROLOGUE = """
    import collections, dataclasses, os, random
    import numpy as np

    keras.utils.set_random_seed(<<1|2>>)
    Callback, LambdaCallback = keras.callbacks.Callback, keras.callbacks.LambdaCallback
    features, labels = X[:40].copy(), Y[:40] * <<1|2>>
    class Config:
        rate = <<0.02|0.03>>
        noise = <<0.1|0.2>>
        title = <<"baseline"|"second try">>
    dropout = keras.layers.Dropout(<<0.1|0.2>>)
    model = keras.Sequential([keras.Input((4,)), dropout, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(Config.rate, momentum=<<0.0|0.5>>), <<"mse"|"mae">>)
    callbacks = []
    def scale_rate(model, factor):
        model.optimizer.learning_rate = float(model.optimizer.learning_rate.numpy()) * factor
"""

LOADERS = [
    """
    inputs = {"x": features, "y": labels, "batch_size": 8, "shuffle": <<True|False>>}
    """,
    """
    class ShuffledLoader(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.indices = np.arange(40)
        def __len__(self):
            return 5
        def __getitem__(self, index):
            rows = self.indices[index * 8 : index * 8 + 8]  # <<one batch|eight rows>>
            return features[rows] <<+|->> Config.noise, labels[rows]
        def on_epoch_end(self):
            <<np.random.shuffle(self.indices)|self.indices = np.random.permutation(40)|pass>>
    inputs = {"x": ShuffledLoader(), "shuffle": False}
    """,
    """
    class NoisyLoader(keras.utils.Sequence):
        def __init__(self, seed):
            super().__init__()
            self.rng = np.random.default_rng(seed)
        def __len__(self):
            return 5
        def __getitem__(self, index):
            noise = <<self.rng|np.random>>.normal(0, Config.noise, (8, 4)).astype("float32")
            return features[index::5] + noise, labels[index::5]
    inputs = {"x": NoisyLoader(<<3|4>>), "shuffle": <<True|False>>}
    """,
    """
    class CurriculumLoader(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.scale, self.indices = 1.0, list(range(40))
        def __len__(self):
            return 5
        def __getitem__(self, index):
            rows = self.indices[index::5]
            return features[rows] * self.scale + Config.noise, labels[rows]
    inputs = {"x": (loader := CurriculumLoader()), "shuffle": False}
    def advance_curriculum(epoch, logs):
        loader.scale *= <<0.9|0.8|0.9 if epoch < 2 else 0.5>>
        <<random.shuffle(loader.indices)|loader.indices = loader.indices[3:] + loader.indices[:3]>>
    callbacks.append(LambdaCallback(on_epoch_end=advance_curriculum))
    """,
]

CALLBACKS = [
    """
    step_count = <<0|3>>
    class Warmup(Callback):
        def on_train_batch_begin(self, batch, logs=None):
            global step_count
            step_count += 1
            scale_rate(self.model, <<1.05|1.02>> if step_count < <<12|18>> else 0.95)
    callbacks.append(Warmup())
    """,
    """
    def update_config(epoch, logs):
        Config.noise *= <<0.5|1.5>>
        <<pass|print("epoch", epoch)>>
        scale_rate(model, 1 - Config.noise / 2)
    callbacks.append(LambdaCallback(on_epoch_end=update_config))
    """,
    """
    def make_schedule(factor):
        def compute_rate(epoch, rate):
            nonlocal factor
            factor **= <<2|0.5>>
            return float(rate) * factor
        return compute_rate
    callbacks.append(keras.callbacks.LearningRateScheduler(make_schedule(<<0.9|0.95>>)))
    """,
    """
    @dataclasses.dataclass
    class LossRecord:
        loss: float
    class Plateau(Callback):
        def on_train_begin(self, logs=None):
            self.records = collections.deque(maxlen=<<2|4>>)
        def on_train_batch_end(self, batch, logs=None):
            self.records.append(LossRecord(float(logs["loss"])))
            if self.records[-1].loss <<> |<= >> self.records[0].loss:
                scale_rate(self.model, 0.9)
    callbacks.append(Plateau())
    """,
    """
    class WeightNoise(Callback):
        def __init__(self, milestones):
            super().__init__()
            self.milestones, self.rng = milestones, np.random.default_rng(<<5|6>>)
        def <<on_epoch_begin|on_epoch_end>>(self, epoch, logs=None):
            if deviation := self.milestones.pop(epoch, 0):
                kernel, bias = self.model.get_weights()
                self.model.set_weights([kernel + self.rng.normal(0, deviation, (4, 1)), bias])
    callbacks.append(WeightNoise({0: 0.1, <<1|2>>: 0.05, 3: <<0.01|0.02>>}))
    """,
    """
    class WeightAverage(Callback):
        average = None
        def on_epoch_end(self, epoch, logs=None):
            weights = self.model.get_weights()
            self.average = self.average or weights
            for average, weight in zip(self.average, weights):
                average += <<0.5|0.25>> * (weight - average)
        def on_train_end(self, logs=None):
            self.model.set_weights(self.average)
    callbacks.append(WeightAverage())
    """,
    """
    callbacks.append(
        keras.callbacks.ReduceLROnPlateau("loss", <<0.5|0.2>>, patience=<<1|2>>, min_delta=10)
    )
    """,
    """
    stop_kwargs = {"patience": <<1|2|5>>, "restore_best_weights": <<True|False>>}
    callbacks.append(keras.callbacks.EarlyStopping("loss", <<0|10>>, **stop_kwargs))
    """,
    """
    class StepLimit(Callback):
        step_count = 0
        def on_train_batch_end(self, batch, logs=None):
            self.step_count += 1
            if self.step_count >= <<13|17|99>>:
                self.model.stop_training = True
    callbacks.append(StepLimit())
    """,
    """
    class LossPrinter(Callback):
        losses = []
        def on_epoch_end(self, epoch, logs=None):
            self.losses.append(logs["loss"])
            print(Config.title, <<min|max>>(self.losses))
    callbacks.append(LossPrinter())
    """,
]

OUTPUT_CALLBACKS = [
    """
    checkpoint_kwargs = {"save_best_only": <<True|False>>, "mode": <<"min"|"max">>}
    callbacks.append(keras.callbacks.ModelCheckpoint(
        <<"best"|"last"|"{epoch:02d}-{loss:.2f}">> + ".weights.h5", "loss",
        save_weights_only=True, **checkpoint_kwargs
    ))
    """,
    """
    class BestPredictions(Callback):
        def __init__(self, directory):
            super().__init__()
            self.directory, self.best, self.path, self.losses = directory, np.inf, None, []
        def on_epoch_end(self, epoch, logs=None):
            self.losses.append(logs["loss"])
            if logs["loss"] < self.best * <<1|0.9>>:
                if self.path:
                    <<os.remove(self.path)|pass>>
                self.best, self.path = logs["loss"], f"{self.directory}/epoch_{epoch}.npy"
                os.makedirs(self.directory, exist_ok=True)
                np.save(self.path, self.model(features[:<<4|6>>], training=False))
    callbacks.append(BestPredictions(<<"oof"|"out of fold [1]">>))
    """,
    """
    def write_table(batch, logs):
        if batch == <<1|3>>:
            with open("table.tmp", "w") as file:
                file.write(f"loss\\n{float(logs['loss'])}\\n")
            os.replace("table.tmp", "table.csv")
    callbacks.append(LambdaCallback(on_batch_end=write_table))
    """,
]


class Program:
    """The cell that `templates` compose, with the fragment indices `choices` for each template.

    Calling the program returns a job for `run_training`.
    """

    def __init__(self, templates, choices):
        self.templates, self.choices = templates, choices
        self.source = "".join(render_template(t, choices[t]) for t in templates)

    def __call__(self):
        namespace = cells.run_cell(self.source, keras=keras, X=X, Y=Y)
        self.callbacks = namespace["callbacks"]
        return namespace["model"], namespace["inputs"] | {"callbacks": self.callbacks}

    def read_outputs(self):
        """Returns the files in the working directory, and the attributes of the last callbacks."""
        return read_files(Path()), read_attributes(self.callbacks)


def render_template(template, indices):
    remaining_indices = iter(indices)
    return CHOICE_PATTERN.sub(
        lambda match: match[1].split("|")[next(remaining_indices)], textwrap.dedent(template)
    )


def count_fragments(template):
    """Returns the number of alternatives of each choice in `template`."""
    return [choice.count("|") + 1 for choice in CHOICE_PATTERN.findall(template)]


def sample_program(rng, loader):
    choices = {
        template: [rng.randrange(count) for count in count_fragments(template)]
        for template in (PROLOGUE, *LOADERS, *CALLBACKS, *OUTPUT_CALLBACKS)
    }
    callbacks = rng.sample(CALLBACKS, rng.randint(1, 3))
    callbacks += rng.sample(OUTPUT_CALLBACKS, rng.randint(1, 2))
    return Program([PROLOGUE, loader, *callbacks], choices)


def edit_program(rng, program):
    """Returns `program` with one callback added or removed, or with one choice changed."""
    templates, choices = list(program.templates), dict(program.choices)
    if rng.random() < 0.2:
        if (callback := rng.choice(CALLBACKS)) in templates:
            templates.remove(callback)
        else:
            templates.append(callback)
    else:
        counts = count_fragments(template := rng.choice(templates))
        index, indices = rng.randrange(len(counts)), list(choices[template])
        indices[index] = (indices[index] + rng.randrange(1, counts[index])) % counts[index]
        choices[template] = indices
    return Program(templates, choices)


def run_with_checkpoints(program, save_freq, crash_position=None):
    """Returns the result of `program`, or None after a crash, and the batches that it trained."""
    result, recorder = None, BatchRecorder()
    checkpoint = tpukit.SafeCheckpoint(save_freq=save_freq)
    with contextlib.suppress(SimulatedCrash):
        result = run_training(program, checkpoint, CrashAtBatch(crash_position), recorder)
    return result, recorder.batches


def get_last_saved_step():
    has_checkpoints = any(Path(DEFAULT_DIRECTORY).glob("*/0*.json"))
    return tpukit.list_checkpoints(DEFAULT_DIRECTORY)[-1].step if has_checkpoints else 0


@pytest.mark.parametrize("seed", mark_slow_except(range(PROGRAM_COUNT), *range(6)))
def test_resumed_and_edited_programs_match_plain_keras(working_directory, monkeypatch, seed):
    rng = random.Random(seed)
    program = sample_program(rng, LOADERS[seed % len(LOADERS)])
    save_freq = rng.choice([1, 2, 3, 4, 7, "epoch"])
    print(f"save_freq={save_freq!r}\n{program.source}")
    expected = run_training(program, plain_recorder := BatchRecorder())
    expected_outputs = program.read_outputs()
    assert run_training(program) == expected, "Two plain Keras runs differ, so there is no oracle."

    def run_and_check_batches(crash_position=None):
        """Asserts that training starts at the last checkpoint, and returns the result."""
        saved_step = get_last_saved_step()
        result, batches = run_with_checkpoints(program, save_freq, crash_position)
        end_step = positions.index(crash_position) if crash_position else len(positions)
        assert batches == positions[saved_step:end_step]
        return result

    (original_directory := working_directory / "original").mkdir()
    monkeypatch.chdir(original_directory)
    positions = plain_recorder.batches
    for crash_position in sorted(rng.sample(positions[1:], rng.randint(1, 2))):
        print(f"crash_position={crash_position}")
        assert run_and_check_batches(crash_position) is None
        if rng.random() < 0.5:  # A new VM has only the checkpoints.
            delete_files(Path())
    unfinished_copy = shutil.copytree(original_directory, working_directory / "unfinished")
    assert run_and_check_batches() == expected
    assert program.read_outputs() == expected_outputs
    delete_files(Path())
    assert run_and_check_batches() == expected
    assert program.read_outputs() == expected_outputs

    # Whether the edited program resumes or starts a new run, it must end as it does in plain Keras.
    edited_program = edit_program(rng, program)
    monkeypatch.chdir(directory := rng.choice([original_directory, unfinished_copy]))
    print(f"Edited program, in {directory.name}:\n{edited_program.source}")
    weights, _, epochs = run_with_checkpoints(edited_program, save_freq)[0]
    expected_weights, _, expected_epochs = run_training(edited_program)
    assert (weights, epochs) == (expected_weights, expected_epochs)
