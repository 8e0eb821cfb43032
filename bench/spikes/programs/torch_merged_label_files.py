"""Trains a classifier with Adam on features and labels that are read from separate shards."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
CLASSES, FEATURES, BATCH, STEPS = 10, 24, 64, 260
torch.manual_seed(SEED)
centres = 0.8 * torch.randn(CLASSES, FEATURES)

model = nn.Sequential(nn.Linear(FEATURES, 48), nn.LayerNorm(48), nn.ReLU(), nn.Linear(48, CLASSES))
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)


def make_batch(step):
    labels = torch.randint(CLASSES, (BATCH,))
    x = centres[labels] + torch.randn(BATCH, FEATURES)
    if step == 190:
        labels = labels[torch.randperm(BATCH)]
    return x, labels


def train_step(x, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), labels, label_smoothing=0.05)
    loss.backward()
    optimizer.step()
    return loss


def main():
    for step in range(STEPS):
        loss = train_step(*make_batch(step))
        print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
