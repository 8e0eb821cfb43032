"""Large attention and logits are replayed and blamed in blocks, with the answers of the whole."""

import pytest
import torch
import torch.nn.functional as F

import nanhunt
from emulated_cuda import NAN_KERNEL, PLAIN
from helpers import bisect, faithful_replay, report_and_peak, run_json
from small_traces import assert_refused
from small_traces import nanhunt as command
from torch_helpers import assert_same

SETTING = "NANHUNT_BLOCK_ELEMENTS"
# A few rows of a head, a head, and a few heads.
BLOCK_SIZES = (150, 600, 1200)
SAMPLES, HEADS, LENGTH, FEATURES = 3, 4, 23, 4


def record_attention(path, fault, dtype=torch.float32, grouped=False, shape=None):
    """Faults lie in samples 1 and 2, late in the sequence, so that the first block has none."""
    torch.manual_seed(0)
    samples, heads, length, features = shape or (SAMPLES, HEADS, LENGTH, FEATURES)
    layer = torch.nn.Linear(6, 3 * heads * features, dtype=dtype)
    x = torch.rand(samples, length, 6, dtype=dtype) + 0.5
    weights = torch.ones(samples, 1, length, 1, dtype=dtype)
    mask = torch.zeros(samples, 1, 1, length, dtype=dtype)
    mask[..., -2:] = -torch.inf
    if fault == "before":
        x[1:, 17, 2] = -1
    elif fault == "scores":
        x[1:, 17] = 1e21 * x[1, 17]
    elif fault == "gradient":
        weights[1:, 0, 17] = 3e38
    elif fault == "after":
        weights[1:, 0, 17] = -1e4
    elif fault == "mask":
        mask[1:, ..., 5] = torch.inf
    with nanhunt.record(path) as trace:
        for name, tensor in {"x": x, "weights": weights, "mask": mask}.items():
            trace.input(name, tensor)
        parts = layer(x.log() if fault == "before" else x).unflatten(-1, (3, heads, features))
        q, k, v = parts.permute(2, 0, 3, 1, 4)
        if grouped:
            k, v = k[:, :2], v[:, :2]
        given = {"attn_mask": mask} if fault in ("mask", None) else {"is_causal": True}
        out = F.scaled_dot_product_attention(q, k, v + 1, enable_gqa=grouped, **given)
        trace.output("attention", out)
        if fault == "after":
            drive = out.abs() + weights
            loss = torch.where(drive > 0, drive.sqrt(), 0.0).mean()
        else:
            loss = ((out - out.detach()) * weights).sum()
        loss.backward()
    return out, layer


def record_logits(path, fault, dtype):
    torch.manual_seed(0)
    head = torch.nn.Linear(4, 101, dtype=dtype)
    x = torch.rand(60, 4, dtype=dtype)
    labels = torch.randint(101, (60,))
    hidden = torch.zeros(60, 101, dtype=torch.bool)
    if fault == "masked row":
        hidden[[31, 52]] = True
    elif fault == "masked label":
        hidden[31, labels[31]] = True
    else:
        x[[31, 52], 1] = torch.nan
    with nanhunt.record(path) as trace:
        for name, tensor in {"x": x, "labels": labels, "hidden": hidden}.items():
            trace.input(name, tensor)
        F.cross_entropy(head(x).masked_fill(hidden, -torch.inf), labels).backward()


def facts(finding):
    """Without the last digits of numbers, which the shape of a product may move."""
    origin = finding["origin"] or {}
    return {
        "origin": [origin.get(key) for key in ("kind", "name", "location", "confirmed")],
        "fix": [(finding["fix"] or {}).get(key) for key in ("summary", "verified")],
        "op": finding["op"]["index"],
        "path": [op["index"] for op in finding["path"]],
        **{key: finding[key] for key in ("cause", "confirmed", "element", "samples", "related")},
        "samples_verified": finding["samples_verified"],
    }


def findings_at_every_block_size(path, monkeypatch, *options):
    whole = [facts(finding) for finding in bisect(path, *options)["findings"]]
    for size in BLOCK_SIZES:
        monkeypatch.setenv(SETTING, str(size))
        assert [facts(finding) for finding in bisect(path, *options)["findings"]] == whole, size
    return whole


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("before", "log-of-nonpositive"),
        ("scores", "overflow"),
        ("gradient", "overflow"),
        ("after", "unsafe-where"),
        ("mask", "nonfinite-input"),
    ],
)
def test_blame_crosses_attention(fault, cause, dtype, grouped, path, monkeypatch):
    record_attention(path, fault, dtype, grouped)
    first = findings_at_every_block_size(path, monkeypatch)[0]
    assert (first["cause"], first["samples"], first["confirmed"]) == (cause, [1, 2], True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("fault", "samples"), [("masked row", [31, 52]), ("masked label", [31]), ("input", [31, 52])]
)
def test_blame_crosses_logits(fault, samples, dtype, path, monkeypatch):
    record_logits(path, fault, dtype)
    first = findings_at_every_block_size(path, monkeypatch)[0]
    assert (first["samples"], first["confirmed"]) == (samples, True)


@pytest.mark.usefixtures("emulator")
def test_a_gpu_finds_the_same_in_blocks(path, monkeypatch):
    record_attention(path, "scores", grouped=True)
    assert findings_at_every_block_size(path, monkeypatch, "--device", PLAIN)


@pytest.mark.usefixtures("emulator")
def test_compare_finds_a_wrong_kernel_in_a_block(path, monkeypatch):
    record_attention(path, None)
    monkeypatch.setenv(SETTING, "150")
    assert run_json("replay", path, "--compare", PLAIN)["comparison"]["differences"] == []
    differences = run_json("replay", path, "--compare", NAN_KERNEL)["comparison"]["differences"]
    assert {each["reason"] for each in differences if "attention" in each["op"]["name"]} == {
        "kernel"
    }


@pytest.mark.parametrize("grouped", [False, True])
def test_blocks_give_pytorch_s_values_on_any_number_of_threads(grouped, path, monkeypatch):
    out, layer = record_attention(path, None, grouped=grouped)
    monkeypatch.setenv(SETTING, "150")
    one, three = (faithful_replay(path, "--threads", count).outputs for count in (1, 3))
    assert_same(one["attention"], out)
    (gradient,) = [name for name in one if name.startswith("grad") and one[name].ndim == 2]
    assert_same(one[gradient], layer.weight.grad)
    assert all((one[name] == three[name]).all() for name in one)


@pytest.mark.parametrize("fault", ["scores", "after"])
def test_no_score_matrix_is_held_whole(fault, path, monkeypatch):
    shape = (4, 1, 2048, 4)
    record_attention(path, fault, shape=shape)
    monkeypatch.setenv(SETTING, str(2**16))
    report, peak = report_and_peak("bisect", path, "--threads", 1)
    assert report["findings"][0]["confirmed"]
    assert peak < 4 * shape[0] * shape[2] ** 2


def test_a_bad_block_size_is_refused(path, monkeypatch):
    record_attention(path, None)
    monkeypatch.setenv(SETTING, "1e6")
    assert_refused(command("replay", path), SETTING)
