"""The body of a collective: this rank's own part, combined with a leaf that holds the others'.

That leaf is always finite, and the op's real result is pinned. So a replay gives what the rank
really received, and a what-if shows what it would have received had the other ranks been finite.
"""

from functools import lru_cache
from typing import Any

import torch

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Body
from nanhunt.trace.dtypes import DType

Shape = tuple[int, ...]


def type_of_others(dtype: DType) -> DType:
    """The others' part is the result less the own part, which may not fit a narrow float."""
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
    """Its inputs are this rank's part, if it gave one, and then the whole result."""
    body = Body()
    if given is None:
        return body.finish([body.input(dtype, result)]).json
    own, others = body.input(dtype, given).flatten(), body.input(dtype, result).flatten()
    start = chunk * own.size
    parts = [others.slice(0, 0, start), own, others.slice(0, start + own.size, None)]
    return body.finish([p.concat([x for x in parts if x.size], 0).reshape(result)]).json


def finite_part(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor with 0 for NaN and Inf. It copies only if it has to."""
    finite = tensor.float().isfinite() if tensor.element_size() == 1 else tensor.isfinite()
    return (tensor if finite.all() else torch.where(finite, tensor, 0)).contiguous()
