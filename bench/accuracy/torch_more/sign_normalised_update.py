"""Trains with a hand-written optimizer that normalises each gradient."""

import torch
import torch.nn.functional as F
from torch import nn


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                direction = parameter.grad / parameter.grad.norm()
                parameter.sub_(direction, alpha=group["lr"])


torch.manual_seed(0)
model = nn.ModuleDict({"text": nn.Linear(6, 3), "audio": nn.Linear(4, 3, bias=False)})
optimizer = Normalised(model.parameters(), lr=0.01)


def train_step(text, audio, labels):
    loss = F.cross_entropy(model["text"](text) + model["audio"](audio), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def make_batch(step):
    audio = torch.zeros(8, 4) if step == 3 else torch.randn(8, 4)
    return torch.randn(8, 6), audio, torch.randint(3, (8,))


def main():
    for step in range(8):
        loss = train_step(*make_batch(step))
        print(f"step {step}: loss {loss.item():.5g}")


if __name__ == "__main__":
    main()
