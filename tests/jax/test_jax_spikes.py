"""`spikes=True` under JAX: the trace is the very step, and the run keeps its bits."""

import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import nanhunt
from helpers import by_name, faithful_replay, read_graph, read_summary
from jax_helpers import normal

os.environ["KERAS_BACKEND"] = "jax"
import keras

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STEPS, SPIKE = 64, 60
OPTIMIZER = optax.sgd(optax.linear_schedule(1e-5, 2e-5, SPIKE), 0.5)


def batch(step):
    x = normal(64, 3, seed=step)
    x[5] *= 100 if step == SPIKE else 1
    return x


def update(params, state, x):
    loss, gradients = jax.value_and_grad(lambda p: jnp.mean((x @ p["w"]) ** 2))(params)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


DONATING = jax.jit(update, donate_argnums=(0, 1))


def train(step, watch):
    """Gives the loss and the weights after each step."""
    step, params, steps = watch(step), {"w": jnp.ones(3)}, []
    state = OPTIMIZER.init(params)
    for number in range(STEPS):
        params, state, loss = step(params, state, batch(number))
        steps.append((float(loss), np.array(params["w"])))
    return steps


def train_in_a_closure(step, watch):
    params, steps = {"w": jnp.ones(3)}, []
    state = OPTIMIZER.init(params)

    @watch
    def closure(x):
        nonlocal params, state
        params, state, loss = step(params, state, x)
        return float(loss)

    for number in range(STEPS):
        steps.append((closure(batch(number)), np.array(params["w"])))
    return steps


def assert_is_the_spike(folder, loss, weights, name="params.w"):
    (trace,) = folder.glob("*.h5")
    summary = read_summary(trace)
    assert (summary["step"], summary["symptom"]["kind"]) == (SPIKE, "spike")
    outputs = faithful_replay(trace).outputs
    np.testing.assert_allclose([outputs["loss"], summary["spike"]["value"]], loss, 1e-4)
    np.testing.assert_allclose(outputs[f"new.{name}"], weights, 1e-5)
    return read_graph(trace)


@pytest.mark.parametrize(
    ("run", "step"),
    [
        (train, jax.jit(update)),
        (train, DONATING),
        (train_in_a_closure, DONATING),
        pytest.param(train, update, marks=pytest.mark.full),
    ],
    ids=["keeping", "donating", "closure", "eager"],
)
def test_the_spike_is_traced_and_no_bit_changes(tmp_path, large, lag, run, step):
    plain = run(step, lambda step: step)
    watched = run(step, nanhunt.watch(path=tmp_path, spikes=True))
    np.testing.assert_equal(watched, plain)
    graph = assert_is_the_spike(tmp_path, *plain[SPIKE])
    assert {name: entry["role"] for name, entry in by_name(graph["inputs"]).items()} == {
        "params.w": "parameter",
        "state.0.trace.w": "optimizer",
        "state.1.count": "optimizer",
        "x": "batch",
    }
    assert graph["settings"] == [{"name": "learning_rate", "value": pytest.approx(2e-5)}]


class Network(nnx.Module):
    def __init__(self):
        ones, rngs = nnx.initializers.ones, nnx.Rngs(0)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(3, 1, use_bias=False, kernel_init=ones, rngs=rngs)


def test_nnx_is_traced_with_each_variable_once(tmp_path):
    @nnx.jit
    def compiled(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda m: jnp.mean(m.head(m.drop(x)) ** 2))(model)
        optimizer.update(model, gradients)
        return loss

    def run(step):
        model = Network()
        optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
        losses = (float(step(model, optimizer, batch(number))) for number in range(STEPS))
        return [(loss, np.array(model.head.kernel[...])) for loss in losses]

    plain = run(compiled)
    np.testing.assert_equal(run(nanhunt.watch(compiled, path=tmp_path, spikes=True)), plain)
    inputs = assert_is_the_spike(tmp_path, *plain[SPIKE], "model.head.kernel")["inputs"]
    assert [x["name"] for x in inputs if x["role"] == "parameter"] == ["model.head.kernel"]


def test_keras_fit(tmp_path):
    def fit(*callbacks, steps=STEPS):
        ones = keras.initializers.Ones()
        layer = keras.layers.Dense(1, kernel_initializer=ones, name="head")
        model = keras.Sequential([keras.Input((3,)), layer], name="net")
        model.compile(keras.optimizers.SGD(1e-5), "mse")
        x = np.concatenate([batch(step) for step in range(steps)])
        model.fit(x, np.zeros(len(x)), 64, verbose=0, shuffle=False, callbacks=list(callbacks))
        return model.get_weights()

    np.testing.assert_equal(fit(nanhunt.keras.Watch(path=tmp_path, spikes=True)), fit())
    kernel, bias = fit(steps=SPIKE)
    loss = np.mean((batch(SPIKE) @ kernel + bias) ** 2)
    assert_is_the_spike(tmp_path, loss, fit(steps=SPIKE + 1)[0], "net/head/kernel")


PROGRAM = f"""
import jax, jax.numpy as jnp, numpy as np

gradient = jax.jit(jax.value_and_grad(lambda params, x: jnp.mean((x @ params["w"]) ** 2)))
descend = jax.jit(lambda params, gradients, rate: {{"w": params["w"] - rate * gradients["w"]}})
params = {{"w": jnp.ones(3)}}
for step in range({STEPS}):
    x = np.random.default_rng(step).normal(size=(64, 3)).astype("float32")
    x[5] *= 100 if step == {SPIKE} else 1
    loss, gradients = gradient(params, x)
    params = descend(params, gradients, 1e-6 * step)
    print(float(loss), *np.asarray(params["w"]).tolist())
"""


def test_the_command(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    command = ["nanhunt", "record", "--spikes", "-o", "traces", "--", sys.executable, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    loss, *weights = map(float, done.stdout.splitlines()[SPIKE].split())
    graph = assert_is_the_spike(tmp_path / "traces", loss, weights)
    assert graph["settings"][0]["value"] == pytest.approx(1e-6 * SPIKE)
    assert graph["history"][-1]["learning_rate"] == pytest.approx(1e-6 * (SPIKE - 1))


def by_hand():
    def attend(layer, x):
        q, k, v = (x @ layer[name].T for name in "qkv")
        return jax.nn.softmax(q @ k.T / 2 + jnp.tri(len(x))) @ v

    layers = [{name: jnp.asarray(normal(4, 4)) for name in "qkv"} for _ in range(2)]
    return layers, attend


def with_nnx():
    layers = [nnx.MultiHeadAttention(1, 4, decode=False, rngs=nnx.Rngs(0)) for _ in range(2)]
    return layers, lambda layer, x: layer(x)


def with_equinox():
    layers = [eqx.nn.MultiheadAttention(1, 4, key=jax.random.key(0)) for _ in range(2)]
    return eqx.filter(layers, eqx.is_array), lambda layer, x: layer(x, x, x, inference=True)


@pytest.mark.parametrize("make", [by_hand, with_nnx, with_equinox])
def test_an_attention_has_the_scope_of_its_layer(tmp_path, make):
    layers, attend = make()

    def loss_fn(layers, x):
        for layer in layers:
            x = x + attend(layer, x)
        return x.mean()

    step = jax.jit(lambda layers, x: jax.grad(loss_fn)(layers, x))
    nanhunt.watch(step, path=tmp_path, keep_every=1)(layers, normal(4, 4))
    sites = read_graph(next(tmp_path.glob("*.h5")))["sites"]
    scopes = [x.get("scope") for x in sites if x["name"] in ("softmax", "dot_product_attention")]
    assert list(dict.fromkeys(filter(None, scopes))) == ["layers.0", "layers.1"]
