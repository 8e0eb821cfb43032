"""As metric_without_positives.py, in JAX: a returned recall is 0 / 0. It is a warning, whatever
the metric is called."""

import jax
import jax.numpy as jnp
import numpy as np

import nanhunt


def loss_of(weight, x, labels):
    logits = x @ weight
    return (jax.nn.softplus(logits) - labels * logits).mean(), logits


@nanhunt.watch
@jax.jit
def train_step(weight, x, labels):
    (loss, logits), grad = jax.value_and_grad(loss_of, has_aux=True)(weight, x, labels)
    recall = ((logits > 0) * labels).sum() / labels.sum()
    return weight - 0.01 * grad, {"objective": loss, "recall": recall}


generator = np.random.default_rng(0)
weight = jnp.zeros((4, 1))
for step in range(20):
    labels = np.zeros((8, 1), np.float32)
    if step != 7:
        labels[:3] = 1
    weight, metrics = train_step(weight, generator.random((8, 4), np.float32), labels)
    print(step, float(metrics["recall"]))
np.save("final.npy", weight)
