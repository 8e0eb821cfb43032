"""A cause is found however it is spelled, with its line and rows, and is proved by replay."""

import pytest

import spellings_of_arithmetic
import spellings_of_masks
from helpers import bisect

TABLES = {"masks": spellings_of_masks.TABLE, "arithmetic": spellings_of_arithmetic.TABLE}
ALL = {f"{kind}.{name}": entry for kind, table in TABLES.items() for name, entry in table.items()}


@pytest.mark.parametrize("name", ALL)
def test_spelling(name, path):
    spelling = ALL[name]
    spelling.record(path)
    report = bisect(path)
    if spelling.cause is None:
        assert report["verdict"] == "clean"
        return
    assert report["verdict"] == "found"
    finding = report["findings"][0]
    assert finding["cause"] == spelling.cause
    if spelling.marked_lines():
        assert finding["location"]["line"] in spelling.marked_lines()
    else:
        assert finding["phase"] == "input"
    assert finding["samples"] == spelling.samples
    assert finding["confirmed"] is True
    assert (finding["fix"]["verified"] is True) == spelling.fixed
    assert (finding["stopgap"] is None) == spelling.fixed
