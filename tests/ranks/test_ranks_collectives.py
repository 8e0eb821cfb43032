"""Collectives in a trace: each replays alone, and `bisect` follows it back to the sender."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from helpers import bisect, read_summary, replay
from rank_runner import launch, line_of, not_on_oldest
from schema_checks import assert_valid

SCRIPT = Path(__file__).with_name("rank_collectives.py")
OPAQUE = ["product", "all-to-all", "round"]
SUMS = ["sum", "async", "half", "part", "scatter", "two-groups"]
COMPUTED = [
    *(*SUMS, "broadcast", "gather", "gather-list"),
    *("functional-mean", "functional-gather", "functional-scatter"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    job = launch(tmp_path_factory.mktemp("collectives"), 3, script=SCRIPT)
    assert job.statuses == [0, 0, 0], job.output
    return job.folder


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[not_on_oldest] * (name in SUMS)) for name in COMPUTED + OPAQUE],
)
def test_each_rank_replays_alone(folder, name):
    for path in sorted(folder.glob(f"*/{name}/*.h5")):
        assert_valid(read_summary(path), "trace", "summary")
        report, outputs = replay(path)
        assert report["reproduced"], report["disagreements"]
        assert (report["ops"]["opaque"] > 0) == (name in OPAQUE)
        np.testing.assert_allclose(outputs["result"], np.load(path.with_suffix(".npy")), 1e-6)
    assert path.parts[-3:] == ("healthy", name, "2.h5")


@pytest.mark.parametrize("name", COMPUTED + OPAQUE)
def test_bisect_follows_it_to_the_sender(folder, name):
    assert bisect(folder / "healthy" / name)["verdict"] == "clean"
    report = bisect(folder / "bad" / name)
    assert_valid(report, "report", "bisect")
    (finding,) = report["findings"]
    assert (finding["rank"], finding["cause"], finding["samples"]) == (1, "domain-error", [1])
    assert finding["location"]["line"] == line_of("birth", SCRIPT)
    assert report["traces"] == {"found": 3, "replayed": 1}
    spoiled = [r for r in (0, 2) if np.isnan(np.load(folder / f"bad/{name}/{r}.npy")).any()]
    assert report["ranks"] == {"total": 3, "born": [1], "received": spoiled, "missing": []}


@pytest.mark.parametrize("name", ["sum", "gather", "two-groups", "round"])
def test_without_the_senders_trace_no_rank_is_blamed(folder, name, tmp_path):
    for rank in (0, 2):
        shutil.copy(folder / f"bad/{name}/{rank}.h5", tmp_path)
    for options in ([], ["--no-replay"]):
        report = bisect(tmp_path, *options)
        assert (report["verdict"], report["ranks"]["missing"]) == ("inconclusive", [1])
        assert any("what rank 1 sent is not on record" in note for note in report["notes"])
