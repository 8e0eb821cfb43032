"""From step 10 on every gradient is NaN, and the step skips every update. Handled steps that never
end are a failure."""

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
    if all(parameter.grad.isfinite().all() for parameter in model.parameters()):
        optimizer.step()


for step in range(150):
    offset = 2 if step < 10 else -4
    train_step(torch.rand(8, 4) + offset)
