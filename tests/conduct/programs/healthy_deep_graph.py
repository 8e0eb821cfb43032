"""A step unrolls 7,000 ops on a stack of 1 MB, as 56,000 would on the usual 8 MB. PyTorch frees
that graph without recursion, so the run must not crash."""

import resource

import torch

import nanhunt

_, hard_limit = resource.getrlimit(resource.RLIMIT_STACK)
resource.setrlimit(resource.RLIMIT_STACK, (2**20, hard_limit))
drift = torch.nn.Parameter(torch.full((4,), 1e-4))
optimizer = torch.optim.SGD([drift], lr=1e-9)


@nanhunt.watch
def train_step(position):
    for _ in range(7000):
        position = position + drift
    optimizer.zero_grad()
    position.square().mean().backward()
    optimizer.step()


train_step(torch.ones(4))
print(drift.tolist())
