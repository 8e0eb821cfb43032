"""Traces that earlier releases wrote still open, replay whole, and give the same findings."""

import json
from pathlib import Path

import pytest

from helpers import bisect, run_json

TESTDATA = Path(__file__).parents[2] / "testdata"
EXPECTED = {
    listing.parent / name: finding
    for listing in TESTDATA.glob("format-*/findings.json")
    for name, finding in json.loads(listing.read_text()).items()
}
each_trace = pytest.mark.parametrize("trace", EXPECTED, ids=lambda trace: trace.name)


def test_every_stored_trace_is_listed():
    stored = {path for path in TESTDATA.glob("format-*/*") if path.name != "findings.json"}
    assert stored == EXPECTED.keys()
    assert {path.name.split("-")[0] for path in stored} == {"torch", "tensorflow", "jax"}


@each_trace
def test_same_finding(trace):
    (finding,) = bisect(trace)["findings"]
    assert {
        "cause": finding["cause"],
        "step": finding["step"],
        "phase": finding["phase"],
        "op": finding["op"]["name"],
        "code": finding["location"]["code"].strip(),
        "samples": finding["samples"],
        "confirmed": finding["confirmed"],
    } == EXPECTED[trace]


@each_trace
def test_replays_whole(trace):
    report = run_json("replay", trace)
    assert report["reproduced"]
    assert report["ops"]["opaque"] == 0
