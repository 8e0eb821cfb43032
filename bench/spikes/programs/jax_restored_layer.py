"""Trains a classifier with momentum SGD, and restores its first layer from a snapshot."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SEED = 0
CLASSES, FEATURES, WIDTH, BATCH, STEPS = 6, 16, 32, 96, 280
rng = np.random.default_rng(SEED)
centres = rng.normal(size=(CLASSES, FEATURES))
optimizer = optax.sgd(0.03, momentum=0.9)


def dense(key, inputs, outputs):
    return {"w": jax.random.normal(key, (inputs, outputs)) / inputs**0.5, "b": jnp.zeros(outputs)}


def init(key):
    first, second = jax.random.split(key)
    return {"hidden": dense(first, FEATURES, WIDTH), "head": dense(second, WIDTH, CLASSES)}


def loss_fn(params, x, labels):
    h = jnp.tanh(x @ params["hidden"]["w"] + params["hidden"]["b"])
    logits = h @ params["head"]["w"] + params["head"]["b"]
    targets = optax.smooth_labels(jax.nn.one_hot(labels, CLASSES), 0.05)
    return optax.softmax_cross_entropy(logits, targets).mean()


def make_batch():
    labels = rng.integers(CLASSES, size=BATCH, dtype="int32")
    return (centres[labels] + rng.normal(size=(BATCH, FEATURES))).astype("float32"), labels


@jax.jit
def train_step(params, opt_state, x, labels):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, labels)
    updates, opt_state = optimizer.update(grads, opt_state)
    return loss, optax.apply_updates(params, updates), opt_state


def main():
    params, snapshot = map(init, jax.random.split(jax.random.key(SEED)))
    opt_state = optimizer.init(params)
    for step in range(STEPS):
        if step == 175:
            params = {**params, "hidden": snapshot["hidden"]}
        loss, params, opt_state = train_step(params, opt_state, *make_batch())
        print(f"step {step} loss {float(loss):.5f}")


if __name__ == "__main__":
    main()
