"""Runs `nanhunt reduce`, and checks what it writes."""

import json

from helpers import first_finding, read_graph, read_summary, run_json
from schema_checks import assert_valid

MOST_OPS = 20
MOST_BYTES = 64_000


def reduce(trace, target, *options):
    summary = run_json("reduce", trace, "-o", target, *options)
    assert_valid(summary, "report", "reduce")
    if target.suffix == ".json":
        assert_valid(json.loads(target.read_text()), "trace")
    else:
        assert_valid(read_summary(target), "trace", "summary")
        assert_valid(read_graph(target), "trace", "hdf5_graph")
    return summary


def assert_reduces(trace, target):
    summary = reduce(trace, target)
    before, after = first_finding(trace), first_finding(target)
    for field in ("cause", "phase", "location", "gradient_of", "tensor"):
        assert after[field] == before[field]
    assert (after["op"] or {}).get("name") == (before["op"] or {}).get("name")
    assert summary["notes"] == []
    assert run_json("show", target)["ops"]["total"] == summary["after"]["ops"] <= MOST_OPS
    assert target.stat().st_size == summary["after"]["bytes"] <= MOST_BYTES
    return summary, after
