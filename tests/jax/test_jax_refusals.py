"""Exceptions about a value are diagnosed from the value, and the others are no fault of ours."""

import subprocess
import sys
import textwrap
from contextlib import nullcontext

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import nanhunt
from helpers import bisect, first_finding, marked_line, read_graph
from jax_helpers import record_call

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
GOOD, BAD = np.float32([1, 4, 2, 9]), np.float32([1, 4, -2, 9])


def by_if(y):
    if not (y >= 0).all():
        raise ValueError("negative")
    return y


def by_assert(y):
    assert jnp.all(y >= 0), f"{y.min()} is negative"
    return y


def fail(text):
    raise RuntimeError(text)


def by_variable(y):
    is_valid = bool(np.all(y >= 0))
    if not is_valid:
        fail(f"{float(y.sum())}")
    return y


def by_retries(y):
    for jitter in (0, 0.1, 0.2):
        if jnp.all(y + jitter >= 0):
            return y
    raise RuntimeError("gave up")


def by_error_if(y):
    return eqx.error_if(y, ~(y >= 0), "negative")


def by_check(y):
    checkify.check(jnp.all(y >= 0), "negative")
    return y


def by_debug_callback(y):
    def validate(is_valid):
        if not is_valid:
            raise ValueError("negative")

    jax.debug.callback(validate, jnp.all(y >= 0))
    return y


def by_branch(y):
    jax.lax.cond(jnp.all(y >= 0), lambda: None, lambda: jax.debug.callback(fail, 0))
    return y


def thrown(function):
    checked = jax.jit(checkify.checkify(function))

    def call(x):
        error, result = checked(x)
        error.throw()
        return result

    return call


def eager(function):
    return function


CHECKS = pytest.mark.parametrize(
    ("check", "wrap"),
    [
        *((check, eager) for check in (by_if, by_assert, by_variable, by_retries, by_check)),
        *((check, jax.jit) for check in (by_error_if, by_debug_callback, by_branch)),
        (by_error_if, eqx.filter_jit),
        (by_error_if, eager),
        (by_check, thrown),
    ],
    ids=lambda function: function.__name__,
)


@CHECKS
def test_a_refused_nan_is_blamed_on_its_birth(path, check, wrap):
    def step(x):
        return check(2 * jnp.sqrt(x)).argmax()  # root

    with pytest.raises(Exception, match=r"negative|gave up|nan|0"):
        record_call(path, wrap(step), BAD)
    finding = first_finding(path)
    assert (finding["cause"], finding["location"]["line"]) == ("domain-error", marked_line("root"))
    assert "raised" in read_graph(path)


@CHECKS
def test_a_refused_finite_value_is_out_of_range(path, check, wrap):
    step = wrap(lambda x: check(2 * x).sum())
    with pytest.raises(Exception, match=r"negative|gave up|\d"), nanhunt.record(path) as trace:
        trace.input("x", x := jnp.array(BAD))
        step(x)
    finding = first_finding(path)
    assert (finding["cause"], finding["samples"]) == ("value-out-of-range", [2])


def by_numpy(y):
    if np.isnan(np.asarray(y)).any():
        raise ValueError("bad")


@pytest.mark.parametrize("check", [by_numpy, np.asarray_chkfinite])
def test_a_nan_that_numpy_tests_is_followed(tmp_path, check):
    step = nanhunt.watch(lambda x: check(jnp.log(x)) is None, path=tmp_path, on_failure="continue")
    with pytest.raises(ValueError, match=r"bad|NaN"):
        step(BAD)
    step(GOOD)
    assert first_finding(tmp_path)["cause"] == "log-of-nonpositive"


def test_a_callback_that_tests_an_array_is_followed(path):
    def validate(y):
        if np.isnan(y).any():
            raise ValueError("NaN")
        return y

    step = jax.jit(lambda x: jax.pure_callback(validate, x, jnp.log(x)))  # log
    with pytest.raises(jax.errors.JaxRuntimeError):
        record_call(path, step, BAD)
    assert first_finding(path)["location"]["line"] == marked_line("log")


@pytest.mark.parametrize("wrap", [eager, jax.jit])
def test_watch_traces_what_debug_nans_stops(tmp_path, wrap):
    step = nanhunt.watch(wrap(lambda x: jax.lax.rsqrt(x) * 2), path=tmp_path, on_failure="continue")
    with jax.debug_nans(True):
        step(GOOD)
        with pytest.raises(FloatingPointError):
            step(BAD)
        step(GOOD)
    assert first_finding(tmp_path)["cause"] == "domain-error"


def wrong_shape(y):
    if y.sum() < 15:  # noqa: SIM102 (only the inner test leads to the raise)
        if y.shape != (3,):
            raise ValueError("three are needed")


def wrong_call(y):
    if y.sum() < 15:
        y @ jnp.ones(3)


def after_a_test(y, limits=()):
    total = float(y.sum())
    if total < 15:
        limits = (1, 2)
    if len(limits) > 1:
        raise ValueError("one limit is enough")


def wrong_key(y):
    jax.debug.callback(lambda y: {16: None}[int(y.sum())], y)


@pytest.mark.parametrize(
    "step", [wrong_shape, wrong_call, after_a_test, jax.jit(wrong_key)], ids=lambda f: f.__name__
)
def test_an_error_that_is_not_about_a_value_is_no_fault(tmp_path, capsys, step):
    watched = nanhunt.watch(step, path=tmp_path, on_failure="continue")
    watched(GOOD)
    with pytest.raises((ValueError, TypeError, jax.errors.JaxRuntimeError)):
        watched(BAD)
    watched(GOOD)
    assert not list(tmp_path.glob("*.h5"))
    assert "nanhunt:" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("check", "wrap"),
    [
        (by_if, eager),
        (by_error_if, eqx.filter_jit),
        (by_error_if, jax.jit),
        (by_debug_callback, jax.jit),
    ],
)
def test_a_refusal_that_is_caught_is_handled(tmp_path, check, wrap):
    def descend(w, x):
        return w - 0.01 * jax.grad(lambda w: (check(x) * w).sum())(w)

    w, step = jnp.ones(4), nanhunt.watch(wrap(descend), path=tmp_path, on_failure="continue")
    for x in (GOOD, GOOD, BAD, GOOD):
        with pytest.raises(Exception, match="negative") if x is BAD else nullcontext():
            w = step(w, jnp.array(x))
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["step"], finding["handled"]) == (
        "value-out-of-range",
        2,
        True,
    )


def test_a_step_that_runs_in_the_background_is_the_one_that_is_blamed(tmp_path):
    multiply = jax.jit(lambda x, w: by_error_if(x)[2] * w @ w @ w / 1e6)
    w, step = jnp.ones((1000, 1000)), nanhunt.watch(multiply, path=tmp_path, on_failure="continue")
    for x in (GOOD, GOOD, BAD, GOOD):
        with pytest.raises(Exception, match="negative") if x is BAD else nullcontext():
            jax.block_until_ready(step(x, w @ w))
    assert (first_finding(tmp_path)["cause"], first_finding(tmp_path)["step"]) == (
        "value-out-of-range",
        2,
    )


PROGRAM = """
import equinox as eqx, jax, jax.numpy as jnp, numpy as np, nanhunt
from jax.experimental import checkify

def descend(w, x):
    return w - 0.01 * jax.grad(lambda w: (x * w).sum() ** 2)(w)

def checked(w, x):
    checkify.check(jnp.all(x >= 0), "negative")
    return descend(w, x)

w, batches = jnp.ones(4), [jnp.array([1, 1, 2.5 - number, 1]) / 9 for number in range(5)]
"""
ENDINGS = {
    "error_if": """
        @nanhunt.watch
        @eqx.filter_jit
        def step(w, x):
            return descend(w, eqx.error_if(x, x < 0, "negative"))
        for x in batches:
            w = step(w, x)
    """,
    "thrown later": """
        step = nanhunt.watch(jax.jit(checkify.checkify(checked)))
        for x in batches:
            error, w = step(w, x)
            error.throw()
    """,
    "thrown after Python": """
        inner = checkify.checkify(jax.jit(checked))
        step = nanhunt.watch(lambda w, x: inner(w, x))
        for x in batches:
            error, w = step(w, x)
            error.throw()
    """,
    "assert before the gradient": """
        @nanhunt.watch
        def step(w, x):
            assert (x >= 0).all(), "negative"
            return jax.jit(descend)(w, x)
        for x in batches:
            w = step(w, x)
    """,
    "never trains": """
        scale = jax.jit(lambda x: 2 * x)
        @nanhunt.watch
        def step(x):
            if (scale(x) < 0).any():
                raise ValueError("negative")
        for x in batches:
            step(x)
    """,
}


@pytest.mark.full
@pytest.mark.parametrize("way", ["watch", "record"])
def test_the_search_of_debug_nans_counts_as_no_step(tmp_path, way):
    text = """
        jax.config.update("jax_debug_nans", True)
        step = nanhunt.watch(eqx.filter_jit(lambda w, x: descend(w, jnp.sqrt(x))))
        for x in batches:
            w = step(w, x)
    """
    (tmp_path / "train.py").write_text(PROGRAM + textwrap.dedent(text))
    command = [*["nanhunt", "record", "--"] * (way == "record"), sys.executable, "train.py"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=300).returncode
    finding = first_finding(tmp_path / "nanhunt-traces")
    assert (finding["cause"], finding["step"]) == ("domain-error", 3)


@pytest.mark.parametrize("way", ["watch", "record"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x == "thrown later" else pytest.mark.full) for x in ENDINGS],
)
def test_a_refusal_that_ends_the_program_is_its_failure(tmp_path, way, name):
    (tmp_path / "train.py").write_text(PROGRAM + textwrap.dedent(ENDINGS[name]))
    command = [*["nanhunt", "record", "--"] * (way == "record"), sys.executable, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == (4 if way == "record" else 1), done.stderr
    assert "negative" in done.stderr
    (finding,) = bisect(tmp_path / "nanhunt-traces")["findings"]
    assert (finding["cause"], finding["step"], finding["samples"]) == ("value-out-of-range", 3, [2])
    assert not finding.get("handled")


def test_an_index_that_checkify_refuses(path):
    gradient = jax.value_and_grad(lambda table, ids: table[ids].sum())
    look_up = jax.jit(checkify.checkify(gradient, checkify.index_checks))
    with pytest.raises(checkify.JaxRuntimeError), nanhunt.record(path, framework="jax"):
        error, _results = look_up(GOOD, np.int32([0, 4, 1]))
        error.throw()
    report = bisect(path)
    assert (report["findings"][0]["cause"], report["warnings"]) == ("index-out-of-range", [])
