"""The stage of run.py for what only a GPU does. Usage: hazards.py DEVICE [PROGRAM[:WAY]...]

It runs each of programs.py in a process of its own, since a device-side assert ends CUDA for a
process. It prints one line for each, and exits 1 if one of them failed.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

PROGRAMS = Path(__file__).resolve().with_name("programs.py")
BAD_STEP, BAD_ROW = 4, 5
ALL_WAYS = ("block", "record", "watch")
LOG = "log-of-nonpositive"
# In place of a cause: nanhunt cannot tell, and must say so.
LOST = "inconclusive"
# Of the GPU's peak memory, to that of the same program alone.
MEMORY_LIMIT = 1.15


class Case(NamedTuple):
    # None for a healthy training.
    cause: str | None
    ways: tuple[str, ...] = ALL_WAYS
    has_row: bool = True


# The slowest come first.
CASES = {
    "reduce_overhead": Case(LOG, ("watch",)),
    "transformers_label": Case("label-out-of-range", ("callback", "record")),
    "transformers_late_assert": Case(LOST, ("callback",)),
    "lightning_label": Case("label-out-of-range", ("callback",)),
    "heavy_state": Case(LOG, ("record", "watch")),
    "heavy_logits": Case(LOG, ("record", "watch")),
    "heavy_attention": Case(None, ("record",)),
    "label": Case("label-out-of-range"),
    "token": Case("index-out-of-range", ("record", "watch")),
    "index": Case("index-out-of-range", ("record", "watch")),
    "probability": Case(LOG, ("record", "watch")),
    "sampling": Case(LOG, ("block", "watch")),
    "late_assert": Case(LOST, ("record", "watch")),
    "atomics": Case(LOG, ("watch",), has_row=False),
    "collectives": Case(LOG),
    "slow_collective": Case(None, ("record",)),
    "ddp": Case(LOG, ("record", "watch")),
    "fsdp": Case(LOG, ("record", "watch")),
    "data_parallel": Case(LOG, ("record", "watch")),
    "data_parallel_gradient": Case("singular-gradient", ("record", "watch")),
    "triton_result": Case(LOG),
    "triton_in_place": Case(LOG),
    "triton_optimizer": Case(LOG, ("record", "watch")),
    "padding": Case("low-precision-overflow", ("block", "record"), has_row=False),
    "graph": Case(LOST, ("record", "watch")),
}


def run_program(name, way, device, folder):
    folder.mkdir()
    command = [sys.executable, PROGRAMS, name, way, device]
    command = ["nanhunt", "record", "--", *command] if way == "record" else command
    with open(folder / "output", "w") as output:
        options = {"stdout": output, "stderr": output, "timeout": 90 if device == "cuda" else 300}
        return subprocess.run(command, cwd=folder, **options).returncode


def line_of_fault(name):
    lines = PROGRAMS.read_text().splitlines()
    marks = {line.partition("# fault of ")[2]: number for number, line in enumerate(lines, 1)}
    return marks.get(name, marks["others"])


def check_report(name, way, folder):
    case = CASES[name]
    done = subprocess.run(
        ["nanhunt", "bisect", "--format", "json"], cwd=folder, capture_output=True, text=True
    )
    (folder / "report.json").write_text(done.stdout)
    status = {None: 0, LOST: 3}.get(case.cause, 1)
    assert done.returncode == status, (done.returncode, done.stderr, done.stdout)
    report = json.loads(done.stdout)
    if case.cause == LOST and way == "record":
        assert "the bad step begins" in (folder / "output").read_text()
    elif case.cause == LOST:
        assert report["step"] == BAD_STEP and report["trace"], report
    if case.cause in (None, LOST):
        return report["verdict"]
    found = [(x["cause"], (x["location"] or {}).get("line")) for x in report["findings"]]
    assert found == [(case.cause, line_of_fault(name))], found
    finding = report["findings"][0]
    assert way == "block" or finding["step"] == BAD_STEP, finding["step"]
    assert not case.has_row or finding["samples"] == [BAD_ROW], finding["samples"]
    return case.cause


def check_memory(name, device, folder):
    if not (folder / "peak").exists():
        return ""
    alone = folder / "alone"
    run_program(name, "alone", device, alone)
    ratio = int((folder / "peak").read_text()) / int((alone / "peak").read_text())
    assert ratio <= MEMORY_LIMIT, f"{ratio:.2f}x the GPU memory"
    return f", {ratio:.2f}x the GPU memory"


def check(name, way, device, folder):
    status = run_program(name, way, device, folder)
    assert CASES[name].cause or status == 0, f"a healthy training ended with status {status}"
    return check_report(name, way, folder) + check_memory(name, device, folder)


def main(device, *chosen):
    pairs = [(name, way) for name, case in CASES.items() for way in case.ways]
    pairs = [x for x in pairs if not chosen or x[0] in chosen or ":".join(x) in chosen]

    def attempt(pair):
        folder, start = Path("-".join(pair)), time.monotonic()
        try:
            line = f"ok    {folder}: {check(*pair, device, folder)}"
        except Exception as error:
            output = (folder / "output").read_text(errors="replace")[-2500:]
            line = f"FAIL  {folder}: {error!r:.1000}\n{output}\nthat was {folder}"
        print(f"{line} ({time.monotonic() - start:.0f} s)", flush=True)
        return line.startswith("ok")

    with ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0)) * 3 // 4)) as pool:
        passed = list(pool.map(attempt, pairs))
    failed = [":".join(pair) for pair, is_ok in zip(pairs, passed, strict=True) if not is_ok]
    print(f"{len(failed)} of {len(pairs)} failed", *failed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
