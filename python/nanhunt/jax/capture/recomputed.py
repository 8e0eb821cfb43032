"""Ops that `jax.checkpoint` runs a second time."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from nanhunt.jax.capture.analysis.grouping import structural_hashes
from nanhunt.jax.capture.values import Value
from nanhunt.jax.core.program import Block, Fill, Op, Var, walk


class RecomputationCache:
    """Gives an op that `jax.checkpoint` runs again the results of its first run.

    The gradient ops then read the forward pass's own values, so blame can follow them.
    """

    def __init__(self) -> None:
        # For each result of an op that runs twice: its formula, and the inputs that it reads.
        self._recipes: dict[Op, list[tuple[Hashable, list[int]]]] = {}
        self._values: dict[Hashable, Value] = {}

    def prepare(self, program: Block) -> None:
        ops = [step for step in walk(program) if isinstance(step, Op)]
        repeated = {op.source.call for op in ops if op.gradient == "recompute"}
        for op in ops:
            if op.source.call in repeated and op.gradient in (None, "recompute"):
                self._recipes[op] = _recipes(op)

    def _keys(self, op: Op, operands: Sequence[Value]) -> list[Hashable]:
        return [
            (formula, *(operands[at].view or id(operands[at]) for at in positions))
            for formula, positions in self._recipes.get(op, ())
        ]

    def find(self, op: Op, operands: Sequence[Value]) -> list[Value | None]:
        if op.gradient != "recompute":
            return []
        return [self._values.get(key) for key in self._keys(op, operands)]

    def add(self, op: Op, operands: Sequence[Value], results: Sequence[Value]) -> None:
        if op in self._recipes:
            self._values.update(zip(self._keys(op, operands), results, strict=True))


def _recipes(op: Op) -> list[tuple[Hashable, list[int]]]:
    hashes = structural_hashes(op.eqns)
    # Each variable's inputs and constants, in the order in which its formula reads them.
    needs: dict[Var, list[Hashable]] = defaultdict(list)
    needs.update((var, [var]) for var in op.inputs)
    for eqn in op.eqns:
        parts = [[repr(var.value)] if isinstance(var, Fill) else needs[var] for var in eqn.inputs]
        own = [repr(sorted(eqn.params.items())), *(need for part in parts for need in part)]
        needs.update(dict.fromkeys(eqn.outputs, list(dict.fromkeys(own))))
    return [
        (
            (op.source.call, hashes[var], *(need for need in needs[var] if isinstance(need, str))),
            [op.inputs.index(need) for need in needs[var] if isinstance(need, Var)],
        )
        for var in op.outputs
    ]
