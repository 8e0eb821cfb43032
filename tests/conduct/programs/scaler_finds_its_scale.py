"""A loss scaler starts too high, and skips updates of a finite loss until its scale fits. That is
routine, and gets no warning."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)


@nanhunt.watch
def train_step(x):
    with torch.autocast("cpu", torch.float16):
        loss = (model(x).float() - 1).square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


for _ in range(30):
    train_step(torch.rand(8, 4))
assert scaler.get_scale() < 2.0**24
torch.save(model.state_dict(), "final.pt")
