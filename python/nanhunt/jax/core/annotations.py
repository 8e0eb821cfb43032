"""Keeps three facts that JAX drops while it traces a function. None changes what is computed.

- The source line of a hand-written derivative: JAX gives it that of the differentiated call.
- The value of a scalar before it was rounded to a 16-bit type.
- The axis that a vmap maps.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nanhunt.jax import internals
from nanhunt.jax.core.arrays import trace_type

_MAX_SCALARS = 100_000
# By the identity of the rounded scalar, which the entry keeps alive.
_before_rounding: OrderedDict[int, tuple[Any, float]] = OrderedDict()


class RuleScope(str):
    """Marks, in a name stack, the equations of a hand-written derivative."""

    call_site: Any = None


class Vmap(str):
    """Replaces the name "vmap" in a name stack, to tell vmaps apart and to hold their axes."""

    size = 0
    # The mapped axis of each argument, by dtype kind and shape. None if it is not mapped.
    arguments: dict[tuple[Any, tuple[int, ...]], list[int | None]]


def _wrap_mapping(original: Callable[..., Any]) -> Callable[..., Any]:
    def to_elt(trace: Any, get_index: Any, x: Any, axis: Any) -> Any:
        element, stack = original(trace, get_index, x, axis), internals.current_names()
        if stack and stack[-1].name == "vmap" and isinstance(x, jax.Array | np.ndarray):
            vmap = stack[-1].name
            if not isinstance(vmap, Vmap):
                vmap = Vmap(vmap)
                vmap.arguments = {}
                internals.rename_transform(vmap)
            axis = axis % x.ndim if isinstance(axis, int) else None
            vmap.size = vmap.size if axis is None else x.shape[axis]
            vmap.arguments.setdefault((getattr(x.dtype, "kind", None), x.shape), []).append(axis)
        return element

    return to_elt


def _scope_here() -> RuleScope:
    scope = RuleScope("custom_rule")
    scope.call_site = internals.current_source_info().traceback
    return scope


def _run_rule(scope: RuleScope, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with internals.fresh_source(scope):
        return rule(*args, **kwargs)


# The frames outside this one belong to JAX's transformation, not to the derivative.
RULE_BOUNDARY = _run_rule.__code__


def _wrap_custom_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def process_custom_call(trace: Any, primitive: Any, fun: Any, *args: Any, **kwargs: Any) -> Any:
        if internals.is_from_jax(fun):
            return original(trace, primitive, fun, *args, **kwargs)
        return _run_rule(_scope_here(), original, trace, primitive, fun, *args, **kwargs)

    return process_custom_call


def _wrap_transpose(original: Callable[..., Any]) -> Callable[..., Any]:
    def transpose(*args: Any, bwd: Any, **kwargs: Any) -> Any:
        if internals.is_from_jax(bwd):
            return original(*args, bwd=bwd, **kwargs)
        return _run_rule(_scope_here(), original, *args, bwd=bwd, **kwargs)

    return transpose


def _note_rounding(exact: Any, rounded: Any) -> None:
    dtype = trace_type(getattr(rounded, "dtype", None))
    if dtype is None or dtype is dtype.compute_type or np.ndim(rounded) > 0:
        return
    if isinstance(exact, jax.core.Tracer) or np.iscomplexobj(exact):
        return
    _before_rounding[id(rounded)] = (rounded, unrounded(exact))
    if len(_before_rounding) > _MAX_SCALARS:
        _before_rounding.popitem(last=False)


def _wrap_folding(original: Callable[..., Any]) -> Callable[..., Any]:
    def fold(constants: Any, *args: Any) -> Any:
        folded = original(constants, *args)
        if folded is not None:
            _note_rounding(constants[0], folded[0])
        return folded

    return fold


def unrounded(scalar: Any) -> Any:
    """A scalar of a jaxpr as a Python number, from before JAX rounded it if that was seen."""
    entry = _before_rounding.get(id(scalar))
    return np.asarray(scalar).item() if entry is None else entry[1]


@functools.cache
def install() -> None:
    """Is never undone, since a function is traced long before its step is recorded."""
    if internals.names.has(internals.RULES):
        for owner, name in filter(None, internals.CUSTOM_CALLS):
            setattr(owner, name, _wrap_custom_call(getattr(owner, name)))
        _wrap_rule(internals.CUSTOM_TRANSPOSE, _wrap_transpose)
        if (place := internals.MAPPED_ARGUMENT) is not None:
            setattr(*place, _wrap_mapping(getattr(*place)))
    _wrap_rule(internals.CONVERSION_FOLDING, _wrap_folding)


def _wrap_rule(place: tuple[Any, Any] | None, wrap: Callable[[Any], Any]) -> None:
    if place is not None:
        rules, key = place
        rules[key] = wrap(rules[key])
