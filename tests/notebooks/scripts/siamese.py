# %% A Siamese network with a contrastive loss
import keras
import numpy as np
from keras import layers, ops

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
features = data_rng.normal(size=(40, 5)).astype("float32")
pairs = data_rng.integers(0, 40, (96, 2))


def load_pairs(indices):
    left, right = features[indices[:, 0]], features[indices[:, 1]]
    return [left, right], (left[:, :1] * right[:, :1] > 0).astype("float32")


# %% Model
def compute_distance(embeddings):
    squares = ops.square(embeddings[0] - embeddings[1])
    return ops.sqrt(ops.sum(squares, axis=1, keepdims=True) + 1e-6)


def create_contrastive_loss(margin):
    def compute_loss(labels, distances):
        return labels * distances**2 + (1 - labels) * ops.relu(margin - distances) ** 2

    return compute_loss


tower = layers.Dense(3, "tanh", name="embedding")
inputs = [keras.Input((5,)), keras.Input((5,))]
model = keras.Model(inputs, layers.Lambda(compute_distance)([tower(side) for side in inputs]))
model.compile(keras.optimizers.RMSprop(0.01), create_contrastive_loss(1.0))

# %% Training
model.fit(
    *load_pairs(pairs),
    batch_size=16,
    epochs=4,
    validation_data=load_pairs(pairs[:16]),
    verbose=0,
    callbacks=[tpukit.SafeCheckpoint(save_freq=8)],
)
final_weights = model.get_weights()
