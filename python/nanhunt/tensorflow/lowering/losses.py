"""The fused losses, each of which gives its gradient too."""

import math

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.indexing import positions, take_along_axis
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import Context
from nanhunt.trace.dtypes import DType

rules = Rules()


@rules("L2Loss")
def l2_loss(op: Context, x: Sym) -> Sym:
    return c.total(x * x * 0.5, range(x.ndim))


@rules("SoftmaxCrossEntropyWithLogits")
def cross_entropy(op: Context, logits: Sym, labels: Sym) -> tuple[Sym, Sym]:
    logits, labels = logits.widen(), labels.widen()
    loss = c.total(labels * -c.log_softmax(logits, [-1]), [-1])
    return loss, c.softmax(logits, [-1]) - labels


@rules("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(op: Context, logits: Sym, labels: Sym) -> tuple[Sym, Sym]:
    """A bad label raises on the CPU. Elsewhere it gives a row of NaN."""
    logits, labels = logits.widen(), labels.to(DType.INT64).unsqueeze(1)
    policy = {} if op.kernels == "cpu" else {"out_of_range": "fill", "value": math.nan}
    loss = -take_along_axis(c.log_softmax(logits, [-1]), 1, labels, labels=True, **policy)
    gradient = c.softmax(logits, [-1]) - p.eq(positions(logits, 1), labels).to(logits.dtype)
    if policy:
        zeros = logits.full(0, logits.shape[1:])
        gradient = gradient + p.gather(zeros, [labels], labels=True, **policy)
    return loss, gradient
