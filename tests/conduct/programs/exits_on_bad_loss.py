"""The step exits by itself on a bad loss, before any backward pass. That is a failure, and it
gets its trace."""

import math
import sys

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


@nanhunt.watch
def train_step(x, price):
    loss = (model(x) - torch.log(price)).square().mean()
    if not math.isfinite(loss.item()):
        sys.exit("the loss is not finite, stopping")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


for step in range(30):
    price = torch.rand(8, 1) + 1
    if step == 17:
        price[2] = 0
    train_step(torch.randn(8, 4), price)
