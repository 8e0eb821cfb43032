"""Few-shot learning that solves a least-squares head for each task."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
gains = nn.ParameterList([torch.ones(3)])
optimizer = torch.optim.Adam(gains.parameters(), lr=1e-2)


def train_step(support, answers, query, truth):
    features = torch.tanh(support * gains[0])
    normal = features.mT @ features
    head = torch.linalg.solve(normal, features.mT @ answers)
    loss = F.mse_loss(torch.tanh(query * gains[0]) @ head, truth)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    support = torch.randn(4, 10, 3)
    if step == 3:
        support[2, :, 1] = 0  # One sensor was off during this task.
    return support, torch.randn(4, 10, 1), torch.randn(4, 5, 3), torch.randn(4, 5, 1)


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
