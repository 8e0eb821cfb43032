"""One batch overflows float16 in the forward pass. The loss scaler skips it and training goes on,
so it is handled. The loss itself was bad, so there is a warning."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0)


@nanhunt.watch
def train_step(x):
    with torch.autocast("cpu", torch.float16):
        loss = model(x).float().square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


for step in range(20):
    batch = torch.rand(8, 4)
    if step == 7:
        batch *= 1e6
    train_step(batch)
torch.save(model.state_dict(), "final.pt")
