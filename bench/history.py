#!/usr/bin/env python3
"""What the history of a long run costs: time for each step, the log's size, and time to read it.

    python bench/history.py [--steps 1000000] [CASE ...]

The steps are made-up numbers, taken through the policy that `watch` uses, with a made-up clock.
Reading is compared with Python's `json` on the same log. A missed target exits 1.
"""

import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from nanhunt import runlog
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.policy import CheckedStep, Policy
from nanhunt.step.rule import Reading

MOST_BYTES, MOST_SECONDS = 6_000_000, 1


class Case(NamedTuple):
    step_seconds: float
    parameters: int = 20
    ranks: int = 1


CASES = {
    "fast": Case(0.001),
    "slow": Case(10),
    "parameters": Case(0.1, parameters=1000),
    "ranks": Case(0.1, ranks=64),
}


def write_steps(folder: Path, case: Case, steps: int, rank: int) -> float:
    """With a spike of one step at 70%, and NaN at the end. Gives the CPU time of a step."""
    noise = random.Random(rank)
    policy = Policy(WatchOptions(path=folder), "pytorch")
    policy.store.rank_fields = {"rank": rank, "world_size": case.ranks}
    norms = {f"model.layers.{x}.mlp.up_proj.weight": noise.random() for x in range(case.parameters)}
    step = 0
    with mock.patch("time.monotonic", lambda: step * case.step_seconds):
        began = time.process_time()
        for step in range(steps):
            reading = Reading(trains=True, updates=True, gradient_norms=norms)
            reading.loss = 50 if step == spike_at(steps) else 2 + noise.random()
            reading.gradient_norm, reading.learning_rate = 1 + noise.random(), 1 - step / steps
            if step % 64 == 0:
                reading.parameter_norm, reading.parameter_norms = 100 + math.sqrt(step), norms
            if step == steps - 1:
                reading.loss, reading.faults = math.nan, [{"kind": "loss", "name": "loss"}]
            policy.judge(CheckedStep(step, reading, lambda failure: None))
        runlog.close_all()
        return (time.process_time() - began) / steps


def spike_at(steps: int) -> int:
    return steps * 7 // 10 + 1


def write_run(folder: Path, case: Case, steps: int) -> tuple[Path, float]:
    """All ranks but the first write the same lines, so one stands in for them."""
    seconds = write_steps(folder / "first", case, steps, 0)
    (log,) = (folder / "first").iterdir()
    if case.ranks > 1:
        write_steps(folder / "other", case, steps, 1)
        own, other = (
            list(map(json.loads, (folder / name / log.name).read_text().splitlines()))
            for name in ("first", "other")
        )
        lines = (
            json.dumps(line | {"rank": rank, "process": f"{rank:014}"}, separators=(",", ":"))
            for rank in range(case.ranks)
            for line in (other if rank else own)
        )
        log.write_text("\n".join(lines) + "\n")
    return log, seconds


def time_reading(log: Path, form: str) -> tuple[float, str]:
    began = time.perf_counter()
    command = ["nanhunt", "history", str(log), "--format", form]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - began, output


def measure(name: str, steps: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        log, step_seconds = write_run(Path(folder), CASES[name], steps)
        size = log.stat().st_size
        began = time.perf_counter()
        for line in log.read_text().splitlines():
            json.loads(line)
        peer = time.perf_counter() - began
        seconds, text = min(time_reading(log, "text") for _ in range(3))
        page_seconds, _ = min(time_reading(log, "html") for _ in range(3))
    print(
        f"{name}: {step_seconds * 1e6:.1f} µs a step; {size / 1e6:.2f} MB; text in {seconds:.2f} s,"
        f" {seconds / peer:.1f} times json.loads; HTML in {page_seconds:.2f} s"
    )
    has_spike = f"highest 50 at step {spike_at(steps)}" in text
    return has_spike and size <= MOST_BYTES and max(seconds, page_seconds) <= MOST_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--steps", type=int, default=1_000_000)
    options = parser.parse_args()
    missed = [name for name in options.cases or CASES if not measure(name, options.steps)]
    if missed:
        print("missed a target:", ", ".join(missed))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
