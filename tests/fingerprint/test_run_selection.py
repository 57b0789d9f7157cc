"""Tests which run a SafeCheckpoint without arguments selects in typical notebooks."""

import os
import random
import signal

import numpy as np
import pytest

import tpukit
from tests.support.process import call_in_subprocess
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    BatchRecorder,
    CrashAtBatch,
    PyDataset,
    SimulatedCrash,
    X,
    Y,
    build_mlp,
    compile_model,
    get_training_result,
    keras,
    requires_keras3,
    requires_tensorflow,
    reset_process_state,
    run_training,
)
from tpukit.errors import RunMismatchError
from tpukit.fingerprint.process_state import process_state

pytestmark = [pytest.mark.keras, pytest.mark.backend_independent]

Adam = keras.optimizers.Adam


def make_job():
    return compile_model(), ARRAY_FIT_KWARGS


def create_checkpoint(**options):
    return tpukit.SafeCheckpoint(save_freq=1, **options)


class Notebook:
    """Runs cells from the top, as "Run all" does, and records the first batch of each `fit`."""

    def __init__(self, run_cells, seed=1):
        self.run_cells, self.seed = run_cells, seed

    def run(self, crash_fit_index=None, checkpoint=create_checkpoint):
        reset_process_state()
        if self.seed is not None:
            keras.utils.set_random_seed(self.seed)
        self.starts, results = [], []

        def fit(model, **fit_kwargs):
            recorder = BatchRecorder()
            callbacks = [
                recorder,
                CrashAtBatch((1, 2) if len(results) == crash_fit_index else None),
            ]
            callbacks += [checkpoint()] if checkpoint else []
            history = model.fit(**fit_kwargs, epochs=2, verbose=0, callbacks=callbacks)
            self.starts.append(recorder.batches[0] if recorder.batches else "restored")
            results.append(get_training_result(model, history))

        self.run_cells(fit)
        return results

    def crash_and_rerun(self, crash_fit_index, **options):
        with pytest.raises(SimulatedCrash):
            self.run(crash_fit_index, **options)
        return self.run(**options)


def build_sgd_model():
    return compile_model(keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), "sgd")


def train_five_folds(fit):
    for fold in range(5):
        rows = np.arange(len(X)) % 5 != fold
        fit(build_sgd_model(), x=X[rows], y=Y[rows], batch_size=8)


@pytest.mark.parametrize("seed", [1, None])
@pytest.mark.slow
def test_five_folds_with_a_crash_in_the_third(seed):
    notebook = Notebook(train_five_folds, seed)
    results = notebook.crash_and_rerun(2)
    assert notebook.starts == ["restored", "restored", (1, 2), (0, 0), (0, 0)]
    assert seed is None or results == notebook.run(checkpoint=None)


@pytest.mark.slow
def test_folds_from_generators_with_equal_fingerprints():
    def run_cells(fit):
        folds = iter(range(3))

        def generate_batches():
            rows = slice(next(folds), None, 4)
            while True:
                yield X[rows], Y[rows]

        for _ in range(3):
            fit(build_sgd_model(), x=generate_batches(), steps_per_epoch=4)

    notebook = Notebook(run_cells)
    results = notebook.crash_and_rerun(1)
    assert notebook.starts == ["restored", (1, 2), (0, 0)]
    assert results == notebook.run(checkpoint=None)


def make_fine_tuning_cells(make_data):
    def run_cells(fit):
        model, fit_kwargs = build_mlp(), make_data()
        model.layers[0].trainable = False
        fit(compile_model(model), **fit_kwargs)
        model.layers[0].trainable = True
        fit(compile_model(model), **fit_kwargs)

    return run_cells


def make_shuffled_data():
    import tensorflow as tf

    return {"x": tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(44).batch(8), "shuffle": False}


@pytest.mark.parametrize(
    ("seed", "make_data"),
    [
        (None, ARRAY_FIT_KWARGS.copy),
        (1, ARRAY_FIT_KWARGS.copy),
        pytest.param(1, make_shuffled_data, marks=requires_tensorflow),
    ],
)
def test_freeze_fit_unfreeze_fit(seed, make_data):
    notebook = Notebook(make_fine_tuning_cells(make_data), seed)
    results = notebook.crash_and_rerun(1)
    assert notebook.starts == ["restored", (1, 2)]
    assert seed is None or results == notebook.run(checkpoint=None)


def test_one_callback_object_for_two_fits_in_one_directory():
    def run_cells(fit):
        model = build_sgd_model()
        fit(model, **ARRAY_FIT_KWARGS)
        fit(model, **ARRAY_FIT_KWARGS)

    notebook, shared = Notebook(run_cells), create_checkpoint(directory="run")
    results = notebook.crash_and_rerun(1, checkpoint=lambda: shared)
    assert notebook.starts == ["restored", (1, 2)]
    assert results == notebook.run(checkpoint=None)


@pytest.mark.slow
def test_a_hyperparameter_search():
    def run_cells(fit):
        for rate in (0.1, 0.01, 0.001):
            fit(compile_model(build_sgd_model(), keras.optimizers.SGD(rate)), **ARRAY_FIT_KWARGS)

    notebook = Notebook(run_cells, seed=None)
    notebook.crash_and_rerun(1)
    assert notebook.starts == ["restored", (1, 2), (0, 0)]


def build_functional_model(skip=True):
    inputs = keras.Input((4,))
    first = keras.layers.Dense(4)(inputs)
    second = keras.layers.Lambda(lambda x: x * 2)(keras.layers.Dense(4)(first))
    joined = keras.layers.Add()([second, inputs if skip else first])
    return keras.Model(inputs, keras.layers.Dense(1)(joined * 0.5))


@pytest.mark.parametrize(("seed", "expected_start"), [(1, (0, 0)), (None, (2, 1))])
def test_a_model_built_twice_is_another_run_only_if_seeded(seed, expected_start):
    def build_once():
        return compile_model(build_functional_model()), ARRAY_FIT_KWARGS

    def build_twice():
        build_once()
        return build_once()

    with pytest.raises(SimulatedCrash):
        run_training(build_twice, create_checkpoint(), CrashAtBatch((2, 1)), seed=seed)
    recorder = BatchRecorder()
    result = run_training(build_once, create_checkpoint(), recorder, seed=seed)
    assert recorder.batches[0] == expected_start
    assert seed is None or result == run_training(build_once)


def build_attention_model():
    layers, inputs = keras.layers, keras.Input((4,))
    tokens = layers.Reshape((2, 2))(inputs)
    tokens = layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(tokens, tokens))
    tokens = layers.SeparableConv1D(2, 1)(layers.Conv1D(2, 1)(tokens))
    return keras.Model(inputs, layers.Dense(1)(layers.Bidirectional(layers.GRU(2))(tokens)))


@pytest.mark.slow
def test_an_unseeded_model_resumes_once_and_then_starts_a_new_run(read_stderr):
    def run_unseeded(*extra_callbacks):
        return run_training(
            lambda: (compile_model(build_attention_model()), ARRAY_FIT_KWARGS),
            create_checkpoint(),
            *extra_callbacks,
            seed=None,
        )

    with pytest.raises(SimulatedCrash):
        run_unseeded(CrashAtBatch((2, 1)))
    resumed, again = BatchRecorder(), BatchRecorder()
    first = run_unseeded(resumed)
    process_state.close_runs()
    second = run_unseeded(again)
    assert (resumed.batches[0], again.batches[0]) == ((2, 1), (0, 0))
    assert first[0] != second[0]


@pytest.mark.slow
def test_a_finished_seeded_run_is_restored_and_more_epochs_continue_it(read_stderr):
    finished, recorder = run_training(make_job, create_checkpoint()), BatchRecorder()
    assert run_training(make_job, create_checkpoint(), recorder) == finished
    assert (recorder.batches, "already finished" in read_stderr()) == ([], True)

    def make_longer_job():
        return compile_model(), ARRAY_FIT_KWARGS | {"epochs": 6}

    assert run_training(make_longer_job, create_checkpoint(), recorder) == run_training(
        make_longer_job
    )
    assert recorder.batches[0] == (4, 0)
    # A `fit` with fewer epochs never gets the weights of the longer run.
    assert run_training(make_job, create_checkpoint()) == finished


class CrashAtEpochBegin(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        raise SimulatedCrash


def make_file_data(content):
    class FileLoader(PyDataset):
        def __init__(self):
            super().__init__()
            self.paths = [os.path.abspath("data.bin")]

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return X * os.path.getsize(self.paths[index]), Y

    with open("data.bin", "w") as file:
        file.write(content)
    return {"x": FileLoader()}


def make_scheduled_fit_kwargs(decay):
    return ARRAY_FIT_KWARGS | {
        "callbacks": [keras.callbacks.LearningRateScheduler(lambda e, r: r * decay)]
    }


# Jobs by message fragment. Unlike the table in edits.py, they also run on tf_keras.
CHANGES = {
    "learning rate: found 0.1, now 1.1": lambda variant: (
        compile_model(None, Adam(0.1 + variant)),
        ARRAY_FIT_KWARGS,
    ),
    "clipnorm: found 1, now 2": lambda variant: (
        compile_model(None, Adam(clipnorm=1 + variant)),
        ARRAY_FIT_KWARGS,
    ),
    "decay: found 0.9, now 0.8": lambda variant: (
        compile_model(),
        make_scheduled_fit_kwargs(0.9 - variant / 10),
    ),
    "found relu, now tanh": lambda variant: (
        compile_model(build_mlp(["relu", "tanh"][variant])),
        ARRAY_FIT_KWARGS,
    ),
    "their wiring": lambda variant: (
        compile_model(build_functional_model(skip=variant)),
        ARRAY_FIT_KWARGS,
    ),
    "loss: found mse, now huber": lambda variant: (
        compile_model(loss=["mse", "huber"][variant]),
        ARRAY_FIT_KWARGS,
    ),
    "labels: same shape": lambda variant: (
        compile_model(),
        ARRAY_FIT_KWARGS | {"y": np.where(Y[20] == Y, variant, Y)},
    ),
    "the files of the training data": lambda variant: (
        compile_model(),
        make_file_data("ab"[variant]),
    ),
}


def start_run(make_job, seed=None):
    checkpoint = create_checkpoint()
    with pytest.raises(SimulatedCrash):
        run_training(make_job, checkpoint, CrashAtEpochBegin(), seed=seed)
    return checkpoint.run_directory


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_starts_a_new_run_and_reports_the_difference(change, read_stderr):
    first = start_run(lambda: CHANGES[change](0))
    assert start_run(lambda: CHANGES[change](1)) != first
    assert change in read_stderr()
    assert start_run(lambda: CHANGES[change](0)) == first


def test_a_changed_seed_starts_a_new_run(read_stderr):
    assert start_run(make_job, seed=1) == start_run(make_job, seed=1) != start_run(make_job, seed=2)
    assert "seed: found 1, now 2" in read_stderr()


@requires_keras3
def test_a_seed_set_only_in_python_is_compared():
    def make_seeded_job(seed):
        return lambda: random.seed(seed) or make_job()

    assert (
        start_run(make_seeded_job(42))
        == start_run(make_seeded_job(42))
        != start_run(make_seeded_job(43))
    )


def test_a_layer_of_the_model_that_only_the_loader_calls_is_compared():
    def make_variant(scale):
        class Task(keras.Model):
            def __init__(self):
                super().__init__()
                self.rescaling, self.head = keras.layers.Rescaling(scale), keras.layers.Dense(1)

            def call(self, inputs):
                return self.head(inputs)

        def make_task_job():
            model = compile_model(Task())
            model.head.build((None, 4))
            x, y = ARRAY_FIT_KWARGS["x"], ARRAY_FIT_KWARGS["y"]

            class Loader(keras.utils.Sequence):
                def __len__(self):
                    return 6

                def __getitem__(self, index):
                    return np.asarray(rescale(x[index::6])), y[index::6]

            rescale = model.rescaling
            return model, {"x": Loader(), "epochs": 3}

        return make_task_job

    def get_first_batch(scale):
        recorder = BatchRecorder()
        with pytest.raises(SimulatedCrash):  # after a step, so that the run has a trace
            run_training(make_variant(scale), create_checkpoint(), recorder, CrashAtBatch((0, 2)))
        return recorder.batches[0]

    assert list(map(get_first_batch, (2.0, 2.0, 3.0))) == [(0, 0), (0, 2), (0, 0)]


def test_epochs_and_read_only_callbacks_keep_the_run():
    def make_variant(number):
        read_only_callbacks = [keras.callbacks.CSVLogger(f"{number}.csv"), BatchRecorder()][:number]
        return lambda: (
            compile_model(),
            ARRAY_FIT_KWARGS | {"epochs": 3 + number, "callbacks": read_only_callbacks},
        )

    assert start_run(make_variant(0)) == start_run(make_variant(2))


@requires_tensorflow
def test_a_pipeline_fingerprint_depends_on_file_contents_and_not_their_order(working_directory):
    import tensorflow as tf

    def make_file_job(content):
        for name in "abcd":
            (working_directory / f"{name}.txt").write_text(name + content)
        names = [str(path) for path in working_directory.glob("*.txt")]
        random.SystemRandom().shuffle(names)  # as image_dataset_from_directory does
        lookup = keras.layers.StringLookup(vocabulary=list("abcdefgh"))

        def load_file(name):
            index = lookup(tf.strings.substr(tf.io.read_file(name), 0, 1))
            return tf.fill([4], tf.cast(index, tf.float32)), [0.0]

        files = tf.data.Dataset.from_tensor_slices(names).shuffle(4, random.getrandbits(20))
        return compile_model(), {"x": files.map(load_file).batch(2), "shuffle": False}

    assert (
        start_run(lambda: make_file_job("1"))
        == start_run(lambda: make_file_job("1"))
        != start_run(lambda: make_file_job("2"))
    )


def test_a_directory_that_holds_another_run_is_not_modified(working_directory):
    def make_other_job():
        return compile_model(None, keras.optimizers.Adam(0.001)), ARRAY_FIT_KWARGS

    with pytest.raises(SimulatedCrash):
        run_training(make_job, create_checkpoint(directory="run"), CrashAtBatch((1, 1)))
    before = sorted(working_directory.glob("run/*/*"))
    with pytest.raises(RunMismatchError, match=r"learning rate: found 0\.01, now 0\.001"):
        run_training(make_other_job, create_checkpoint(directory="run"))
    assert sorted(working_directory.glob("run/*/*")) == before
    run_training(make_other_job, create_checkpoint(directory="run", resume=False))
    assert set(before) < set(working_directory.glob("run/*/*"))
    recorder = BatchRecorder()
    run_training(make_job, create_checkpoint(directory="run"), recorder)
    assert recorder.batches[0] == (1, 1)


@requires_tensorflow
def test_resume_is_exact_when_the_rerun_omits_a_dataset_preview():
    def make_previewed_job(preview_count):
        data = make_shuffled_data()
        for _ in range(preview_count):
            next(iter(data["x"]))
        return compile_model(), data

    with pytest.raises(SimulatedCrash):
        run_training(lambda: make_previewed_job(3), create_checkpoint(), CrashAtBatch((1, 2)))
    assert run_training(lambda: make_previewed_job(0), create_checkpoint()) == run_training(
        lambda: make_previewed_job(3)
    )


def test_after_ctrl_c_the_model_works_and_the_same_cell_resumes():
    expected = run_training(lambda: (compile_model(), make_scheduled_fit_kwargs(0.9)))
    keras.utils.set_random_seed(1)
    model = compile_model()
    ctrl_c = CrashAtBatch((2, 2), lambda: signal.raise_signal(signal.SIGINT))

    def run_cell(*extra_callbacks):
        callbacks = [
            *make_scheduled_fit_kwargs(0.9)["callbacks"],
            tpukit.SafeCheckpoint(),
            *extra_callbacks,
        ]
        return get_training_result(
            model, model.fit(**ARRAY_FIT_KWARGS, epochs=4, verbose=0, callbacks=callbacks)
        )

    with pytest.raises(KeyboardInterrupt):
        run_cell(ctrl_c)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert np.isfinite(model.predict(X, verbose=0)).all()
    recorder = BatchRecorder()
    assert run_cell(recorder) == expected
    assert recorder.batches[0] == (2, 3)
    run_cell(recorder := BatchRecorder())  # after a finished run, `fit` trains further, as in Keras
    assert recorder.batches[0] == (0, 0)


def train_two_unseeded_folds(exit_type):
    for fold in range(2):
        recorder = BatchRecorder()
        build_sgd_model().fit(
            X[fold::2], Y[fold::2], verbose=0, callbacks=[create_checkpoint(), recorder]
        )
        print(len(recorder.batches), end=" ", flush=True)
    if exit_type == "killed":
        signal.raise_signal(signal.SIGKILL)
    assert exit_type == "clean"


def test_finished_unseeded_runs_are_restored_until_their_process_exits_cleanly():
    exit_types = [("killed", -signal.SIGKILL), ("exception", 1), ("clean", 0), ("clean", 0)]
    outputs = [
        call_in_subprocess(train_two_unseeded_folds, exit_type, expected_exit_code=code)[0]
        for exit_type, code in exit_types
    ]
    assert outputs == ["1 1 ", "0 0 ", "0 0 ", "1 1 "]


def test_an_ensemble_whose_script_skips_the_members_that_are_done():
    def train_members(members, *extra_callbacks):
        reset_process_state()
        for member in members:
            callbacks = [
                create_checkpoint(directory=f"member {member}"),
                *(extra_callbacks if member else []),
            ]
            build_sgd_model().fit(**ARRAY_FIT_KWARGS, epochs=2, verbose=0, callbacks=callbacks)

    with pytest.raises(SimulatedCrash):
        train_members([0, 1], CrashAtBatch((1, 2)))
    train_members([1], recorder := BatchRecorder())
    assert recorder.batches[0] == (1, 2)
