"""Notebooks, and edits to them with their recorded outcomes.

A notebook runs with the globals `keras` and `SEED`, which is `None` in an unseeded run.
"""

from typing import NamedTuple


class Edit(NamedTuple):
    """Replaces `old` with `new`. `fragment` is in the mismatch message, or None if it resumes."""

    old: str
    new: str
    fragment: str | None = None


PREAMBLE = """
import argparse, random, types
import numpy as np
X = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")
Y = (np.arange(48) % 3 == 0).astype("float32")
FOLD = np.arange(48) % 6 != 0
callbacks, fit_kwargs = [], {}
"""
LINEAR_MODEL = """
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
"""

ARRAYS = """
class CFG:
    power = 2.0
    notes = "first try"
settings = {"gain": 1.0, "author": "me"}
scales = [1.0, 2.0]
args = argparse.Namespace(shift=0.5, epochs=4)
def get_minimum():
    return -3.0
class Block(keras.layers.Layer):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope
    def build(self, shape):
        self.w = self.add_weight(shape=(4, 4), initializer="glorot_uniform")
    def call(self, x):
        hidden = x @ self.w * settings["gain"] * scales[1] + args.shift
        return keras.ops.maximum(keras.ops.tanh(hidden) * self.slope, get_minimum())
def compute_distance(a, b, config):
    return keras.ops.mean(keras.ops.abs(a - b[:, 0]) ** config.power)
def compute_loss(a, b):
    return compute_distance(a, b, CFG)
FACTORS, LOG = [1.0, 0.9, 0.8, 0.7], []
def get_rate(epoch, rate):
    LOG.append(epoch)
    return rate * FACTORS[epoch]
class Warmup(keras.callbacks.Callback):
    def __init__(self, steps, log_path):
        super().__init__()
        self.steps, self.log_path, self.step_count = steps, log_path, 0
    def on_train_batch_begin(self, batch, logs=None):
        self.step_count += 1
        if self.step_count <= self.steps:
            self.model.optimizer.learning_rate.assign(self.model.optimizer.learning_rate * 1.1)
backbone = keras.layers.Dense(4, "relu")
model = keras.Sequential(
    [keras.Input((4,)), backbone, Block(1.5), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
)
backbone.kernel.assign(np.random.default_rng(7).normal(size=(4, 4)))
optimizer = keras.optimizers.AdamW(0.001, weight_decay=0.5)
model.compile(optimizer, compute_loss, metrics=["mae"])
callbacks = [
    keras.callbacks.LearningRateScheduler(get_rate),
    keras.callbacks.EarlyStopping("loss", patience=3),
    Warmup(10, "logs/monday"),
]
fit_kwargs = dict(x=X[FOLD], y=Y[FOLD], batch_size=8)
"""
ARRAY_EDITS = {
    "none": Edit("", ""),
    "a print in a layer": Edit(
        "        hidden =", "        print('in', x.shape)\n        hidden ="
    ),
    "a comment": Edit("    def call(self, x):", "    def call(self, x):\n        'Doc.'  # note"),
    "a renamed variable": Edit("hidden", "projected"),
    "a renamed layer class": Edit("Block", "Mixer"),
    "a renamed attribute": Edit("self.slope", "self.steepness"),
    "a renamed helper": Edit("compute_distance", "compute_error"),
    "a renamed callback": Edit("Warmup", "Ramp"),
    "a layer's name": Edit('Dense(4, "relu")', 'Dense(4, "relu", name="backbone")'),
    "get_config": Edit(
        "    def call(", "    def get_config(self): return {'slope': 1}\n    def call("
    ),
    "a metric": Edit('["mae"]', '["mse", "mae", keras.metrics.RootMeanSquaredError()]'),
    "more patience": Edit("patience=3", "patience=9"),
    "no early stopping": Edit('    keras.callbacks.EarlyStopping("loss", patience=3),\n', ""),
    "a read-only callback": Edit(
        "callbacks = [\n", "callbacks = [keras.callbacks.CSVLogger('log.csv'),\n"
    ),
    "a print in a schedule": Edit("    LOG.append", "    print(f'{epoch}')\n    LOG.append"),
    "an entry in a class": Edit("first try", "second try"),
    "an entry in a dict": Edit('"author": "me"', '"author": "you", "debug": True'),
    "an entry in a namespace": Edit("epochs=4", "epochs=40"),
    "a log's path": Edit("logs/monday", "logs/tuesday"),
    "a setting in a class": Edit("power = 2.0", "power = 1.0", "CFG.power: found 2.0, now 1.0"),
    "a setting in a dict": Edit(
        '"gain": 1.0', '"gain": 3.0', "settings['gain']: found 1.0, now 3.0"
    ),
    "a setting in a list": Edit("[1.0, 2.0]", "[2.0, 1.0]", "scales[1]: found 2.0, now 1.0"),
    "a setting in a namespace": Edit("shift=0.5", "shift=0.7", "args.shift: found 0.5, now 0.7"),
    "a setting in a helper": Edit("-3.0", "-0.3", "the code of get_minimum"),
    "a layer's argument": Edit(
        "Block(1.5)", "Block(2.5)", "layer 2 (Block).slope: found 1.5, now 2.5"
    ),
    "a layer's body": Edit("ops.tanh", "ops.sin", "the code of Block.call"),
    "a layer's initializer": Edit("glorot_uniform", "he_normal", "starting weights"),
    "an initializer": Edit(
        "Dense(1)]", "Dense(1, kernel_initializer='he_normal')]", "starting weights"
    ),
    "dropout": Edit("Dropout(0.1)", "Dropout(0.5)", "layer 3 (Dropout).rate: found 0.1, now 0.5"),
    "an activation": Edit('"relu"', '"gelu"', "activation: found relu, now gelu"),
    "a regularizer": Edit('"relu"', '"relu", kernel_regularizer="l2"', "found None, now L2"),
    "another layer": Edit(
        "Block(1.5),", "Block(1.5), keras.layers.ReLU(),", "layers and their wiring"
    ),
    "a frozen layer": Edit("optimizer =", "backbone.trainable = False\noptimizer =", "trainable"),
    "the learning rate": Edit("AdamW(0.001", "AdamW(0.01", "learning rate: found 0.001, now 0.01"),
    "clipping": Edit("weight_decay=0.5", "weight_decay=0.5, clipnorm=1.0", "clipnorm"),
    "a decay exclusion": Edit(
        "model.compile",
        "optimizer.exclude_from_weight_decay(var_names=['bias'])\nmodel.compile",
        "weight decay exclusions",
    ),
    "the loss": Edit(
        "(optimizer, compute_loss,", "(optimizer, 'huber',", "loss: found your own, now huber"
    ),
    "a later epoch's factor": Edit("0.9, 0.8", "0.9, 0.6", "FACTORS[2]: found 0.8, now 0.6"),
    "a callback's setting": Edit("Warmup(10", "Warmup(15", "Warmup.steps: found 10, now 15"),
    "ReduceLROnPlateau": Edit(
        "callbacks = [\n",
        "callbacks = [keras.callbacks.ReduceLROnPlateau('loss', patience=1, min_delta=9),\n",
        "now ReduceLROnPlateau",
    ),
    "restore_best_weights": Edit(
        "patience=3", "patience=3, min_delta=9, restore_best_weights=True", "best weights"
    ),
    "loaded weights": Edit("default_rng(7)", "default_rng(8)", "starting weights"),
    "no loaded weights": Edit("backbone.kernel.assign(", "(", "starting weights"),
    "flipped labels": Edit("y=Y[FOLD]", "y=1 - Y[FOLD]", "labels: same shape, other values"),
    "permuted labels": Edit("y=Y[FOLD]", "y=np.roll(Y[FOLD], 1)", "share a row"),
    "another fold": Edit("% 6 != 0", "% 6 != 1", "inputs: same shape, other values"),
    "the batch size": Edit("batch_size=8", "batch_size=4", "batch size: found 8, now 4"),
    "sample weights": Edit("batch_size=8", "batch_size=8, sample_weight=Y[FOLD]", "sample weights"),
    "class weights": Edit(
        "batch_size=8", "batch_size=8, class_weight={0: 1, 1: 2}", "class weights"
    ),
}

TF_DATA = (
    """
import tensorflow as tf
class CFG:
    noise = 0.1
    output_directory = "out"
table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 1], [0.0, 1.0]), 0.0)
def augment_row(row, label):
    noisy = row + tf.random.normal([4], stddev=CFG.noise)
    return noisy, table.lookup(tf.cast(label, tf.int32))
data = tf.data.Dataset.from_tensor_slices((X[FOLD], Y[FOLD])).shuffle(40).map(augment_row).batch(8)
fit_kwargs = dict(x=data)
"""
    + LINEAR_MODEL
)
TF_DATA_EDITS = {
    "none": Edit("", ""),
    "a prefetch": Edit(".batch(8)", ".batch(8).prefetch(2)"),
    "parallel calls": Edit(
        "map(augment_row)", "map(augment_row, num_parallel_calls=tf.data.AUTOTUNE)"
    ),
    "a cache": Edit(".shuffle", ".cache().shuffle"),
    "a print": Edit("    noisy =", "    print(row)\n    noisy ="),
    "renames": Edit("noisy", "perturbed"),
    "an entry in a class": Edit('"out"', '"results"'),
    "the noise scale": Edit("noise = 0.1", "noise = 0.2", "CFG.noise: found 0.1, now 0.2"),
    "the augmentation": Edit(
        "random.normal([4], stddev", "random.uniform([4], maxval", "code of augment_row"
    ),
    "a table": Edit("[0.0, 1.0]", "[1.0, 0.0]", "a captured value"),
    "the buffer size": Edit("shuffle(40)", "shuffle(4)", "Shuffle, buffer size: found 40, now 4"),
    "a cached shuffle": Edit(".map", ".cache().map", "stages"),
    "the batch size": Edit("batch(8)", "batch(4)", "batch size: found 8, now 4"),
    "permuted labels": Edit("Y[FOLD]", "np.roll(Y[FOLD], 1)", "training data"),
    "another fold": Edit("% 6 != 0", "% 6 != 1", "same shape, other values"),
}

DATAFRAME = (
    """
import pandas as pd
config = types.SimpleNamespace(noise=0.1, flip_probability=0.01, size=8, title="a")
frame = pd.DataFrame(X, columns=list("abcd")).assign(species=np.where(Y, "cat", "dog"))
LABEL_IDS = {"cat": 0.0, "dog": 1.0}
class Rows(keras.utils.PyDataset):
    def __init__(self, frame, config):
        super().__init__()
        self.frame, self.config, self.cache = frame, config, {}
        self.order, self.rng = np.random.permutation(len(frame)), np.random.default_rng(SEED)
    def __len__(self):
        return len(self.frame) // self.config.size
    def add_noise(self, x):
        if random.random() < self.config.flip_probability:
            x = x[::-1]
        return x + self.rng.normal(0, self.config.noise, x.shape)
    def __getitem__(self, index):
        size = self.config.size
        rows = self.frame.iloc[self.order[index * size : index * size + size]]
        self.cache[index] = len(rows)
        labels = np.array([LABEL_IDS[name] for name in rows["species"]], "float32")
        return self.add_noise(rows[list("abcd")].to_numpy()).astype("float32"), labels
    def on_epoch_end(self):
        np.random.shuffle(self.order)
fit_kwargs = dict(x=Rows(frame[FOLD], config))
"""
    + LINEAR_MODEL
)
DATAFRAME_EDITS = {
    "none": Edit("", ""),
    "a print": Edit("        size =", "        print('batch', index)\n        size ="),
    "a renamed class": Edit("Rows", "Batches"),
    "a renamed method": Edit("add_noise", "augment_rows"),
    "a renamed attribute": Edit("self.order", "self.indexes"),
    "a method for plots": Edit(
        "    def add_noise",
        "    def get_column(self): return self.frame.a\n    def add_noise",
    ),
    "an entry in a config": Edit('title="a"', 'title="b", epochs=3'),
    "a reshuffle": Edit(
        "frame[FOLD]",
        "frame[FOLD].sample(frac=1, random_state=np.random.PCG64())",
        "training data.frame",
    ),
    "the noise scale": Edit("noise=0.1", "noise=0.3", "config.noise: found 0.1, now 0.3"),
    "a small probability": Edit(
        "flip_probability=0.01", "flip_probability=0.02", "found 0.01, now 0.02"
    ),
    "a rare augmentation": Edit("x = x[::-1]", "x = x[:, ::-1]", "the code of Rows.add_noise"),
    "the augmentation": Edit("x + self.rng", "x - self.rng", "the code of Rows.add_noise"),
    "the label ids": Edit('0.0, "dog": 1.0', '1.0, "dog": 0.0', "LABEL_IDS"),
    "permuted labels": Edit("frame = pd", "Y[[20, 21]] = Y[[21, 20]]\nframe = pd", "share a row"),
    "another fold": Edit("% 6 != 0", "% 6 != 1", "same shape, other values"),
    "no more shuffling": Edit(
        "np.random.shuffle(self.order)", "pass", "the code of Rows.on_epoch_end"
    ),
}

SLICES = (
    """
class Slices(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y
    def __len__(self):
        return 5
    def __getitem__(self, i):
        return self.x[i * 8 : i * 8 + 8], self.y[i * 8 : i * 8 + 8]
fit_kwargs = dict(x=Slices(X[FOLD], Y[FOLD]))
"""
    + LINEAR_MODEL
)
SLICES_EDITS = {
    "a rewrite": Edit("i * 8 : i * 8 + 8", "8 * i : 8 * (i + 1)", "the code of Slices.__getitem__"),
    # Keras shuffles the batches in another order when it has workers.
    "workers": Edit("super().__init__()", "super().__init__(workers=2)", "workers"),
    "two labels in the middle": Edit(
        "fit_kwargs = dict",
        "Y[[20, 21]] = Y[[21, 20]]\nfit_kwargs = dict",
        "share a row",
    ),
    "a sign": Edit("return self.x", "return -self.x", "the code of Slices.__getitem__"),
    "fewer batches": Edit("return 5", "return 4", "the code of Slices.__len__"),
}

GENERATOR = (
    """
SETTINGS = {"noise": 0.1, "name": "a"}
def generate_batches(x, y, size):
    while True:
        indices = np.random.choice(len(x), size)
        yield x[indices] + np.float32(SETTINGS["noise"]), y[indices]
fit_kwargs = dict(x=generate_batches(X[FOLD], Y[FOLD], 8), steps_per_epoch=5)
"""
    + LINEAR_MODEL
)
GENERATOR_EDITS = {
    "none": Edit("", ""),
    "a print": Edit("        yield", "        print(f'{size} rows')\n        yield"),
    "renames": Edit("indices", "rows"),
    "an entry in a dict": Edit('"name": "a"', '"name": "b"'),
    "a setting": Edit('"noise": 0.1', '"noise": 0.2', "SETTINGS['noise']: found 0.1, now 0.2"),
    "the function body": Edit("x[indices] +", "x[indices] *", "the code of generate_batches"),
    "an argument": Edit("Y[FOLD], 8", "Y[FOLD], 4", "size: found 8, now 4"),
    "permuted labels": Edit("Y[FOLD]", "np.roll(Y[FOLD], 1)", "share a row"),
    "another fold": Edit("% 6 != 0", "% 6 != 1", "same shape, other values"),
}

GRAIN = (
    """
import grain
SCALE = 2.0
def scale_pair(pair):
    return pair[0] * np.float32(SCALE), pair[1]
class Jitter(grain.transforms.RandomMap):
    def random_map(self, pair, rng):
        return pair[0] + np.float32(rng.normal() * 0.1), pair[1]
data = grain.MapDataset.source(list(zip(X[FOLD], Y[FOLD]))).shuffle(seed=4)
fit_kwargs = dict(x=data.map(scale_pair).random_map(Jitter(), seed=1).batch(8))
"""
    + LINEAR_MODEL
)
GRAIN_EDITS = {
    "none": Edit("", ""),
    "a prefetch": Edit(".batch(8)", ".batch(8).to_iter_dataset(grain.ReadOptions(2, 2))"),
    "a print": Edit("    return pair[0] * np", "    print(end='')\n    return pair[0] * np"),
    "renames": Edit("Jitter", "Noise"),
    "a setting": Edit("SCALE = 2.0", "SCALE = 3.0", "SCALE: found 2.0, now 3.0"),
    "the augmentation": Edit("rng.normal()", "rng.uniform()", "the code of Jitter.random_map"),
    "no augmentation": Edit(".random_map(Jitter(), seed=1)", "", "training data"),
    "the shuffle's seed": Edit("seed=4", "seed=5", "seed: found 4, now 5"),
    "the batch size": Edit("batch(8)", "batch(4)", "size: found 8, now 4"),
    "permuted labels": Edit("Y[FOLD]", "np.roll(Y[FOLD], 1)", "same shape, other values"),
    "another fold": Edit("% 6 != 0", "% 6 != 1", "same shape, other values"),
}

NOTEBOOKS = {
    "arrays": (PREAMBLE + ARRAYS, ARRAY_EDITS),
    "tf.data": (PREAMBLE + TF_DATA, TF_DATA_EDITS),
    "a DataFrame": (PREAMBLE + DATAFRAME, DATAFRAME_EDITS),
    "slices": (PREAMBLE + SLICES, SLICES_EDITS),
    "a generator": (PREAMBLE + GENERATOR, GENERATOR_EDITS),
    "Grain": (PREAMBLE + GRAIN, GRAIN_EDITS),
}
# These change no weight in four epochs of plain Keras, but start a new run.
FALSE_MISMATCHES = {
    ("a DataFrame", "a small probability"),
    ("a DataFrame", "a rare augmentation"),
    ("slices", "a rewrite"),
}
# These start a new run. They change the weights on JAX, but not on TensorFlow.
BACKEND_DEPENDENT_MISMATCHES = {("slices", "workers")}
# Only a seeded run compares the order of rows and of batches.
RESUMED_IF_UNSEEDED = {("a DataFrame", "a reshuffle"), ("slices", "workers")}
# After these, plain runs differ from each other, so plain Keras can't be their oracle.
NONDETERMINISTIC_EDITS = {("tf.data", "parallel calls")}
# The loss passes on all of `CFG`, so only the trace shows that an entry is unused.
MISMATCHES_WITHOUT_TRACE = {("arrays", "an entry in a class")}
# Bytecode is not normalized, and a subscripted global is then traversed in full.
MISMATCHES_WITHOUT_SOURCE = {
    ("a DataFrame", "a print"),
    ("a generator", "a print"),
    ("a generator", "an entry in a dict"),
}
