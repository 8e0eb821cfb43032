"""A fault at a random place in a random graph full of harmless infinities is blamed there."""

import random
from math import inf

import pytest
import torch
from torch import nn

import nanhunt
from helpers import bisect, run_json

ROWS, WIDTH = 5, 6

# Each takes a row-wise `x` and a mask that leaves every row something.
HARMLESS = [
    lambda x, mask: x.masked_fill(mask, -inf).softmax(-1),
    lambda x, mask: x.masked_fill(mask, -inf).amax(-1, keepdim=True),
    lambda x, mask: x.masked_fill(mask, inf).min(-1, keepdim=True).values,
    lambda x, mask: (x + torch.where(mask, -inf, 0.0)).logsumexp(-1, keepdim=True),
    lambda x, mask: (x + (~mask).float().log()).exp().tanh(),
    lambda x, mask: torch.minimum(x, 1 / (~mask).float()),
    lambda x, mask: x * (x.detach() / (~mask).float()).tanh(),
    lambda x, mask: x * torch.where(mask, 1.0, (0.5 - mask.float()).sqrt()),
    lambda x, mask: x / (1 + (1000 * mask.float()).exp()),
    lambda x, mask: x.masked_fill(mask, -inf).log_softmax(-1).masked_fill(mask, 0),
    lambda x, mask: x.masked_fill(mask, inf).sort(-1).values[:, :1],
]

# Each takes a positive `x` and a tensor that is 1 at one element and else 0.
FAULTS = {
    "log-of-nonpositive": lambda x, at: (x * (1 - at)).log(),
    "divide-by-zero": lambda x, at: x / (1 - at),
    "domain-error": lambda x, at: (x * (1 - 2 * at)).sqrt(),
    "exp-overflow": lambda x, at: (x + 100 * at).exp(),
    "singular-gradient": lambda x, at: (x - x.detach() * at).sqrt(),
    "unsafe-where": lambda x, at: torch.where(at > 0, 0.0, (x * (1 - 2 * at)).sqrt()),
    "fully-masked-softmax": lambda x, at: x.masked_fill(at.any(-1, True), -inf).softmax(-1),
}


class Node(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.harmless = chance.choice(HARMLESS)
        mask = torch.rand(ROWS, WIDTH) < 0.4
        mask[:, 0], mask[:, 1] = False, True
        self.register_buffer("mask", mask)
        self.fault = None

    def forward(self, x):
        x = self.linear(x)
        y = x + self.harmless(x.tanh(), self.mask)
        return y if self.fault is None else y + self.fault(x.sigmoid() + 0.5)


class Graph(nn.Module):
    def __init__(self, chance):
        super().__init__()
        size = chance.randint(6, 16)
        self.nodes = nn.ModuleList(Node(chance) for _ in range(size))
        self.parents = [chance.choices(range(index + 1), k=2) for index in range(size)]

    def forward(self, x):
        values = [x]
        for node, (first, second) in zip(self.nodes, self.parents, strict=True):
            values.append(node((values[first] + values[second]) / 2))
        return sum(value.square().mean() for value in values[1:])


def record(graph, path):
    batch = torch.randn(ROWS, WIDTH)
    with nanhunt.record(path, framework="pytorch") as trace:
        trace.input("batch", batch)
        graph(batch).backward()


@pytest.mark.parametrize("seed", range(42))
def test_planted_fault_is_blamed_where_it_was_planted(seed, path):
    torch.manual_seed(seed)
    chance = random.Random(seed)
    graph = Graph(chance)
    record(graph, path)
    assert run_json("replay", path)["nonfinite_op_count"] >= 4
    assert bisect(path)["verdict"] == "clean"

    cause = list(FAULTS)[seed % len(FAULTS)]
    place, row = chance.randrange(len(graph.nodes)), chance.randrange(ROWS)
    at = torch.zeros(ROWS, WIDTH)
    at[row, chance.randrange(WIDTH)] = 1
    graph.nodes[place].fault = lambda x: FAULTS[cause](x, at)
    graph.zero_grad()
    record(graph, path)

    (finding,) = bisect(path)["findings"]
    assert (finding["cause"], finding["op"]["scope"]) == (cause, f"nodes.{place}")
    assert finding["location"]["line"] == FAULTS[cause].__code__.co_firstlineno
    assert finding["samples"] == [row]
    assert finding["confirmed"] is True
