"""The step first writes a log and rotates its checkpoints, and step 320 then fails. It runs again
at most once, and leaves the files as one call left them."""

import glob
import os
import sys

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def rotate_checkpoints(step):
    for old in sorted(glob.glob("step-*.pt"))[:-2]:
        os.remove(old)
    torch.save(model.state_dict(), f"step-{step:04}.pt")


@nanhunt.watch
def train_step(step, x, price):
    print("step called", file=sys.stderr)
    with open("log.csv", "a") as log:
        print(step, price.min().item(), sep=",", file=log)
    if step % 20 == 0:
        rotate_checkpoints(step)
    loss = (model(x) - torch.log(price)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


for step in range(321):
    price = torch.rand(8, 1) + 1
    if step == 320:
        price[2] = 0
    train_step(step, torch.randn(8, 4), price)
