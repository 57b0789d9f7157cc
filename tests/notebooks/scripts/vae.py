# %% A variational autoencoder with a sampling layer
import keras
import numpy as np
from keras import layers, ops

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
images = (data_rng.random((96, 16)) > 0.6).astype("float32")
KL_WEIGHT = 0.1


# %% Model
class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, statistics):
        mean, log_variance = ops.split(statistics, 2, axis=-1)
        divergence = ops.mean(ops.square(mean) + ops.exp(log_variance) - log_variance - 1) / 2
        self.add_loss(KL_WEIGHT * divergence)
        noise = keras.random.normal(ops.shape(mean), seed=self.seed_generator)
        return mean + ops.exp(log_variance / 2) * noise


model = keras.Sequential(
    [keras.Input((16,)), layers.Dense(4), Sampling(), layers.Dense(16, "sigmoid")]
)
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")

# %% Training
checkpoint = tpukit.SafeCheckpoint(save_freq=8)
model.fit(images, images, batch_size=16, epochs=4, verbose=0, callbacks=[checkpoint])
final_weights = model.get_weights()
