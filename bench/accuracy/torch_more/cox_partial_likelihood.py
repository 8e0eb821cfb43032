"""A Cox survival model, on patients sorted by falling survival time."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(5, 1, bias=False)
nn.init.constant_(model.weight, 0.2)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)


def train_step(markers, died):
    risk = model(markers).flatten()
    at_risk = risk.exp().cumsum(0)
    loss = (at_risk.log() - risk)[died].mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    markers = torch.randn(10, 5)
    if step == 4:
        markers[6, 2] = 900  # In other units than the rest.
    return markers, torch.ones(10, dtype=torch.bool)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
