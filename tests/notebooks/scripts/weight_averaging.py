# %% Stochastic weight averaging with a cosine schedule
import keras
import numpy as np
from keras import layers

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
x = data_rng.normal(size=(96, 4)).astype("float32")
y = np.sin(x[:, :1])


# %% Callback
class WeightAveraging(keras.callbacks.Callback):
    """Averages the weights at the end of each epoch from `start_epoch`."""

    def __init__(self, start_epoch):
        super().__init__()
        self.start_epoch = start_epoch
        self.snapshots = []

    def on_epoch_end(self, epoch, logs=None):
        if epoch >= self.start_epoch:
            self.snapshots.append(self.model.get_weights())

    def on_train_end(self, logs=None):
        self.model.set_weights(
            [np.mean(arrays, axis=0) for arrays in zip(*self.snapshots, strict=True)]
        )


# %% Training
model = keras.Sequential([keras.Input((4,)), layers.BatchNormalization(), layers.Dense(1)])
model.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 24)), "mse")
callbacks = [WeightAveraging(start_epoch=1), tpukit.SafeCheckpoint(save_freq="epoch")]
model.fit(x, y, batch_size=16, epochs=4, verbose=0, callbacks=callbacks)
final_weights = model.get_weights()
