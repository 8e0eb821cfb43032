"""`nanhunt reduce` writes a small trace with the same fault, in either form."""

import json
import resource
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nanhunt as recorder
from cause_pages import CAUSES, read_page, run_and_bisect
from helpers import bisect, first_finding, read_graph, read_summary, replay, run_json
from schema_checks import assert_valid
from small_traces import DEMO, assert_refused, copy_of_demo, nanhunt, write_healthy
from test_spellings import ALL
from text_traces import write_inconclusive, write_log_of_zero

MOST_OPS = 20
MOST_BYTES = 64_000


def reduce(trace, target, *options):
    summary = run_json("reduce", trace, "-o", target, *options)
    assert_valid(summary, "report", "reduce")
    if target.suffix == ".json":
        assert_valid(json.loads(target.read_text()), "trace")
    else:
        assert_valid(read_summary(target), "trace", "summary")
        assert_valid(read_graph(target), "trace", "hdf5_graph")
    return summary


def assert_reduces(trace, target):
    summary = reduce(trace, target)
    before, after = first_finding(trace), first_finding(target)
    for field in ("cause", "phase", "location", "gradient_of", "tensor"):
        assert after[field] == before[field]
    assert (after["op"] or {}).get("name") == (before["op"] or {}).get("name")
    assert summary["notes"] == []
    assert run_json("show", target)["ops"]["total"] == summary["after"]["ops"] <= MOST_OPS
    assert target.stat().st_size == summary["after"]["bytes"] <= MOST_BYTES
    return summary, after


def record(path, loss):
    torch.manual_seed(0)
    with recorder.record(path, framework="pytorch"):
        loss().backward()
    return path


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


@pytest.mark.parametrize("cause", CAUSES)
def test_every_cause_reduces(cause, tmp_path):
    outcome = run_and_bisect(read_page(cause).example, tmp_path)
    assert_reduces(tmp_path / outcome.report["trace"], tmp_path / "small.json")


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name, entry in ALL.items() if entry.cause])
def test_every_spelling_reduces(name, path, tmp_path):
    ALL[name].record(path)
    assert_reduces(path, tmp_path / "small.h5")


def label_beyond_a_large_vocabulary():
    labels = torch.randint(30_000, (8,))
    labels[5] = 30_000
    return F.cross_entropy(torch.randn(8, 30_000, requires_grad=True), labels)


def token_beyond_a_large_table():
    tokens = torch.randint(30_000, (4, 64))
    tokens[2, 7] = 31_000
    return torch.nn.Embedding(30_000, 8)(tokens).sum()


def masked_row_of_long_attention():
    queries = torch.randn(2, 300, 16, requires_grad=True)
    padding = torch.arange(300) >= torch.tensor([[[200]], [[0]]])
    return ((queries @ queries.mT).masked_fill(padding, -torch.inf).softmax(2) @ queries).sum()


def long_product_in_half():
    rows = torch.rand(4, 40_000, dtype=torch.float16, requires_grad=True)
    return ((rows * 4) @ (rows * 4).T).float().sum()


def convolution_that_overflows():
    images = torch.rand(2, 8, 64, 64)
    images[1, 3, 0, 63] = 3e38
    return F.conv2d(images, torch.full((4, 8, 3, 3), 2.0, requires_grad=True), None, 2, 1).sum()


def log_of_a_transposed_concatenation():
    left, right = torch.rand(200, 90, requires_grad=True), torch.rand(200, 90)
    right[77, 5] = 0
    return torch.cat([left, right], 1).T.reshape(60, 3, 200)[:, 2].log().sum()


@pytest.mark.parametrize(
    "loss",
    [
        label_beyond_a_large_vocabulary,
        token_beyond_a_large_table,
        masked_row_of_long_attention,
        long_product_in_half,
        convolution_that_overflows,
        log_of_a_transposed_concatenation,
    ],
)
def test_large_tensors_shrink_to_what_can_be_pasted(loss, path, tmp_path):
    try:
        record(path, loss)
    except IndexError:
        assert "beyond" in loss.__name__
    assert path.stat().st_size > 2 * MOST_BYTES
    summary, finding = assert_reduces(path, tmp_path / "small.json")
    assert summary["after"]["bytes"] < 8000
    if "beyond" in loss.__name__:
        assert "[0, 30000)" in finding["label"]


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


def test_strip_drops_the_host_and_the_exceptions_message(path, tmp_path):
    with pytest.raises(IndexError) as raised:
        record(path, label_beyond_a_large_vocabulary)
    reduce(path, tmp_path / "small.json", "--strip")
    stripped = (tmp_path / "small.json").read_text()
    assert (
        str(raised.value) not in stripped and "test_reduce" not in stripped and "/" not in stripped
    )
    assert read_summary(path)["host"] and "host" not in json.loads(stripped)["summary"]


def test_whole_trace_survives_both_writers_to_the_bit(path, tmp_path):
    def loss():
        types = [torch.float64, torch.float16, torch.bfloat16, torch.complex64]
        x = torch.randn(2, 2, 6, 6, requires_grad=True)
        parts = [(x * torch.randn(6).to(dtype)).abs().float() for dtype in types]
        y = F.conv2d(torch.cat(parts, 1), torch.randn(4, 4, 2, 2), None, 2, 1, 1, 2)
        y[:, 0] = y[:, 1].cumsum(1).sort(descending=True).values
        picked = F.pad(y, (1, 0)).flatten(1)[:, torch.tensor([2**62 % 7, -1])]
        return F.cross_entropy(picked, torch.tensor([0, 1])) + torch.where(x > 0, x.sqrt(), 0).sum()

    record(path, loss)
    expected, report = replay(path).outputs, bisect(path)
    source = path
    for name in ("text.json", "binary.h5"):
        target = tmp_path / name
        assert reduce(source, target, "--whole")["cause"] is None
        outputs = replay(target).outputs
        assert {k: v.tobytes() for k, v in outputs.items()} == {
            k: v.tobytes() for k, v in expected.items()
        }
        assert json.dumps(bisect(target)).replace(name, path.name) == json.dumps(report)
        source = target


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
