# %% A callback that gives its loader harder rows after each epoch
import keras
import numpy as np
from keras import layers

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
x = data_rng.normal(size=(160, 4)).astype("float32")
x = x[np.argsort(-np.abs(x[:, 0]))]
y = (x[:, :1] > 0).astype("float32")


# %% Data
class PoolLoader(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.pool_size = 32
        self.rng = np.random.default_rng(1)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.rng.integers(self.pool_size, size=16)
        return x[rows], y[rows]


class Curriculum(keras.callbacks.Callback):
    def __init__(self, loader):
        super().__init__()
        self.loader = loader

    def on_epoch_end(self, epoch, logs=None):
        self.loader.pool_size += 24
        print("Pool size:", self.loader.pool_size)


# %% Training
loader = PoolLoader()
model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "binary_crossentropy")
callbacks = [Curriculum(loader), tpukit.SafeCheckpoint(save_freq=8)]
model.fit(loader, epochs=4, verbose=0, callbacks=callbacks)
final_weights = model.get_weights()
