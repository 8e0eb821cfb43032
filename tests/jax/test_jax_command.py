"""`nanhunt record` on unmodified JAX programs."""

import subprocess
import sys

import pytest

import jax_helpers  # noqa: F401 (its settings reach the programs through the environment)
from helpers import bisect, first_finding, read_summary

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np

def loss_fn(params, x):
    return jnp.sqrt((x * params["w"]).sum(axis=1)).mean()  # root

def descend(params, gradients, rate=0.01):
    return jax.tree.map(lambda p, g: p - rate * g, params, gradients)  # descent

def whole(params, x):
    loss, gradients = jax.value_and_grad(loss_fn)(params, x)
    return descend(params, gradients), loss

compiled, gradient = jax.jit(whole, donate_argnums=0), jax.jit(jax.grad(loss_fn))

def main():
    params = jax.jit(lambda: {"w": jnp.ones(3)})()
    for step in range(6):
        x = np.full((4, 3), step + 1, "float32")
        x[2] *= step != BAD
        STEP
        print(step, params["w"])

main()
"""
COMPILED = "params, _ = compiled(params, x)"
ACCUMULATED = (
    "first = jax.grad(loss_fn)(params, x + 1); total = jax.tree.map(jnp.add, first, first); "
    "total = jax.tree.map(jnp.add, total, jax.grad(loss_fn)(params, x)); "
    "params = descend(params, total)"
)


def record(folder, step, *options, bad=-1):
    (folder / "train.py").write_text(PROGRAM.replace("STEP", step).replace("BAD", str(bad)))
    command = ["nanhunt", "record", "-o", "traces", *options, "--", sys.executable, "train.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def caught(folder, done):
    assert done.returncode == 4, done.stderr
    finding = first_finding(folder / "traces")
    marker = finding["location"]["code"].rpartition("# ")[2]
    return finding["cause"], marker, finding["step"], finding["samples"]


@pytest.mark.parametrize(
    ("step", "bad"),
    [
        (COMPILED, 3),
        ("params, _ = whole(params, x)", 3),
        pytest.param("params, _ = whole(params, x)", 5, marks=pytest.mark.full),
        pytest.param("params = descend(params, gradient(params, x))", 3, marks=pytest.mark.full),
    ],
    ids=["compiled", "eager", "eager, last step", "compiled gradient"],
)
def test_the_bad_step_is_caught(tmp_path, step, bad):
    done = record(tmp_path, step, bad=bad)
    assert caught(tmp_path, done) == ("singular-gradient", "root", bad, [2])
    assert f"\n{bad + 1} [" not in done.stdout


@pytest.mark.parametrize(
    "step",
    [
        "params, _ = jax.pmap(whole, in_axes=(None, 0), out_axes=None)(params, x[None])",
        "params, _ = jax.lax.scan(whole, params, x[None])",
        "params, _ = jax.jit(jax.tree_util.Partial(jax.lax.cond, True, whole, whole))(params, x)",
    ],
    ids=["pmap", "scan", "jitted cond"],
)
def test_a_step_inside_a_function_of_jax_is_caught(tmp_path, step):
    assert caught(tmp_path, record(tmp_path, step, bad=3))[:3] == ("singular-gradient", "root", 3)


@pytest.mark.full
def test_accumulated_gradients_are_one_step(tmp_path):
    assert caught(tmp_path, record(tmp_path, ACCUMULATED, bad=3))[:3] == (
        "singular-gradient",
        "root",
        3,
    )


def test_an_update_outside_the_compiled_call_belongs_to_its_step(tmp_path):
    step = "params = descend(params, gradient(params, 100 * x), 3e38 if step == 2 else 0.01)"
    assert caught(tmp_path, record(tmp_path, step))[:3] == ("overflow", "descent", 2)


@pytest.mark.full
def test_a_nan_made_while_preparing_the_batch_is_blamed_there(tmp_path):
    step = "params, _ = compiled(params, 1 + jnp.log(x))  # prepare"
    done = record(tmp_path, step, bad=3)
    assert caught(tmp_path, done)[:3] == ("log-of-nonpositive", "prepare", 3)


@pytest.mark.full
def test_a_program_without_gradients_is_caught_by_its_state(tmp_path):
    step = 'params = jax.jit(lambda p, x: {"w": p["w"] / x[2]})(params, x)  # divide'
    assert caught(tmp_path, record(tmp_path, step, bad=3))[:3] == ("divide-by-zero", "divide", 3)


def test_a_healthy_program_prints_what_it_does_alone(tmp_path):
    done = record(tmp_path, COMPILED, "--keep-every", "2", "--from-step", "1")
    alone = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    assert (done.returncode, done.stdout) == (0, alone)
    kept = sorted((tmp_path / "traces").glob("*.h5"))
    assert [read_summary(path)["step"] for path in kept] == [2, 4]
    assert bisect(tmp_path / "traces")["verdict"] == "clean"


@pytest.mark.parametrize(("first", "status"), [(5, 0), (6, 3)])
def test_a_run_that_ends_before_the_first_recorded_step_is_no_success(tmp_path, first, status):
    done = record(tmp_path, COMPILED, "--from-step", str(first))
    assert done.returncode == status
    assert (f"ended before --from-step {first}" in done.stderr) == bool(status)


def test_a_batch_in_one_argument_with_the_state_is_still_the_batch(tmp_path):
    step = "params, _ = jax.jit(lambda both: whole(*both))((params, x))"
    assert caught(tmp_path, record(tmp_path, step, bad=3)) == ("singular-gradient", "root", 3, [2])


EVALUATING = """
import jax, jax.numpy as jnp, numpy as np
from nanhunt.jax.core import arrays
from nanhunt.jax.capture.calls import call_log
from nanhunt.jax.launch import steps as launch
from nanhunt.jax.core import offload

# An accelerator on which these arrays are large, and of whose memory NumPy has no view.
jax.default_backend, offload.SPARE_BYTES, launch._MAX_IDLE_BYTES = lambda: "gpu", 0, 10_000
arrays.to_host = np.array

def loss_fn(weight, x):
    return (x @ weight).mean()

step = jax.jit(lambda weight, x: weight - 0.1 * jax.grad(loss_fn)(weight, x))
predict = jax.jit(lambda weight, x: x * weight)
weight = step(jnp.ones(3), jnp.ones((4, 3)))
spoiled = jnp.log(jnp.arange(-1.0, 11).reshape(4, 3))  # log
for number in range(60):
    predict(weight, np.full((41, 3), number, "float32"))
    assert sum(array.shape == (41, 3) for array in jax.live_arrays()) <= 1
    assert len(call_log.CallLog.of_all_threads.calls) < 30
step(weight, spoiled)
"""


def test_an_evaluation_fills_neither_the_device_nor_the_host(tmp_path):
    (tmp_path / "train.py").write_text(EVALUATING)
    command = ["nanhunt", "record", "-o", "traces", "--", sys.executable, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert caught(tmp_path, done)[:3] == ("log-of-nonpositive", "log", 1)
