"""Trains a Flax model of a mean and a log scale by maximum likelihood, so the loss passes 0."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

SEED = 0
FEATURES, BATCH, STEPS = 6, 32, 360
rng = np.random.default_rng(SEED)
response = 0.5 * rng.normal(size=FEATURES) / FEATURES**0.5


class Gaussian(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.tanh(nn.Dense(32)(x))
        log_scale = nn.Dense(1, kernel_init=nn.initializers.zeros)(h)
        return nn.Dense(1)(h)[:, 0], log_scale[:, 0]


def make_batch():
    x = rng.normal(size=(BATCH, FEATURES))
    y = x @ response + 0.12 * np.exp(0.3 * x[:, 0]) * rng.normal(size=BATCH)
    return x.astype("float32"), y.astype("float32")


@jax.jit
def train_step(state, x, y):
    def loss_fn(params):
        mean, log_scale = state.apply_fn(params, x)
        return -jax.scipy.stats.norm.logpdf(y, mean, jnp.exp(log_scale)).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def main():
    model = Gaussian()
    params = model.init(jax.random.key(SEED), make_batch()[0])
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.006, 30, STEPS)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(schedule))
    for step in range(STEPS):
        state, loss = train_step(state, *make_batch())
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
