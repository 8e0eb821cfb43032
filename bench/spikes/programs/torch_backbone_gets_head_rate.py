"""Fine-tunes with two parameter groups; a manual decay writes the head's rate to both."""

import torch
import torch.nn.functional as F
from torch import nn

SEED = 0
BATCH, DECAY_AT = 96, 140
DECAYED_RATES = [0.04, 0.04]
torch.manual_seed(SEED)
tags = torch.randn(24, 8)
backbone = nn.Sequential(nn.Linear(24, 96), nn.GELU(), nn.Linear(96, 96), nn.GELU())
head = nn.Linear(96, 8)
optimizer = torch.optim.RMSprop(
    [
        {"params": head.parameters(), "lr": 0.05},
        {"params": backbone.parameters(), "lr": 0.0005},
    ]
)


def make_batch():
    features = torch.randn(BATCH, 24)
    return features, (features @ tags + torch.randn(BATCH, 8) > 0).float()


def train_step(features, labels):
    loss = F.binary_cross_entropy_with_logits(head(backbone(features)), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def main():
    for step in range(190):
        if step == DECAY_AT:
            for group, rate in zip(optimizer.param_groups, DECAYED_RATES, strict=True):
                group["lr"] = rate
        print(f"step {step} loss {train_step(*make_batch()).item():.5f}")


if __name__ == "__main__":
    main()
