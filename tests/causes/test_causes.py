"""Each cause has a page whose example fails with it, a fix, near misses and a snapshot."""

import re
from functools import cache

import pytest

from cause_near_misses import CLEAN, NEAR_MISSES
from cause_pages import CAUSES, ROOT, read_page, run_and_bisect
from helpers import read_graph, read_summary, run_json
from schema_checks import assert_valid, read_schema
from snapshots import SNAPSHOTS, assert_matches_snapshot

HEADINGS = ["What happens", "Example", "Fix", "When this cause is not named"]
TERMINAL_WIDTH = 80
ID_COLUMN_WIDTH = 26
# Their pages mark the line to change, which is not where the failure shows.
MENDED_BEFORE_THE_STEP = {"divergence", "nonfinite-state"}

each_cause = pytest.mark.parametrize("cause", CAUSES)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Runs a page's example, once."""
    return cache(lambda id: run_and_bisect(read_page(id).example, tmp_path_factory.mktemp(id)))


def test_every_cause_has_all_its_parts():
    known = sorted(cause["id"] for cause in run_json("explain")["causes"])
    assert known == CAUSES
    assert known == sorted(cause for cause, misses in NEAR_MISSES.items() if misses)
    assert known == sorted(snapshot.stem for snapshot in SNAPSHOTS.glob("*.txt"))
    assert known == sorted(read_schema("report")["$defs"]["cause"]["examples"])
    sources = {source.stem.replace("_", "-") for source in (ROOT / "lib/causes").glob("*.cpp")}
    assert sources.issuperset(known)


@each_cause
def test_page_has_the_common_form(cause):
    page = read_page(cause)
    lines = page.text.splitlines()
    assert lines[0] == f"# {cause}"
    assert lines[1] == lines[3] == ""
    assert 0 < len(lines[2]) <= TERMINAL_WIDTH - ID_COLUMN_WIDTH
    assert max(map(len, lines)) <= TERMINAL_WIDTH
    assert re.findall(r"^## (.*)", page.text, re.MULTILINE) == HEADINGS
    assert list(page.fixes) == ["PyTorch", "TensorFlow", "JAX"]
    assert set(re.findall(r"`([a-z]+(?:-[a-z]+)+)`", page.text)) <= set(CAUSES)


@each_cause
def test_example_fails_with_its_cause(cause, example):
    outcome = example(cause)
    assert outcome.causes == [cause], outcome.error or outcome.text
    assert outcome.status == 1
    (finding,) = outcome.report["findings"]
    if cause not in MENDED_BEFORE_THE_STEP:
        assert finding["location"]["line"] in read_page(cause).marked_lines
    assert finding["confirmed"] is not False
    assert finding["fix"]["verified"] is not False


@each_cause
def test_example_trace_and_reports_are_valid(cause, example):
    outcome = example(cause)
    assert_valid(outcome.report, "report", "bisect")
    trace = outcome.folder / outcome.report["trace"]
    assert_valid(read_summary(trace), "trace", "summary")
    assert_valid(read_graph(trace), "trace", "hdf5_graph")
    assert_valid(run_json("bisect", trace, "--no-replay"), "report", "bisect")
    assert_valid(run_json("replay", trace), "report", "replay")
    assert_valid(run_json("show", trace), "report", "show")
    op = outcome.report["findings"][0]["op"]
    assert_valid(run_json("show", trace, "--op", op["index"]), "report", "show_op")


@each_cause
def test_example_matches_its_snapshot(cause, example):
    outcome = example(cause)
    assert outcome.causes == [cause]
    assert_matches_snapshot(cause, outcome.text, outcome.folder)


@each_cause
def test_fix_is_clean(cause, tmp_path):
    page = read_page(cause)
    outcome = run_and_bisect(page.with_marked_lines(page.fixes["PyTorch"]), tmp_path)
    assert_clean(outcome)


@pytest.mark.parametrize(
    ("cause", "miss"),
    [
        pytest.param(cause, miss, id=f"{cause}: {miss.name}")
        for cause, misses in NEAR_MISSES.items()
        for miss in misses
    ],
)
def test_near_miss_is_not_given_the_cause(cause, miss, tmp_path):
    assert miss.cause != cause
    outcome = run_and_bisect(miss.applied_to(read_page(cause).example), tmp_path)
    if miss.cause is CLEAN:
        assert_clean(outcome)
    else:
        assert outcome.causes == [miss.cause], outcome.error or outcome.text
        assert_valid(outcome.report, "report", "bisect")


def assert_clean(outcome):
    assert outcome.error is None
    # `watch` writes no trace of a healthy run, but `record` must have.
    if "nanhunt.record" in (outcome.folder / "example.py").read_text():
        assert outcome.report["ops"]["total"] > 0
    assert (outcome.status, outcome.report["verdict"]) == (0, "clean"), outcome.text
    assert_valid(outcome.report, "report", "bisect")
