# %% Knowledge distillation from a teacher that the loss reads as a global
import keras
import numpy as np
from keras import layers, ops

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
x = data_rng.normal(size=(96, 6)).astype("float32")
y = x[:, :3].argmax(axis=1)
TEMPERATURE = 3
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

# %% Teacher
teacher = keras.Sequential([keras.Input((6,)), layers.Dense(8, "relu"), layers.Dense(3)])
teacher.compile(keras.optimizers.SGD(0.2), cross_entropy)
teacher.fit(
    x, y, callbacks=[tpukit.SafeCheckpoint(save_freq=100)], batch_size=16, epochs=4, verbose=0
)


# %% Student
class Student(keras.Model):
    def __init__(self):
        super().__init__()
        self.classifier = layers.Dense(3)

    def call(self, inputs):
        return self.classifier(inputs)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        soft_targets = ops.softmax(teacher(x) / TEMPERATURE)
        soft_loss = keras.losses.kl_divergence(soft_targets, ops.softmax(y_pred / TEMPERATURE))
        return cross_entropy(y, y_pred) + TEMPERATURE**2 * ops.mean(soft_loss)


student = Student()
student.compile(keras.optimizers.SGD(0.05, momentum=0.9))
student.fit(
    x, y, callbacks=[tpukit.SafeCheckpoint(save_freq="epoch")], batch_size=16, epochs=4, verbose=0
)
final_weights = student.get_weights()
