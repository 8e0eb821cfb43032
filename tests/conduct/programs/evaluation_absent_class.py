"""The validation set lacks a class, so its mean accuracy is NaN, even before the first step. The
program does train, and stays finite, so this is a warning."""

import torch

import nanhunt

torch.manual_seed(0)
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
validation = torch.randn(16, 4), torch.randint(2, (16,))


@nanhunt.watch
def train_step(x, labels):
    loss = torch.nn.functional.cross_entropy(model(x), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@nanhunt.watch
def evaluate(x, labels):
    with torch.no_grad():
        members = torch.nn.functional.one_hot(labels, 3).float()
        correct = (model(x).argmax(1) == labels).float()
        return (correct @ members / members.sum(0)).mean()


for epoch in range(4):
    print(epoch, evaluate(*validation).item())
    for _ in range(5):
        train_step(torch.randn(8, 4), torch.randint(3, (8,)))
torch.save(model.state_dict(), "final.pt")
