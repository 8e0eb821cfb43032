"""The fused updates of `tf.compat.v1.train` and `tf_keras`. Keras 3 spells its updates out."""

from nanhunt.tensorflow.lowering.rules import Op, Rules
from nanhunt.trace import primitives as p
from nanhunt.trace.body import Sym

rules = Rules()


@rules("ResourceApplyGradientDescent")
def gradient_descent(op: Op, weight: Sym, rate: Sym, grad: Sym) -> Sym:
    return weight - grad * rate


@rules("ResourceApplyMomentum")
def momentum(op: Op, weight: Sym, total: Sym, rate: Sym, grad: Sym, decay: Sym) -> list[Sym]:
    total = total * decay + grad
    step = grad * rate + total * decay * rate if op.flag("use_nesterov") else total * rate
    return [weight - step, total]


@rules("ResourceApplyKerasMomentum")
def keras_momentum(op: Op, weight: Sym, speed: Sym, rate: Sym, grad: Sym, decay: Sym) -> list[Sym]:
    speed = speed * decay - grad * rate
    return [weight + (speed * decay - grad * rate if op.flag("use_nesterov") else speed), speed]


@rules("ResourceApplyAdagradV2")
def adagrad(op: Op, weight: Sym, squares: Sym, rate: Sym, epsilon: Sym, grad: Sym) -> list[Sym]:
    squares = squares + grad * grad if op.flag("update_slots") else squares
    return [weight - rate * grad / (p.sqrt(squares) + epsilon), squares]


@rules("ResourceApplyRMSProp")
def rms_prop(op: Op, weight: Sym, squares: Sym, speed: Sym, *rest: Sym) -> list[Sym]:
    rate, rho, decay, epsilon, grad = rest
    squares = squares + (grad * grad - squares) * (1 - rho)
    speed = speed * decay + grad * rate / p.sqrt(squares + epsilon)
    return [weight - speed, squares, speed]


@rules("ResourceApplyAdam")
def adam(op: Op, weight: Sym, first: Sym, second: Sym, *rest: Sym) -> list[Sym]:
    beta1_power, beta2_power, rate, beta1, beta2, epsilon, grad = rest
    rate = rate * p.sqrt(1 - beta2_power) / (1 - beta1_power)
    first = first + (grad - first) * (1 - beta1)
    second = second + (grad * grad - second) * (1 - beta2)
    step = grad * (1 - beta1) + beta1 * first if op.flag("use_nesterov") else first
    return [weight - step * rate / (p.sqrt(second) + epsilon), first, second]
