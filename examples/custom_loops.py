"""Three training loops that fit a line, and resume automatically with `tpukit.Checkpointer`."""

import numpy as np

import tpukit

X = np.linspace(-1, 1, 32, dtype="float32")
Y = 3 * X + 1


def train_with_gradient_tape(directory, step_count):
    import tensorflow as tf

    state = {"params": tf.Variable([0.0, 0.0]), "velocity": tf.Variable([0.0, 0.0])}
    params, velocity = state.values()
    with tpukit.Checkpointer(directory) as checkpointer:
        last_step, _ = checkpointer.restore(into=state) or (0, state)
        print(f"Starting after step {last_step}.")
        for step in range(last_step + 1, step_count + 1):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((params[0] * X + params[1] - Y) ** 2)
            velocity.assign(0.9 * velocity + tape.gradient(loss, params))
            params.assign_sub(0.1 * velocity)
            if step % 5 == 0:
                checkpointer.save(step, state)
    return params.numpy().tolist()


def train_with_session(directory, step_count):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        params = tf.Variable([0.0, 0.0])
        train_op = tf.train.AdamOptimizer(0.1).minimize(
            tf.reduce_mean((params[0] * X + params[1] - Y) ** 2)
        )
        session.run(tf.global_variables_initializer())
        with tpukit.Checkpointer(directory) as checkpointer:
            last_step, _ = checkpointer.restore(into=tf.global_variables()) or (0, None)
            print(f"Starting after step {last_step}.")
            for step in range(last_step + 1, step_count + 1):
                session.run(train_op)
                if step % 5 == 0:
                    checkpointer.save(step, tf.global_variables())
        return session.run(params).tolist()


def train_with_jax(directory, step_count):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def train_step(state):
        key, noise_key = jax.random.split(state["key"])
        noisy_y = Y + 0.1 * jax.random.normal(noise_key, Y.shape)
        grad_fn = jax.grad(lambda params: jnp.mean((params[0] * X + params[1] - noisy_y) ** 2))
        return {"params": state["params"] - 0.1 * grad_fn(state["params"]), "key": key}

    state = {"params": jnp.zeros(2), "key": jax.random.key(0)}
    with tpukit.Checkpointer(directory) as checkpointer:
        last_step, state = checkpointer.restore(into=state) or (0, state)
        print(f"Starting after step {last_step}.")
        for step in range(last_step + 1, step_count + 1):
            state = train_step(state)
            if step % 5 == 0:
                checkpointer.save(step, state)
    return state["params"].tolist()
