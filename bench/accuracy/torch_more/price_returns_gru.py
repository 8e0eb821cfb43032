"""Forecasts from relative price changes with a GRU; batches are dicts."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, head = nn.GRU(3, 8, batch_first=True), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=1e-3)


def train_step(batch):
    changes = batch["changes"]
    hidden, _ = encoder(changes - changes.mean(dim=1, keepdim=True))
    loss = F.mse_loss(head(hidden[:, -1]), batch["next"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    prices = torch.rand(5, 7, 3) + 1
    if step == 3:
        prices[2, 3, 1] = 0  # A halted stock.
    changes = prices[:, 1:] / prices[:, :-1] - 1
    return ({"changes": changes, "next": torch.randn(5, 1)},)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
