"""Primitives that create or rearrange tensors."""

from collections.abc import Sequence

from nanhunt.jax.lowering.context import Context
from nanhunt.lowering import indexing
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Operand, Sym
from nanhunt.lowering.rules import Rules
from nanhunt.trace.dtypes import DType

rules = Rules()


@rules("broadcast_in_dim")
def broadcast_in_dim(eqn: Context, x: Sym) -> Sym:
    strides = [0] * len(eqn.shape)
    for size, stride, axis in zip(
        x.shape, x.strides, eqn.param("broadcast_dimensions"), strict=True
    ):
        strides[axis] = 0 if size == 1 else stride
    return x.restride(eqn.shape, strides)


@rules("reshape", "squeeze")
def reshape(eqn: Context, x: Sym) -> Sym:
    order = eqn.param("dimensions") if eqn.name == "reshape" else None
    return (x if order is None else x.permute(order)).reshape(eqn.shape)


@rules("transpose")
def transpose(eqn: Context, x: Sym) -> Sym:
    return x.permute(eqn.param("permutation"))


@rules("rev")
def reverse(eqn: Context, x: Sym) -> Sym:
    return x.reverse(*eqn.param("dimensions"))


@rules("slice")
def slice_(eqn: Context, x: Sym) -> Sym:
    steps = eqn.param("strides") or (1,) * x.ndim
    bounds = zip(eqn.param("start_indices"), eqn.param("limit_indices"), steps, strict=True)
    for axis, (start, stop, step) in enumerate(bounds):
        x = x.slice(axis, start, stop, step)
    return x


@rules("split")
def split(eqn: Context, x: Sym) -> list[Sym]:
    return indexing.split(x, eqn.param("axis"), eqn.param("sizes"))


@rules("unstack")
def unstack(eqn: Context, x: Sym) -> list[Sym]:
    return indexing.unstack(x, eqn.param("axis"))


@rules("concatenate")
def concatenate(eqn: Context, *parts: Sym) -> Sym:
    return p.concat(parts, eqn.param("dimension"))


@rules("stack")
def stack(eqn: Context, *parts: Sym) -> Sym:
    return indexing.stack(parts, eqn.param("axis"))


@rules("tile")
def tile(eqn: Context, x: Sym) -> Sym:
    return indexing.tile(x, eqn.param("reps"))


@rules("iota")
def iota(eqn: Context) -> Sym:
    axis = eqn.param("dimension")
    positions = eqn.body.iota(eqn.shape[axis], DType.INT64).to(eqn.dtype)
    return positions.along(axis, len(eqn.shape)).broadcast(eqn.shape)


@rules("bitcast_convert_type")
def bitcast(eqn: Context, x: Sym) -> Sym:
    return p.bitcast(x, eqn.dtype, eqn.shape)


def dilate(x: Sym, value: Operand, factors: Sequence[int]) -> Sym:
    """Puts `factor - 1` copies of the value between neighbours, along the last axes."""
    for axis, factor in enumerate(factors, start=x.ndim - len(factors)):
        size = x.shape[axis]
        if factor > 1 and size > 1:
            after = [factor - 1] + [0] * (x.ndim - axis - 1)
            spaced = p.pad(x.unsqueeze(axis + 1), value, [0] * len(after), after)
            joined = spaced.reshape((*x.shape[:axis], size * factor, *x.shape[axis + 1 :]))
            x = joined.slice(axis, 0, (size - 1) * factor + 1)
    return x


@rules("pad")
def pad(eqn: Context, x: Sym, value: Sym) -> Sym:
    config = eqn.param("padding_config")
    x = dilate(x, value, [interior + 1 for _, _, interior in config])
    return p.pad(x, value, [low for low, _, _ in config], [high for _, high, _ in config])
