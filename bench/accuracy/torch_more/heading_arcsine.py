"""Refines unit directions, with a loss on their angle of elevation."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(features, direction, elevation):
    stretched = direction * model(features).exp()
    unit = stretched / stretched.norm(dim=1, keepdim=True)
    predicted = torch.arcsin(unit[:, 2])
    loss = F.mse_loss(predicted, elevation)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    direction = F.normalize(torch.randn(6, 3))
    if step == 5:
        direction[4] = torch.tensor([0.0, 0.0, 1.0])  # Straight up.
    return torch.randn(6, 5), direction, torch.rand(6) - 0.5


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
