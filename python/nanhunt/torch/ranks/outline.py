"""The small trace of a rank that only passed a fault on, or saw nothing of it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nanhunt.torch.capture.exchanges import describe_exchanges
from nanhunt.torch.capture.outcome import Outcome
from nanhunt.torch.capture.recorder import describe_run
from nanhunt.torch.capture.step import Step
from nanhunt.torch.core.log import Call, Lowered, Origin, Value
from nanhunt.trace.graph import Graph
from nanhunt.trace.writer import write_trace


class Outline:
    """A step's collectives and their counts. It holds no tensor, so any thread may write it."""

    def __init__(self, step: Step | None = None) -> None:
        self._stacks = None if step is None else step.attribution.stacks
        exchanges = [] if step is None else step.exchanges.all
        self._exchanges = [replace(x, call=_bare(x.call), scattered=None) for x in exchanges]

    def write(
        self,
        path: str | os.PathLike[str],
        summary: Mapping[str, Any] | None = None,
        history: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        graph = Graph()
        graph.summary.update(describe_run(), outline=True)
        graph.amend(summary, history)
        for exchange in self._exchanges:
            graph.add_op(self._site(graph, exchange.call), None, [], [])
        graph.summary.update(describe_exchanges(list(enumerate(self._exchanges))))
        write_trace(graph, path)

    def _site(self, graph: Graph, call: Call) -> int:
        assert self._stacks is not None
        stack = call.origin.stack
        positions = zip(stack[::2], stack[1::2], strict=True)
        frames = [graph.frames.add(self._stacks.describe(*position)) for position in positions]
        site = {"name": call.lowered.name, "phase": call.origin.phase, "kind": "fetch"}
        place = {"arguments": call.lowered.arguments, "stack": graph.stacks.add(frames)}
        return graph.sites.add(site | place)


def _bare(call: Call) -> Call:
    lowered = Lowered(call.lowered.name, arguments=call.lowered.arguments)
    return Call(lowered, Origin(call.origin.stack, None, call.origin.phase), [], [])


def bore_something(step: Step, outcome: Outcome) -> bool:
    """Whether the step failed, or sent NaN or Inf, for a reason other than what it received."""
    exchanges = {exchange.call: exchange for exchange in step.exchanges.all}
    infected: set[Value | None] = set()

    def is_own(value: Value) -> bool:
        return value not in infected

    for call in step.memory.calls:
        read = [ref.value for ref in call.operands]
        exchange = exchanges.get(call)
        has_caught = not all(map(is_own, read))
        if exchange is not None:
            if exchange.sent is not None and exchange.sent.bad and not has_caught:
                return True
            has_caught |= exchange.is_fault(exchange.received)
        for result in call.results:
            is_bad = result.counts is not None and result.counts.bad
            if (has_caught and is_bad) or result.base in infected:
                infected.add(result.value)
    symptoms = (output.observed.ref.value for output in outcome.outputs if output.is_symptom)
    return outcome.raised is not None or any(map(is_own, symptoms))
