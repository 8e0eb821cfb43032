"""Logs each run of compiled code as one op, with what it takes to run its graph later."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from nanhunt.torch import internals
from nanhunt.torch.capture import updates
from nanhunt.torch.capture.attribution import Attribution
from nanhunt.torch.capture.call_logger import CallLogger
from nanhunt.torch.capture.memory import Memory
from nanhunt.torch.capture.reexecution import TensorArgument, without_tensors
from nanhunt.torch.capture.state import State
from nanhunt.torch.compiled import regions, sources
from nanhunt.torch.compiled.regions import Region
from nanhunt.torch.core import operators, tensors
from nanhunt.torch.core.log import CallSite, Lowered, OpCall, Ref, Value, Written
from nanhunt.torch.core.measure import measure
from nanhunt.torch.core.operators import tensors_in
from nanhunt.trace.counts import Counts

COMPILED = Lowered("compiled code", "opaque")
_NODE = "CompiledFunctionBackward"
_RUN = "nanhunt.run"
_AUTOCAST_DEVICES = ("cpu", tensors.GPU)

# Names a tensor of a run by kind and position: an "output", the "base" of an output that is a view,
# an "input" that the run overwrites, or the "gradient" of an input.
Port = tuple[str, int]


class _Operator:
    """Stands for compiled code where an operator is expected."""

    @staticmethod
    def name() -> str:
        return "compiled"


OPERATOR = _Operator()


class TorchModes(NamedTuple):
    grad_enabled: bool
    default_dtype: torch.dtype
    autocast: dict[str, torch.dtype]

    @classmethod
    def now(cls) -> "TorchModes":
        casting = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        autocast = {device: torch.get_autocast_dtype(device) for device in casting}
        return cls(torch.is_grad_enabled(), torch.get_default_dtype(), autocast)


class RunResult(NamedTuple):
    port: Port
    written: Written
    # The tensor's own view. `written` may cover its whole storage.
    ref: Ref
    # As the compiled code computed it. None for a type that is always finite.
    counts: Counts | None


@dataclass(eq=False)
class CompiledRun:
    """One call of a region, or the backward pass through one."""

    forward: "ForwardCall | None"
    operands: list[Ref]
    site: CallSite = field(default_factory=lambda: CallSite((), None, "forward"))
    # Its placeholders in the log, until the graph's ops are inlined.
    calls: list[OpCall] = field(default_factory=list)
    results: list[RunResult] = field(default_factory=list)
    # If not, it cannot be inlined, and stays an opaque op.
    can_run_again: bool = False
    # For a backward pass: the gradient that it was given for each port.
    incoming: dict[Port, TensorArgument] | None = None


@dataclass(eq=False)
class ForwardCall:
    """What a call of a region shares with its backward passes."""

    region: Region
    name: str
    modes: TorchModes
    variables: dict[str, Any]
    operands: list[Ref] = field(default_factory=list)
    # For each of the region's `sources`, with an `TensorArgument` in place of a tensor.
    arguments: list[Any] = field(default_factory=list)
    # The inputs that need a gradient, and whether each is a leaf.
    tracked: dict[int, bool] = field(default_factory=dict)
    # The inputs that may be state, and so have a name.
    state: dict[int, torch.Tensor] = field(default_factory=dict)
    # Each generator, with its state before the call and after it.
    draws: list[tuple[torch.Generator, torch.Tensor, torch.Tensor]] = field(default_factory=list)
    # For its autograd node: the port of each incoming gradient, and the input of each edge.
    ports: dict[int, Port] = field(default_factory=dict)
    edges: list[int | None] = field(default_factory=list)
    can_run_again: bool = False
    # Whether the inlined ops may have had other random numbers or operands than the real run.
    is_redrawn: bool = False


class StartedRun(NamedTuple):
    run: CompiledRun
    inputs: list[Any]
    caller: FrameType | None
    old_values: dict[int, Value | None]
    # The position of each input by its autograd edge, from before the run may change that.
    edges: dict[tuple[Any, int], int]


class CompiledRuns:
    def __init__(
        self,
        logger: CallLogger,
        memory: Memory,
        attribution: Attribution,
        state: State,
    ) -> None:
        self.all: list[CompiledRun] = []
        # The last run that raised, which is not in the log.
        self.failed: CompiledRun | None = None
        self._logger, self._memory, self._attribution = logger, memory, attribution
        self._state = state
        self._noted: set[int] = set()
        # A node holds only the key, since the program may keep the node long after the step.
        self._by_node: dict[object, ForwardCall] = {}

    def begin(
        self, region: Region, args: Sequence[Any], modes: TorchModes, frame: FrameType
    ) -> StartedRun:
        memory, inputs, frame = self._memory, region.inputs(args), sources.compiled_frame(frame)
        forward = self._describe(region, modes, frame)
        given = list(tensors_in(inputs))
        parts = (part for part in map(tensors.plain_part, given) if part is not None)
        run = CompiledRun(forward, [memory.read(part) for part in parts])
        forward.operands = run.operands
        run.can_run_again = forward.can_run_again = region.can_run_again(inputs)
        if run.can_run_again:
            forward.arguments = without_tensors(inputs, iter(run.operands))
        edges = {}
        for at, x in enumerate(inputs):
            if isinstance(x, torch.Tensor) and x.requires_grad:
                forward.tracked[at] = x.is_leaf
                edges[(id(x), 0) if x.is_leaf else (x.grad_fn, x.output_nr)] = at
            if isinstance(x, torch.nn.Parameter):
                forward.state[at] = x
        changed = {at: x for at in region.written if isinstance(x := inputs[at], torch.Tensor)}
        forward.state.update((at, x) for at, x in changed.items() if x.is_leaf)
        written = {at: tensors.plain_part(x) for at, x in changed.items()}
        old = {at: memory.prepare_write(x) for at, x in written.items() if x is not None}
        for generator in internals.default_generators({x.device for x in given}):
            forward.draws.append((generator, state := generator.get_state(), state))
        return StartedRun(run, inputs, frame.f_back, old, edges)

    def _describe(self, region: Region, modes: TorchModes, frame: FrameType) -> ForwardCall:
        variables = sources.variables_of(region.outermost_paths, frame)
        found = (sources.module_at(path, variables) for path in region.outermost_paths)
        modules = [module for module in found if module is not None]
        for module in modules:
            for inner in () if id(module) in self._noted else module.modules():
                self._noted.add(id(inner))
                self._state.note_module(inner)
        name = sources.function_name(getattr(frame.f_code, "co_qualname", frame.f_code.co_name))
        if modules and frame.f_globals.get("__name__", "").startswith("torch."):
            # Dynamo calls some modules from a function of its own.
            name = type(modules[0]).__name__
        return ForwardCall(region, name.rpartition("<locals>.")[2], modes, variables)

    def finish(self, begun: StartedRun, returned: Any) -> None:
        run, forward = begun.run, begun.run.forward
        assert forward is not None
        run.site = self._attribution.attribute_op(operators.describe(OPERATOR), begun.caller)
        forward.draws = [(x, before, x.get_state()) for x, before, _ in forward.draws]
        outputs = dict(enumerate(returned if isinstance(returned, list | tuple) else [returned]))
        made = {("output", at): x for at, x in outputs.items() if isinstance(x, torch.Tensor)}
        changed = {("input", at): begun.inputs[at] for at in begun.old_values}
        if not all(map(tensors.is_plain, made.values())):
            run.can_run_again = forward.can_run_again = False
        self._link_node(begun, made | changed)
        self._log(run, changed | made, tensors_in(begun.inputs), begun.old_values)
        if run.site.phase == "forward" and not (self._attribution.modules or forward.ports):
            # It may clip the gradients, or be an update by hand.
            self._logger.classify_update()
            updates.classify(run.calls[0], ())

    def fail(self, begun: StartedRun, error: Exception) -> None:
        run = self.failed = begun.run
        run.site = self._attribution.here(begun.caller)
        run.site.run = run
        run.calls = [OpCall(COMPILED, run.site, run.operands, [])]
        self._logger.failed = run.calls[0], error

    def _link_node(self, begun: StartedRun, by_port: dict[Port, torch.Tensor]) -> None:
        """Finds the run's autograd node, so that its backward pass can be matched to the ports."""
        forward, node = begun.run.forward, None
        assert forward is not None
        older = {id(earlier) for earlier, _ in begun.edges}
        outputs = ((at, x) for (kind, at), x in by_port.items() if kind == "output")
        bases = {("base", at): internals.base_of(x) for at, x in outputs}
        for port, tensor in (by_port | bases).items():
            if tensor is None:
                continue
            maker, number = tensor.grad_fn, tensor.output_nr
            if "CopyBackwards" in type(maker).__name__:
                # An input that the graph has changed is copied back after it.
                maker, number = maker.next_functions[1]
            if type(maker).__name__ == _NODE and id(maker) not in older:
                node = maker
                forward.ports.setdefault(number, port)
        if node is not None:
            self._by_node[node.metadata.setdefault(_RUN, object())] = forward
            for earlier, number in node.next_functions:
                leaf = getattr(earlier, "variable", None)
                key = (earlier, number) if leaf is None else (id(leaf), 0)
                forward.edges.append(begun.edges.get(key))

    def begin_backward(
        self, node: Any, incoming: Sequence[Any]
    ) -> tuple[CompiledRun, list[torch.Tensor]]:
        forward = self._by_node.get(node.metadata.get(_RUN))
        given = {at: x for at, x in enumerate(incoming) if x is not None}
        parts = [x for x in map(tensors.plain_part, given.values()) if x is not None]
        refs = [self._memory.read(part) for part in parts]
        run = CompiledRun(
            forward, refs + (forward.operands if forward else []), self._attribution.here()
        )
        is_usual = all(map(tensors.is_plain, given.values()))
        if forward and forward.can_run_again and is_usual and given.keys() <= forward.ports.keys():
            arguments = without_tensors(list(given.values()), iter(refs))
            run.incoming = {forward.ports[at]: x for at, x in zip(given, arguments, strict=True)}
            run.can_run_again = True
        return run, parts

    def finish_backward(self, run: CompiledRun, given: list[torch.Tensor], gradients: Any) -> None:
        edges = run.forward.edges if run.forward else []
        made = {}
        for at, gradient in enumerate(gradients):
            if gradient is not None:
                source = edges[at] if at < len(edges) else None
                port = ("output", at) if source is None else ("gradient", source)
                run.can_run_again &= source is not None and port not in made
                run.can_run_again &= tensors.is_plain(gradient)
                made[("output", at) if port in made else port] = gradient
        self._log(run, made, given, {})

    def begin_pass(self, roots: list[torch.Tensor], leaves: list[torch.Tensor]) -> StartedRun:
        """For a whole backward pass under compiled autograd, which stays opaque."""
        memory, earlier = self._memory, [leaf.grad for leaf in leaves]
        parts = {at: tensors.plain_part(x) for at, x in enumerate(earlier) if x is not None}
        given = (*map(tensors.plain_part, roots), *parts.values())
        run = CompiledRun(
            None, [memory.read(x) for x in given if x is not None], self._attribution.here()
        )
        run.site.phase = "backward"
        old = {at: memory.prepare_write(x) for at, x in parts.items() if x is not None}
        return StartedRun(run, earlier, None, old, {})

    def finish_pass(self, begun: StartedRun, gradients: Sequence[torch.Tensor | None]) -> None:
        made = {
            ("input" if at in begun.old_values and x is begun.inputs[at] else "output", at): x
            for at, x in enumerate(gradients)
            if x is not None
        }
        self._log(begun.run, made, (), begun.old_values)

    def _log(
        self,
        run: CompiledRun,
        by_port: dict[Port, torch.Tensor],
        inputs: Iterable[torch.Tensor],
        old_values: dict[int, Value | None],
    ) -> None:
        memory = self._memory
        parts = {port: tensors.plain_part(x) for port, x in by_port.items()}
        bad = measure((str(port), part) for port, part in parts.items()).bad
        older = {
            tensors.storage_key_of(part)
            for part in map(tensors.plain_part, inputs)
            if part is not None
        }
        seen: set[int] = set()
        run.site.run = run
        run.calls.append(OpCall(COMPILED, run.site, run.operands, []))
        for port, part in parts.items():
            if part is None or part.numel() == 0:
                continue
            key, storage = tensors.storage_key_of(part), part.untyped_storage()
            if port[0] == "input" and key not in seen and (old := old_values[port[1]]):
                whole = tensors.flat_view(storage, old.dtype)[: old.size]
            elif key in older:
                continue
            else:
                whole, old = without_repeats(part), memory.slot(storage).value
                if key in seen:
                    # An op has at most one result in each storage.
                    run.calls.append(OpCall(COMPILED, run.site, run.operands, []))
                else:
                    old, memory.slot(storage).allocated_at = None, run.site
            seen.add(key)
            is_inexact = part.is_floating_point() or part.is_complex()
            counts = bad.get(str(port), Counts()) if is_inexact else None
            written = memory.commit(whole, old, run.calls[-1], counts)
            run.calls[-1].results.append(written)
            ref = Ref(written.value, tensors.layout_of(part))
            run.results.append(RunResult(port, written, ref, counts))
            if not run.can_run_again:
                memory.keep(written.value, storage)
                memory.limit_gpu_memory(written.value)
        memory.calls += run.calls
        self.all.append(run)


def without_repeats(tensor: torch.Tensor, like: Sequence[int] | None = None) -> torch.Tensor:
    """Narrows each broadcast axis to 1, so that the tensor can be written to."""
    for axis, stride in enumerate(tensor.stride() if like is None else like):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


@contextmanager
def native_backward(
    nodes: Iterable[Any], runs: CompiledRuns | None, note: Callable[..., Any] | None
) -> Iterator[None]:
    """Lets compiled nodes run unrecorded, and logs each as one run. `note` is `StepLog.note`."""
    with regions.restoring_bypass(), ExitStack() as undo:
        for node in nodes:
            if type(node).__name__ == _NODE:
                hooks = _CompiledNodeHooks(node, runs, note)
                undo.enter_context(node.register_prehook(hooks.before))
                undo.enter_context(node.register_hook(hooks.after))
        yield


class _CompiledNodeHooks:
    def __init__(
        self, node: Any, runs: CompiledRuns | None, note: Callable[..., Any] | None
    ) -> None:
        self._node, self._runs, self._note = node, runs, note
        self._begun: Any = None
        self._end_bypass: Callable[[], None] | None = None

    def before(self, incoming: Sequence[Any]) -> None:
        if self._runs and self._note:
            self._begun = self._note(self._runs.begin_backward, self._node, incoming)
        self._end_bypass = regions.begin_bypass()

    def after(self, gradients: Sequence[Any], incoming: Sequence[Any]) -> None:
        if self._end_bypass is not None:
            self._end_bypass()
        begun, self._begun, self._end_bypass = self._begun, None, None
        if self._runs and self._note and begun:
            self._note(self._runs.finish_backward, *begun, gradients)


internals.never_compile(_CompiledNodeHooks.before, with_callees=True)
internals.never_compile(_CompiledNodeHooks.after, with_callees=True)
