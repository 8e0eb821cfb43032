"""A table of small faults. Each is a function from a batch's activations `h` to a loss.

`h` is [6, 4] and lies in [0.5, 0.9], apart from what the entry plants in row 2.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch

import nanhunt

ROW = 2


@dataclass
class Spelling:
    loss: Callable
    cause: str | None
    element: float | None
    row: float | None
    samples: list | None
    # Whether a change cures it. Else there is only a stopgap.
    fixed: bool

    def marked_lines(self):
        lines, first = inspect.getsourcelines(self.loss)
        return [first + n for n, line in enumerate(lines) if line.rstrip().endswith("# <-")]

    def record(self, path):
        torch.manual_seed(0)
        batch = torch.rand(6, 4) * 0.4 + 0.5
        if self.element is not None:
            batch[ROW, 1] = self.element
        if self.row is not None:
            batch[ROW] = self.row
        weight = torch.nn.Parameter(torch.ones(4))
        optimizer = torch.optim.SGD([weight], lr=0.01)
        takes_batch = len(inspect.signature(self.loss).parameters) == 2
        try:
            with nanhunt.record(path, framework="pytorch") as trace:
                trace.input("batch", batch)
                h = batch * weight
                loss = self.loss(h, batch) if takes_batch else self.loss(h)
                loss.sum().backward()
                optimizer.step()
        except (RuntimeError, IndexError, ValueError):
            assert self.cause is not None


class Table(dict):
    def fault(self, cause, *, element=None, row=None, samples=(ROW,), fixed=True):
        def add(loss):
            rows = None if samples is None else list(samples)
            self[loss.__name__] = Spelling(loss, cause, element, row, rows, fixed)

        return add

    def healthy(self, *, element=None, row=None):
        return self.fault(None, element=element, row=row)
