"""Fits a heteroscedastic regressor for longer than its linear decay was planned."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SEED = 0
BATCH, PLANNED, STEPS = 64, 150, 205
LOWEST_SHARE = -1.0


def rate(count):
    return 0.02 * jnp.maximum(1 - count / PLANNED, LOWEST_SHARE)


optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))


def loss_of(params, x, y):
    mean, spread = (jnp.tanh(x @ params[0]) @ params[1]).T
    scale = jax.nn.softplus(spread) + 0.05
    return (jnp.log(scale) + 0.5 * ((y - mean) / scale) ** 2).mean()


@jax.jit
def train_step(params, state, x, y):
    loss, grads = jax.value_and_grad(loss_of)(params, x, y)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, {"loss": loss}


def main():
    rng = np.random.default_rng(SEED)
    params = [jnp.asarray(0.3 * rng.normal(size=shape)) for shape in [(5, 32), (32, 2)]]
    state = optimizer.init(params)
    for step in range(STEPS):
        x = rng.normal(size=(BATCH, 5)).astype("f4")
        y = np.sin(x[:, 0]) + 0.5 * x[:, 1] + 0.3 * rng.normal(size=BATCH).astype("f4")
        x[:, 4] = 1
        params, state, metrics = train_step(params, state, x, y)
        print(f"step {step} loss {float(metrics['loss']):.5f}")


if __name__ == "__main__":
    main()
