"""The CTC loss, which gives its gradient too."""

import math

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import BodyError, Sym
from nanhunt.lowering.indexing import positions
from nanhunt.lowering.rules import Rules
from nanhunt.tensorflow.lowering.context import Context
from nanhunt.trace.dtypes import DType

rules = Rules()


@rules("CTCLoss", "CTCLossV2")
def ctc_loss(op: Context, logits: Sym, places: Sym, labels: Sym, frames: Sym) -> tuple[Sym, Sym]:
    """The labels are a sparse matrix. The first version's blank is the last class."""
    if op.flag("preprocess_collapse_repeated") or not op.flag("ctc_merge_repeated"):
        raise BodyError("the primitive has only the usual treatment of repeats")
    _, batch, classes = logits.shape
    blank = classes - 1 if "T" in op.attrs else 0
    longest = int(op.array(places)[:, 1].max(initial=0)) + 1
    rows, columns = places.at(1, 0), places.at(1, 1)
    if not op.results:
        # The op raised. A gather with the labels lets the diagnosis name the one out of range.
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
