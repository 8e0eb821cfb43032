"""The ops that stand in a trace for a graph of `torch.compile`."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention.flex_attention import flex_attention

import nanhunt
from both_ways import needs_compiled_code
from helpers import faithful_replay, first_finding, marked_line, read_graph, relative_error, replay
from nanhunt.step.recorder import CHEAP, make_recorder
from nanhunt.torch import internals

pytestmark = needs_compiled_code


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    yield tmp_path / "trace.h5"
    torch.compiler.reset()


def compile_(code):
    return torch.compile(code, backend="aot_eager", fullgraph=True)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.abs().sqrt()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient / x  # rule


@torch.library.custom_op("nanhunt_tests::doubled", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def doubled(x):
    y = x.detach().clone()
    double_(y)
    return (x * y,)


def view_beside_a_write(x):
    y = x.exp()
    x[0] = y[1]
    return y.T, y.detach()


GRAPHS = {
    "argument returned": lambda x: (x, x.T, x.exp()),
    "argument overwritten": lambda x: (x.mul_(2).sin(),),
    "part overwritten": lambda x: (x[1].add_(1).cos(),),
    "views of one result": lambda x: (y := x.exp(), y.T, *y.chunk(2)),
    "view beside a write": view_beside_a_write,
    "broadcast": lambda x: (x.sum(0).expand(5, -1), x.sum()),
    "unused result": lambda x: (x.sin(), x.cos().detach(), x.argmax()),
    "no gradient": lambda x: (x.floor(), x * 2),
    "empty": lambda x: (x[:0] * 2, x + 1),
    "function": lambda x: (Root.apply(x),),
    "vmap": lambda x: (torch.vmap(torch.dot)(x, x),),
    "attention": lambda x: (F.scaled_dot_product_attention(*[x[None, None]] * 3),),
    "custom op": doubled,
    "cond": lambda x: (torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),),
}


@pytest.mark.parametrize("options", [None, CHEAP], ids=["counted", "cheap"])
@pytest.mark.parametrize("name", GRAPHS)
def test_the_replay_gives_what_the_compiled_code_gave(path, name, options):
    weight, graph = nn.Parameter(torch.rand(4, 3) + 0.5), compile_(GRAPHS[name])
    before, recorder = weight.detach().clone(), make_recorder("pytorch", options)
    recorder.start()
    results = graph(x := weight * 2)
    loss = sum(y.square().sum() for y in (*results, x))
    loss.backward()
    recorder.stop()
    recorder.write(path)
    outputs = (replay if name in ("custom op", "cond") else faithful_replay)(path).outputs
    expected = {"loss": loss.detach().numpy(), "grad.weight": weight.grad.numpy()}
    assert relative_error(outputs, expected) < 1e-5
    assert torch.equal(weight, before)
    assert len(read_graph(path)["regions"]) == 1


def test_a_node_keeps_its_line_its_columns_and_its_module(path):
    class Head(nn.Module):
        def forward(self, x):
            return 1 + torch.where(x > 0, torch.sqrt(x), 0.0)  # where

    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(Head()))
    x = torch.randn(8, 3)
    with nanhunt.record(path):
        compile_(lambda x: model(x).sum())(x).backward()
    finding = first_finding(path)
    assert (finding["cause"], finding["op"]["scope"]) == ("unsafe-where", "1.0")
    assert finding["location"]["line"] == marked_line("where")
    if sys.version_info >= (3, 11) and internals.names.release >= (2, 16):
        assert "torch.sqrt(torch.where(x > 0, x, 1.0))" in finding["fix"]["patch"]


def test_a_rule_by_hand_is_blamed_at_its_line(path):
    weight = nn.Parameter(torch.zeros(3))
    with nanhunt.record(path):
        compile_(lambda x: Root.apply(x))(weight).sum().backward()
    assert first_finding(path)["location"]["line"] == marked_line("rule")


def test_a_graph_may_be_differentiated_twice(path):
    weight = nn.Parameter(torch.rand(3))
    with nanhunt.record(path):
        y = compile_(lambda x: x.exp())(weight)
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
    outputs = faithful_replay(path).outputs
    torch.testing.assert_close(torch.from_numpy(outputs["grad.weight"]), weight.grad)


def test_a_backward_pass_whose_forward_was_not_recorded_is_opaque(path):
    weight = nn.Parameter(torch.zeros(3))
    loss = compile_(lambda x: x.sqrt().sum())(weight)
    with nanhunt.record(path):
        loss.backward()
    assert replay(path).report["opaque_ops"] == [{"name": "compiled code", "count": 1}]
    assert first_finding(path)["phase"] == "backward"


def test_flex_attention_is_recorded(path):
    x = torch.rand(1, 1, 4, 16)
    with nanhunt.record(path) as trace:
        y = compile_(lambda x: flex_attention(x, x, x, lambda score, *_: score * 2) + 1)(x)
        trace.output("y", y)
    torch.testing.assert_close(torch.from_numpy(replay(path).outputs["y"]), y)


def test_the_log_keeps_no_result_alive():
    weight, recorder = nn.Parameter(torch.rand(3)), make_recorder("pytorch", CHEAP)
    graph = compile_(lambda x: x * 2)
    recorder.start()
    y = graph(weight)
    y.sum().backward()
    storages = [StorageWeakRef(x.untyped_storage()) for x in (y, weight.grad)]
    y = weight.grad = None
    recorder.stop()
    assert all(storage.expired() for storage in storages)


def test_modules_are_as_before_when_compiled_code_raises(path):
    before = dict(vars(nn.Module))
    with pytest.raises(IndexError), nanhunt.record(path):
        compile_(nn.Embedding(2, 2))(torch.tensor([5]))
    assert dict(vars(nn.Module)).keys() >= before.keys()
    assert all(vars(nn.Module)[name] is before[name] for name in ("_call_impl", "__setattr__"))
    assert first_finding(path)["cause"] == "index-out-of-range"


def test_a_module_that_runs_eagerly_in_compiled_code_is_seen(path):
    model, x = nn.ModuleDict({"cell": nn.GRU(2, 2)}), torch.ones(5, 3, 2)
    x[1, 2] = torch.nan
    run = torch.compiler.disable(model["cell"].forward)
    model["cell"].forward = lambda x: run(x)
    with nanhunt.record(path):
        torch.compile(lambda x: model["cell"](x)[0].sum(), backend="aot_eager")(x).backward()
    assert first_finding(path)["samples"] == [2]
    assert "cell" in {site.get("scope") for site in read_graph(path)["sites"]}


def test_the_compiler_is_given_the_same_graph(path):
    """The recorder has kernels of its own for these ops."""
    graphs = []

    def keep(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return make_boxed_func(graph)

    def run(ids, x):
        torch.compiler.reset()
        code = torch.compile(
            lambda: (x[:1] @ x.mT) + F.one_hot(ids, 4) + torch.linalg.svdvals(x).sum(),
            backend=aot_autograd(fw_compiler=keep),
            dynamic=True,
        )
        code().sum().backward()

    given = torch.arange(4), torch.rand(2, 4, 3, requires_grad=True)
    with nanhunt.record(path):
        run(*given)
    run(*given)
    assert graphs[:2] == graphs[2:]


def test_what_is_kept_from_the_compiler_stays_so_in_a_rerun(path):
    class Model(nn.Linear):
        def forward(self, x):
            y = apart(x + 0)
            return F.linear(y, self.weight).log()

    def double(x):
        return x * 2

    apart, model = torch.compiler.disable(lambda x: double(x)), Model(2, 2)
    compiled = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @nanhunt.watch(path=path, diagnosis_seconds=0)
    def step(x):
        compiled(x).sum().backward()
        optimizer.step()

    compile_(double)(torch.zeros(3, 2))
    with pytest.raises(nanhunt.NonFiniteError):
        step(torch.zeros(3, 2))
    assert [region["name"] for region in read_graph(path)["regions"]] == ["Model.forward"] * 2
