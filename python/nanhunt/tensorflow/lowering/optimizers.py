"""The fused updates of `tf.compat.v1.train` and `tf_keras`. Keras 3 spells its updates out."""

import functools

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rule, Rules
from nanhunt.tensorflow.lowering.context import Context

rules = Rules()


@rules("ResourceApplyGradientDescent")
def gradient_descent(op: Context, weight: Sym, rate: Sym, grad: Sym) -> Sym:
    return weight - grad * rate


@rules("ResourceApplyMomentum")
def momentum(op: Context, weight: Sym, total: Sym, rate: Sym, grad: Sym, decay: Sym) -> list[Sym]:
    total = total * decay + grad
    step = grad * rate + total * decay * rate if op.flag("use_nesterov") else total * rate
    return [weight - step, total]


@rules("ResourceApplyKerasMomentum")
def keras_momentum(
    op: Context, weight: Sym, velocity: Sym, rate: Sym, grad: Sym, decay: Sym
) -> list[Sym]:
    velocity = velocity * decay - grad * rate
    return [
        weight + (velocity * decay - grad * rate if op.flag("use_nesterov") else velocity),
        velocity,
    ]


@rules("ResourceApplyAdagradV2")
def adagrad(
    op: Context, weight: Sym, squares: Sym, rate: Sym, epsilon: Sym, grad: Sym
) -> list[Sym]:
    squares = squares + grad * grad if op.flag("update_slots") else squares
    return [weight - rate * grad / (p.sqrt(squares) + epsilon), squares]


@rules("ResourceApplyRMSProp")
def rms_prop(op: Context, weight: Sym, squares: Sym, velocity: Sym, *rest: Sym) -> list[Sym]:
    rate, rho, decay, epsilon, grad = rest
    squares = squares + (grad * grad - squares) * (1 - rho)
    velocity = velocity * decay + grad * rate / p.sqrt(squares + epsilon)
    return [weight - velocity, squares, velocity]


@rules("ResourceApplyAdam")
def adam(op: Context, weight: Sym, first: Sym, second: Sym, *rest: Sym) -> list[Sym]:
    beta1_power, beta2_power, rate, beta1, beta2, epsilon, grad = rest
    rate = rate * p.sqrt(1 - beta2_power) / (1 - beta1_power)
    first = first + (grad - first) * (1 - beta1)
    second = second + (grad * grad - second) * (1 - beta2)
    step = grad * (1 - beta1) + beta1 * first if op.flag("use_nesterov") else first
    return [weight - step * rate / (p.sqrt(second) + epsilon), first, second]


@rules("ResourceApplyAdagrad")
def old_adagrad(op: Context, weight: Sym, squares: Sym, rate: Sym, grad: Sym) -> list[Sym]:
    squares = squares + grad * grad if op.flag("update_slots") else squares
    return [weight - grad * rate * p.rsqrt(squares), squares]


@rules("ResourceApplyCenteredRMSProp")
def centered_rms_prop(op: Context, weight: Sym, mean: Sym, squares: Sym, *rest: Sym) -> list[Sym]:
    velocity, rate, rho, decay, epsilon, grad = rest
    squares = squares + (grad * grad - squares) * (1 - rho)
    mean = mean + (grad - mean) * (1 - rho)
    velocity = velocity * decay + grad * rate / p.sqrt(squares - mean * mean + epsilon)
    return [weight - velocity, mean, squares, velocity]


@rules("ResourceApplyAdadelta")
def adadelta(op: Context, weight: Sym, squares: Sym, steps: Sym, *rest: Sym) -> list[Sym]:
    rate, rho, epsilon, grad = rest
    squares = squares * rho + grad * grad * (1 - rho)
    step = p.sqrt(steps + epsilon) * p.rsqrt(squares + epsilon) * grad
    return [weight - step * rate, squares, steps * rho + step * step * (1 - rho)]


@rules("ResourceApplyAdaMax")
def ada_max(op: Context, weight: Sym, first: Sym, peak: Sym, *rest: Sym) -> list[Sym]:
    beta1_power, rate, beta1, beta2, epsilon, grad = rest
    first = first + (grad - first) * (1 - beta1)
    peak = p.maximum(beta2 * peak, abs(grad))
    return [weight - rate / (1 - beta1_power) * (first / (peak + epsilon)), first, peak]


@rules("ResourceApplyFtrl", "ResourceApplyFtrlV2")
def ftrl(op: Context, weight: Sym, squares: Sym, linear: Sym, grad: Sym, *rest: Sym) -> list[Sym]:
    rate, l1, l2, *shrinkage, power = rest
    new_squares = squares + grad * grad
    grad = grad + 2 * shrinkage[0] * weight if shrinkage else grad
    root, new_root = p.power(squares, -power), p.power(new_squares, -power)
    if op.flag("multiply_linear_by_lr"):
        linear = linear + (grad * rate - (new_root - root) * weight)
        l1, scale = l1 * rate, new_root + 2 * l2 * rate
    else:
        linear = linear + (grad - (new_root - root) / rate * weight)
        scale = new_root / rate + 2 * l2
    shrunk = (l1 * p.sign(linear) - linear) / scale
    return [p.select(abs(linear) > l1, shrunk, 0), new_squares, linear]


def _on_rows(rule: Rule, variables: int, index_at: int, op: Context, *inputs: Sym) -> list[Sym]:
    """Applies a dense rule to the indexed rows. The optimizers have merged repeated rows."""
    wholes, index = inputs[:variables], inputs[index_at]
    rows = [p.gather(whole, [index]) for whole in wholes]
    rows = rule(op, *rows, *inputs[variables:index_at], *inputs[index_at + 1 :])
    return [p.scatter(x, new, [index], "set") for x, new in zip(wholes, rows, strict=True)]


# For each sparse update: how many variables it takes, and the position of its indices.
_SPARSE = {
    "Momentum": (2, 4),
    "KerasMomentum": (2, 4),
    "Adagrad": (2, 4),
    "AdagradV2": (2, 5),
    "RMSProp": (3, 8),
    "CenteredRMSProp": (4, 9),
    "Adadelta": (3, 7),
    "Ftrl": (3, 4),
    "FtrlV2": (3, 4),
}
for _name, _layout in _SPARSE.items():
    _dense = rules[f"ResourceApply{_name}"]
    rules[f"ResourceSparseApply{_name}"] = functools.partial(_on_rows, _dense, *_layout)
