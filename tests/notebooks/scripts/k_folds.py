# %% Cross-validation that reloads the best weights of each fold
import keras
import numpy as np
from keras import layers

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
x = data_rng.normal(size=(144, 4)).astype("float32")
y = x[:, :1] - x[:, 1:2] + data_rng.normal(0, 0.5, (144, 1)).astype("float32")
SPLIT_SEED = 1
fold_indices = np.random.default_rng(SPLIT_SEED).permutation(len(x)) % 3

# %% Training
final_weights = []
for fold in range(3):
    is_training = fold_indices != fold
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    weights_path = f"fold{fold}.weights.h5"
    model.fit(
        x[is_training],
        y[is_training],
        batch_size=16,
        epochs=4,
        validation_data=(x[~is_training], y[~is_training]),
        verbose=0,
        callbacks=[
            keras.callbacks.ModelCheckpoint(
                weights_path, save_best_only=True, save_weights_only=True
            ),
            tpukit.SafeCheckpoint(save_freq=8),
        ],
    )
    model.load_weights(weights_path)
    final_weights += model.get_weights()
