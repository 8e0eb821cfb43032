"""Trains a classifier on overlapping classes in batches of six, with a warm-up and a step decay."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

SEED = 0
torch.manual_seed(SEED)
CLASSES, FEATURES, BATCH = 5, 12, 6
centres = 0.5 * torch.randn(CLASSES, FEATURES)

model = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, CLASSES))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
schedule = lr_scheduler.ChainedScheduler(
    [
        lr_scheduler.LinearLR(optimizer, start_factor=0.001, total_iters=30),
        lr_scheduler.MultiStepLR(optimizer, milestones=[160, 240], gamma=0.1),
    ]
)


def make_batch():
    labels = torch.randint(CLASSES, (BATCH,))
    return centres[labels] + torch.randn(BATCH, FEATURES), labels


def train_step(x, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    schedule.step()
    return loss


def main():
    for step in range(300):
        loss = train_step(*make_batch())
        print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
