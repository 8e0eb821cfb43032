"""The body of a collective: this rank's own part, combined with a leaf that holds the others'.

That leaf is always finite, and the op's real result is pinned. So a replay gets what the rank got,
and a what-if shows what it would have got had only its own part been bad.
"""

from functools import lru_cache
from typing import Any

import torch

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Body
from nanhunt.trace.dtypes import DType

Shape = tuple[int, ...]


def type_of_others(dtype: DType) -> DType:
    """A difference of two narrow floats need not fit their type."""
    return DType.FLOAT32 if dtype.is_inexact and dtype.itemsize < 4 else dtype


@lru_cache(maxsize=1024)
def sum_body(dtype: DType, given: Shape, result: Shape, chunk: int, scale: float) -> dict[str, Any]:
    body = Body()
    own, others = body.input(dtype, given), body.input(type_of_others(dtype), result)
    own = own.flatten().slice(0, chunk * others.size, (chunk + 1) * others.size)
    own = own.reshape(result).to(others.dtype)
    return body.finish([((own if scale == 1 else own * scale) + others).to(dtype)]).json


@lru_cache(maxsize=1024)
def gather_body(dtype: DType, given: Shape | None, result: Shape, chunk: int) -> dict[str, Any]:
    """Its inputs are what this rank gave, if anything, and the rest, if there is any."""
    body = Body()
    if given is None:
        return body.finish([body.input(dtype, result)]).json
    own, others = body.input(dtype, given).flatten(), body.input(dtype, result).flatten()
    start = chunk * own.size
    parts = [others.slice(0, 0, start), own, others.slice(0, start + own.size, None)]
    return body.finish([p.concat([x for x in parts if x.size], 0).reshape(result)]).json


def finite_part(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is finite and in row-major order."""
    finite = tensor.float().isfinite() if tensor.element_size() == 1 else tensor.isfinite()
    return (tensor if finite.all() else torch.where(finite, tensor, 0)).contiguous()
