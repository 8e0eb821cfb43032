"""Links each gradient op to the forward op that it differentiates.

Both have the same call in the source. Where that call ran more than once, as in a Python loop,
the values that they share decide, and then the order: a backward pass retraces the forward pass.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable

from nanhunt.jax.capture.analysis.grouping import link_key
from nanhunt.jax.core.program import DataFlow, Op


def link(flow: DataFlow) -> None:
    _Linker(flow).run()


class _Linker:
    def __init__(self, flow: DataFlow) -> None:
        self._flow = flow
        self._order = {op: number for number, op in enumerate(flow.steps)}
        self._forward: dict[Hashable, list[Op]] = defaultdict(list)
        # The position of the forward op that the backward pass has got back to.
        self._reached = 0

    def run(self) -> None:
        previous: Op | None = None
        for op in self._flow.steps:
            if op.kind != "compute":
                continue
            # A function with a hand-written derivative is many ops, and so is the derivative.
            continues = (
                previous is not None
                and op.source.is_handwritten
                and link_key(previous) == link_key(op)
                and previous.source.stage == op.source.stage
                and previous.source.path != op.source.path
            )
            if op.gradient is None and any(var.is_inexact for var in op.outputs):
                if not (continues and self._began_since(op)):
                    self._forward[link_key(op)].append(op)
            elif op.gradient in ("rule", "custom"):
                shared = previous.forward if continues and previous and not op.is_residual else None
                op.forward = shared or self._find(op)
                self._take_over(op)
            if op.gradient != "accumulate":
                previous = op
        self._link_hoisted_residuals()

    def _began_since(self, op: Op) -> bool:
        """Whether the function's first op is known, and this is not that op running again."""
        earlier = self._forward[link_key(op)]
        return bool(earlier) and earlier[-1].source.path != op.source.path

    def _find(self, op: Op) -> Op | None:
        candidates = self._forward.get(link_key(op), [])
        if len(candidates) <= 1 or op.source.stage == "primal":
            return candidates[-1] if candidates else None
        makers = [producer for var in op.inputs for producer in self._flow.producers(var)]
        for producer in makers:
            if (
                producer.is_residual
                and producer.forward is not None
                and link_key(producer) == link_key(op)
            ):
                return producer.forward
        candidates = self._sharing_values(op) or candidates
        before = bisect_left(candidates, self._reached, key=self._order.__getitem__)
        return candidates[before - 1]

    def _sharing_values(self, op: Op) -> list[Op]:
        """The forward ops of the same call that read or made the values which `op` reads."""
        sharing: set[Op] | None = None
        for var in op.inputs:
            origins = self._flow.passed_from(var)
            near = [reader for origin in origins for reader in self._flow.readers(origin)]
            found = {
                other
                for other in near + self._flow.producers(var)
                if other.gradient is None
                and link_key(other) == link_key(op)
                and self._order[other] < self._order[op]
            }
            if found and not op.source.is_handwritten:
                sharing = found if sharing is None else (sharing & found or sharing)
        return sorted(sharing or (), key=self._order.__getitem__)

    def _take_over(self, op: Op) -> None:
        if op.forward is None:
            return
        if not op.is_residual:
            self._reached = self._order[op.forward]
        if op.gradient == "rule":
            op.name = f"{op.forward.name}_grad"

    def _link_hoisted_residuals(self) -> None:
        """JAX hoists a loop-invariant residual out of its loop, and so before its forward op."""
        for op in self._flow.steps:
            if op.is_residual and op.forward is None and self._forward.get(link_key(op)):
                op.name = f"{self._forward[link_key(op)][0].name}_grad"
