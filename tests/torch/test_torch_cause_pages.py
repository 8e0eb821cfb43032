"""The programs of the causes' pages do on this PyTorch what their stored traces show."""

import sys

import pytest

from cause_checks import assert_diagnosed, assert_example_is_explained, assert_reports_are_valid
from cause_pages import PROGRAMS, bisect_in
from helpers import read_graph, read_summary
from page_runs import run_program
from schema_checks import assert_valid
from snapshots import assert_matches_snapshot


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, tmp_path):
    program = PROGRAMS[name]
    outcome = bisect_in(tmp_path, error=run_program(program.source, tmp_path))
    assert_diagnosed(program, outcome)
    if name.endswith("/example"):
        assert_example_is_explained(program.cause, outcome, program.source)
        assert_reports_are_valid(outcome)
        trace = tmp_path / outcome.report["trace"]
        assert_valid(read_summary(trace), "trace", "summary")
        assert_valid(read_graph(trace), "trace", "hdf5_graph")
        # Python 3.10 knows no columns, so its reports underline whole lines.
        # A training with saturated attention is chaotic, so its figures differ by processor.
        if sys.version_info >= (3, 11) and program.cause != "attention-logit-growth":
            assert_matches_snapshot(program.cause, outcome.text, tmp_path)
