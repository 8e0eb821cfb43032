"""The schemas accept what nanhunt writes, and refuse what is wrong.

test_causes.py checks the traces and reports of every cause against them too.
"""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from helpers import read_graph, run_json
from nanhunt.trace.dtypes import DType
from schema_checks import assert_valid, read_schema, validator
from small_traces import BAD_LOSS, DEMO, assert_refused, write_healthy
from small_traces import nanhunt as run_command

ROOT = Path(__file__).parents[2]
REMOVE = object()


def changed(document, place, value):
    """Sets, or removes, the field at a place such as "ops.0.site"."""
    *parents, last = [int(key) if key.isdigit() else key for key in place.split(".")]
    owner = document
    for key in parents:
        owner = owner[key]
    if value is REMOVE:
        del owner[last]
    else:
        owner[last] = value
    return document


def is_valid(document, name, part=None):
    """By the schema as it is published."""
    return validator(name, part, strict=False).is_valid(document)


def documented_trace():
    page = (ROOT / "docs/trace-format.md").read_text()
    return json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL).group(1))


@pytest.mark.parametrize("name", ["trace", "report", "run-log"])
def test_schema_is_well_formed(name):
    schema = read_schema(name)
    Draft202012Validator.check_schema(schema)
    assert set(re.findall(r"#/\$defs/(\w+)", json.dumps(schema))) <= set(schema["$defs"])
    assert all("description" in part for part in schema["$defs"].values())


@pytest.mark.parametrize("name", ["trace", "report"])
def test_schema_knows_the_element_types(name):
    assert set(read_schema(name)["$defs"]["dtype"]["enum"]) == {dtype.value for dtype in DType}


def test_schema_knows_the_attributes_of_the_engine():
    node = read_schema("trace")["$defs"]["node"]["properties"]
    reader = (ROOT / "lib/trace/body_json.cpp").read_text()
    parse_node = reader[reader.index("Node parse_node") : reader.index("return node;")]
    flags = re.findall(r'\{"(\w+)", &Node::', reader)
    assert set(node) == {*flags, *re.findall(r'fields\.\w+\("(\w+)"', parse_node)}


def test_the_documented_trace_is_valid_and_fails_as_described(tmp_path):
    assert_valid(documented_trace(), "trace")
    path = tmp_path / "trace.json"
    path.write_text(json.dumps(documented_trace()))
    (finding,) = run_json("bisect", path)["findings"]
    assert (finding["cause"], finding["step"], finding["samples"]) == ("log-of-nonpositive", 3, [1])


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("summary", REMOVE),
        ("summary.format", 2),
        ("summary.step", "three"),
        ("summary.symptom.kind", REMOVE),
        ("ops", REMOVE),
        ("ops.0.site", REMOVE),
        ("ops.0.operands.0.shape", [-2]),
        ("ops.0.results.0.dtype", "float24"),
        ("ops.0.results.0.recorded", {"nan": -1, "posinf": 0, "neginf": 0}),
        ("tensors.0.values", REMOVE),
        ("tensors.0.values.1", "zero"),
        ("leaves.0.size", 1.5),
        ("inputs.0.role", "weights"),
        ("outputs.0.view", REMOVE),
        ("frames.0.line", REMOVE),
        ("sites.0.phase", "sideways"),
        ("bodies.0.nodes.0.op", 5),
        ("bodies.0.nodes.0.op", "convert"),
        ("bodies.0.nodes.0.combine", "mean"),
        ("raised", {"type": "IndexError"}),
        ("history", [{"loss": 1}]),
    ],
)
def test_schema_and_reader_refuse_the_same_wrong_traces(place, value, tmp_path):
    trace = changed(documented_trace(), place, value)
    assert not is_valid(trace, "trace")
    path = tmp_path / "trace.json"
    path.write_text(json.dumps(trace))
    assert_refused(run_command("show", path), path)


def test_the_reader_names_an_unknown_primitive(tmp_path):
    path = tmp_path / "trace.json"
    path.write_text(json.dumps(changed(documented_trace(), "bodies.0.nodes.0.op", "logarithm")))
    done = run_command("show", path)
    assert_refused(done, path)
    assert "'logarithm' is no primitive" in done.stderr


@pytest.mark.parametrize(
    ("place", "value"),
    [("layouts", REMOVE), ("tensors.0.offset", 8), ("tensors.0.xxh3", "none")],
)
def test_wrong_hdf5_graphs_are_not_valid(place, value):
    graph = read_graph(DEMO)
    assert is_valid(graph, "trace", "hdf5_graph")
    assert not is_valid(changed(graph, place, value), "trace", "hdf5_graph")


def test_reports_without_a_finding_are_valid(tmp_path):
    assert_valid(run_json("explain"), "report", "explain")
    assert_valid(run_json("bisect", tmp_path, "--allow-empty"), "report", "bisect")
    inconclusive = write_healthy(tmp_path / "trace.h5", symptom=BAD_LOSS)
    for command in ("bisect", "replay", "show"):
        assert_valid(run_json(command, inconclusive), "report", command)


def test_a_warning_is_valid(tmp_path):
    trace = documented_trace()
    trace["summary"]["symptom"] = None
    trace["bodies"][0]["nodes"] = [
        {"op": "constant", "dtype": "int64", "value": 2, "shape": [2]},
        {"op": "gather", "args": [0, 1], "out_of_range": "clamp"},
    ]
    trace["bodies"][0]["outputs"] = [2]
    assert_valid(trace, "trace")
    path = tmp_path / "trace.json"
    path.write_text(json.dumps(trace))
    report = run_json("bisect", path)
    assert [warning["cause"] for warning in report["warnings"]] == ["index-out-of-range"]
    assert_valid(report, "report", "bisect")


@pytest.mark.parametrize(
    ("command", "place", "value"),
    [
        ("bisect", "report_version", 2),
        ("bisect", "verdict", "maybe"),
        ("bisect", "verdict", "clean"),
        ("bisect", "findings", []),
        ("bisect", "findings.0.cause", "Unsafe where"),
        ("bisect", "findings.0.phase", REMOVE),
        ("bisect", "findings.0.samples", [-1]),
        ("bisect", "findings.0.op.nan", "nan"),
        ("bisect", "findings.0.location.line", REMOVE),
        ("bisect", "findings.0.confirmed", None),
        ("bisect", "findings.0.fix.verified", None),
        ("bisect", "findings.0.fix.verified", "yes"),
        ("replay", "reproduced", REMOVE),
        ("replay", "loss", "NaN"),
        ("replay", "ops.opaque", REMOVE),
        ("show", "phases.sideways", 1),
        ("show", "inputs.0.dtype", "float"),
    ],
)
def test_wrong_reports_are_not_valid(command, place, value):
    report = run_json(command, DEMO)
    assert is_valid(report, "report")
    assert not is_valid(changed(report, place, value), "report")


def test_fields_of_a_later_release_are_valid():
    assert is_valid(changed(documented_trace(), "sites.0.stream", 1), "trace")
    assert is_valid(changed(run_json("bisect", DEMO), "findings.0.mood", "grim"), "report")
