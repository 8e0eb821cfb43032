"""Times the recording and the bisection of the gradient of a long scan, and measures their memory.

    python bench/record_jax_scan.py [STEPS ...]

Each length runs in a process of its own. Times are CPU seconds, compilation included.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def record(steps: int, path: str) -> None:
    import jax
    import jax.numpy as jnp
    import numpy as np

    import nanhunt

    def loss(params, inputs):
        def advance(state, x):
            state = jnp.tanh(state @ params["mixing"] + x * params["gain"])
            return state, jnp.linalg.norm(state * x)

        return jax.lax.scan(advance, jnp.zeros(8), inputs)[1].mean()

    rng = np.random.default_rng(0)
    params = {"mixing": 0.2 * rng.normal(size=(8, 8)).astype("float32"), "gain": jnp.ones(8)}
    inputs = rng.normal(size=(steps, 8)).astype("float32")
    inputs[steps * 3 // 4] = 0
    gradient = jax.jit(jax.grad(loss))
    jax.block_until_ready(gradient(params, inputs))
    before, began = peak_megabytes(), time.process_time()
    with nanhunt.record(path):
        gradient(params, inputs)
    print(json.dumps([time.process_time() - began, peak_megabytes() - before]))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def bisect(path: Path) -> tuple[dict, float, float]:
    command = ["nanhunt", "bisect", str(path), "--format", "json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    report = json.load(process.stdout)
    usage = os.wait4(process.pid, 0)[2]
    return report, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(lengths: list[int]) -> None:
    print("  steps      ops  record s  added MB  trace MB  bisect s  peak MB  finding")
    for steps in lengths:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "trace.h5"
            command = [sys.executable, __file__, "--record", str(steps), str(path)]
            seconds, memory = json.loads(subprocess.check_output(command))
            report, bisect_seconds, bisect_memory = bisect(path)
            finding = report["findings"][0]
            print(
                f"{steps:7} {report['ops']['total']:8} {seconds:9.1f} {memory:9.0f} "
                f"{path.stat().st_size / 1e6:9.1f} {bisect_seconds:9.1f} {bisect_memory:8.0f}  "
                f"{finding['cause']} in pass {finding['iteration']}",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--record"]:
        record(int(sys.argv[2]), sys.argv[3])
    else:
        main([int(steps) for steps in sys.argv[1:]] or [5_000, 10_000, 20_000])
