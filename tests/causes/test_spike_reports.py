"""What each command makes of a spike, and of a run that has some."""

import json
import re
import subprocess

import pytest

from cause_pages import SPIKE_CAUSES, STORED
from helpers import bisect, run_json
from schema_checks import assert_valid

RUN = "20260101-120000-0000000a"
ROWS, RATE = "outlier-rows", "learning-rate-jump"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def nanhunt(*args):
    return subprocess.run(["nanhunt", *map(str, args)], capture_output=True, text=True, timeout=60)


def write_trace(cause, name="trace.json", spike=(), **summary):
    trace = json.loads((STORED / cause / "example.json").read_text())
    trace["summary"] |= {"run": RUN, "started": 100, **summary}
    if spike:
        trace["summary"]["spike"] |= spike
    with open(name, "w") as file:
        json.dump(trace, file)
    return name


def write_log(*spikes, failure=None):
    figures = {"measure": "loss", "shape": "jump", "value": 9, "usual": 1}
    lines = [
        {"event": "start", "format": 1, "run": RUN, "started": 100, "way": "watch"},
        {"event": "step", "step": 0, "checked": 1, "trains": True, "framework": "pytorch"},
        *(
            {"event": "spike", "step": at, "since": at - 1, "message": "", **figures}
            for at in spikes
        ),
    ]
    if failure is not None:
        lines.append({"event": "failure", "step": failure, "checked": 1, "message": "it is bad"})
    lines.append({"event": "end", "checked": 300, "handled": 0, "warnings": 0})
    with open(f"run-{RUN}.jsonl", "w") as file:
        file.writelines(json.dumps({"process": "main", **line}) + "\n" for line in lines)


def listed_spikes(report):
    return [each["step"] for each in report["warnings"] if each["cause"] == "spike"]


def test_the_earliest_spike_is_explained_and_the_later_are_listed():
    write_trace(RATE, "a.json", step=200)
    write_trace(ROWS, "b.json")
    write_log(45, 200, 250)
    report = bisect(".")
    assert_valid(report, "report", "bisect")
    assert [(each["cause"], each["step"]) for each in report["findings"]] == [(ROWS, 45)]
    assert (listed_spikes(report), report["notes"]) == ([200, 250], [])
    assert nanhunt("bisect", ".").returncode == 1
    assert run_json("show", ".")["step"] == 45


def test_a_failure_comes_first_and_names_the_spikes_before_it():
    write_trace(ROWS, "a.json")
    write_trace("divide-by-zero", "b.json", step=90)
    write_log(45, failure=90)
    report = bisect(".")
    assert [each["cause"] for each in report["findings"]] == ["divide-by-zero"]
    assert (listed_spikes(report), report["last_clean_step"]) == ([45], None)
    assert any("may have led to this" in note and "a.json" in note for note in report["notes"])


@pytest.mark.parametrize("command", ["bisect", "audit"])
def test_a_spike_without_a_trace_is_not_clean(command):
    write_log(45)
    done = nanhunt(command, ".", "--allow-empty")
    assert done.returncode == 3
    assert "step 45 is a spike, but its trace is missing" in done.stdout


def test_an_earlier_spike_without_a_trace_is_named():
    write_trace(ROWS)
    write_log(30, 45)
    report = bisect(".")
    assert report["step"] == 45
    assert report["notes"][0].startswith("step 30 is a spike, but its trace is missing")


def test_the_rank_whose_loss_rose_most_is_explained():
    write_trace(ROWS, "a.json", {"value": 0.01}, rank=0, world_size=3)
    write_trace(ROWS, "b.json", rank=1, world_size=3)
    write_trace(ROWS, "c.json", {"measure": "gradient_norm", "value": 1e9}, rank=2, world_size=3)
    write_log(45)
    (finding,) = bisect(".")["findings"]
    assert (finding["rank"], finding["samples"]) == (1, [3, 11])
    assert "the loss rose most on rank 1; it is 0.01 on rank 0" in finding["notes"]


def test_a_step_with_another_loss_than_the_run_had_is_not_explained():
    (finding,) = bisect(write_trace(ROWS, spike={"value": 500}))["findings"]
    assert (finding["cause"], finding["samples"], finding["confirmed"]) == ("unknown", None, None)
    assert "not the run's 500" in finding["limits"][0]


@pytest.mark.parametrize("cause", SPIKE_CAUSES)
def test_without_a_replay_only_the_rate_can_be_blamed(cause):
    (finding,) = bisect(write_trace(cause), "--no-replay")["findings"]
    assert (finding["cause"], finding["confirmed"]) == (RATE if cause == RATE else "unknown", None)


@pytest.mark.parametrize("cause", SPIKE_CAUSES)
def test_no_remedy_is_called_verified(cause):
    (finding,) = bisect(write_trace(cause))["findings"]
    assert (finding["fix"]["verified"], finding["fix"]["patch"]) == (None, None)


@pytest.mark.parametrize("form", ["text", "junit", "sarif", "github", "markdown", "patch"])
@pytest.mark.parametrize("spike", [{}, {"value": 500}], ids=["explained", "unknown"])
def test_no_format_speaks_of_nan(form, spike):
    done = nanhunt("bisect", write_trace(ROWS, spike=spike), "--format", form, "--verbose")
    assert done.returncode == 1
    # SARIF also has the page of `unknown`, which serves both kinds of finding.
    text = str(json.loads(done.stdout)["runs"][0]["results"]) if form == "sarif" else done.stdout
    assert form == "patch" or "the loss jumped to" in text
    assert not re.search(r"NaN|\bborn\b|\bbirth\b", text + done.stderr)


def test_the_other_commands_know_a_spike():
    trace = write_trace(ROWS)
    for command, status in ("show", 0), ("replay", 1), ("audit", 1):
        done = nanhunt(command, trace)
        assert done.returncode == status
        assert "the loss jumped to 2848" in done.stdout
    refused = nanhunt("reduce", trace, "-o", "small.json")
    assert (refused.returncode, "is a spike" in refused.stderr) == (2, True)
    assert nanhunt("reduce", trace, "--whole", "--strip", "-o", "copy.json").returncode == 0
    assert bisect("copy.json")["findings"][0]["samples"] == [3, 11]
