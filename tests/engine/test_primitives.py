"""Python's builder of bodies agrees with the engine's table of primitives."""

import re
from pathlib import Path

import pytest

from nanhunt.lowering.body import Body, BodyError, elementwise
from nanhunt.trace.dtypes import DType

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
