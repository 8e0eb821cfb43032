"""`nanhunt diff`, on traces that need no framework."""

import json

import pytest

from diff_traces import write_step
from helpers import run_json
from run_logs import bad, write_log
from schema_checks import assert_valid
from small_traces import (
    BAD_LOSS,
    DEMO,
    assert_refused,
    nanhunt,
    write_chain,
    write_failing,
    write_healthy,
)

STATUS = {"same": 0, "rounding": 0, "different": 1, "inconclusive": 3}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def a(tmp_path):
    return tmp_path / "a.json"


@pytest.fixture
def b(tmp_path):
    return tmp_path / "b.json"


def diff(*paths):
    done = nanhunt("diff", *paths, "--format", "json")
    report = json.loads(done.stdout)
    assert_valid(report, "report", "diff")
    assert done.returncode == STATUS[report["verdict"]]
    return report


def values_of(first):
    return [first[side]["value"] for side in "ab"]


def test_trace_is_the_same_as_itself_though_it_failed():
    report = diff(DEMO, DEMO)
    assert (report["verdict"], report["step"], report["first"]) == ("same", None, None)


def test_other_batch_is_given_with_both_values(a, b):
    first = diff(write_step(a), write_step(b, x=(1, 2.5, 3)))["first"]
    assert (first["kind"], first["name"], first["confirmed"]) == ("input", "x", True)
    assert (first["element"], values_of(first)) == ([1], [2, 2.5])


def test_input_is_not_confirmed_where_a_second_difference_remains(a, b):
    first = diff(write_step(a), write_step(b, x=(1, 2.5, 3), shift=1))["first"]
    assert (first["name"], first["confirmed"]) == ("x", False)


def test_constant_counts_far_below_the_rounding_of_float32(a, b):
    first = diff(write_step(a, shift=1e-9), write_step(b, shift=2e-9))["first"]
    assert (first["kind"], first["name"], first["confirmed"]) == ("graph", "add", True)
    assert [first[side]["location"]["line"] for side in "ab"] == [2, 2]
    assert values_of(first)[1] - values_of(first)[0] == pytest.approx(1e-9, rel=1e-3)


@pytest.mark.parametrize("opaque", [False, True])
def test_kernel_differs_only_beyond_its_last_bits(a, b, opaque):
    write_step(a, opaque=opaque)
    assert diff(a, write_step(b, opaque=opaque))["verdict"] == "same"
    assert diff(a, write_step(b, opaque=opaque, error=2e-7))["verdict"] == "rounding"
    first = diff(a, write_step(b, opaque=opaque, error=1e-3))["first"]
    assert (first["kind"], first["b"]["location"]["line"]) == ("kernel", 3)
    assert values_of(first)[1] / values_of(first)[0] == pytest.approx(1.001)
    assert first["reason"].endswith("cannot be replayed" if opaque else "the kernel in B")
    assert ("an earlier op" in str(first.get("notes"))) != opaque


def test_op_without_a_body_is_compared_with_the_ops_that_it_stands_for(a, b):
    write_step(a)
    assert diff(a, write_step(b, opaque=True, error=1e-6))["verdict"] == "rounding"
    first = diff(a, write_step(b, opaque=True, error=1e-2))["first"]
    assert first["headline"] == "A has `exp` where B has `custom_exp`"


def test_failure_of_one_run_is_traced_to_its_input(tmp_path):
    report = diff(write_healthy(tmp_path / "a.h5"), write_failing(tmp_path / "b.h5"))
    assert (report["first"]["name"], values_of(report["first"])) == ("x", [2, 0])


def test_nan_in_both_runs_is_no_agreement(tmp_path):
    paths = [
        write_chain(tmp_path / f"{name}.h5", [-1, -2], ["sqrt", name], symptom=BAD_LOSS)
        for name in ("exp", "tanh")
    ]
    assert "both runs fail" in diff(*paths)["message"]


def test_traces_of_other_models_cannot_be_aligned(a):
    report = diff(write_step(a), DEMO)
    assert report["verdict"] == "inconclusive"
    assert "too little in common" in report["message"]


def test_folders_are_compared_at_the_steps_that_both_have(tmp_path):
    for step in (0, 1, 2, 4, 6):
        write_step(tmp_path / "a" / f"{step}.json", step=step)
    for step in (0, 2, 3, 4, 6):
        write_step(tmp_path / "b" / f"{step}.json", step=step, shift=step // 3)
    report = diff("a", "b")
    assert [step["step"] for step in report["steps"]] == [0, 2, 4]
    assert (report["step"], report["traces"]["b"]) == (4, "b/4.json")
    assert diff("a/2.json", "b")["verdict"] == "same"


def test_traces_without_a_step_are_compared_in_the_order_of_their_names(tmp_path):
    for turn in (2, 9, 10, 11):
        write_step(tmp_path / "a" / f"s{turn}.json")
        write_step(tmp_path / "b" / f"s{turn}.json", shift=0.5 if turn in (9, 10) else 0)
    assert diff("a", "b")["traces"] == {"a": "a/s9.json", "b": "b/s9.json"}


def test_run_that_resumes_and_counts_from_0_is_compared_from_where_it_resumes(tmp_path):
    for step in range(5):
        write_step(tmp_path / "a" / f"{step}.json", weight=(step, 1, 1), step=step)
    for step in range(2):
        write_step(tmp_path / "b" / f"{step}.json", weight=(step + 2, 1, 1), step=step)
    report = diff("a", "b")
    assert (report["verdict"], [step["step"] for step in report["steps"]]) == ("same", [2, 3])
    assert report["notes"] == [
        "B starts with the parameters of step 2 of A, so its steps are compared from there",
        "A has 1 later step that B lacks",
    ]
    assert diff("b", "a")["verdict"] == "same"


@pytest.mark.parametrize(
    ("moved", "verdict"), [(1e-4, "rounding"), (0.1, "inconclusive")], ids=["little", "much"]
)
def test_state_that_moved_in_steps_that_were_not_kept(tmp_path, moved, verdict):
    for step in (0, 50):
        write_step(tmp_path / "a" / f"{step}.json", weight=(1, 1, 1), step=step)
        weight = (1, 1, 1 + moved * bool(step))
        write_step(tmp_path / "b" / f"{step}.json", weight=weight, step=step, error=2e-7)
    assert diff("a", "b")["verdict"] == verdict


def test_rank_that_differs_is_found(tmp_path):
    for run, rank in [(run, rank) for run in "ab" for rank in range(3)]:
        x = (1, 2, 4) if (run, rank) == ("b", 1) else (1, 2, 3)
        write_step(tmp_path / run / f"{rank}.json", x=x, rank=rank, world_size=3)
    report = diff("a", "b")
    assert (report["verdict"], report["rank"]) == ("different", 1)


def test_folders_without_a_common_step_say_what_they_have(tmp_path):
    for run, step in [("a", 0), ("a", 1), ("b", 5), ("b", 6)]:
        write_step(tmp_path / run / f"{step}.json", weight=(step, 1, 1), step=step)
    assert diff("a", "b")["message"].endswith("A has steps 0 and 1, and B has steps 5 and 6")


def test_failure_in_a_step_that_one_run_did_not_keep_is_not_passed(tmp_path):
    for run in "ab":
        write_step(tmp_path / run / "0.json", run="r")
    assert diff("a", "b")["verdict"] == "same"
    write_log(tmp_path / "b", [bad("failure", 7)], run="r")
    report = diff("a", "b")
    assert report["verdict"] == "inconclusive"
    assert "B failed at step 7" in report["message"]


def test_partial_traces_can_only_be_the_same(tmp_path):
    def write_partial(name, **options):
        trace = json.loads(write_step(tmp_path / name, **options).read_text())
        trace["tensors"][1] = {"dtype": "float32", "values": [], "excerpt": {"of": 3}}
        (tmp_path / name).write_text(json.dumps(trace))
        return name

    assert diff(write_partial("a.json"), write_partial("b.json"))["verdict"] == "same"
    for options in ({"shift": 1}, {"weight": (1, 1, 1)}):
        report = diff("a.json", write_partial("b.json", **options))
        assert report["verdict"] == "inconclusive"
        assert "max_trace_bytes" in report["message"]


def test_bad_input_is_refused(tmp_path, a):
    write_step(a)
    (tmp_path / "empty").mkdir()
    assert_refused(nanhunt("diff", a, "empty"), "empty holds no trace")
    assert_refused(nanhunt("diff", a, "absent.h5"), "absent.h5")
    assert_refused(nanhunt("diff", a), "B")
    assert_refused(nanhunt("diff", a, a, "--format", "patch"), "patch")
    assert_refused(nanhunt("diff", a, a, "-o", a), "will not be overwritten")
    assert run_json("diff", a, a)["verdict"] == "same"


def test_text_shows_both_versions_of_an_edited_line(a, b):
    write_step(a, shift=2)
    b.write_text(write_step(b, shift=1).read_text().replace("y = add(y)", "y = add(y) + 1"))
    lines = nanhunt("diff", a, b).stdout.splitlines()
    assert lines[0] == "error[different-graph]: `add` has another constant"
    assert [line for line in lines if line.startswith(" 2 |")] == [
        " 2 | y = add(y) + 1",
        " 2 | y = add(y)",
    ]
    assert lines[-1].startswith("different: the first difference is in step 0")
