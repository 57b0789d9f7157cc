# %% A denoising diffusion model, with an EMA copy outside the trained model
import keras
import numpy as np
from keras import layers, ops

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
points = data_rng.normal(1, 0.3, (96, 4)).astype("float32")
EMA_DECAY = 0.9
SAMPLING_STEP_COUNT = 2


# %% Model
class Diffusion(keras.Model):
    def __init__(self, network):
        super().__init__()
        self.network = network
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, clean):
        angles = keras.random.uniform((len(clean), 1), 0, 1.5, seed=self.seed_generator)
        noise = keras.random.normal(clean.shape, seed=self.seed_generator)
        noisy = ops.cos(angles) * clean + ops.sin(angles) * noise
        return self.network(ops.concatenate([noisy, angles], axis=1)) - noise

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.square(y_pred))


class UpdateEMA(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        for averaged, weight in zip(ema_network.weights, self.model.network.weights, strict=True):
            averaged.assign(EMA_DECAY * averaged + (1 - EMA_DECAY) * weight)


network = keras.Sequential([keras.Input((5,)), layers.Dense(8, "swish"), layers.Dense(4)])
ema_network = keras.models.clone_model(network)
ema_network.set_weights(network.get_weights())

# %% Training
model = Diffusion(network)
model.compile(keras.optimizers.SGD(0.05, momentum=0.9))
callbacks = [UpdateEMA(), tpukit.SafeCheckpoint(save_freq=8)]
model.fit(points, batch_size=16, epochs=4, verbose=0, callbacks=callbacks)
final_weights = model.get_weights() + ema_network.get_weights()

# %% Sampling
samples = data_rng.normal(size=(2, 4))
for angle in np.linspace(1.5, 0, SAMPLING_STEP_COUNT):
    samples = samples - np.sin(angle) * ema_network(np.c_[samples, [angle, angle]])
