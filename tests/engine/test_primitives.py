"""Python and the trace writer agree with the engine on primitives and their attributes."""

import json
import re
from pathlib import Path

import pytest

from nanhunt.lowering.body import Body, BodyError, elementwise
from nanhunt.trace.dtypes import DType
from reduce_checks import reduce
from schema_checks import read_schema
from text_traces import write_log_of_zero

TABLE = (Path(__file__).parents[2] / "lib/graph/primitives.inc").read_text()
ROWS = re.findall(r'^ELEMENT\(\w+, "(\w+)", (\d), ([\w |]+), (\w+),', TABLE, re.MULTILINE)

FLOATS = {dtype for dtype in DType if dtype.is_float}
COMPLEXES = {dtype for dtype in DType if dtype.is_complex}
INTEGERS = {dtype for dtype in DType if dtype.is_integer}
TYPE_SETS = {
    "kFloats": FLOATS,
    "kComplexes": COMPLEXES,
    "kIntegers": INTEGERS,
    "kBools": {DType.BOOL},
    "kInexact": FLOATS | COMPLEXES,
    "kNumbers": FLOATS | COMPLEXES | INTEGERS,
    "kOrdered": set(DType) - COMPLEXES,
    "kAnyType": set(DType),
}
TYPE_RULES = {
    "same_type": lambda dtype: dtype,
    "bool_type": lambda dtype: DType.BOOL,
    "real_type": lambda dtype: dtype.real_type,
    "complex_type": lambda dtype: dtype.complex_type,
}


def test_every_row_is_read():
    assert len(ROWS) == TABLE.count("\nELEMENT(") > 0


@pytest.mark.parametrize(("name", "arity", "types", "rule"), ROWS, ids=[row[0] for row in ROWS])
def test_element_primitive_takes_and_gives_the_types_of_its_row(name, arity, types, rule):
    accepted = set().union(*(TYPE_SETS[part] for part in types.split(" | ")))
    for dtype in DType:
        args = [Body().input(dtype, [2])] * int(arity)
        if dtype in accepted:
            assert elementwise(name, *args).dtype is TYPE_RULES[rule](dtype)
        else:
            with pytest.raises(BodyError):
                elementwise(name, *args)


def test_a_trace_that_is_written_again_keeps_every_flag_of_a_node(tmp_path):
    attributes = read_schema("trace")["$defs"]["node"]["properties"]
    flags = {name: True for name, rule in attributes.items() if rule.get("type") == "boolean"}
    assert "tf32" in flags
    source = write_log_of_zero(tmp_path / "step.json")
    trace = json.loads(source.read_text())
    trace["bodies"][0]["nodes"][0].update(flags)
    source.write_text(json.dumps(trace))
    reduce(source, tmp_path / "copy.json", "--whole")
    node = json.loads((tmp_path / "copy.json").read_text())["bodies"][0]["nodes"][0]
    assert flags.items() <= node.items()
