"""What `nanhunt.watch` adds to a donating JAX step of about 50 ms.

    python bench/watch_jax.py [STEPS]

Copies of one training take turns, in random order: a plain one, one with `watch` on the compiled
function, and one with `watch` on a Python function around it. The ratios of their CPU times take in
all checks and snapshots after the first steps, which compile.
"""

import random
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nanhunt

WARM_UP = 8
# Width, depth and batch size: many small tensors, and few large ones.
MODELS = {"deep": (128, 32, 512), "wide": (768, 3, 288)}
OPTIMIZER = optax.adam(1e-4)


def loss_fn(params, x):
    hidden = x
    for layer in params:
        hidden = hidden + jnp.tanh(hidden @ layer["kernel"] + layer["bias"])
    return jnp.mean(hidden**2)


def train_step(params, opt_state, x):
    loss, gradients = jax.value_and_grad(loss_fn)(params, x)
    updates, opt_state = OPTIMIZER.update(gradients, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


def fresh_state(width: int, depth: int) -> tuple:
    rng = np.random.default_rng(0)
    kernels = (rng.normal(0, 0.3 / width**0.5, (width, width)) for _ in range(depth))
    params = [{"kernel": jnp.asarray(kernel), "bias": jnp.zeros(width)} for kernel in kernels]
    return params, OPTIMIZER.init(params)


def measure(name: str, steps: int, folder: str) -> None:
    width, depth, batch = MODELS[name]
    compiled = jax.jit(train_step, donate_argnums=(0, 1))
    functions = {
        "plain": compiled,
        "compiled": nanhunt.watch(compiled, path=folder),
        "python": nanhunt.watch(lambda *args: compiled(*args), path=folder),
    }
    states = {kind: fresh_state(width, depth) for kind in functions}
    seconds, rng = dict.fromkeys(functions, 0.0), np.random.default_rng(1)
    for step in range(WARM_UP + steps):
        x = rng.normal(size=(batch, width)).astype("float32")
        for kind in random.sample(list(functions), len(functions)):
            began = time.process_time()
            states[kind] = jax.block_until_ready(functions[kind](*states[kind], x))[:2]
            seconds[kind] += (time.process_time() - began) * (step >= WARM_UP)
    plain, leaves = seconds["plain"], jax.tree.leaves(states["plain"])
    print(
        f"{name}: {len(leaves)} tensors, {sum(x.nbytes for x in leaves) / 1e6:.0f} MB of state, "
        f"{1e3 * plain / steps:.0f} ms a step; watched / plain {seconds['compiled'] / plain:.3f}; "
        f"inside Python {seconds['python'] / plain:.3f}",
        flush=True,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as traces:
        for model in MODELS:
            measure(model, int(sys.argv[1]) if len(sys.argv) > 1 else 1000, traces)
