"""The outline of a step: a small trace for a rank that only passed a fault on, or saw none."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nanhunt.torch.capture.collective_log import describe_collectives
from nanhunt.torch.capture.outcome import Outcome
from nanhunt.torch.capture.recorder import describe_run
from nanhunt.torch.capture.step_log import StepLog
from nanhunt.torch.core.log import CallSite, Lowered, OpCall, Value
from nanhunt.trace.graph import Graph
from nanhunt.trace.writer import write_trace


class SummaryTrace:
    """A step's collectives and their counts. It holds no tensor, so any thread may write it."""

    def __init__(self, step: StepLog | None = None) -> None:
        self._stacks = None if step is None else step.attribution.stacks
        ops = [] if step is None else step.collectives.all
        self._collectives = [replace(x, call=_without_tensors(x.call), scattered=None) for x in ops]

    def write(
        self,
        path: str | os.PathLike[str],
        summary: Mapping[str, Any] | None = None,
        history: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        graph = Graph()
        graph.summary.update(describe_run(), outline=True)
        graph.amend(summary, history)
        for collective in self._collectives:
            graph.add_op(self._site(graph, collective.call), None, [], [])
        graph.summary.update(describe_collectives(list(enumerate(self._collectives))))
        write_trace(graph, path)

    def _site(self, graph: Graph, call: OpCall) -> int:
        assert self._stacks is not None
        stack = call.site.stack
        positions = zip(stack[::2], stack[1::2], strict=True)
        frames = [graph.frames.add(self._stacks.describe(*position)) for position in positions]
        site = {"name": call.lowered.name, "phase": call.site.phase, "kind": "fetch"}
        place = {"arguments": call.lowered.arguments, "stack": graph.stacks.add(frames)}
        return graph.sites.add(site | place)


def _without_tensors(call: OpCall) -> OpCall:
    lowered = Lowered(call.lowered.name, arguments=call.lowered.arguments)
    return OpCall(lowered, CallSite(call.site.stack, None, call.site.phase), [], [])


def is_source_of_fault(step: StepLog, outcome: Outcome) -> bool:
    """Whether this rank failed, or sent NaN or Inf, without first receiving them."""
    ops = {collective.call: collective for collective in step.collectives.all}
    tainted: set[Value | None] = set()

    def is_own(value: Value) -> bool:
        return value not in tainted

    for call in step.memory.calls:
        read = [ref.value for ref in call.operands]
        collective = ops.get(call)
        is_tainted = not all(map(is_own, read))
        if collective is not None:
            if collective.sent is not None and collective.sent.bad and not is_tainted:
                return True
            is_tainted |= collective.is_fault(collective.received)
        for result in call.results:
            is_bad = result.counts is not None and result.counts.bad
            if (is_tainted and is_bad) or result.base in tainted:
                tainted.add(result.value)
    symptoms = (output.observed.ref.value for output in outcome.outputs if output.is_symptom)
    return outcome.raised is not None or any(map(is_own, symptoms))
