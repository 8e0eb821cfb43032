"""Fits the cut-off of a windowed sinc kernel to measured responses."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class SincKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.cutoff = nn.Parameter(torch.tensor(0.4))

    def forward(self, offsets):
        phase = math.pi * self.cutoff * offsets
        kernel = phase.sin() / phase
        return kernel.masked_fill(offsets == 0, 1.0)


torch.manual_seed(0)
model = SincKernel()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def train_step(offsets, response):
    loss = F.smooth_l1_loss(model(offsets), response)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    shift = torch.rand(5, 1) * 0.8 + 0.1
    if step == 3:
        shift[[1, 4]] = 0  # These pixels lie exactly on the grid.
    offsets = torch.arange(-3.0, 4.0) + shift
    return offsets, torch.sinc(0.5 * offsets)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
