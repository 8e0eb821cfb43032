"""Trains a classifier on micro-batches of eight, and updates it after every fourth."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
CLASSES, FEATURES, MICRO_BATCH, ACCUMULATE, STEPS = 5, 14, 8, 4, 400
torch.manual_seed(SEED)
centres = 0.6 * torch.randn(CLASSES, FEATURES)

model = nn.Sequential(nn.Linear(FEATURES, 40), nn.GELU(), nn.Linear(40, CLASSES))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS // ACCUMULATE)


def make_batch():
    labels = torch.randint(CLASSES, (MICRO_BATCH,))
    return centres[labels] + torch.randn(MICRO_BATCH, FEATURES), labels


def train_step(x, labels, update):
    loss = F.cross_entropy(model(x), labels)
    (loss / ACCUMULATE).backward()
    if update:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return loss


def main():
    for step in range(STEPS):
        loss = train_step(*make_batch(), update=(step + 1) % ACCUMULATE == 0)
        print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
