# %% MixUp in a loader that uses NumPy's global RNG
import keras
import numpy as np
from keras import layers

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
x = data_rng.normal(size=(96, 6)).astype("float32")
y = np.eye(3, dtype="float32")[x[:, :3].argmax(axis=1)]
ALPHA = 0.4


# %% Data
class MixUpLoader(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 16

    def __getitem__(self, index):
        rows = slice(16 * index, 16 * (index + 1))
        partners = np.random.randint(len(self.x), size=16)
        ratios = np.random.beta(ALPHA, ALPHA, (16, 1)).astype("float32")
        return (
            ratios * self.x[rows] + (1 - ratios) * self.x[partners],
            ratios * self.y[rows] + (1 - ratios) * self.y[partners],
        )

    def on_epoch_end(self):
        permutation = np.random.permutation(len(self.x))
        self.x, self.y = self.x[permutation], self.y[permutation]


# %% Training
model = keras.Sequential([keras.Input((6,)), layers.Dropout(0.1), layers.Dense(3, "softmax")])
model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "categorical_crossentropy", metrics=[])
model.fit(MixUpLoader(x, y), epochs=4, verbose=0, callbacks=[tpukit.SafeCheckpoint(save_freq=8)])
final_weights = model.get_weights()
