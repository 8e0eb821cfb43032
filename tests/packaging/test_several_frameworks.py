"""A program may import more frameworks than it trains with."""

import math

import pytest

import nanhunt
from helpers import read_summary


def test_framework_is_found_among_several(path):
    import jax  # noqa: F401
    import torch

    model, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    with nanhunt.record(path):
        model(x).sum().backward()
    assert read_summary(path)["framework"] == "pytorch"
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(x).sum().mul(math.nan).backward()
        optimizer.step()

    with pytest.raises(nanhunt.NonFiniteError):
        nanhunt.watch(step, path=path)()
