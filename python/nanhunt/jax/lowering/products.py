"""Matrix products and convolutions."""

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from nanhunt.jax.core import devices
from nanhunt.jax.core.arrays import trace_type
from nanhunt.jax.lowering.context import Context
from nanhunt.jax.lowering.shapes import dilate
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Sym
from nanhunt.lowering.rules import Rules
from nanhunt.trace.dtypes import DType

rules = Rules()

_ROUNDED = {"F16": DType.FLOAT16, "BF16": DType.BFLOAT16}


def _product_type(eqn: Context, left: Sym, right: Sym) -> DType:
    if eqn.dtype is DType.BOOL:
        return DType.INT32
    is_narrower = (
        eqn.dtype.is_float and left.dtype.is_float and left.dtype.itemsize > eqn.dtype.itemsize
    )
    return left.dtype if is_narrower and left.dtype is right.dtype else eqn.dtype


def _factors(eqn: Context, left: Sym, right: Sym) -> tuple[Sym, Sym, bool]:
    """The factors, rounded as the equation's precision asks, and whether TF32 may be used."""
    dtype, precision = _product_type(eqn, left, right), eqn.params.get("precision")
    rounded: tuple[DType | None, ...] = (None, None)
    if isinstance(precision, lax.DotAlgorithmPreset) and precision.name != "DEFAULT":
        # Those that end in _X3 and the like add up several products, for nearly all of float32.
        kind = "" if "_X" in precision.name else precision.name.partition("_")[0]
        rounded, tf32 = (_ROUNDED.get(kind),) * 2, kind == "TF32"
    elif isinstance(precision, lax.DotAlgorithm):
        types = precision.lhs_precision_type, precision.rhs_precision_type
        if precision.num_primitive_operations == 1:
            rounded = tuple(trace_type(np.dtype(own)) for own in types)
        tf32 = False
    else:
        levels = set(precision) if isinstance(precision, tuple) else {lax.Precision.DEFAULT}
        tf32 = lax.Precision.HIGHEST not in levels and devices.has_tf32()
        is_one_pass = levels == {lax.Precision.DEFAULT} and devices.current().platform == "tpu"
        rounded = (DType.BFLOAT16,) * 2 if is_one_pass and left.dtype is DType.FLOAT32 else rounded
    left, right = (
        x.to(own or x.dtype).to(dtype) for x, own in zip((left, right), rounded, strict=True)
    )
    return left, right, tf32 and dtype is DType.FLOAT32


def _as_matrices(x: Sym, batch: Sequence[int], summed: Sequence[int]) -> Sym:
    """With shape `[*batch, others, summed]`."""
    others = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
    rows, columns = (math.prod(x.shape[axis] for axis in axes) for axes in (others, summed))
    leading = [x.shape[axis] for axis in batch]
    return x.permute([*batch, *others, *summed]).reshape([*leading, rows, columns])


@rules("dot_general")
def dot_general(eqn: Context, left: Sym, right: Sym) -> Sym:
    (left_summed, right_summed), (left_batch, right_batch) = eqn.param("dimension_numbers")
    left, right, tf32 = _factors(eqn, left, right)
    left = _as_matrices(left, left_batch, left_summed)
    right = _as_matrices(right, right_batch, right_summed)
    return p.dot(left, right.transposed(), tf32=tf32).reshape(eqn.shape).to(eqn.dtype)


@rules("conv_general_dilated")
def convolution(eqn: Context, x: Sym, weight: Sym) -> Sym:
    x_order, weight_order, result_order = eqn.param("dimension_numbers")
    x, weight, tf32 = _factors(eqn, x, weight)
    x, weight = x.permute(x_order), weight.permute(weight_order)
    groups, batch_groups = eqn.param("feature_group_count"), eqn.param("batch_group_count")
    if batch_groups > 1:
        groups, (batch, channels, *spatial) = batch_groups, x.shape
        x = x.reshape((groups, batch // groups, channels, *spatial)).move_axis(0, 1)
        x = x.reshape((batch // groups, groups * channels, *spatial))
    low, high = ([pair[side] for pair in eqn.param("padding")] for side in (0, 1))
    x = dilate(x, 0, eqn.param("lhs_dilation"))
    x = p.pad(x, 0, [min(amount, 0) for amount in low], [min(amount, 0) for amount in high])

    def convolve(x: Sym, weight: Sym) -> Sym:
        return p.conv(
            x,
            weight,
            strides=eqn.param("window_strides"),
            dilations=eqn.param("rhs_dilation"),
            low=[max(amount, 0) for amount in low],
            high=[max(amount, 0) for amount in high],
            groups=groups,
            tf32=tf32 or None,
        )

    if x.dtype.is_complex:
        (a, b), (c, d) = ((p.real(z), p.imag(z)) for z in (x, weight))
        result = p.make_complex(convolve(a, c) - convolve(b, d), convolve(a, d) + convolve(b, c))
    else:
        result = convolve(x, weight)
    return result.unpermute(result_order).to(eqn.dtype)
