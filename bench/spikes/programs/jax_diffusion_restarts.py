"""Trains a denoiser with one noise level for each batch, under cosine decay with restarts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

SEED = 0
BATCH = 32
cycle = {"init_value": 0.01, "peak_value": 0.01, "warmup_steps": 0, "decay_steps": 100}
optimizer = optax.adam(optax.sgdr_schedule([cycle] * 4))


def loss_of(params, points, key):
    level_key, noise_key = jax.random.split(key)
    angle = jax.random.uniform(level_key, minval=0.05, maxval=1.5)
    noise = jax.random.normal(noise_key, points.shape)
    noisy = jnp.cos(angle) * points + jnp.sin(angle) * noise
    hidden = jax.nn.silu(noisy @ params["in"] + angle * params["level"] + params["bias"])
    return optax.squared_error(hidden @ params["out"], noise).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, state, points, key):
    loss, grads = jax.value_and_grad(loss_of)(params, points, key)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


def main():
    rng = np.random.default_rng(SEED)
    shapes = {"in": (8, 64), "level": (64,), "bias": (64,), "out": (64, 8)}
    params = {name: jnp.asarray(0.2 * rng.normal(size=size)) for name, size in shapes.items()}
    state = optimizer.init(params)
    plane = rng.normal(size=(2, 8))
    for step in range(400):
        points = (rng.normal(size=(BATCH, 2)) @ plane).astype("f4")
        key = jax.random.fold_in(jax.random.key(SEED), step)
        params, state, loss = train_step(params, state, points, key)
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
