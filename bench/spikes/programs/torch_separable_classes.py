"""Trains a classifier on classes that barely overlap, so that its loss falls close to 0."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
CLASSES, FEATURES, BATCH, STEPS = 4, 16, 16, 400
torch.manual_seed(SEED)
centres = 1.5 * torch.randn(CLASSES, FEATURES)

model = nn.Sequential(
    nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, CLASSES)
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)


def make_batch():
    labels = torch.randint(CLASSES, (BATCH,))
    return centres[labels] + 0.7 * torch.randn(BATCH, FEATURES), labels


def train_step(x, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    return loss


def main():
    for step in range(STEPS):
        loss = train_step(*make_batch())
        print(f"step {step} loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
