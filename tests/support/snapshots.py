"""Compares a text report with a stored one. NANHUNT_UPDATE_SNAPSHOTS=1 rewrites them instead."""

import math
import os
import re
from pathlib import Path

SNAPSHOTS = Path(__file__).parents[1] / "causes" / "snapshots"
UPDATE = "NANHUNT_UPDATE_SNAPSHOTS"

# What depends on the run, on PyTorch's release, or on rounding alone.
VARYING = {
    r"nanhunt-traces/\S*\.h5": "nanhunt-traces/TRACE.h5",
    r"\bop \d+ of \d+": "op N of N",
    r"\b(op|--op) \d+": r"\1 N",
    r"\b\d+ ops\)": "N ops)",
    r"= inside \w+ \(\w+\.py:\d+\)": "= inside LIBRARY",
    r"( raised \w+Error): .*": r"\1: MESSAGE",
    r"move by at most \S+e-(0[6-9]|[1-4]\d)": "are unchanged",
    r"run from -?\d\S*e-(0[7-9]|[1-4]\d) to": "run from 0 to",
}
FRACTION = re.compile(r"(\d+(?:\.\d+)?e[-+]?\d+|\d+\.\d+)")


def without_varying_parts(text, folder):
    text = text.replace(f"{folder}{os.sep}", "")
    for pattern, replacement in VARYING.items():
        text = re.sub(pattern, replacement, text)
    return text


def same_but_for_rounding(line, expected):
    """The last digits of a fraction differ between processors and BLAS libraries."""
    parts, expected_parts = FRACTION.split(line), FRACTION.split(expected)
    if parts[::2] != expected_parts[::2]:
        return False
    pairs = zip(parts[1::2], expected_parts[1::2], strict=True)
    return all(math.isclose(float(got), float(want), rel_tol=5e-3) for got, want in pairs)


def assert_matches_snapshot(name, text, folder):
    path = SNAPSHOTS / f"{name}.txt"
    text = without_varying_parts(text, folder)
    if os.environ.get(UPDATE):
        path.write_text(text)
    assert path.exists(), f"there is no snapshot; {UPDATE}=1 writes it"
    lines, expected = text.splitlines(), path.read_text().splitlines()
    for number, (line, want) in enumerate(zip(lines, expected, strict=False)):
        if same_but_for_rounding(line, want):
            lines[number] = want
    assert "\n".join(lines) == "\n".join(expected), f"if this is meant, run with {UPDATE}=1"
