"""A random graph differs from itself in other types and orders only by rounding.

With one constant, attribute or op changed besides, it differs at that op.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nanhunt
from helpers import run_json

ROWS = WIDTH = 6

# Each takes `x` and whether it is changed. Several changes are far below bfloat16's rounding.
CHANGES = {
    "constant": [
        lambda x, changed: x * (1.5001 if changed else 1.5),
        lambda x, changed: x / (x.square() + (1.00001 if changed else 1.0000001)).sqrt(),
        lambda x, changed: F.layer_norm(x, (WIDTH,), eps=1e-6 if changed else 1e-5),
        lambda x, changed: F.leaky_relu(x, 0.011 if changed else 0.01),
    ],
    "attribute": [
        lambda x, changed: x.softmax(0 if changed else 1),
        lambda x, changed: x.roll(2 if changed else 1, 1),
        lambda x, changed: x * x.var(1, correction=int(changed), keepdim=True),
        lambda x, changed: F.gelu(x, approximate="tanh" if changed else "none"),
        lambda x, changed: x * torch.ones_like(x).tril(int(changed)),
    ],
    "op": [
        lambda x, changed: x.sin() if changed else x.tanh(),
        lambda x, changed: F.mish(x) if changed else F.silu(x),
        lambda x, changed: x - (x.amin(1, True) if changed else x.amax(1, True)),
    ],
}


class Node(nn.Module):
    def __init__(self, chance, kind):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.function = chance.choice(CHANGES[kind])
        self.dtype, self.reordered, self.changed = torch.float32, False, False

    def forward(self, *parents):
        first, second, third = (parent.to(self.dtype) for parent in parents)
        weight = self.weight.to(self.dtype)
        if self.reordered:
            x = third + second + first
            x = x[:, 3:] @ weight[3:] + x[:, :3] @ weight[:3] - x.flip(1).mean(1, True)
        else:
            x = first + second + third
            x = x @ weight - x.mean(1, True)
        return self.function(x.tanh(), self.changed).float()


class Graph(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        chance = random.Random(seed)
        kinds = [*CHANGES, *chance.choices(list(CHANGES), k=chance.randint(2, 9))]
        chance.shuffle(kinds)
        self.kinds = kinds
        self.nodes = nn.ModuleList(Node(chance, kind) for kind in kinds)
        self.parents = [chance.choices(range(index + 1), k=3) for index in range(len(kinds))]

    def forward(self, x):
        values = [x]
        for node, parents in zip(self.nodes, self.parents, strict=True):
            values.append(node(*(values[parent] for parent in parents)))
        return sum((value - x).square().mean() for value in values[1:])


def with_other_rounding(graph, chance):
    for node in graph.nodes:
        node.dtype = chance.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64])
        node.reordered = chance.random() < 0.5
    graph.nodes[0].dtype = torch.bfloat16
    return graph


def record(path, graph):
    optimizer = torch.optim.SGD(graph.parameters(), lr=0.1)
    x = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
    with nanhunt.record(path):
        graph(x).backward()
        optimizer.step()
    return path


SEEDS = [*range(8), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(8, 100))]


@pytest.mark.parametrize("seed", SEEDS)
def test_only_a_change_is_a_difference_and_it_is_found_at_its_op(tmp_path, seed):
    chance = random.Random(-seed)
    plain = record(tmp_path / "a.h5", Graph(seed))
    rounded = record(tmp_path / "b.h5", with_other_rounding(Graph(seed), chance))
    assert run_json("diff", plain, rounded)["verdict"] == "rounding"

    for kind in CHANGES:
        graph = with_other_rounding(Graph(seed), chance)
        place = chance.choice([index for index, own in enumerate(graph.kinds) if own == kind])
        node = graph.nodes[place]
        node.changed = True
        report = run_json("diff", plain, record(tmp_path / "b.h5", graph))
        assert report["verdict"] == "different", kind
        first = report["first"]
        assert (first["kind"], first["confirmed"]) == ("graph", True), first
        for side in "ab":
            assert first[side]["scope"] == f"nodes.{place}", first
            assert first[side]["location"]["line"] == node.function.__code__.co_firstlineno
        assert first["a"]["value"] != first["b"]["value"]
