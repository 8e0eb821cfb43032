"""Trainings with Flax and Optax, chosen for the kernels that XLA reaches on CUDA."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


class Perceptron(nn.Module):
    width: int = 64
    layers: int = 1

    @nn.compact
    def __call__(self, x):
        for _ in range(self.layers):
            x = nn.tanh(nn.Dense(self.width)(x))
        return nn.Dense(16)(x)


class Transformer(nn.Module):
    dtype: str = "float32"
    uses_cudnn: bool = False

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(64, 64, dtype=self.dtype)(tokens)
        parts = nn.Dense(192, use_bias=False, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
        query, key, value = jnp.split(parts.reshape(*tokens.shape, 6, 32), 3, axis=2)
        kernel = "cudnn" if self.uses_cudnn and jax.default_backend() == "gpu" else "xla"
        mixed = jax.nn.dot_product_attention(
            query, key, value, is_causal=True, implementation=kernel
        )
        return nn.Dense(16, dtype=self.dtype)(nn.gelu(x + mixed.reshape(x.shape)).mean(axis=1))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.silu(nn.GroupNorm(2)(nn.Conv(16, (3, 3), use_bias=False)(x)))
        x = nn.Conv(16, (3, 3), feature_group_count=4)(nn.avg_pool(x, (2, 2), (2, 2)))
        return nn.Dense(16)(x.mean(axis=(1, 2)))


def normal(*shape):
    return lambda seed: np.random.default_rng(seed).normal(size=shape).astype("float32")


def tokens(seed):
    return np.random.default_rng(seed).integers(0, 64, (4, 32), dtype="int32")


class Training(NamedTuple):
    model: nn.Module
    inputs: Callable
    # Of the replayed gradients, in their global norm. A GPU's products round to TF32.
    tolerance: float = 5e-3
    optimizer: optax.GradientTransformation = optax.sgd(0.01, momentum=0.9)

    def start(self):
        shapes = jax.eval_shape(self.model.init, jax.random.key(0), self.inputs(0))["params"]
        params = jax.tree.map(lambda x: normal(*x.shape)(x.size) / x.shape[0] ** 0.5, shapes)
        params = jax.device_put(params)
        return {"params": params, "moments": jax.jit(self.optimizer.init)(params)}

    def batch(self, seed, floor=1e3):
        """With a low `floor`, the root that `where` discards is of a negative number."""
        x = self.inputs(seed)
        labels = np.arange(len(x), dtype="int32") % 16
        return jax.device_put({"x": x, "labels": labels, "floor": np.float32(floor)})

    def loss(self, params, batch):
        logits = self.model.apply({"params": params}, batch["x"]).astype("float32")
        raised = logits + batch["floor"]
        logits += jnp.where(raised > 0, jnp.sqrt(raised), 0.0)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    def step(self, state, batch):
        loss, gradients = jax.value_and_grad(self.loss)(state["params"], batch)
        updates, moments = self.optimizer.update(gradients, state["moments"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "moments": moments}, loss


PERCEPTRON = Training(Perceptron(), normal(32, 32), optimizer=optax.adamw(1e-3))
TRAININGS = {
    "perceptron, AdamW": PERCEPTRON,
    "transformer, float32": Training(Transformer(), tokens),
    "transformer, bfloat16": Training(Transformer("bfloat16"), tokens, 5e-2),
    "cuDNN attention, bfloat16": Training(Transformer("bfloat16", True), tokens, 5e-2),
    "convolutions": Training(Convolutional(), normal(4, 16, 16, 8)),
}

if __name__ == "__main__":
    train_step, state = jax.jit(PERCEPTRON.step, donate_argnums=0), PERCEPTRON.start()
    for number in range(6):
        state, loss = train_step(state, PERCEPTRON.batch(number, 0 if number == 4 else 1e3))
