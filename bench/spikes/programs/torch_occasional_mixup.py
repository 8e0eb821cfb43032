"""Trains a classifier under a one-cycle schedule, with mixup on one batch in five."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
CLASSES, BATCH, STEPS = 10, 32, 400
torch.manual_seed(SEED)
centres = torch.randn(CLASSES, 20)
model = nn.Sequential(nn.Linear(20, 64), nn.BatchNorm1d(64), nn.SiLU(), nn.Linear(64, CLASSES))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS)


def make_batch():
    labels = torch.randint(CLASSES, (BATCH,))
    points = centres[labels] + torch.randn(BATCH, 20)
    targets = F.one_hot(labels, CLASSES).float()
    if torch.rand(()) < 0.2:
        share = torch.distributions.Beta(0.4, 0.4).sample()
        points, targets = (torch.lerp(x, x.flip(0), share) for x in (points, targets))
    return points, targets


def train_step(points, targets):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(points), targets)
    loss.backward()
    optimizer.step()
    schedule.step()
    return loss


def main():
    for step in range(STEPS):
        print(f"step {step} loss {train_step(*make_batch()).item():.5f}")


if __name__ == "__main__":
    main()
