# %% Structured data with an adapted FeatureSpace
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
columns = {
    "age": data_rng.uniform(18, 80, 96).astype("float32"),
    "plan": data_rng.choice(["free", "basic", "team"], 96),
}
labels = (columns["age"] > 50).astype("float32")

# %% Preprocessing
raw_dataset = tf.data.Dataset.from_tensor_slices((columns, labels)).batch(16)
FeatureSpace = keras.utils.FeatureSpace
feature_space = FeatureSpace(
    {"age": FeatureSpace.float_discretized(num_bins=4), "plan": "string_categorical"}
)
feature_space.adapt(raw_dataset.map(lambda features, label: features))
dataset = raw_dataset.map(lambda features, label: (feature_space(features), label)).prefetch(1)

# %% Model
model = keras.Sequential([layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "binary_crossentropy")
model.fit(dataset, epochs=4, verbose=0, callbacks=[tpukit.SafeCheckpoint(save_freq=8)])
final_weights = model.get_weights()
