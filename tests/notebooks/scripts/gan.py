# %% A GAN with two optimizers and a stateless train step
import jax
import keras
import numpy as np
from keras import layers, ops

import tpukit

keras.utils.set_random_seed(7)
data_rng = np.random.default_rng(0)
points = data_rng.normal(2, 0.5, (96, 2)).astype("float32")
REAL_LABEL = 0.9
PREVIEW_COUNT = 4


# %% Model
def compute_cross_entropy(label, logits):
    return ops.mean(ops.softplus(logits) - label * logits)


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
        self.discriminator = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
        self.seed_generator = keras.random.SeedGenerator()
        self.generator_optimizer = keras.optimizers.SGD(0.05, momentum=0.5)
        self.discriminator_optimizer = keras.optimizers.SGD(0.02, momentum=0.5)
        self.generator_optimizer.build(self.generator.trainable_variables)
        self.discriminator_optimizer.build(self.discriminator.trainable_variables)
        self.optimizer_state = [
            *self.generator_optimizer.variables,
            *self.discriminator_optimizer.variables,
        ]
        self.built = True

    def call(self, noise):
        return self.generator(noise)

    def update_network(self, network, optimizer, loss_fn):
        loss, gradients = jax.value_and_grad(loss_fn)(
            [v.value for v in network.trainable_variables]
        )
        optimizer.apply(gradients, network.trainable_variables)
        return loss

    def update_networks(self, real):
        noise = keras.random.normal((len(real), 3), seed=self.seed_generator)

        def compute_discriminator_loss(weights):
            real_logits, _ = self.discriminator.stateless_call(weights, [], real)
            fake_logits, _ = self.discriminator.stateless_call(weights, [], self.generator(noise))
            return compute_cross_entropy(REAL_LABEL, real_logits) + compute_cross_entropy(
                0, fake_logits
            )

        def compute_generator_loss(weights):
            fake, _ = self.generator.stateless_call(weights, [], noise)
            return compute_cross_entropy(1, self.discriminator(fake))

        return {
            "d_loss": self.update_network(
                self.discriminator, self.discriminator_optimizer, compute_discriminator_loss
            ),
            "g_loss": self.update_network(
                self.generator, self.generator_optimizer, compute_generator_loss
            ),
        }

    def train_step(self, state, real):
        groups = [self.trainable_variables, self.non_trainable_variables]
        mapping = list(zip([*groups[0], *groups[1]], [*state[0], *state[1]], strict=True))
        with keras.StatelessScope(mapping) as scope:
            logs = self.update_networks(real)
        return logs, (
            *([scope.get_current_value(v) for v in group] for group in groups),
            *state[2:],
        )


class Preview(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        print(self.model.generator(np.ones((PREVIEW_COUNT, 3), "float32")))


# %% Training
model = GAN()
model.compile(keras.optimizers.SGD())
callbacks = [Preview(), tpukit.SafeCheckpoint(save_freq=8)]
model.fit(points, batch_size=16, epochs=4, verbose=0, callbacks=callbacks)
final_weights = model.get_weights()
