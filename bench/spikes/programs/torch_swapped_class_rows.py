"""Trains a convolutional classifier of waves; a few rows of one batch have a wrong label."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
CLASSES, LENGTH, BATCH, BAD_STEP = 6, 32, 48, 137
BAD_ROWS = [5, 6, 30, 41]
torch.manual_seed(SEED)
model = nn.Sequential(
    nn.Conv1d(1, 12, 7),
    nn.BatchNorm1d(12),
    nn.ReLU(),
    nn.Conv1d(12, 12, 7, stride=2),
    nn.ReLU(),
    nn.AdaptiveAvgPool1d(1),
    nn.Flatten(),
    nn.Linear(12, CLASSES),
)
optimizer = torch.optim.NAdam(model.parameters(), lr=0.006)


def make_batch(step):
    labels = torch.randint(CLASSES, (BATCH,))
    angle = (labels[:, None] + 1) * 0.45 * torch.arange(LENGTH) + 6.3 * torch.rand(BATCH, 1)
    waves = angle.sin() + 0.4 * torch.randn(BATCH, LENGTH)
    if step == BAD_STEP:
        labels[BAD_ROWS] = (labels[BAD_ROWS] + 3) % CLASSES
    return {"waves": waves[:, None], "labels": labels}


def train_step(batch):
    loss = F.cross_entropy(model(batch["waves"]), batch["labels"])
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def main():
    for step in range(180):
        print(f"step {step} loss {train_step(make_batch(step)):.5f}")


if __name__ == "__main__":
    main()
