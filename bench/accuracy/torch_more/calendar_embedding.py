"""Predicts shop sales from features and the week of the year."""

import torch
import torch.nn.functional as F
from torch import nn


class Sales(nn.Module):
    def __init__(self):
        super().__init__()
        self.season = nn.Parameter(torch.zeros(52, 6))
        self.head = nn.Linear(6, 1)

    def forward(self, features, week):
        seasonal = self.season.index_select(0, week - 1)
        return self.head(features + seasonal).squeeze(1)


torch.manual_seed(0)
model = Sales()
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)


def train_step(features, week, sales):
    loss = F.poisson_nll_loss(model(features, week), sales)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    week = torch.randint(1, 53, (8,))
    if step == 6:
        week[[0, 5]] = 53
    return torch.randn(8, 6), week, torch.randint(9, (8,)).float()


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
