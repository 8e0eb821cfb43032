"""`spikes=True` and `record --spikes` write the very step, and change no bit of the run."""

import textwrap

import pytest
import torch

import nanhunt
from both_ways import run_text
from helpers import read_summary, replay

STEP = 44
PROGRAM = """
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, {width}), nn.BatchNorm1d({width}), nn.Dropout(0.1))
model.append(nn.Linear({width}, 1))
losses = []

def batches():
    for step in range(48):
        x = torch.randn(16, 4)
        y = x.sum(1, keepdim=True)
        y[3] += 300 * (step == {step})
        yield x, y

def loss_of(x, y):
    return (model(x) - y).square().mean()

{code}

import nanhunt
train_step = nanhunt.watch(train_step, spikes=True) if {watched} else train_step
stream = batches()
for step in range(48):
    print(float(train_step({arguments})))
print(losses, torch.rand(1), [x.double().sum().item() for x in model.state_dict().values()])
"""
PLAIN = """
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
def train_step(x, y):
    optimizer.zero_grad()
    loss = loss_of(x, y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    losses.append(loss.item())
    return loss.detach()
"""
STEPS = {
    "plain": PLAIN,
    "by hand": """
        def train_step(x, y):
            loss = loss_of(x, y)
            loss.backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 1e-3 * parameter.grad
                    parameter.grad = None
            return loss.detach()
    """,
    "running values": """
        import collections, io, numpy as np
        optimizer = torch.optim.Adam(model.parameters())
        mean, recent = np.zeros(1), collections.deque([0.0], maxlen=20)
        totals, everything = np.zeros(5000), collections.deque()
        seen, log = collections.Counter(range(300)), io.StringIO()
        window = dict.fromkeys(range(-300, 0))
        def train_step(x, y):
            optimizer.zero_grad()
            loss = loss_of(x, y - 0.1 * float(mean[0] + np.mean(recent)))
            loss.backward()
            optimizer.step()
            mean[:] = 0.9 * mean + 0.1 * y.mean().item()
            recent.append(y.mean().item())
            totals[:] += 1
            everything.append(1)
            seen[299] += 1
            window[window.popitem()[0] + 1] = None
            losses.append(max(window))
            print("step", file=log)
            losses.append((totals.sum(), len(everything), seen.total(), log.tell()))
            return loss.detach()
    """,
    "counters of a class and in a slot": """
        optimizer = torch.optim.Adam(model.parameters())
        class Count:
            __slots__ = ("steps",)
            samples = 0
        count = Count()
        count.steps = 0
        def train_step(x, y):
            optimizer.zero_grad()
            loss = loss_of(x, y + 1e-3 * count.steps + 1e-4 * Count.samples)
            loss.backward()
            optimizer.step()
            count.steps += 1
            Count.samples += len(x)
            return loss.detach()
    """,
    "scaler": """
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu")
        def train_step(x, y):
            optimizer.zero_grad()
            loss = loss_of(x, y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()
    """,
    "two optimizers": """
        first = torch.optim.SGD(model[0].parameters(), lr=1e-3, momentum=0.9)
        rest = torch.optim.Adam(model[1:].parameters())
        def train_step(x, y):
            model.zero_grad()
            loss = loss_of(x, y)
            loss.backward()
            first.step()
            rest.step()
            return loss.detach()
    """,
}


def run(folder, way, code, arguments="*next(stream)", width=8):
    """Gives what the program prints, and apart from it what nanhunt says."""
    folder = folder / way
    folder.mkdir()
    fields = {"code": textwrap.dedent(code), "arguments": arguments, "width": width, "step": STEP}
    run_text(folder, way, PROGRAM.format(watched=way == "watch", **fields), spikes=True)
    lines = (folder / "output").read_text().splitlines()
    assert "tensor(" in lines[-1], lines
    said = [line for line in lines if line.startswith("nanhunt: ")]
    return [line for line in lines if line not in said], said


def assert_holds_the_step(folder, printed):
    (trace,) = folder.glob("nanhunt-traces/*.h5")
    summary = read_summary(trace)
    assert (summary["step"], summary["symptom"]) == (STEP, {"kind": "spike", "name": "loss"})
    assert summary["spike"]["value"] == pytest.approx(float(printed[STEP]))
    outputs = replay(trace).outputs
    assert any(name.startswith("new.") and name.endswith("0.weight") for name in outputs), outputs
    return outputs


@pytest.mark.parametrize("name", STEPS)
def test_the_step_is_written_and_the_run_is_unchanged(tmp_path, name):
    plain, _ = run(tmp_path, "plain", STEPS[name])
    for way in ("watch", "record"):
        printed, said = run(tmp_path, way, STEPS[name])
        assert printed == plain
        assert len(said) == 1 and f"step {STEP} is a spike" in said[0]
        outputs = assert_holds_the_step(tmp_path / way, printed)
        assert outputs["loss"] == pytest.approx(float(printed[STEP]), rel=1e-5)


def test_record_follows_an_update_that_it_otherwise_leaves_out(tmp_path):
    printed, _ = run(tmp_path, "record", PLAIN, width=1 << 17)
    assert_holds_the_step(tmp_path / "record", printed)


# What is made before the step, the step's first line, and the stream that it uses.
STREAMS = {
    "next": ("", "x, y = next(stream)", "generator"),
    "in a tuple": ("pair = batches(), 0", "x, y = next(pair[0])", "generator"),
    "a loop": ("", "for _, (x, y) in zip([0], stream): pass", "generator"),
    "a loop over one in a list": (
        "sources = [batches()]",
        "for _, (x, y) in zip([0], sources[0]): pass",
        "generator",
    ),
    "sent to in a named tuple": (
        "import collections; pair = collections.namedtuple('Pair', 'a b')((batches(),), 0)",
        "x, y = pair.a[0].send(None)",
        "generator",
    ),
    "a default": (
        "def take(source=batches()): return source.send(None)",
        "x, y = take()",
        "generator",
    ),
    "a keyword's default": (
        "def take(*, source=batches()): return source.send(None)",
        "x, y = take()",
        "generator",
    ),
    "a partial": (
        "import functools, itertools; take = functools.partial(itertools.islice, batches())",
        "((x, y),) = take(1)",
        "generator",
    ),
    "a bound method": ("take = batches().__next__", "x, y = take()", "generator"),
    "a class's attribute": (
        "class Data: source = batches()",
        "x, y = Data.source.send(None)",
        "generator",
    ),
    "a slot": (
        "import dataclasses\n@dataclasses.dataclass(frozen=True, slots=True)\n"
        "class Data: source: object\ndata = Data(batches())",
        "x, y = data.source.send(None)",
        "generator",
    ),
    "a library's closure": (
        "take = torch.no_grad()(batches().send)",
        "x, y = take(None)",
        "generator",
    ),
    "a queue in a library's object": (
        "import queue; from filelock import FileLock; owner = FileLock('unused')\n"
        "owner.queues = [queue.Queue()]; owner.queues[0].queue.extend(batches())",
        "x, y = owner.queues[0].get(timeout=5)",
        "Queue",
    ),
    "an argument": ("", "for _, (x, y) in zip([0], given): pass", "generator"),
    "a queue": (
        "import queue; ready = queue.Queue(); ready.queue.extend(batches())",
        "x, y = ready.get(timeout=5)",
        "Queue",
    ),
    "a database": (
        "import sqlite3; db = sqlite3.connect(':memory:'); db.execute('create table t (x)')\n"
        "data = list(batches())",
        "x, y = data[db.execute('insert into t values (0)').lastrowid - 1]",
        "Connection",
    ),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_step_that_uses_a_stream_is_not_run_again(tmp_path, name):
    before, first_line, kind = STREAMS[name]
    code = before + PLAIN.replace("(x, y):\n", f"(given):\n    {first_line}\n", 1)
    plain, _ = run(tmp_path, "plain", code, arguments="stream")
    printed, said = run(tmp_path, "watch", code, arguments="stream")
    assert printed == plain
    assert f"would use its {kind} twice" in said[0]
    assert not list(tmp_path.glob("watch/nanhunt-traces/*.h5"))


def test_what_the_step_takes_from_a_list_is_put_back(tmp_path):
    step = PLAIN.replace("(x, y):\n", "():\n    x, y = waiting.pop(0)\n", 1)
    code = "waiting = list(batches())" + step
    plain, _ = run(tmp_path, "plain", code, arguments="")
    printed, said = run(tmp_path, "watch", code, arguments="")
    assert printed == plain
    assert f"step {STEP} is a spike" in said[0]


def test_a_sweep_over_models_has_no_spike(tmp_path):
    code = """
        optimizer = torch.optim.Adam(model.parameters())
        def train_step(step):
            global model, optimizer
            if step == 40:
                model = nn.Linear(4, 1)
                nn.init.constant_(model.bias, 30)
                optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
            optimizer.zero_grad()
            loss = loss_of(torch.randn(16, 4), 0)
            loss.backward()
            optimizer.step()
            return loss.detach()
    """
    for way in ("watch", "record"):
        printed, said = run(tmp_path, way, code, arguments="step")
        assert float(printed[40]) > 100 * float(printed[39])
        assert said == []


def test_a_trained_parameter_can_still_be_swapped(tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=0.5)

    @nanhunt.watch(path=tmp_path, spikes=True)
    def train_step():
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    train_step()
    torch.utils.swap_tensors(weight, torch.nn.Parameter(torch.zeros(2)))
    train_step()
    assert weight.tolist() == [-0.5, -0.5]
