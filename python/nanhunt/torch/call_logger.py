"""Turns each operator call into an entry of the log."""

import cmath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nanhunt.step.recorder import RecorderOptions
from nanhunt.torch import internals, lowering, tensors, updates
from nanhunt.torch.attribution import Attribution
from nanhunt.torch.batch import Batch
from nanhunt.torch.log import Call, Lowered, Observed, Origin, Ref, Value
from nanhunt.torch.memory import Memory
from nanhunt.torch.operators import OperatorInfo, fresh_results, is_scratch_result, tensors_in
from nanhunt.torch.pins import Pins, is_birth
from nanhunt.torch.ranks.exchanges import Exchanges
from nanhunt.torch.redo import Recipe, random_state

_MAX_BAD_FETCHES = 16


@dataclass
class Pending:
    """A call that is about to run."""

    info: OperatorInfo
    args: Sequence[Any]
    kwargs: dict[str, Any]
    arguments: dict[str, Any]
    origin: Origin
    # Every tensor among the arguments, in order; None where a trace cannot hold it.
    inputs: list[torch.Tensor | None]
    written: list[torch.Tensor]
    # What had to be read before the op overwrote it, by position in `inputs`.
    refs: dict[int, Ref] = field(default_factory=dict)
    old_values: list[Value | None] = field(default_factory=list)
    old_contents: dict[Value, torch.UntypedStorage | None] = field(default_factory=dict)
    random_state: Any = None


class CallLogger:
    def __init__(
        self, options: RecorderOptions, memory: Memory, attribution: Attribution, batch: Batch
    ) -> None:
        self.pins = Pins(options.pin_bytes if options.counts else 0)
        # The last op that raised. It joins the log only if its exception ends the step.
        self.failed: tuple[Call, Exception] | None = None
        self.bad_fetches: list[Observed] = []
        # Whether an op has tested the gradients for NaN or Inf.
        self.tests_gradients = False
        self.untraceable = False
        self.exchanges = Exchanges(memory, attribution)
        self._counts = options.counts
        self._pinning = options.counts and options.pin_bytes > 0
        self._memory = memory
        self._batch = batch
        self._attribution = attribution
        self._exported_result = False

    def log_no_op(self, info: OperatorInfo, args: Sequence[Any], returned: Any) -> None:
        """Views and allocations compute nothing."""
        if self._attribution.made_node():
            self._attribution.sight(info)
        tensor = next(tensors_in(returned if info.is_allocator else args), None)
        if tensor is None or not tensors.is_plain(tensor):
            return
        if info.is_allocator:
            self._memory.allocate(tensor, self._attribution.here())
        elif info.base_name != "lift_fresh":
            self._memory.glimpse(tensor)
        elif self._exported_result and tensor.ndim > 0:
            # It may have been computed from that result, so it is no input of the step.
            self._memory.adopt(tensor, self._attribution.here())
        else:
            self._memory.slot(tensor.untyped_storage()).is_literal = True

    def log_export(self, name: str, tensor: torch.Tensor) -> None:
        """`tolist` and `numpy`, which read a tensor without an operator."""
        observed = self._memory.observe(tensor)
        if observed is None:
            return
        origin = self._attribution.here()
        fetch = Lowered(f"Tensor.{name}", "fetch")
        self._memory.calls.append(Call(fetch, origin, [observed.ref], []))
        self._note_fetch(observed)
        if name == "numpy" and tensors.is_plain(tensor):
            self._memory.slot(tensor.untyped_storage()).exported_at = origin
            self._exported_result |= observed.ref.value.producer is not None

    def begin(self, info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Pending:
        arguments = info.bind(args, kwargs)
        inputs = [tensors.plain_part(x) for x in tensors_in(list(arguments.values()))]
        origin = self._attribution.sight(info)
        written = info.written_tensors(arguments)
        pending = Pending(info, args, kwargs, arguments, origin, inputs, written)
        if written:
            self._save_old_contents(pending)
        if info.is_random and not self._counts:
            pending.random_state = random_state(arguments, inputs)
        return pending

    def finish(self, pending: Pending, returned: Any) -> None:
        is_loading = pending.info.is_gather and pending.origin.phase == "forward"
        is_loading = is_loading and pending.origin.scope is None
        if is_loading and self._batch.take_rows(pending.info, pending.args, returned):
            return
        fresh = fresh_results(pending.inputs, pending.written, returned)
        results = [*pending.written, *fresh]
        if not any(x is not None for x in results) and next(tensors_in(returned), None) is not None:
            return
        draws = lowering.random_draws(pending.info, results)
        lowered = lowering.lower(pending.info, pending.args, pending.kwargs, results, draws)
        call, sources = self._make_call(pending, lowered, draws)
        if not self._counts and lowered.body is not None:
            call.recipe = self._recipe(pending, call)
        old_values = [*pending.old_values, *(None for _ in fresh)]
        for result, old in zip(results, old_values, strict=True):
            if result is not None:
                self._add_result(call, result, old)
        self._memory.calls.append(call)
        pending.origin.call = call

        in_module = bool(self._attribution.modules)
        updates.classify(call, pending.info, pending.inputs, in_module)
        self.tests_gradients |= updates.tests_gradient(call, pending.info, pending.args)
        if isinstance(returned, float | complex) and not cmath.isfinite(returned):
            fetched = Observed(call.operands[0], tensors.count(pending.args[0]))
            self._note_fetch(fetched)
        if self._pinning and is_birth(call.operands, call.results, pending.arguments.values()):
            self.pins.pin(sources, pending.old_contents)

    def fail(self, pending: Pending, error: Exception) -> None:
        lowered = lowering.lower(pending.info, pending.args, pending.kwargs, None, [])
        call, sources = self._make_call(pending, lowered, [])
        self.pins.pin(sources, pending.old_contents)
        self.failed = call, error

    def _note_fetch(self, observed: Observed) -> None:
        if observed.bad and len(self.bad_fetches) < _MAX_BAD_FETCHES:
            self.bad_fetches.append(observed)

    def _save_old_contents(self, pending: Pending) -> None:
        position = 0
        for name, argument in pending.arguments.items():
            for _ in tensors_in(argument):
                tensor = pending.inputs[position]
                if tensor is not None and name not in pending.info.overwritten:
                    pending.refs[position] = self._memory.read(tensor)
                position += 1
        read = {ref.value for ref in pending.refs.values()}
        for tensor in map(tensors.plain_part, pending.written):
            old = None if tensor is None else self._memory.prepare_write(tensor)
            pending.old_values.append(old)
            if old is not None and tensor is not None and old in read:
                storage = tensor.untyped_storage()
                wanted = self.pins.wants(old, storage)
                pending.old_contents[old] = tensors.host_copy(storage) if wanted else None

    def _make_call(
        self, pending: Pending, lowered: Lowered, draws: list[torch.Tensor]
    ) -> tuple[Call, list[tuple[Value, torch.UntypedStorage]]]:
        """The call without its results, and the storage of each operand."""
        call = Call(lowered, pending.origin, [], [])
        sources = []
        candidates = [*pending.inputs, *draws]
        for position in lowered.used:
            tensor = candidates[position]
            assert tensor is not None
            ref = pending.refs.get(position) or self._memory.read(tensor)
            ref.value.is_random |= position >= len(pending.inputs)
            call.operands.append(ref)
            sources.append((ref.value, tensor.untyped_storage()))
        return call, sources

    def _recipe(self, pending: Pending, call: Call) -> Recipe:
        refs = dict(zip(call.lowered.used, call.operands, strict=True))
        for position, tensor in enumerate(pending.inputs):
            # A kernel may read what its body does not, such as a workspace.
            if position not in refs and tensor is not None and self._memory.is_defined(tensor):
                refs[position] = pending.refs.get(position) or self._memory.read(tensor)
        return Recipe(pending.info, pending.args, pending.kwargs, refs, pending.random_state)

    def _add_result(self, call: Call, result: torch.Tensor, old: Value | None) -> None:
        tensor = tensors.plain_part(result)
        if tensor is None:
            self.untraceable |= not (result.is_meta or internals.is_zero_tensor(result))
            return
        is_opaque = call.lowered.body is None
        is_scratch = is_scratch_result(call.lowered.name, len(call.results))
        counts = tensors.count(tensor) if self._counts and not is_scratch else None
        written = self._memory.commit(tensor, old, call, counts)
        if is_opaque:
            self._memory.keep(written.value, tensor.untyped_storage())
        call.results.append(written)
