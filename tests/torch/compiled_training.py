"""A training that uses `torch.compile` in one of several forms. `PLAN` is set above this text."""

import functools
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import nanhunt

plan = globals()["PLAN"]
form, fault = plan["form"], plan.get("fault")
torch.manual_seed(0)
compiled_runs = []


def counting(graph, inputs):
    """`aot_eager`, which also counts how often its code runs."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def compiler(part, _):
        return make_boxed_func(lambda *args: compiled_runs.append(1) or part(*args))

    return aot_autograd(fw_compiler=compiler)(graph, inputs)


backend = plan.get("backend", counting)
compile_ = functools.partial(torch.compile, backend=backend)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(8, 8), nn.Dropout(0.25)
        # PyTorch cannot compile a checkpoint that updates statistics.
        self.norm = nn.LayerNorm(8) if form == "checkpoint" else nn.BatchNorm1d(8)

    def __call__(self, *args):
        # As in transformers. Dynamo then has guards on the methods of `nn.Module`.
        return super().__call__(*args)

    def forward(self, x):
        return x + self.drop(self.norm(self.linear(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 4)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, ids, weight):
        x = self.embed(ids)  # index
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if "checkpoint" in form else block(x)
        if form == "breaks":
            torch._dynamo.graph_break()
            x.mul_(2)
        elif form == "branch" and x.sum() > 1e6:
            x = -x
        self.features = x.detach()
        y = self.head(x) / weight  # row
        return y.T.chunk(2) if form == "views" else y.T.contiguous().unbind()[:2]


net = model = Net()
optimizer = torch.optim.Adam(net.parameters(), lr=0.01, eps=0 if fault == "update" else 1e-8)
update = optimizer.step


def loss_of(ids, weight):
    first, second = model(ids, weight)
    return F.mse_loss(first, second)


def step(ids, weight):
    loss = loss_of(ids, weight)
    loss.backward()
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    update()
    optimizer.zero_grad()
    return loss


if form == "method":
    net.compile(backend=backend)
elif form in ("layers", "checkpointed layers"):
    for layer in net.blocks:
        layer.compile(backend=backend)
elif form == "function":
    loss_of = compile_(loss_of, fullgraph=True)
elif form == "step":
    step = compile_(step)
elif form == "autograd":
    torch._dynamo.config.compiled_autograd = True
    step = compile_(step)
elif form == "thread":
    pool, compiled = ThreadPoolExecutor(1), compile_(net)

    def model(*args):
        return pool.submit(compiled, *args).result()

elif form == "optimizer":
    update = compile_(lambda: optimizer.step())
else:
    model = compile_(net, fullgraph=form == "fullgraph", dynamic=form == "dynamic" or None)

losses, train = [], step
for number in range(5):
    if number == plan.get("watch_from", 0) and "watch" in plan:
        train = nanhunt.watch(step, first_step=number, diagnosis_seconds=0, **plan["watch"])
    rows = 6 + number * (form == "dynamic")
    ids, weight = torch.randint(10, (rows,)), torch.ones(rows, 1)
    if number == 3:
        weight[2], ids[2] = fault != "row", 10 if fault == "index" else ids[2]
    losses.append(train(ids, weight).item())

state = b"".join(x.numpy().tobytes() for x in (*net.state_dict().values(), torch.get_rng_state()))
result = {
    "losses": losses,
    "state": hashlib.sha256(state).hexdigest(),
    "graphs": counters["stats"]["unique_graphs"],
    "compiled runs": len(compiled_runs),
}
Path("result.json").write_text(json.dumps(result))
