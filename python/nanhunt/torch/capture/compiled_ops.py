"""Inlines compiled regions: replaces each compiled run in the log with the ops of its graph.

The whole step runs again from its leaves, with each graph interpreted op by op. The log then holds
the step as eager PyTorch would have run it.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.fx import Node

from nanhunt.step.recorder import CHEAP
from nanhunt.torch import internals
from nanhunt.torch.capture.compiled_draws import Draws
from nanhunt.torch.capture.compiled_runs import (
    CompiledRun,
    ForwardCall,
    Port,
    RunResult,
    TorchModes,
    without_repeats,
)
from nanhunt.torch.capture.deferred import expand
from nanhunt.torch.capture.dispatch import RecordingMode, recorder_composites
from nanhunt.torch.capture.native_formulas import native_gradients
from nanhunt.torch.capture.pins import Pins
from nanhunt.torch.capture.reexecution import Reexecutor, TensorArgument, last_uses_by_position
from nanhunt.torch.capture.step_log import StepLog
from nanhunt.torch.compiled import regions, sources
from nanhunt.torch.compiled.interpreter import interpret
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import OpCall, Ref, Value
from nanhunt.torch.core.measure import measure
from nanhunt.torch.core.nodes import nodes_below
from nanhunt.torch.core.operators import OperatorInfo


def inline_regions(step: StepLog) -> bool:
    """Says whether the log has changed, in which case its counts and pins are out of date."""
    failed = step.runs.failed if step.error and step.logger.failed else None
    if failed and step.logger.failed and step.logger.failed[0] not in failed.calls:
        failed = None
    waiting = [run for run in (*step.runs.all, failed) if run and run.calls and run.can_run_again]
    if waiting:
        step.inliner = step.inliner or _Inliner(step)
        plain = TorchModes(False, torch.get_default_dtype(), {})
        with regions.bypass_recorder(), torch.inference_mode(False), _with_modes(plain):
            step.inliner.inline(step, waiting, failed)
    return bool(waiting)


@dataclass
class _AutogradGraph:
    """What a backward pass needs of the inlined forward run."""

    ports: dict[Port, Any] = field(default_factory=dict)
    edges: dict[int, Any] = field(default_factory=dict)


class _InliningMode(RecordingMode):
    def __init__(self, step: StepLog) -> None:
        super().__init__(step.logger, step.guard)
        self.draws: Draws | None = None
        self.node = ""
        # The calls whose results are stored, since their kernels would not give them again.
        self.kept: list[OpCall] = []
        # The storages of operands that were not copied. They may be the program's own memory.
        self.read_only: set[int] = set()
        self._memory = step.memory

    def _run(
        self, info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any], caller: FrameType
    ) -> Any:
        written = map(tensors.plain_part, info.written_tensors(info.bind(args, kwargs)))
        if any(x is not None and tensors.storage_key_of(x) in self.read_only for x in written):
            raise RuntimeError(f"{info.name} writes to a tensor that its graph was taken to read")
        if not (info.is_random and self.draws and self.draws.covers(info, args, kwargs, self.node)):
            return super()._run(info, args, kwargs, caller)
        begun = self._logger.begin(info, args, kwargs, caller)
        with torch.random.fork_rng(devices=[]):
            returned = info.call(*args, **kwargs)
        if returned.is_cpu:
            self.draws.fill(returned, info, args)
        self._logger.finish(begun, returned)
        self.kept.append(call := expand(self._memory.calls[-1]))
        call.results[0].value.contents = tensors.host_copy(returned.untyped_storage())
        return returned


class _Inliner:
    """It lives as long as the step, since a running step may be written more than once."""

    def __init__(self, step: StepLog) -> None:
        self._log = StepLog(CHEAP)
        self._log.attribution.stacks = step.attribution.stacks
        self._mode = _InliningMode(self._log)
        self._graphs: dict[ForwardCall, _AutogradGraph] = {}
        # Maps a result of the inlined ops to the value that later ops of the log already refer to.
        self._logged_values: dict[Value, Value] = {}
        self._executor = Reexecutor(Pins(0))

    def inline(self, step: StepLog, waiting: list[CompiledRun], failed: CompiledRun | None) -> None:
        calls = [*step.memory.calls, *(failed.calls if failed in waiting and failed else ())]
        runs = {call: run for run in waiting for call in run.calls}
        last_passes = {run.forward: run for run in waiting if run.incoming is not None}
        ops: dict[OpCall, list[OpCall]] = {}
        expiring, end = last_uses_by_position(calls), max(map(calls.index, waiting[-1].calls))
        for position, call in enumerate(calls[: end + 1]):
            if (run := runs.get(call)) is None:
                self._execute_eager_op(call, waiting)
            elif call is run.calls[0]:
                is_last = last_passes.get(run.forward) is run
                ops[call] = self._ops_of(run, run is failed, is_last)
            for value in expiring.get(position, ()):
                self._executor.storages.pop(value, None)
        self._executor.storages.clear()
        self._log.logger.complete()
        if self._log.guard.failure is not None:
            raise self._log.guard.failure
        for call in self._mode.kept:
            call.recipe = None
        self._splice(step, runs, ops, failed)
        self._log.memory.calls.clear()

    def _splice(
        self,
        step: StepLog,
        runs: dict[OpCall, CompiledRun],
        ops: dict[OpCall, list[OpCall]],
        failed: CompiledRun | None,
    ) -> None:
        """Puts the inlined ops into the step's log, in place of the compiled runs."""
        raised = self._log.logger.failed if failed and failed.calls[0] in ops else None
        for call in (*self._log.memory.calls, *(raised or ())[:1]):
            self._substitute_values(call)
        calls = [*step.memory.calls, *(failed.calls if raised and failed else ())]
        for call in calls:
            # Earlier pins came from the compiled results, and do not follow from the inlined ops.
            for result in call.results if call.recipe and call.lowered.body else ():
                result.value.contents = None
        step.memory.calls[:] = [
            op for call in calls for op in (ops.get(call, ()) if call in runs else [call])
        ]
        if raised and step.logger.failed:
            raised[0].site.run = failed
            step.logger.failed = raised[0], step.logger.failed[1]
        step.logger.tests_gradients |= self._log.logger.tests_gradients
        for run in runs.values():
            run.calls = []

    def _execute_eager_op(self, call: OpCall, waiting: list[CompiledRun]) -> None:
        try:
            made = self._executor.compute(call)
        except Exception:
            # Its shape depends on values that differ from the compiled run's, so the two runs
            # cannot be compared.
            sizes = (x.value.size * x.value.dtype.itemsize for x in call.results)
            made = [torch.zeros(size, dtype=torch.uint8).untyped_storage() for size in sizes]
            for run in waiting:
                assert run.forward is not None
                run.forward.is_redrawn = True
        self._executor.storages.update(zip((x.value for x in call.results), made, strict=True))

    def _ops_of(self, run: CompiledRun, may_raise: bool, is_last: bool) -> list[OpCall]:
        log, start = self._log, len(self._log.memory.calls)
        self._log.logger.failed = None
        log.attribution.set_in_optimizer(run.site.phase == "optimizer")
        try:
            by_port = self._forward(run) if run.incoming is None else self._backward(run, is_last)
        except Exception:
            if not (may_raise and log.logger.failed):
                raise
        else:
            own = set(log.memory.calls[start:])
            finite = self._finite_when_compiled(run, by_port)
            for result in run.results:
                if (real := finite.get(result.port)) is not None:
                    self._pin(run, result, by_port[result.port], real)
                else:
                    self._bind_result(run, result, by_port.get(result.port), own)
        ops = log.memory.calls[start:]
        for call in ops:
            call.site.run = run
            if run.site.gradient == "recompute":
                call.site.gradient = "recompute"
        return ops

    def _forward(self, run: CompiledRun) -> dict[Port, Any]:
        forward, graph = run.forward, _AutogradGraph()
        assert forward is not None
        inputs = self._inputs(forward)
        graph.edges = {at: get_gradient_edge(inputs[at]) for at in forward.tracked}
        draws = self._mode.draws = Draws(forward)

        @contextmanager
        def around(node: Node, frame: FrameType) -> Iterator[None]:
            paths = reversed(sources.module_paths(node))
            found = (sources.module_at(path, forward.variables) for path in paths)
            scope = next((x for x in found if x is not None), run.site.scope)
            self._mode.node = node.name
            with self._log.attribution.called_from(frame, run.site.stack, scope):
                yield

        with draws.rewound(), _with_modes(forward.modes), self._recording():
            returned = interpret(forward.region, inputs, around)
            with internals.unrecorded():
                forward.is_redrawn |= not draws.were_the_same()
        self._mode.draws = None
        graph.ports = _ports(forward, inputs, returned)
        if forward.ports:
            self._graphs[forward] = graph
        return graph.ports

    def _finite_when_compiled(self, run: CompiledRun, by_port: dict[Port, Any]) -> dict[Port, Any]:
        """The compiled results that are finite where the inlined ops give NaN or Inf.

        Fused code may keep in float32 what overflows float16 op by op. The real step went on from
        the finite results, so the compiled code runs again to give them.
        """
        forward = run.forward
        assert forward is not None
        finite = [x.port for x in run.results if x.counts is not None and not x.counts.bad]
        bad = measure((str(port), by_port.get(port)) for port in finite).bad
        if not bad or internals.has_cuda_graph_trees() or forward.region.writes_held_tensors:
            return {}
        inputs = self._inputs(forward)
        edges = {at: get_gradient_edge(inputs[at]) for at in forward.tracked}
        with Draws(forward).rewound(), _with_modes(forward.modes):
            returned = forward.region.run(*forward.region.arguments(inputs))
        real = _ports(forward, inputs, returned)
        if run.incoming is not None:
            real = self._gradients(run, _AutogradGraph(real, edges), False)
        return {port: real.get(port) for port in finite if str(port) in bad}

    def _pin(
        self, run: CompiledRun, result: RunResult, tensor: torch.Tensor, real: torch.Tensor
    ) -> None:
        target = self._copy(run, result, _as_written(result, tensor))
        target.copy_(_as_written(result, real))
        value = self._log.memory.read(target).value
        value.contents = tensors.host_copy(target.untyped_storage())
        assert value.producer is not None
        self._mode.kept.append(value.producer)
        self._bind(target, result)

    def _inputs(self, forward: ForwardCall) -> list[Any]:
        """The graph's inputs. Those that it writes to are copies, since values never change."""
        written = (forward.arguments[at] for at in forward.region.written)
        values = {x.ref.value for x in written if isinstance(x, TensorArgument) and x.ref}
        copies = {value: self._executor.storage(value).clone() for value in values}
        inputs = [self._tensor(argument, copies) for argument in forward.arguments]
        with torch.enable_grad():
            for at, is_leaf in forward.tracked.items():
                if is_leaf or at not in forward.region.written:
                    inputs[at].requires_grad_()
                else:
                    # Autograd allows no write to a leaf.
                    inputs[at].copy_(inputs[at].clone().requires_grad_())
        return inputs

    def _tensor(self, argument: Any, copies: dict[Value, torch.UntypedStorage]) -> Any:
        tensor = self._executor.with_tensors(argument, copies)
        if isinstance(argument, TensorArgument) and argument.ref:
            self._log.memory.slot(tensor.untyped_storage()).value = argument.ref.value
            if argument.ref.value not in copies:
                self._mode.read_only.add(tensors.storage_key_of(tensor))
        return tensor

    def _backward(self, run: CompiledRun, is_last: bool) -> dict[Port, Any]:
        assert run.forward is not None and run.incoming is not None
        graph = self._graphs.pop(run.forward) if is_last else self._graphs[run.forward]
        roots = (graph.ports[port] for port in run.incoming)
        nodes = list(nodes_below(root.grad_fn for root in roots))
        return self._gradients(run, graph, not is_last, nodes)

    def _gradients(
        self, run: CompiledRun, graph: _AutogradGraph, retains: bool, nodes: list[Any] | None = None
    ) -> dict[Port, Any]:
        """Runs a backward pass through the graph. It is logged if `nodes` is given."""
        assert run.incoming is not None
        pairs = [(graph.ports[port], self._tensor(x, {})) for port, x in run.incoming.items()]
        pairs = [(root, gradient) for root, gradient in pairs if root.requires_grad]
        if not pairs:
            return {}
        with ExitStack() as undo:
            if nodes is not None:
                attribution, frame = self._log.attribution, sys._getframe()
                undo.enter_context(self._recording())
                undo.enter_context(native_gradients(nodes, self._log))
                undo.enter_context(attribution.backward(frame, False, run.site.stack))
            gradients = internals.run_engine(
                *(*zip(*pairs, strict=True), retains, False, tuple(graph.edges.values())),
                allow_unreachable=True,
                accumulate_grad=False,
            )
        return {("gradient", at): x for at, x in zip(graph.edges, gradients, strict=True)}

    def _bind_result(
        self, run: CompiledRun, result: RunResult, tensor: torch.Tensor | None, ops: set[OpCall]
    ) -> None:
        """Makes a result of the inlined ops stand for the compiled result, by a copy if need be."""
        memory, (value, layout, _, _) = self._log.memory, result.written
        tensor = None if tensor is None else _as_written(result, tensor)
        found = None if tensor is None or not tensors.is_plain(tensor) else memory.read(tensor)
        is_own = found and found.value.producer in ops and found.value not in self._logged_values
        is_alike = found and found.layout == layout and found.value.size == value.size
        if not (is_own and is_alike and len(run.calls) == 1):
            tensor = self._copy(run, result, tensor)
        assert tensor is not None
        self._bind(tensor, result)

    def _bind(self, tensor: torch.Tensor, result: RunResult) -> None:
        self._logged_values[self._log.memory.read(tensor).value] = result.written.value
        self._executor.storages[result.written.value] = tensor.untyped_storage()

    def _copy(
        self, run: CompiledRun, result: RunResult, source: torch.Tensor | None
    ) -> torch.Tensor:
        """Logs a copy into the layout that the compiler chose. Without `source` it writes zeros."""
        value, layout, base, _ = result.written
        device = torch.device("cpu") if source is None else source.device
        flat = torch.zeros(value.size, dtype=tensors.TORCH_DTYPES[value.dtype], device=device)
        if base is not None:
            flat.copy_(tensors.flat_view(self._executor.storage(base), value.dtype)[: value.size])
        target = tensors.view_of(flat.untyped_storage(), layout)
        slot = self._log.memory.slot(flat.untyped_storage())
        slot.value, slot.allocated_at = base, None if base else run.site
        start = len(self._log.memory.calls)
        with self._recording(), self._log.attribution.called_from(sys._getframe(), (), None):
            target.zero_() if source is None else target.copy_(source)
        for call in self._log.memory.calls[start:]:
            call.site = replace(run.site, call=call)
        return target

    @contextmanager
    def _recording(self) -> Iterator[None]:
        with torch.autograd.set_multithreading_enabled(False), recorder_composites(), self._mode:
            yield

    def _substitute_values(self, call: OpCall) -> None:
        names = self._logged_values

        def renamed(item: Any) -> Any:
            if type(item) is list:
                return list(map(renamed, item))
            if isinstance(item, TensorArgument):
                return item._replace(ref=renamed(item.ref))
            if isinstance(item, Ref):
                return item._replace(value=names.get(item.value, item.value))
            return item

        call.operands = renamed(call.operands)
        for at, result in enumerate(call.results):
            value = names.get(result.value, result.value)
            value.producer, value.contents = call, result.value.contents
            value.borrowed = False
            base = result.base and names.get(result.base, result.base)
            call.results[at] = result._replace(value=value, base=base)
        if call.recipe is not None:
            call.recipe.args = renamed(call.recipe.args)
            call.recipe.kwargs = {name: renamed(x) for name, x in call.recipe.kwargs.items()}


def _ports(forward: ForwardCall, inputs: list[Any], returned: Any) -> dict[Port, Any]:
    ports: dict[Port, Any] = {("input", at): inputs[at] for at in forward.region.written}
    for at, x in enumerate(returned if isinstance(returned, list | tuple) else [returned]):
        if isinstance(x, torch.Tensor):
            ports["output", at], ports["base", at] = x, internals.base_of(x)
    return ports


def _as_written(result: RunResult, tensor: torch.Tensor) -> torch.Tensor:
    """The part of the tensor's storage that the log has as the result."""
    value = result.written.value
    if result.port[0] == "input":
        return tensors.flat_view(tensor.untyped_storage(), value.dtype)[: value.size]
    return without_repeats(tensor.detach(), result.ref.layout.strides)


@contextmanager
def _with_modes(modes: TorchModes) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(modes.default_dtype)
        undo.enter_context(torch.set_grad_enabled(modes.grad_enabled))
        for device in {*modes.autocast, *TorchModes.now().autocast}:
            dtype = modes.autocast.get(device)
            undo.enter_context(torch.autocast(device, dtype, dtype is not None, False))
        yield
