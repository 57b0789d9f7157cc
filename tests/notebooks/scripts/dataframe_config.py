# %% A DataFrame loader that reads a configuration class
import keras
import numpy as np
import pandas as pd
from keras import layers

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)


class CFG:
    features = ("height", "width", "depth")
    batch_size = 16
    epochs = 4
    jitter = 0.05
    threshold = 0.5
    log_path = "history.csv"


table = pd.DataFrame(data_rng.normal(size=(96, 3)), columns=CFG.features)
table["target"] = (table.height > table.width).astype(int)


# %% Data
class TableLoader(keras.utils.PyDataset):
    def __init__(self, frame):
        super().__init__()
        self.frame = frame

    def __len__(self):
        return len(self.frame) // CFG.batch_size

    def __getitem__(self, index):
        rows = self.frame.iloc[index * CFG.batch_size : (index + 1) * CFG.batch_size]
        features = rows[list(CFG.features)].to_numpy()
        return features + np.random.normal(0, CFG.jitter, features.shape), rows.target.to_numpy()

    def on_epoch_end(self):
        self.frame = self.frame.sample(frac=1).reset_index(drop=True)


# %% Training
model = keras.Sequential([keras.Input((3,)), layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.SGD(momentum=0.9), "binary_crossentropy")
callbacks = [
    keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 * 0.7**epoch),
    keras.callbacks.CSVLogger(CFG.log_path),
    tpukit.SafeCheckpoint(save_freq=8),
]
model.fit(TableLoader(table), epochs=CFG.epochs, verbose=0, callbacks=callbacks)
final_weights = model.get_weights()
print(model(np.ones((1, 3))) > CFG.threshold)
