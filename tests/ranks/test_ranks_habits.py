"""The habits of real training scripts, on several ranks."""

from pathlib import Path

import pytest

from helpers import bisect, read_summary
from nanhunt.torch import internals
from rank_runner import WAYS, launch, line_of

SCRIPT = Path(__file__).with_name("rank_language_model.py")
RANK, STEP, ROW = 1, 5, 2


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("parallel", "habits"),
    [
        ("ddp", "accumulate zeros foreach validate"),
        ("fsdp", "checkpoint accumulate validate"),
        slow("ddp", "static_graph checkpoint fused"),
        slow("ddp", "find_unused_parameters compress"),
        slow("ddp", "compile"),
        slow("ddp", "scaler"),
        slow("fsdp", "fused zeros"),
        slow("fsdp", "compile"),
        slow("tp", "validate"),
    ],
)
def test_rank_step_and_row_are_named(tmp_path, way, parallel, habits):
    plan = {"parallel": parallel, "habits": habits.split(), "place": [RANK, STEP, ROW]}
    job = launch(tmp_path, 2, script=SCRIPT, **WAYS[way], **plan)
    if (way, habits) == ("watch", "scaler"):
        # The scaler skips the step and the training goes on, so `watch` only warns.
        assert (job.statuses, job.names()) == ([0, 0], []), job.output
        assert [warning["step"] for warning in bisect(job.traces)["warnings"]] == [STEP]
        return
    assert job.names(), job.output
    report = bisect(job.traces)
    assert report["verdict"] == "found", (report, job.output)
    finding = report["findings"][0]
    assert (finding["rank"], finding["step"], finding["samples"]) == (RANK, STEP, [ROW])
    assert finding["cause"] == "divide-by-zero"
    assert finding["location"]["line"] == line_of("fault", SCRIPT)


@pytest.mark.parametrize(
    ("parallel", "habits"),
    [
        ("ddp", "zeros validate"),
        ("fsdp", "checkpoint validate"),
        slow("ddp", "static_graph checkpoint fused"),
        slow("ddp", "find_unused_parameters compress"),
        slow("ddp", "accumulate foreach"),
        slow("ddp", "compile"),
        slow("ddp", "scaler"),
        slow("fsdp", "accumulate fused zeros"),
        slow("tp", "validate"),
    ],
)
def test_one_rank_writes_a_spike_and_all_go_on(tmp_path, parallel, habits):
    step = 44
    plan = {"parallel": parallel, "habits": habits.split(), "place": [RANK, step, ROW], "spike": 1}
    plain = launch(tmp_path / "plain", 2, script=SCRIPT, watch=None, **plan)
    ways = {"watch": {"watch": {"spikes": True}}, "record": {"record": {"spikes": True}}}
    for way, options in ways.items():
        job = launch(tmp_path / way, 2, script=SCRIPT, **options, **plan)
        assert job.statuses == [0, 0], job.output
        assert [job.result(rank) for rank in (0, 1)] == [plain.result(rank) for rank in (0, 1)]
        summaries = [read_summary(job.traces / name) for name in job.names()]
        of_loss = [(x["rank"], x["step"]) for x in summaries if x["spike"]["measure"] == "loss"]
        assert of_loss == [(RANK, step)], job.output


@pytest.mark.full
@pytest.mark.parametrize("way", WAYS)
def test_a_graph_with_collectives_is_opened_only_by_a_rerun(tmp_path, way):
    plan = {"parallel": "tp", "habits": ["compile"], "place": [RANK, STEP, ROW]}
    job = launch(tmp_path, 2, script=SCRIPT, **WAYS[way], **plan)
    report = bisect(job.traces)
    notes = read_summary(report["trace"])["notes"]
    is_opaque = any("may have come from any rank" in note for note in notes)
    if way == "record" and internals.can_record_compiled():
        assert is_opaque and report["findings"][0]["cause"] == "unknown"
        assert "any one of them" in report["findings"][0]["notes"][-1]
    else:
        assert not is_opaque and report["findings"][0]["cause"] == "divide-by-zero"
