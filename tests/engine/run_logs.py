"""Run logs that are made by hand."""

import json
from pathlib import Path

RUN = "20260101-120000-0000000a"
LATER_RUN = "20260101-130000-0000000b"


def line(event, process="main", **fields):
    return {"event": event, "process": process, **fields}


def step(number, **fields):
    fields = {"checked": number + 1, "trains": True, "framework": "pytorch", **fields}
    return line("step", step=number, **fields)


def bad(event, number, **fields):
    symptom = {"kind": "loss", "name": "loss"}
    return line(event, step=number, **{"symptom": symptom, "message": "the loss is NaN", **fields})


def end(checked, **fields):
    return line("end", **{"checked": checked, "handled": 0, "warnings": 0, **fields})


HEALTHY = (step(0), step(32), end(53))
FAILED = (step(0), bad("failure", 23, checked=24), end(24))


def write_log(folder, lines, run=RUN, started=100):
    path = Path(folder) / f"run-{run}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    start = line("start", format=1, run=run, started=started, way="watch")
    path.write_text("".join(json.dumps(entry) + "\n" for entry in (start, *lines)))
    return path
