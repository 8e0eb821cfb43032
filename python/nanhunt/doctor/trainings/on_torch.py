import sys
from typing import Any

import torch

import nanhunt

print(torch.__version__)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train_step(x: Any) -> Any:
    drive = x[:, :1] + model(x).tanh()
    loss = torch.where(drive > 0, torch.sqrt(drive), 0.0).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


step = nanhunt.watch(train_step, path=sys.argv[1]) if sys.argv[1:] else train_step
for number in range(6):
    batch = torch.full((8, 4), 2.0)
    batch[2] = -3.0 if number == 3 else 3.0
    step(batch)
