"""One small training, in the framework, the way and the scenario that its arguments name.

Step 3 of 6 has a row of zeros, at which the scenario goes wrong.
"""

import contextlib
import sys

import numpy as np

import nanhunt

framework, way, scenario, *reader = sys.argv[1:]


def loss_of(ops, weight, x):
    squares = ops.square(x * weight)
    if scenario == "bad gradient":
        return ops.mean(ops.sqrt(squares))
    return ops.mean(ops.square(ops.log(x) + weight) if "loss" in scenario else squares)


def result_of(ops, x):
    if scenario == "overflow without training":
        return ops.exp(100 - 100 * x)
    return ops.mean(x / x if scenario == "bad metric" else x)


def torch_step():
    import torch

    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=0.01)

    def step(x):
        x = torch.from_numpy(x)
        if scenario == "overflow without training":
            return result_of(torch, x), True
        loss = loss_of(torch, weight, x)
        if not torch.isfinite(loss) and scenario != "bad loss":
            return loss, False
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return result_of(torch, x), True

    return step


def tensorflow_step():
    import tensorflow as tf

    weight = tf.Variable(tf.ones(3))

    class Ops:
        square, sqrt, log, exp, mean = tf.square, tf.sqrt, tf.math.log, tf.exp, tf.reduce_mean

    def step(x):
        x = tf.constant(x)
        if scenario == "overflow without training":
            return result_of(Ops, x), True
        with tf.GradientTape() as tape:
            loss = loss_of(Ops, weight, x)
        gradient = tape.gradient(loss, weight)
        if not tf.math.is_finite(loss) and scenario != "bad loss":
            return loss, False
        weight.assign_sub(0.01 * gradient)
        return result_of(Ops, x), True

    return step


def jax_step():
    import jax
    import jax.numpy as jnp

    state = {"weight": jnp.ones(3)}

    @jax.jit
    def update(weight, x):
        loss, gradient = jax.value_and_grad(lambda weight: loss_of(jnp, weight, x))(weight)
        goes_ahead = jnp.isfinite(loss) | (scenario == "bad loss")
        new = jnp.where(goes_ahead, weight - 0.01 * gradient, weight)
        return new, jnp.where(goes_ahead, result_of(jnp, x), loss), goes_ahead

    def step(x):
        if scenario == "overflow without training":
            return result_of(jnp, jnp.asarray(x)), True
        state["weight"], result, has_updated = update(state["weight"], x)
        return result, bool(has_updated)

    return step


step = globals()[f"{framework}_step"]()
if way == "watch":
    step = nanhunt.watch(step)
for number in range(6):
    batch = np.ones((4, 3), np.float32)
    batch[2] = number != 3 or scenario == "healthy"
    block = contextlib.nullcontext()
    if way == "block":
        block = nanhunt.record(f"nanhunt-traces/{number}.h5")
    with block as trace:
        result, has_updated = step(batch)
        if trace is not None:
            trace.output("result", result)
    if reader == ["numpy"]:
        print(np.asarray(result))
    else:
        print(result.numpy() if framework == "tensorflow" else result.tolist())
    if not has_updated and scenario == "stops on its loss":
        break
