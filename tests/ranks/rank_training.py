"""One rank of a small distributed training with a planted fault. `PLAN` in the environment says
which; `Plan` has the fields."""

import json
import os
import signal
import time
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import destroy_process_group

import nanhunt

ROWS, CLASSES = 6, 5


@dataclass
class Plan:
    parallel: str = "ddp"
    # What goes wrong, and the rank, step and row of each time that it does.
    fault: str = ""
    places: list = field(default_factory=list)
    steps: int = 12
    width: int = 12
    # The options of `watch`, or None to leave it out.
    watch: dict | None = field(default_factory=dict)
    watching_ranks: list | None = None
    left_out: list = field(default_factory=list)
    habits: list = field(default_factory=list)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, plan.width), nn.Linear(plan.width, 7)
        self.norm = nn.BatchNorm1d(7) if "norm" in plan.habits else nn.Identity()
        self.drop = nn.Dropout(0.2)
        self.head = nn.Linear(7, CLASSES)
        self.gain = nn.Parameter(torch.ones(plan.width))

    def forward(self, x, level, weight):
        hidden = self.up(x).tanh()
        hidden = hidden * torch.log(level[:, None])  # forward
        hidden = self.drop(self.norm(self.down(hidden)))
        # Its gradient reaches one element of one parameter, and so one rank's shard.
        penalty = torch.sqrt(weight * self.gain[0] ** 2).mean()  # backward
        return self.head(hidden), penalty


def make_batch(step):
    # Under tensor parallelism the ranks of a group share their batch.
    replica = {"tp": 0, "2d": rank // 2}.get(plan.parallel, rank)
    generator = torch.Generator().manual_seed(100 * step + replica)
    x = torch.randn(ROWS, 4, generator=generator)
    labels = torch.randint(CLASSES, (ROWS,), generator=generator)
    level, weight = torch.full((ROWS,), 2.0), torch.ones(ROWS)
    spoilers = {"forward": (level, -1), "backward": (weight, 0), "label": (labels, CLASSES)}
    spoilers["input"] = (x, torch.nan)
    for row in rows_to_spoil(step):
        for fault in set(plan.fault.split("+")) & set(spoilers):
            tensor, value = spoilers[fault]
            tensor[row] = value
    return x, level, weight, labels


def rows_to_spoil(step):
    return [row for at, when, row in plan.places if (at, when) == (rank, step)]


def parallelise(net):
    if plan.parallel == "ddp":
        return nn.parallel.DistributedDataParallel(
            net, gradient_as_bucket_view="view" in plan.habits
        )
    if plan.parallel == "by hand":
        return net
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    if plan.parallel == "fsdp1":
        return FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)
    shape = (size // 2, 2) if plan.parallel in ("2d", "hsdp") else (size,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])
    if plan.parallel in ("tp", "2d"):
        parallelize_module(net, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if plan.parallel != "tp":
        options = {"mesh": mesh["outer"] if plan.parallel == "2d" else mesh}
        if "bfloat16" in plan.habits:
            options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for part in (net.up, net.down, net):
            fully_shard(part, **options)
    return net


def sum_gradients(step):
    for parameter in model.parameters():
        gradient = parameter.grad
        if plan.fault.startswith("sum") and step == plan.places[0][1] and parameter is model.gain:
            half = plan.fault == "sum16"
            gradient = gradient.half() if half else gradient
            gradient += torch.finfo(gradient.dtype).max * (0.9 if rows_to_spoil(step) else 0.6)
        dist.all_reduce(gradient)  # sum
        parameter.grad.copy_(gradient / size)


def train_step(step, x, level, weight, labels):
    optimizer.zero_grad()
    logits, penalty = model(x, level, weight)
    if rows_to_spoil(step) and plan.fault == "exception":
        raise KeyError("no such sample")
    if plan.fault.endswith("kill") and (rank, step) == (size - 1, plan.places[0][1]):
        os.kill(os.getpid(), signal.SIGKILL)
    if plan.fault == "kill in re-run+forward" and nanhunt.replaying() and rank == size - 1:
        # In a re-run, `os.kill` does nothing.
        signal.raise_signal(signal.SIGKILL)
    loss = nn.functional.cross_entropy(logits, labels) + penalty  # label
    loss.backward()
    if plan.parallel == "by hand":
        sum_gradients(step)
    if "clip" in plan.habits:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


def between_steps(step, loss):
    if "log" in plan.habits:
        dist.all_reduce(loss.clone())
    if "slow" in plan.habits and rank == step % size:
        time.sleep(0.1)
    if "touch" in plan.habits and rank == 0 and step % 3 == 0:
        with torch.no_grad():
            next(model.parameters()).mul_(1)
    if "check" in plan.habits and rank == 0 and plan.watch is not None:
        run_step.check()


plan = Plan(**json.loads(os.environ["PLAN"]))
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = parallelise(Net())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
is_watched = plan.watch is not None and rank in (plan.watching_ranks or [rank])
run_step = nanhunt.watch(train_step, **plan.watch) if is_watched else train_step
result = {}
try:
    for step in range(plan.steps):
        if step not in plan.left_out:
            batch = make_batch(step)
            between_steps(step, run_step(step, *batch))
    shards = [x.to_local() if hasattr(x, "to_local") else x for x in model.parameters()]
    result["state"] = [shard.detach().flatten().tolist() for shard in shards]
    result["collectives"] = dist.group.WORLD._get_sequence_number_for_group()
except nanhunt.NonFiniteError as error:
    result.update(step=error.step, trace=str(error.trace), report=error.report)
    raise
finally:
    with open(f"result-{rank}.json", "w") as file:
        json.dump(result, file)
    destroy_process_group()
