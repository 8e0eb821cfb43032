"""Regresses on intervals, of which some are open at one end."""

import math

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(features, low, high):
    guess = model(features).squeeze(1)
    chance = torch.sigmoid(high - guess) - torch.sigmoid(low - guess)
    loss = -chance.log().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    low = torch.randn(9)
    high = low + 1
    low[::3], high[1::3] = -math.inf, math.inf
    return torch.randn(9, 5), low, high


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
