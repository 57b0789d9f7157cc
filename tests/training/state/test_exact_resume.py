"""Tests that a resume restores all training state: variables and callback attributes."""

import numpy as np
import pytest

import tpukit
from tests.support.training import (
    ARRAY_FIT_KWARGS,
    IS_JAX_BACKEND,
    IS_LEGACY_KERAS,
    BatchRecorder,
    CrashAtBatch,
    SimulatedCrash,
    X,
    Y,
    assert_exact_resume,
    build_mlp,
    compile_model,
    keras,
    mark_slow_except,
    requires_keras3,
    requires_tf_backend,
    run_training,
)

pytestmark = pytest.mark.keras

Adam = keras.optimizers.Adam
CRASH_POSITIONS = (1, 3), (3, 1)
# The labels are negated, so the validation loss rises as the training loss falls.
VALIDATION_FIT_KWARGS = ARRAY_FIT_KWARGS | {"validation_data": (X, -Y)}


def create_loss_scale_optimizer():
    if IS_LEGACY_KERAS:
        return keras.mixed_precision.LossScaleOptimizer(Adam(), dynamic_growth_steps=4)
    return keras.optimizers.LossScaleOptimizer(Adam(), dynamic_growth_steps=4)


OPTIMIZERS = {
    "schedule": lambda: Adam(keras.optimizers.schedules.CosineDecay(0.1, 20)),
    "ema": lambda: Adam(0.01, use_ema=True, ema_momentum=0.8),
    "loss scaling": create_loss_scale_optimizer,
    "accumulation": lambda: Adam(0.01, gradient_accumulation_steps=4),
}


@pytest.mark.parametrize("name", mark_slow_except(OPTIMIZERS, "ema", "accumulation"))
def test_optimizer_state_resumes_exactly(name):
    if IS_LEGACY_KERAS and name == "accumulation":
        pytest.skip("tf_keras has no gradient accumulation")
    assert_exact_resume(
        lambda: (compile_model(optimizer=OPTIMIZERS[name]()), ARRAY_FIT_KWARGS), CRASH_POSITIONS
    )


class SubclassedModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden_layer, self.output_layer = keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)
        self.dropout = keras.layers.Dropout(0.2)

    def call(self, x, training=False):
        return self.output_layer(self.dropout(self.hidden_layer(x), training=training))


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_unbuilt_subclassed_model_resumes_exactly(run_eagerly):
    assert_exact_resume(
        lambda: (compile_model(SubclassedModel(), run_eagerly=run_eagerly), ARRAY_FIT_KWARGS),
        [(1, 3)],
    )


@pytest.mark.slow
def test_sequential_model_without_input_resumes_exactly():
    def make_job():
        return compile_model(keras.Sequential(build_mlp().layers)), ARRAY_FIT_KWARGS

    assert_exact_resume(make_job, CRASH_POSITIONS)


class TwoOptimizerModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.submodels = [build_mlp(), build_mlp()]
        self.submodel_optimizers = [Adam(0.01), keras.optimizers.SGD(0.01, momentum=0.9)]
        self.loss_tracker = keras.metrics.Mean(name="mean_loss")

    def call(self, x, training=False):
        return sum(submodel(x, training=training) for submodel in self.submodels)

    def train_step(self, data):
        import tensorflow as tf

        for submodel, optimizer in zip(self.submodels, self.submodel_optimizers, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
            weights = submodel.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.loss_tracker.update_state(loss)
        return {"mean_loss": self.loss_tracker.result()}


@requires_tf_backend
def test_custom_train_step_with_two_optimizers_resumes_exactly():
    def make_job():
        model = TwoOptimizerModel()
        model.compile()
        return model, ARRAY_FIT_KWARGS

    assert_exact_resume(make_job, CRASH_POSITIONS)


@pytest.mark.slow
def test_mixed_precision_resumes_exactly():
    def make_job():
        layers = [keras.layers.Dense(units, dtype="mixed_bfloat16") for units in (8, 1)]
        return compile_model(keras.Sequential([keras.Input((4,)), *layers])), ARRAY_FIT_KWARGS

    assert_exact_resume(make_job, [(1, 3)])


@pytest.mark.parametrize("callback_index", mark_slow_except([0, 2, 5], 2))
def test_keras_callbacks_resume_exactly_in_any_order(working_directory, callback_index):
    def train_model(*extra_callbacks, output_directory):
        (working_directory / output_directory).mkdir(exist_ok=True)
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, learning_rate: learning_rate * 0.9),
            keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5),
            keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
            keras.callbacks.CSVLogger(f"{output_directory}/log.csv"),
            keras.callbacks.ModelCheckpoint(
                output_directory + "/{epoch}.weights.h5",
                save_best_only=True,
                save_weights_only=True,
            ),
        ]
        callbacks[callback_index:callback_index] = extra_callbacks
        return run_training(
            lambda: (
                compile_model(),
                VALIDATION_FIT_KWARGS | {"epochs": 30, "callbacks": callbacks},
            )
        )

    expected = train_model(output_directory="baseline")
    assert 4 < len(expected[2]) < 30
    for position in [(1, 2), (3, 4), (4, 0)]:
        with pytest.raises(SimulatedCrash):
            train_model(
                tpukit.SafeCheckpoint("run", save_freq=8),
                CrashAtBatch(position),
                output_directory="resumed",
            )
    for _ in ("resume to completion", "restore the finished run"):
        assert (
            train_model(tpukit.SafeCheckpoint("run", save_freq=8), output_directory="resumed")
            == expected
        )
        assert (working_directory / "resumed/log.csv").read_text() == (
            working_directory / "baseline/log.csv"
        ).read_text()
        assert sorted(path.name for path in working_directory.glob("resumed/*")) == sorted(
            path.name for path in working_directory.glob("baseline/*")
        )


@pytest.mark.slow
def test_csv_logger_in_append_mode_keeps_existing_rows(working_directory):
    def make_job(filename):
        return compile_model(), ARRAY_FIT_KWARGS | {
            "callbacks": [keras.callbacks.CSVLogger(filename, append=True)]
        }

    for filename in ("baseline.csv", "resumed.csv"):
        (working_directory / filename).write_text("epoch,loss\r\n0,9\r\n")
    run_training(lambda: make_job("baseline.csv"))
    with pytest.raises(SimulatedCrash):
        run_training(
            lambda: make_job("resumed.csv"),
            tpukit.SafeCheckpoint("run", save_freq=8),
            CrashAtBatch((2, 2)),
        )
    run_training(lambda: make_job("resumed.csv"), tpukit.SafeCheckpoint("run"))
    assert (working_directory / "resumed.csv").read_bytes() == (
        working_directory / "baseline.csv"
    ).read_bytes()


@requires_keras3
@pytest.mark.slow
def test_swap_ema_weights_resumes_exactly():
    def make_job():
        callbacks = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)]
        return compile_model(optimizer=OPTIMIZERS["ema"]()), VALIDATION_FIT_KWARGS | {
            "callbacks": callbacks
        }

    assert_exact_resume(make_job)


@pytest.mark.slow
def test_callback_with_get_state_and_set_state_resumes_exactly():
    class LossAccumulator(keras.callbacks.Callback):
        total = np.zeros(2)

        def on_train_batch_end(self, batch, logs=None):
            self.total = self.total + np.array([1, logs["loss"]])

        def on_epoch_end(self, epoch, logs=None):
            logs["batches"], logs["total"] = self.total

        def get_state(self):
            return {"total": self.total}

        def set_state(self, state):
            self.total = state["total"]

    assert_exact_resume(
        lambda: (compile_model(), ARRAY_FIT_KWARGS | {"callbacks": [LossAccumulator()]}),
        CRASH_POSITIONS,
    )


@pytest.mark.slow
def test_callback_batch_counter_resumes_without_get_state():
    class Warmup(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.batch_count = 0

        def on_train_batch_begin(self, batch, logs=None):
            self.batch_count += 1
            self.model.optimizer.learning_rate = 0.001 * self.batch_count * np.random.uniform()

    assert_exact_resume(
        lambda: (compile_model(), ARRAY_FIT_KWARGS | {"callbacks": [Warmup()]}), CRASH_POSITIONS
    )


@pytest.mark.slow
def test_run_stopped_mid_epoch_resumes_exactly_and_stays_finished():
    class StopMidEpoch(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = (self.epoch, batch) == (2, 3)

    def make_job():
        return compile_model(), ARRAY_FIT_KWARGS | {"callbacks": [StopMidEpoch()]}

    assert_exact_resume(make_job, [(1, 3)])
    recorder = BatchRecorder()
    assert run_training(make_job, tpukit.SafeCheckpoint("run"), recorder) == run_training(make_job)
    assert recorder.batches == []


def test_adding_epochs_resumes_from_weights_before_ema_finalization():
    def make_job_factory(epochs):
        return lambda: (
            compile_model(optimizer=OPTIMIZERS["ema"]()),
            ARRAY_FIT_KWARGS | {"epochs": epochs},
        )

    two_epoch_result = run_training(make_job_factory(2), tpukit.SafeCheckpoint("run"))
    model = build_mlp()
    tpukit.restore(model, "run")
    assert [weight.tobytes() for weight in model.get_weights()] == two_epoch_result[0]
    assert [checkpoint.step for checkpoint in tpukit.list_checkpoints("run")].count(12) == 1
    recorder = BatchRecorder()
    assert run_training(
        make_job_factory(4), tpukit.SafeCheckpoint("run"), recorder
    ) == run_training(make_job_factory(4))
    assert recorder.batches[0] == (2, 0)


def test_other_callbacks_receive_same_events_as_without_checkpointing():
    def record_events(*extra_callbacks):
        events = []

        def make_recording_hook(hook_name):
            return lambda self, *args, **kwargs: events.append(repr((hook_name, args, kwargs)))

        hook_names = [
            f"on_{scope}_{phase}"
            for scope in ("train", "epoch", "train_batch", "test", "test_batch")
            for phase in ("begin", "end")
        ]
        recorder_class = type(
            "HookRecorder",
            (keras.callbacks.Callback,),
            {hook_name: make_recording_hook(hook_name) for hook_name in hook_names},
        )
        run_training(
            lambda: (compile_model(), VALIDATION_FIT_KWARGS | {"epochs": 2}),
            recorder_class(),
            *extra_callbacks,
            recorder_class(),
        )
        return events

    assert record_events(tpukit.SafeCheckpoint("run", save_freq=2)) == record_events()


def test_model_after_fit_behaves_as_without_checkpointing():
    def train_and_evaluate(*callbacks):
        keras.utils.set_random_seed(0)
        # On JAX, plain Keras can't fit a second time with EMA.
        model = compile_model(optimizer=Adam(0.01, use_ema=not IS_JAX_BACKEND))
        model.fit(
            **VALIDATION_FIT_KWARGS,
            epochs=2,
            verbose=2 if IS_JAX_BACKEND else 1,
            callbacks=list(callbacks),
        )
        model.fit(**ARRAY_FIT_KWARGS, epochs=2, verbose=0)
        model.save("model.keras")
        return model.evaluate(X, Y, verbose=0), model.predict(X, verbose=0).tolist()

    assert train_and_evaluate(tpukit.SafeCheckpoint()) == train_and_evaluate()


@requires_keras3
@requires_tf_backend
def test_state_not_tracked_by_keras_resumes_exactly():
    """Covers the global seed generator and a raw `tf.Variable`."""
    import tensorflow as tf

    class UntrackedStateLayer(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.offset = tf.Variable(0.0, trainable=False)

        def call(self, x, training=False):
            return x + self.offset.assign_add(0.01) + keras.random.normal(()) if training else x

    def make_job():
        layers = [keras.Input((4,)), UntrackedStateLayer(), keras.layers.Dense(1)]
        return compile_model(keras.Sequential(layers), run_eagerly=True), ARRAY_FIT_KWARGS | {
            "epochs": 2
        }

    assert_exact_resume(make_job, [(1, 1)])
