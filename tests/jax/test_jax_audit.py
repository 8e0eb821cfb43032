"""The audit on JAX, whose indexing never raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanhunt
from helpers import run_json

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
