"""Trains a classifier whose second stage sets dropout to the share that it meant to keep."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
BATCH, SECOND_STAGE = 64, 130
LATE_DROPOUT = 0.9
torch.manual_seed(SEED)
centres = torch.randn(8, 16)
dropout = nn.Dropout(0.05)
model = nn.Sequential(nn.Linear(16, 48), nn.ReLU(), dropout, nn.Linear(48, 8))
optimizer = torch.optim.Adam(model.parameters(), lr=0.004)


def make_batch():
    labels = torch.randint(8, (BATCH,))
    return centres[labels] + 1.2 * torch.randn(BATCH, 16), labels


def train_step(points, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(points), labels, label_smoothing=0.05)
    loss.backward()
    optimizer.step()
    return loss


def main():
    for step in range(180):
        if step == SECOND_STAGE:
            dropout.p = LATE_DROPOUT
        print(f"step {step} loss {train_step(*make_batch()).item():.5f}")


if __name__ == "__main__":
    main()
