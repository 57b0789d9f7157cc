"""The jobs that wrote the unfinished samples in tests/fixtures, using only the public API.

To add a sample of a new format, run this in an empty directory with `KERAS_BACKEND=jax`:

    python tests/checkpoint/format/sample_jobs.py

A stored run matches only the code that wrote it, so don't edit what these jobs compute.
"""

import contextlib

import keras
import numpy as np

import tpukit

FEATURES = np.linspace(-1, 1, 32 * 512, dtype="float32").reshape(32, 512)


class NoisyDataset(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)
        self.order = np.arange(32)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        x = FEATURES[self.order[index * 8 : index * 8 + 8]]
        return x + self.rng.normal(size=x.shape).astype("float32"), x[:, :1]

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


class DecayLearningRate(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.epoch_count = 0

    def on_epoch_end(self, epoch, logs=None):
        self.epoch_count += 1
        self.model.optimizer.learning_rate = 0.01 / (1 + self.epoch_count)


class SampleCrashError(BaseException):
    pass


def crash_in_third_epoch():
    steps = iter(range(100))

    def count_step(batch, logs):
        if next(steps) == 10:
            raise SampleCrashError

    return keras.callbacks.LambdaCallback(on_train_batch_begin=count_step)


def run_fit(*callbacks):
    """Trains a head on 1 MiB of frozen weights, and returns the model and its History."""
    keras.utils.set_random_seed(0)
    frozen = keras.layers.Dense(512, kernel_initializer=keras.initializers.Constant(1 / 512))
    frozen.trainable = False
    # Nothing is sampled by Keras, whose random values differ between its versions.
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(1 / 1024))
    model = keras.Sequential([keras.Input((512,)), frozen, head])
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])
    early_stopping = keras.callbacks.EarlyStopping("loss", patience=9)
    callbacks = [DecayLearningRate(), early_stopping, *callbacks]
    history = model.fit(NoisyDataset(), epochs=4, shuffle=False, verbose=0, callbacks=callbacks)
    return model, history


def create_checkpoint_callback():
    return tpukit.SafeCheckpoint("fit", save_freq=5, keep=1)


def run_loop(last_step):
    """Runs or resumes a custom loop up to `last_step`, and returns its first step and its state."""
    initial_state = {"weights": np.ones(3), "moments": (np.float32(0.5), [1, None]), "rate": 0.1}
    with tpukit.Checkpointer("loop", keep=1) as checkpointer:
        saved_step, state = checkpointer.restore() or (0, initial_state)
        for step in range(saved_step + 1, last_step + 1):
            state["weights"] = state["weights"] * step + state["rate"]
            checkpointer.save(step, state)
    return saved_step + 1, state


def write_samples():
    with contextlib.suppress(SampleCrashError):
        run_fit(create_checkpoint_callback(), crash_in_third_epoch())
    run_loop(last_step=3)


if __name__ == "__main__":
    write_samples()
