"""Factorises a rating matrix with momentum SGD, whose rate warms up too far."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"users": nn.Embedding(6, 4), "films": nn.Embedding(6, 4)})
optimizer = torch.optim.SGD(model.parameters(), lr=2.0, momentum=0.9)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=20)


def train_step(users, films, ratings):
    predicted = (model["users"](users) * model["films"](films)).sum(1)
    loss = F.mse_loss(predicted, ratings)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    return loss.detach()


def make_batch(step):
    users, films = torch.cartesian_prod(torch.arange(6), torch.arange(6)).T
    return users, films, (1 + users * films % 5).float()


def main():
    for step in range(60):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
