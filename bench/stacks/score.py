#!/usr/bin/env python3
"""Scores an installed nanhunt on scripts that train with real libraries and have known faults.

`make stacks` installs the libraries and runs it. docs/libraries.md says what the marks mean.

    python score.py FOLDER [--only 'torch_*'] [--quick] [--faults-only] [--need 0.9]
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

Json = dict[str, Any]
Way = Literal["alone", "watch", "record"]

TIMEOUT_S, SLOW_TIMEOUT_S = 300, 900
RECORD_CAUGHT = 4
TRACES = "nanhunt-traces"


@dataclass(frozen=True)
class Fault:
    """One fault of truth.json. A field that is left out is not checked. Names are globs."""

    ways: list[Way]
    causes: list[str]
    why: str
    outcome: Literal["failure", "handled", "warning"] = "failure"  # As in docs/watch.md.
    step: int | dict[str, int] | None = None  # By way, where they count steps differently.
    lines: list[str] = field(
        default_factory=list
    )  # `location` is one of these lines of the script.
    library_files: list[str] = field(default_factory=list)  # `library_location` is in one of these.
    scopes: list[str] = field(default_factory=list)  # `op.scope` is one of these.
    origin_names: list[str] = field(
        default_factory=list
    )  # `origin.name` or `tensor` is one of these.
    samples: list[int] | None = None
    sample_ids: list[int] | None = None
    mentions: list[str] = field(
        default_factory=list
    )  # The findings hold all these, stacks and paths aside.
    advice_never: list[str] = field(
        default_factory=list
    )  # No advice, fix or stopgap holds any of these.
    false_warnings: list[str] = field(default_factory=list)  # Causes that no warning may have.


@dataclass(frozen=True)
class Script:
    path: Path
    slow: bool
    faults: dict[str, Fault]

    def line_numbers(self, texts: list[str]) -> set[int]:
        lines = enumerate(self.path.read_text().splitlines(), start=1)
        return {number for number, text in lines if text.strip() in texts}


@dataclass(frozen=True)
class Run:
    status: int | None  # None after a timeout.
    last_line: str  # Of standard output.
    error: str
    traced: bool
    report: Json  # What `nanhunt bisect` says of the run's folder, if anything.

    def finished(self) -> bool:
        return self.status == 0 and self.last_line.startswith("weights ")


@dataclass(frozen=True)
class Check:
    mark: Literal["quiet", "caught", "right"]
    subject: str
    problems: list[str]


def execute(command: list[str], folder: str, seconds: int) -> tuple[int | None, str, str]:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {
        **os.environ,
        "PATH": path,
        "OMP_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
            os.killpg(process.pid, signal.SIGKILL)  # With the child that `nanhunt record` started.
            if isinstance(reason, KeyboardInterrupt):
                raise
            return None, "", f"no end after {seconds} s"
    return process.returncode, output, errors


def last_line(text: str) -> str:
    return (text.strip().splitlines() or [""])[-1][:120]


def train(script: Script, way: Way, fault: str | None = None) -> Run:
    command = [sys.executable, str(script.path), *(["--fault", fault] if fault else [])]
    if way == "watch":
        command = [*command, "--watch"]
    elif way == "record":
        command = ["nanhunt", "record", *([] if fault else ["--spikes"]), "--", *command]
    seconds = SLOW_TIMEOUT_S if script.slow else TIMEOUT_S
    with tempfile.TemporaryDirectory() as folder:
        status, output, errors = execute(command, folder, seconds)
        traced = any(Path(folder, TRACES).rglob("*.h5"))
        answer = ""
        if fault and way != "alone":
            _, answer, _ = execute(
                ["nanhunt", "bisect", TRACES, "--format", "json"], folder, seconds
            )
    try:
        report = json.loads(answer)
    except json.JSONDecodeError:
        report = {}
    return Run(status, last_line(output), last_line(errors), traced, report)


def disturbances(run: Run, alone: Run) -> Iterator[str]:
    """How a run differs from the same one without nanhunt."""
    if not alone.finished():
        yield f"does not run alone: {alone.error}"
    elif run.status != 0:
        yield f"exit {run.status}: {run.error}"
    elif run.last_line != alone.last_line:
        yield f"ends with {run.last_line!r}, but alone with {alone.last_line!r}"


def misses(run: Run, way: Way) -> Iterator[str]:
    """Why a failure does not count as caught."""
    if run.status in (0, None) or (way == "record" and run.status != RECORD_CAUGHT):
        yield f"exit {run.status}"
    if not run.traced:
        yield f"no trace ({run.error})" if run.error else "no trace"


def lookup(value: Any, keys: str) -> Any:
    for key in keys.split("."):
        value = (value or {}).get(key)
    return value


def mistakes(report: Json, script: Script, fault: Fault, way: Way) -> Iterator[str]:
    """Where a report departs from the truth. The first finding is the one that counts."""
    findings: list[Json] = report.get("findings") or []
    if not findings:
        yield f"no finding (verdict {report.get('verdict')})"
        return
    first = findings[0]

    step = fault.step.get(way) if isinstance(fault.step, dict) else fault.step
    for key, wanted in [
        ("step", step),
        ("samples", fault.samples),
        ("sample_ids", fault.sample_ids),
    ]:
        if wanted is not None and first.get(key) != wanted:
            yield f"{key} is {first.get(key)}, not {wanted}"

    for key, names, globs in [
        ("cause", [first["cause"]], fault.causes),
        ("op.scope", [lookup(first, "op.scope")], fault.scopes),
        ("origin.name", [lookup(first, "origin.name"), first.get("tensor")], fault.origin_names),
        (
            "library_location",
            [Path(lookup(first, "library_location.file") or "").name],
            fault.library_files,
        ),
    ]:
        given = [name for name in names if name]
        if globs and not any(fnmatchcase(name, glob) for name in given for glob in globs):
            yield f"{key} is {' or '.join(given) or 'missing'}, not {' or '.join(globs)}"

    file, line = Path(lookup(first, "location.file") or "").name, lookup(first, "location.line")
    if fault.lines and not (file == script.path.name and line in script.line_numbers(fault.lines)):
        yield f"location is {file}:{line}"

    shown = json.dumps(
        [
            {k: v for k, v in each.items() if k not in ("stack", "path", "trace")}
            for each in findings
        ]
    )
    yield from (
        f"never mentions {word!r}" for word in fault.mentions if word.lower() not in shown.lower()
    )
    keys = ("advice", "fix.summary", "stopgap.summary")
    advice = " ".join(lookup(each, key) or "" for each in findings for key in keys)
    yield from (
        f"advises {word!r}" for word in fault.advice_never if word.lower() in advice.lower()
    )
    warned = {warning.get("cause") for warning in report.get("warnings") or []}
    yield from (f"warns of {cause}" for cause in fault.false_warnings if cause in warned)


def check_healthy(script: Script) -> Check:
    alone = train(script, "alone")
    ways: list[Way] = ["watch", "record"]
    runs = {way: train(script, way) for way in ways}
    problems = [f"{way}: {x}" for way, run in runs.items() for x in disturbances(run, alone)]
    problems += [f"{way}: leaves a trace" for way, run in runs.items() if run.traced]
    return Check("quiet", script.path.stem, problems)


def check_fault(script: Script, name: str, fault: Fault) -> Iterator[Check]:
    alone = None if fault.outcome == "failure" else train(script, "alone", name)
    for way in fault.ways:
        run = train(script, way, name)
        wrong = list(mistakes(run.report, script, fault, way))
        if alone is None:
            missed = list(misses(run, way))
        else:  # A handled step or a warning: the run must go on unchanged, and be told of.
            missed = list(disturbances(run, alone))
            if not (run.report.get("findings") or run.report.get("warnings")):
                missed.append("bisect lists nothing")
            if way == "watch" and not run.traced:  # Only `record` owes a trace of it.
                wrong = missed
        subject = f"{script.path.stem} --fault {name}, {way}"
        yield Check("caught", subject, missed)
        yield Check("right", subject, wrong)


def check_script(script: Script, faults_only: bool) -> Iterator[Check]:
    if not faults_only:
        yield check_healthy(script)
    for name, fault in script.faults.items():
        yield from check_fault(script, name, fault)


def load(folder: Path, pattern: str) -> list[Script]:
    scripts = []
    for name, entry in json.loads((folder / "truth.json").read_text()).items():
        faults = {key: Fault(**fields) for key, fields in entry["faults"].items()}
        script = Script((folder / f"{name}.py").resolve(), entry.get("slow", False), faults)
        for line in (line for fault in faults.values() for line in fault.lines):
            if not script.line_numbers([line]):
                raise ValueError(f"{script.path.name} has no line {line!r}")
        if fnmatchcase(name, pattern):
            scripts.append(script)
    return scripts


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a folder of scripts with a truth.json")
    parser.add_argument(
        "--only", default="*", metavar="GLOB", help="the scripts to run, without .py"
    )
    parser.add_argument(
        "--quick", action="store_true", help="leave out those that download or compile"
    )
    parser.add_argument("--faults-only", action="store_true", help="leave out the healthy runs")
    parser.add_argument(
        "--need",
        type=float,
        default=1.0,
        metavar="SHARE",
        help="exit 1 unless each mark reaches this share (default: 1)",
    )
    options = parser.parse_args()
    scripts = load(options.folder, options.only)
    scripts = [script for script in scripts if not (options.quick and script.slow)]
    if not scripts:
        parser.error("no script matches")

    tally: dict[str, list[bool]] = {}
    for script in scripts:
        for check in check_script(script, options.faults_only):
            verdict = f"FAIL: {'; '.join(check.problems)}" if check.problems else "ok"
            print(f"{check.mark:6} {check.subject}: {verdict}", flush=True)
            tally.setdefault(check.mark, []).append(not check.problems)
    print(", ".join(f"{mark} {sum(held)}/{len(held)}" for mark, held in tally.items()))
    return int(any(sum(held) / len(held) < options.need for held in tally.values()))


if __name__ == "__main__":
    sys.exit(main())
