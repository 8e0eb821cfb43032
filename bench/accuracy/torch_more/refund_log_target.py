"""Predicts what a customer spends, on a log scale."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(9, 16), nn.SiLU(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(features, spent):
    target = torch.log1p(spent)
    loss = F.huber_loss(model(features).squeeze(1), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    spent = torch.rand(12) * 200
    if step == 6:
        spent[3], spent[9] = -35.0, -1.0  # Refunds.
    return torch.randn(12, 9), spent


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
