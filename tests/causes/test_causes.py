"""Each cause has a page whose example fails with it, a fix, near misses and a snapshot.

The traces of those programs are stored, so no framework is needed.
"""

import json
import re
import shutil

import pytest

from cause_checks import assert_diagnosed, assert_example_is_explained, assert_reports_are_valid
from cause_near_misses import NEAR_MISSES
from cause_pages import CAUSES, PROGRAMS, ROOT, SPIKE_CAUSES, STORED, bisect_in, read_page
from emulated_cuda import PLAIN, REVERSED
from helpers import bisect, run_json
from reduce_checks import assert_reduces
from schema_checks import assert_valid, read_schema
from snapshots import SNAPSHOTS, assert_matches_snapshot

INDEX = json.loads((STORED / "index.json").read_text())
HEADINGS = ["What happens", "Example", "Fix", "When this cause is not named"]
REGENERATE = "run `make cause-traces`"
TERMINAL_WIDTH = 80
ID_COLUMN_WIDTH = 26

each_cause = pytest.mark.parametrize("cause", CAUSES)


def test_every_cause_has_all_its_parts():
    known = sorted(cause["id"] for cause in run_json("explain")["causes"])
    assert known == CAUSES, "each row of lib/causes/causes.inc needs a page in docs/causes"
    with_misses = sorted(cause for cause, misses in NEAR_MISSES.items() if misses)
    assert known == with_misses, "add a near miss to tests/support/cause_near_misses.py"
    sources = {source.stem.replace("_", "-") for source in (ROOT / "lib/causes").glob("*.cpp")}
    assert sources.issuperset(known), "a rule's file has the name of its cause"
    assert known == sorted(snapshot.stem for snapshot in SNAPSHOTS.glob("*.txt")), REGENERATE
    assert known == sorted(read_schema("report")["$defs"]["cause"]["examples"]), REGENERATE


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


def test_stored_traces_are_those_of_the_programs():
    stored = {name: entry["digest"] for name, entry in INDEX.items()}
    current = {name: program.digest for name, program in PROGRAMS.items()}
    assert stored == current, REGENERATE


def bisect_stored(name, folder):
    shutil.copy(STORED / f"{name}.json", folder / "trace.json")
    return bisect_in(folder, "trace.json")


@pytest.mark.parametrize("name", [name for name, entry in INDEX.items() if entry["trace"]])
def test_program_has_its_cause_or_is_clean(name, tmp_path):
    assert_valid(json.loads((STORED / f"{name}.json").read_text()), "trace")
    assert_diagnosed(PROGRAMS[name], bisect_stored(name, tmp_path))


@each_cause
def test_example_is_explained_as_in_its_snapshot(cause, tmp_path):
    name = f"{cause}/example"
    outcome = bisect_stored(name, tmp_path)
    assert_example_is_explained(cause, outcome, PROGRAMS[name].source)
    assert_reports_are_valid(outcome)
    text = outcome.text.replace("trace.json", INDEX[name]["trace"])
    assert_matches_snapshot(cause, text, tmp_path)


@each_cause
def test_text_has_three_notes_at_most_and_verbose_has_all(cause, tmp_path):
    brief = bisect_stored(f"{cause}/example", tmp_path)
    above_help = re.split(r"\n(?:help|advice): ", brief.text)[0]
    assert 0 < len(re.findall(r"^ +=", above_help, re.MULTILINE)) <= 3
    (finding,) = brief.report["findings"]
    verbose = bisect_in(tmp_path, "trace.json", "--verbose").text
    for sentence in (*finding["notes"], *finding["limits"], finding["advice"]):
        assert sentence in verbose


@pytest.mark.parametrize("cause", sorted({*CAUSES} - {*SPIKE_CAUSES}))
def test_example_reduces(cause, tmp_path):
    assert_reduces(STORED / cause / "example.json", tmp_path / "small.json")


def essence(report):
    kept = ("cause", "phase", "location", "samples", "confirmed")
    return report["verdict"], [
        (finding["op"] and finding["op"]["index"], finding["fix"]["verified"])
        + tuple(finding[key] for key in kept)
        for finding in report["findings"]
    ]


@each_cause
def test_both_devices_name_the_same_cause(cause, emulator):
    trace, device = STORED / cause / "example.json", (PLAIN, REVERSED)[CAUSES.index(cause) % 2]
    on_cpu, on_cuda = (bisect(trace, "--device", name) for name in ("cpu", device))
    assert_valid(on_cuda, "report", "bisect")
    assert essence(on_cuda) == essence(on_cpu)
    finding = on_cuda["findings"][0]
    assert finding["cause"] == cause
    opinion = {"kernel-mismatch": "kernel", "unknown": None}.get(cause, "mathematics")
    assert finding["details"].get("second_opinion") == (
        None if finding["phase"] == "input" or finding["spike"] else opinion
    )
