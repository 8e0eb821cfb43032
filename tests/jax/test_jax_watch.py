"""`nanhunt.watch` on JAX steps."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nanhunt
from helpers import bisect, by_name, first_finding, marked_line, read_graph, read_summary, replay
from jax_helpers import normal

# What goes wrong inside nanhunt becomes a warning.
pytestmark = [pytest.mark.filterwarnings("error::RuntimeWarning"), pytest.mark.usefixtures("lag")]


def batches(count, bad=None):
    for step in range(count):
        x = np.abs(normal(4, 3, seed=step)) + 0.5
        if step == bad:
            x[2] = 0
        yield x


def loss_fn(params, x):
    return jnp.linalg.norm(x * params["w"], axis=1).mean()  # norm


def update(params, key, x):
    key, noise = jax.random.split(key)
    loss, gradients = jax.value_and_grad(loss_fn)(params, x * jax.random.uniform(noise))
    return {"w": params["w"] - 0.1 * gradients["w"]}, key, loss


DONATING, KEEPING = jax.jit(update, donate_argnums=(0, 1)), jax.jit(update)


def train(step, count=12, bad=None):
    params, key = {"w": jnp.ones(3)}, jax.random.key(0)
    for x in batches(count, bad):
        params, key, _ = step(params, key, x)
    if hasattr(step, "check"):
        step.check()
    return np.asarray(params["w"])


def assert_caught_at(folder, step):
    finding = first_finding(folder)
    assert (finding["cause"], finding["step"]) == ("singular-gradient", step)
    assert (finding["location"]["line"], finding["samples"]) == (marked_line("norm"), [2])


@pytest.mark.parametrize("step", [DONATING, KEEPING], ids=["donating", "keeping"])
@pytest.mark.parametrize("snapshot_every", ["auto", 5])
def test_the_step_of_birth_is_traced(tmp_path, step, snapshot_every, size):
    watched = nanhunt.watch(step, path=tmp_path, snapshot_every=snapshot_every)
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        train(watched, bad=8)
    assert_caught_at(tmp_path, 8)
    graph = read_graph(caught.value.trace)
    assert {name: entry["role"] for name, entry in by_name(graph["inputs"]).items()} == {
        "params.w": "parameter",
        "x": "batch",
        "random.1": "random",
    }
    assert [entry["name"] for entry in graph["outputs"]] == [
        "loss",
        "grad.params.w",
        "new.params.w",
    ]
    assert [entry["step"] for entry in graph["history"]] == list(range(8))


@pytest.mark.parametrize("step", [DONATING, KEEPING], ids=["donating", "keeping"])
def test_a_failure_is_raised_before_its_state_is_assigned(tmp_path, step, request):
    watched = nanhunt.watch(step, path=tmp_path)
    params, key, returned = {"w": jnp.ones(3)}, jax.random.key(0), 0
    with pytest.raises(nanhunt.NonFiniteError):
        for x in batches(9, bad=2):
            params, key, _ = watched(params, key, x)
            returned += 1
    assert returned == 2 + (step is DONATING and "busy" in request.node.name)
    assert_caught_at(tmp_path, 2)


def test_healthy_training_computes_the_same_bits(tmp_path):
    watched = nanhunt.watch(DONATING, path=tmp_path, keep_every=5)
    np.testing.assert_array_equal(train(watched), train(DONATING))
    assert [read_summary(path)["step"] for path in sorted(tmp_path.glob("*.h5"))] == [0, 5, 10]
    assert bisect(tmp_path)["verdict"] == "clean"


def test_donation_goes_on(tmp_path):
    watched = nanhunt.watch(DONATING, path=tmp_path)
    state = {"w": jnp.ones(3)}, jax.random.key(0)
    for x in batches(3):
        given, state = state, watched(*state, x)[:2]
        assert given[0]["w"].is_deleted()


@pytest.mark.parametrize("bad", [0, 4])
def test_skip_gives_back_the_state_from_before_the_bad_step(tmp_path, bad):
    watched = nanhunt.watch(DONATING, path=tmp_path, on_failure="skip", diagnosis_seconds=0)
    params, key = {"w": jnp.ones(3)}, jax.random.key(0)
    for number, x in enumerate(batches(7, bad)):
        if number != bad:
            params, key, _ = KEEPING(params, key, x)
    np.testing.assert_array_equal(train(watched, 7, bad), params["w"])
    assert_caught_at(tmp_path, bad)


def test_a_batch_buffer_that_is_written_again_is_kept_as_it_was(tmp_path):
    watched = nanhunt.watch(DONATING, path=tmp_path, snapshot_every=100)
    state, buffer = ({"w": jnp.ones(3)}, jax.random.key(0)), np.empty((4, 3), "float32")
    with pytest.raises(nanhunt.NonFiniteError):
        for x in batches(12, bad=6):
            buffer[:] = x
            state = jax.block_until_ready(watched(*state, buffer))[:2]
        watched.check()
    assert_caught_at(tmp_path, 6)


def test_one_element_written_into_a_large_batch_spoils_no_earlier_step(tmp_path):
    @partial(jax.jit, donate_argnums=0)
    def step(w, x):
        loss, gradient = jax.value_and_grad(lambda w: ((jnp.log(x) @ w) ** 2).mean())(w)
        return w - 1e-4 * gradient, loss

    watched = nanhunt.watch(step, path=tmp_path, snapshot_every=100, diagnosis_seconds=0)
    w, buffer = jnp.ones(600), np.full((32, 600), 2, "float32")
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        for number in range(12):
            buffer[7, 11] = -1 if number == 9 else 2
            w, _ = jax.block_until_ready(watched(w, buffer))
    (finding,) = bisect(caught.value.trace)["findings"]
    assert (finding["step"], finding["cause"]) == (9, "log-of-nonpositive")


@pytest.mark.parametrize("edits_state", [False, True])
def test_state_handed_on_whole_is_followed(tmp_path, edits_state):
    watched = nanhunt.watch(DONATING, path=tmp_path, snapshot_every=100)
    params, key = {"w": jnp.ones(3)}, jax.random.key(0)
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        for number, x in enumerate(batches(12, bad=6)):
            if edits_state:
                params["w"] = params["w"] * 2
            if number == 6:
                given = np.array(params["w"] + 0)
            params, key, _ = watched(params, key, x)
        watched.check()
    stored = replay(caught.value.trace).outputs
    assert_caught_at(tmp_path, 6)
    expected = KEEPING({"w": given}, sixth_key(), list(batches(7, bad=6))[6])[2]
    np.testing.assert_allclose(stored["loss"], expected, 1e-6)


def sixth_key():
    key = jax.random.key(0)
    for _ in range(6):
        key = jax.random.split(key)[0]
    return key


def test_state_in_an_attribute_is_followed(tmp_path):
    class Trainer:
        def __init__(self):
            self.params, self.key = {"w": jnp.ones(3)}, jax.random.key(0)

        @nanhunt.watch(path=tmp_path, snapshot_every=4)
        def step(self, x):
            self.params, self.key, loss = DONATING(self.params, self.key, jnp.asarray(x))
            return float(loss)

    trainer = Trainer()
    with pytest.raises(nanhunt.NonFiniteError) as caught:
        for x in batches(9, bad=6):
            trainer.step(x)
    assert_caught_at(tmp_path, 6)
    assert "grad.params.w" in by_name(read_graph(caught.value.trace)["outputs"])
    assert np.isfinite(trainer.params["w"]).all()


def test_an_update_that_a_finiteness_test_discards_is_no_failure(tmp_path):
    optimizer = optax.apply_if_finite(optax.sgd(0.1), 5)

    @nanhunt.watch(path=tmp_path, keep_every=3)
    @jax.jit
    def step(params, opt_state, x):
        loss, gradients = jax.value_and_grad(loss_fn)(params, x)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss, optax.tree.norm(gradients)

    params = {"w": jnp.ones(3)}
    opt_state = optimizer.init(params)
    for x in [*batches(3, bad=1), *batches(3, bad=0)]:
        params, opt_state, *_ = step(params, opt_state, x)
    step.check()
    assert opt_state.total_notfinite == 2
    assert bisect(tmp_path)["verdict"] == "clean"
    last = by_name(read_graph(max(tmp_path.glob("*.h5")))["outputs"])
    assert last["grad.params.w"]["excused"]


def test_deliberate_infinities_in_state_and_results_are_no_failure(tmp_path):
    @nanhunt.watch(path=tmp_path)
    @jax.jit
    def step(state, x):
        logits = jnp.where(x > 1, x, -jnp.inf)
        return {"best": jnp.minimum(state["best"], jnp.array([x.sum(), jnp.inf]))}, logits

    state = {"best": jnp.full(2, jnp.inf)}
    for x in batches(5):
        state, _ = step(state, x)
    step.check()
    assert not list(tmp_path.glob("*.h5"))


def test_nan_in_the_starting_state_is_named(tmp_path):
    watched = nanhunt.watch(KEEPING, path=tmp_path)
    with pytest.raises(nanhunt.NonFiniteError):
        watched({"w": jnp.array([1, np.nan, 1])}, jax.random.key(0), next(batches(1)))
        watched.check()
    finding = first_finding(tmp_path)
    assert (finding["cause"], finding["tensor"]) == ("nonfinite-state", "params.w")


def test_a_watched_function_can_be_traced(tmp_path):
    watched = nanhunt.watch(update, path=tmp_path)
    np.testing.assert_array_equal(train(jax.jit(watched), 2), train(KEEPING, 2))


def test_a_rerun_leaves_refs_as_the_run_left_them(tmp_path):
    @nanhunt.watch(path=tmp_path, on_failure="continue", snapshot_every=4, diagnosis_seconds=0)
    @jax.jit
    def step(calls, x):
        calls[...] += 1
        return jnp.log(x).sum()

    calls = jax.new_ref(jnp.zeros(()))
    for x in batches(8, bad=6):
        step(calls, x)
    step.check()
    assert calls[...] == 8
    assert first_finding(tmp_path)["step"] == 6


def test_state_that_only_the_first_step_could_not_donate_is_kept_for_a_skip(tmp_path):
    def descend(state, x):
        gradients = jax.grad(loss_fn)({"w": state["w"]}, x)
        return {"w": state["w"] - 0.1 * gradients["w"], "count": state["count"] + 1}

    step = nanhunt.watch(jax.jit(descend, donate_argnums=0), path=tmp_path, on_failure="skip")
    state = {"w": jnp.ones(3), "count": jnp.zeros(4, "int32")}
    view = np.asarray(state["count"])
    for x in batches(4, bad=1):
        state = step(state, x)
    assert np.isfinite(state["w"]).all()
    assert (state["count"][0], view[0]) == (3, 0)


def test_a_step_that_runs_in_another_thread_is_not_blamed_on_the_data(tmp_path):
    with ThreadPoolExecutor(1) as pool, pytest.raises(nanhunt.NonFiniteError):
        train(
            nanhunt.watch(lambda *args: pool.submit(KEEPING, *args).result(), path=tmp_path), bad=3
        )
    report = bisect(tmp_path)
    assert (report["verdict"], report["findings"]) == ("inconclusive", [])
    assert any("another thread" in note for note in report["notes"])


def test_one_more_infinity_than_the_mask_has_is_a_fault(tmp_path):
    mask = jnp.array([True, True, False])
    infer = nanhunt.watch(jax.jit(lambda x: jnp.where(mask, jnp.log(x), -jnp.inf)), path=tmp_path)
    for step in range(8):
        infer(jnp.array([1.0, step != 5, 3.0]))
    with pytest.raises(nanhunt.NonFiniteError, match="(?s)step 5 .*log-of-nonpositive"):
        infer.check()


@pytest.mark.parametrize("period", [3, 40], ids=["known-count", "many-counts"])
def test_a_mask_that_varies_hides_no_infinity(period, tmp_path):
    def masked_log(x, length):
        return jnp.where(jnp.arange(64) < length, jnp.log(x), -jnp.inf)

    infer = nanhunt.watch(jax.jit(masked_log), path=tmp_path)
    for step in range(30):
        infer(jnp.ones(64).at[0].set(step != 25), 50 - step % period)
    with pytest.raises(nanhunt.NonFiniteError, match="(?s)step 25 .*log-of-nonpositive"):
        infer.check()


def test_a_donating_step_without_snapshots_says_why_it_is_not_run_again(tmp_path):
    watched = nanhunt.watch(DONATING, path=tmp_path, snapshot_every=0)
    with (
        pytest.warns(RuntimeWarning, match="snapshot_every=0 keeps no copy"),
        pytest.raises(nanhunt.NonFiniteError),
    ):
        train(watched, bad=3)
