"""Single ops whose CUDA kernels nanhunt has to know, for the bundle and for the CPU's tests."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F


class Refusal(NamedTuple):
    """`call` takes a [3, 3] tensor, and three of the values."""

    call: Any
    good: tuple = (0, 2)
    bad: tuple = (-1, 3)

    def run(self, value, device):
        values = torch.tensor([self.good[-1], value, self.good[-1]], device=device)
        return self.call(torch.rand(3, 3, device=device), values)


WRAPPING = (-3, 2), (-4, 3)
FLAT = (-9, 8), (-10, 9)
PROBABILITIES = (0.0, 1.0), (-0.1, 1.1, math.nan)
REFUSALS = {
    "cross_entropy": Refusal(F.cross_entropy, good=(-100, 0, 2)),
    "cross_entropy of an image": Refusal(
        lambda x, i: F.cross_entropy(x[None, None].permute(0, 2, 1, 3), i[None, None]), (-100, 0, 2)
    ),
    "embedding": Refusal(lambda x, i: F.embedding(i, x)),
    "embedding_bag": Refusal(lambda x, i: F.embedding_bag(i[None], x)),
    "one_hot": Refusal(lambda x, i: F.one_hot(i, 3)),
    "gather": Refusal(lambda x, i: x.gather(1, i[:, None])),
    "index_select": Refusal(lambda x, i: x.index_select(-1, i)),
    "scatter": Refusal(lambda x, i: x.scatter(1, i[:, None], x)),
    "scatter of a number": Refusal(lambda x, i: x.scatter(1, i[:, None], 1.0), bad=(3,)),
    "scatter_add": Refusal(lambda x, i: x.clone().scatter_add_(1, i[:, None], x)),
    "scatter_reduce": Refusal(lambda x, i: x.scatter_reduce(1, i[:, None], x, "amax")),
    "index_add": Refusal(lambda x, i: x.index_add(0, i, x)),
    "index_copy": Refusal(lambda x, i: x.index_copy(0, i, x)),
    "index_reduce": Refusal(lambda x, i: x.index_reduce(0, i, x, "amax")),
    "index_fill": Refusal(lambda x, i: x.index_fill(0, i, 1.0), *WRAPPING),
    "index": Refusal(lambda x, i: x[:, i], *WRAPPING),
    "index_put": Refusal(lambda x, i: x.index_put((i,), x[0]), *WRAPPING),
    "index_put that adds": Refusal(lambda x, i: x.index_put((i,), x[0], True), *WRAPPING),
    "take": Refusal(torch.take, *FLAT),
    "put": Refusal(lambda x, i: x.put(i, x[0]), *FLAT),
    "binary_cross_entropy": Refusal(lambda x, p: F.binary_cross_entropy(p, x[0]), *PROBABILITIES),
    "its target": Refusal(lambda x, p: F.binary_cross_entropy(x[0], p), *PROBABILITIES),
    "bernoulli": Refusal(lambda x, p: torch.bernoulli(p), *PROBABILITIES),
    "poisson": Refusal(lambda x, rate: torch.poisson(rate), (0.0, 7.0), (-0.1, math.nan)),
    "multinomial": Refusal(
        lambda x, p: torch.multinomial(p, 1), (0.0, 7.0), (-0.1, math.inf, math.nan)
    ),
    "multinomial of zeros": Refusal(lambda x, p: torch.multinomial(p[:, None], 1), (1.0,), (0.0,)),
}


def sync_batch_norm(device):
    """The calls of nn/modules/_functions.py, for two ranks of 3 and 5 rows."""
    x, grad = torch.randn(2, 8, 3, 4, device=device) * 2 + 1
    weight, bias, *running = (torch.rand(3, device=device) for _ in range(4))
    counts = torch.tensor([12.0, 20.0], device=device)
    parts = [torch.batch_norm_stats(part, 1e-3) for part in x.split([3, 5])]
    means, rstds = map(torch.stack, zip(*parts, strict=True))

    def run():
        joint = torch.batch_norm_gather_stats_with_counts(
            x, means, rstds, *running, 0.1, 1e-3, counts
        )
        sums = torch.batch_norm_backward_reduce(grad, x, *joint, weight, True, True, True)
        return [
            *torch.batch_norm_stats(x, 1e-3),
            torch.batch_norm_elemt(x, weight, bias, *joint, 1e-3),
            torch.batch_norm_backward_elemt(grad, x, *joint, weight, *sums[:2], counts.int()),
            *joint,
            *sums,
            *running,
        ]

    return run


def wide_products(device):
    left, right = torch.randn(2, 1, 16, 16, device=device).bfloat16()
    bias = torch.randn(16, 16, device=device)
    return lambda: [
        torch.mm(left[0], right[0], torch.float32),
        torch.bmm(left, right, torch.float32),
        torch.addmm(bias, left[0], right[0], torch.float32),
    ]


def casts(device):
    x = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30, -2.5], device=device)
    return lambda: [y.to(dtype) for y in (x, x.double()) for dtype in (torch.int32, torch.int64)]


# Each gives a function, whose results a replay must give too.
REPLAYED = {"SyncBatchNorm": sync_batch_norm, "out_dtype": wide_products, "casts": casts}
