"""`nanhunt history`: what it reads, and how it prints that."""

import os
import random

import pytest

from helpers import run_json
from run_logs import HEALTHY, LATER_RUN, RUN, bad, end, line, write_log
from schema_checks import assert_valid
from simulated_runs import history, points
from small_traces import DEMO, assert_refused, nanhunt
from text_traces import write_log_of_zero

HOSTILE = "\x1b[2J\n::error::<b>"


def logged(first=0, **measures):
    last = first + len(measures["loss"]) - 1
    pairs = {
        name: [x for step, value in enumerate(values, first) for x in (last - step, value)]
        for name, values in measures.items()
    }
    return line("history", watcher=0, step=last, checked=last + 1 - first, **pairs)


def text_of(path, columns=80):
    done = nanhunt("history", path, env=os.environ | {"COLUMNS": str(columns)})
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_text_of_a_failed_run(tmp_path):
    steps = logged(100, loss=[-7, -6, 0, -4, -3, -2, -1, "nan"], learning_rate=[0.5] * 8)
    watch = line("watch", watcher=0, name="train_step", framework="jax")
    path = write_log(tmp_path, [watch, steps, bad("warning", 101), bad("failure", 107), end(8)])
    assert text_of(tmp_path).splitlines() == [
        f"{path}: 8 steps checked; it has ended",
        "",
        "train_step (jax), steps 100 to 107",
        "  loss            ▁▂█▄▅▆▇!",
        "                  -7 → NaN; highest 0 at step 102",
        "  learning rate   0.5 throughout",
        "  events           w     f",
        "",
        "events",
        "  warning at step 101: the loss is NaN",
        "  failure at step 107: the loss is NaN",
        "    = the norms of the parameters before it are not known",
    ]


@pytest.mark.parametrize("columns", [50, 80, 133])
def test_sparklines_fit_the_terminal_and_show_a_spike_of_one_step(tmp_path, columns):
    write_log(tmp_path, [logged(loss=[9 if step == 701 else 1 for step in range(1000)])])
    text = text_of(tmp_path, columns)
    (bars,) = [row for row in text.splitlines() if "▁" in row]
    assert (len(bars), bars.count("█")) == (columns, 1)
    assert "highest 9 at step 701" in text and "still running, or was killed" in text


def test_a_torn_last_line_is_passed_over_and_damage_is_refused(tmp_path):
    path = write_log(tmp_path, [logged(loss=[3, 2])])
    whole = path.read_text()
    path.write_text(whole + '{"event":"history","process":"main","loss":[0,')
    assert points(history(path)["watchers"][0]["measures"]["loss"]) == [(0, 3), (1, 2)]
    path.write_text(whole + "\0\0oops\n" + whole)
    assert_refused(nanhunt("history", tmp_path), path, "damaged", "line 3")


@pytest.mark.parametrize(
    ("entry", "word"),
    [
        (line("history", step=1, loss=[0]), "pairs"),
        (line("history", step=1, loss=[0.5, 1]), "whole number"),
        (line("history", step=2**62, loss=[0, 1]), "cannot hold"),
        (line("norms", step=1, of="weights", steps=[0], norms={"w": []}), "one for each step"),
        (line("norms", step=1, of="weights", steps=[0], norms=[1]), "object"),
    ],
)
def test_a_bad_line_is_named(tmp_path, entry, word):
    assert_refused(nanhunt("history", write_log(tmp_path, [entry])), "line 2", word)


def test_with_nothing_to_show(tmp_path):
    assert_refused(nanhunt("history", tmp_path), "no run log")
    assert_refused(nanhunt("history", cwd=tmp_path), "nanhunt-traces")
    assert_refused(nanhunt("history", DEMO), DEMO, "no earlier steps")
    assert "53 steps checked" in text_of(write_log(tmp_path, HEALTHY))


def test_a_folder_stands_for_its_last_run_and_those_of_its_sub_folders(tmp_path):
    earlier = write_log(tmp_path, [logged(loss=[1])])
    write_log(tmp_path, [logged(loss=[2])], LATER_RUN, started=200)
    write_log(tmp_path / "failed", [logged(loss=[3]), bad("failure", 0)], "other")
    damaged = write_log(tmp_path / "damaged", [{"event": 4}], "damaged")
    report = run_json("history", tmp_path)
    assert [run["id"] for run in report["runs"]] == ["other", LATER_RUN]
    assert str(damaged) in report["notes"][0] and str(earlier) in report["notes"][1]
    assert history(earlier)["id"] == RUN


def test_the_trials_of_one_program_in_their_own_folders_are_shown_apart(tmp_path):
    paths = [write_log(tmp_path / name, [logged(loss=[1])]) for name in "ab"]
    runs = run_json("history", tmp_path)["runs"]
    assert sorted(run["files"] for run in runs) == [[str(path)] for path in paths]


def test_a_skip_that_nothing_has_settled_gets_a_note(tmp_path):
    write_log(tmp_path, [logged(loss=[1, "nan"]), bad("undecided", 1, id=0)])
    assert "note: step 1 was bad" in text_of(tmp_path)


def test_text_from_a_log_stays_text(tmp_path):
    norms = line("norms", step=2, of="weights", steps=[0, 1, 2], norms={HOSTILE: [1, 1, 1e9]})
    watch = line("watch", name=HOSTILE, framework=HOSTILE)
    write_log(tmp_path, [watch, logged(loss=[1, 2]), norms, bad("failure", 2, message=HOSTILE)])
    text = text_of(tmp_path)
    assert "moved first" in text and "\x1b" not in text and "\n::" not in text
    assert history(tmp_path)["moved_first"] == HOSTILE
    assert "<b>" not in nanhunt("history", tmp_path, "--format", "html").stdout


@pytest.mark.parametrize("seed", range(8))
def test_any_numbers_can_be_shown(tmp_path, seed):
    pick = random.Random(seed).choice
    values = [0, -1, 1, 5e-324, 1e308, -1e308, "nan", "inf", "-inf"]
    steps = [0, 1, 2, 3, -(2**53), 2**53]
    lines = []
    for rank in range(3):
        own = {"process": str(rank), "rank": rank}
        pairs = [x for _ in range(9) for x in (pick(steps), pick(values))]
        norms = {name: [pick([*values, None]) for _ in steps] for name in "abc"}
        lines += [
            line("history", step=pick(steps), loss=pairs, **own),
            line(
                "norms", step=3, of=pick(["weights", "gradients"]), steps=steps, norms=norms, **own
            ),
            bad(pick(["failure", "spike"]), pick([3, 3, 2**63 - 1]), since=pick(steps), **own),
        ]
    write_log(tmp_path, lines)
    assert max(row.count("▁") for row in text_of(tmp_path).splitlines()) < 80
    assert history(tmp_path)["events"]


def test_the_report_of_a_nan_shows_the_steps_that_led_to_it(tmp_path):
    earlier = [
        {"step": step, "loss": 2.0 ** max(step - 90, 0), "learning_rate": 0.1}
        | {"parameter_norms": {"steady": 1, "wild": 4.0 ** max(step - 89, 0)}}
        for step in range(100)
    ]
    trace = write_log_of_zero(tmp_path / "t.json", step=100, history=earlier, batch=[0])
    report = run_json("bisect", trace)
    assert_valid(report, "report", "bisect")
    assert report["history"]["moved_first"] == history(trace)["moved_first"] == "wild"
    assert report["history"]["measures"]["loss"]["steps"] == list(range(69, 101))
    text = nanhunt("bisect", trace).stdout
    assert text[text.index("history: ") :].splitlines()[:4] == [
        "history: steps 69 to 100",
        f"  loss            {'▁' * 22}▂▃▃▄▅▆▆▇█!  1 → -Inf; highest 512 at step 99 (log scale)",
        "  `wild` moved first: its norm went from 1 to 4 at step 90",
        "",
    ]
    assert run_json("bisect", DEMO)["history"] is None
