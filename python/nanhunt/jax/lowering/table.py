"""The rules that turn JAX's primitives into ours, and the body of an op."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nanhunt.jax.core.program import Eqn, Fill, Op, Var
from nanhunt.lowering.body import Body, BodyError, FinishedBody, Sym
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Shape


class Context(NamedTuple):
    """An equation as a rule sees it. `dtype` and `shape` are those of the first result."""

    body: Body
    name: str
    params: Mapping[str, Any]
    dtype: DType
    shape: Shape
    # Whether a gather's indexes are class labels.
    reads_labels: bool

    def param(self, name: str, default: Any = None) -> Any:
        return _plain(self.params.get(name, default))


def _plain(value: Any) -> Any:
    """With Python's integers in place of NumPy's, which JSON does not take."""
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple)(map(_plain, value))
    return value


Rule = Callable[..., Sym | Sequence[Sym]]
_R = TypeVar("_R", bound=Rule)

RULES: dict[str, Rule] = {}
# These take a constant as a scalar, whatever its shape in the jaxpr.
_BROADCASTING: set[str] = set()


def rules(*names: str, broadcasts: bool = False) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        RULES.update(dict.fromkeys(names, rule))
        _BROADCASTING.update(names if broadcasts else ())
        return rule

    return register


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
    broadcasts = eqn.name in _BROADCASTING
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
