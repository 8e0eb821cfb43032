"""What must hold of a trace that `max_trace_bytes` has cut down."""

from helpers import bisect, by_name, read_graph, run_json
from schema_checks import assert_valid

LIMIT = 400_000


def stored_bytes(trace):
    """By role, as `nanhunt show` gives them."""
    return {group["role"]: group["bytes"] for group in run_json("show", trace)["stored"]}


def partial_finding(trace, limit=LIMIT):
    """Its first finding, which claims no proof that the trace cannot give."""
    assert trace.stat().st_size <= limit
    assert stored_bytes(trace)["omitted"] > limit
    assert_valid(read_graph(trace), "trace", "hdf5_graph")
    report = bisect(trace)
    assert_valid(report, "report")
    assert report["verdict"] == "found", report
    assert any("costs the proofs of the place and of the fix" in x for x in report["notes"])
    finding = report["findings"][0]
    assert (finding["confirmed"], finding["fix"]["verified"]) == (None, None)
    assert "max_trace_bytes" in finding["reason"]
    return finding


def omitted_inputs(trace):
    graph = read_graph(trace)

    def is_omitted(entry):
        return "excerpt" in graph["tensors"][graph["leaves"][entry["view"]["value"]]["tensor"]]

    return {name for name, entry in by_name(graph["inputs"]).items() if is_omitted(entry)}
