"""Loss functions and their gradients."""

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.indexing import positions, take_along_axis
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.activations import log_sigmoid
from nanhunt.torch.lowering.context import Context, at_least_1d, promote

rules = Rules()

_NONE, _MEAN = 0, 1


def _reduced(losses: Sym, reduction: int) -> Sym:
    if reduction == _NONE:
        return losses
    combine = c.mean if reduction == _MEAN else c.total
    return combine(losses, range(losses.ndim)).reshape([])


def _gradient_per_element(grad: Sym, over: Sym, reduction: int) -> Sym:
    return grad / over.size if reduction == _MEAN else grad


class _Labels:
    """The targets of `nll_loss`, with an axis of size 1 where the scores have their classes."""

    def __init__(self, scores: Sym, target: Sym, weight: Sym | None, ignore_index: int) -> None:
        self.axis = min(1, scores.ndim - 1)
        target = target.reshape((*scores.shape[: self.axis], 1, *scores.shape[self.axis + 1 :]))
        self.counted = p.ne(target, ignore_index)
        self.classes = p.select(self.counted, target, 0)
        self.weights = None
        if weight is not None:
            self.weights = p.gather(weight.widen(), [self.classes], labels=True)

    def weigh(self, x: Sym) -> Sym:
        return x if self.weights is None else x * self.weights


@rules("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    op: Context, scores: Sym, target: Sym, weight: Sym | None, reduction: int, ignore_index: int
) -> tuple[Sym, Sym]:
    labels = _Labels(scores, target, weight, ignore_index)
    picked = take_along_axis(scores, labels.axis, labels.classes, labels=True).widen()
    losses = p.select(labels.counted, labels.weigh(-picked), 0)
    if reduction == _NONE and scores.ndim > 1:
        return losses.squeeze(labels.axis), losses.full(0)
    axes = range(losses.ndim)
    weights = labels.counted.to(losses.dtype)
    if labels.weights is not None:
        weights = p.select(labels.counted, labels.weights, 0)
    total, total_weight = c.total(losses, axes).reshape([]), c.total(weights, axes).reshape([])
    return total / total_weight if reduction == _MEAN else total, total_weight


@rules("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    op: Context,
    grad: Sym,
    scores: Sym,
    target: Sym,
    weight: Sym | None,
    reduction: int,
    ignore_index: int,
    total_weight: Sym,
) -> Sym:
    labels = _Labels(scores, target, weight, ignore_index)
    grad = grad.widen().reshape(labels.classes.shape if reduction == _NONE else [])
    if reduction == _MEAN:
        grad = grad / total_weight.widen()
    chosen = p.select(labels.counted, labels.classes, -1)
    return p.select(
        p.eq(positions(scores, labels.axis).to(chosen.dtype), chosen), labels.weigh(-grad), 0
    )


@rules("mse_loss")
def mse_loss(op: Context, x: Sym, target: Sym, reduction: int = _MEAN) -> Sym:
    x, target = promote(op, x, target)
    # The kernel stores the squares in the result's type before it adds them up.
    squares = ((x - target) * (x - target)).to(op.result.dtype)
    return _reduced(squares.widen(), reduction)


@rules("mse_loss_backward")
def mse_loss_backward(op: Context, grad: Sym, x: Sym, target: Sym, reduction: int) -> Sym:
    grad, x, target = promote(op, grad, x, target)
    slope = 2 / max(x.size, 1) if reduction == _MEAN else 2
    return (slope * (x - target) * grad).to(op.result.dtype)


@rules("smooth_l1_loss")
def smooth_l1_loss(
    op: Context, x: Sym, target: Sym, reduction: int = _MEAN, beta: float = 1
) -> Sym:
    x, target = promote(op, x, target)
    size = abs(x - target)
    return _reduced(p.select(size < beta, 0.5 * size * size / beta, size - 0.5 * beta), reduction)


@rules("smooth_l1_loss_backward")
def smooth_l1_loss_backward(
    op: Context, grad: Sym, x: Sym, target: Sym, reduction: int, beta: float
) -> Sym:
    grad, x, target = promote(op, grad, x, target)
    error = x - target
    slope = p.select(error <= -beta, -1, p.select(error >= beta, 1, error / beta))
    return slope * _gradient_per_element(grad, x, reduction)


@rules("huber_loss")
def huber_loss(op: Context, x: Sym, target: Sym, reduction: int = _MEAN, delta: float = 1) -> Sym:
    x, target = promote(op, x, target)
    size = abs(x - target)
    losses = p.select(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))
    return _reduced(losses, reduction)


@rules("huber_loss_backward")
def huber_loss_backward(
    op: Context, grad: Sym, x: Sym, target: Sym, reduction: int, delta: float
) -> Sym:
    grad, x, target = promote(op, grad, x, target)
    return c.clamp(x - target, -delta, delta) * _gradient_per_element(grad, x, reduction)


def _weighted(x: Sym, weight: Sym | None) -> Sym:
    return x if weight is None else x * weight.to(x.dtype)


@rules("binary_cross_entropy")
def binary_cross_entropy(
    op: Context, x: Sym, target: Sym, weight: Sym | None = None, reduction: int = _MEAN
) -> Sym:
    x, target = promote(op, x, target)
    p.check((x >= 0) & (x <= 1), "all elements of input should be between 0 and 1")
    p.check((target >= 0) & (target <= 1), "all elements of target should be between 0 and 1")
    losses = (target - 1) * p.maximum(p.log1p(-x), -100) - target * p.maximum(p.log(x), -100)
    return _reduced(_weighted(losses, weight), reduction)


@rules("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    op: Context, grad: Sym, x: Sym, target: Sym, weight: Sym | None = None, reduction: int = _MEAN
) -> Sym:
    # Not widened: in float16 the kernel's own epsilon is 0.
    grad_x = grad * (x - target) / p.maximum((1 - x) * x, 1e-12)
    return _gradient_per_element(_weighted(grad_x, weight), x, reduction)


@rules("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    op: Context,
    x: Sym,
    target: Sym,
    weight: Sym | None = None,
    positive_weight: Sym | None = None,
    reduction: int = _MEAN,
) -> Sym:
    x, target = promote(op, x, target)
    log_probability = log_sigmoid(x)
    if positive_weight is not None:
        log_probability = log_probability * ((positive_weight.to(x.dtype) - 1) * target + 1)
    losses = _weighted((1 - target) * x - log_probability, weight)
    return _reduced(losses, reduction).to(op.result.dtype)


@rules("soft_margin_loss")
def soft_margin_loss(op: Context, x: Sym, target: Sym, reduction: int = _MEAN) -> Sym:
    # Not widened: this kernel and its gradient round after each operation.
    return _reduced(p.log1p(p.exp(-x * target.to(x.dtype))).widen(), reduction)


@rules("soft_margin_loss_backward")
def soft_margin_loss_backward(op: Context, grad: Sym, x: Sym, target: Sym, reduction: int) -> Sym:
    target = target.to(x.dtype)
    odds = p.exp(-target * x)
    return (
        _gradient_per_element((-target * odds).widen(), x, reduction).to(x.dtype)
        / (odds + 1)
        * grad
    )


@rules("one_hot")
def one_hot(op: Context, labels: Sym, classes: int = -1) -> Sym:
    numbers = op.body.iota(op.result.shape[-1] if op.results else max(classes, 1))
    checked = p.gather(numbers, [labels], labels=True)
    return p.eq(checked.unsqueeze(-1), numbers).to(labels.dtype)


class _Margins:
    """The terms of `multi_margin_loss`: `gaps` is `margin - scores[target] + scores`."""

    def __init__(self, scores: Sym, target: Sym, margin: float, weight: Sym | None) -> None:
        scores = scores.widen().reshape([target.size, at_least_1d(scores).shape[-1]])
        labels = target.reshape([target.size, 1])
        right = take_along_axis(scores, 1, labels, labels=True)
        self.is_right = p.eq(positions(scores, 1), labels)
        self.gaps = margin - right + scores
        self.counted = (self.gaps > 0) & ~self.is_right
        self.scale = scores.full(1 / scores.shape[1])
        if weight is not None:
            self.scale = self.scale * p.gather(weight.widen(), [labels], labels=True)


@rules("multi_margin_loss")
def multi_margin_loss(
    op: Context,
    scores: Sym,
    target: Sym,
    power: int = 1,
    margin: float = 1,
    weight: Sym | None = None,
    reduction: int = _MEAN,
) -> Sym:
    margins = _Margins(scores, target, margin, weight)
    terms = margins.gaps if power == 1 else margins.gaps * margins.gaps
    losses = c.total(p.select(margins.counted, terms * margins.scale, 0), [1])
    return _reduced(losses.reshape(target.shape), reduction)


@rules("multi_margin_loss_backward")
def multi_margin_loss_backward(
    op: Context,
    grad: Sym,
    scores: Sym,
    target: Sym,
    power: int,
    margin: float,
    weight: Sym | None = None,
    reduction: int = _MEAN,
) -> Sym:
    margins = _Margins(scores, target, margin, weight)
    slopes = margins.scale if power == 1 else 2 * margins.gaps * margins.scale
    slopes = p.select(margins.counted, slopes, 0)
    slopes = p.select(margins.is_right, -c.total(slopes, [1]), slopes)
    incoming = _gradient_per_element(grad.widen(), target, reduction).reshape([grad.size, 1])
    return (slopes * incoming).reshape(scores.shape)
