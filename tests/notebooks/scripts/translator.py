# %% An encoder-decoder translator with adapted vocabularies
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
DICTIONARY = {"one": "uno", "two": "dos", "three": "tres", "four": "cuatro"}
sentences = data_rng.choice(list(DICTIONARY), (96, 3)).tolist()
sources = [" ".join(sentence) for sentence in sentences]
targets = [" ".join(["start", *map(DICTIONARY.get, reversed(sentence))]) for sentence in sentences]

# %% Data
source_vectorizer = layers.TextVectorization(output_sequence_length=3)
target_vectorizer = layers.TextVectorization(output_sequence_length=4)
source_vectorizer.adapt(sources)
target_vectorizer.adapt(targets)


def format_pair(source, target):
    tokens = target_vectorizer(target)
    return (source_vectorizer(source), tokens[:, :-1]), tokens[:, 1:]


dataset = (
    tf.data.Dataset.from_tensor_slices((sources, targets)).shuffle(96).batch(16).map(format_pair)
)

# %% Model
source_tokens, target_tokens = (keras.Input((3,), dtype="int32") for _ in range(2))
encoded, decoded = layers.Embedding(8, 4)(source_tokens), layers.Embedding(8, 4)(target_tokens)
context = layers.Attention()([decoded, encoded])
model = keras.Model((source_tokens, target_tokens), layers.Dense(8, "softmax")(decoded + context))
model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy")
model.fit(dataset, epochs=4, verbose=0, callbacks=[tpukit.SafeCheckpoint(save_freq=8)])
final_weights = model.get_weights()

# %% Inference
EXAMPLE = "one two"
print(source_vectorizer([EXAMPLE]))
