"""The CTC loss and its gradient."""

import math

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context
from nanhunt.trace.dtypes import DType

rules = Rules()

Lengths = Sym | list[int]


def _as_tensor(op: Context, lengths: Lengths) -> Sym:
    if isinstance(lengths, Sym):
        return lengths.to(DType.INT64).flatten()
    return p.concat([op.body.constant(length, DType.INT64, [1]) for length in lengths], 0)


def _arguments(
    op: Context, log_probs: Sym, targets: Sym, input_lengths: Lengths, target_lengths: Lengths
) -> list[Sym]:
    """As the primitives take them: the batch axis first, and one row of labels for each target."""
    time, _, classes = log_probs.shape
    lengths = _as_tensor(op, target_lengths)
    if targets.ndim == 1:
        # The targets are concatenated. Any target longer than the input is infeasible, so cutting
        # it to `time + 1` labels changes no result.
        longest = targets.size if isinstance(target_lengths, Sym) else max(target_lengths)
        longest = min(longest, time + 1)
        starts = p.scan(lengths, "sum", 0) - lengths
        places = starts.unsqueeze(1) + op.body.iota(longest)
        targets = p.gather(targets, [places], out_of_range="fill", value=0)
        lengths = p.minimum(lengths, longest)
    if not op.results:
        # The op raised. A gather with the labels lets the diagnosis name the one out of range.
        used = op.body.iota(targets.shape[1]) < lengths.unsqueeze(1)
        targets = p.gather(op.body.iota(classes), [p.select(used, targets, 0)], labels=True)
    return [log_probs.widen().move_axis(1, 0), targets, _as_tensor(op, input_lengths), lengths]


@rules("_ctc_loss")
def ctc_loss(
    op: Context,
    log_probs: Sym,
    targets: Sym,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Sym, Sym | None]:
    args = _arguments(op, log_probs, targets, input_lengths, target_lengths)
    loss = op.body.node("ctc_loss", args, args[0].dtype, args[0].shape[:1], {"blank": blank})
    # The second result is scratch memory for PyTorch's gradient; the rule below needs none.
    scratch = op.results[1] if op.results else None
    return loss, None if scratch is None else loss.full(0, scratch.shape)


@rules("_ctc_loss_backward")
def ctc_loss_backward(
    op: Context,
    grad: Sym,
    log_probs: Sym,
    targets: Sym,
    input_lengths: Lengths,
    target_lengths: Lengths,
    loss: Sym,
    log_alpha: Sym,
    blank: int,
    zero_infinity: bool = False,
) -> Sym:
    args = _arguments(op, log_probs, targets, input_lengths, target_lengths)
    scores, _, frames, _ = args
    slope = op.body.node("ctc_loss_grad", args, scores.dtype, scores.shape, {"blank": blank})
    # PyTorch adds the probabilities, which a log-softmax's gradient takes out again. It also
    # subtracts each score from a sum that includes it, so that a score of -Inf gives NaN.
    slope = (p.exp(scores) + slope + (scores - scores)) * grad.widen().along(0, 3)
    counted = op.body.iota(scores.shape[1]).along(1, 3) < frames.along(0, 3)
    if zero_infinity:
        counted = counted & p.ne(loss, math.inf).along(0, 3)
    return p.select(counted, slope, 0).move_axis(0, 1)
