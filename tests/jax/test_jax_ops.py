"""Each lowering against JAX itself, also on NaN, Inf, zeros and bad indexes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nanhunt
from helpers import faithful_replay, replay
from jax_helpers import normal
from jax_op_cases import FAMILIES, gradient

# Of these families, which compile the most, a quick run takes one case in so many.
STRIDES = {
    "special functions": 4,
    "matrices": 5,
    "products": 3,
    "transformations": 4,
    "along axes": 2,
}


def compare(path, function, *args, tolerance=2e-5):
    with nanhunt.record(path, framework="jax") as trace:
        expected = jax.tree.leaves(jax.jit(function)(*args))
        trace.output("y", expected)
    outputs = faithful_replay(path).outputs
    for number, result in enumerate(expected):
        got, want = outputs[f"y.{number}"], np.asarray(result)
        assert got.shape == want.shape
        if not jnp.issubdtype(want.dtype, jnp.inexact):
            np.testing.assert_array_equal(got, want, f"result {number}")
            continue
        want = want.astype(got.dtype)
        # Where terms cancel, the error follows the terms.
        floor = tolerance * min(np.abs(want[np.isfinite(want)]).max(initial=0), 10)
        np.testing.assert_allclose(got, want, tolerance, floor, err_msg=f"result {number}")


def all_cases():
    for family, cases in FAMILIES.items():
        for number, (name, case) in enumerate(cases.items()):
            marks = [pytest.mark.full] if (number + 1) % STRIDES.get(family, 1) else []
            yield pytest.param(case, id=f"{family}: {name}", marks=marks)


@pytest.mark.parametrize("case", list(all_cases()))
def test_replay_gives_what_jax_gives(path, case):
    compare(path, *case)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-12), ("float16", 4e-3), ("bfloat16", 3e-2)]
)
def test_other_float_types(path, dtype, tolerance):
    with jax.enable_x64(dtype == "float64"):
        x, w = jnp.asarray(normal(4, 3, dtype="float64"), dtype), jnp.asarray(normal(3, 2), dtype)
        compare(path, gradient(lambda x, w: jnp.tanh(x @ w) + 0.1), x, w, tolerance=tolerance)
    assert replay(path).outputs["y.1"].dtype == ("float32" if dtype == "bfloat16" else dtype)


def test_an_op_without_a_lowering_keeps_its_results(path):
    def function(x):
        doubled = jax.pure_callback(lambda x: 2 * x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        return jax.scipy.special.gammainc(2.0, doubled) + 1

    with nanhunt.record(path, framework="jax") as trace:
        expected = jax.jit(function)(np.float32([1, 2]))
        trace.output("y", expected)
    result = replay(path)
    assert result.report["ops"]["opaque"] == 2
    np.testing.assert_allclose(result.outputs["y"], expected, 1e-6)
