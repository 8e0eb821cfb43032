"""Builds the body of an op from the rules of its equations."""

from collections.abc import Mapping

from nanhunt.jax.core.program import Eqn, Fill, Op, Var
from nanhunt.jax.lowering.context import Context
from nanhunt.jax.lowering.registry import BROADCASTING, RULES
from nanhunt.lowering.body import Body, BodyError, FinishedBody, Sym
from nanhunt.trace.dtypes import DType


def lower(op: Op, reads_labels: bool = False) -> FinishedBody:
    """Raises BodyError if the op has to be opaque."""
    body = Body()
    values = {var: body.input(_type_of(var), var.shape) for var in op.inputs}
    for eqn in op.eqns:
        values.update(zip(eqn.outputs, _apply(body, eqn, values, reads_labels), strict=True))
    return body.finish([values[var] for var in op.outputs])


def _type_of(var: Var) -> DType:
    if var.dtype is None:
        raise BodyError(f"a trace has no type {var.jax_type}")
    return var.dtype


def _apply(body: Body, eqn: Eqn, values: Mapping[Var, Sym], reads_labels: bool) -> list[Sym]:
    if eqn.name not in RULES:
        raise BodyError(f"no rule for {eqn.name}")
    broadcasts = eqn.name in BROADCASTING
    args = [
        body.constant(var.value, _type_of(var)).broadcast(() if broadcasts else var.shape)
        if isinstance(var, Fill)
        else values[var]
        for var in eqn.inputs
    ]
    first = eqn.outputs[0]
    context = Context(body, eqn.name, eqn.params, _type_of(first), first.shape, reads_labels)
    made = RULES[eqn.name](context, *args)
    results = []
    for result, var in zip([made] if isinstance(made, Sym) else made, eqn.outputs, strict=True):
        result = result.broadcast(var.shape) if broadcasts else result
        if (result.dtype, result.shape) != (var.dtype, var.shape):
            raise BodyError(f"the rule for {eqn.name} gave {result}, not {var.dtype}{var.shape}")
        results.append(result)
    return results
