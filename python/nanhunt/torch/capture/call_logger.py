"""Turns each operator call into an entry of the log."""

import cmath
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from nanhunt.step.recorder import RecorderOptions
from nanhunt.torch import internals, lowering
from nanhunt.torch.capture import deferred, updates
from nanhunt.torch.capture.attribution import Attribution
from nanhunt.torch.capture.batch import Batch
from nanhunt.torch.capture.collective_log import CollectiveLog
from nanhunt.torch.capture.external_kernels import ExternalKernels
from nanhunt.torch.capture.literals import Literals
from nanhunt.torch.capture.memory import Memory
from nanhunt.torch.capture.pins import Pins, is_birth
from nanhunt.torch.capture.predicates import Predicates
from nanhunt.torch.capture.reexecution import Recipe, random_state, without_tensors
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import CallSite, Lowered, Observed, OpCall, Ref, Value
from nanhunt.torch.core.operators import (
    OperatorInfo,
    fresh_results,
    is_scratch_result,
    tensors_in,
    without_padding,
)
from nanhunt.trace.source import local_variables

_MAX_BAD_FETCHES = 16


@dataclass
class PendingCall:
    """A call that is about to run."""

    info: OperatorInfo
    args: Sequence[Any]
    kwargs: dict[str, Any]
    arguments: dict[str, Any]
    site: CallSite
    # Every tensor among the arguments, in order; None where a trace cannot hold it.
    inputs: list[torch.Tensor | None]
    written: list[torch.Tensor]
    # The operands that were read before the op overwrote them, by position in `inputs`.
    refs: dict[int, Ref] = field(default_factory=dict)
    old_values: list[Value | None] = field(default_factory=list)
    old_contents: dict[Value, torch.UntypedStorage | None] = field(default_factory=dict)
    random_state: Any = None


# A deferred op is a plain tuple, since that is the cheapest object to make.
StartedCall = PendingCall | tuple[list[Any], OperatorInfo, CallSite, Sequence[Any], dict[str, Any]]


def _may_load(info: OperatorInfo, site: CallSite) -> bool:
    """Whether the op may be a gather of the batch from a dataset."""
    return info.is_gather and site.phase == "forward" and site.scope is None


def _is_in_function(site: CallSite) -> bool:
    """Whether the op is inside an `autograd.Function`, where extensions launch their kernels."""
    return site.gradient == "custom" or internals.in_custom_forward()


def _reads_indexes(info: OperatorInfo, args: Sequence[Any], site: CallSite) -> bool:
    """Whether logging the op needs the values of its indexes, so that it cannot be deferred."""
    return _may_load(info, site) or lowering.has_masks(info, args)


def _lower(pending: PendingCall, results: Any, draws: list[torch.Tensor]) -> Lowered:
    tf32 = lowering.may_use_tf32(pending.info, pending.args)
    return lowering.lower(pending.info, pending.args, pending.kwargs, results, draws, tf32)


class CallLogger:
    def __init__(
        self, options: RecorderOptions, memory: Memory, attribution: Attribution, batch: Batch
    ) -> None:
        self.pins = Pins(options.pin_bytes if options.counts else 0)
        # The last op that raised. It joins the log only if its exception ends the step.
        self.failed: tuple[OpCall, Exception] | None = None
        self.bad_fetches: list[Observed] = []
        # Whether an op has tested the gradients for NaN or Inf.
        self.tests_gradients = False
        self.untraceable = False
        self.predicates = Predicates(memory)
        self.collectives = CollectiveLog(memory, attribution)
        # Whether ordinary ops are lowered only if the step is written: see `deferred.py`.
        self._defers = not (options.counts or options.outside_writes)
        self._counts = options.counts
        self._pinning = options.counts and options.pin_bytes > 0
        self._memory = memory
        self._batch = batch
        self._attribution = attribution
        self._external_kernels = ExternalKernels(memory)
        self._literals = Literals(memory)
        self._unclassified: list[OpCall] = []

    def log_no_op(
        self, info: OperatorInfo, args: Sequence[Any], returned: Any, caller: FrameType
    ) -> None:
        """Notes a view, an allocation or a literal. None of them computes anything."""
        self._attribution.attribute_if_differentiable(info, caller)
        if not info.is_source:
            self._memory.note_view(
                args[0] if isinstance(args[0], torch.Tensor) else next(tensors_in(args))
            )
            return
        tensor = next(tensors_in(returned if info.is_allocator else args), None)
        if tensor is None or not tensors.is_plain(tensor):
            return
        if info.is_allocator:
            site = self._attribution.here()
            self._memory.allocate(tensor, site)
            self._external_kernels.end()
            if _is_in_function(site):
                held = tensors_in([value for _, value in local_variables(caller)])
                self._external_kernels.note_allocation(tensor, site, held)
        else:
            self._literals.add(tensor, self._attribution.here(), caller)

    def log_clone(self, clone: torch.Tensor, source: torch.Tensor) -> None:
        """Notes the copy of a whole storage by `deepcopy`. The copy of a leaf is a new leaf."""
        value = self._memory.value_in(source)
        if value is not None and value.producer is not None:
            whole = tensors.flat_view(source.untyped_storage(), value.dtype)[: value.size]
            self._memory.alias(clone, whole)

    def log_export(self, name: str, tensor: torch.Tensor, is_in_step: bool) -> None:
        """Notes `tolist` or `numpy`, which read a tensor without an operator."""
        observed = self._memory.observe(tensor)
        if observed is None:
            return
        site = self._attribution.here()
        fetch = Lowered(f"Tensor.{name}", "fetch")
        self._memory.calls.append(OpCall(fetch, site, [observed.ref], []))
        self._note_fetch(observed)
        self.predicates.note(self._memory.calls[-1])
        if is_in_step or observed.ref.value.producer is not None:
            self._literals.note_export(observed, is_array=name == "numpy")
        if name == "numpy" and tensor.is_cpu:
            self._memory.expose(tensor, self._attribution.here())

    def log_address(self, tensor: torch.Tensor) -> None:
        """Notes `data_ptr`, by which a kernel outside PyTorch gets at a tensor."""
        may_compute = self._attribution.is_inside() or internals.in_custom_forward()
        if tensors.is_plain(tensor) and (may_compute or self._memory.was_used(tensor)):
            self._external_kernels.note_address(tensor, self._attribution.here())

    def begin(
        self,
        info: OperatorInfo,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        caller: FrameType | None = None,
    ) -> StartedCall:
        site = self._attribution.attribute_op(info, caller)
        plan = deferred.plan_of(info) if self._defers else None
        if plan and not (plan.is_indexing and _reads_indexes(info, args, site)):
            entry = deferred.begin(self._memory, plan, args, kwargs)
            if entry is not None:
                return entry, info, site, args, kwargs
        pending = self._pending(info, args, kwargs, site)
        if info.is_random:
            pending.random_state = random_state(pending.arguments, pending.inputs)
        return pending

    def finish(self, begun: StartedCall, returned: Any) -> None:
        if isinstance(begun, tuple):
            entry, info, site, args, _ = begun
            call = deferred.log(self._memory, entry, site, args, returned)
            if call is not None:
                self._classify(call, info, args, returned)
                return
        self._finish_in_full(self._in_full(begun), returned)

    def log(
        self, info: OperatorInfo, args: Any, kwargs: Any, caller: FrameType, returned: Any
    ) -> None:
        self.finish(self.begin(info, args, kwargs, caller), returned)

    def fail(self, begun: StartedCall, error: Exception) -> None:
        pending = self._in_full(begun)
        call, sources = self._make_call(pending, _lower(pending, None, []), [])
        self.pins.pin(sources, pending.old_contents)
        self.failed = call, error

    def _in_full(self, begun: StartedCall) -> PendingCall:
        """Turns a deferred op into a full one, when it has raised or given an unusual result."""
        if isinstance(begun, PendingCall):
            return begun
        entry, info, site, args, kwargs = begun
        pending = self._pending(info, args, kwargs, site)
        pending.random_state = deferred.random_state_in(entry)
        return pending

    def _pending(
        self, info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any], site: CallSite
    ) -> PendingCall:
        arguments = info.bind(args, kwargs)
        inputs = [tensors.plain_part(x) for x in tensors_in(list(arguments.values()))]
        written = info.written_tensors(arguments)
        pending = PendingCall(info, args, kwargs, arguments, site, inputs, written)
        if written:
            self._save_old_contents(pending)
        return pending

    def _finish_in_full(self, pending: PendingCall, returned: Any) -> None:
        is_loading = _may_load(pending.info, pending.site)
        if is_loading and self._batch.take_rows(pending.info, pending.args, returned):
            return
        fresh = fresh_results(pending.inputs, pending.written, returned)
        results = [*pending.written, *fresh]
        if not any(x is not None for x in results) and next(tensors_in(returned), None) is not None:
            return
        draws = lowering.random_draws(pending.info, results)
        lowered = _lower(pending, results, draws)
        call, sources = self._make_call(pending, lowered, draws)
        if lowered.body is not None:
            call.recipe = self._recipe(pending, call)
        old_values = [*pending.old_values, *(None for _ in fresh)]
        for result, old in zip(results, old_values, strict=True):
            if result is not None:
                self._add_result(call, result, old)
        self._memory.calls.append(call)
        pending.site.call = call
        updates.note_accumulation(call, pending.info)
        self._classify(call, pending.info, pending.args, returned)
        if isinstance(returned, float | complex) and not cmath.isfinite(returned):
            fetched = Observed(call.operands[0], tensors.count(pending.args[0]))
            self._note_fetch(fetched)
            if fetched.ref.value.producer is not None:
                self._literals.note_export(fetched)
        if self._pinning and is_birth(call.operands, call.results, pending.arguments.values()):
            self.pins.pin(sources, pending.old_contents)

    def classify_update(self) -> None:
        """Finds the parameter of each deferred optimizer op. Only later ops need to know that."""
        for call in self._unclassified:
            updates.classify(deferred.expand(call), ())
        self._unclassified.clear()

    def complete(self) -> None:
        """Finishes all deferred work, before the step is written."""
        self.classify_update()
        deferred.lower_deferred(self._memory.calls)

    def _classify(
        self, call: OpCall, info: OperatorInfo, args: Sequence[Any], returned: Any
    ) -> None:
        site = call.site
        if info.is_fill and _is_in_function(site):
            # An extension's kernel may be about to write its result there.
            self._memory.expose(returned, site)
        if self._memory.may_be_inference and self.predicates.concerns(info):
            self.predicates.note(deferred.expand(call), info, args)
        is_outside = site.gradient is None and site.phase != "backward"
        if is_outside and not self._attribution.modules:
            if (
                self._defers
                and site.phase == "optimizer"
                and info.base_name not in updates.GRADIENT_TESTS
            ):
                self._unclassified.append(call)
                return
            self.classify_update()
            updates.classify(deferred.expand(call), args)
        if info.base_name in updates.GRADIENT_TESTS:
            self.tests_gradients |= updates.tests_gradient(deferred.expand(call), info, args)

    def _note_fetch(self, observed: Observed) -> None:
        if observed.bad and len(self.bad_fetches) < _MAX_BAD_FETCHES:
            self.bad_fetches.append(observed)

    def _save_old_contents(self, pending: PendingCall) -> None:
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
        self, pending: PendingCall, lowered: Lowered, draws: list[torch.Tensor]
    ) -> tuple[OpCall, list[tuple[Value, torch.UntypedStorage]]]:
        """The call without its results, and the storage of each operand."""
        call = OpCall(lowered, pending.site, [], [])
        sources = []
        candidates = [*pending.inputs, *draws]
        for position in lowered.used:
            tensor = candidates[position]
            assert tensor is not None
            ref = pending.refs.get(position) or self._memory.read(tensor)
            if position >= len(pending.inputs):
                ref.value.is_random = True
                self._memory.limit_gpu_memory(ref.value)
            call.operands.append(ref)
            sources.append((ref.value, tensor.untyped_storage()))
        return call, sources

    def _recipe(self, pending: PendingCall, call: OpCall) -> Recipe:
        refs: dict[int, Ref | None] = dict(zip(call.lowered.used, call.operands, strict=True))
        for position, tensor in enumerate(pending.inputs):
            # A kernel may read what its body does not, such as a workspace.
            is_needless = position in refs or (position == 0 and pending.info.reads_only_shape)
            if not is_needless and tensor is not None and self._memory.is_defined(tensor):
                refs[position] = pending.refs.get(position) or self._unread_operand(tensor)
        in_turn = map(refs.get, itertools.count())
        args = without_tensors(pending.args, in_turn)
        kwargs = {name: without_tensors(x, in_turn) for name, x in pending.kwargs.items()}
        settings = torch.is_grad_enabled(), torch.get_default_dtype(), pending.random_state
        return Recipe(pending.info, args, kwargs, *settings)

    def _unread_operand(self, tensor: torch.Tensor) -> Ref | None:
        """Avoids `Memory.read`, which would take the op's write for one from outside PyTorch."""
        if not self._counts:
            return self._memory.read(tensor)
        value = self._memory.value_in(tensor)
        return None if value is None else Ref(value, tensors.layout_of(tensor))

    def _add_result(self, call: OpCall, result: torch.Tensor, old: Value | None) -> None:
        tensor = tensors.plain_part(result)
        if tensor is None:
            self.untraceable |= not (result.is_meta or internals.is_zero_tensor(result))
            return
        is_opaque = call.lowered.body is None
        shown = without_padding(call, len(call.results), tensor)
        is_scratch = is_scratch_result(call.lowered.name, len(call.results))
        counts = tensors.count(shown) if self._counts and not is_scratch else None
        written = self._memory.commit(tensor, old, call, counts)
        if is_opaque:
            self._memory.keep(written.value, shown.untyped_storage())
            self._memory.limit_gpu_memory(written.value)
        call.results.append(written)
