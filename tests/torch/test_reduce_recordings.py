"""`nanhunt reduce` on steps that PyTorch has run."""

import json

import pytest
import torch
import torch.nn.functional as F

import nanhunt as recorder
from helpers import bisect, read_summary, replay
from reduce_checks import MOST_BYTES, assert_reduces, reduce
from test_spellings import ALL


def record(path, loss):
    torch.manual_seed(0)
    with recorder.record(path, framework="pytorch"):
        loss().backward()
    return path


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
