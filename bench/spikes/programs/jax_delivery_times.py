"""Trains a regressor of delivery times, in hours, on records from several depots."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

SEED = 0
FEATURES, BATCH, STEPS = 10, 48, 260
rng = np.random.default_rng(SEED)
effects = rng.normal(size=FEATURES) / FEATURES**0.5
optimizer = optax.adamw(0.005, weight_decay=1e-3)


def init(key):
    sizes = [FEATURES, 32, 32, 1]
    return [
        {"kernel": jax.random.normal(k, (m, n)) / m**0.5, "bias": jnp.zeros(n)}
        for k, m, n in zip(jax.random.split(key, 3), sizes, sizes[1:], strict=False)
    ]


def predict(params, x):
    for layer in params[:-1]:
        x = jax.nn.silu(x @ layer["kernel"] + layer["bias"])
    return (x @ params[-1]["kernel"] + params[-1]["bias"])[:, 0]


def make_batch(step):
    x = rng.normal(size=(BATCH, FEATURES))
    hours = 2 + np.tanh(x @ effects) + 0.2 * rng.normal(size=BATCH)
    if step == 171:
        hours[[5, 31]] *= 60
    return {"features": x.astype("float32"), "hours": hours.astype("float32")}


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, opt_state, batch):
    def loss_fn(params):
        return jnp.mean((predict(params, batch["features"]) - batch["hours"]) ** 2)

    loss, grads = jax.value_and_grad(loss_fn)(params)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def main():
    params = init(jax.random.key(SEED))
    opt_state = optimizer.init(params)
    for step in range(STEPS):
        params, opt_state, loss = train_step(params, opt_state, make_batch(step))
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
