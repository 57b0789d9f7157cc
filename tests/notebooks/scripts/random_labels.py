# %% Cross-validation on random labels, with one file for the best weights of every fold
import keras
import numpy as np
from keras import layers

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
x = data_rng.normal(size=(144, 512)).astype("float32")
y = data_rng.integers(2, size=(144, 1)).astype("float32")
WEIGHTS_PATH = "best.weights.h5"


class SaveBest(keras.callbacks.Callback):
    def __init__(self, validation_rows):
        super().__init__()
        self.validation_rows, self.best_loss = validation_rows, np.inf

    def on_epoch_end(self, epoch, logs=None):
        if logs["val_loss"] < self.best_loss:
            self.best_loss = logs["val_loss"]
            self.model.save_weights(WEIGHTS_PATH)
            np.save("predictions.npy", self.model.predict(self.validation_rows, verbose=0))


# %% Training
final_weights, out_of_fold = [], np.zeros_like(y)
for fold in range(3):
    is_validation = np.arange(len(x)) % 3 == fold
    model = keras.Sequential([keras.Input((512,)), layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.3), "binary_crossentropy")
    model.fit(
        x[~is_validation],
        y[~is_validation],
        batch_size=16,
        epochs=4,
        validation_data=(x[is_validation], y[is_validation]),
        verbose=0,
        callbacks=[SaveBest(x[is_validation]), tpukit.SafeCheckpoint(save_freq=8)],
    )
    model.load_weights(WEIGHTS_PATH)
    out_of_fold[is_validation] = model.predict(x[is_validation], verbose=0)
    final_weights += [*model.get_weights(), np.load("predictions.npy")]

# %% A fold that loaded another fold's weights would have memorized its validation rows.
accuracy = np.mean((out_of_fold > 0.5) == y)
assert 0.35 < accuracy < 0.65, accuracy
