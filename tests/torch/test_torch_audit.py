"""The textbook traps as PyTorch runs them, and PyTorch's own functions that hold or avoid one."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import nanhunt
import textbook_traps
from textbook_traps import COUNT, DIVISION, EXP, LOG, WEIGHTS, Cases

SAME_NAMES = "abs clip cosh exp eye log log1p mean relu rsqrt sigmoid sqrt std sum tanh where"
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in SAME_NAMES.split()},
    float=torch.Tensor.float,
    log_sigmoid=F.logsigmoid,
    log_softmax=partial(torch.log_softmax, dim=1),
    max=torch.amax,
    norm=partial(torch.norm, dim=1),
    rows=lambda table, ids: F.embedding(ids, table),
    softmax=partial(torch.softmax, dim=1),
    softplus=F.softplus,
    transpose=torch.t,
)
CASES = Cases(textbook_traps.CASES)
trap, quiet = CASES.trap, CASES.quiet


@trap(LOG)
def log_of_softmax_for_a_loss(net, x, labels):
    logs = net(x).softmax(1).log()  # <-
    return F.nll_loss(logs, labels.long())


@trap(EXP)
def poisson_loss_on_a_log_rate(net, x, prices):
    return F.poisson_nll_loss(net(x), prices)  # <-


@trap(COUNT, DIVISION)
def mean_of_each_group(net, x, labels):
    totals = torch.zeros(4, 4).index_add(0, labels, net(x))
    return totals / torch.zeros(4).index_add(0, labels, torch.ones(8))[:, None]  # <-


@quiet
def losses_that_guard_themselves(net, x, labels, one_hot, target):
    h = net(x)
    return (
        F.cross_entropy(h, labels.long(), label_smoothing=0.1)
        + F.binary_cross_entropy_with_logits(h, one_hot)
        + F.binary_cross_entropy(h.sigmoid(), one_hot)
        + F.kl_div(h.log_softmax(1), target.softmax(1), reduction="batchmean")
        + F.gaussian_nll_loss(h, target, F.softplus(h))
        + torch.distributions.Categorical(logits=h).entropy().mean()
    )


@quiet
def norms_that_guard_themselves(net, x, other):
    left, right = net(x), net(other)
    return (
        (left - right).norm(dim=1)
        + F.pairwise_distance(left, right)
        + F.cosine_similarity(left, right)
        + torch.cdist(left, right)
        + F.normalize(left).sum(1)
        + F.layer_norm(left, [4])[:, 0]
    )


@quiet
def activations_that_guard_themselves(net, x):
    h = net(x)
    return F.elu(h) + F.mish(h) + F.silu(h) + F.gelu(h) + h.logsumexp(1, keepdim=True)


@quiet
def count_that_the_program_tests(net, x, flags):
    h, count = net(x)[:, 0], flags.sum()
    return (h * flags).sum() / count if count > 0 else h


@quiet
def count_that_the_program_reads(net, x, flags):
    h, count = net(x)[:, 0], flags.sum()
    return (h * flags).sum() / count if count.item() > 0 else h


def record(case, path):
    weights = {name: torch.nn.Parameter(torch.tensor(value)) for name, value in WEIGHTS.items()}
    batch = {name: torch.tensor(value) for name, value in case.batch.items()}
    optimizer = torch.optim.SGD(weights.values(), lr=0.01)
    with nanhunt.record(path, framework="pytorch") as trace:
        for name, value in batch.items():
            trace.input(name, value)
        case.loss(TORCH, weights, batch).backward()
        optimizer.step()


@pytest.mark.parametrize("name", CASES)
def test_textbook_trap(name, path):
    record(CASES[name], path)
    CASES[name].check(path)
