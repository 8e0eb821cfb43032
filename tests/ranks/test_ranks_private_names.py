"""A distributed job goes on, and is still stopped by a fault, without a private name for ranks."""

import pytest

from name_removal import each_name
from nanhunt.torch import internals
from rank_runner import WAYS, launch

PLAN = {"parallel": "fsdp", "steps": 6}
LOSSES = (internals.RANKS, internals.SHARDING, internals.SHARDING_RESET)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("plain"), 2, watch=None, **PLAN)


@pytest.mark.parametrize("way", ["watch", pytest.param("record", marks=pytest.mark.full)])
@each_name({path: loss for path, loss in internals.names.listed.items() if loss in LOSSES})
def test_the_job_is_unharmed_and_its_fault_is_caught(gone, loss, way, plain, tmp_path):
    job = launch(tmp_path / "healthy", 2, gone=gone, **WAYS[way], **PLAN)
    assert job.statuses == [0, 0], job.output
    assert all(job.result(rank)["state"] == plain.result(rank)["state"] for rank in (0, 1))
    fault = {"fault": "forward", "places": [[1, 3, 0]]}
    job = launch(tmp_path / "faulty", 2, gone=gone, **fault, **WAYS[way], **PLAN)
    assert job.statuses[1] == (1 if way == "watch" else 4), job.output
    assert any(name.startswith("step-000003") for name in job.names())
    assert (loss.text in job.output) == (job.folder / "asked").exists()
