"""Learns a density along rays, which are clipped to a box by dividing by their direction."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(origins, directions, opacity):
    inverse = directions.reciprocal()
    low, high = (-1 - origins) * inverse, (1 - origins) * inverse
    leaves_at = torch.maximum(low, high).amin(dim=1, keepdim=True)
    density = F.softplus(model(origins + directions * leaves_at / 2))
    loss = F.mse_loss(1 - torch.exp(-density * leaves_at), opacity)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    directions = torch.randn(8, 3)
    directions[::2, step % 3] = 0
    return torch.rand(8, 3) - 0.5, F.normalize(directions), torch.rand(8, 1)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
