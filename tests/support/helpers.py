"""Runs the `nanhunt` command on a trace, and reads traces."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import h5py
import numpy as np

# A child starts with its parent's peak, so the measuring parent must be small.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, file=sys.stderr)
"""


def run_json(*args):
    command = ["nanhunt", *map(str, args), "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode in (0, 1, 3), done.stderr
    return json.loads(done.stdout)


def report_and_peak(*words):
    command = [sys.executable, "-c", MEASURE, "nanhunt", *map(str, words), "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout), int(done.stderr)


class Replay(NamedTuple):
    report: dict
    outputs: dict


def replay(path, *options):
    folder = Path(path).with_suffix(".outputs")
    report = run_json("replay", path, "--save", folder, *options)
    return Replay(report, {unquote(file.stem): np.load(file) for file in folder.glob("*.npy")})


def faithful_replay(path, *options):
    """A replay that recomputes every op and agrees with the recording."""
    result = replay(path, *options)
    assert result.report["opaque_ops"] == [], result.report["opaque_ops"]
    assert result.report["reproduced"], result.report["disagreements"]
    return result


def bisect(path, *options):
    return run_json("bisect", path, *options)


def first_finding(path):
    report = bisect(path)
    assert report["verdict"] == "found", report
    return report["findings"][0]


def read_summary(path):
    with h5py.File(path) as file:
        return json.loads(file["nanhunt_summary"][:].tobytes())


def read_graph(path):
    with h5py.File(path) as file:
        return json.loads(file["graph"][:].tobytes())


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def sites_named(path, name):
    return [site for site in read_graph(path)["sites"] if site["name"] == name]


def marked_line(marker):
    """The number of the one line in the caller's file that ends in `# marker`."""
    lines = Path(sys._getframe(1).f_code.co_filename).read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, start=1) if line.endswith(f"# {marker}")]
    return number


def relative_error(outputs, expected):
    """In the global norm over all the expected tensors."""
    pairs = [(outputs[name].astype(np.float64), want) for name, want in expected.items()]
    difference = sum(np.square(got - want).sum() for got, want in pairs)
    return np.sqrt(difference / sum(np.square(want, dtype=np.float64).sum() for _, want in pairs))
