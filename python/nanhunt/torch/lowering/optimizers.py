"""Fused optimizers and loss scaling. The recorder splits them into one op for each parameter."""

from collections.abc import Sequence
from functools import partial

from nanhunt.lowering import composites as c
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Operand, Sym
from nanhunt.lowering.rules import Rules
from nanhunt.torch.lowering.context import Context, as_type
from nanhunt.trace.dtypes import DType

rules = Rules()


def _scalar(op: Context, value: Operand, dtype: DType) -> Sym:
    return as_type(op, value, dtype).reshape([])


def _unscaled(op: Context, grad: Sym, scale: Sym | None) -> Sym:
    grad = grad.widen()
    return grad if scale is None else grad / _scalar(op, scale, grad.dtype)


def _unless_skipped(
    found_inf: Sym | None, old: Sequence[Sym | None], new: Sequence[Sym | None]
) -> list[Sym]:
    """The written arguments, unchanged if the scaler found a gradient that is not finite."""
    results = []
    for before, after in zip(old, new, strict=True):
        if before is not None and after is not None:
            after = after.to(before.dtype)
            if found_inf is not None:
                after = p.select(p.eq(found_inf.reshape([]), 1), before, after)
            results.append(after)
    return results


def _fused_adam(
    decoupled: bool,
    op: Context,
    parameter: Sym,
    gradient: Sym,
    average: Sym,
    square: Sym,
    largest_square: Sym | None,
    step: Sym,
    *,
    lr: Operand,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Sym | None = None,
    found_inf: Sym | None = None,
) -> list[Sym]:
    x, unscaled = parameter.widen(), _unscaled(op, gradient, grad_scale)
    grad = -unscaled if maximize else unscaled
    # The kernel works out its coefficients in float64.
    rate, step = _scalar(op, lr, DType.FLOAT64), _scalar(op, step, DType.FLOAT64)
    if weight_decay and decoupled:
        x = x * (1 - rate * weight_decay).to(x.dtype)
    elif weight_decay:
        grad = grad + x * weight_decay
    new_average = c.lerp(average.widen(), grad, 1 - beta1)
    new_square = square.widen() * beta2 + (1 - beta2) * grad * grad
    used = new_square if largest_square is None else p.maximum(largest_square.widen(), new_square)
    step_size = (rate / (1 - p.power(beta1, step))).to(x.dtype)
    denominator = p.sqrt(used) / p.sqrt(1 - p.power(beta2, step)).to(x.dtype) + eps
    return _unless_skipped(
        found_inf,
        [parameter, gradient, average, square, largest_square],
        [x - step_size * new_average / denominator, unscaled, new_average, new_square, used],
    )


rules.update(_fused_adam=partial(_fused_adam, False), _fused_adamw=partial(_fused_adam, True))


@rules("_fused_sgd")
def fused_sgd(
    op: Context,
    parameter: Sym,
    gradient: Sym,
    velocity: Sym | None,
    *,
    weight_decay: float,
    momentum: float,
    lr: Operand,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Sym | None = None,
    found_inf: Sym | None = None,
) -> list[Sym]:
    x, unscaled = parameter.widen(), _unscaled(op, gradient, grad_scale)
    grad = -unscaled if maximize else unscaled
    if weight_decay:
        grad = grad + x * weight_decay
    new_velocity = grad
    if velocity is not None:
        if not is_first_step:
            new_velocity = velocity.widen() * momentum + c.scaled(grad, 1 - dampening)
        grad = grad + new_velocity * momentum if nesterov else new_velocity
    new = [x - grad * _scalar(op, lr, x.dtype), unscaled, new_velocity]
    return _unless_skipped(found_inf, [parameter, gradient, velocity], new)


@rules("_fused_adagrad")
def fused_adagrad(
    op: Context,
    parameter: Sym,
    gradient: Sym,
    squares: Sym,
    step: Sym,
    *,
    lr: Operand,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Sym | None = None,
    found_inf: Sym | None = None,
) -> list[Sym]:
    x, unscaled = parameter.widen(), _unscaled(op, gradient, grad_scale)
    grad = -unscaled if maximize else unscaled
    if weight_decay:
        grad = grad + x * weight_decay
    rate = _scalar(op, lr, x.dtype) / (1 + (_scalar(op, step, x.dtype) - 1) * lr_decay)
    new_squares = squares.widen() + grad * grad
    new = [x - rate * grad / (p.sqrt(new_squares) + eps), unscaled, new_squares]
    results = _unless_skipped(found_inf, [parameter, gradient, squares], new)
    # One overload declares that it writes the step count too.
    return [*results, step][: len(op.results)]


@rules("_amp_foreach_non_finite_check_and_unscale")
def check_and_unscale(
    op: Context, grad: Sym, found_inf: Sym, inverse_scale: Sym
) -> tuple[Sym, Sym]:
    grad = grad.widen()
    all_finite = p.reduce(p.is_finite(grad), "min", range(grad.ndim)).reshape([])
    return grad * _scalar(op, inverse_scale, grad.dtype), p.select(all_finite, found_inf, 1)


@rules("_amp_update_scale")
def update_scale(
    op: Context,
    scale: Sym,
    growth_tracker: Sym,
    found_inf: Sym,
    growth: float,
    backoff: float,
    interval: int,
) -> tuple[Sym, Sym]:
    overflowed = p.ne(found_inf, 0).reshape([])
    is_due = p.eq(growth_tracker + 1, interval)
    grown = p.select(is_due & p.is_finite(scale * growth), scale * growth, scale)
    return p.select(overflowed, scale * backoff, grown), p.select(
        overflowed | is_due, 0, growth_tracker + 1
    )
