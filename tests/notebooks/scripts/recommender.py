# %% Collaborative filtering with early stopping
import keras
import numpy as np
from keras import layers, ops

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
pairs = data_rng.integers(0, 10, (128, 2))
ratings = (pairs.sum(axis=1) % 5 / 4).astype("float32")
TOP_K = 3


# %% Model
class Recommender(keras.Model):
    def __init__(self, id_count):
        super().__init__()
        regularizer = keras.regularizers.L2(1e-3)
        self.users = layers.Embedding(id_count, 4, embeddings_regularizer=regularizer)
        self.items = layers.Embedding(id_count, 4, embeddings_regularizer=regularizer)

    def call(self, inputs):
        return ops.sigmoid(ops.sum(self.users(inputs[:, 0]) * self.items(inputs[:, 1]), axis=1))


# %% Training
model = Recommender(10)
model.compile(keras.optimizers.Adagrad(0.5), "mse")
callbacks = [
    keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
    tpukit.SafeCheckpoint(save_freq="epoch"),
]
model.fit(
    pairs, ratings, batch_size=16, epochs=4, validation_split=0.25, verbose=0, callbacks=callbacks
)
final_weights = model.get_weights()
print(np.argsort(final_weights[1] @ final_weights[0][0])[-TOP_K:])
