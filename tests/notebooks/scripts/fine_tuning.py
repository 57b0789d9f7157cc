# %% Two-phase fine-tuning, with Keras's random layers in a PyDataset
import keras
import numpy as np
from keras import layers

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
images = data_rng.random((96, 4, 4, 1)).astype("float32")
labels = (images.mean(axis=(1, 2)) > 0.5).astype("float32")
augmentations = [layers.RandomFlip("horizontal"), layers.GaussianNoise(0.1)]


# %% Data
class AugmentedImages(keras.utils.PyDataset):
    def __len__(self):
        return len(images) // 16

    def __getitem__(self, index):
        rows = slice(16 * index, 16 * (index + 1))
        batch = images[rows]
        for layer in augmentations:
            batch = layer(batch, training=True)
        return np.asarray(batch), labels[rows]


loader = AugmentedImages()

# %% Phase 1
backbone = keras.Sequential([keras.Input((4, 4, 1)), layers.Conv2D(2, 3), layers.Flatten()])
backbone.set_weights([data_rng.normal(0, 0.3, weight.shape) for weight in backbone.weights])
backbone.trainable = False
model = keras.Sequential([keras.Input((4, 4, 1)), backbone, layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy")
model.fit(loader, epochs=1, verbose=0, callbacks=[tpukit.SafeCheckpoint(save_freq=8)])

# %% Phase 2
backbone.trainable = True
model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "binary_crossentropy")
model.fit(loader, epochs=4, verbose=0, callbacks=[tpukit.SafeCheckpoint(save_freq=8)])
final_weights = model.get_weights()
