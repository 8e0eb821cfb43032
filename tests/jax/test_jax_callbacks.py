"""Steps that print their loss, or get their data from an `io_callback`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import nanhunt
from helpers import bisect, first_finding
from jax_helpers import record_call
from nanhunt.jax.capture import interpreter

SHOWS = {
    "print": partial(jax.debug.print, "{}"),
    "callback": partial(jax.debug.callback, float),
    "io_callback": partial(io_callback, lambda _: None, None),
}


def watch(function, folder):
    return nanhunt.watch(function, path=folder, diagnosis_seconds=0)


@pytest.mark.parametrize("name", SHOWS)
def test_a_loss_that_is_only_shown_is_checked(name, tmp_path):
    def loss_of(w, shares):
        # The entropy of the targets has no gradient, and is NaN for a share of 0.
        return (w**2).sum() + (shares * jnp.log(shares)).sum()

    @partial(jax.jit, donate_argnums=0)
    def step(w, shares):
        loss, gradient = jax.value_and_grad(loss_of)(w, shares)
        SHOWS[name](loss)
        # A metric that is always NaN must not hide the loss.
        SHOWS[name](jnp.sqrt(-shares[0]))
        return w - 0.1 * gradient

    w, watched = jnp.ones(3), watch(step, tmp_path)
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        for share in (0.5, 0.5, 0.5, 0.0, 0.5):
            w = watched(w, np.float32([0.5, share]))
    finding = first_finding(caught.value.trace)
    assert (finding["step"], finding["cause"]) == (3, "log-of-nonpositive")


class Loader:
    def __init__(self, bad=None):
        self.calls, self._bad = 0, bad

    def next_batch(self):
        self.calls += 1
        return np.full(3, -1 if self.calls == self._bad else self.calls, "float32")

    def update(self, w, _=None):
        x = io_callback(self.next_batch, jax.ShapeDtypeStruct((3,), "float32"), ordered=True)
        loss, gradient = jax.value_and_grad(lambda w: ((w - jnp.log(x)) ** 2).sum())(w)
        # The mask makes nanhunt look into the step.
        return w - 0.1 * gradient, (loss, jnp.where(jnp.arange(3) > 0, x, -jnp.inf))

    def step(self, way):
        in_loop = partial(jax.lax.scan, self.update, length=3)
        return {"eager": self.update, "jit": jax.jit(self.update), "scan": jax.jit(in_loop)}[way]


each_way = pytest.mark.parametrize("way", ["eager", "jit", "scan"])


def train(step):
    w = jnp.ones(3)
    for _ in range(5):
        w, _ = step(w)
    return np.asarray(w)


@each_way
def test_an_io_callback_is_called_as_often_as_without_nanhunt(way, tmp_path):
    alone, watched = Loader(), Loader()
    np.testing.assert_array_equal(train(watch(watched.step(way), tmp_path)), train(alone.step(way)))
    assert watched.calls == alone.calls


@each_way
def test_a_trace_has_what_the_io_callback_gave(way, tmp_path):
    loader = Loader(bad=2 if way == "scan" else 1)
    record_call(tmp_path / "trace.h5", loader.step(way), jnp.ones(3))
    assert first_finding(tmp_path / "trace.h5")["cause"] == "log-of-nonpositive"
    assert loader.calls == (3 if way == "scan" else 1)


def test_results_too_large_to_keep_make_the_call_opaque(tmp_path, monkeypatch):
    monkeypatch.setattr("nanhunt.jax.capture.calls.callbacks._MAX_KEPT_BYTES", 0)
    loader = Loader(bad=1)
    record_call(tmp_path / "trace.h5", loader.step("jit"), jnp.ones(3))
    assert loader.calls == 1
    assert bisect(tmp_path / "trace.h5")["findings"][0]["cause"] == "unknown"


@pytest.mark.parametrize("bad", [1, 400, 900])
def test_an_iteration_of_a_long_loop_has_its_own_result(bad, tmp_path):
    loader = Loader(bad)
    loop = jax.jit(partial(jax.lax.scan, loader.update, length=1000))
    record_call(tmp_path / "trace.h5", loop, jnp.ones(3))
    assert first_finding(tmp_path / "trace.h5")["cause"] == "log-of-nonpositive"
    assert loader.calls == 1000


class Epochs(Loader):
    """A loader that also decides when each epoch ends."""

    def __init__(self, length, bad):
        super().__init__(bad)
        self._length, self._asked = length, 0

    def has_more(self):
        self._asked += 1
        return np.bool_(self._asked % (self._length + 1))

    def epoch(self, total, _):
        def add(total):
            x = io_callback(self.next_batch, jax.ShapeDtypeStruct((3,), "float32"), ordered=True)
            return total + jnp.log(x)

        ask = partial(io_callback, self.has_more, jax.ShapeDtypeStruct((), bool), ordered=True)
        return jax.lax.while_loop(lambda _: ask(), add, total), None


@pytest.mark.parametrize("length", [4, 512, 1101])
@pytest.mark.parametrize("outer_limit", [5, 10_000])
def test_a_long_loop_ends_where_its_io_callback_said(length, outer_limit, tmp_path, monkeypatch):
    monkeypatch.setattr(interpreter, "_MAX_WHILE_OPS", 5)
    monkeypatch.setattr(interpreter, "_MAX_SCAN_OPS", outer_limit)
    loader = Epochs(length, bad=2 * length)
    epochs = jax.jit(partial(jax.lax.scan, loader.epoch, length=2))
    record_call(tmp_path / "trace.h5", epochs, jnp.ones(3))
    finding = first_finding(tmp_path / "trace.h5")
    assert (finding["cause"], finding["iteration"]) == ("log-of-nonpositive", [1, length - 1])
    assert loader.calls == 2 * length
