"""Lowers one call of an operator, and caches the result by its types, shapes and scalars."""

import logging
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch

from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Body, BodyError, FinishedBody, Sym
from nanhunt.lowering.composites import conjugate
from nanhunt.lowering.primitives import allow_tf32
from nanhunt.torch import internals
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import Lowered
from nanhunt.torch.core.operators import OperatorInfo, tensors_in
from nanhunt.torch.lowering.context import Context, TensorType
from nanhunt.torch.lowering.decompose import decompose
from nanhunt.torch.lowering.linalg import DEPEND_ON_LAYOUT
from nanhunt.torch.lowering.registry import apply_rule, find_rule
from nanhunt.trace.dtypes import DType

# Scalars such as the learning rate change at every step, so the cache would grow without end.
_MAX_CACHED = 16384
_MAX_ARGUMENT_TEXT = 60
_INDEXED_BY_MASKS = {"index", "index_put", "_index_put_impl"}

_cache: dict[Hashable, Lowered] = {}
_logger = logging.getLogger("nanhunt")

# A call's results: its written arguments and then the rest. None if it raised.
Results = Sequence[torch.Tensor | None] | None


def can_wait(info: OperatorInfo) -> bool:
    """Whether the call can be lowered later, from types and shapes alone, and is safe to re-run."""
    if not info.name.startswith("aten.") or info.base_name in DEPEND_ON_LAYOUT:
        return False
    return bool(find_rule(info) or internals.decomposition_of(info.operator))


def takes_masks(info: OperatorInfo) -> bool:
    return info.base_name in _INDEXED_BY_MASKS


def has_masks(info: OperatorInfo, args: Sequence[Any]) -> bool:
    """Whether it indexes with a bool mask. The body's shapes then depend on the mask's contents."""
    return takes_masks(info) and bool(_masks(args))


def lower(
    info: OperatorInfo,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    results: Results,
    draws: Sequence[torch.Tensor],
    tf32: bool,
) -> Lowered:
    true_counts = _true_counts(info, args)
    signature = _signature([args, list(kwargs.items()), results, true_counts])
    key = (info, torch.get_default_dtype(), signature, _is_contiguous(info, args), tf32)
    lowered = _cache.get(key)
    if lowered is None:
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        lowered = _cache[key] = _lower(info, args, kwargs, results, draws, true_counts)
        if tf32 and lowered.body is not None:
            allow_tf32(lowered.body)
    return lowered


def _true_counts(info: OperatorInfo, args: Sequence[Any]) -> list[int]:
    if not takes_masks(info):
        return []
    return [int(mask.count_nonzero()) for mask in _masks(args)]


def _masks(args: Sequence[Any]) -> list[torch.Tensor]:
    return [index for index in tensors_in(args[1]) if index.dtype in (torch.bool, torch.uint8)]


def _is_contiguous(info: OperatorInfo, args: Sequence[Any]) -> bool:
    return info.base_name in DEPEND_ON_LAYOUT and args[0].is_contiguous()


def _signature(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        if not tensors.is_plain(value):
            shape = None if value.is_nested else value.shape
            return value.dtype, shape, value.layout, internals.is_zero_tensor(value)
        return value.dtype, value.shape, value.is_cpu, value.is_conj(), value.is_neg()
    if isinstance(value, list | tuple):
        return tuple([_signature(item) for item in value])
    # As text, 1 differs from 1.0 and True, and NaN equals itself.
    return repr(value)


def _lower(
    info: OperatorInfo,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    results: Results,
    draws: Sequence[torch.Tensor],
    true_counts: list[int],
) -> Lowered:
    arguments = info.bind(args, kwargs)
    named = [pair for item in arguments.items() for pair in _named_operands(*item)]
    names = [name for name, _ in named] + ["draw"] * len(draws)
    text = _describe_arguments(arguments)
    is_fetch = results is not None and not results
    if not is_fetch:
        try:
            body = _build_body(info, args, kwargs, results, draws, true_counts)
        except Exception:
            _logger.debug("%s is opaque", info.name, exc_info=True)
        else:
            used_names = tuple(names[position] for position in body.used_inputs)
            return Lowered(info.name, "compute", body.json, body.used_inputs, used_names, text)
    used = tuple(
        position
        for position, (name, tensor) in enumerate(named)
        if tensors.plain_part(tensor) is not None and name.split(".")[0] not in info.overwritten
    )
    used_names = tuple(names[position] for position in used)
    return Lowered(info.name, "fetch" if is_fetch else "opaque", None, used, used_names, text)


def _named_operands(name: str, argument: Any) -> list[tuple[str, torch.Tensor]]:
    found = list(tensors_in(argument))
    if len(found) == 1:
        return [(name, found[0])]
    return [(f"{name}.{position}", tensor) for position, tensor in enumerate(found)]


def _describe_arguments(arguments: dict[str, Any]) -> str:
    parts = []
    for name, value in arguments.items():
        is_noise = value is None or name in ("device", "layout", "pin_memory", "generator")
        if not is_noise and next(tensors_in(value), None) is None:
            parts.append(f"{name}={str(value)[:_MAX_ARGUMENT_TEXT]}")
    return ", ".join(parts)


def _build_body(
    info: OperatorInfo,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    results: Results,
    draws: Sequence[torch.Tensor],
    true_counts: list[int],
) -> FinishedBody:
    body = Body()
    real_tensors = list(tensors_in([args, list(kwargs.values()), results]))
    op = Context(body, [_result_type(result) for result in results or ()])
    op.in_place = "self" in info.written
    op.is_contiguous = _is_contiguous(info, args)
    op.on_cpu = all(tensor.is_cpu for tensor in real_tensors)
    sym_args = _symbolic(body, args)
    sym_kwargs = {name: _symbolic(body, value) for name, value in kwargs.items()}
    op.draws = _symbolic(body, draws)
    if true_counts:
        masks = [x for x in sym_args[1] if x is not None and x.dtype in (DType.BOOL, DType.UINT8)]
        op.true_counts = dict(zip(masks, true_counts, strict=True))
    rule = find_rule(info)
    if rule is None:
        return body.finish(decompose(info, op, sym_args, sym_kwargs))
    outputs = apply_rule(rule, info, op, sym_args, sym_kwargs)
    if results is not None:
        real = [result for result in results if result is not None]
        outputs = [_apply_lazy_flags(*pair) for pair in zip(outputs, real, strict=True)]
    return body.finish(outputs)


def _result_type(result: torch.Tensor | None) -> TensorType | None:
    if result is None:
        return None
    if not tensors.is_plain(result):
        raise BodyError("a trace cannot hold the result")
    return TensorType(tensors.DTYPES[result.dtype], tuple(result.shape))


def _symbolic(body: Body, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_symbolic(body, item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    x = body.input(tensors.DTYPES[value.dtype], tuple(value.shape))
    if internals.is_zero_tensor(value):
        return x.full(0, x.shape)
    if not tensors.is_plain(value):
        raise BodyError("a trace cannot hold an operand")
    return _apply_lazy_flags(x, value)


def _apply_lazy_flags(x: Sym, tensor: torch.Tensor) -> Sym:
    """Applies a tensor's lazy conjugation or negation. Applying it again undoes it."""
    x = conjugate(x) if tensor.is_conj() else x
    return -x if tensor.is_neg() else x


def lower_resolution(tensor: torch.Tensor) -> Lowered:
    """An op that turns the memory of a lazily conjugated or negated tensor into its values."""
    body = Body()
    name = "aten.resolve_conj" if tensor.is_conj() else "aten.resolve_neg"
    return Lowered(name, body=body.finish([_symbolic(body, tensor)]).json)


@lru_cache(maxsize=1024)
def lower_allocation(dtype: DType, size: int) -> Lowered:
    """An identity op on uninitialised memory, so that a report can show where it was allocated."""
    body = Body()
    return Lowered("aten.empty", body=body.finish([body.input(dtype, [size])]).json)


def lower_reinterpretation(source: DType, size: int, target: DType) -> tuple[Lowered, int, int]:
    """Reads a buffer as another type. Also gives the sizes of the operand and the result."""
    unit = max(source.itemsize, target.itemsize)
    nbytes = size * source.itemsize // unit * unit
    used, made = nbytes // source.itemsize, nbytes // target.itemsize
    body = Body()
    x = body.input(source, [used])
    # Unlike a bitcast, the complex primitives let blame follow an element.
    if source.is_complex and target is source.real_type:
        name, y = "aten.view_as_real", p.concat([p.real(x).unsqueeze(1), p.imag(x).unsqueeze(1)], 1)
    elif target.is_complex and source is target.real_type:
        name, y = (
            "aten.view_as_complex",
            p.make_complex(x.slice(0, 0, None, 2), x.slice(0, 1, None, 2)),
        )
    else:
        name, y = "aten.view", p.bitcast(x, target, [made])
    return Lowered(name, body=body.finish([y.flatten()]).json), used, made
