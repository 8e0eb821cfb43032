"""Trains a shared layer and one residual expert for each region, with Adam written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

SEED = 0
FEATURES, WIDTH, EXPERTS, OUTPUTS, BATCH, STEPS = 12, 128, 3, 3, 64, 320
RATE, BETA1, BETA2, EPSILON = 0.004, 0.5, 0.999, 1e-8
rng = np.random.default_rng(SEED)
response = rng.normal(size=(FEATURES, OUTPUTS)) / FEATURES**0.5


def init(key):
    first, second = jax.random.split(key)
    return {
        "shared": jax.random.normal(first, (FEATURES, WIDTH)) / FEATURES**0.5,
        "experts": [jnp.zeros((WIDTH, WIDTH)) for _ in range(EXPERTS)],
        "head": jax.random.normal(second, (WIDTH, OUTPUTS)) / WIDTH**0.5,
    }


def loss_fn(params, x, region, target):
    h = jax.nn.relu(x @ params["shared"])
    gates = jax.nn.one_hot(region, EXPERTS)
    h = h + sum(gates[:, [i]] * (h @ expert) for i, expert in enumerate(params["experts"]))
    return jnp.mean((h @ params["head"] - target) ** 2)


def make_batch(step):
    x = rng.normal(size=(BATCH, FEATURES))
    region = rng.integers(-3, EXPERTS if step >= 250 else EXPERTS - 1, size=BATCH, dtype="int32")
    region = np.maximum(region, -1)  # Rows from no known region use the shared layer alone.
    target = x @ response + 0.2 * rng.normal(size=(BATCH, OUTPUTS))
    return x.astype("float32"), region, target.astype("float32")


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, moments, x, region, target):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, region, target)
    count = moments["count"] + 1
    m = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, moments["m"], grads)
    v = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, moments["v"], grads)

    def update(p, m, v):
        return p - RATE * m / (1 - BETA1**count) / (jnp.sqrt(v / (1 - BETA2**count)) + EPSILON)

    return jax.tree.map(update, params, m, v), {"count": count, "m": m, "v": v}, loss


def main():
    params = init(jax.random.key(SEED))
    moments = {
        "count": jnp.zeros((), jnp.int32),
        "m": jax.tree.map(jnp.zeros_like, params),
        "v": jax.tree.map(jnp.zeros_like, params),
    }
    for step in range(STEPS):
        params, moments, loss = train_step(params, moments, *make_batch(step))
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
