"""The rule for failure and the policy, on readings alone."""

import json
import subprocess
import sys

import pytest

from nanhunt.catch import exits
from nanhunt.catch.options import WatchOptions
from nanhunt.catch.policy import CheckedStep, Policy
from nanhunt.step.rule import Reading
from schema_checks import assert_valid


def reading(*kinds, **facts):
    return Reading([{"kind": kind, "name": f"result.{kind}"} for kind in kinds], **facts)


STEPS = {
    ".": lambda: reading(trains=True, updates=True),
    "F": lambda: reading("gradient", trains=True, updates=True),
    "I": lambda: reading("gradient", trains=True, updates=True, is_inherited=True),
    "s": lambda: reading("loss", trains=True),
    "r": lambda: reading("raised", trains=True),
    "c": lambda: reading("gradient", trains=True, has_scaler=True),
    "m": lambda: reading("returned", trains=True, updates=True),
    "e": lambda: reading("returned"),
    "-": lambda: reading(),
}


def follow(steps, folder, **options):
    """Gives the step that fails, and the events of the log."""
    policy = Policy(WatchOptions(path=folder, **options), "pytorch")
    for number, letter in enumerate(steps):
        if failure := policy.judge(CheckedStep(number, STEPS[letter](), lambda failure: None)):
            break
    failure = failure or policy.conclude(is_exiting=True)
    exits.run_last_checks()
    lines = list(map(json.loads, next(folder.glob("run-*.jsonl")).read_text().splitlines()))
    for line in lines:
        assert_valid(line, "run-log")
    told = [line["event"] for line in lines if line["event"] in ("handled", "warning", "failure")]
    return failure and failure.step, told


@pytest.mark.parametrize(
    ("steps", "failed", "told"),
    [
        ("...", None, []),
        ("..F.", 2, ["failure"]),
        (".s..", None, ["handled"]),
        (".r.r.", None, ["handled", "handled"]),
        ("..s", 2, ["failure"]),
        ("..s-", 2, ["failure"]),
        (".s.s", None, ["handled", "handled"]),
        (".s.ss", 3, ["handled", "failure"]),
        (".sr", 2, ["failure"]),
        (".sI", 1, ["failure"]),
        (".sF", 2, ["handled", "failure"]),
        ("." + "s" * 60, 50, ["failure"]),
        ("cc.c", None, []),
        (".m.e", None, ["warning", "warning"]),
        ("e-.", None, ["warning"]),
        ("-e-e", 1, ["failure"]),
    ],
)
def test_transitions(steps, failed, told, tmp_path):
    assert follow(steps, tmp_path) == (failed, told)


def test_each_kind_is_told_once(tmp_path, capsys):
    follow(".s.s.m.m.r.", tmp_path)
    assert capsys.readouterr().err.count("warning") == 3


def test_a_row_of_skips_is_told_by_its_first(tmp_path, capsys):
    follow(".sss.", tmp_path)
    assert "step 1" in capsys.readouterr().err


@pytest.mark.parametrize(("patterns", "failed"), [("ret*", None), (["other"], 0)])
def test_ignore(patterns, failed, tmp_path):
    assert follow("e", tmp_path, ignore=patterns)[0] == failed


def test_the_log_of_a_long_run_stays_small(tmp_path):
    follow(".s.m" * 10_000, tmp_path)
    assert next(tmp_path.glob("run-*.jsonl")).stat().st_size < 300_000


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 1), ("sys.exit()", 1), ("sys.exit(7)", 7), ("os._exit(0)", 1), ("os._exit(7)", 7)],
)
def test_a_failure_at_exit_changes_only_a_status_of_zero(ending, status, tmp_path):
    code = (
        "import os, sys; from nanhunt.catch import exits; exits.before_exit(exits.fail_at_exit);"
        f"file = open('buffered', 'w'); file.write('kept'); {ending}"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == status
    assert (tmp_path / "buffered").read_text() == ("" if "_exit" in ending else "kept")
