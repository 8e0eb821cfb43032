"""Fits the damping of a cubic oscillator by unrolling Euler steps."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
damping = nn.ParameterDict({"rate": nn.Parameter(torch.tensor(0.5))})
optimizer = torch.optim.Adam(damping.parameters(), lr=1e-2)


def train_step(start, end):
    state = start
    for _ in range(12):
        pull = state**3
        state = state - 0.1 * damping["rate"] * pull
    loss = F.l1_loss(state, end)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    start = torch.randn(7, 2)
    if step == 5:
        start[3, 0] = 12.0
    return start, start / (1 + start**2).sqrt()


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
