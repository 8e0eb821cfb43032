"""One rank of a small language model's training, written as real scripts are.

`PLAN` gives the parallelism, the script's habits, and the rank, step and row of a zero variance.
With `spike` the variance is only small, and with `watch` null the step is not watched.
"""

import contextlib
import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import nanhunt

plan = json.loads(os.environ["PLAN"])
parallel, habits, (bad_rank, bad_step, bad_row) = plan["parallel"], plan["habits"], plan["place"]
ROWS, LENGTH, WIDTH, WORDS, STEPS = 4, 6, 12, 24, bad_step + 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        if parallel != "tp":
            future = torch.full((LENGTH, LENGTH), -torch.inf).triu(1)
            x = x + (x @ x.transpose(1, 2) / WIDTH + future).softmax(-1) @ x
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        # With one row, it leaves most ranks an empty shard.
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, tokens, spread):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if "checkpoint" in habits else block(x)
        error = self.head(x).float().mean((1, 2)) - 1
        return (error.square() / spread).mean()  # fault


def parallelise(model):
    if parallel == "ddp":
        options = {
            name: True for name in ("static_graph", "find_unused_parameters") if name in habits
        }
        if "compile" not in habits:
            # Many buckets, which the compiler refuses.
            options["bucket_cap_mb"] = 0.001
        model = nn.parallel.DistributedDataParallel(model, **options)
        if "compress" in habits:
            model.register_comm_hook(None, fp16_compress_hook)
        return model
    mesh = init_device_mesh("cpu", (size,))
    if parallel == "fsdp":
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
        return model
    layers = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(model, mesh, layers)


def make_loader():
    count = ROWS * STEPS * size
    data = TensorDataset(torch.randint(WORDS, (count, LENGTH)), torch.ones(count))
    sampler = DistributedSampler(data, rank=0 if parallel == "tp" else rank, seed=1)
    if rank == bad_rank:
        data.tensors[1][list(sampler)[bad_step * ROWS + bad_row]] = 1e-5 * plan.get("spike", 0)
    return DataLoader(data, ROWS, sampler=sampler)


def train_step(tokens, spread):
    optimizer.zero_grad(set_to_none="zeros" not in habits)
    parts = 2 if "accumulate" in habits else 1
    for part, batch in enumerate(zip(tokens.chunk(parts), spread.chunk(parts), strict=True)):
        is_last = part == parts - 1
        if parallel == "fsdp":
            model.set_requires_gradient_sync(is_last)
        with contextlib.nullcontext() if is_last or parallel != "ddp" else model.no_sync():
            with torch.autocast("cpu", torch.bfloat16, enabled="scaler" in habits):
                loss = forward(*batch)
            scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / size


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = parallelise(Model())
forward = torch.compile(model, backend="aot_eager") if "compile" in habits else model
kernels = {name: True for name in ("foreach", "fused") if name in habits}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **kernels)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.9)
scaler = torch.amp.GradScaler("cpu", enabled="scaler" in habits)
options = plan.get("watch", {})
watched_step = train_step if options is None else nanhunt.watch(train_step, **options)
for tokens, spread in make_loader():
    watched_step(tokens, spread)
    if "validate" in habits:
        with torch.no_grad():
            model(tokens, torch.ones(ROWS))
shards = [x.to_local() if hasattr(x, "to_local") else x for x in model.parameters()]
with open(f"result-{rank}.json", "w") as file:
    json.dump([shard.detach().flatten().tolist() for shard in shards], file)
