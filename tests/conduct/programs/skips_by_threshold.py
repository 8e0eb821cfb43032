"""The step updates only if the gradient's norm is under a threshold, which a NaN never is. No
line tests for NaN, yet the bad step is handled."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


@nanhunt.watch
def train_step(x):
    drive = x[:, :1] + model(x).tanh()
    loss = torch.where(drive > 0, torch.sqrt(drive), 0.0).mean()
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 200.0)
    if norm.item() < 400:
        optimizer.step()


for step in range(20):
    batch = torch.rand(8, 4) + 2
    if step == 7:
        batch[4] = -3
    train_step(batch)
torch.save(model.state_dict(), "final.pt")
