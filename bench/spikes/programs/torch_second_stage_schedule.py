"""Trains a classifier with momentum SGD in two stages, and makes a new schedule for the second."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
torch.manual_seed(SEED)
CLASSES, FEATURES, BATCH = 6, 20, 64
centres = 0.7 * torch.randn(CLASSES, FEATURES)

model = nn.Sequential(
    nn.Linear(FEATURES, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, CLASSES)
)
optimizer = torch.optim.SGD(model.parameters(), lr=2.0, momentum=0.9)


def make_batch():
    labels = torch.randint(CLASSES, (BATCH,))
    return centres[labels] + torch.randn(BATCH, FEATURES), labels


def train_step(x, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), labels, label_smoothing=0.1)
    loss.backward()
    optimizer.step()
    return loss


def main():
    stages = [
        (range(150), lambda step: 0.02 * min(1.0, (step + 1) / 20)),
        (range(150, 200), lambda step: 0.98**step),
    ]
    for steps, factor in stages:
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        for step in steps:
            loss = train_step(*make_batch())
            schedule.step()
            print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
