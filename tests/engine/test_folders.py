"""Which runs and files of a folder count, and which files no output replaces."""

import gzip
import json
import os
import subprocess
import tarfile
import zipfile
from pathlib import Path

import h5py
import pytest

from helpers import run_json
from run_logs import FAILED, HEALTHY, LATER_RUN, RUN, write_log
from small_traces import DEMO, assert_refused, copy_of_demo, nanhunt, write_failing, write_healthy


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def status_of(*args):
    return nanhunt("bisect", *args).returncode


def set_written(path, seconds):
    os.utime(path, (seconds, seconds))


def write_failed_run(folder):
    write_failing(f"{folder}/step-23.h5", run=RUN, started=100, step=23)
    return write_log(folder, FAILED)


def write_later_healthy_run(folder):
    return write_log(folder, HEALTHY, LATER_RUN, started=200)


def test_a_folder_means_its_last_run_and_names_an_earlier_failure():
    failed = write_failed_run("runs")
    write_later_healthy_run("runs")
    report = run_json("bisect", "runs")
    assert (report["verdict"], report["run"]["id"]) == ("clean", LATER_RUN)
    assert report["notes"] == [f"an earlier run failed at step 23: {failed}"]
    assert str(failed) in nanhunt("bisect", "runs", "--format", "github").stdout
    assert run_json("bisect", failed)["trace"] == "runs/step-23.h5"
    assert_refused(nanhunt("show", "runs"), LATER_RUN, "no trace")


def test_damage_in_an_earlier_run_spoils_no_later_one():
    log = write_failed_run("runs")
    log.write_text(log.read_text() + "junk\n")
    os.truncate("runs/step-23.h5", 1000)
    set_written("runs/step-23.h5", 150)
    write_later_healthy_run("runs")
    assert status_of("runs") == 0


def test_the_last_run_of_each_sub_folder_counts():
    write_failed_run("sweep/a")
    write_later_healthy_run("sweep/b")
    assert [status_of(path) for path in ("sweep", "sweep/a", "sweep/b")] == [1, 1, 0]
    assert status_of("sweep/b", "sweep/a") == 1

    other = write_log("sweep/c", FAILED, "20260101-140000-0000000c", started=300)
    report = run_json("bisect", "sweep")
    assert report["trace"] == "sweep/a/step-23.h5"
    assert f"another run failed at step 23: {other}" in report["notes"]
    os.unlink("sweep/a/step-23.h5")
    assert status_of("sweep") == 3


@pytest.mark.parametrize(
    ("summary", "written", "status"),
    [
        ({"run": "old", "started": 50}, 400, 0),
        ({"run": "new", "started": 350}, 400, 1),
        ({}, 150, 0),
        ({}, 250, 1),
        ({}, 400, 1),
    ],
)
def test_a_trace_without_a_log_counts_unless_it_is_older(summary, written, status):
    set_written(write_later_healthy_run("runs"), 300)
    set_written(write_failing("runs/block.h5", **summary), written)
    assert status_of("runs") == status


def test_a_trace_from_the_middle_of_a_run_hides_no_failure():
    set_written(write_log("runs", FAILED), 300)
    set_written(write_healthy("runs/block.h5"), 200)
    assert status_of("runs") == 3


@pytest.mark.parametrize("args", [["--allow-empty"], ["--allow-empty", "trace.h5"]])
def test_the_log_beside_the_default_trace_is_seen(args):
    write_log(".", FAILED)
    assert status_of(*args) == 3
    write_failing("trace.h5", run=RUN, started=100, step=23)
    assert status_of(*args) == 1


@pytest.mark.parametrize(("failed", "healthy"), [("nanhunt-traces", "."), (".", "nanhunt-traces")])
def test_a_newer_log_of_the_same_run_hides_no_failure(failed, healthy):
    set_written(write_log(failed, FAILED), 200)
    set_written(write_failing(f"{failed}/step-23.h5", run=RUN, started=100, step=23), 200)
    set_written(write_log(healthy, HEALTHY), 300)
    report = run_json("bisect")
    assert (report["verdict"], report["step"]) == ("found", 23)
    assert not any("earlier run" in note for note in report["notes"])


def test_a_newer_log_of_another_rank_hides_no_failure():
    set_written(write_log("runs", FAILED).rename("runs/run-rank1.jsonl"), 200)
    set_written(write_log("runs", HEALTHY), 300)
    assert status_of("runs") == 3


def test_a_stale_default_trace_gives_way_to_a_later_run():
    write_log(".", FAILED)
    write_failing("trace.h5", run=RUN, started=100, step=23)
    write_later_healthy_run(".")
    assert (status_of(), status_of("trace.h5")) == (0, 1)


@pytest.mark.parametrize("name", ["bad.H5", "bad.hdf5", "bad.json", "bad", "bad.h5.bak"])
@pytest.mark.parametrize("form", ["a.h5", "a.json"])
def test_a_trace_is_known_by_its_content(form, name):
    write_log("runs", FAILED)
    os.rename(write_failing(form, run=RUN, step=23), f"runs/{name}")
    assert run_json("bisect", "runs")["trace"] == f"runs/{name}"


def test_checkpoints_reports_and_other_logs_are_passed_over():
    write_log("runs", HEALTHY)
    for name in ("json", "sarif", "html"):
        nanhunt("bisect", DEMO, "--format", name, "-o", f"runs/report.{name}")
    with h5py.File("runs/last.hdf5", "w") as file:
        file["kernel"] = [1.0]
    for name, member in [("a.keras", "model.weights.h5"), ("b.h5", "b.h5/data.pkl")]:
        with zipfile.ZipFile(f"runs/{name}", "w") as archive:
            archive.writestr(member, "")
    Path("runs/data.csv.gz").write_bytes(gzip.compress(b"1,2"))
    Path("runs/run-7.jsonl").write_text('{"loss": 1}\n{"loss": NaN}\n')
    Path("runs/run-8.jsonl").write_text('{"loss": NaN}\n')
    Path("runs/config.json").write_text('{"summary": {"format": "csv"}}')
    Path("runs/empty").touch()
    os.mkfifo("runs/pipe")
    os.symlink("nowhere", "runs/latest")
    report = run_json("bisect", "runs")
    assert (report["verdict"], report["notes"]) == ("clean", [])


def zipped(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(DEMO, "step-000003.h5")


def gzipped(path):
    Path(path).write_bytes(gzip.compress(DEMO.read_bytes()))


def tarred(path):
    with tarfile.open(path, "w:xz") as archive:
        archive.add(DEMO, "step-000003.h5")


@pytest.mark.parametrize(
    ("pack", "name", "word"),
    [
        (zipped, "artifact.zip", "zip"),
        (gzipped, "step.h5.gz", "gzip"),
        (gzipped, "step.h5", "gzip"),
        (tarred, "all.tar.xz", "xz"),
    ],
)
def test_a_packed_trace_gets_a_message_that_says_so(pack, name, word):
    os.mkdir("runs")
    pack(f"runs/{name}")
    for path in (f"runs/{name}", "runs"):
        assert_refused(nanhunt("bisect", path, "--allow-empty"), name, f"with {word}", "unpack")


def test_a_trace_folder_that_is_a_file_is_not_clean():
    Path("nanhunt-traces").write_text("in the way")
    assert status_of("--allow-empty") == 3
    assert status_of("--allow-empty", "nanhunt-traces") == 2
    assert status_of("--allow-empty", "nanhunt-traces/below") == 3


@pytest.mark.parametrize("path", ["locked", "locked/missing"])
def test_an_empty_folder_that_cannot_be_written_is_not_clean(path):
    os.mkdir("locked", 0o555)
    # Root may write anywhere, unless it gives that up.
    limited = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*limited, "nanhunt", "bisect", "--allow-empty", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    assert "cannot be written" in done.stdout


@pytest.mark.parametrize(
    "command",
    [
        "bisect b.h5 -o {}",
        "bisect . --report json={}",
        "replay b.h5 -o {}",
        "show b.h5 --op 0 --result 1 --save {}",
        "explain -o {}",
        "audit healthy.h5 --update-baseline --baseline {}",
        "reduce b.h5 -o {}",
        "reduce b.h5 -o small.h5 --report text={}",
    ],
)
def test_no_output_replaces_a_trace_or_a_log(command):
    copy_of_demo("b.h5")
    write_healthy("healthy.h5")
    os.mkdir("old")
    Path("old/cut.h5").write_bytes(DEMO.read_bytes()[:1000])
    os.symlink(write_log("old", FAILED).name, "old/link.json")
    for path in (copy_of_demo("a.h5"), write_failing("a.json"), "old/cut.h5", "old/link.json"):
        before = Path(path).read_bytes()
        assert_refused(nanhunt(*command.format(path).split()), path, "not be overwritten")
        assert Path(path).read_bytes() == before


@pytest.mark.parametrize("name", ["json", "sarif", "html", "text"])
def test_a_report_replaces_an_earlier_one(name):
    for _ in range(2):
        assert status_of(DEMO, "--format", name, "-o", "report.json") == 1


@pytest.mark.parametrize("target", ["small.h5", "small.H5", "small.json"])
def test_reduce_replaces_only_what_it_has_cut(target):
    for options in ([], ["--strip"], []):
        assert nanhunt("reduce", DEMO, "-o", target, *options).returncode == 0
    assert_refused(nanhunt("reduce", target, "-o", target), "not be overwritten")
    os.unlink(target)
    assert nanhunt("reduce", DEMO, "--whole", "-o", target).returncode == 0
    assert_refused(nanhunt("reduce", DEMO, "-o", target), "not be overwritten")


@pytest.mark.parametrize("name", ["text", "json", "junit", "sarif", "github", "markdown", "html"])
def test_no_report_holds_a_line_that_is_not_shown(name):
    nanhunt("reduce", DEMO, "--whole", "-o", "demo.json")
    (finding,) = run_json("bisect", "demo.json")["findings"]
    shown = {entry["line"] for entry in (finding["location"], *finding["related"])}
    assert {op["line"] for op in finding["path"]} - shown
    trace = json.loads(Path("demo.json").read_text())
    trace["frames"].append({"file": "main.py", "line": 900, "code": "train()"})
    for stack in trace["stacks"]:
        stack.append(len(trace["frames"]) - 1)
    for frame in trace["frames"]:
        if frame["line"] not in shown:
            frame["code"] = frame.get("code", "") + "  # token7f3a"
    Path("demo.json").write_text(json.dumps(trace))
    done = nanhunt("bisect", "demo.json", "--format", name)
    assert done.returncode == 1
    assert "token7f3a" not in done.stdout
