"""Trains a Flax classifier with a warm-up, a plateau and a cosine decay."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax

SEED = 0
CLASSES, FEATURES, BATCH, STEPS = 8, 16, 64, 280
RATE = 0.004
rng = np.random.default_rng(SEED)
centres = 0.8 * rng.normal(size=(CLASSES, FEATURES))

model = nn.Sequential([nn.Dense(48), nn.gelu, nn.Dense(48), nn.gelu, nn.Dense(CLASSES)])
schedule = optax.join_schedules(
    [
        optax.linear_schedule(0.0, RATE, 20),
        optax.constant_schedule(RATE),
        optax.cosine_decay_schedule(0.4, 100),
    ],
    boundaries=[20, 180],
)
optimizer = optax.adamw(schedule, b2=0.99)


def make_batch():
    labels = rng.integers(CLASSES, size=BATCH, dtype="int32")
    return (centres[labels] + rng.normal(size=(BATCH, FEATURES))).astype("float32"), labels


@functools.partial(jax.jit, donate_argnames="opt_state")
def train_step(params, opt_state, x, labels):
    def loss_fn(params):
        logits = model.apply(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_fn)(params)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, {"loss": loss}


def main():
    params = model.init(jax.random.key(SEED), make_batch()[0])
    opt_state = optimizer.init(params)
    for step in range(STEPS):
        params, opt_state, metrics = train_step(params, opt_state, *make_batch())
        print(f"step {step} loss {float(metrics['loss']):.5f}")


if __name__ == "__main__":
    main()
