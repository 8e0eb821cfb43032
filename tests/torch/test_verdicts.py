"""The habits of real programs get the same verdict under `watch` and under `nanhunt record`.

Each script runs in a fork of one process that has imported PyTorch, which saves seconds.
"""

import json
import multiprocessing
import textwrap

import pytest
import torch

from helpers import bisect
from record_runner import run_script

# A batch is bad at step 4: `price` has a 0, of which the log is -Inf, and the root has no slope.
SCRIPT = """
import math, sys, threading, torch, nanhunt
from concurrent.futures import ThreadPoolExecutor
from torch import nn, optim
torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = {optimizer}
bad_loss = lambda x, price: (model(x) - price.log()).square().mean()
bad_slope = lambda x, price: (model(x).square() * price).sqrt().mean()
good_loss = lambda x: model(x).square().mean()
def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
{set_up}

@nanhunt.watch
def step(number, x, price):
    open("calls", "a").write(".")
{step}

def loop():
    for number in range(9):
        x, price = torch.randn(6, 4), torch.ones(6, 1)
        price[2] = number != 4
{call}
try:
{main}
finally:
    torch.save(model.state_dict(), "final.pt")
"""
PARTS = {
    "optimizer": "optim.Adam(model.parameters())",
    "set_up": "",
    "call": "step(number, x, price)",
    "main": "loop()",
}
BY_HAND = """
    model.zero_grad()
    bad_slope(x, price).backward()
    if {}:
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    torch.save(model.state_dict(), "last.pt")
"""
IN_THREAD = "thread = threading.Thread(target=loop); thread.start(); thread.join()"

FAILED = {
    "raises on its loss": {
        "step": """
            loss = bad_loss(x, price)
            assert loss < 1e6, "too large"
            update(loss)
        """
    },
    "caller breaks on the loss": {
        "step": """
            loss = bad_loss(x, price)
            if torch.isfinite(loss):
                update(loss)
            return loss.item()
        """,
        "call": "if not math.isfinite(step(number, x, price)): break",
    },
    "breaks, then loads other weights": {
        "step": """
            loss = (model(x) * 0 + model.bias.abs() + 1 - 2 * (1 - price)).log().mean()
            if loss.isnan():
                return True
            update(loss)
        """,
        "call": "if step(number, x, price): break",
        "main": "loop(); model.bias.data.fill_(9)",
    },
    "only logs its bad loss": {
        "step": """
            loss = bad_loss(x, price)
            if not torch.isfinite(loss):
                print(x.min().item())
            update(loss)
        """
    },
    "bad loss with finite gradients": {"step": "update(good_loss(x) - price.log().sum())"},
    "bad loss whose gradients are all zero": {
        "step": """
            active = (model(x).abs() + 1).mul(price.min()).relu()
            update(active.sum() / active.count_nonzero())
        """
    },
    "swallows exceptions": {
        "step": """
            try:
                update(bad_slope(x, price))
            except Exception:
                pass
        """
    },
    "update by hand": {"optimizer": "None", "step": BY_HAND.format("True")},
    "backward outside": {
        "step": "return bad_slope(x, price)",
        "call": "update(step(number, x, price))",
    },
    "buffer that the model reads": {
        "set_up": "model.register_buffer('level', torch.zeros(()))",
        "step": """
            model.level.lerp_((price / price).mean(), 0.1)
            update(good_loss(x))
        """,
    },
    "buffer that is written after the update": {
        "set_up": "model.register_buffer('level', torch.zeros(()))",
        "step": """
            update(good_loss(x + model.level))
            model.level.copy_((price / price).mean() * number)
        """,
        "call": "step(number, x, price); torch.save({'weight': model.level}, 'level.pt')",
    },
    "unknown optimizer": {
        "set_up": """
            class Normalised(optim.SGD):
                def step(self):
                    model.weight.data -= 0.01 * model.weight.grad / model.weight.grad.norm()
            optimizer = Normalised(model.parameters())
        """,
        "step": "update(good_loss(x) * price[2, 0])",
    },
    "distribution refuses NaN": {
        "step": """
            scaled = x * price / price
            update(torch.distributions.Categorical(logits=model(scaled)).entropy().sum())
        """
    },
    "in a thread": {"step": "update(bad_slope(x, price))", "main": IN_THREAD},
    "each step in a pool": {
        "set_up": "pool = ThreadPoolExecutor(1)",
        "step": "update(bad_slope(x, price))",
        "call": "pool.submit(step, number, x, price).result()",
    },
    "never trains, and keeps the result": {
        "set_up": "results = []",
        "optimizer": "None",
        "step": "return model(x) * price / price",
        "call": "results.append(step(number, x, price))",
    },
}
WARNED = {
    "returns early": {
        "step": """
            loss = bad_loss(x, price)
            if not torch.isfinite(loss):
                return
            update(loss)
        """
    },
    "clears in place": {
        "step": """
            bad_slope(x, price).backward()
            if all(parameter.grad.isfinite().all() for parameter in model.parameters()):
                optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        """
    },
    "clears, and steps all the same": {
        "step": """
            loss = bad_loss(x, price)
            loss.backward()
            if not torch.isfinite(loss):
                optimizer.zero_grad()
            optimizer.step()
            optimizer.zero_grad()
        """
    },
    "zeroes the gradients by hand, and steps": {
        "step": """
            loss = bad_loss(x, price)
            loss.backward()
            if not torch.isfinite(loss):
                for parameter in model.parameters():
                    parameter.grad.data.zero_()
            optimizer.step()
            optimizer.zero_grad()
        """
    },
    "a scaler skips a bad loss, which is printed": {
        "set_up": "scaler = torch.amp.GradScaler('cpu', init_scale=4.0)",
        "step": """
            optimizer.zero_grad()
            scaler.scale(loss := bad_loss(x, price)).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()
        """,
        "call": "print(step(number, x, price).item())",
    },
    "skips by hand": {
        "optimizer": "None",
        "step": BY_HAND.format("model.weight.grad.isfinite().all()"),
    },
    "catches a bad label": {
        "step": "update(nn.functional.cross_entropy(model(x), (1 - price[:, 0]).long()))",
        "call": """
            try:
                step(number, x, price)
            except IndexError:
                continue
        """,
    },
    "raises, and starts again with a new optimizer": {
        "step": """
            loss = bad_loss(x, price)
            if not loss.isfinite():
                raise FloatingPointError
            update(loss)
        """,
        "call": """
            try:
                step(number, x, price)
            except FloatingPointError:
                globals()["optimizer"] = optim.Adam(model.parameters())
        """,
    },
    "prints a metric": {"step": "update(good_loss(x)); print((price / price).mean().item())"},
}
CLEAN = {
    "buffer that is only written": {
        "set_up": "model.register_buffer('last', torch.zeros(()))",
        "step": "model.last.copy_((price / price).mean()); update(good_loss(x))",
    },
    "minimum that the step resets": {
        "set_up": "model.register_buffer('least', torch.zeros(()))",
        "step": """
            update(loss := good_loss(x))
            model.least.copy_(torch.minimum(model.least, loss.detach()))
            if number % 4 == 0:
                model.least.fill_(math.inf)
        """,
    },
    "scrubs its gradients": {
        "step": """
            optimizer.zero_grad()
            bad_slope(x, price).backward()
            for parameter in model.parameters():
                parameter.grad.nan_to_num_(0.1)
            optimizer.step()
        """
    },
    "returns a copy of missing labels": {
        "step": "update(good_loss(x)); return price.double()",
        "call": "step(number, x, price.masked_fill(price == 0, math.nan))",
    },
    "never trains, and returns a mask": {
        "optimizer": "None",
        "step": "return model(x).masked_fill(x[:, :1] > 0, -math.inf)",
        "call": "print(step(number, x, price))",
    },
}
INDENTS = {"step": 4, "call": 8, "main": 4}


@pytest.fixture(params=["watch", "record"])
def run(request, tmp_path, monkeypatch):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nanhunt.torch"])
    traces = tmp_path / "nanhunt-traces"
    settings = {"path": str(traces), "run": "r", "started": 1, "log": str(traces / "run-r.jsonl")}

    def run(parts):
        texts = {
            name: textwrap.indent(textwrap.dedent(text).strip(), " " * INDENTS.get(name, 0))
            for name, text in (PARTS | parts).items()
        }
        (tmp_path / "train.py").write_text(SCRIPT.format(**texts))
        given = json.dumps(settings) if request.param == "record" else None
        process = context.Process(target=run_script, args=(tmp_path, given))
        process.start()
        process.join(300)
        for path in tmp_path.glob("*.pt"):
            assert torch.load(path)["weight"].isfinite().all()
        return (
            bisect(traces),
            len((tmp_path / "calls").read_text()),
            (tmp_path / "output").read_text(),
        )

    return run


@pytest.mark.parametrize("name", FAILED)
def test_failure(name, run):
    report, _, output = run(FAILED[name])
    found = [(finding["step"], finding["handled"]) for finding in report["findings"][:1]]
    assert found == [(4, False)], (report, output)
    assert report["findings"][0]["cause"] not in ("unknown", "nonfinite-state", "nonfinite-input")


@pytest.mark.parametrize("name", WARNED)
def test_warning(name, run):
    report, calls, output = run(WARNED[name])
    told = [*report["warnings"], *report["findings"]]
    assert [(x["step"], x.get("handled", True)) for x in told] == [(4, True)], (report, output)
    assert (calls, output.count("nanhunt: ")) == (9, 1), output
    assert "unknown" not in [finding["cause"] for finding in report["findings"]]


@pytest.mark.parametrize("name", CLEAN)
def test_clean(name, run):
    report, calls, output = run(CLEAN[name])
    assert (report["verdict"], report["warnings"], calls) == ("clean", [], 9), (report, output)
    assert "nanhunt" not in output
