"""`torch.compile` under `watch` and `nanhunt record`, in whole programs."""

import json
from pathlib import Path

import pytest

from both_ways import both_ways, needs_compiled_code, run_text
from helpers import bisect, faithful_replay, first_finding, read_graph, replay, run_json
from watch_helpers import steps_in

pytestmark = needs_compiled_code

TRAINING = Path(__file__).with_name("compiled_training.py").read_text()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


FORMS = [
    *("fullgraph", "step"),
    *map(slow, ("breaks", "branch", "dynamic", "method", "layers", "function", "optimizer")),
    *map(slow, ("views", "checkpoint", "checkpointed layers", "thread")),
]


def train(folder, way, options=None, **plan):
    """Gives the folder of traces."""
    folder.mkdir(exist_ok=True)
    plan |= {"watch": options or {}} if way == "watch" else {}
    return run_text(folder, way, f"PLAN = {plan!r}\n{TRAINING}", **(options or {}))


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def assert_unharmed(folder, replays=faithful_replay, **plan):
    train(folder / "plain", None, **plan)
    plain = result_in(folder / "plain")
    assert plain["graphs"] > 0
    for way in ("watch", "record"):
        traces = train(folder / way, way, {"keep_every": 2}, **plan)
        assert result_in(folder / way) == plain
        assert steps_in(traces) == [(0, None), (2, None), (4, None)]
        kept = traces / "step-000004.h5"
        outputs = replays(kept).outputs
        assert outputs["loss"] == pytest.approx(plain["losses"][4], rel=1e-5)
        graph = read_graph(kept)
        assert graph["regions"] and not any(region.get("redrawn") for region in graph["regions"])
        batch = [entry["name"] for entry in graph["inputs"] if entry["role"] == "batch"]
        assert batch == ["ids", "weight"]
        names = {output["name"].replace("_orig_mod.", "") for output in graph["outputs"]}
        assert {"grad.head.bias", "new.head.bias.exp_avg", "new.blocks.1.norm.bias"} <= names


def assert_found(traces, cause, marker):
    finding = first_finding(traces)
    assert (finding["step"], finding["cause"], finding["samples"]) == (3, cause, [2])
    assert finding["location"]["code"].endswith(f"# {marker}")
    assert (finding.get("origin") or {}).get("kind") != "compiler"


@pytest.mark.parametrize("form", FORMS)
def test_a_healthy_run_is_compiled_alike_and_keeps_its_bits(tmp_path, form):
    assert_unharmed(tmp_path, form=form)


@both_ways
@pytest.mark.parametrize("form", FORMS)
def test_a_fault_that_eager_has_too_is_found_as_itself(tmp_path, way, form):
    traces = train(tmp_path, way, form=form, fault="row")
    assert_found(traces, "divide-by-zero", "row")


@both_ways
@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
def test_other_backends_give_the_same_finding(tmp_path, way, backend):
    traces = train(tmp_path, way, form="module", backend=backend, fault="row")
    assert_found(traces, "divide-by-zero", "row")


@pytest.mark.full
@pytest.mark.parametrize("form", ["module", "step"])
def test_a_healthy_run_keeps_its_bits_under_inductor(tmp_path, form):
    assert_unharmed(tmp_path, form=form, backend="inductor")


@pytest.mark.full
def test_compiled_autograd_is_one_opaque_op(tmp_path):
    assert_unharmed(tmp_path, replay, form="autograd")
    traces = train(tmp_path, "record", form="autograd", fault="row")
    assert_found(traces, "divide-by-zero", "row")
    assert run_json("replay", traces)["opaque_ops"] == [{"name": "compiled code", "count": 1}]


def test_code_that_was_compiled_before_the_watch_is_found(tmp_path):
    traces = train(tmp_path, "watch", form="module", fault="row", watch_from=2)
    assert_found(traces, "divide-by-zero", "row")
    assert [region["name"] for region in read_graph(bisect(traces)["trace"])["regions"]] == [
        "Net.forward"
    ]


@both_ways
@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_an_index_that_compiled_code_refuses_is_traced_to_its_row(tmp_path, way, backend):
    traces = train(tmp_path, way, form="module", backend=backend, fault="index")
    assert_found(traces, "index-out-of-range", "index")


@both_ways
def test_a_fault_in_a_compiled_update_names_its_parameter(tmp_path, way):
    finding = first_finding(train(tmp_path, way, form="optimizer", fault="update"))
    assert (finding["step"], finding["phase"]) == (0, "optimizer")
    assert (finding["cause"], finding["op"]["scope"]) == ("divide-by-zero", "embed.weight")


MISCOMPILED = """
import torch, nanhunt
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

def miscompile(graph, inputs):
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sigmoid.default):
        node.target = torch.ops.aten.{op}.default
    graph.recompile()
    return make_boxed_func(graph)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sigmoid())
compiled = torch.compile(model, backend=aot_autograd(fw_compiler=miscompile))

@nanhunt.watch(diagnosis_seconds=0)
def step(x):
    {body}

result = step(torch.randn(8, 4))
print(result)
"""


@both_ways
@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("sqrt", "compiled(x).sum().backward()"),
        ("sqrt", "with torch.no_grad(): return compiled(x)"),
        slow("sqrt", "F.binary_cross_entropy(compiled(x), torch.ones(8, 4)).backward()"),
        slow("sqrt", "torch.distributions.Bernoulli(compiled(x)).entropy().sum().backward()"),
        slow("tanh", "compiled(x).log().sum().backward()"),
    ],
    ids=["loss", "inference", "op refuses", "library refuses", "born after it"],
)
def test_a_run_that_fails_only_when_compiled_is_never_healthy(tmp_path, way, op, body):
    finding = first_finding(run_text(tmp_path, way, MISCOMPILED.format(op=op, body=body)))
    assert (finding["cause"], finding["origin"]["kind"]) == ("kernel-mismatch", "compiler")
