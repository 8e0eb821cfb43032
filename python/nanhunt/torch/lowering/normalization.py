"""Layer, group, batch and weight normalization, and their gradients."""

from collections.abc import Sequence
from typing import Any

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context
from nanhunt.trace.layout import Shape

rules = Rules()


def _statistics(x: Sym, axes: Sequence[int], eps: float) -> tuple[Sym, Sym]:
    """The mean, and the reciprocal of the standard deviation."""
    return c.mean(x, axes), p.rsqrt(c.variance(x, axes) + eps)


def _affine(y: Sym, weight: Sym | None, bias: Sym | None, shape: Sequence[int]) -> Sym:
    if weight is not None:
        y = y * weight.to(y.dtype).reshape(shape)
    return y if bias is None else y + bias.to(y.dtype).reshape(shape)


@rules("native_layer_norm")
def layer_norm(
    op: Context, x: Sym, shape: Sequence[int], weight: Sym | None, bias: Sym | None, eps: float
) -> tuple[Sym, Sym, Sym]:
    x = x.widen()
    mean, rstd = _statistics(x, range(-len(shape), 0), eps)
    if op.on_cpu:
        # The kernel multiplies mean**2 by a count of 0, so an overflow there gives NaN.
        rstd = rstd + mean * mean * 0
    return _affine((x - mean) * rstd, weight, bias, shape), mean, rstd


@rules("native_layer_norm_backward")
def layer_norm_backward(
    op: Context,
    grad: Sym,
    x: Sym,
    shape: Sequence[int],
    mean: Sym,
    rstd: Sym,
    weight: Sym | None,
    bias: Sym | None,
    output_mask: Sequence[bool],
) -> tuple[Sym, Sym, Sym]:
    grad, rstd = grad.widen(), rstd.widen()
    normalized = (x.widen() - mean.widen()) * rstd
    rows = range(x.ndim - len(shape))
    weighted = _affine(grad, weight, None, shape)
    return (
        rstd * c.normalization_gradient(weighted, normalized, range(-len(shape), 0)),
        c.total(grad * normalized, rows).reshape(shape),
        c.total(grad, rows).reshape(shape),
    )


@rules("native_group_norm")
def group_norm(
    op: Context,
    x: Sym,
    weight: Sym | None,
    bias: Sym | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Sym, Sym, Sym]:
    grouped = x.widen().reshape([batch, groups, channels // groups, area])
    mean, rstd = _statistics(grouped, [2, 3], eps)
    y = _affine((grouped - mean) * rstd, weight, bias, [groups, channels // groups, 1])
    return y.reshape(x.shape), mean.squeeze(2, 3), rstd.squeeze(2, 3)


@rules("native_group_norm_backward")
def group_norm_backward(
    op: Context,
    grad: Sym,
    x: Sym,
    mean: Sym,
    rstd: Sym,
    weight: Sym | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Sym, Sym, Sym]:
    shape = [batch, groups, channels // groups, area]
    grad = grad.widen().reshape(shape)
    mean, rstd = (statistic.widen().reshape([batch, groups, 1, 1]) for statistic in (mean, rstd))
    normalized = (x.widen().reshape(shape) - mean) * rstd
    weighted = _affine(grad, weight, None, [groups, channels // groups, 1])
    return (
        (rstd * c.normalization_gradient(weighted, normalized, [2, 3])).reshape(x.shape),
        c.total(grad * normalized, [0, 3]).flatten(),
        c.total(grad, [0, 3]).flatten(),
    )


def _channel_shape(x: Sym) -> Shape:
    return (1, x.shape[1]) + (1,) * (x.ndim - 2)


def _running_statistics(x: Sym, mean: Sym | None, var: Sym | None, eps: float) -> tuple[Sym, Sym]:
    assert mean is not None and var is not None
    shape = _channel_shape(x)
    return mean.to(x.dtype).reshape(shape), p.rsqrt(var.to(x.dtype).reshape(shape) + eps)


def _moving_averages(momentum: float, *pairs: tuple[Sym | None, Sym]) -> list[Sym]:
    """Each pair is a running statistic, if the layer keeps one, and this batch's value of it."""
    return [
        momentum * new.flatten() + (1 - momentum) * old.to(new.dtype)
        for old, new in pairs
        if old is not None
    ]


@rules("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm")
def batch_norm(
    op: Context,
    x: Sym,
    weight: Sym | None,
    bias: Sym | None,
    running_mean: Sym | None,
    running_var: Sym | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Sym]:
    x, axes = x.widen(), [0, *range(2, x.ndim)]
    updated = []
    if training:
        mean, rstd = _statistics(x, axes, eps)
        unbiased = c.variance(x, axes, correction=1)
        updated = _moving_averages(momentum, (running_mean, mean), (running_var, unbiased))
    else:
        mean, rstd = _running_statistics(x, running_mean, running_var, eps)
    outputs = [*updated, _affine((x - mean) * rstd, weight, bias, _channel_shape(x))]
    # Some kernels return no statistics when evaluating, and cuDNN adds an empty workspace.
    saved = [mean.flatten(), rstd.flatten(), None]
    for statistic, result in zip(saved, op.results[len(outputs) :], strict=False):
        assert result is not None
        if statistic is None or result.shape == (0,):
            statistic = op.body.constant(0, result.dtype, result.shape)
        outputs.append(statistic)
    return outputs


@rules("native_batch_norm_backward")
def batch_norm_backward(
    op: Context,
    grad: Sym,
    x: Sym,
    weight: Sym | None,
    running_mean: Sym | None,
    running_var: Sym | None,
    saved_mean: Sym,
    saved_rstd: Sym,
    training: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> tuple[Sym, Sym, Sym]:
    grad, x = grad.widen(), x.widen()
    axes, shape = [0, *range(2, x.ndim)], _channel_shape(x)
    if training:
        mean, rstd = saved_mean.widen().reshape(shape), saved_rstd.widen().reshape(shape)
    else:
        mean, rstd = _running_statistics(x, running_mean, running_var, eps)
    # The kernel sums before it multiplies by rstd, so the sum may overflow even where rstd is 0.
    dot = c.total((x - mean) * grad, axes)
    grad_x = grad
    if training:
        grad_x = grad - c.mean(grad, axes) - (x - mean) * (dot * rstd * rstd / c.count(x, axes))
    return (
        _affine(grad_x * rstd, weight, None, shape),
        (dot * rstd).flatten(),
        c.total(grad, axes).flatten(),
    )


@rules("cudnn_batch_norm_backward")
def cudnn_batch_norm_backward(
    op: Context, x: Sym, grad: Sym, weight: Sym, *others: Sym
) -> tuple[Sym, Sym, Sym]:
    _, _, saved_mean, saved_rstd, _, _ = others
    return batch_norm_backward(op, grad, x, weight, None, None, saved_mean, saved_rstd, True, 0, ())


@rules("batch_norm_stats")
def local_statistics(op: Context, x: Sym, eps: float) -> list[Sym]:
    """This rule and the next four are the ops that `SyncBatchNorm` runs between its collectives."""
    return [each.flatten() for each in _statistics(x.widen(), [0, *range(2, x.ndim)], eps)]


@rules("batch_norm_gather_stats_with_counts")
def global_statistics(
    op: Context,
    x: Sym,
    means: Sym,
    rstds: Sym,
    running_mean: Sym | None,
    running_var: Sym | None,
    momentum: float,
    eps: float,
    counts: Sym,
) -> list[Sym]:
    counts = counts.to(means.dtype).unsqueeze(1)
    count = c.total(counts, [0])
    mean = c.total(means * counts, [0]) / count
    spreads, offsets = 1 / rstds, means - mean
    squares = c.total((spreads * spreads - eps + offsets * offsets) * counts, [0])
    pairs = (running_mean, mean), (running_var, squares / (count - 1))
    updated = _moving_averages(momentum, *pairs)
    return [*updated, mean.flatten(), p.rsqrt(squares / count + eps).flatten()]


@rules("batch_norm_elemt")
def normalize(
    op: Context, x: Sym, weight: Sym | None, bias: Sym | None, mean: Sym, rstd: Sym, eps: float
) -> Sym:
    shape = _channel_shape(x)
    normalized = (x.widen() - mean.widen().reshape(shape)) * rstd.widen().reshape(shape)
    return _affine(normalized, weight, bias, shape)


@rules("batch_norm_backward_reduce")
def local_gradient_sums(
    op: Context, grad: Sym, x: Sym, mean: Sym, rstd: Sym, *others: Any
) -> list[Sym]:
    grad, axes = grad.widen(), [0, *range(2, x.ndim)]
    total = c.total(grad, axes).flatten()
    dot = c.total((x.widen() - mean.widen().along(1, x.ndim)) * grad, axes).flatten()
    return [total, dot, dot * rstd.widen(), total]


@rules("batch_norm_backward_elemt")
def global_input_gradient(
    op: Context,
    grad: Sym,
    x: Sym,
    mean: Sym,
    rstd: Sym,
    weight: Sym | None,
    total: Sym,
    dot: Sym,
    counts: Sym,
) -> Sym:
    x, shape = x.widen(), _channel_shape(x)
    mean, rstd, total, dot = (y.widen().reshape(shape) for y in (mean, rstd, total, dot))
    count = c.total(counts.flatten().to(x.dtype), [0]).reshape([])
    grad_x = grad.widen() - total / count - (x - mean) * (dot * rstd * rstd / count)
    return _affine(grad_x * rstd, weight, None, shape)


@rules("_weight_norm_interface_backward")
def weight_norm_backward(
    op: Context, grad: Sym, direction: Sym, gain: Sym, norms: Sym, dim: int
) -> tuple[Sym, Sym]:
    grad, direction = grad.widen(), direction.widen()
    norms = norms.widen().along(dim, grad.ndim)
    others = [axis for axis in range(grad.ndim) if axis != grad.axis(dim)]
    grad_gain = c.total(grad * direction, others) / norms
    ratio = gain.widen().along(dim, grad.ndim) / norms
    return ratio * (grad - direction * grad_gain / norms), grad_gain.reshape(gain.shape)
