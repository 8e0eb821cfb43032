"""A healthy step draws from three generators and differentiates `prod`, whose gradient PyTorch
computes in more than one way. The weights keep their bits."""

import random

import numpy as np
import torch

import nanhunt

random.seed(0)
np.random.seed(0)
torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(4, 8),
    torch.nn.Dropout(0.3),
    torch.nn.Linear(8, 1),
    torch.nn.BatchNorm1d(1),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)


@nanhunt.watch
def train_step(x):
    jittered = x * random.random() + np.random.rand()
    loss = (model(jittered) - 0.5).prod()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


for _ in range(53):
    train_step(torch.rand(8, 4))
print("next draws:", random.random(), np.random.rand(), torch.rand(()).item())
torch.save(model.state_dict(), "final.pt")
