"""`nanhunt reduce` writes a small trace with the same fault, in either form."""

import resource
import signal

import numpy as np
import pytest

from helpers import first_finding, run_json
from reduce_checks import assert_reduces, reduce
from small_traces import DEMO, assert_refused, copy_of_demo, nanhunt, write_healthy
from text_traces import write_inconclusive, write_log_of_zero


@pytest.mark.parametrize("suffix", [".h5", ".json"])
def test_demo_becomes_one_element_and_keeps_its_proofs(suffix, tmp_path):
    target = tmp_path / f"small{suffix}"
    summary, finding = assert_reduces(DEMO, target)
    assert summary["real_values"] and np.prod(finding["op"]["shape"]) == 1
    assert finding["label"] == first_finding(DEMO)["label"]
    assert finding["related"] == first_finding(DEMO)["related"]
    assert finding["fix"]["summary"] == first_finding(DEMO)["fix"]["summary"]
    assert finding["confirmed"] and finding["fix"]["verified"]
    assert run_json("replay", target)["reproduced"]

    again = tmp_path / f"again{suffix}"
    reduce(DEMO, again, "--threads", 3)
    assert again.read_bytes() == target.read_bytes()


def test_summary_says_what_is_given_away_and_strip_drops_it(tmp_path):
    secrets = {"file": "/home/secret/secret.py", "function": "secret", "code": "secret = x.log()"}
    trace = write_log_of_zero(tmp_path / "step.json", note="secret", label="secret", **secrets)
    text = nanhunt("reduce", trace, "-o", tmp_path / "open.json").stdout
    assert all(word in text for word in ("1 line", secrets["file"], "`x`", "--strip"))
    for name, options in [("cut.json", []), ("cut.h5", []), ("whole.h5", ["--whole"])]:
        summary = reduce(trace, tmp_path / name, "--strip", *options)
        assert summary["source"] == {"files": ["file1"], "lines": 0}
        assert b"secret" not in (tmp_path / name).read_bytes()
        finding = first_finding(tmp_path / name)
        assert (finding["cause"], finding["location"]["line"]) == ("log-of-nonpositive", 7)


def test_what_cannot_be_reduced_is_refused_and_nothing_is_lost(path, tmp_path):
    target = tmp_path / "small.h5"
    assert_refused(nanhunt("reduce", write_healthy(path), "-o", target), "does not fail")
    inconclusive = write_inconclusive(tmp_path / "step.json")
    assert_refused(nanhunt("reduce", inconclusive, "-o", target), "no op can be blamed")
    assert_refused(nanhunt("reduce", DEMO), "--output")
    assert_refused(nanhunt("reduce", DEMO, "-o", tmp_path / "small.txt"), ".json")
    assert_refused(nanhunt("reduce", DEMO, "-o", tmp_path / "absent" / "small.h5"), "absent")
    assert_refused(nanhunt("reduce", copy_of_demo(path), "-o", path), "is the trace")
    assert path.read_bytes() == DEMO.read_bytes() and not target.exists()


@pytest.mark.parametrize("name", ["small.h5", "small.json"])
def test_full_disk_leaves_the_old_file(name, tmp_path):
    def allow_only_small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    target = tmp_path / name
    target.write_text("old")
    assert_refused(nanhunt("reduce", DEMO, "-o", target, preexec_fn=allow_only_small_files), name)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "old")]
