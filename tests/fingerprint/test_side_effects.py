"""Tests that fingerprinting has no side effects, and what the trace and the row digests cover."""

import os
import random
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpukit
from tests.support import cells
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    CrashAtBatch,
    PyDataset,
    SimulatedCrash,
    X,
    Y,
    assert_exact_resume,
    compile_model,
    find_start_batch,
    keras,
    requires_keras3,
    run_training,
)
from tpukit.fingerprint import rows, user_code
from tpukit.fingerprint.model_graph import ModelGraph

pytestmark = pytest.mark.keras


@requires_keras3
@pytest.mark.parametrize("seed", [1, None])
def test_a_seed_generator_that_an_initializer_shares_with_training(seed):
    class Noise(keras.layers.Layer):
        def __init__(self, generator):
            super().__init__()
            self.generator = generator

        def call(self, x):
            return x + keras.random.normal(keras.ops.shape(x), seed=self.generator)

    def make_job():
        shared = keras.random.SeedGenerator()
        dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.HeNormal(shared))
        return compile_model(
            keras.Sequential([keras.Input((4,)), Noise(shared), dense])
        ), ARRAY_FIT_KWARGS

    assert (find_start_batch(make_job, seed), find_start_batch(make_job, seed)) == ((0, 0), (1, 1))
    assert seed is None or run_training(make_job, tpukit.SafeCheckpoint("run")) == run_training(
        make_job
    )


def test_a_stateful_loader_trains_as_in_plain_keras():
    def make_job():
        log, shared, x = [], np.random.default_rng(3), X.copy()

        class StatefulLoader(PyDataset):
            count = 0

            def __len__(self):
                return 5

            def __getitem__(self, index):
                self.count += 1
                log.append(index)
                noise = shared.normal() + random.random() + np.random.rand() + len(log) + self.count
                return x[:8] + np.float32(noise / 99), Y[:8]

        return compile_model(), {"x": StatefulLoader(), "shuffle": False}

    assert run_training(make_job, tpukit.SafeCheckpoint()) == run_training(make_job)


def test_a_loader_that_writes_to_its_own_data():
    class InPlaceLoader(PyDataset):
        def __init__(self):
            super().__init__()
            self.x = X.copy()

        def __len__(self):
            return 5

        def __getitem__(self, index):
            batch = self.x[index * 8 : index * 8 + 8]
            batch *= 1.01
            return batch.copy(), Y[:8]

    def make_job():
        return compile_model(), {"x": InPlaceLoader(), "shuffle": False}

    assert run_training(make_job, tpukit.SafeCheckpoint()) == run_training(make_job)


def test_a_schedule_that_counts_calls_and_samples():
    def make_job():
        calls = []

        def get_rate(epoch, rate):
            calls.append(np.random.rand())
            return 0.01 * calls[-1] / len(calls)

        return compile_model(), ARRAY_FIT_KWARGS | {
            "callbacks": [keras.callbacks.LearningRateScheduler(get_rate)]
        }

    assert run_training(make_job, tpukit.SafeCheckpoint()) == run_training(make_job)


@requires_keras3
def test_the_step_is_traced_no_more_often_than_without_tpukit():
    traces = []

    class TraceCounter(keras.layers.Layer):
        def call(self, x, training=None):
            traces.append(training)
            return x

    def make_job():
        traces.clear()
        layers = [keras.Input((4,)), TraceCounter(), keras.layers.Dense(1)]
        return compile_model(keras.Sequential(layers)), ARRAY_FIT_KWARGS | {
            "batch_size": 11,
            "epochs": 2,
        }

    run_training(make_job)
    expected_trace_count = traces.count(True)
    with pytest.raises(SimulatedCrash):
        run_training(make_job, tpukit.SafeCheckpoint(save_freq=1), CrashAtBatch((1, 1)))
    assert traces.count(True) == expected_trace_count
    run_training(make_job, tpukit.SafeCheckpoint())
    assert traces.count(True) == expected_trace_count


def test_a_callback_that_sets_what_the_first_trace_reads():
    class Scale(keras.layers.Layer):
        factor = 1.0

        def call(self, x):
            return x * self.factor

    def make_job():
        scale = Scale()
        set_factor = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: setattr(scale, "factor", 2.0)
        )
        model = keras.Sequential([keras.Input((4,)), scale, keras.layers.Dense(1)])
        return compile_model(model), ARRAY_FIT_KWARGS | {"callbacks": [set_factor]}

    assert_exact_resume(make_job, [(1, 3)])


def create_layer_job(body, **namespace):
    source = f"class CustomLayer(keras.layers.Layer):\n  def call(self, x):\n    {body}"

    def make_job():
        layer = cells.run_cell(source, keras=keras, ops=getattr(keras, "ops", None), **namespace)[
            "CustomLayer"
        ]()
        return compile_model(
            keras.Sequential([keras.Input((4,)), layer, keras.layers.Dense(1)])
        ), ARRAY_FIT_KWARGS

    return make_job


@requires_keras3
def test_the_trace_ignores_a_rewrite_and_covers_environment_variables(monkeypatch):
    assert find_start_batch(create_layer_job("return x * x + 1.5")) == (0, 0)
    assert find_start_batch(
        create_layer_job("square = x * x; unused = x - 1; return square + 3 / 2")
    ) == (
        1,
        1,
    )
    make_environment_job = create_layer_job("return x * float(os.environ['FACTOR'])", os=os)
    for factor, expected_start in ("2", (0, 0)), ("3", (0, 0)), ("2", (1, 1)):
        monkeypatch.setenv("FACTOR", factor)
        assert find_start_batch(make_environment_job) == expected_start


@requires_keras3
def test_the_trace_covers_loops_and_branches():
    for body in (
        "return ops.cond(ops.sum(x) > 0, lambda: x * get_factor(), lambda: x)",
        "return ops.fori_loop(0, 2, lambda _, value: value * get_factor(), x)",
    ):
        for number, expected_start in (2.0, (0, 0)), (3.0, (0, 0)), (2.0, (1, 1)):
            assert (
                find_start_batch(create_layer_job(body, get_factor=np.array(number).item))
                == expected_start
            )


def test_a_library_installed_with_target_is_a_library(working_directory, monkeypatch):
    for directory, name in ("libs", "installed"), ("libs", "local"):
        (working_directory / directory / name).mkdir(parents=True)
        (working_directory / directory / name / "__init__.py").write_text("def get_value(): pass")
    (working_directory / "libs/installed-1.0.dist-info").mkdir()
    (working_directory / "libs/installed-1.0.dist-info/RECORD").write_text(
        "installed/__init__.py,,\n"
    )
    monkeypatch.syspath_prepend(working_directory / "libs")
    assert [
        user_code.is_user_defined(__import__(name).get_value) for name in ("installed", "local")
    ] == [False, True]
    del sys.modules["installed"], sys.modules["local"]


@given(st.data(), st.sampled_from([1, 3, 300]), st.sampled_from(["float64", "uint8", "float32"]))
def test_the_row_digest_ignores_order_and_covers_every_value(data, width, dtype):
    x = np.random.default_rng(0).permutation(20 * width).reshape(20, width).astype(dtype)
    names = [f"row {number}" for number in range(20)]
    order = data.draw(st.permutations(range(20)))

    def hash_rows(*columns):
        return rows._summarize_table(list(columns), lambda strings: None)[1].unordered

    shuffled = hash_rows(np.asfortranarray(x[order]), [names[number] for number in order])
    assert shuffled == hash_rows(x, names)
    is_permuted = not np.array_equal(x[order], x)
    assert (hash_rows(x[order], names) != shuffled) == is_permuted
    changed = x.copy()
    changed[data.draw(st.integers(0, 19)), ::2] *= -1 if dtype != "uint8" else 255
    assert (hash_rows(changed) != hash_rows(x)) == (changed.tobytes() != x.tobytes())


@requires_keras3
def test_every_version_of_keras_gives_a_model_equal_fields():
    """Each environment runs this, so the digest holds across the versions."""
    layers, inputs = keras.layers, keras.Input((4, 4, 3))
    x = layers.RandomShear(0.25)(layers.Dropout(0.1)(layers.LayerNormalization()(inputs)))
    x = layers.GRU(2)(layers.Reshape((4, 12))(layers.GroupNormalization(1)(x)))
    section = ModelGraph(compile_model(keras.Model(inputs, x))).describe()
    fields = {section.labels.get(key, key): value for key, value in section.fallback_fields.items()}
    assert fields["layer 1 (LayerNormalization).axis[0]"] == "-1"
    assert fields["layer 3 (RandomShear).x_factor"] == "0.25"
    assert fields["layers_and_their_wiring"] == "#24aa301813f0"
