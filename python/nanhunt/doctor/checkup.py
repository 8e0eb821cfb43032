"""Runs the trainings under `watch` and under `nanhunt record`, and prints what came of them."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import nanhunt
from nanhunt.frameworks import FRAMEWORKS

_WORKS, _FAILS, _NOTHING_TO_TRY = 0, 1, 3
_WAYS = ("watch", "record")
_SECONDS = 600
_MOST_AT_ONCE = 4
# The exit status of an uncaught NonFiniteError, and that of `record` with a trace.
_CAUGHT = {"watch": 1, "record": 4}
_TRAININGS = Path(__file__).with_name("trainings")
_STEP, _ROWS, _CAUSE = 3, [2], "unsafe-where"
# A framework would take the memory of a GPU that a training may be using.
_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


class Subject(NamedTuple):
    title: str
    module: str
    backend: "Subject | None" = None


class Result(NamedTuple):
    version: str
    problem: str | None
    # The recorder's messages about private names that this release lacks.
    notes: list[str]


def main(command: str) -> int:
    print(f"Python {platform.python_version()} at {sys.executable}")
    print(f"nanhunt package {nanhunt.__version__} at {Path(nanhunt.__file__).parent}\n", flush=True)
    subjects = _installed()
    if not subjects:
        print("This Python has none of PyTorch, TensorFlow and JAX; choose another with --python.")
        return _NOTHING_TO_TRY
    failures = 0
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)) as pool:
        runs = [[pool.submit(_try, command, subject, way) for way in _WAYS] for subject in subjects]
        for subject, own in zip(subjects, runs, strict=True):
            results = [run.result() for run in own]
            _print(subject, results)
            failures += any(result.problem for result in results)
    if failures:
        print(f"\n{failures} of {len(subjects)} failed.")
    else:
        print("\nEach planted fault was caught on the CPU, and traced to its step, line and cause.")
    return _FAILS if failures else _WORKS


def _installed() -> list[Subject]:
    subjects = [Subject(each.title, each.module) for each in FRAMEWORKS if _exists(each.module)]
    if _exists("keras") and not importlib.metadata.version("keras").startswith("2."):
        subjects += [Subject("Keras", "keras", backend) for backend in subjects]
    return subjects


def _exists(module: str) -> bool:
    # An uninstalled package may leave an empty folder, which has no origin.
    return getattr(importlib.util.find_spec(module), "origin", None) is not None


def _try(command: str, subject: Subject, way: str) -> Result:
    environment = os.environ | _ON_THE_CPU
    if subject.backend is not None:
        environment["KERAS_BACKEND"] = subject.backend.module
    with tempfile.TemporaryDirectory() as folder:
        script, traces = Path(folder, "train.py"), os.path.join(folder, "traces")
        shutil.copyfile(_TRAININGS / f"on_{subject.module}.py", script)
        words = [sys.executable, str(script), traces]
        if way == "record":
            words = [command, "record", "--output", traces, "--", *words[:-1]]
        try:
            done = _run(words, environment)
        except subprocess.TimeoutExpired:
            return Result("", f"the training did not end in {_SECONDS} s", [])
        version = next(iter(re.findall(r"^\d+\.\d+\S*$", done.stdout, re.MULTILINE)), "")
        notes = re.findall(r"^nanhunt: (\w+ \d\S* .*, so .*)", done.stderr, re.MULTILINE)
        if done.returncode == _CAUGHT[way] and any(Path(traces).glob("*.h5")):
            return Result(version, _misdiagnosis(command, traces, script), notes)
        if done.returncode == 0:
            return Result(version, "the planted fault was not caught", notes)
        last_words = (done.stderr.strip().splitlines() or ["no message"])[-1]
        return Result(version, f"exit status {done.returncode}: {last_words}", notes)


def _misdiagnosis(command: str, traces: str, script: Path) -> str | None:
    done = _run([command, "bisect", traces, "--format", "json"], dict(os.environ))
    if done.returncode != 1:
        return f"bisect found nothing, with exit status {done.returncode} {done.stderr}".strip()
    finding = json.loads(done.stdout)["findings"][0]
    lines = script.read_text().splitlines()
    line = next(number for number, code in enumerate(lines, start=1) if ".where(" in code)
    for what, found, planted in (
        ("step", finding["step"], _STEP),
        ("cause", finding["cause"], _CAUSE),
        ("line", (finding["location"] or {}).get("line"), line),
        ("rows", finding["samples"], _ROWS),
    ):
        if found != planted:
            return f"it was caught, but bisect gave the {what} as {found} and not {planted}"
    return None if finding["confirmed"] else "it was caught, but the replay did not confirm it"


def _run(words: list[str], environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        words,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=_SECONDS,
    )


def _print(subject: Subject, results: list[Result]) -> None:
    title = f"{subject.title} {max(result.version for result in results)}".strip()
    print(title if subject.backend is None else f"{title} on {subject.backend.title}")
    for way, result in zip(_WAYS, results, strict=True):
        print(f"  {way:8}{'works' if result.problem is None else f'FAILS: {result.problem}'}")
    for note in dict.fromkeys(note for result in results for note in result.notes):
        print(f"  note    {note}")
    sys.stdout.flush()
