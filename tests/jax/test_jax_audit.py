"""The audit on JAX: its indexing, which never raises, and the textbook traps."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nanhunt
import textbook_traps
from helpers import run_json
from textbook_traps import COUNT, DIVISION, SLOPE, WEIGHTS, Cases

FLOATS = np.array([0.5, 1, 2], np.float32)


def unguarded(h):
    return jnp.where(h > 0, jnp.sqrt(h), 0)


def guarded(h):
    return jnp.where(h > 0, jnp.sqrt(jnp.where(h > 0, h, 1)), 0)


CASES = {
    "unguarded": (lambda w, x: unguarded(w * x), FLOATS, "unsafe-where"),
    "guarded": (lambda w, x: guarded(w * x), FLOATS, None),
    "clamped": (lambda w, i: w[i], [0, 5], "index-out-of-range"),
    "wrapped": (lambda w, i: w[i], [0, -1], "index-out-of-range"),
    "in range": (lambda w, i: w[i], [0, 2], None),
    "one-hot": (lambda w, i: jax.nn.one_hot(i, 3) * w, [0, 3], "label-out-of-range"),
    "one-hot of none": (lambda w, i: jax.nn.one_hot(i, 3) * w, [0, -1], None),
}


@pytest.mark.parametrize("name", CASES)
def test_audit(name, path):
    terms, batch, cause = CASES[name]
    batch = batch if batch is FLOATS else np.array(batch, np.int32)
    weights = jnp.arange(1.0, 4.0)
    with nanhunt.record(path, framework="jax") as trace:
        trace.input("batch", batch)
        _, gradient = jax.value_and_grad(lambda w: terms(w, batch).sum())(weights)
        trace.output("gradient", gradient)
    findings = run_json("audit", path)["findings"]
    assert [finding["cause"] for finding in findings] == [cause] * bool(cause)


NUMPY_NAMES = "abs clip cosh exp eye log log1p max mean sqrt std sum tanh transpose where"
NN_NAMES = "log_sigmoid log_softmax relu sigmoid softmax softplus"
JAX = SimpleNamespace(
    **{name: getattr(jnp, name) for name in NUMPY_NAMES.split()},
    **{name: getattr(jax.nn, name) for name in NN_NAMES.split()},
    float=jnp.float32,
    norm=partial(jnp.linalg.norm, axis=1),
    rows=partial(jnp.take, axis=0),
    rsqrt=jax.lax.rsqrt,
)
TEXTBOOK = Cases(textbook_traps.CASES)
trap, quiet = TEXTBOOK.trap, TEXTBOOK.quiet


@trap(SLOPE)
def norm_of_a_difference(net, x, other):
    return jnp.linalg.norm(net(x) - net(other), axis=1)  # <-


@trap(SLOPE)
def epsilon_beside_a_deviation(net, x):
    h = net(x)
    deviation = h.std(1, keepdims=True)  # <-
    return x[:, :4] * h / (deviation + 1e-5)


@trap(COUNT, DIVISION)
def mean_where_a_mask_holds(words, ids, mask):
    return jnp.mean(words(ids), axis=1, where=mask[:, :, None])  # <-


@trap(COUNT, DIVISION)
def mean_of_each_segment(net, x, labels):
    totals = jax.ops.segment_sum(net(x), labels, 4)
    return totals / jnp.bincount(labels, length=4)[:, None]  # <-


@quiet
def losses_that_guard_themselves(net, x, labels, one_hot, target):
    h = net(x)
    return (
        optax.softmax_cross_entropy_with_integer_labels(h, labels)
        + optax.sigmoid_binary_cross_entropy(h, one_hot)[:, 0]
        + optax.log_cosh(h, target)[:, 0]
        + optax.cosine_similarity(h, target, epsilon=1e-6)
    )


@quiet
def functions_that_guard_themselves(net, x):
    h = net(x)
    activations = jax.nn.elu(h) + jax.nn.gelu(h) + jax.nn.silu(h) + jax.nn.standardize(h)
    return activations + jax.nn.logsumexp(h, 1, keepdims=True) + jnp.logaddexp(h, 0)


def record(case, path):
    @jax.jit
    def step(weights, batch):
        loss, gradients = jax.value_and_grad(partial(case.loss, JAX))(weights, batch)
        return jax.tree.map(lambda old, slope: old - 0.01 * slope, weights, gradients), loss

    with nanhunt.record(path, framework="jax"):
        step(WEIGHTS, case.batch)


@pytest.mark.parametrize("name", TEXTBOOK)
def test_textbook_trap(name, path):
    record(TEXTBOOK[name], path)
    TEXTBOOK[name].check(path)
