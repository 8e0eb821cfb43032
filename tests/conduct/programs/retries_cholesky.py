"""A Cholesky factorisation is refused late in the run; the loop catches that and retries with more
jitter. It is handled, so no step runs twice and the last three checkpoints stay."""

import collections
import os

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
checkpoints = collections.deque()


@nanhunt.watch
def train_step(step, x, jitter):
    with open("calls.log", "a") as log:
        print(step, jitter, file=log)
    features = model(x)
    covariance = features @ features.T + jitter * torch.eye(8)
    loss = torch.linalg.cholesky(covariance).diagonal().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        checkpoints.append(f"step-{step}.pt")
        torch.save(model.state_dict(), checkpoints[-1])
        if len(checkpoints) > 3:
            os.remove(checkpoints.popleft())


for step in range(330):
    batch = torch.rand(8, 4)
    try:
        train_step(step, batch, jitter=-0.01 if step == 325 else 1.0)
    except torch.linalg.LinAlgError:
        print("retrying step", step)
        train_step(step, batch, jitter=1.0)
