"""A step whose ops are lowered only when it is written gives the trace that it otherwise would."""

import gc
import json
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_models
from helpers import by_name, faithful_replay, read_graph, replay
from nanhunt.step.recorder import CHEAP, make_recorder
from nanhunt.torch import lowering
from nanhunt.torch.capture import deferred
from test_torch_ops import CASES, EDGE_CASES, flatten, make_variables
from torch_helpers import assert_same


def recorded(step):
    recorder = make_recorder("pytorch", CHEAP)
    recorder.start()
    try:
        result = step()
    finally:
        recorder.stop()
    recorder.output("result", result)
    return recorder


def assert_same_trace(make_step, tmp_path, monkeypatch):
    texts = []
    for plan_of in (deferred.plan_of, lambda info: None):
        monkeypatch.setattr(deferred, "plan_of", plan_of)
        recorded(make_step()).write(tmp_path / "trace.json")
        texts.append(json.loads((tmp_path / "trace.json").read_text()))
    for part in texts[0].keys() - {"summary"}:
        assert texts[0][part] == texts[1][part], part


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Sequential(nn.Dropout(0.3), nn.Linear(6, 6))
        self.register_buffer("seen", torch.zeros(6))

    def forward(self, x):
        y = checkpoint(self.second, self.first(x), use_reentrant=False)
        self.seen[1:4].add_(y.detach()[0, :3])
        blank = torch.empty_like(y)
        blank[:2], blank[2:] = y[:2].t().contiguous().t(), 1
        largest, places = y.topk(2)
        bits = y.detach().view(torch.int32) & 1
        rest = y[y > 0].sum() + y[places[0] % 3].sum() + torch.cat([torch.tensor([]), bits]).sum()
        return (blank * self.seen.clone()).sum() / largest.sum().item() + rest


def awkward_step(**settings):
    torch.manual_seed(0)
    model, x = Awkward(), torch.randn(3, 4)
    optimizer = torch.optim.AdamW(model.parameters(), **settings)

    def step():
        loss = model(x)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss, model.first.weight.detach().norm()

    return step


@pytest.mark.parametrize("settings", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_writes_draws_masks_and_updates(settings, tmp_path, monkeypatch):
    assert_same_trace(lambda: awkward_step(**settings), tmp_path, monkeypatch)


@pytest.mark.parametrize("name", ["llama", pytest.param("unet", marks=pytest.mark.full)])
def test_models(name, tmp_path, monkeypatch):
    assert_same_trace(lambda: torch_models.make(name)[1], tmp_path, monkeypatch)


@pytest.mark.full
@pytest.mark.parametrize("case", EDGE_CASES + CASES)
def test_each_op_and_its_gradient(case, tmp_path, monkeypatch):
    def make_step():
        variables = make_variables()

        def step():
            results = flatten(eval(case, variables))
            for result in (x for x in results if x.requires_grad):
                result.backward(torch.ones_like(result), retain_graph=True)
            return results

        return step

    assert_same_trace(make_step, tmp_path, monkeypatch)


def test_a_step_that_is_not_written_is_not_lowered(monkeypatch):
    step, lowered, lower = torch_models.make("bert")[1], [], lowering.lower
    monkeypatch.setattr(lowering, "lower", lambda *args: lowered.append(args) or lower(*args))
    recorder = recorded(step)
    assert lowered == []
    recorder.reading()
    assert len(lowered) > 100


def test_an_op_that_turns_out_to_be_opaque_has_its_real_results(path):
    mean, drawn = torch.randn(5), []
    recorder = recorded(lambda: drawn.append(torch.normal(mean * 2, 1.0) + 1) or drawn[0])
    recorder.write(path)
    assert by_name(read_graph(path)["sites"])["aten.normal"]["kind"] == "opaque"
    assert_same(replay(path).outputs["result"], drawn[0])


def test_an_op_is_lowered_with_the_default_type_that_it_ran_with(path, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    counts = torch.arange(1, 5)
    recorder = recorded(lambda: counts / 3)
    torch.set_default_dtype(torch.float32)
    recorder.write(path)
    assert "kind" not in by_name(read_graph(path)["sites"])["aten.div"]
    assert_same(faithful_replay(path).outputs["result"], counts.double() / 3, 1e-15)


def test_a_log_lets_go_of_its_tensors_without_the_collector(request):
    request.addfinalizer(gc.enable)
    gc.disable()
    model, batch = nn.Linear(4, 2), [torch.randn(3, 4)]
    storage = weakref.ref(batch[0].untyped_storage())
    recorder = recorded(lambda: model(batch.pop() * 2).sum().backward())
    assert storage() is not None
    del recorder
    assert storage() is None
