"""What a rule is given, and the helpers that all rules share.

A rule takes a `Context` and then the operator's arguments, with a `Sym` for each tensor. It is
registered under the operator's name without a trailing underscore, and serves the in-place, `out=`
and `_foreach` forms too. It returns the written arguments, in order, and then the other results.
It may leave a result in float32, which is rounded once to the real type.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from nanhunt.lowering.body import Body, BodyError, Operand, Sym
from nanhunt.torch.core.tensors import DTYPES, TORCH_DTYPES
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Shape

Dims = int | Sequence[int] | None


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape


@dataclass
class Context:
    body: Body
    # None for a result that was not asked for. Empty if the op raised.
    results: Sequence[TensorType | None]
    on_cpu: bool = True
    in_place: bool = False
    # Whether the first argument is contiguous. Set only for `linalg.DEPEND_ON_LAYOUT`.
    is_contiguous: bool = False
    # Recorded choices: a random op's numbers, a factorisation's signs, or a sort's order of ties.
    draws: Sequence[Sym] = ()
    # How many elements are true in each mask that is used as an index.
    true_counts: dict[Sym, int] = field(default_factory=dict)

    @property
    def result(self) -> TensorType:
        if not self.results or self.results[0] is None:
            raise BodyError("the op has no result")
        return self.results[0]


def _category(dtype: DType) -> int:
    """PyTorch ranks bool below integers, floats and complex numbers, whatever their sizes."""
    return 3 if dtype.is_complex else 2 if dtype.is_float else 1 if dtype.is_integer else 0


def _scalar_type(value: Operand) -> DType:
    if isinstance(value, bool | int):
        return DType.BOOL if isinstance(value, bool) else DType.INT64
    default = DTYPES[torch.get_default_dtype()]
    return default.complex_type if isinstance(value, complex) else default


def _promote_pair(first: DType, second: DType) -> DType:
    if first is second:
        return first
    return DTYPES[torch.promote_types(TORCH_DTYPES[first], TORCH_DTYPES[second])]


def promoted_type(*args: Operand) -> DType:
    """PyTorch's promotion: 0-d tensors, then scalars, count only if of a higher category."""
    tiers = (
        [arg.dtype for arg in args if isinstance(arg, Sym) and arg.ndim > 0],
        [arg.dtype for arg in args if isinstance(arg, Sym) and arg.ndim == 0],
        [_scalar_type(arg) for arg in args if not isinstance(arg, Sym)],
    )
    result, *others = [functools.reduce(_promote_pair, tier) for tier in tiers if tier]
    for other in others:
        if _category(other) > _category(result):
            result = result.complex_type if other.is_complex and result.is_float else other
    return result


def as_type(op: Context, value: Operand, dtype: DType) -> Sym:
    return value.to(dtype) if isinstance(value, Sym) else op.body.constant(value, dtype)


def promote(op: Context, *args: Operand, to_float: bool = False) -> list[Sym]:
    """The arguments in the type that an element-by-element kernel computes in."""
    dtype = promoted_type(*args)
    if to_float and not dtype.is_inexact:
        dtype = DTYPES[torch.get_default_dtype()]
    return [as_type(op, arg, dtype.compute_type) for arg in args]


def axes_of(x: Sym, dims: Dims) -> list[int]:
    """No dimensions mean all of them. A 0-d tensor accepts 0 and -1, and has none."""
    dims = [dims] if isinstance(dims, int) else dims
    if not dims or x.ndim == 0:
        return list(range(x.ndim))
    return sorted(x.axis(dim) for dim in dims)


def at_least_1d(x: Sym) -> Sym:
    return x if x.ndim else x.reshape([1])


def per_axis(values: int | Sequence[int], rank: int) -> Shape:
    """An argument such as `stride`, which may give one number for all axes."""
    values = [values] if isinstance(values, int) else values
    return tuple(values) * rank if len(values) == 1 else tuple(values)
