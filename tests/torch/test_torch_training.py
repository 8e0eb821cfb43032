"""The habits of real training loops: optimizers, mixed precision, checkpoints, custom gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import nanhunt
from helpers import (
    bisect,
    by_name,
    faithful_replay,
    first_finding,
    marked_line,
    read_graph,
    read_summary,
    sites_named,
)
from torch_helpers import assert_same, assert_step_matches


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


@pytest.fixture
def x():
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(1))


OPTIMIZERS = [
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    (optim.AdamW, {"maximize": True}),
    (optim.Adagrad, {"lr_decay": 0.1}),
]
VARIANTS = [
    *((kind, {**options, "fused": True}) for kind, options in OPTIMIZERS),
    *((kind, {**options, "foreach": each}) for kind, options in OPTIMIZERS for each in (0, 1)),
    *((kind, {"foreach": True}) for kind in (optim.RMSprop, optim.NAdam, optim.Adamax)),
]


@pytest.mark.parametrize(("kind", "options"), VARIANTS)
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_optimizer(kind, options, earlier_steps, model, x, path):
    optimizer = kind(model.parameters(), lr=0.1, **options)

    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        seen = model[0].weight.grad.clone()
        optimizer.step()
        return seen

    for _ in range(earlier_steps):
        step()
    with nanhunt.record(path):
        seen = step()
        optimizer.zero_grad()
    outputs = faithful_replay(path).outputs
    assert_same(outputs["grad.0.weight"], seen)
    for name, parameter in model.named_parameters():
        assert_same(outputs[f"new.{name}"], parameter)
        for key, state in optimizer.state[parameter].items():
            assert_same(outputs[f"new.{name}.{key}"], state)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_fault_in_the_optimizer_names_its_parameter(options, model, x, path):
    optimizer = optim.Adam(model.parameters(), eps=0, **options)
    x[:, 2] = 0
    with nanhunt.record(path):
        model(x).sum().backward()
        optimizer.step()
    finding = first_finding(path)
    assert (finding["phase"], finding["op"]["scope"]) == ("optimizer", "0.weight")


def test_closure_is_no_part_of_the_optimizer(model, x, path):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    losses = []

    def closure():
        losses.append(model(x).square().mean())
        losses[-1].backward()

    with nanhunt.record(path):
        optimizer.step(closure)
    assert_step_matches(faithful_replay(path).outputs, model, losses[0])
    assert {site["phase"] for site in sites_named(path, "aten.addmm")} == {"forward"}
    assert {site["phase"] for site in sites_named(path, "aten.add_")} == {"optimizer"}


def test_gradients_accumulated_earlier_are_inputs(model, x, path):
    model(x).sum().backward()
    with nanhunt.record(path):
        loss = model(x * 2).sum()
        loss.backward()
    assert by_name(read_graph(path)["inputs"])["grad.0.weight"]["role"] == "gradient"
    assert_step_matches(faithful_replay(path).outputs, model, loss)


def test_bad_gradient_survives_a_later_healthy_pass(model, x, path):
    with nanhunt.record(path):
        (model(x) * 0).sqrt().sum().backward()
        model.zero_grad()
        model(x).sum().backward()
    assert read_summary(path)["symptom"] == {"kind": "gradient", "name": "grad.0.weight"}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("scale", "skipped"), [(4.0, False), (2.0**40, True)])
def test_grad_scaler(scale, skipped, fused, model, x, path):
    optimizer = optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    with nanhunt.record(path):
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    report, outputs = faithful_replay(path)
    assert report["verdict"] == "clean"
    assert_same(outputs["loss"], loss, 1e-3)
    assert_same(outputs["new.0.weight"], model[0].weight, 1e-3)
    assert outputs["new.scaler.scale"] == scaler.get_scale()
    assert by_name(read_graph(path)["outputs"])["grad.0.weight"].get("excused", False) == skipped


@pytest.mark.parametrize("tested", [False, True])
def test_only_a_finiteness_test_excuses_a_gradient(tested, model, x, path):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with nanhunt.record(path):
        (model.half()(x.half()).sum() * 1e9).backward()
        if tested and all(p.grad.isfinite().all() for p in model.parameters()):
            optimizer.step()
    assert (read_summary(path)["symptom"] is None) == tested
    assert bisect(path)["verdict"] == ("clean" if tested else "found")


def log_norm(model):
    print(model[0].weight.grad.norm().item())


def is_usable(model):
    return math.isfinite(model[0].weight.grad.norm().item())


@pytest.mark.parametrize("reader", [log_norm, is_usable])
def test_reading_a_gradient_excuses_nothing_without_a_loss_scale(reader, model, x, path):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with nanhunt.record(path):
        (model(x) * 0).sqrt().sum().backward()
        if reader(model):
            optimizer.step()
    assert read_summary(path)["symptom"] == {"kind": "gradient", "name": "grad.0.weight"}


def test_a_test_that_discards_nothing_excuses_nothing(model, x, path):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with nanhunt.record(path):
        (model(x) * 0).sqrt().sum().backward()
        assert math.isnan(model[0].weight.grad.norm().item())
        optimizer.step()
    assert read_summary(path)["symptom"]["kind"] == "gradient"


def test_autocast(model, x, path):
    with nanhunt.record(path):
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(x), torch.tensor([0, 1, 2, 0, 1]))
        loss.backward()
    assert_step_matches(faithful_replay(path).outputs, model, loss, 1e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(reentrant, model, x, path):
    def block(hidden):
        return model[2](F.dropout(hidden).abs().sqrt())  # checkpointed

    with nanhunt.record(path):
        checkpoint(block, model[0](x), use_reentrant=reentrant).sum().backward()
    faithful_replay(path)
    assert {site.get("gradient") for site in sites_named(path, "aten.sqrt")} == {None, "recompute"}
    finding = first_finding(path)
    assert finding["phase"] == "backward"
    assert finding["location"]["line"] == marked_line("checkpointed")


class BadSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 2 * (x * x).div(x)  # hand-written gradient


def test_custom_function_is_blamed_on_its_own_line(model, x, path):
    with nanhunt.record(path):
        BadSquare.apply(model(x) * 0).sum().backward()
    assert [site["gradient"] for site in sites_named(path, "aten.div")] == ["custom"]
    assert first_finding(path)["location"]["line"] == marked_line("hand-written gradient")


def test_double_backward(model, x, path):
    x.requires_grad_()
    with nanhunt.record(path):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        loss = (slope.norm(dim=1) - 1).square().mean()
        loss.backward()
    assert_step_matches(faithful_replay(path).outputs, model, loss)


def test_second_derivative_is_blamed_on_the_forward_line(path):
    weight = nn.Parameter(torch.tensor([0.0, 1.0]))
    with nanhunt.record(path):
        energy = weight**1.5  # smooth only once
        (force,) = torch.autograd.grad(energy.sum(), weight, create_graph=True)
        force.sum().backward()
    assert read_summary(path)["symptom"]["name"] == "grad.weight"
    assert first_finding(path)["location"]["line"] == marked_line("smooth only once")


def test_fan_in_is_marked_as_accumulation(model, x, path):
    with nanhunt.record(path):
        hidden = model(x)
        (hidden.exp() * hidden.sin()).sum().backward()
    assert [site["gradient"] for site in sites_named(path, "aten.add")] == ["accumulate"]


def test_two_models_get_their_variables_names(x, path):
    actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
    with nanhunt.record(path):
        (actor(x) * critic(x)).sum().backward()
    assert {"grad.actor.weight", "grad.critic.weight"} <= set(by_name(read_graph(path)["outputs"]))


def test_unread_state_is_checked_but_may_be_infinite(x, path):
    model = nn.ModuleDict({"used": nn.Linear(4, 2), "spare": nn.Linear(4, 2)})
    model.register_buffer("best", torch.tensor(math.inf))
    with nanhunt.record(path):
        model["used"](x).sum().backward()
    assert read_summary(path)["symptom"] is None
    model["spare"].bias.data[0] = math.nan
    with nanhunt.record(path):
        model["used"](x).sum().backward()
    assert read_summary(path)["symptom"] == {"kind": "state", "name": "new.spare.bias"}


def test_rows_of_a_dataset_are_stored_without_it(model, path):
    data, labels = torch.randn(100_000, 4), torch.zeros(100_000, dtype=torch.long)
    labels[70], rows = 3, torch.tensor([9, 500, 70, 4])
    with pytest.raises(IndexError), nanhunt.record(path):
        F.cross_entropy(model(data[rows]), labels[rows]).backward()
    assert path.stat().st_size < 100_000
    assert first_finding(path)["samples"] == [2]


def test_batch_is_found_without_a_module(path):
    logits = torch.zeros(3, 2, 4, requires_grad=True)
    labels, lengths = torch.tensor([[1, 2, 3], [1, 1, 2]]), torch.tensor([3, 3])
    with nanhunt.record(path):
        F.ctc_loss(logits.log_softmax(2), labels, lengths, lengths).backward()
    assert first_finding(path)["samples"] == [1]


def test_a_test_that_only_logs_excuses_nothing(model, x, path):
    with nanhunt.record(path):
        (model(x) * 0).sqrt().sum().backward()
        print(model[0].weight.grad.isnan().any().item())
    assert read_summary(path)["symptom"]["kind"] == "gradient"
