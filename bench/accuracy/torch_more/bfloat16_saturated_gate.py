"""Predicts clicks under bfloat16 autocast, with a hand-written cross entropy."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(6, 1)
nn.init.constant_(model.weight, 0.25)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


def train_step(features, negatives):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        clicked = model(features).sigmoid()
        mistaken = model(negatives).sigmoid()
        miss = 1 - mistaken
        loss = -clicked.log().mean()
        loss = loss - miss.log().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    negatives = torch.randn(8, 6)
    if step == 4:
        negatives[6] = 5.5
    return torch.randn(8, 6), negatives


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
