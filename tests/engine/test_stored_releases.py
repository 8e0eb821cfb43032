"""Each kind of file that a release wrote still opens, and gives the same answers.

A release stores its samples once, under testdata/release-VERSION, from testdata/programs and with
tools/record_testdata.py. Its answers.json maps command lines to a part of their JSON reports.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from helpers import read_graph, read_summary, run_json
from schema_checks import assert_valid, read_schema

TESTDATA = Path(__file__).parents[2] / "testdata"
ANSWERS = {
    (listing.parent.name, command): answer
    for listing in TESTDATA.glob("release-*/answers.json")
    for command, answer in json.loads(listing.read_text()).items()
}
FILES = sorted(
    path
    for path in TESTDATA.glob("release-*/**/*")
    if path.is_file() and path.name != "answers.json"
)
TRACES = [path for path in FILES if path.suffix == ".h5"]

each_file = pytest.mark.parametrize("file", FILES, ids=lambda path: str(path.relative_to(TESTDATA)))


def part_like(value, expected):
    """`value`, without the keys that `expected` lacks."""
    if isinstance(value, dict) and isinstance(expected, dict):
        return {key: part_like(value[key], inner) for key, inner in expected.items()}
    if isinstance(value, list) and isinstance(expected, list) and len(value) == len(expected):
        return list(map(part_like, value, expected))
    return value


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Goes into a copy of a release's folder, so that no answer rests on the checkout's source."""
    return lambda release: monkeypatch.chdir(
        shutil.copytree(TESTDATA / release, tmp_path / release)
    )


@pytest.mark.parametrize(("release", "command"), ANSWERS)
def test_same_answer(release, command, copy):
    copy(release)
    report = run_json(*command.split())
    assert_valid(report, "report")
    assert part_like(report, ANSWERS[release, command]) == ANSWERS[release, command]


@each_file
def test_sample_has_an_answer(file):
    release, sample = file.relative_to(TESTDATA).parts[:2]
    assert any(sample in command.split() for folder, command in ANSWERS if folder == release)


@each_file
def test_sample_fits_its_schema(file):
    if file.suffix == ".h5":
        assert_valid(read_summary(file), "trace", "summary")
        assert_valid(read_graph(file), "trace", "hdf5_graph")
    elif file.suffix == ".jsonl":
        for line in file.read_text().splitlines():
            assert_valid(json.loads(line), "run-log")
    else:
        schema = file.stem if file.stem in ("baseline", "report") else "trace"
        assert_valid(json.loads(file.read_text()), schema)


@each_file
def test_sample_holds_no_absolute_path(file):
    assert re.findall(rb"""[\s"'`(]/[a-z]{3,}/[\w.-]{3,}""", file.read_bytes()) == []


@pytest.mark.parametrize(("part", "read"), [("summary", read_summary), ("hdf5_graph", read_graph)])
def test_every_part_of_a_trace_has_a_sample(part, read):
    stored = {key for trace in TRACES for key, value in read(trace).items() if value}
    assert read_schema("trace")["$defs"][part]["properties"].keys() - stored == set()


def test_baseline_is_written_as_it_was(copy):
    copy("release-0.1.0")
    run_json("audit", "traps.h5", "--baseline", "new.json", "--update-baseline")
    written = json.loads(Path("new.json").read_text())
    assert_valid(written, "baseline")
    assert written == json.loads(Path("baseline.json").read_text())
