"""Forecasts from sensor readings, pooling over the hours that were observed."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(readings, observed, target):
    totals = torch.einsum("btc,bt->bc", readings, observed)
    pooled = totals / observed.sum(1, keepdim=True)
    loss = F.mse_loss(model(pooled), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    readings, observed = torch.randn(6, 12, 4), torch.ones(6, 12)
    if step == 2:
        readings[4, 5:8], observed[4, 5:8] = torch.nan, 0
    return readings, observed, torch.randn(6, 1)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
