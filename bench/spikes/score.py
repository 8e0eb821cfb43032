#!/usr/bin/env python3
"""Scores nanhunt on finite trainings whose spikes are known.

Each program runs alone and with spikes on, and must print the same and exit 0. A healthy one must
leave a clean run. For the others, the first finding must have the cause, the step and the rows.
"""

import argparse
import fnmatch
import itertools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WATCH = """
import nanhunt, train
train.train_step = nanhunt.watch(train.train_step, spikes=True)
train.main()
"""
CALLBACK = """
import train, nanhunt.keras
train.main([nanhunt.keras.Watch(spikes=True)])
"""


def run(folder, *command):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True)


def train(folder, truth, via):
    if via == "record":
        return run(folder, "nanhunt", "record", "--spikes", "--", sys.executable, "train.py")
    is_fit = truth.get("way") == "keras-callback"
    return run(folder, sys.executable, "-c", CALLBACK if is_fit else WATCH)


def misses(report, truth):
    if truth["healthy"] or not report["findings"]:
        is_right = truth["healthy"] and report["verdict"] == "clean"
        return [] if is_right else [f"{report['verdict']} at step {report['step']}"]
    finding, (first, last) = report["findings"][0], truth["steps"]
    holds = {
        "cause": finding["cause"] in truth["causes"],
        "step": first <= finding["step"] <= last,
        "samples": truth["samples"] in (None, finding["samples"]),
    }
    return [f"{name} {finding[name]}" for name, is_right in holds.items() if not is_right]


def score(program, truth, seed, via):
    with tempfile.TemporaryDirectory() as folder:
        source = program.read_text().replace("SEED = 0", f"SEED = {seed}")
        Path(folder, "train.py").write_text(source)
        watched = train(folder, truth, via)
        if watched.returncode != 0:
            return [f"exit {watched.returncode}: {watched.stderr[-200:]}"]
        if watched.stdout != run(folder, sys.executable, "train.py").stdout:
            return ["it prints other values than it does alone"]
        bisected = run(folder, "nanhunt", "bisect", "--format", "json")
        return misses(json.loads(bisected.stdout), truth) if bisected.stdout else [bisected.stderr]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of programs with a truth.json")
    parser.add_argument("--only", default="*", metavar="GLOB")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--via", choices=["watch", "record"], default="watch")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--need", type=float, default=1, metavar="SHARE")
    options = parser.parse_args()
    truths = json.loads((options.folder / "truth.json").read_text())
    cases = list(itertools.product(fnmatch.filter(truths, options.only), options.seeds))
    if not cases:
        parser.error("no program matches")

    def score_case(case):
        name, seed = case
        problems = score(options.folder / f"{name}.py", truths[name], seed, options.via)
        print(f"{name}, seed {seed}: {'; '.join(problems) or 'ok'}", flush=True)
        return not problems

    with ThreadPoolExecutor(options.jobs) as pool:
        held = sum(pool.map(score_case, cases))
    print(f"{held} of {len(cases)} hold")
    return int(held < options.need * len(cases))


if __name__ == "__main__":
    sys.exit(main())
