"""Advice names what a user can change, and a NaN that is filled in is followed to its test."""

import pytest
import torch
from torch import nn

import nanhunt
from helpers import first_finding


def test_float16_names_every_layer_near_the_limit(path):
    gains = {"calm": 10, "near": 30000, "over": 90000, "later": 20000}
    layers = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in gains})
    for name, gain in gains.items():
        nn.init.constant_(layers[name].weight, gain / 4)
    x = torch.ones(2, 4)
    with nanhunt.record(path), torch.autocast("cpu", torch.float16):
        sum(layer(x).float().mean() for layer in layers.values()).mul(1e-3).backward()
    finding = first_finding(path)
    assert finding["cause"] == "low-precision-overflow"
    names = [name.rpartition(".")[2] for name in finding["details"]["layers_near_limit"]]
    assert names == ["near", "over", "later"]
    assert finding["details"]["their_largest_values"] == pytest.approx([3e4, 9e4, 2e4], rel=1e-3)
    assert finding["stopgap"]["summary"].startswith("Compute `over` ")


@pytest.mark.parametrize(
    ("is_valid", "cause"),
    [(lambda x: x > 0, "value-out-of-range"), (lambda x: x.log().isfinite(), "log-of-nonpositive")],
)
def test_nan_that_is_filled_in(path, is_valid, cause):
    weight, x = torch.ones(3, requires_grad=True), torch.tensor([1.0, -2.0, 3.0])
    with nanhunt.record(path) as trace:
        trace.input("x", x)
        torch.where(is_valid(x), x * weight, torch.nan).sum().backward()
    finding = first_finding(path)
    assert (finding["cause"], finding["samples"]) == (cause, [1])
