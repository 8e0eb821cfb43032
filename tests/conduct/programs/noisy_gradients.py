"""The last bit of a gradient differs from run to run, as with atomic adds on a GPU, so no stretch
of training can be repeated. Late on, a learned variance goes below 0. That step is still found."""

import os

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(8, 64),
    torch.nn.ReLU(),
    torch.nn.Linear(64, 64),
    torch.nn.ReLU(),
    torch.nn.Linear(64, 2),
)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
teacher = torch.randn(8)


def disturb_last_bit(gradient):
    bits = torch.tensor(list(os.urandom(gradient.numel()))).view_as(gradient) % 2
    return gradient * (1 + bits * 2.0**-23)


model[0].weight.register_hook(disturb_last_bit)


@nanhunt.watch
def train_step(x, y):
    mean, spread = model(x).unbind(1)
    variance = 1 + 0.1 * spread
    loss = (variance.log() + (y - mean).square() / variance).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


for step in range(3000):
    x = torch.randn(32, 8)
    noise = 2.0 if step < 300 else 0.0
    train_step(x, (x @ teacher).sin() + noise * torch.randn(32))
