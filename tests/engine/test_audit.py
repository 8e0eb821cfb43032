"""`nanhunt audit` on traces that need no framework."""

import json

import pytest

from helpers import bisect, run_json
from small_traces import DEMO, assert_refused, nanhunt, write_failing, write_healthy
from text_traces import write_inconclusive, write_lookup


@pytest.mark.parametrize(
    ("policy", "index", "words"),
    [
        ({"out_of_range": "clamp"}, 3, "clamped"),
        ({"out_of_range": "fill", "value": 0}, 7, "answered with 0"),
        ({"wrap": True, "labels": True}, -1, "wrapped"),
    ],
)
def test_silent_treatments_of_an_index(policy, index, words, tmp_path):
    trace = tmp_path / "step.json"
    (finding,) = run_json("audit", write_lookup(trace, [1, index], **policy))["findings"]
    assert finding["cause"] == ("label" if "labels" in policy else "index") + "-out-of-range"
    assert words in finding["label"]
    assert (finding["details"], finding["samples"]) == ({"index": index, "length": 3}, [1])
    assert run_json("audit", write_lookup(trace, [1, 2], **policy))["verdict"] == "clean"


@pytest.mark.parametrize("text", [None, "", "[]", '{"accepted": 3}', '{"accepted": [{}, 1]}'])
def test_bad_baseline_is_refused(text, path, tmp_path):
    baseline = tmp_path / "known.json"
    if text is not None:
        baseline.write_text(text)
    assert_refused(nanhunt("audit", write_healthy(path), "--baseline", baseline), baseline)


def test_failed_step_is_never_passed(path, tmp_path):
    baseline = tmp_path / "known.json"
    baseline.write_text(json.dumps(bisect(write_failing(path))))
    report = run_json("audit", path, "--baseline", baseline)
    assert (report["verdict"], report["findings"][0]["trigger"]) == ("found", None)
    before = baseline.read_text()
    assert nanhunt("audit", DEMO, "--baseline", baseline, "--update-baseline").returncode == 1
    assert baseline.read_text() == before
    assert nanhunt("audit", write_inconclusive(tmp_path / "step.json")).returncode == 3
