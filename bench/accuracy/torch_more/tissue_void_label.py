"""Segments tissue tiles into four classes, with label smoothing."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.Conv2d(8, 4, 1))
criterion = nn.CrossEntropyLoss(weight=torch.tensor([0.5, 1, 1, 2]), label_smoothing=0.1)
optimizer = torch.optim.NAdam(model.parameters())


def train_step(tiles, classes):
    logits = model(tiles)
    loss = criterion(logits, classes.long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    classes = torch.randint(4, (5, 6, 6), dtype=torch.uint8)
    if step == 3:
        classes[1, :, -1] = 255  # The edge of the slide.
    return torch.rand(5, 3, 6, 6), classes


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
