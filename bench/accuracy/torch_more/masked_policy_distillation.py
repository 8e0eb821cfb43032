"""Distils a teacher's policy into a student, with illegal moves masked in both."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 5))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def train_step(board, teacher_logits, legal):
    barrier = torch.zeros(legal.shape).masked_fill(~legal, float("-inf"))
    student = F.log_softmax(model(board) + barrier, dim=1)
    teacher = F.log_softmax(teacher_logits + barrier, dim=1)
    loss = F.kl_div(student, teacher, log_target=True, reduction="batchmean")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    legal = torch.ones(6, 5, dtype=torch.bool)
    if step == 4:
        legal[0, 2] = legal[5, 1] = False
    return torch.randn(6, 6), torch.randn(6, 5), legal


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
