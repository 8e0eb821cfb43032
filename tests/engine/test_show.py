"""Looking around in a trace: lists of ops, values, and .npy files."""

import json

import numpy as np
import pytest

from helpers import first_finding, replay, run_json
from schema_checks import assert_valid
from small_traces import DEMO, assert_refused, copy_of_demo, nanhunt, write_chain
from text_traces import write_log_of_zero


def listed(trace, *options):
    report = run_json("show", trace, *options)
    assert_valid(report, "report", "show_ops")
    return report["matches"]


def test_filters_narrow_the_list_of_ops():
    ops = listed(DEMO, "--ops")
    assert [op["index"] for op in ops] == list(range(run_json("show", DEMO)["ops"]["total"]))
    bad = [op for op in ops if op["phase"] == "backward" and op["nan"]]
    assert bad and listed(DEMO, "--phase", "backward", "--nonfinite") == bad
    assert [op["name"] for op in listed(DEMO, "--name", "where", "--phase", "forward")] == [
        "aten.where"
    ]
    lines = nanhunt("show", DEMO, "--phase", "backward", "--nonfinite").stdout.splitlines()
    assert [int(line.split()[1]) for line in lines[:-1]] == [op["index"] for op in bad]


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [("h.10.mlp[0]", 1), ("h.10", 1), ("h", 1), ("h.*.mlp*", 1), ("h.1", 0), ("mlp", 0)],
)
def test_scope_takes_in_what_lies_below_it(pattern, matches, tmp_path):
    trace = write_log_of_zero(tmp_path / "step.json", scope="h.10.mlp[0]")
    assert len(listed(trace, "--scope", pattern)) == matches


def test_scopes_add_up_to_the_ops():
    report, ops = run_json("show", DEMO, "--scopes"), listed(DEMO, "--ops")
    assert_valid(report, "report", "show_scopes")
    assert len(report["scopes"]) > 1
    for row in report["scopes"]:
        inside = [op for op in ops if op["scope"] == row["scope"]]
        assert (row["ops"], row["nonfinite_ops"]) == (
            len(inside),
            sum(op["nan"] > 0 for op in inside),
        )


def test_nonfinite_replays_a_trace_without_counts(path):
    trace = write_chain(path, [1, 2], ["log", "log", "exp"])
    assert [op["index"] for op in listed(trace, "--nonfinite")] == [1]


def test_operand_values_are_printed_to_the_last_bit(path):
    batch = np.array([1.0000001, 0.1, -3e-9], np.float32)
    trace = write_chain(path, batch, ["acos"])
    printed = nanhunt("show", trace, "--op", 0, "--operand", 1).stdout.splitlines()[1]
    assert printed.split() == ["[0]", "1.0000001", "0.1", "-3e-09"]
    report = run_json("show", trace, "--op", 0, "--result", 1)
    assert_valid(report, "report", "show_tensor")
    assert report["values"][0] == "nan"
    np.testing.assert_allclose(report["values"][1:], np.arccos(batch[1:]), rtol=1e-6)


def test_long_tensor_is_cut_in_print_but_saved_whole(path, tmp_path):
    trace = write_chain(path, np.arange(3000), ["neg"])
    assert "and 1976 more" in nanhunt("show", trace, "--tensor", "x").stdout
    assert nanhunt("show", trace, "--op", 0, "--save", tmp_path / "x.npy").returncode == 0
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), -np.arange(3000, dtype=np.float32))


@pytest.mark.parametrize("index", ["1", "-1,0", "1:3,:1", ":,-2:", "2:99", "5:2", "[0, 1]"])
def test_slice_is_numpys(index, path, tmp_path):
    outputs = replay(copy_of_demo(path)).outputs
    name = max(
        sorted(outputs), key=lambda name: min(outputs[name].shape or [0]) * outputs[name].ndim
    )
    saved = tmp_path / "part.npy"
    assert nanhunt("show", path, "--tensor", name, f"--slice={index}", "--save", saved).stderr == ""
    expected = eval(f"whole[{index.strip('[]')}]", {"whole": outputs[name]})
    np.testing.assert_array_equal(np.load(saved), expected, strict=True)


def test_element_of_a_finding_can_be_looked_at():
    finding = first_finding(DEMO)
    where = ["--op", finding["op"]["index"], "--slice", json.dumps(finding["element"])]
    assert run_json("show", DEMO, *where)["values"] == ["nan"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--op", 0, "--operand", 9], "no operand 9"),
        (["--op", 0, "--result", 0], "counted from 1"),
        (["--tensor", "absent"], "absent"),
        (["--operand", 1], "need --op"),
        (["--save", "x.npy"], "need --op"),
        (["--ops", "--op", 1], "choose one"),
        (["--tensor", "loss", "--slice", "0"], "more parts"),
        (["--op", 0, "--slice", "999"], "999"),
        (["--op", 0, "--slice", "::2"], "numbers and ranges"),
        (["--op", 0, "--save", DEMO], "is a trace"),
    ],
)
def test_wrong_question_is_refused(options, words):
    assert_refused(nanhunt("show", DEMO, *options), words)
