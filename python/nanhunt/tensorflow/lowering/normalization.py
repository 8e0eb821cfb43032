"""The fused normalisations and their gradients."""

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.lowering.windows import Windows, pool
from nanhunt.tensorflow.lowering.context import Context, is_channels_first

rules = Rules()


class _Channels:
    def __init__(self, op: Context, x: Sym) -> None:
        self._axis = 1 if is_channels_first(op) else x.ndim - 1
        self._ndim = x.ndim
        self.others = [axis for axis in range(x.ndim) if axis != self._axis]

    def spread(self, vector: Sym) -> Sym:
        return vector.along(self._axis, self._ndim)


@rules("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    op: Context, x: Sym, scale: Sym, offset: Sym, old_mean: Sym, old_variance: Sym
) -> list[Sym]:
    x, channels = x.widen(), _Channels(op, x)
    if op.flag("is_training"):
        mean, variance = c.mean(x, channels.others), c.variance(x, channels.others)
        count, share = c.count(x, channels.others), op.attrs["exponential_avg_factor"]
        new_mean, new_variance = mean.flatten(), variance.flatten() * (count / max(count - 1, 1))
        if share != 1:
            new_mean = (1 - share) * old_mean + share * new_mean
            new_variance = (1 - share) * old_variance + share * new_variance
    else:
        new_mean, new_variance = old_mean, old_variance
        mean, variance = channels.spread(old_mean), channels.spread(old_variance)
    factor = p.rsqrt(variance + op.attrs["epsilon"]) * channels.spread(scale)
    y = (x - mean) * factor + channels.spread(offset)
    return [y, new_mean, new_variance, mean, variance, *op.zeros_from(5)]


@rules("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm_grad(
    op: Context, grad: Sym, x: Sym, scale: Sym, mean: Sym, variance: Sym, *_: Sym
) -> list[Sym]:
    grad, x, channels = grad.widen(), x.widen(), _Channels(op, x)
    axes = channels.others
    if op.flag("is_training"):
        # Recomputed, since the statistics that the forward op saves differ by device.
        mean, variance = c.mean(x, axes), c.variance(x, axes)
    else:
        mean, variance = channels.spread(mean), channels.spread(variance)
    factor = p.rsqrt(variance + op.attrs["epsilon"])
    normalized = (x - mean) * factor
    inner = c.normalization_gradient(grad, normalized, axes) if op.flag("is_training") else grad
    x_grad = inner * (factor * channels.spread(scale))
    return [x_grad, c.total(grad * normalized, axes), c.total(grad, axes), *op.zeros_from(3)]


def _neighbours(op: Context, x: Sym) -> Sym:
    radius = op.attrs["depth_radius"]
    return pool(x, Windows((2 * radius + 1,), (1,), (1,), (radius,), x.shape[-1:]), "sum")


def _local_norm(op: Context, x: Sym) -> Sym:
    return op.attrs["bias"] + op.attrs["alpha"] * _neighbours(op, x * x)


@rules("LRN")
def local_response_norm(op: Context, x: Sym) -> Sym:
    return x.widen() * p.power(_local_norm(op, x.widen()), -op.attrs["beta"])


@rules("LRNGrad")
def local_response_norm_grad(op: Context, grad: Sym, x: Sym, y: Sym) -> Sym:
    grad, x, beta = grad.widen(), x.widen(), op.attrs["beta"]
    norm = _local_norm(op, x)
    through_norm = _neighbours(op, grad * y.widen() / norm) * x * (2 * op.attrs["alpha"] * beta)
    return grad * p.power(norm, -beta) - through_norm
