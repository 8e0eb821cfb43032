"""A finite training in which one row of step 40 is far too large."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def update(x):
    loss = (model(x) - 3).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def main(path):
    watched = nanhunt.watch(update, path=path, spikes=True)
    for step in range(44):
        batch = torch.rand(8, 4)
        if step == 40:
            batch[5] *= 200
        watched(batch)
