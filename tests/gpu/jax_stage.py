"""The stage of run.py that needs JAX, Flax and Optax. Usage: jax_stage.py cuda|cpu [WORD...]

It prints one line for each result, and exits 1 if one of them failed. Words choose the checks.
"""

import gc
import logging
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_trainings
import nanhunt
from jax_trainings import PERCEPTRON, TRAININGS
from reports import DEVICES, expect_cause, expect_gradients, report_of

WATCHED = ("perceptron, AdamW", "cuDNN attention, bfloat16", "convolutions")


def check_replay(name):
    training = TRAININGS[name]
    state, batch = training.start(), training.batch(0)
    gradients = jax.jit(jax.grad(training.loss))(state["params"], batch)
    with nanhunt.record("trace.h5"):
        jax.jit(training.step)(state, batch)
    by_name = {
        ".".join(["state.params", *(key.key for key in keys)]): np.asarray(gradient)
        for keys, gradient in jax.tree.leaves_with_path(gradients)
    }
    return expect_gradients(by_name, training.tolerance)


def check_watch(name, donates=True):
    training = TRAININGS[name]
    step = nanhunt.watch(jax.jit(training.step, donate_argnums=(0,) if donates else ()))
    state = training.start()
    try:
        for number in range(8):
            state, _ = step(state, training.batch(number, 0 if number == 5 else 1e3))
        step.check()
    except nanhunt.NonFiniteError as error:
        assert error.step == 5, error
        expect_cause("unsafe-where", error.trace)
        return "it caught a planted fault"
    raise AssertionError("watch missed the fault")


def check_command():
    command = ["nanhunt", "record", "--", sys.executable, jax_trainings.__file__]
    done = subprocess.run(command, capture_output=True, text=True)
    traces = list(Path().rglob("*.h5"))
    assert done.returncode == 4 and len(traces) == 1, (traces, done.stderr)
    expect_cause("unsafe-where", traces[0])
    return "it caught a planted fault"


def check_bad_label():
    state, batch = PERCEPTRON.start(), PERCEPTRON.batch(0)
    batch["labels"] = batch["labels"].at[3].set(16)
    with nanhunt.record("trace.h5"):
        _, loss = jax.jit(PERCEPTRON.step)(state, batch)
    expect_cause("label-out-of-range", "trace.h5")
    return f"the loss is {loss}"


def check_edges():
    """Where devices differ: denormals, indexes out of range, and casts of NaN and Inf."""
    tiny = np.float32([1e-40, -1e-42, 2e-38, 1.0])
    wild = np.float32([np.nan, np.inf, -np.inf, 1e20])
    at = np.int32([-9, -1, 4, 1])

    def edges(tiny, wild, at):
        return {
            "half": tiny * 0.5,
            "log": jnp.log(tiny),
            "root": jnp.sqrt(tiny),
            "rsqrt": jax.lax.rsqrt(tiny),
            "ratio": tiny / tiny[::-1],
            "exp": jnp.exp(at * 11.0),
            "positive": tiny > 0,
            "narrow": tiny.astype("bfloat16") * 0.5,
            "cast": wild.astype("int32"),
            "max": jnp.maximum(wild, 0),
            "clamped": tiny[at],
            "filled": jnp.take(tiny, at),
            "dropped": tiny.at[at].add(1.0),
        }

    with nanhunt.record("trace.h5", framework="jax"):
        result = jax.jit(edges)(tiny, wild, at)
    wrong = []
    for device in DEVICES:
        report_of("replay", "--device", device, "--save", device)
        for name, want in result.items():
            got, want = np.load(f"{device}/result.{name}.npy"), np.asarray(want, "float64")
            if not np.allclose(got, want, rtol=1e-2, atol=0, equal_nan=True):
                wrong.append(f"{name} on {device}: {got}, but JAX gave {want}")
    assert not wrong, "\n".join(wrong)
    return f"half of 1e-40 is {np.asarray(result['half'])[0]:.0e}, in JAX and in the replay"


def device_bytes():
    gc.collect()
    statistics = jax.devices()[0].memory_stats() or {}
    live = sum(array.nbytes for array in jax.live_arrays())
    return np.array([statistics.get(key, live) for key in ("bytes_in_use", "peak_bytes_in_use")])


def check_memory(donates):
    """The peak never falls, so the plain training comes first."""
    width = 64 if jax.default_backend() == "cpu" else 2048
    training = PERCEPTRON._replace(
        model=jax_trainings.Perceptron(width, 8), inputs=jax_trainings.normal(width // 4, width)
    )
    compiled = jax.jit(training.step, donate_argnums=(0,) if donates else ())

    def used_by(step, floors):
        state = training.start()
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        for number, floor in enumerate(floors):
            state, _ = jax.block_until_ready(step(state, training.batch(number, floor)))
        getattr(step, "check", tuple)()
        return device_bytes() / size

    plain = used_by(compiled, [1e3] * 20)
    held, peak = used_by(nanhunt.watch(compiled, on_failure="continue"), [1e3] * 20) - plain
    _, failing = used_by(nanhunt.watch(compiled, on_failure="continue"), [1e3] * 3 + [0]) - plain
    text = (
        f"in copies of the state, watch adds {held:.2f} between steps, {peak:.2f} at the peak "
        f"and {failing:.2f} while it records"
    )
    assert list(Path().rglob("*.h5")), "watch missed the fault"
    assert jax.default_backend() == "cpu" or max(held, peak) < 0.25, text
    # Without donation the step's old and new state stay, beside those of the re-run.
    assert jax.default_backend() == "cpu" or failing < 0.25 + (not donates), text
    return text


CHECKS = {
    **{f"replay of {name}": (check_replay, name) for name in TRAININGS},
    **{f"watch of {name}": (check_watch, name) for name in WATCHED},
    "watch without donation": (check_watch, "perceptron, AdamW", False),
    "nanhunt record": (check_command,),
    "a bad label": (check_bad_label,),
    "edges": (check_edges,),
    "memory with donation": (check_memory, True),
    "memory without donation": (check_memory, False),
}


def run_check(name):
    """In a process of its own, since most of the time goes into compiling."""
    check, *args = CHECKS[name]
    folder, start = str(list(CHECKS).index(name)), time.monotonic()
    os.mkdir(folder)
    os.chdir(folder)
    logging.basicConfig(filename="nanhunt.log")
    logging.getLogger("nanhunt").setLevel(logging.DEBUG)
    with open("stderr.log", "w") as log:
        os.dup2(log.fileno(), 2)
    try:
        print(f"ok    {name}: {check(*args)} ({time.monotonic() - start:.0f} s)", flush=True)
    except Exception:
        logs = "".join(Path(log).read_text()[-1000:] for log in ("nanhunt.log", "stderr.log"))
        print(
            f"FAIL  {name}, in folder {folder}\n{traceback.format_exc()[:4000]}{logs}", flush=True
        )
        return False
    return True


def main(device, *words):
    # Other stages share the card, and JAX would take three quarters of it.
    os.environ.update(JAX_PLATFORMS=f"{device},cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if device == "cpu":
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    print(f"JAX {jax.__version__} on {device}", flush=True)
    names = [name for name in CHECKS if not words or any(word in name for word in words)]
    workers = min(len(names), len(os.sched_getaffinity(0))) if device == "cuda" else 1
    with multiprocessing.get_context("spawn").Pool(workers, maxtasksperchild=1) as pool:
        return int(not all(pool.map(run_check, names, chunksize=1)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
