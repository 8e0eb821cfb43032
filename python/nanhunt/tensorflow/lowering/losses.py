"""The fused losses, each of which gives its gradient too."""

import math

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.indexing import positions, take_along_axis
from nanhunt.tensorflow.lowering.rules import Op, Rules
from nanhunt.trace.dtypes import DType

rules = Rules()


@rules("L2Loss")
def l2_loss(op: Op, x: Sym) -> Sym:
    return c.total(x * x * 0.5, range(x.ndim))


@rules("SoftmaxCrossEntropyWithLogits")
def cross_entropy(op: Op, logits: Sym, labels: Sym) -> tuple[Sym, Sym]:
    logits, labels = logits.widen(), labels.widen()
    loss = c.total(labels * -c.log_softmax(logits, [-1]), [-1])
    return loss, c.softmax(logits, [-1]) - labels


@rules("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(op: Op, logits: Sym, labels: Sym) -> tuple[Sym, Sym]:
    """A bad label raises on the CPU. Elsewhere it gives a row of NaN."""
    logits, labels = logits.widen(), labels.to(DType.INT64).unsqueeze(1)
    policy = {} if op.kernels == "cpu" else {"out_of_range": "fill", "value": math.nan}
    loss = -take_along_axis(c.log_softmax(logits, [-1]), 1, labels, labels=True, **policy)
    gradient = c.softmax(logits, [-1]) - p.eq(positions(logits, 1), labels).to(logits.dtype)
    if policy:
        zeros = logits.full(0, logits.shape[1:])
        gradient = gradient + p.gather(zeros, [labels], labels=True, **policy)
    return loss, gradient


@rules("CTCLoss", "CTCLossV2")
def ctc_loss(op: Op, logits: Sym, places: Sym, labels: Sym, frames: Sym) -> tuple[Sym, Sym]:
    """The labels are a sparse matrix. The first version's blank is the last class."""
    if op.flag("preprocess_collapse_repeated") or not op.flag("ctc_merge_repeated"):
        raise BodyError("the primitive has only the usual treatment of repeats")
    _, batch, classes = logits.shape
    blank = classes - 1 if "T" in op.attrs else 0
    longest = int(op.array(places)[:, 1].max(initial=0)) + 1
    rows, columns = places.at(1, 0), places.at(1, 1)
    if not op.results:
        # A lookup lets the diagnosis name a bad label.
        labels = p.gather(op.body.iota(classes, labels.dtype), [labels], labels=True)
    targets = p.scatter(labels.full(0, (batch, longest)), labels, [rows, columns], "set")
    # A blank among the labels ends its target.
    lengths = p.scatter(
        frames.full(0, [batch]), p.ne(labels, blank).to(frames.dtype), [rows], "sum"
    )
    skipped = p.eq(frames, 0)
    if op.flag("ignore_longer_outputs_than_inputs"):
        skipped = skipped | (lengths > frames)
    scores = c.log_softmax(logits.move_axis(1, 0), [-1])
    args = [scores, targets, frames, lengths]
    loss = op.body.node("ctc_loss", args, scores.dtype, [batch], {"blank": blank})
    if not op.results:
        p.check(p.is_finite(loss) | skipped, "not enough time for the target's transitions")
    slope = op.body.node("ctc_loss_grad", args, scores.dtype, scores.shape, {"blank": blank})
    # Where no alignment exists, the gradient is the probabilities alone.
    gradient = p.exp(scores) + p.select(p.eq(loss, math.inf).along(0, 3), 0, slope)
    counted = (positions(scores, 1) < frames.to(DType.INT64).along(0, 3)) & ~skipped.along(0, 3)
    return p.select(skipped, 0, loss), p.select(counted, gradient, 0).move_axis(0, 1)
