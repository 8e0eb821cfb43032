"""Aligns sequences by dynamic time warping, on a table that starts at Inf."""

import math

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(first, second):
    cost = (model(first)[:, :, None] - second[:, None]).square().sum(-1)
    far = torch.full((len(cost),), math.inf)
    above = [torch.zeros(len(cost))] + [far] * 4
    for i in range(4):
        row = [far]
        for j in range(4):
            options = torch.stack([above[j], above[j + 1], row[j]])
            row.append(cost[:, i, j] - torch.logsumexp(-options, dim=0))
        above = row
    loss = above[-1].mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    return torch.randn(3, 4, 2), torch.randn(3, 4, 2)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
