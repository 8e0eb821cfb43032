"""A small training with a fault that a test can place, for the tests of `watch` and `record`."""

import copy

import torch
from torch import nn

from helpers import read_summary


def make_model(dropout=0.0):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)]
    return nn.Sequential(*layers)


def make_batches(count, bad=()):
    """Row 2 of each bad batch has a zero weight, at which `loss_of` has no finite gradient."""
    generator = torch.Generator().manual_seed(1)
    batches = []
    for step in range(count):
        x, weight = torch.randn(6, 4, generator=generator), torch.ones(6, 1)
        weight[2] = step not in bad
        batches.append((x, weight))
    return batches


def loss_of(model, x, weight):
    return (model(x).square() * weight).sqrt().mean()


def state_of(model, *others):
    holders = [holder.state_dict() for holder in (model, *others)]
    gradients = [parameter.grad for parameter in model.parameters()]
    return copy.deepcopy([holders, gradients, torch.get_rng_state()])


def assert_identical(got, expected):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert got.keys() == expected.keys()
        assert_identical(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_identical(*pair)
    else:
        assert got == expected


def steps_in(folder):
    """The step of each trace in the folder, and the kind of its symptom."""
    summaries = [read_summary(path) for path in sorted(folder.glob("*.h5"))]
    return [(entry["step"], (entry["symptom"] or {}).get("kind")) for entry in summaries]
