"""What a run log says, and what a damaged one gets."""

import json
import os
import random
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

from helpers import run_json
from run_logs import FAILED, HEALTHY, RUN, bad, end, line, step, write_log
from schema_checks import assert_valid
from small_traces import assert_refused, nanhunt, write_chain, write_failing, write_healthy

SAMPLES = Path(__file__).parents[2] / "testdata" / "run-log-1"
BLIND = line("blind", reason="a graph was replayed")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def judge(*options):
    done = nanhunt("bisect", "runs", "--format", "json", *options)
    report = json.loads(done.stdout)
    assert_valid(report, "report", "bisect")
    return done.returncode, report


def blind_to(framework):
    return {**BLIND, "framework": framework}


@pytest.mark.parametrize("options", [[], ["--allow-empty"]])
@pytest.mark.parametrize(
    ("lines", "status", "words"),
    [
        (HEALTHY, 0, "53 steps were checked"),
        (HEALTHY[:-1], 0, "at least 33 steps"),
        ([*HEALTHY, line("later", size=[1]), {"event": "news"}], 0, "53 steps"),
        ([], 3, "no step"),
        ([end(0), line("exit", "record", status=0)], 3, "no step"),
        ([BLIND, line("exit", "record", status=1)], 3, "a graph was replayed"),
        (FAILED, 3, "step 23 failed"),
        ([*HEALTHY, BLIND], 3, "a graph was replayed"),
        ([blind_to("jax"), *HEALTHY], 0, "53 steps"),
        ([blind_to("pytorch"), *HEALTHY], 3, "replayed"),
        ([blind_to("jax"), step(0, trains=False)], 3, "replayed"),
        ([blind_to("jax"), step(0, process="other")], 3, "replayed"),
        ([step(0), bad("undecided", 7, id=1)], 3, "step 7 failed"),
        ([step(0), bad("undecided", 7, id=1), line("dismissed", "other", id=1)], 3, "step 7"),
        ([bad("undecided", 7, id=1), line("dismissed", id=1), *HEALTHY], 0, "53 steps"),
        ([bad("undecided", 7, id="a"), bad("handled", 7, id="a"), *HEALTHY], 0, "53 steps"),
        ([end(5), end(6, process="child")], 0, "11 steps"),
        ([end(5, rank=0), end(6, process="b", rank=1), end(1, process="c")], 0, "7 steps"),
    ],
)
def test_status_without_a_trace(lines, status, words, options):
    write_log("runs", lines)
    got, report = judge(*options)
    assert got == status
    assert words in report["message"]
    assert words in nanhunt("bisect", "runs", *options).stdout


def test_a_command_that_fails_before_its_first_step_counts_as_empty():
    write_log("runs", [end(0), line("exit", "record", status=1)])
    status, report = judge()
    assert (status, "status 1" in report["message"]) == (3, True)
    assert judge("--allow-empty")[0] == 0


def test_the_log_of_another_host_finds_the_traces_of_the_run_that_it_joined():
    joined = line("join", run="first-host")
    assert_valid(joined, "run-log")
    write_log("runs", [joined, *FAILED])
    write_failing("runs/step.h5", run="first-host", step=23)
    assert judge()[0] == 1


def test_a_log_without_an_end_says_so():
    write_log("runs", HEALTHY[:-1])
    _, report = judge()
    assert report["run"]["complete"] is False
    assert "killed or is still running" in report["notes"][0]


def test_handled_steps_and_warnings_without_a_trace_are_listed():
    write_log("runs", [bad("handled", 7), bad("warning", 9), end(53, handled=250, warnings=1)])
    status, report = judge()
    listed = [(warning["cause"], warning["step"]) for warning in report["warnings"]]
    assert (status, listed) == (0, [("handled", 7), ("outside-training", 9)])
    assert "250 handled steps" in report["notes"][0]
    for name in ("text", "junit", "sarif", "github", "markdown", "html"):
        assert "the loss is NaN" in nanhunt("bisect", "runs", "--format", name).stdout


def test_a_handled_trace_is_a_finding_that_says_so():
    write_log("runs", [bad("handled", 7), bad("handled", 8), *HEALTHY])
    trace = write_failing("runs/a.h5", run=RUN, step=7, handled=True)
    write_healthy("runs/kept.h5", run=RUN, step=10)
    status, report = judge()
    assert (status, [finding["handled"] for finding in report["findings"]]) == (1, [True])
    assert [warning["step"] for warning in report["warnings"]] == [8]
    assert "1 handled fault" in nanhunt("bisect", trace).stdout


def test_of_one_steps_traces_the_first_written_counts():
    write_log("runs", FAILED)
    names = ("step-000023.h5", "step-000023-2.h5", "step-000023-10.h5")
    first, *_ = [write_failing(f"runs/{name}", run=RUN, step=23) for name in names]
    assert judge()[1]["trace"] == first


def test_a_failure_comes_before_a_handled_trace_even_without_its_own():
    write_log("runs", [bad("handled", 7), *FAILED])
    write_failing("runs/a.h5", run=RUN, step=7, handled=True)
    write_healthy("runs/kept.h5", run=RUN, step=10)
    status, report = judge()
    assert (status, report["step"], report["findings"]) == (3, 23, [])
    assert_refused(nanhunt("replay", "runs"), "step 23")

    trace = Path(write_failing("runs/b.h5", run=RUN, step=23))
    status, report = judge()
    (finding,) = report["findings"]
    assert (status, finding["step"], finding["handled"]) == (1, 23, False)
    assert run_json("show", "runs")["step"] == 23

    whole = trace.read_bytes()
    for size in (0, 1000):
        trace.write_bytes(whole[:size])
        assert_refused(nanhunt("bisect", "runs", "--allow-empty"), "step 23", "b.h5")


def test_a_run_that_dies_undecided_points_to_the_trace_it_had_written():
    write_log("runs", [step(0), bad("undecided", 7, id=0, message="step 7 put NaN into the loss")])
    trace = write_failing("runs/a.h5", run=RUN, step=7, handled=True)
    status, report = judge()
    assert (status, report["message"].count("step 7")) == (3, 1)
    assert trace in report["notes"][0]


def test_a_handled_trace_does_not_excuse_lost_sight():
    write_log("runs", [*HEALTHY, BLIND])
    write_failing("runs/a.h5", run=RUN, step=7, handled=True)
    assert judge()[0] == 3


def test_a_later_failure_stands_in_for_one_without_a_trace():
    write_log("runs", [*FAILED, bad("failure", 30)])
    write_failing("runs/a.h5", run=RUN, step=30)
    status, report = judge()
    assert status == 1
    assert "step 23 failed" in " ".join(report["notes"])


def test_a_failing_trace_counts_though_the_log_lacks_its_line():
    write_log("runs", HEALTHY)
    write_failing("runs/a.h5", run=RUN, step=7)
    assert judge()[0] == 1


def test_what_the_run_ignored_in_a_kept_step_is_no_failure():
    write_log("runs", HEALTHY)
    kept = write_chain("runs/kept.h5", [-1], ["log"], outputs=["recall"], run=RUN)
    status, report = judge()
    assert status == 0
    assert kept in report["notes"][0]


@pytest.mark.parametrize("command", ["bisect", "audit"])
@pytest.mark.parametrize("lines", [FAILED, [], [*HEALTHY, BLIND]], ids=["failed", "empty", "blind"])
def test_no_format_passes_a_failed_or_blind_run(command, lines):
    write_log("runs", lines)
    write_healthy("runs/kept.h5", run=RUN)

    def report(name):
        done = nanhunt(command, "runs", "--allow-empty", "--format", name)
        assert done.returncode == 3
        return done.stdout

    suite = ET.fromstring(report("junit")).find("testsuite")
    assert (suite.get("errors"), suite.get("skipped")) == ("1", "0")
    assert [child.tag for child in suite.find("testcase")] == ["error"]
    assert not json.loads(report("sarif"))["runs"][0]["invocations"][0]["executionSuccessful"]
    assert report("github").startswith("::error ")
    assert "**inconclusive:**" in report("markdown")
    assert 'class="verdict inconclusive"' in report("html")


def test_a_clean_run_is_a_passed_test():
    write_log("runs", HEALTHY)
    suite = ET.fromstring(nanhunt("bisect", "runs", "--format", "junit").stdout).find("testsuite")
    assert (suite.get("skipped"), list(suite.find("testcase"))) == ("0", [])


def test_audit_takes_the_kept_steps_of_a_run():
    write_log("runs", [bad("handled", 7), *HEALTHY])
    write_failing("runs/a.h5", run=RUN, step=7, handled=True)
    assert_refused(nanhunt("audit", "runs"), "--keep-every")
    kept = write_healthy("runs/kept.h5", run=RUN)
    report = run_json("audit", "runs")
    assert (report["verdict"], report["trace"], len(report["warnings"])) == ("clean", kept, 1)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\n\n"),
        lambda text: text.rstrip(),
        lambda text: text + b'{"event":"step","process":"ma',
        lambda text: text + bytes(100),
    ],
    ids=["bom", "crlf", "blank lines", "no last line end", "torn", "zeros"],
)
def test_log_saved_another_way(resave):
    log = write_log("runs", HEALTHY)
    log.write_bytes(resave(log.read_bytes()))
    status, report = judge()
    assert (status, report["run"]["checked"]) == (0, 53)


def test_a_failure_that_is_cut_short_is_not_clean():
    log = write_log("runs", FAILED[:-1])
    log.write_bytes(log.read_bytes()[:-30])
    assert judge()[0] == 3


def as_line(entry):
    return json.dumps(entry).encode() + b"\n"


@pytest.mark.parametrize(
    ("tail", "words"),
    [
        (b"{oops\n" + as_line(step(1)), "line 5"),
        (random.Random(0).randbytes(5000), "damaged"),
        (b"junk", "damaged"),
        (b"[1]\n", "object"),
        (b"[" * 100_000 + b"\n", "nests"),
        (b'{"a":"' + b"x" * (2 << 20), "longer than"),
        (as_line({"event": 4}), "'event'"),
        (as_line(end("many")), "'checked'"),
        (as_line(end(-1)), "'checked'"),
        (as_line(end(2**64 - 1)), "'checked'"),
        (as_line(bad("failure", 1.5)), "'step'"),
        (as_line(step(1, process=[])), "'process'"),
        (as_line(line("start", format=2)), "upgrade nanhunt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_log_is_refused(tail, words):
    log = write_log("runs", HEALTHY)
    log.write_bytes(log.read_bytes() + tail)
    assert_refused(nanhunt("bisect", "runs", "--allow-empty"), log, words)


def test_huge_log_is_refused():
    log = write_log("runs", HEALTHY)
    os.truncate(log, 1 << 36)
    assert_refused(nanhunt("bisect", "runs"), log, "larger than")


def test_too_many_processes_are_refused():
    log = write_log("runs", [line("end", str(number)) for number in range(100_001)])
    assert_refused(nanhunt("bisect", "runs"), log, "processes")


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: os.symlink("/dev/zero", path)])
def test_log_that_is_no_file_is_refused(make):
    make(f"run-{RUN}.jsonl")
    assert_refused(nanhunt("bisect", "."), "not a regular file")


def test_only_the_first_line_of_a_message_is_shown_and_as_text():
    write_log("runs", [bad("failure", 3, message="\x1b[2Jwiped\n    login('token-7f3a')")])
    shown = nanhunt("bisect", "runs").stdout
    assert "wiped" in shown
    assert "\x1b" not in shown
    assert "token" not in shown


def test_stored_logs_keep_their_meaning():
    expected = json.loads((SAMPLES / "verdicts.json").read_text())
    assert {log.name for log in SAMPLES.glob("*.jsonl")} == expected.keys() != set()
    for name, meaning in expected.items():
        for text in (SAMPLES / name).read_text().splitlines():
            assert_valid(json.loads(text), "run-log")
        report = run_json("bisect", SAMPLES / name)
        assert {
            "verdict": report["verdict"],
            "step": report["step"],
            "checked": report["run"]["checked"],
            "warnings": [[warning["cause"], warning["step"]] for warning in report["warnings"]],
        } == meaning
