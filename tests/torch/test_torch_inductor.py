"""What only the real compiler shows: its own faults, its random numbers and its wider types."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nanhunt
from both_ways import both_ways, needs_compiled_code, run_text
from helpers import bisect, faithful_replay, first_finding, marked_line, read_graph

pytestmark = needs_compiled_code

POOLING = """
import torch, nanhunt
from torch import nn
torch.manual_seed(0)

class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.mix, self.head = nn.Linear(3, 16), nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, points):
        features = self.lift(points)
        features = (features + self.mix(features)) / 3
        return self.head({pooled})

model = Pooling()
compiled = torch.compile(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

@nanhunt.watch(diagnosis_seconds=0)
def step(points):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = compiled(points).float().square().mean()
    loss.backward()
    optimizer.step()

step(torch.randn(8, 20, 3))
"""


@both_ways
@pytest.mark.parametrize(
    "pooled",
    [
        "features.amax(1)",
        pytest.param("nn.functional.dropout(features.amax(1), 0.1)", marks=pytest.mark.full),
    ],
)
def test_a_step_that_fails_only_when_compiled_is_the_compilers(tmp_path, way, pooled):
    # The backward pass compares the unrounded features with their rounded maximum.
    traces = run_text(tmp_path, way, textwrap.dedent(POOLING).format(pooled=pooled))
    finding = first_finding(traces)
    assert (finding["cause"], finding["origin"]["kind"]) == ("kernel-mismatch", "compiler")
    assert finding["phase"] == "backward"
    assert "amax" in finding["location"]["code"]
    (region,) = read_graph(bisect(traces)["trace"])["regions"]
    assert (region["name"], region["compiler"]) == ("Pooling.forward", "inductor")
    assert not region.get("redrawn")
    bad = {result["name"] for result in region["results"] if result["recorded"]["nan"]}
    assert "grad._orig_mod.lift.weight" in bad
    assert bad.isdisjoint(("result.0", "grad._orig_mod.head.weight"))


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "trace.h5"
    torch.compiler.reset()


def test_the_trace_has_inductors_random_numbers(path):
    @torch.compile
    def draw(x):
        dropped = F.dropout(x.T, 0.3) + F.dropout(x.T)
        return dropped, torch.rand(70, 1000), torch.randn_like(x), torch.empty(9).normal_()

    with nanhunt.record(path) as trace:
        drawn = draw(torch.ones(5, 7))
        trace.output("drawn", drawn)
    outputs = faithful_replay(path).outputs
    for at, expected in enumerate(drawn):
        torch.testing.assert_close(torch.from_numpy(outputs[f"drawn.{at}"]), expected)
    assert not read_graph(path)["regions"][0].get("redrawn")


@pytest.mark.full
def test_a_fault_that_hangs_on_the_dropout_mask_is_not_the_compilers(path):
    @torch.compile
    def normalise(x):
        kept = F.dropout(x, 0.5)
        return kept / kept.sum(1, keepdim=True)  # rows

    torch.manual_seed(0)
    x = torch.ones(16, 3)
    with nanhunt.record(path) as trace:
        y = normalise(x)
        trace.input("x", x)
        trace.output("y", y)
    finding = first_finding(path)
    assert finding["cause"] != "kernel-mismatch"
    assert finding["location"]["line"] == marked_line("rows")
    assert finding["samples"] == y.isnan().any(1).nonzero().flatten().tolist()


@pytest.mark.full
def test_draws_that_cannot_be_repeated_are_marked(path):
    # ATen's draw comes first in the graph, but after Inductor has taken its seeds.
    draw = torch.compile(lambda x: F.dropout(x[torch.randperm(8)], 0.5))
    with nanhunt.record(path) as trace:
        trace.output("y", draw(torch.ones(8)))
    assert read_graph(path)["regions"][0]["redrawn"]


@pytest.mark.full
def test_an_overflow_that_only_eager_has_is_not_the_runs_fault(path):
    weight = nn.Parameter(torch.full((4,), 300.0, dtype=torch.float16))
    size = torch.compile(lambda x: (x * x / x).sum())
    assert size.__wrapped__(weight).isinf()
    with nanhunt.record(path):
        size(weight).backward()
    assert bisect(path)["verdict"] == "clean"
    with nanhunt.record(path):
        (size(weight).float() - 1200).log().backward()  # log
    assert first_finding(path)["location"]["line"] == marked_line("log")
