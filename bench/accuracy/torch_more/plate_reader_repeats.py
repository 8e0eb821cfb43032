"""Reads number plates with CTC; the targets come as one flat list."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Conv1d(6, 11, 2, stride=2)
criterion = nn.CTCLoss(blank=10)
optimizer = torch.optim.Adadelta(model.parameters())


def train_step(columns, digits):
    log_p = model(columns).permute(2, 0, 1).log_softmax(2)
    frames, rows, _ = log_p.shape
    loss = criterion(log_p, digits.flatten(), [frames] * rows, [digits.shape[1]] * rows)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    digits = torch.rand(4, 10).argsort(1)[:, :5]
    if step == 5:
        digits[2] = torch.tensor([7, 7, 7, 1, 2])
    return torch.randn(4, 6, 12), digits


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
