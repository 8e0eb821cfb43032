"""The loss and the gradients are finite, but in step 310 Adam, with eps=0, meets a weight whose
gradient is 0 for the first time, and divides 0 by 0. That step is the failure."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
adapter = torch.nn.Linear(2, 1, bias=False)
optimizer = torch.optim.Adam([*model.parameters(), *adapter.parameters()], lr=0.01, eps=0.0)


@nanhunt.watch
def train_step(x, extra):
    prediction = model(x) if extra is None else model(x) + adapter(extra)
    loss = (prediction - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


for step in range(311):
    extra = torch.tensor([[1.0, 0.0]]) if step == 310 else None
    train_step(torch.randn(8, 4), extra)
