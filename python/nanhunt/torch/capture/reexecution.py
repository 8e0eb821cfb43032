"""Runs a logged step's real kernels again, for the counts and pins that were not taken live."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals
from nanhunt.torch.capture.memory import set_flags
from nanhunt.torch.capture.pins import Pins, is_birth
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import OpCall, Ref, Value, Written
from nanhunt.torch.core.operators import (
    OperatorInfo,
    fresh_results,
    is_scratch_result,
    tensors_in,
    without_padding,
)
from nanhunt.torch.core.tensors import Metadata
from nanhunt.trace.counts import Counts


class TensorArgument(NamedTuple):
    """A tensor among a call's arguments. `ref` is None if its contents did not matter."""

    metadata: Metadata
    ref: Ref | None


@dataclass(slots=True, eq=False)
class Recipe:
    """What it takes to run a call again. A `TensorArgument` stands for each tensor."""

    info: OperatorInfo
    args: list[Any]
    kwargs: dict[str, Any]
    grad_enabled: bool
    default_dtype: torch.dtype
    random_state: tuple[torch.Generator, torch.Tensor] | None
    # For a call that is yet to be lowered.
    results: Sequence[Metadata | None] = ()
    draws: tuple[Ref, ...] = ()
    tf32: bool = False

    def refs(self) -> list[Ref | None]:
        return [x.ref for x in arguments_in([*self.args, *self.kwargs.values()])]

    @contextmanager
    def with_default_dtype(self) -> Iterator[None]:
        present = torch.get_default_dtype()
        torch.set_default_dtype(self.default_dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(present)


def without_tensors(value: Any, refs: Iterator[Ref | None]) -> Any:
    """Replaces each tensor with a `TensorArgument`. `refs` gives their contents in order."""
    if isinstance(value, torch.Tensor):
        flags = value.is_conj(), value.is_neg()
        return TensorArgument(
            Metadata.of_layout(tensors.layout_of(value), value.device, *flags), next(refs)
        )
    if isinstance(value, list | tuple):
        return [without_tensors(item, refs) for item in value]
    return value


def arguments_in(values: list[Any]) -> list[TensorArgument]:
    found = []
    for value in values:
        if type(value) is TensorArgument:
            found.append(value)
        elif type(value) is list:
            found += arguments_in(value)
    return found


def random_state(
    arguments: dict[str, Any], inputs: Sequence[torch.Tensor | None]
) -> tuple[torch.Generator, torch.Tensor]:
    """The generator that an op is about to draw from, and its state."""
    generator = arguments.get("generator")
    if generator is None:
        devices = [arguments.get("device"), *(x.device for x in inputs if x is not None)]
        generator = internals.default_generators([x for x in devices if x is not None][:1])[-1]
    return generator, generator.get_state()


def count_by_reexecution(
    calls: list[OpCall], failed: OpCall | None, pins: Pins, wanted: Iterable[Ref]
) -> dict[Ref, Counts | None]:
    """Fills in the counts of every result, and returns the counts of `wanted`.

    `failed` is the op that raised, if any. Its operands are pinned.
    """
    expiring = last_uses_by_position([*calls, *([failed] if failed else [])])
    views: dict[Value, list[Ref]] = {}
    for ref in wanted:
        views.setdefault(ref.value, []).append(ref)

    executor = Reexecutor(pins)
    counted: dict[Ref, Counts | None] = {}
    with internals.without_autocast():
        for position, call in enumerate(calls):
            executor.run(call)
            for value in expiring.get(position, ()):
                counted.update((ref, executor.count(ref)) for ref in views.pop(value, ()))
                executor.storages.pop(value, None)
    if failed is not None:
        pins.pin(executor.sources(failed), {})
    return counted | {ref: executor.count(ref) for refs in views.values() for ref in refs}


def last_uses_by_position(calls: list[OpCall]) -> dict[int, list[Value]]:
    """For the position of a call, the values that no later one needs."""
    last_uses: dict[Value, int] = {}
    for position, call in enumerate(calls):
        used = [*(ref.value for ref in _refs_of(call)), *(result.value for result in call.results)]
        last_uses.update(dict.fromkeys(used, position))
    expiring: dict[int, list[Value]] = {}
    for value, position in last_uses.items():
        expiring.setdefault(position, []).append(value)
    return expiring


def compute_again(
    calls: list[OpCall], wanted: Collection[Value], known: Mapping[Value, torch.UntypedStorage]
) -> Iterator[tuple[Value, torch.UntypedStorage]]:
    """Runs only the kernels that lead to `wanted`, from the contents that are kept or `known`."""
    last_uses: dict[Value, OpCall] = {}
    needed, chosen = set(wanted), []
    for call in reversed(calls):
        values = [result.value for result in call.results]
        if any(x in needed and x.contents is None and x not in known for x in values):
            chosen.append(call)
            for value in (*values, *(ref.value for ref in _refs_of(call))):
                needed.add(value)
                last_uses.setdefault(value, call)

    yield from ((value, known[value]) for value in wanted if value in known)
    executor = Reexecutor(Pins(0))
    executor.storages.update(known)
    with internals.without_autocast():
        for call in reversed(chosen):
            for result, storage in zip(call.results, executor.compute(call), strict=True):
                if result.value.contents is None:
                    executor.storages[result.value] = storage
                if result.value in wanted:
                    yield result.value, storage
            for value in (*(x.value for x in call.results), *(x.value for x in _refs_of(call))):
                if last_uses[value] is call:
                    executor.storages.pop(value, None)


def _refs_of(call: OpCall) -> Iterable[Ref]:
    return filter(None, call.recipe.refs()) if call.recipe else call.operands


class Reexecutor:
    def __init__(self, pins: Pins) -> None:
        self.storages: dict[Value, torch.UntypedStorage] = {}
        self._pins = pins
        self._counted_leaves: set[Ref] = set()

    def compute(self, call: OpCall) -> list[torch.UntypedStorage]:
        if call.recipe is not None:
            pairs = zip(call.results, self._execute(call.recipe), strict=True)
            return [_laid_out_as(result, tensor) for result, tensor in pairs]
        # Without a recipe, its results were stored, or it only reinterprets its operand's type.
        kept = [result.value.contents for result in call.results]
        return [self.storage(call.operands[0].value) if x is None else x for x in kept]

    def run(self, call: OpCall) -> None:
        scalars = [*call.recipe.args, *call.recipe.kwargs.values()] if call.recipe else []
        made = self.compute(call)
        for position, (result, storage) in enumerate(zip(call.results, made, strict=True)):
            self.storages[result.value] = storage
            shown = without_padding(call, position, tensors.view_of(storage, result.layout))
            if call.lowered.body is None and result.value.contents is None:
                result.value.contents = tensors.host_copy(shown.untyped_storage())
            if not is_scratch_result(call.lowered.name, position):
                counts = tensors.count(shown)
                call.results[position] = result._replace(counts=counts)
                set_flags(result.value, counts)
            if result.base is not None:
                result.value.has_nan |= result.base.has_nan
                result.value.has_inf |= result.base.has_inf
        if any(result.counts is not None and result.counts.bad for result in call.results):
            self._count_leaves(call)
            if is_birth(call.operands, call.results, scalars):
                self._pins.pin(self.sources(call), {})

    def sources(self, call: OpCall) -> list[tuple[Value, torch.UntypedStorage]]:
        return [(ref.value, self.storage(ref.value)) for ref in call.operands]

    def count(self, ref: Ref) -> Counts | None:
        return tensors.count(tensors.view_of(self.storage(ref.value), ref.layout))

    def _count_leaves(self, call: OpCall) -> None:
        for ref in call.operands:
            if ref.value.producer is None and ref not in self._counted_leaves:
                self._counted_leaves.add(ref)
                set_flags(ref.value, self.count(ref))

    def storage(self, value: Value) -> torch.UntypedStorage:
        storage = self.storages.get(value, value.contents)
        if storage is None and value.producer is None:
            nbytes = value.size * value.dtype.itemsize
            return torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
        assert storage is not None
        return storage

    def _execute(self, recipe: Recipe) -> list[torch.Tensor]:
        info = recipe.info
        # Values never change, so what the op writes to is a copy.
        template = info.bind(recipe.args, recipe.kwargs)
        targets = arguments_in([template.get(name) for name in info.written_names(template)])
        copies = {x.ref.value: self.storage(x.ref.value).clone() for x in targets if x.ref}
        args = [self.with_tensors(value, copies) for value in recipe.args]
        kwargs = {name: self.with_tensors(x, copies) for name, x in recipe.kwargs.items()}
        with (
            _with_random_state(recipe.random_state),
            torch.set_grad_enabled(recipe.grad_enabled),
            recipe.with_default_dtype(),
        ):
            returned = info.operator(*args, **kwargs)
        arguments = info.bind(args, kwargs)
        written = info.written_tensors(arguments)
        fresh = fresh_results(list(tensors_in(list(arguments.values()))), written, returned)
        return [x for x in (*written, *fresh) if x is not None and tensors.is_plain(x)]

    def with_tensors(self, value: Any, copies: dict[Value, torch.UntypedStorage]) -> Any:
        if isinstance(value, list):
            return [self.with_tensors(item, copies) for item in value]
        if not isinstance(value, TensorArgument):
            return value
        metadata, ref = value
        if ref is None:
            # The strides of a result, and so the order of its draws, may follow these.
            blank = torch.zeros(metadata.end, dtype=metadata.dtype, device=metadata.device)
            return tensors.view_of(blank.untyped_storage(), metadata.layout)
        storage = copies[ref.value] if ref.value in copies else self.storage(ref.value)
        if storage.device != metadata.device:
            storage = tensors.flat_view(storage).to(metadata.device).untyped_storage()
        tensor = tensors.view_of(storage, ref.layout)
        tensor = tensor.conj() if metadata.is_conj else tensor
        return internals.negated_view(tensor) if metadata.is_neg else tensor


def _laid_out_as(result: Written, tensor: torch.Tensor) -> torch.UntypedStorage:
    """A storage with the result in its logged layout. A re-executed op may give a smaller one."""
    storage = tensor.untyped_storage()
    is_whole = storage.nbytes() >= result.value.size * tensor.element_size()
    if is_whole and tensors.layout_of(tensor) == result.layout:
        return storage
    storage = tensor.new_zeros(max(result.value.size, result.layout.end)).untyped_storage()
    tensors.view_of(storage, result.layout).copy_(tensor.detach())
    return storage


@contextmanager
def _with_random_state(saved: tuple[torch.Generator, torch.Tensor] | None) -> Iterator[None]:
    if saved is None:
        yield
        return
    generator, state = saved
    present = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(present)
