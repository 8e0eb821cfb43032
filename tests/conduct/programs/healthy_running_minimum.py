"""A running minimum is reset to +Inf at each epoch. The step reads an iterator, writes a log and
updates a large average of the weights. Nothing is wrong, so every file stays the same."""

import itertools

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(3000, 1000, bias=False)
model.register_buffer("lowest", torch.tensor(torch.inf))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
average = {"weight": model.weight.detach().clone()}
batch_numbers = itertools.count()


@nanhunt.watch
def train_step():
    number = next(batch_numbers)
    loss = (model(torch.rand(2, 3000)) - number / 100).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    model.lowest.clamp_(max=loss.item())
    average["weight"].lerp_(model.weight.detach(), 0.01)
    with open("log.csv", "a") as log:
        print(number, loss.item(), sep=",", file=log)


for _epoch in range(3):
    model.lowest.fill_(torch.inf)
    for _ in range(15):
        train_step()
print("batches read:", next(batch_numbers))
torch.save({"model": model.state_dict(), "average": average}, "final.pt")
