# %% Masked token prediction from an infinite generator
import keras
import numpy as np
from keras import layers

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
tokens = data_rng.integers(1, 10, (200, 5))
MASK_TOKEN = 0
MASK_RATE = 0.25


# %% Data
def generate_batches(rows):
    while True:
        batch = rows[np.random.choice(len(rows), 16)]
        is_masked = np.random.random(batch.shape) < MASK_RATE
        yield np.where(is_masked, MASK_TOKEN, batch), batch, is_masked.astype("float32")


# %% Training
model = keras.Sequential(
    [keras.Input((5,), dtype="int32"), layers.Embedding(10, 4), layers.Dense(10, "softmax")]
)
model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy")
checkpoint = tpukit.SafeCheckpoint(save_freq=8)
model.fit(generate_batches(tokens), steps_per_epoch=6, epochs=4, verbose=0, callbacks=[checkpoint])
final_weights = model.get_weights()
