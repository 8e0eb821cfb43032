#!/usr/bin/env python3
"""Tests and times nanhunt on a GPU, in at most 11 minutes. It needs CUDA 13, PyTorch and h5py."""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

BUNDLE = Path(__file__).resolve().parent
# It counts the process's threads, and CUDA starts some.
KERNEL_TESTS = [BUNDLE / "bin" / "kernels_test", "--test-case-exclude=OpenBLAS*"]
SANITIZED_CASES = {
    "memcheck": "moves agree*,*along axes*,products agree*,started bodies*,a chain of*",
    "racecheck": "*along axes*,a chain of*",
}
LARGEST_KEPT_FILE = 2 << 20


class Stage(NamedTuple):
    name: str
    seconds: int
    command: list | None  # None if its tool is missing.
    tool: str = "compute-sanitizer"


def plan(torch_device):
    """Groups of stages that run side by side. The groups' limits add up to 660 seconds."""
    search_path = f"{os.environ['PATH']}{os.pathsep}/usr/local/cuda/bin"
    sanitizer = shutil.which("compute-sanitizer", path=search_path)
    checks = [Stage("kernels", 240, [*KERNEL_TESTS, "--abort-after=200"])]
    for tool, cases in SANITIZED_CASES.items():
        options = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
        command = [sanitizer, *options, *KERNEL_TESTS, f"--test-case={cases}"]
        checks.append(Stage(tool, 240, command if sanitizer else None))

    def in_python(name, seconds):
        return Stage(name, seconds, [sys.executable, BUNDLE / "stages.py", name, torch_device])

    checks += [in_python("trainings", 240), in_python("causes", 240), in_python("ops", 240)]
    hazards = Stage("hazards", 150, [sys.executable, BUNDLE / "hazards.py", torch_device])
    has_jax = all(map(importlib.util.find_spec, ("jax", "flax", "optax")))
    with_jax = [sys.executable, BUNDLE / "jax_stage.py", torch_device]
    frameworks = [hazards, Stage("jax", 150, with_jax if has_jax else None, "JAX with Flax")]
    timers = (
        in_python("replay-time", 100),
        in_python("watch-time", 110),
        in_python("record-time", 60),
    )
    return [checks, frameworks, *([timer] for timer in timers)]


def environment(rehearse):
    variables = dict(os.environ)
    for name, folders in (
        ("PATH", [BUNDLE / "bin", Path(sys.executable).parent]),
        ("PYTHONPATH", [BUNDLE / "python"]),
        ("LD_LIBRARY_PATH", [BUNDLE / "lib"]),
    ):
        variables[name] = os.pathsep.join(map(str, [*folders, *filter(None, [os.getenv(name)])]))
    plugin = "libemulated_cuda.so" if rehearse else "nanhunt/libnanhunt_cuda.so"
    variables["NANHUNT_CUDA_PLUGIN"] = str(BUNDLE / "lib" / plugin)
    return variables


def keep_small_files(folder, destination):
    def large(parent, names):
        return [name for name in names if Path(parent, name).stat().st_size > LARGEST_KEPT_FILE]

    shutil.copytree(folder, destination, ignore=large, dirs_exist_ok=True)


def run(stage, variables, results, patience):
    """Gives the outcome in words. Each stage has a process, since a GPU's error can end one."""
    if stage.command is None:
        return f"not run, since {stage.tool} is missing"
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, open(results / f"{stage.name}.log", "w") as log:
        shutil.copytree(BUNDLE / "docs", Path(folder, "docs"))
        options = {"stdout": log, "stderr": log, "cwd": folder, "start_new_session": True}
        process = subprocess.Popen(stage.command, env=variables, **options)
        try:
            status = process.wait(stage.seconds * patience)
            outcome = "passed" if status == 0 else f"FAILED with status {status}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            outcome = "FAILED to end in time"
        if outcome != "passed":
            keep_small_files(folder, results / stage.name)
    return f"{outcome}, {time.monotonic() - start:.0f} s"


def describe_machine(variables):
    versions = "import torch, nanhunt, xxhash, h5py; print('PyTorch', torch.__version__)"
    commands = [[BUNDLE / "bin" / "nanhunt", "--version"], [sys.executable, "-c", versions]]
    if shutil.which("nvidia-smi"):
        commands.append(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"])
    for command in commands:
        subprocess.run(command, env=variables, timeout=300)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="run only these")
    parser.add_argument("--results", type=Path, default=Path("results"), help="a folder for logs")
    parser.add_argument("--rehearse", action="store_true", help="use the emulator, and no GPU")
    options = parser.parse_args()
    groups = plan("cpu" if options.rehearse else "cuda")
    names = [stage.name for group in groups for stage in group]
    if not set(options.stages) <= set(names):
        parser.error(f"the stages are {', '.join(names)}")
    options.results.mkdir(parents=True, exist_ok=True)
    variables = environment(options.rehearse)
    describe_machine(variables)

    def outcome_of(stage):
        return run(stage, variables, options.results, patience=4 if options.rehearse else 1)

    summary = ["A rehearsal on the emulator: no figure is a GPU's."] if options.rehearse else []
    with ThreadPoolExecutor(1 if options.rehearse else len(names)) as pool:
        for group in groups:
            chosen = [stage for stage in group if stage.name in (options.stages or names)]
            for stage, outcome in zip(chosen, pool.map(outcome_of, chosen), strict=True):
                summary.append(f"{stage.name}: {outcome}")
                log = options.results / f"{stage.name}.log"
                tail = log.read_text(errors="replace")[-3000:] if stage.command else ""
                print(f"== {summary[-1]}\n{tail}", flush=True)
    text = "\n".join(summary) + "\n"
    (options.results / "summary.txt").write_text(text)
    print(text, end="")
    return int("FAILED" in text)


if __name__ == "__main__":
    sys.exit(main())
