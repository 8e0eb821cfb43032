"""Records each kind of collective on one rank, once healthy and once with a NaN from rank 1."""

import os

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import nanhunt

dist.init_process_group("gloo")
rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
pair = dist.new_group([1, 2])


def in_place(collective, *args, **options):
    def run(x):
        work = collective(x, *args, **options)
        if work is not None:
            work.wait()
        return x

    return run


def into(rows, collective):
    def run(x):
        result = torch.empty(rows, 2)
        collective(result, x)
        return result

    return run


def gather_into_list(x):
    parts = list(torch.empty(size, *x.shape))
    dist.all_gather(parts, x)
    return torch.cat(parts)


def pass_round(x):
    result = torch.empty_like(x)
    works = dist.isend(x, (rank + 1) % size), dist.irecv(result, (rank - 1) % size)
    for work in works:
        work.wait()
    return result


def sum_twice(x):
    """Rank 0 gets rank 1's part only by way of rank 2."""
    if rank > 0:
        dist.all_reduce(x, group=pair)
    dist.broadcast(x, 2)
    return x


COLLECTIVES = {
    "sum": in_place(dist.all_reduce),
    "async": in_place(dist.all_reduce, async_op=True),
    "half": lambda x: in_place(dist.all_reduce)(x.half()).float(),
    "part": lambda x: (dist.all_reduce(x[:3]), x)[1],
    "product": in_place(dist.all_reduce, dist.ReduceOp.PRODUCT),
    "broadcast": in_place(dist.broadcast, 1),
    "gather": into(6 * size, dist.all_gather_into_tensor),
    "gather-list": gather_into_list,
    "scatter": into(6 // size, dist.reduce_scatter_tensor),
    "all-to-all": into(6, dist.all_to_all_single),
    "round": pass_round,
    "two-groups": sum_twice,
    "functional-mean": lambda x: functional.all_reduce(x, "avg", world),
    "functional-gather": lambda x: functional.all_gather_tensor(x, 0, world),
    "functional-scatter": lambda x: functional.reduce_scatter_tensor(x, "sum", 0, world),
}

for name, collective in COLLECTIVES.items():
    for kind in ("healthy", "bad"):
        batch = torch.rand(6, 2, generator=torch.Generator().manual_seed(rank)) + 1
        if kind == "bad" and rank == 1:
            batch[1] = -1
        os.makedirs(f"{kind}/{name}", exist_ok=True)
        with nanhunt.record(f"{kind}/{name}/{rank}.h5") as trace:
            result = collective(batch.sqrt()) * 2  # birth
            trace.input("batch", batch)
            trace.output("result", result)
        np.save(f"{kind}/{name}/{rank}.npy", result.numpy())
dist.destroy_process_group()
