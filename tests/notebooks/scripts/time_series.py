# %% Forecasting from windows, with adapted normalization
import keras
import numpy as np
from keras import layers

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
series = (10 + np.sin(np.arange(120) / 4) + data_rng.normal(0, 0.1, 120)).astype("float32")[:, None]
WINDOW_SIZE = 5
HORIZON = 1

# %% Data
dataset = keras.utils.timeseries_dataset_from_array(
    series[:100], series[WINDOW_SIZE + HORIZON - 1 :] - 10, WINDOW_SIZE, batch_size=16, shuffle=True
)
normalization = layers.Normalization()
normalization.adapt(series[:100, None])

# %% Training
model = keras.Sequential(
    [keras.Input((WINDOW_SIZE, 1)), normalization, layers.SimpleRNN(3), layers.Dense(1)]
)
model.compile(keras.optimizers.SGD(0.05), "mse", metrics=[])
callbacks = [
    keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1),
    tpukit.SafeCheckpoint(save_freq=8),
]
model.fit(dataset, epochs=4, verbose=0, callbacks=callbacks)
final_weights = model.get_weights()
