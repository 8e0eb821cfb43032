"""Logs an ordinary op as cheaply as possible, and does the rest only if the step is written.

`nanhunt record` runs this for every op, just after a kernel has emptied the CPU's caches. So it
reads little, and makes few objects for the garbage collector to visit. A call is completed in three
stages:

    `log`             its site, and one flat list with its arguments
    `expand`          its results, its recipe, and as operands all that it may have read
    `lower_deferred`  its body, and the operands that the body reads
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from nanhunt.torch import lowering
from nanhunt.torch.capture import updates
from nanhunt.torch.capture.memory import Memory, result_of
from nanhunt.torch.capture.reexecution import Recipe, TensorArgument, arguments_in, random_state
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import CallSite, Lowered, OpCall, Ref, Value
from nanhunt.torch.core.operators import OperatorInfo, tensors_in
from nanhunt.torch.core.tensors import Metadata, cached_metadata

_NEVER_TENSORS = frozenset({int, float, bool, type(None), str, torch.dtype, torch.device})
# Marks the operands and results of a call that has not been expanded.
_NOTHING: Any = ()
_HEAD = 7
_ITEM = "_local_scalar_dense"


class Plan(NamedTuple):
    """What all deferred calls of one operator share."""

    info: OperatorInfo
    # A placeholder until `lower_deferred`.
    lowered: Lowered
    has_draws: bool
    is_product: bool
    # Whether only some of its calls can be deferred.
    is_indexing: bool


class _UnusualError(Exception):
    pass


@cache
def plan_of(info: OperatorInfo) -> Plan | None:
    """None for an op that has to be lowered as it runs."""
    if info.written not in ((), ("self",)) or info.writes_statistics:
        return None
    if not (info.base_name == _ITEM or (info.returns_tensors and lowering.can_wait(info))):
        return None
    return Plan(
        info,
        Lowered(info.name, "deferred"),
        has_draws=lowering.has_draws(info),
        is_product=lowering.is_product(info),
        is_indexing=info.is_gather or lowering.takes_masks(info),
    )


def begin(
    memory: Memory, plan: Plan, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Any] | None:
    """Saves a call's arguments before it runs. None if one of them needs the full path.

    The first `_HEAD` items of the list are the results, which `log` fills in, and the settings that
    the kernel depends on. The arguments follow. A tensor takes two items: its metadata, and its
    value or producer.
    """
    info = plan.info
    tf32 = plan.is_product and lowering.may_use_tf32(info, args)
    state = info.is_random and random_state(info.bind(args, kwargs), list(tensors_in(args)))
    grad_enabled, dtype = torch.is_grad_enabled(), torch.get_default_dtype()
    entry = [None, plan, grad_enabled, dtype, tf32, state, tuple(kwargs)]
    try:
        if info.reads_only_shape and (metadata := cached_metadata(args[0])):
            entry += (metadata, None)
            _take(memory, args[1:], entry, False)
        else:
            _take(memory, args, entry, bool(info.overwritten))
        if kwargs:
            _take(memory, kwargs.values(), entry, False)
    except _UnusualError:
        return None
    if info.written:
        target = args[0]
        if type(target) is list and len(target) != 1:
            return None
        if not memory.save_before_write(target[0] if type(target) is list else target):
            return None
    return entry


def log(
    memory: Memory, entry: list[Any], site: CallSite, args: Any, returned: Any
) -> OpCall | None:
    """Logs a call that has run. None, with nothing logged, if a result needs the full path."""
    plan: Plan = entry[1]
    call = OpCall(plan.lowered, site, _NOTHING, _NOTHING, entry)
    if plan.info.written:
        is_list = type(args[0]) is list
        returned, entry[0] = (args[0][0], entry[_HEAD][0]) if is_list else (args[0], entry[_HEAD])
        memory.overwrite(call, returned, entry[0])
    elif type(returned) is torch.Tensor:
        metadata = entry[0] = cached_metadata(returned)
        if metadata is None or not memory.add_result(call, returned, metadata):
            return None
    elif isinstance(returned, int | float):
        if not math.isfinite(returned):
            return None
        entry[0], call.results = [], []
    else:
        entry[0] = [_metadata_of_new(memory, item) for item in returned]
        made = [item for item in returned if item is not None]
        if not made or len(list(filter(None, entry[0]))) < len(made):
            return None
        call.results = [memory.commit(tensor, None, call, None) for tensor in made]
    if plan.has_draws:
        expand(call)
        results = [returned] if isinstance(returned, torch.Tensor) else returned
        for draw in map(memory.read, lowering.random_draws(plan.info, results)):
            draw.value.is_random = True
            memory.limit_gpu_memory(draw.value)
            call.recipe.draws += (draw,)
    memory.calls.append(call)
    site.call = call
    return call


def random_state_in(entry: list[Any]) -> Any:
    return entry[5] or None


def _metadata_of_new(memory: Memory, item: Any) -> Metadata | None:
    metadata = cached_metadata(item) if type(item) is torch.Tensor else None
    return None if metadata is None or memory.was_used(item) else metadata


def _take(memory: Memory, values: Any, taken: list[Any], overwrites_first: bool) -> None:
    for value in values:
        if type(value) in _NEVER_TENSORS:
            taken.append(value)
        elif isinstance(value, torch.Tensor):
            metadata = cached_metadata(value)
            source = metadata and memory.source_of(value, metadata)
            if source is None and not (overwrites_first and metadata and tensors.is_plain(value)):
                raise _UnusualError
            taken += (metadata, source)
        elif type(value) is list and value and type(value[0]) is not int:
            taken.append([])
            _take(memory, value, taken[-1], overwrites_first)
        else:
            # The garbage collector stops tracking a tuple of numbers, but never a list.
            taken.append(tuple(value) if type(value) is list else value)
        overwrites_first = False


def expand(call: OpCall) -> OpCall:
    """Gives a deferred call its operands, results and recipe. Any other call is left as it is."""
    if call.operands is not _NOTHING:
        return call
    results, plan, grad_enabled, dtype, tf32, state, names = call.recipe[:_HEAD]
    if call.results is _NOTHING:
        result_of(call)
    values = list(_with_arguments(iter(call.recipe[_HEAD:])))
    given = len(values) - len(names)
    kwargs = dict(zip(names, values[given:], strict=True))
    call.recipe = Recipe(plan.info, values[:given], kwargs, grad_enabled, dtype, state or None)
    call.recipe.results = results if type(results) is list else [results]
    call.recipe.tf32 = tf32
    read = arguments_in(values)[len(plan.info.overwritten) :]
    call.operands = [argument.ref for argument in read if argument.ref]
    return call


def _with_arguments(items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        if type(item) is Metadata:
            source: OpCall | Value | None = next(items)
            value = result_of(source) if isinstance(source, OpCall) else source
            yield TensorArgument(item, None if value is None else Ref(value, item.layout))
        elif type(item) is list:
            yield list(_with_arguments(iter(item)))
        else:
            yield list(item) if type(item) is tuple else item


def lower_deferred(calls: list[OpCall]) -> None:
    """Gives each deferred call its body. An opaque one gets its results by re-execution."""
    for call in calls:
        if call.lowered.kind == "deferred":
            recipe: Recipe = expand(call).recipe
            kwargs = {name: _stand_in(value) for name, value in recipe.kwargs.items()}
            draws = [Metadata.of_layout(draw.layout, torch.device("cpu")) for draw in recipe.draws]
            args, results, drawn = map(_stand_in, (recipe.args, recipe.results, draws))
            with recipe.with_default_dtype():
                lowered = lowering.lower(recipe.info, args, kwargs, results, drawn, recipe.tf32)
            refs = [*recipe.refs(), *recipe.draws]
            operands = [ref for position in lowered.used if (ref := refs[position])]
            if len(operands) < len(lowered.used):
                raise ValueError(f"{lowered.name} reads memory that it was taken to overwrite")
            call.lowered, call.operands = lowered, operands
            call.recipe = recipe if call.results else None
            updates.note_accumulation(call, recipe.info)


def _stand_in(value: Any) -> Any:
    """Replaces each tensor's metadata with a tensor of that shape, which has one real element."""
    if type(value) is list:
        return list(map(_stand_in, value))
    value = value.metadata if isinstance(value, TensorArgument) else value
    if not isinstance(value, Metadata):
        return value
    return torch.empty((), dtype=value.dtype, device=value.device).expand(value.layout.shape)
