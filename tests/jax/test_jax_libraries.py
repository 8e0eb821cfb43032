"""The primitives that libraries define, and the NaN and Inf that they fill in."""

import equinox.internal as eqxi
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import mlir

import nanhunt
from helpers import bisect, faithful_replay, first_finding, marked_line, replay
from jax_helpers import record_call

X = np.float32([1, 4, 0, 9])


def test_a_proof_crosses_the_primitives_of_equinox(path):
    def solve(w, x):
        def body(carry):
            at, y, saved = carry
            return at + 1, y * w, saved.at[at].set(eqxi.nonbatchable(w) * y)

        start = 0, jnp.log(x), jnp.zeros(3)  # log
        options = {"max_steps": 3, "buffers": lambda carry: carry[2], "kind": "bounded"}
        _, y, saved = eqxi.while_loop(lambda carry: carry[0] < 2, body, start, **options)
        return y + saved.sum() + eqxi.unvmap_max(x.astype(int)) + eqxi.unvmap_all(x >= 0)

    record_call(path, jax.jit(jax.vmap(solve, (None, 0))), np.float32(2), X)
    faithful_replay(path)
    finding = first_finding(path)
    assert (finding["location"]["line"], finding["samples"]) == (marked_line("log"), [2])
    assert any((finding.get(key) or {}).get("verified") for key in ("fix", "stopgap"))


def inverse(x):
    return 1 / x  # inverse


def new_primitive(implementation, lowering):
    primitive = jax.extend.core.Primitive("own")
    primitive.def_abstract_eval(lambda x: x)
    primitive.def_impl(implementation)
    mlir.register_lowering(primitive, lowering)
    return primitive


def in_numpy(x):
    with np.errstate(all="ignore"):
        return jnp.array(1 / np.asarray(x))


@pytest.mark.parametrize("by_lowering", [False, True])
def test_any_primitive_is_followed_into_its_definition(path, by_lowering):
    rule = mlir.lower_fun(inverse, multiple_results=False)
    parts = (in_numpy, rule) if by_lowering else (inverse, lambda *args: rule(*args))
    record_call(path, jax.jit(new_primitive(*parts).bind), X)
    faithful_replay(path)
    assert first_finding(path)["location"]["line"] == marked_line("inverse")


def test_a_primitive_that_cannot_be_traced_keeps_its_results(path):
    rule = mlir.lower_fun(inverse, multiple_results=False)
    record_call(path, jax.jit(new_primitive(in_numpy, lambda *args: rule(*args)).bind), X + 1)
    assert replay(path).report["ops"]["opaque"] == 1


def test_the_nan_that_stands_for_a_skipped_loss_is_no_finding(tmp_path):
    def step(w, x):
        loss, gradient = jax.value_and_grad(lambda w: w**2 - jnp.log(x).sum())(w)  # loss
        return lax.cond(jnp.isfinite(loss), lambda: (w - gradient, loss), lambda: (w, jnp.nan))

    step = nanhunt.watch(jax.jit(step), path=tmp_path, on_failure="continue")
    step(step(jnp.float32(1), X)[0], X + 1)
    (finding,) = bisect(tmp_path)["findings"]
    assert (finding["location"]["line"], finding["handled"]) == (marked_line("loss"), True)


@pytest.mark.parametrize("padding", [np.nan, np.inf])
def test_padding_is_not_blamed_on_the_data(path, padding):
    def spread(x):
        return lax.fori_loop(0, 2, lambda at, y: y.at[at].set(x[at]), jnp.full(3, padding)).std()

    record_call(path, jax.jit(spread), X)
    assert first_finding(path)["cause"] != "nonfinite-input"
