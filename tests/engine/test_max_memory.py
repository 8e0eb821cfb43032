"""`--max-memory` bounds resident memory, and changes no answer."""

import os
import resource

import numpy as np
import pytest

from helpers import report_and_peak
from small_traces import BAD_LOSS, DEMO, assert_refused, nanhunt, write_chain

LIMIT = 250_000_000


@pytest.fixture(scope="module")
def large_trace(tmp_path_factory):
    batch = np.ones(2_000_000)
    batch[1234] = 0
    path = tmp_path_factory.mktemp("large") / "trace.h5"
    return write_chain(path, batch, ["log"] + ["neg"] * 24, "float64", symptom=BAD_LOSS)


def test_limit_is_kept_and_the_answer_is_the_same(large_trace):
    expected, free_peak = report_and_peak("bisect", large_trace)
    report, peak = report_and_peak("bisect", large_trace, "--max-memory", "250MB")
    assert report["findings"][0]["samples"] == [1234]
    assert report == expected
    assert peak <= LIMIT < free_peak / 2


def test_a_large_step_keeps_only_some_of_its_bad_gradients(tmp_path):
    batch = np.ones(1_000_000)
    batch[1234] = -1
    ops = ["log"] + ["neg"] * 140
    path = write_chain(
        tmp_path / "trace.h5", batch, ops, "float64", phase="backward", symptom=BAD_LOSS
    )
    report, peak = report_and_peak("bisect", path)
    (finding,) = report["findings"]
    assert (finding["op"]["index"], finding["samples"], finding["confirmed"]) == (0, [1234], True)
    assert peak < len(ops) * batch.nbytes / 2


def test_no_place_to_spill(large_trace, tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path / "missing")}
    done = nanhunt("bisect", large_trace, "--max-memory", "250MB", env=environment)
    assert_refused(done, "cannot spill", "TMPDIR")


@pytest.mark.parametrize("size", ["1.5GB", "0.5 GiB", "2g", "512MiB", "1000000000"])
def test_size_as_people_write_it(size):
    assert nanhunt("bisect", DEMO, "--max-memory", size).returncode == 1


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
@pytest.mark.parametrize("megabytes", [60, 100, 150, 200, 300])
def test_a_cap_gives_the_answer_or_names_memory(megabytes, limit, threads):
    def cap():
        resource.setrlimit(limit, (megabytes << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    done = nanhunt("bisect", DEMO, "--threads", threads, preexec_fn=cap)
    if done.returncode == 1:
        assert done.stdout == nanhunt("bisect", DEMO).stdout
    else:
        assert_refused(done, "not enough memory")


@pytest.mark.parametrize("size", ["lots", "1kB", "-1", "0.01GB", "1.5XB", "nan", "1e30GB"])
def test_bad_size(size, large_trace):
    assert_refused(nanhunt("replay", large_trace, f"--max-memory={size}"), "--max-memory")
