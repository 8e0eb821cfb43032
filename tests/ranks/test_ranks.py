"""Distributed trainings under `watch`, the callbacks and `nanhunt record`."""

import random
import shutil
import subprocess
from pathlib import Path

import pytest

from helpers import bisect, read_graph, read_summary, replay, run_json
from rank_runner import IS_OLDEST, WAYS, launch, line_of, not_on_oldest, torchrun
from schema_checks import assert_valid
from simulated_runs import history

TRAINERS = Path(__file__).with_name("rank_trainers.py")
CAUSES = {"forward": "log-of-nonpositive", "backward": "singular-gradient"}
CAUSES |= {"label": "label-out-of-range"}
LIMIT = 300_000
full = pytest.mark.full


def random_place(seed, size):
    draw = random.Random(str(seed)).randrange
    return [draw(size), draw(10), draw(6)]


def one_trace_for_each(step, size):
    return [f"step-{step:06d}-rank-{rank}.h5" for rank in range(size)]


def assert_named(job, fault, place, *options):
    report = bisect(job.traces, *options)
    assert report["verdict"] == "found", (report, job.output)
    finding = report["findings"][0]
    assert [finding["rank"], finding["step"], *finding["samples"]] == place
    assert (finding["cause"], finding["location"]["line"]) == (CAUSES[fault], line_of(fault))
    assert report["ranks"]["born"] == place[:1]
    return report


def check_random_fault(folder, way, parallel, size, fault, seed=0, **plan):
    place = random_place((way, parallel, size, fault, seed), size)
    job = launch(folder, size, parallel=parallel, fault=fault, places=[place], **WAYS[way], **plan)
    assert job.names()[:size] == one_trace_for_each(place[1], size), job.output
    # A rank that did not need the failing one may lose its peers only in the next step.
    for name in job.names()[size:]:
        assert read_summary(job.traces / name)["symptom"]["kind"] == "peer"
    report = assert_named(job, fault, place)
    assert report["traces"]["replayed"] == 1
    # Under PyTorch 2.8 no proof crosses a sum, so it may not be tried.
    assert report["findings"][0]["confirmed"] in ((True, None) if IS_OLDEST else (True,))
    assert job.statuses[place[0]] == (4 if way == "record" and fault != "label" else 1)
    for name in job.names():
        assert replay(job.traces / name).report["reproduced"]


@pytest.mark.parametrize(
    ("way", "parallel", "size", "fault"),
    [
        ("watch", "ddp", 2, "backward"),
        ("watch", "fsdp", 3, "backward"),
        ("watch", "fsdp", 2, "forward"),
        ("watch", "tp", 2, "forward"),
        ("record", "ddp", 4, "forward"),
        ("record", "fsdp", 3, "backward"),
        ("record", "tp", 2, "backward"),
        # The rank raises, and leaves the others in a collective.
        ("watch", "ddp", 2, "label"),
        ("watch", "fsdp", 4, "label"),
        ("record", "fsdp", 2, "label"),
    ],
)
def test_rank_step_and_row_are_named(tmp_path, way, parallel, size, fault):
    check_random_fault(tmp_path, way, parallel, size, fault)


@full
@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("parallel", "size"),
    [(kind, size) for kind in ("ddp", "fsdp", "tp") for size in (2, 3, 4)]
    + [("hsdp", 4), ("2d", 4)],
)
def test_every_set_up(tmp_path, way, parallel, size, fault):
    habits = ["log", "bfloat16" if parallel == "fsdp" else "view"]
    check_random_fault(tmp_path, way, parallel, size, fault, 1, habits=habits)


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """A DDP run in which rank 1 fails at step 4."""
    folder = tmp_path_factory.mktemp("failed")
    return launch(folder, 3, fault="forward", places=[[1, 4, 2]], habits=["norm"])


def test_all_ranks_raise_with_one_report(failed):
    results = [failed.result(rank) for rank in range(3)]
    assert [Path(result["trace"]).name for result in results] == failed.names()
    report = results[0]["report"]
    assert all((x["step"], x["report"]) == (4, report) for x in results)
    assert_valid(report, "report", "bisect")
    assert report["ranks"] == {"total": 3, "born": [1], "received": [0, 2], "missing": []}
    finding = report["findings"][0]
    assert finding["rank"] == 1
    assert "ranks 0 and 2 received it through c10d.allreduce_" in finding["notes"]


@not_on_oldest
def test_proofs_cross_the_sum_of_the_gradients(failed):
    finding = failed.result(0)["report"]["findings"][0]
    assert (finding["confirmed"], finding["stopgap"]["verified"]) == (True, True)
    assert (finding["origin"]["name"], finding["origin"]["confirmed"]) == ("level", True)


def test_traces_are_tagged(failed):
    summaries = [read_summary(failed.traces / name) for name in failed.names()]
    for rank, summary in enumerate(summaries):
        assert_valid(summary, "trace", "summary")
        assert (summary["rank"], summary["world_size"], summary["device"]) == (rank, 3, "cpu")
        assert summary["host"] and summary["run"] == summaries[0]["run"]
        assert [entry["order"] for entry in summary["collectives"]] == [0, 1, 2]


def test_the_other_commands_take_the_first_rank(failed, tmp_path):
    assert_named(failed, "forward", [1, 4, 2], "--no-replay")
    assert run_json("show", failed.traces)["rank"] == 1
    assert run_json("audit", failed.traces)["findings"][0]["rank"] == 1
    run_json("reduce", failed.traces, "-o", tmp_path / "small.json")
    small = bisect(tmp_path / "small.json")
    assert (small["findings"][0]["cause"], small["ranks"]) == (CAUSES["forward"], None)


def test_a_missing_rank_is_named(failed, tmp_path):
    for name in failed.names()[:2]:
        shutil.copy(failed.traces / name, tmp_path)
    done = subprocess.run(["nanhunt", "bisect", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert "step 4, forward, rank 1" in done.stdout
    assert "there is no trace of rank 2 for step 4" in done.stdout


def test_runs_in_one_folder_are_not_mixed(failed, tmp_path):
    shutil.copytree(failed.traces, tmp_path / "nanhunt-traces")
    job = launch(tmp_path, 2, fault="backward", places=[[0, 4, 5]])
    assert len(job.names()) == 5
    report = assert_named(job, "backward", [0, 4, 5])
    assert (report["traces"]["found"], report["ranks"]["total"]) == (2, 2)
    # The earlier run's rank 1 does not stand in for this run's.
    (job.traces / "step-000004-rank-1-2.h5").unlink()
    assert bisect(job.traces)["ranks"]["missing"] == [1]


def test_two_ranks_that_fail_at_once_are_both_named(tmp_path):
    places, watch = [[0, 0, 1], [2, 0, 3]], {"path": "nanhunt-traces/one.h5"}
    job = launch(tmp_path, 3, fault="forward", places=places, watch=watch)
    assert job.names() == ["one-rank-0.h5", "one-rank-1.h5", "one-rank-2.h5"]
    assert bisect(job.traces)["ranks"] == {
        "total": 3,
        "born": [0, 2],
        "received": [1],
        "missing": [],
    }


@pytest.mark.parametrize(
    ("fault", "cause", "plan"),
    [
        ("sum", "overflow", {"watch": {"keep_tensors": "origin"}}),
        ("sum16", "low-precision-overflow", {"record": {}}),
    ],
)
@not_on_oldest
def test_a_sum_that_overflows_is_the_birth(tmp_path, fault, cause, plan):
    job = launch(tmp_path, 3, parallel="by hand", fault=fault, places=[[2, 3, 0]], **plan)
    report = bisect(job.traces)
    assert_valid(report, "report", "bisect")
    (finding,) = report["findings"]
    assert (finding["cause"], finding["rank"], finding["step"]) == (cause, 2, 3)
    assert (finding["op"]["name"], finding["op"]["posinf"]) == ("c10d.allreduce_", 12)
    assert (finding["location"]["line"], finding["samples"]) == (line_of("sum"), None)
    # The missing rank may have sent Inf.
    (job.traces / job.names()[1]).unlink()
    assert bisect(job.traces)["verdict"] == "inconclusive"


@pytest.mark.parametrize("way", WAYS)
def test_only_the_origin_keeps_its_tensors(tmp_path, way):
    plan = {way: {"keep_tensors": "origin"}, "parallel": "fsdp" if way == "watch" else "ddp"}
    job = launch(tmp_path, 3, fault="forward", places=[[2, 3, 1]], habits=["clip"], **plan)
    has_tensors = [bool(read_graph(job.traces / name)["tensors"]) for name in job.names()]
    assert has_tensors == [False, False, True]
    assert assert_named(job, "forward", [2, 3, 1])["ranks"]["received"] == [0, 1]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_healthy_run_has_the_same_bits_and_collectives(tmp_path, parallel):
    plan = {"parallel": parallel, "habits": ["norm", "clip"]}
    plain = launch(tmp_path / "plain", 2, watch=None, **plan)
    watched = launch(tmp_path / "watched", 2, watch={"keep_every": 10}, **plan)
    assert watched.statuses == [0, 0], watched.output
    assert [watched.result(rank) for rank in (0, 1)] == [plain.result(rank) for rank in (0, 1)]
    assert watched.names() == one_trace_for_each(0, 2) + one_trace_for_each(10, 2)
    assert bisect(watched.traces)["verdict"] == "clean"


@pytest.mark.parametrize(
    "options",
    [{"on_failure": "skip"}, pytest.param({"on_failure": "skip", "snapshot_every": 0}, marks=full)],
)
def test_all_ranks_skip_a_step_that_spoils_one_shard(tmp_path, options):
    plan = {"parallel": "fsdp", "steps": 6}
    plain = launch(tmp_path / "plain", 2, watch=None, left_out=[3], **plan)
    job = launch(tmp_path / "job", 2, fault="backward", places=[[1, 3, 0]], watch=options, **plan)
    assert job.statuses == [0, 0], job.output
    assert all(job.result(rank)["state"] == plain.result(rank)["state"] for rank in (0, 1))
    assert_named(job, "backward", [1, 3, 0])


def test_a_run_that_goes_on_writes_one_failure(tmp_path):
    watch = {"on_failure": "continue", "keep_every": 100}
    job = launch(tmp_path, 2, parallel="fsdp", fault="backward", places=[[1, 0, 4]], watch=watch)
    assert (job.statuses, job.names()) == ([0, 0], one_trace_for_each(0, 2)), job.output
    assert_named(job, "backward", [1, 0, 4])


def test_ranks_out_of_step_stop_at_the_same_update(tmp_path):
    habits = ["log", "slow", "touch"]
    job = launch(tmp_path, 3, fault="backward", places=[[2, 7, 3]], habits=habits)
    assert [job.result(rank)["step"] for rank in range(3)] == [7, 7, 7]
    assert_named(job, "backward", [2, 7, 3])


def test_a_fault_in_the_last_step_stops_all_ranks(tmp_path):
    place = [1, 3, 2]
    job = launch(tmp_path, 2, parallel="fsdp", fault="backward", places=[place], steps=4)
    assert (job.statuses, job.names()) == ([1, 1], one_trace_for_each(3, 2))
    assert_named(job, "backward", place)


@full
def test_a_check_on_one_rank_stops_all(tmp_path):
    plan = {"parallel": "fsdp", "habits": ["check", "log"]}
    job = launch(tmp_path, 3, fault="backward", places=[[2, 6, 1]], **plan)
    assert job.result(0)["step"] == 6
    assert_named(job, "backward", [2, 6, 1])


@pytest.mark.parametrize(("way", "parallel"), [("watch", "fsdp"), ("record", "ddp")])
def test_a_killed_rank_hangs_no_other(tmp_path, way, parallel):
    job = launch(tmp_path, 3, parallel=parallel, fault="kill", places=[[0, 4, 0]], **WAYS[way])
    assert (job.statuses, job.names()) == ([1, 1, -9], one_trace_for_each(4, 2)), job.output
    report = bisect(job.traces)
    assert (report["verdict"], report["ranks"]["missing"]) == ("inconclusive", [2])
    assert '"failure","process' not in next(job.traces.glob("*.jsonl")).read_text()


@pytest.mark.parametrize(
    "fault", ["forward+kill", pytest.param("kill in re-run+forward", marks=full)]
)
def test_a_fault_is_still_named_when_another_rank_dies(tmp_path, fault):
    job = launch(tmp_path, 2, fault=fault, places=[[0, 4, 2]], watch={"rank_timeout": 15})
    assert job.statuses == [1, -9]
    assert assert_named(job, "forward", [0, 4, 2])["ranks"]["missing"] == [1]


def test_a_programs_own_exception_ends_all_ranks(tmp_path):
    job = launch(tmp_path, 2, fault="exception", places=[[1, 2, 0]])
    assert job.statuses == [1, 1] and "no such sample" in job.output


def test_a_rank_that_watches_alone_waits_for_nobody(tmp_path):
    plan = {"watching_ranks": [1], "watch": {"rank_timeout": 1000, "snapshot_every": 1}}
    job = launch(tmp_path, 2, fault="forward", places=[[1, 4, 2]], **plan)
    assert "rank 0 did not take part" in job.output
    assert_named(job, "forward", [1, 4, 2])


@pytest.mark.parametrize(
    ("way", "parallel", "fault"),
    [("watch", "ddp", "backward"), ("watch", "fsdp", "forward"), ("record", "fsdp", "backward")],
)
def test_each_rank_keeps_the_size_limit(tmp_path, way, parallel, fault):
    options = {way: {"max_trace_bytes": LIMIT}}
    job = launch(
        tmp_path, 2, parallel=parallel, fault=fault, places=[[1, 3, 2]], width=6000, **options
    )
    report = assert_named(job, fault, [1, 3, 2])
    assert "max_trace_bytes" in report["findings"][0]["reason"]
    assert [(job.traces / name).stat().st_size <= LIMIT for name in job.names()] == [True, True]


def test_an_unsupported_set_up_gets_a_warning(tmp_path):
    job = launch(tmp_path, 2, parallel="fsdp1", fault="forward", places=[[1, 2, 2]])
    assert "cannot run a step again under FullyShardedDataParallel" in job.output
    assert job.result(1)["step"] == 2
    assert bisect(job.traces)["verdict"] == "inconclusive"


def test_record_under_torchrun(tmp_path):
    command = ["nanhunt", "record", "--keep-tensors", "origin", "--"]
    job = torchrun(tmp_path, 2, *command, parallel="fsdp", fault="backward", places=[[1, 4, 2]])
    assert job.statuses == [4], job.output
    assert "step 4, backward, rank 1" in job.output and "from row 2 of the batch" in job.output
    assert [read_summary(job.traces / name).get("outline") for name in job.names()] == [True, None]


def test_history_under_torchrun(tmp_path):
    job = torchrun(tmp_path, 3, fault="forward", places=[[1, 9, 2]])
    for path in (job.traces, max(job.traces.glob("run-*.jsonl"))):
        run = history(path)
        (watcher,), (event,) = run["watchers"], run["events"]
        assert [x["rank"] for x in watcher["ranks"]] == [0, 1, 2]
        assert all(x["loss"]["steps"] == list(range(10)) for x in watcher["ranks"])
        assert (event["kind"], event["step"], event["left_first"]["ranks"]) == ("failure", 9, [1])
        assert event["trace"].endswith("rank-1.h5")


@full
@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_watch_under_torchrun(tmp_path, parallel, fault):
    size = {"forward": 4, "backward": 3, "label": 2}[fault]
    place = random_place((parallel, fault), size)
    job = torchrun(tmp_path, size, parallel=parallel, fault=fault, places=[place])
    assert (job.statuses, job.names()) == ([1], one_trace_for_each(place[1], size)), job.output
    assert_named(job, fault, place)


@full
def test_torchrun_ends_when_a_rank_is_killed(tmp_path):
    job = torchrun(tmp_path, 3, fault="kill", places=[[0, 4, 0]])
    assert job.statuses == [1] and "SIGKILL" in job.output
    assert "forcefully" not in job.output


@full
@pytest.mark.parametrize(("trainer", "step"), [("lightning", 3), ("transformers", 6)])
def test_callbacks_under_torchrun(tmp_path, trainer, step):
    job = torchrun(tmp_path, 2, script=TRAINERS, trainer=trainer, place=[1, 6, 3])
    assert job.names() == one_trace_for_each(step, 2), job.output
    finding = bisect(job.traces)["findings"][0]
    assert (finding["rank"], finding["step"], finding["samples"]) == (1, step, [3])
    assert finding["location"]["line"] == line_of("backward", TRAINERS)
