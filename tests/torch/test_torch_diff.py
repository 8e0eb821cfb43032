"""`nanhunt diff` on runs of one PyTorch training, with switches turned."""

import functools
import shutil
from pathlib import Path

import pytest

from both_ways import run_text
from helpers import run_json
from schema_checks import assert_valid

PROGRAM = Path(__file__).with_name("diff_program.py").read_text()


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @functools.cache
    def record(switches):
        text = f"{PROGRAM}\ntrain(set({switches.split()}))\n"
        traces = run_text(tmp_path_factory.mktemp("run"), "record", text, keep_every=1)
        assert len(list(traces.glob("*.h5"))) == (1 if "one_long_step" in switches else 4)
        return traces

    return record


@pytest.fixture
def diff(recorded):
    def compare(first, second):
        report = run_json("diff", recorded(first), recorded(second))
        assert_valid(report, "report", "diff")
        return report

    return compare


def code_of(side):
    return side["location"]["code"] if side["location"] else ""


def test_logging_changes_nothing(diff):
    report = diff("dropout", "dropout log")
    assert [step["verdict"] for step in report["steps"]] == ["same"] * 4


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("", "autocast fused_attention load_fresh"),
        ("top_k", "top_k float16"),
        ("", "plain_norm finite_mask foreach wrapped"),
        ("", "checkpoint fused channels_last"),
        ("no_conv", "no_conv accumulate"),
        ("clip", "clip_in_python"),
        ("clip_in_python", "clip_in_python autocast"),
    ],
)
def test_same_mathematics_is_rounding(diff, first, second):
    report = diff(first, second)
    assert (report["verdict"], len(report["steps"]), report["notes"]) == ("rounding", 4, [])
    assert 0 < report["steps"][-1]["drift"] < 0.1


@pytest.mark.parametrize(
    ("first", "second", "code", "headline"),
    [
        ("", "peek autocast", ".triu(", "`aten.triu` has other arguments"),
        ("", "unscaled", "math.sqrt(", "only A has this `aten.div`"),
        ("", "dropout", "F.dropout(", "only B has this `aten.mul`"),
        ("dropout", "dropout more_dropout", "F.dropout(", "has other arguments"),
        ("", "unshifted", "F.cross_entropy(", "reads another slice"),
        ("clip", "clip float16", "clip_grad_norm_(", "has not unscaled"),
    ],
)
def test_other_graph_is_confirmed_at_its_line(diff, first, second, code, headline):
    report = diff(first, second)
    found = report["first"]
    assert (report["step"], found["kind"], found["confirmed"]) == (0, "graph", True)
    assert code in code_of(found["a"]) + code_of(found["b"])
    assert headline in found["headline"]


def test_difference_is_placed_in_the_plain_ops_for_a_fused_one(diff):
    found = diff("", "plain_norm unbiased")["first"]
    assert "x.var(" in code_of(found["b"])
    assert "self.norm(x)" in code_of(found["a"])


def test_op_of_the_update_that_one_run_lacks_is_named(diff):
    assert "clip_grad_norm_" in code_of(diff("float16", "clip")["first"]["b"])


def test_other_rate_is_told_as_a_setting(diff):
    report = diff("", "halve_rate autocast")
    assert (report["step"], report["first"]["kind"]) == (2, "graph")
    assert "`learning_rate` is 0.003 in A and 0.0015 in B" in report["first"]["headline"]


@pytest.mark.parametrize(
    ("first", "second", "step", "name"),
    [
        ("", "autocast lose_moments", 2, "embed.weight."),
        ("", "autocast reset_statistics", 2, "norm.running_"),
        ("", "autocast load_stale", 2, "embed.weight"),
        ("", "autocast other_order", 2, "batch"),
        ("", "keep_gradients", 1, "grad."),
        ("dropout", "dropout other_seed", 0, ""),
    ],
)
def test_other_input_is_named_at_its_step(diff, first, second, step, name):
    report = diff(first, second)
    assert (report["step"], report["first"]["kind"]) == (step, "input")
    assert report["first"]["name"].startswith(name)


def test_update_that_an_overflow_skips_is_no_rounding(diff):
    report = diff("", "float16 overflow")
    assert (report["step"], report["first"]["headline"]) == (0, "only B makes NaN or Inf")
    assert report["first"]["b"]["op"]["dtype"] == "float16"


def test_size_that_rounding_decides_cannot_be_aligned(diff):
    report = diff("routed", "routed autocast")
    assert report["verdict"] == "inconclusive"
    assert "aten.nonzero" in report["message"]


def test_step_that_holds_several_of_the_others_cannot_be_aligned(diff):
    report = diff("", "one_long_step")
    assert report["verdict"] == "inconclusive"
    assert "A's step has 1 loss and B's has 4" in report["message"]


def test_state_after_steps_that_were_not_kept(recorded, tmp_path):
    def ends_of(switches):
        folder = tmp_path / f"run {switches}"
        shutil.copytree(recorded(switches), folder, ignore=shutil.ignore_patterns("*[12].h5"))
        return folder

    plain = ends_of("")
    report = run_json("diff", plain, ends_of("float16"))
    assert report["verdict"] == "rounding"
    assert "taken for rounding" in report["notes"][0]

    report = run_json("diff", plain, ends_of("other_order"))
    assert (report["verdict"], report["step"], report["first"]["kind"]) == ("different", 3, "input")
