"""`tf.distribute.MirroredStrategy`, on two logical CPUs."""

from pathlib import Path

import pytest

from helpers import bisect
from tensorflow_helpers import record_forked, run_forked

PROGRAMS = (Path(__file__).parent / "mirrored_programs.py").read_text()
QUICK = {("record", "iterator"), ("record", "legacy_fit")}
CASES = [
    pytest.param(way, name, marks=[] if (way, name) in QUICK else [pytest.mark.full])
    for way in ("watch", "record")
    for name in ("function", "eager", "label", "iterator", "fit", "legacy_fit")
]


@pytest.mark.parametrize(("way", "name"), CASES)
def test_the_replica_and_the_row_of_the_whole_batch_are_named(way, name, tmp_path):
    run = run_forked if way == "watch" else record_forked
    status, output = run(tmp_path, f"{PROGRAMS}\n{way}({name!r})")
    if way == "watch":
        assert "the same weights" in output, output
        kept = [bisect(trace) for trace in tmp_path.glob("kept/*.h5")]
        assert kept and all(each["verdict"] == "clean" for each in kept)
    else:
        assert status == 4, output
    (finding,) = bisect(tmp_path / "traces")["findings"]
    assert finding["cause"] == ("label-out-of-range" if name == "label" else "log-of-nonpositive")
    assert (finding["step"], finding["samples"]) == (3, [6])
    assert finding["members"] == [{"kind": "replica", "indexes": [1]}]
