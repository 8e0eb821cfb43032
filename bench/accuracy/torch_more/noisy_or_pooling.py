"""Multiple-instance learning: a bag is positive if any of its items is."""

import torch
import torch.nn.functional as F
from torch import nn


class NoisyOr(torch.autograd.Function):
    @staticmethod
    def forward(ctx, chances):
        misses = 1 - chances
        none = misses.prod(dim=1, keepdim=True)
        ctx.save_for_backward(misses, none)
        return 1 - none

    @staticmethod
    def backward(ctx, grad):
        misses, none = ctx.saved_tensors
        others = none / misses
        return grad * others


torch.manual_seed(0)
scorer = nn.Linear(5, 1)
nn.init.constant_(scorer.weight, 0.3)
optimizer = torch.optim.SGD(scorer.parameters(), lr=0.05)


def train_step(bags, positive):
    chances = scorer(bags).squeeze(2).sigmoid()
    loss = F.mse_loss(NoisyOr.apply(chances), positive)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    bags = torch.randn(6, 4, 5)
    if step == 4:
        bags[2, 1] = 20  # An item so clear that its sigmoid is exactly 1.
    return bags, torch.randint(2, (6, 1)).float()


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
