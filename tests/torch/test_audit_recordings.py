"""`nanhunt audit` finds traps in healthy steps, confirms them, and leaves near misses alone."""

import json
from pathlib import Path

import pytest

from audit_cases import TABLE
from helpers import bisect, run_json
from schema_checks import assert_valid
from small_traces import nanhunt
from spellings import ROW


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    """Two steps with a trap each."""
    folder = tmp_path_factory.mktemp("traps")
    paths = [folder / f"{name}.h5" for name in ("root_behind_where", "sinc")]
    for path in paths:
        TABLE[path.stem].record(path)
    return paths


@pytest.mark.parametrize("name", TABLE)
def test_case(name, path):
    case = TABLE[name]
    case.record(path)
    assert bisect(path)["verdict"] == "clean"
    report = run_json("audit", path)
    assert_valid(report, "report", "bisect")
    assert [finding["cause"] for finding in report["findings"]] == [case.cause] * bool(case.cause)
    assert report["verdict"] == ("found" if case.cause else "clean")
    for finding in report["findings"]:
        assert finding["location"]["line"] in case.marked_lines()
        assert finding["confirmed"] is True and finding["trigger"]
        if case.cause == "index-out-of-range":
            assert finding["samples"] == [ROW]
        else:
            assert (finding["samples"], finding["fix"]["verified"]) == (None, True)


def test_text_states_the_what_if(traps):
    done = nanhunt("audit", traps[0])
    assert done.returncode == 1
    assert done.stdout.startswith("trap[unsafe-where]")
    assert "what if an element of the result of aten.mul" in done.stdout
    assert done.stdout.splitlines()[-2].startswith("found: 1 trap in step 0")


def test_every_trace_is_audited_and_each_trap_given_once(traps):
    report = run_json("audit", traps[0], *traps)
    assert sorted(Path(finding["trace"]) for finding in report["findings"]) == traps


def test_baseline_accepts_known_traps_and_no_others(traps, tmp_path):
    baseline = ["--baseline", tmp_path / "known.json"]
    assert nanhunt("audit", traps[0], *baseline, "--update-baseline").returncode == 0
    (entry,) = json.loads(baseline[1].read_text())["accepted"]
    assert entry["file"].endswith("audit_cases.py") and "sqrt" in entry["code"]
    assert nanhunt("audit", traps[0], *baseline).returncode == 0

    report = run_json("audit", *traps, *baseline)
    assert [finding["trace"] for finding in report["findings"]] == [str(traps[1])]
    assert [finding["fingerprint"] for finding in report["accepted"]] == [entry["fingerprint"]]
    assert 'skipped="1"' in nanhunt("audit", *traps, *baseline, "--format", "junit").stdout
    assert "lists 1 trap that" in nanhunt("audit", traps[1], *baseline).stdout

    baseline[1].write_text(json.dumps(report))
    assert nanhunt("audit", *traps, *baseline).returncode == 0


def test_audit_has_the_formats_of_bisect(traps):
    for form in ("junit", "sarif", "github", "markdown", "html"):
        done = nanhunt("audit", traps[0], "--format", form)
        assert done.returncode == 1
        assert "unsafe-where" in done.stdout and "an element of the result" in done.stdout
    assert 'data-map="0"' in done.stdout
    assert nanhunt("audit", traps[0], "--format", "github").stdout.startswith("::warning ")
