"""Metric learning that averages over the triplets that violate the margin."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(6, 6)
nn.init.eye_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train_step(anchor, positive, negative):
    a, p, n = model(anchor), model(positive), model(negative)
    violation = F.relu(F.pairwise_distance(a, p) - F.pairwise_distance(a, n) + 0.2)
    loss = violation.sum() / torch.count_nonzero(violation)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    anchor, noise = torch.randn(8, 6), torch.randn(8, 6)
    positive = anchor + (0.01 if step == 4 else 2.0) * noise
    return anchor, positive, torch.randn(8, 6)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
