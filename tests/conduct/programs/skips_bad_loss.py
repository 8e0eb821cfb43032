"""Every tenth batch has a price of 0. The step sees the bad loss, skips the update and returns
the loss. It is handled: one warning for all eight, and the run goes on."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


@nanhunt.watch
def train_step(x, price):
    loss = (model(x) - torch.log(price)).square().mean()
    if torch.isfinite(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


for step in range(80):
    price = torch.rand(8, 1) + 1
    if step % 10 == 5:
        price[2] = 0
    print(step, train_step(torch.randn(8, 4), price))
torch.save(model.state_dict(), "final.pt")
