"""Counts and pins for a step that was recorded without them, by running its real kernels again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals, tensors
from nanhunt.torch.log import Call, Ref, Value, Written
from nanhunt.torch.memory import set_flags
from nanhunt.torch.operators import OperatorInfo, fresh_results, is_scratch_result, tensors_in
from nanhunt.torch.pins import Pins, is_birth


class _Argument(NamedTuple):
    """A tensor among the arguments. Without `ref`, its contents did not matter."""

    ref: Ref | None
    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    is_conj: bool
    is_neg: bool


class Recipe:
    """A call, without its tensors."""

    __slots__ = ("args", "grad_enabled", "info", "kwargs", "random_state", "refs")

    def __init__(
        self,
        info: OperatorInfo,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        refs: dict[int, Ref],
        random_state: tuple[torch.Generator, torch.Tensor] | None,
    ) -> None:
        """`refs` goes by each tensor's position among all the tensors of the call."""
        self.info = info
        self.refs = refs
        self.random_state = random_state
        self.grad_enabled = torch.is_grad_enabled()
        found: list[Any] = []
        self.args = [_without_tensors(value, refs, found) for value in args]
        self.kwargs = {name: _without_tensors(x, refs, found) for name, x in kwargs.items()}


def _without_tensors(value: Any, refs: dict[int, Ref], found: list[Any]) -> Any:
    if isinstance(value, torch.Tensor):
        ref = refs.get(len(found))
        found.append(ref)
        return _Argument(
            ref, value.shape, value.dtype, value.device, value.is_conj(), value.is_neg()
        )
    if isinstance(value, list | tuple):
        return [_without_tensors(item, refs, found) for item in value]
    return value


def random_state(
    arguments: dict[str, Any], inputs: Sequence[torch.Tensor | None]
) -> tuple[torch.Generator, torch.Tensor]:
    """The generator that an op is about to draw from, and its state."""
    generator = arguments.get("generator")
    if generator is None:
        devices = [arguments.get("device"), *(x.device for x in inputs if x is not None)]
        generator = internals.default_generators([x for x in devices if x is not None][:1])[-1]
    return generator, generator.get_state()


def count_by_redoing(calls: list[Call], failed: Call | None, pins: Pins) -> None:
    """Fills in the counts of each result. `failed` raised, and gets its operands pinned."""
    last_uses: dict[Value, int] = {}
    for position, call in enumerate([*calls, *([failed] if failed else [])]):
        refs = call.recipe.refs.values() if call.recipe else call.operands
        used = [*(ref.value for ref in refs), *(result.value for result in call.results)]
        last_uses.update(dict.fromkeys(used, position))
    expiring: dict[int, list[Value]] = {}
    for value, position in last_uses.items():
        expiring.setdefault(position, []).append(value)

    redo = _Redo(pins)
    with internals.without_autocast():
        for position, call in enumerate(calls):
            redo.run(call)
            for value in expiring.get(position, ()):
                redo.storages.pop(value, None)
    if failed is not None:
        pins.pin(redo.sources(failed), {})


class _Redo:
    def __init__(self, pins: Pins) -> None:
        self.storages: dict[Value, torch.UntypedStorage] = {}
        self._pins = pins
        self._counted_leaves: set[Ref] = set()

    def run(self, call: Call) -> None:
        scalars: list[Any] = []
        if call.recipe is not None:
            scalars = [*call.recipe.args, *call.recipe.kwargs.values()]
            pairs = zip(call.results, self._execute(call.recipe), strict=True)
            made = [_laid_out_as(result, tensor) for result, tensor in pairs]
        else:
            # Its results were kept, or else it only reads its operand as another type.
            kept = [result.value.contents for result in call.results]
            made = [self._storage(call.operands[0].value) if x is None else x for x in kept]
        for position, (result, storage) in enumerate(zip(call.results, made, strict=True)):
            self.storages[result.value] = storage
            if not is_scratch_result(call.lowered.name, position):
                counts = tensors.count(tensors.view_of(storage, result.layout))
                call.results[position] = result._replace(counts=counts)
                set_flags(result.value, counts)
            if result.base is not None:
                result.value.has_nan |= result.base.has_nan
                result.value.has_inf |= result.base.has_inf
        if any(result.counts is not None and result.counts.bad for result in call.results):
            self._count_leaves(call)
            if is_birth(call.operands, call.results, scalars):
                self._pins.pin(self.sources(call), {})

    def sources(self, call: Call) -> list[tuple[Value, torch.UntypedStorage]]:
        return [(ref.value, self._storage(ref.value)) for ref in call.operands]

    def _count_leaves(self, call: Call) -> None:
        for ref in call.operands:
            if ref.value.producer is None and ref not in self._counted_leaves:
                self._counted_leaves.add(ref)
                counts = tensors.count(tensors.view_of(self._storage(ref.value), ref.layout))
                set_flags(ref.value, counts)

    def _storage(self, value: Value) -> torch.UntypedStorage:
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
        targets = [x for name in info.written_names(template) for x in _in(template.get(name))]
        copies = {x.ref.value: self._storage(x.ref.value).clone() for x in targets if x.ref}
        args = [self._with_tensors(value, copies) for value in recipe.args]
        kwargs = {name: self._with_tensors(x, copies) for name, x in recipe.kwargs.items()}
        with _drawing_again(recipe.random_state), torch.set_grad_enabled(recipe.grad_enabled):
            returned = info.operator(*args, **kwargs)
        arguments = info.bind(args, kwargs)
        written = info.written_tensors(arguments)
        fresh = fresh_results(list(tensors_in(list(arguments.values()))), written, returned)
        return [x for x in (*written, *fresh) if x is not None and tensors.is_plain(x)]

    def _with_tensors(self, value: Any, copies: dict[Value, torch.UntypedStorage]) -> Any:
        if isinstance(value, list):
            return [self._with_tensors(item, copies) for item in value]
        if not isinstance(value, _Argument):
            return value
        if value.ref is None:
            return torch.zeros(value.shape, dtype=value.dtype, device=value.device)
        source = value.ref.value
        storage = copies[source] if source in copies else self._storage(source)
        if storage.device != value.device:
            storage = tensors.flat_view(storage).to(value.device).untyped_storage()
        tensor = tensors.view_of(storage, value.ref.layout)
        tensor = tensor.conj() if value.is_conj else tensor
        return internals.negated_view(tensor) if value.is_neg else tensor


def _laid_out_as(result: Written, tensor: torch.Tensor) -> torch.UntypedStorage:
    """An op that wrote into blank memory has been given a packed tensor of zeros instead."""
    storage = tensor.untyped_storage()
    is_whole = storage.nbytes() >= result.value.size * tensor.element_size()
    if is_whole and tensors.layout_of(tensor) == result.layout:
        return storage
    storage = tensor.new_zeros(max(result.value.size, result.layout.end)).untyped_storage()
    tensors.view_of(storage, result.layout).copy_(tensor.detach())
    return storage


def _in(value: Any) -> list[_Argument]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, _Argument)]


@contextmanager
def _drawing_again(saved: tuple[torch.Generator, torch.Tensor] | None) -> Iterator[None]:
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
