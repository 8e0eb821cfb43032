"""The command as its users meet it. No test here needs a framework."""

import contextlib
import json
import os
import pty
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from helpers import read_graph, run_json
from nanhunt import __version__
from small_traces import (
    BAD_LOSS,
    DEMO,
    assert_refused,
    copy_of_demo,
    nanhunt,
    write_chain,
    write_failing,
    write_healthy,
)
from text_traces import write_log_of_zero

ROOT = Path(__file__).parents[2]
COLOR = re.compile(r"\x1b\[[0-9;]*m")
ERASE_LINE = "\r\x1b[K"
EVERY_SUBCOMMAND = [["bisect", DEMO], ["replay", DEMO], ["show", DEMO], ["explain", "overflow"]]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")


def on_terminal(stream, *args):
    """Runs the command with one stream on a terminal. Also returns what that showed."""
    screen, terminal = pty.openpty()

    def read_screen():
        shown = b""
        # Linux ends a terminal's output with an error.
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
        return shown.decode()

    with ThreadPoolExecutor(1) as reader:
        shown = reader.submit(read_screen)
        try:
            done = nanhunt(*args, **{stream: terminal})
        finally:
            os.close(terminal)
    os.close(screen)
    return done, shown.result()


def set_age(path, seconds):
    written = 1_700_000_000 - seconds
    os.utime(path, (written, written))


@pytest.mark.parametrize("command", ["bisect", "replay"])
@pytest.mark.parametrize("suffix", [".h5", ".json"])
@pytest.mark.parametrize(
    ("batch", "symptom", "status", "verdict"),
    [
        ([1, 2], None, 0, "clean"),
        ([1, 0], BAD_LOSS, 1, "found"),
        ([1, 0], None, 1, "found"),
        ([1, 2], BAD_LOSS, 3, "inconclusive"),
        ([1, 2], {"kind": "raised", "name": "ValueError"}, 3, "inconclusive"),
    ],
)
def test_exit_status_follows_the_verdict(command, suffix, batch, symptom, status, verdict):
    trace = write_chain("step" + suffix, batch, ["log"], symptom=symptom)
    done = nanhunt(command, trace)
    assert (done.returncode, done.stderr) == (status, "")
    assert re.search(f"^{verdict}: ", done.stdout, re.MULTILINE)
    assert trace in done.stdout
    as_json = nanhunt(command, trace, "--format", "json")
    assert (as_json.returncode, json.loads(as_json.stdout)["verdict"]) == (status, verdict)


def test_demo_is_blamed_on_its_unsafe_where():
    (finding,) = run_json("bisect", DEMO)["findings"]
    assert (finding["cause"], finding["phase"]) == ("unsafe-where", "backward")
    assert "torch.sqrt" in finding["location"]["code"]
    assert [related["role"] for related in finding["related"]] == ["where"]
    assert finding["samples"] == [4]
    assert finding["confirmed"] is True
    assert finding["fix"]["verified"] is True


def test_no_replay_names_the_same_place_without_proofs():
    (full,) = run_json("bisect", DEMO)["findings"]
    report = run_json("bisect", DEMO, "--no-replay")
    (quick,) = report["findings"]
    assert (quick["cause"], quick["location"]) == (full["cause"], full["location"])
    assert quick["confirmed"] is None
    assert quick["fix"]["verified"] is None
    assert report["traces"]["replayed"] == 0


def test_replay_notes_counts_that_differ_only_in_number():
    path = write_log_of_zero(Path("step.json"), batch=(0, 0, 1))
    trace = json.loads(path.read_text())
    for recorded, is_noted in [(2, False), (1, True)]:
        trace["ops"][0]["results"][0]["recorded"] = {"nan": 0, "posinf": 0, "neginf": recorded}
        path.write_text(json.dumps(trace))
        report = run_json("replay", path)
        assert report["reproduced"]
        assert any("other numbers of NaN and Inf" in note for note in report["notes"]) == is_noted


def test_no_replay_never_calls_a_failed_step_clean():
    without_counts = write_failing("step.h5")
    assert nanhunt("bisect", without_counts, "--no-replay").returncode in (1, 3)


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ([], "subcommand"),
        (["disect"], "disect"),
        (["bisect", DEMO, "--fast"], "--fast"),
        (["bisect", DEMO, "--format", "yaml"], "yaml"),
        (["bisect", DEMO, "--color", "red"], "red"),
        (["bisect", DEMO, "--threads", "0"], "--threads"),
        (["bisect", DEMO, "--threads", "many"], "--threads"),
        (["bisect", DEMO, "--precision", "float16"], "float16"),
        (["bisect", DEMO, "--device", "abacus"], "abacus"),
        (["bisect", DEMO, "--device", "cuda:999"], "CUDA"),
        (["bisect", DEMO, "--report", "json"], "FORMAT=FILE"),
        (["bisect", DEMO, "--report", "yaml=out"], "yaml"),
        (["bisect", DEMO, "-o", "nowhere/out"], "nowhere/out"),
        (["bisect", DEMO, "--report", "json=nowhere/out"], "nowhere/out"),
        (["bisect", DEMO, "-o", "/dev/full"], "/dev/full"),
        (["replay", DEMO, "second.h5"], "second.h5"),
        (["replay", DEMO, "--save", "/dev/null/outputs"], "/dev/null/outputs"),
        (["show", DEMO, "--op", "100000"], "100000"),
        (["show", DEMO, "--op", "-1"], "-1"),
        (["explain", "gremlins"], "gremlins"),
    ],
)
def test_wrong_usage_is_refused(args, named):
    assert_refused(nanhunt(*args), named)


def test_version_names_release_format_and_backends():
    done = nanhunt("--version")
    assert done.returncode == 0
    release, trace_format, backends = done.stdout.splitlines()
    assert (release, trace_format) == (f"nanhunt {__version__}", "trace format 1")
    assert backends.startswith("backends: cpu")


@pytest.mark.parametrize("command", ["bisect", "replay", "show"])
class TestFindingTheTrace:
    def test_none_is_refused(self, command):
        assert_refused(nanhunt(command), "trace.h5", "nanhunt-traces")
        os.mkdir("empty")
        assert_refused(nanhunt(command, "empty"), "empty")

    def test_the_newer_default_is_read(self, command):
        in_folder = write_healthy("nanhunt-traces/step.h5")
        assert run_json(command)["trace"] == in_folder
        set_age(in_folder, 60)
        set_age(write_healthy("trace.h5"), 30)
        assert run_json(command)["trace"] == "trace.h5"
        set_age("trace.h5", 90)
        assert run_json(command)["trace"] == in_folder

    def test_a_folder_means_the_run_that_began_last(self, command):
        last = write_healthy("runs/a.h5", run="new", started=200)
        set_age(last, 60)
        write_failing("runs/b.h5", run="old", started=100, step=9)
        assert run_json(command, "runs")["trace"] == last

    def test_the_first_failing_step_is_read(self, command):
        write_healthy("runs/d.h5", step=0)
        first = write_failing("runs/c.h5", step=9)
        write_failing("runs/b.h5", step=10)
        write_healthy("runs/a.h5", step=20)
        assert run_json(command, "runs")["trace"] == first

    def test_other_files_in_a_folder_are_passed_over(self, command):
        trace = write_healthy("runs/step.h5")
        Path("runs/weights.h5").write_text("not a trace")
        write_failing("runs/.unfinished.h5")
        assert run_json(command, "runs")["trace"] == trace


def test_bisect_searches_a_run_whose_summaries_name_no_failure():
    for step in range(32):
        write_chain(f"runs/{step}.h5", [1, 0 if step >= 21 else 2], ["log"], step=step)
    report = run_json("bisect", "runs")
    assert (report["findings"][0]["step"], report["last_clean_step"]) == (21, 20)
    assert report["traces"]["found"] == 32
    assert report["traces"]["replayed"] <= 8


def test_bisect_takes_several_traces_in_any_order():
    traces = [write_failing("b.h5", step=7), write_failing("a.h5", step=5), write_healthy("c.h5")]
    report = run_json("bisect", *traces)
    assert (report["trace"], report["last_clean_step"]) == ("a.h5", 0)


def test_a_folder_with_a_damaged_trace_is_never_clean():
    write_healthy("runs/0.h5")
    Path("runs/1.h5").write_bytes(DEMO.read_bytes()[:5000])
    assert_refused(nanhunt("bisect", "runs"), "runs/1.h5", "truncated")
    write_failing("runs/2.h5", step=2)
    report = run_json("bisect", "runs")
    assert report["verdict"] == "found"
    assert "runs/1.h5" in " ".join(report["notes"])


@pytest.mark.parametrize("args", [[], ["."], ["missing"]])
def test_allow_empty_passes_where_there_is_no_trace(args):
    done = nanhunt("bisect", "--allow-empty", *args, "--format", "json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["trace"]) == (0, "clean", None)


def test_allow_empty_excuses_nothing_else():
    write_failing("trace.h5")
    assert nanhunt("bisect", "--allow-empty").returncode == 1
    Path("trace.h5").write_bytes(b"")
    assert_refused(nanhunt("bisect", "--allow-empty"), "empty")


@pytest.mark.parametrize("args", EVERY_SUBCOMMAND, ids=lambda args: args[0])
class TestOutput:
    def test_a_file_takes_the_place_of_standard_output(self, args):
        printed, written = nanhunt(*args), nanhunt(*args, "-o", "out.txt")
        assert (written.returncode, written.stdout) == (printed.returncode, "")
        assert Path("out.txt").read_text() == printed.stdout != ""

    def test_reports_come_beside_standard_output(self, args):
        done = nanhunt(args[0], "--report", "json=a=b.json", "--report", "text=out.txt", *args[1:])
        assert Path("out.txt").read_text() == done.stdout != ""
        assert json.loads(Path("a=b.json").read_text()) == run_json(*args)

    def test_color_changes_only_the_color(self, args):
        plain, colored = nanhunt(*args).stdout, nanhunt(*args, "--color", "always").stdout
        assert COLOR.sub("", colored) == plain != colored
        assert "\x1b" not in nanhunt(*args, "--color", "always", "--format", "json").stdout


@pytest.mark.parametrize(
    ("options", "environment", "colored"),
    [
        ([], {}, True),
        (["--color", "never"], {}, False),
        ([], {"NO_COLOR": "1"}, False),
        ([], {"TERM": "dumb"}, False),
        (["--color", "always"], {"NO_COLOR": "1"}, True),
    ],
)
def test_color_on_a_terminal(options, environment, colored, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    _, shown = on_terminal("stdout", "bisect", DEMO, *options)
    assert "unsafe-where" in shown
    assert bool(COLOR.search(shown)) == colored


def test_a_report_file_has_no_color_of_the_terminal():
    on_terminal("stdout", "bisect", DEMO, "--report", "text=out.txt")
    assert Path("out.txt").read_text() == nanhunt("bisect", DEMO).stdout


@pytest.mark.parametrize("command", ["bisect", "replay", "show"])
@pytest.mark.parametrize("options", [["-o", "./trace.h5"], ["--report", "json=trace.h5"]])
def test_the_trace_is_never_overwritten(command, options):
    trace = copy_of_demo(Path("trace.h5"))
    assert_refused(nanhunt(command, *options), "trace.h5")
    assert trace.read_bytes() == DEMO.read_bytes()


def test_control_characters_of_a_trace_do_not_reach_the_terminal():
    trace = write_failing("step.h5", notes=["\x1b[2Jwiped"])
    for command in ("bisect", "replay", "show"):
        printed = nanhunt(command, trace).stdout
        assert "wiped" in printed
        assert "\x1b" not in printed


def test_progress_shows_on_a_terminal_only_and_is_erased():
    # Progress starts after a delay, so lengthen the trace until this machine needs that long.
    for length in (100 * 2**n for n in range(10)):
        trace = write_chain("long.h5", np.ones(1 << 20), ["asinh"] * length, "float64")
        done, shown = on_terminal("stderr", "replay", trace, "--threads", 1)
        if shown:
            break
    assert re.search(rf"op \d+ of {length}", shown)
    assert shown.endswith(ERASE_LINE)
    piped = nanhunt("replay", trace, "--threads", 1)
    assert (piped.stdout, piped.stderr) == (done.stdout, "")


def test_save_writes_every_output():
    assert nanhunt("replay", DEMO, "--save", "new/folder").returncode == 1
    for output in read_graph(DEMO)["outputs"]:
        saved = np.load(f"new/folder/{output['name']}.npy")
        assert list(saved.shape) == output["view"]["shape"]
        assert np.isnan(saved).sum() == output["recorded"]["nan"]


def test_save_keeps_awkward_names_inside_its_folder():
    trace = write_chain("step.h5", [4, 9], ["sqrt"], outputs=["../a", "b%"])
    nanhunt("replay", trace, "--save", "saved")
    assert sorted(os.listdir()) == ["saved", "step.h5"]
    assert sorted(os.listdir("saved")) == ["..%2Fa.npy", "b%25.npy"]
    assert np.load("saved/b%25.npy").tolist() == [2, 3]


def test_the_number_of_threads_changes_no_bit():
    batch = np.random.default_rng(0).normal(size=300_000)
    trace = write_chain("step.h5", batch, ["exp", "tanh", "log"])
    for threads in (1, 3):
        nanhunt("replay", trace, "--threads", threads, "--save", threads)
    assert Path("1/loss.npy").read_bytes() == Path("3/loss.npy").read_bytes()
    assert run_json("bisect", DEMO, "--threads", 1) == run_json("bisect", DEMO, "--threads", 3)


@pytest.mark.parametrize(
    ("exponent", "dtype", "finite_in"),
    [(20, "float16", ["float32", "float64"]), (100, "float32", ["float64"])],
)
def test_precision_widens_the_replay(exponent, dtype, finite_in):
    trace = write_chain("step.h5", [exponent], ["exp", "log"], dtype, symptom=BAD_LOSS)
    for precision in ("recorded", "float32", "float64"):
        report = run_json("replay", trace, "--precision", precision)
        finite = precision in finite_in
        assert report["loss"] == (pytest.approx(exponent) if finite else "inf")
        assert report["verdict"] == ("inconclusive" if finite else "found")


def test_show_says_what_a_failing_trace_holds():
    done = nanhunt("show", DEMO)
    assert done.returncode == 0
    for fact in ("pytorch", "gradient: grad.encoder.0.weight", "signals", "float32[8, 12]"):
        assert fact in done.stdout
    report = run_json("show", DEMO)
    assert sum(report["phases"].values()) == report["ops"]["total"]


def test_show_op_gives_operands_values_and_stack():
    trace = write_chain("step.h5", [-4, 9, 16], ["neg", "sqrt"])
    report = run_json("show", trace, "--op", 1)
    (operand,), (result,) = report["operands"], report["results"]
    assert (operand["first_values"], operand["min"], operand["max"]) == ([4, -9, -16], -16, 4)
    assert result["first_values"] == [2, "nan", "nan"]
    assert [bad["element"] for bad in result["first_bad"]] == [[1], [2]]
    done = nanhunt("show", trace, "--op", 1)
    assert done.returncode == 0
    for fact in ("[4, -9, -16]", "2 NaN", "train.py:2", "x = sqrt(x)"):
        assert fact in done.stdout


def test_explain_lists_the_pages_and_prints_each():
    pages = {page.stem: page.read_text() for page in (ROOT / "docs/causes").glob("*.md")}
    listed = dict(line.split(maxsplit=1) for line in nanhunt("explain").stdout.splitlines())
    assert listed == {cause: page.splitlines()[2] for cause, page in pages.items()}
    assert {cause["id"]: cause["page"] for cause in run_json("explain")["causes"]} == pages
    done = nanhunt("explain", "unsafe-where")
    assert done.returncode == 0
    assert "\n    root = tf.where(" in done.stdout
    assert "```" not in done.stdout
