"""Traces with excerpts, as another recorder would write them, and how the writer saves a file."""

import json
import os
import subprocess

import pytest

from helpers import bisect
from nanhunt.trace.graph import Graph
from nanhunt.trace.writer import write_trace
from schema_checks import assert_valid
from text_traces import write_log_of_zero

FINITE = {"nan": 0, "posinf": 0, "neginf": 0}


def with_excerpt(path, values, recorded=FINITE | {"neginf": 1}, is_healthy=False, **excerpt):
    """The log of six numbers, of which the trace has `values`."""
    trace = json.loads(write_log_of_zero(path, batch=[1] * 6).read_text())
    trace["tensors"] = [{"dtype": "float32", "values": values, "excerpt": {"of": 6, **excerpt}}]
    if recorded is not None:
        trace["ops"][0]["results"][0] |= {"recorded": recorded}
    if is_healthy:
        del trace["summary"]["symptom"]
    path.write_text(json.dumps(trace))
    return trace


def test_an_excerpt_lies_at_its_own_place(tmp_path):
    path = tmp_path / "trace.json"
    assert_valid(with_excerpt(path, [2, 0], first=3), "trace")
    (finding,) = bisect(path)["findings"]
    assert (finding["cause"], finding["element"]) == ("log-of-nonpositive", [4])
    assert (finding["samples"], finding["confirmed"]) == ([4], None)


def test_rows_are_not_given_where_the_excerpt_has_only_some(tmp_path):
    with_excerpt(tmp_path / "trace.json", [2, 0], FINITE | {"neginf": 2}, first=3)
    (finding,) = bisect(tmp_path / "trace.json")["findings"]
    assert (finding["cause"], finding["samples"]) == ("log-of-nonpositive", None)


def test_an_omitted_leaf_is_not_read_as_zeros(tmp_path):
    with_excerpt(tmp_path / "trace.json", [])
    (finding,) = bisect(tmp_path / "trace.json")["findings"]
    assert (finding["cause"], finding["op"]["index"]) == ("unknown", 0)


@pytest.mark.parametrize(
    ("recorded", "is_healthy", "verdict"),
    [(FINITE, True, "clean"), (None, True, "inconclusive"), (None, False, "inconclusive")],
)
def test_clean_takes_recorded_counts(tmp_path, recorded, is_healthy, verdict):
    with_excerpt(tmp_path / "trace.json", [], recorded, is_healthy)
    assert bisect(tmp_path / "trace.json")["verdict"] == verdict


@pytest.mark.parametrize("excerpt", [{"first": 5}, {"first": -1}, {"first": 2**63 - 1}, {"of": 7}])
def test_an_excerpt_that_does_not_fit_is_refused(tmp_path, excerpt):
    with_excerpt(tmp_path / "trace.json", [2, 0], **excerpt)
    done = subprocess.run(["nanhunt", "bisect", tmp_path / "trace.json"], capture_output=True)
    assert done.returncode == 2 and b"tensor 0" in done.stderr


@pytest.mark.parametrize("name", ["trace.h5", "trace.json"])
def test_a_trace_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch, name):
    path, synced, fsync = tmp_path / name, [], os.fsync

    def noting(descriptor):
        fsync(descriptor)
        synced.append((os.fstat(descriptor).st_ino, path.exists()))

    monkeypatch.setattr(os, "fsync", noting)
    write_trace(Graph(), path)
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
