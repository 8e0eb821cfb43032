"""Whole programs, which must get the same verdict from `watch` and from `nanhunt record`."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import jax_helpers  # noqa: F401 (its settings reach the programs through the environment)
from helpers import bisect, first_finding

# In step 3 the price is 0 if the loss is to be bad, and the drive is 0 if only the gradient is.
PROGRAM = """
import sys, jax, jax.numpy as jnp, numpy as np, optax, nanhunt

def loss_of(w, drive, price):
    return (jnp.sqrt(drive @ w) - jnp.log(price)).mean() ** 2

def descend(w, drive, price):
    loss, gradient = jax.value_and_grad(loss_of)(w, drive, price)
    return w - 0.01 * gradient, loss

def batches(fault=None, bad=(3,), count=6):
    for number in range(count):
        batch = {"gradient": np.ones((4, 3), "float32"), "loss": np.ones(4, "float32")}
        if fault and number in bad:
            batch[fault][2] = 0
        yield batch.values()

def choose(is_good, new, old):
    return jax.tree.map(lambda a, b: jnp.where(is_good, a, b), new, old)

gradient_of = jax.jit(jax.value_and_grad(loss_of))
w = jnp.ones(3)
"""
LOOP = """
step = nanhunt.watch(step)
for batch in batches({}):
    w, result = step(w, *batch)
"""
SAVE = 'np.save("final.npy", w)'

FAILS = {
    "bad update": "step = jax.jit(descend)" + LOOP.format("'gradient', count=4"),
    "eager": "step = descend" + LOOP.format("'gradient', count=4"),
    "update taken later": """
        step = nanhunt.watch(jax.jit(descend))
        for batch in batches("gradient", count=4):
            new, loss = step(w, *batch)
            if loss < 100:
                w = new
    """,
    "update outside": """
        step = nanhunt.watch(gradient_of)
        for batch in batches("gradient"):
            w = w - 0.01 * step(w, *batch)[1]
    """,
    "exit before the gradient": """
        @nanhunt.watch
        def step(w, *batch):
            if not jnp.isfinite(loss_of(w, *batch)):
                sys.exit("not finite")
            return w - 0.01 * gradient_of(w, *batch)[1]
        for batch in batches("loss"):
            w = step(w, *batch)
    """,
    "break": """
        step = nanhunt.watch(jax.jit(descend))
        for batch in batches("loss"):
            new, loss = step(w, *batch)
            if not np.isfinite(loss):
                break
            w = new
    """,
    "never trains": """
        step = nanhunt.watch(jax.jit(loss_of))
        for batch in batches("loss"):
            print(step(w, *batch))
    """,
    "thread": """
        import threading
        w, step = jax.jit(lambda: jnp.ones(3))(), nanhunt.watch(jax.jit(descend))
        def train(w):
            for batch in batches("gradient"):
                w, loss = step(w, *batch)
            finished.append(True)
        finished, thread = [], threading.Thread(target=train, args=[w])
        thread.start(), thread.join()
        sys.exit(not finished)
    """,
}
HANDLED = {
    "where": """
        @jax.jit
        def step(w, *batch):
            new, loss = descend(w, *batch)
            return choose(jnp.isfinite(loss), new, w), loss
    """,
    "threshold": """
        @jax.jit
        def step(w, *batch):
            loss, gradient = gradient_of(w, *batch)
            return choose(jnp.abs(gradient).sum() < 9, w - 0.01 * gradient, w), loss
    """,
    "python": """
        def step(w, *batch):
            print("called")
            loss, gradient = gradient_of(w, *batch)
            return (w - 0.01 * gradient if np.isfinite(gradient).all() else w), float(loss)
    """,
    "caller": """
        step = nanhunt.watch(jax.jit(descend))
        for batch in batches("loss", (1, 3, 5)):
            new, loss = step(w, *batch)
            if np.isfinite(loss):
                w = new
    """,
}
WARNED = {
    "metric": """
        @jax.jit
        def step(w, drive, price):
            new, value = descend(w, drive, price + 1)
            return new, {"loss": 0 / price.min(), "other": value}
        step = nanhunt.watch(step)
        for batch in batches("loss"):
            w, _ = step(w, *batch)
    """,
    "summed metric": """
        @nanhunt.watch
        @jax.jit
        def step(state, drive, price):
            new, _ = descend(state["w"], drive, price + 1)
            return {"w": new, "sum": state["sum"] + 0 / price.min()}
        state = {"w": w, "sum": jnp.zeros(())}
        for batch in batches("loss"):
            state = step(state, *batch)
    """,
    "evaluation": """
        step, evaluate = nanhunt.watch(jax.jit(descend)), nanhunt.watch(jax.jit(loss_of))
        for good, bad in zip(batches(), batches("loss", (0, 3, 5))):
            print(evaluate(w, *bad))
            w, _ = step(w, *good)
    """,
}
QUIET = {
    "placeholders": """
        @nanhunt.watch
        @jax.jit
        def step(state, labels, *batch):
            lowest = jnp.where(labels[0] > 2, jnp.inf, jnp.minimum(state["lowest"], labels[0]))
            new = state | {"w": descend(state["w"], *batch)[0], "lowest": lowest}
            return new, labels.reshape(2, 1), jnp.where(labels > 0, 0, -jnp.inf)
        state = {"w": w, "lowest": jnp.zeros(()), "best": jnp.float32(np.nan)}
        for number, batch in enumerate(batches()):
            state, *rest = step(state, np.float32([number, np.nan]), *batch)
            print(rest)
    """,
    "loss scale": """
        @nanhunt.watch
        @jax.jit
        def step(w, k, *batch):
            gradient = jax.grad(lambda w: k * loss_of(w, *batch))(w.astype("float16"))
            is_good = jnp.isfinite(gradient).all()
            return choose(is_good, (w - 0.01 * gradient.astype("float32") / k, k), (w, k / 2))
        k = jnp.float32(2**19)
        for batch in batches(count=8):
            w, k = step(w, k, *batch)
        assert 2**10 < k < 2**18
    """,
    "warm-up": """
        optimizer = optax.chain(optax.clip_by_global_norm(1), optax.sgd(lambda n: n // 3 * 0.01))
        @nanhunt.watch(keep_every=4, snapshot_every=3)
        @jax.jit(donate_argnums=(0, 1))
        def step(w, moments, *batch):
            loss, gradient = gradient_of(w, *batch)
            jax.debug.print("called", ordered=True)
            updates, moments = optimizer.update(gradient, moments)
            return w + updates, moments
        moments = optimizer.init(w)
        for batch in batches():
            w, moments = step(w, moments, *batch)
    """,
}
by_both_ways = pytest.mark.parametrize("way", ["watch", "record"])


def each(programs, quick):
    marks = {name: () if name == quick else pytest.mark.full for name in programs}
    params = [pytest.param(name, marks=marks[name]) for name in programs]
    return pytest.mark.parametrize("name", params)


def run(folder, way, text, *options, start=PROGRAM):
    (folder / "train.py").write_text("\n".join([start, textwrap.dedent(text), SAVE]))
    recorder = ["nanhunt", "record", *options, "--"] if way == "record" else []
    command = [*recorder, sys.executable, "train.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def saves_no_nan(folder):
    return all(np.isfinite(np.load(path)).all() for path in folder.glob("*.npy"))


@by_both_ways
@each(FAILS, "update taken later")
def test_a_failure_has_its_trace_and_is_not_saved(tmp_path, way, name):
    done = run(tmp_path, way, FAILS[name])
    assert done.returncode == (4 if way == "record" else 1), done.stderr
    finding = first_finding(tmp_path / "nanhunt-traces")
    assert (finding["step"], finding.get("handled", False)) == (3, False)
    assert "jnp.sqrt" in finding["location"]["code"]
    assert saves_no_nan(tmp_path)


@by_both_ways
@each(HANDLED, "python")
def test_a_skipped_step_is_handled(tmp_path, way, name):
    fault = "'loss'" if name == "where" else "'gradient'"
    loop = "" if name == "caller" else LOOP.format(fault)
    done = run(tmp_path, way, textwrap.dedent(HANDLED[name]) + loop)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("The program dealt with it") == 1
    assert done.stdout.count("called") == 6 * (name == "python")
    if way == "record":
        finding = first_finding(tmp_path / "nanhunt-traces")
        assert finding["handled"] and "jnp.sqrt" in finding["location"]["code"]


@by_both_ways
@each(WARNED, "metric")
def test_a_bad_result_beside_finite_training_is_a_warning(tmp_path, way, name):
    done = run(tmp_path, way, WARNED[name])
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("nanhunt: warning") == 1


@by_both_ways
@each(QUIET, "placeholders")
def test_nothing_is_said_of_a_healthy_run(tmp_path, way, name):
    done = run(tmp_path, way, QUIET[name])
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr
    assert done.stdout.count("called") == 6 * (name == "warm-up")
    assert bisect(tmp_path / "nanhunt-traces")["verdict"] == "clean"


@pytest.mark.full
@by_both_ways
def test_skips_that_never_end_are_a_failure(tmp_path, way):
    loop = LOOP.format("'gradient', range(3, 99), 99") + "    print('step')"
    done = run(tmp_path, way, textwrap.dedent(HANDLED["threshold"]) + loop)
    assert done.returncode != 0 and done.stdout.count("step\n") < 60
    assert first_finding(tmp_path / "nanhunt-traces")["cause"] == "singular-gradient"


@pytest.mark.full
@pytest.mark.parametrize("name", ["bad update", "eager", "update outside"])
def test_record_can_skip_the_bad_update(tmp_path, name):
    done = run(tmp_path, "record", FAILS[name], "--on-failure", "skip")
    assert done.returncode == 4, done.stderr
    assert np.isfinite(np.load(tmp_path / "final.npy")).all()
    assert first_finding(tmp_path / "nanhunt-traces")["step"] == 3


@pytest.mark.full
def test_record_can_ignore_a_result(tmp_path):
    done = run(tmp_path, "record", WARNED["metric"], "--ignore", "loss")
    assert (done.returncode, "warning" in done.stderr) == (0, False), done.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("held = jnp.log(-w)", 4),
        ("held = np.array(jnp.log(-w))", 4),
        ("held = jnp.log(jnp.arange(3.0) - 0.5); print(held[1]); jax.jit(lambda x: x + 1)(w)", 4),
        ("print(jnp.log(-w))", 4),
        ("print(bool(jnp.isnan(jnp.log(-w)).any()))", 4),
        ("print(jnp.log(w))", 0),
        ("logs = 2 * jnp.log(-w); print(jnp.where(w < 0, logs, 0))", 0),
        ("masked = jnp.where(w < 0, w, -jnp.inf); print(masked, bool(jnp.isinf(masked).any()))", 0),
        (
            "x = 2 * jnp.array([1, np.nan]); print(bool(jnp.isnan(x).any()), jnp.nansum(x))",
            0,
        ),
    ],
)
def test_record_judges_a_program_that_compiles_nothing(tmp_path, text, status):
    assert run(tmp_path, "record", text).returncode == status


@pytest.mark.full
@by_both_ways
@pytest.mark.parametrize(
    "function",
    [
        "jax.jit(lambda x: jax.debug.print('{}', jnp.log(x)))",
        "lambda x: bool(jnp.isnan(jnp.log(x)).any())",
    ],
)
def test_a_nan_that_a_step_only_prints_or_tests_is_a_failure(tmp_path, way, function):
    done = run(tmp_path, way, f"step = nanhunt.watch({function}); step(w); step(-w); step(w)")
    assert done.returncode == (4 if way == "record" else 1), done.stderr
    assert first_finding(tmp_path / "nanhunt-traces")["cause"] == "log-of-nonpositive"


@pytest.mark.full
def test_record_follows_a_forked_child(tmp_path):
    text = """
        import multiprocessing
        def train():
            w = jnp.ones(3)
            for batch in batches("gradient"):
                w, loss = jax.jit(descend)(w, *batch)
        child = multiprocessing.get_context("fork").Process(target=train)
        child.start(), child.join()
    """
    done = run(tmp_path, "record", text, start=PROGRAM.replace("w = jnp.ones(3)", "w = 0"))
    assert done.returncode == 4, done.stderr
    assert first_finding(tmp_path / "nanhunt-traces")["step"] == 3
