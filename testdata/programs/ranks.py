"""For `torchrun` with three ranks. In step 2, rank 1 takes the log of a negative row 3."""

import contextlib

import torch
import torch.distributed as dist

import nanhunt


def main(path):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    pair = dist.new_group([0, 2])

    @nanhunt.watch(path=path, keep_tensors="origin")
    def update(x):
        loss = (model(x).log() ** 2).mean()
        if dist.get_rank() != 1:
            dist.all_reduce(x.sum(), group=pair)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    with contextlib.suppress(nanhunt.NonFiniteError):
        for step in range(4):
            batch = torch.rand(4, 3) + 1
            if (step, dist.get_rank()) == (2, 1):
                batch[3] = -1
            update(batch)
    dist.destroy_process_group()
