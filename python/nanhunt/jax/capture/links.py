"""Links each gradient op to the forward op that it differentiates.

Both have the same call in the source. Where that call ran more than once, as in a Python loop,
the values that they share decide, and then the order: a backward pass retraces the forward pass.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable

from nanhunt.jax.capture.grouping import family
from nanhunt.jax.core.program import Flow, Op


def link(flow: Flow) -> None:
    _Linker(flow).run()


class _Linker:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._order = {op: number for number, op in enumerate(flow.steps)}
        self._forward: dict[Hashable, list[Op]] = defaultdict(list)
        # How far back the backward pass has come.
        self._reached = 0

    def run(self) -> None:
        previous: Op | None = None
        for op in self._flow.steps:
            if op.kind != "compute":
                continue
            # A hand-written derivative may be many ops, and its function too.
            continues = (
                previous is not None
                and op.source.is_handwritten
                and family(previous) == family(op)
                and previous.source.stage == op.source.stage
                and previous.source.path != op.source.path
            )
            if op.gradient is None and any(var.is_inexact for var in op.outputs):
                if not (continues and self._began_since(op)):
                    self._forward[family(op)].append(op)
            elif op.gradient in ("rule", "custom"):
                same_rule = continues and previous is not None and not op.is_factor
                op.forward = (previous.forward if same_rule and previous else None) or self._find(
                    op
                )
                self._take_over(op)
            if op.gradient != "accumulate":
                previous = op
        self._link_hoisted_factors()

    def _began_since(self, op: Op) -> bool:
        """Whether the function's first op is known, and this is not that op running again."""
        earlier = self._forward[family(op)]
        return bool(earlier) and earlier[-1].source.path != op.source.path

    def _find(self, op: Op) -> Op | None:
        candidates = self._forward.get(family(op), [])
        if len(candidates) <= 1 or op.source.stage == "primal":
            return candidates[-1] if candidates else None
        makers = [maker for var in op.inputs for maker in self._flow.makers(var)]
        for maker in makers:
            if maker.is_factor and maker.forward is not None and family(maker) == family(op):
                return maker.forward
        candidates = self._sharing_values(op) or candidates
        before = bisect_left(candidates, self._reached, key=self._order.__getitem__)
        return candidates[before - 1]

    def _sharing_values(self, op: Op) -> list[Op]:
        """The forward ops of the family that read or made the forward values that `op` reads."""
        sharing: set[Op] | None = None
        for var in op.inputs:
            origins = self._flow.origins(var)
            near = [reader for origin in origins for reader in self._flow.readers(origin)]
            found = {
                other
                for other in near + self._flow.makers(var)
                if other.gradient is None
                and family(other) == family(op)
                and self._order[other] < self._order[op]
            }
            if found and not op.source.is_handwritten:
                sharing = found if sharing is None else (sharing & found or sharing)
        return sorted(sharing or (), key=self._order.__getitem__)

    def _take_over(self, op: Op) -> None:
        if op.forward is None:
            return
        if not op.is_factor:
            self._reached = self._order[op.forward]
        if op.gradient == "rule":
            op.name = f"{op.forward.name}_grad"

    def _link_hoisted_factors(self) -> None:
        """JAX moves what does not change out of a loop, and so before the op that it belongs to."""
        for op in self._flow.steps:
            if op.is_factor and op.forward is None and self._forward.get(family(op)):
                op.name = f"{self._forward[family(op)][0].name}_grad"
