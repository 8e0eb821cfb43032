"""Gathers equations into ops: one for each call of the program, and others for its derivative.

A jaxpr mixes them. Under `grad`, `y = jnp.sin(x)` leaves three equations with that call's stack:

    y = sin(x)     read by later calls: primal      op `sin`
    c = cos(x)     read only by its own derivative  a residual op
    dx = dy * c    marked as transposed by JAX      the gradient op

"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from nanhunt.jax.core.program import Block, Control, DataFlow, Eqn, Fill, Op, Var
from nanhunt.jax.core.sources import Sources

MOVES = frozenset(
    ("broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "slice")
)
# The derivatives of these read the result, as that of exp(x) does.
_READS_OWN_RESULT = frozenset(
    (
        *("sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "tanh", "tan", "logistic", "pow"),
        *("max", "min", "reduce_max", "reduce_min", "abs", "tanpi"),
    )
)
_INFINITE_SLOPE = frozenset(
    ("sqrt", "cbrt", "pow", "acos", "asin", "acosh", "atan2", "acospi", "asinpi", "atan2pi")
)


def group(block: Block, kept: set[Var], sources: Sources) -> None:
    """Replaces the equations in `block` and below by ops. `kept` are the step's results."""
    _Grouping(block, kept, sources).replace_equations(block)


def link_key(step: Eqn | Op) -> Hashable:
    return step.source.link_key, step.source.shard


def structural_hashes(eqns: Iterable[Eqn]) -> dict[Var, int]:
    """A hash of how each variable is computed within these equations, from whatever inputs."""
    hashes: dict[Var, int] = {}
    for eqn in eqns:
        operands = tuple(hashes.get(var) for var in eqn.inputs)
        for number, var in enumerate(eqn.outputs):
            hashes[var] = hash((eqn.name, operands, number, var.shape, var.dtype))
    return hashes


def _calls(steps: Sequence[Any]) -> Iterator[Any]:
    """The steps, with the consecutive equations of each call as one list."""
    run: list[Eqn] = []
    for step in steps:
        if run and not (isinstance(step, Eqn) and _continues(run[0], step)):
            yield run
            run = []
        if isinstance(step, Eqn):
            run.append(step)
        else:
            yield step
    if run:
        yield run


def _continues(first: Eqn, eqn: Eqn) -> bool:
    began, now = first.source, eqn.source
    if _stands_alone(first) or _stands_alone(eqn):
        return False
    if (began.devices, len(began.vmaps)) != (now.devices, len(now.vmaps)):
        return False
    if (began.call, began.shard, began.stage) != (now.call, now.shard, now.stage):
        return False
    return now.invocation is began.invocation or now.path != began.path


def _stands_alone(eqn: Eqn) -> bool:
    """One pmap call splits and joins all its arguments, and as one op it would seem to mix them."""
    function = eqn.source.function
    moves_shard = eqn.source.devices and function in ("squeeze", "expand_dims")
    return eqn.kind != "compute" or eqn.is_callback or function == "shard_map" or bool(moves_shard)


class _Grouping:
    """`_primal` has the equations that compute a call's value, as opposed to its derivative."""

    def __init__(self, block: Block, kept: set[Var], sources: Sources) -> None:
        self._flow = DataFlow(block)
        self._kept = kept
        self._sources = sources
        self._primal: set[Eqn] = set()
        self._find_primal(list(self._all_calls(block)))

    def _all_calls(self, block: Block) -> Iterator[list[Eqn]]:
        for step in _calls(block.steps):
            if isinstance(step, Control):
                for inner in step.blocks:
                    yield from self._all_calls(inner)
            elif step[0].source.stage != "transposed":
                yield step

    def _find_primal(self, calls: list[list[Eqn]]) -> None:
        """Marks the primal equations. The rest feed only their own call's derivative: residuals."""
        self._mark(eqn for call in calls for eqn in call if self._is_plainly_primal(eqn))
        first_runs = [call for call in calls if call[0].source.stage == "primal"]
        known = {link_key(eqn) for eqn in self._primal}
        for call in first_runs:
            if link_key(call[0]) not in known:
                self._mark([_likely_result(call)])
        seen = {key for call in first_runs for eqn, key in _keys(call) if eqn in self._primal}
        for call in calls:
            if call[0].source.stage == "recomputed":
                self._mark(eqn for eqn, key in _keys(call) if key in seen)

    def _is_plainly_primal(self, eqn: Eqn) -> bool:
        if eqn.kind != "compute" or any(map(self._is_kept, eqn.outputs)):
            return True
        readers = [reader for var in eqn.outputs for reader in self._flow.readers(var)]
        return not readers or any(link_key(reader) != link_key(eqn) for reader in readers)

    def _is_kept(self, var: Var) -> bool:
        return not self._kept.isdisjoint(self._flow.passed_to(var))

    def _mark(self, eqns: Iterable[Eqn]) -> None:
        waiting = list(eqns)
        while waiting:
            eqn = waiting.pop()
            if eqn not in self._primal and eqn.source.stage != "transposed":
                self._primal.add(eqn)
                waiting += (
                    producer for var in eqn.inputs for producer in self._flow.producers(var)
                )

    def replace_equations(self, block: Block) -> None:
        steps: list[Any] = []
        for step in _calls(block.steps):
            if isinstance(step, Control):
                for inner in step.blocks:
                    self.replace_equations(inner)
                steps.append(step)
            elif step[0].source.stage == "transposed":
                steps += self._transposed_ops(step)
            else:
                steps += self._forward_ops(step)
        block.steps = list(_values_before_residuals(steps))

    def _forward_ops(self, call: list[Eqn]) -> Iterator[Op]:
        primal = [eqn for eqn in call if eqn in self._primal]
        if primal := primal[: self._end_of_value(primal)]:
            recomputed = call[0].source.stage == "recomputed"
            yield self._op(primal, gradient="recompute" if recomputed else None)
        value = set(primal)
        if residuals := [eqn for eqn in call if eqn not in value]:
            yield self._gradient_op(residuals, is_residual=True)

    def _end_of_value(self, eqns: list[Eqn]) -> int:
        """How many of a call's equations compute its value, in forward mode.

        There the tangent follows the value, and later calls read both. They are split only where
        the derivative can be infinite and the value finite, as for sqrt(0).
        """
        for end, eqn in enumerate(eqns[:-1], start=1):
            if eqn.name in _INFINITE_SLOPE and "jvp" in eqn.source.transforms:
                readers = self._flow.readers(eqn.outputs[0])
                goes_on = any(reader.source.call != eqn.source.call for reader in readers)
                if goes_on or not readers or self._is_kept(eqn.outputs[0]):
                    return end if eqns[-1].name in ("mul", "add_any") else len(eqns)
        return len(eqns)

    def _transposed_ops(self, call: list[Eqn]) -> Iterator[Op]:
        made = {var for eqn in call for var in eqn.outputs}
        sums: list[Eqn] = []
        rule: list[Eqn] = []
        needed: set[Var] = set()
        # A sum of this call's gradient and an earlier one is not part of either.
        for eqn in reversed(call):
            joins = eqn.name == "add_any" and not made.issuperset(eqn.inputs)
            if joins and needed.isdisjoint(eqn.outputs):
                sums.insert(0, eqn)
                continue
            rule.insert(0, eqn)
            needed.update(eqn.inputs)
        if rule:
            yield self._gradient_op(rule)
        for eqn in sums:
            yield self._op([eqn], phase="backward", gradient="accumulate")

    def _gradient_op(self, eqns: list[Eqn], is_residual: bool = False) -> Op:
        gradient = "custom" if eqns[0].source.is_handwritten else "rule"
        return self._op(eqns, phase="backward", gradient=gradient, is_residual=is_residual)

    def _op(self, eqns: list[Eqn], **fields: Any) -> Op:
        inside = set(eqns)
        made = [var for eqn in eqns for var in eqn.outputs]
        read = dict.fromkeys(var for eqn in eqns for var in eqn.inputs if not isinstance(var, Fill))
        inputs = [var for var in read if self._flow.producer.get(var) not in inside]
        results, residuals = [], []
        for var in made:
            outside = [reader for reader in self._flow.readers(var) if reader not in inside]
            if self._is_kept(var) or not self._primal.isdisjoint(outside):
                results.append(var)
            elif outside or var in self._flow.controlling:
                residuals.append(var)
        # Reports take the first result for what the call returned. A loss may have no reader.
        if not results and (eqns[0] in self._primal or not residuals):
            results = eqns[-1].outputs
        outputs = list(dict.fromkeys(results + residuals))
        return Op(eqns, inputs, outputs, self._name(eqns), **fields)

    def _name(self, eqns: list[Eqn]) -> str:
        main = next((eqn for eqn in reversed(eqns) if eqn.name not in MOVES), eqns[-1])
        if main.name == "add_any" or main.kind == "fetch":
            return main.name
        return main.source.function or self._sources.typed_function(main.source) or main.name


def _values_before_residuals(steps: list[Any]) -> Iterator[Any]:
    """A hand-written JVP may compute the slope first, but a gradient op follows its forward op."""
    for _, run in groupby(steps, lambda step: isinstance(step, Op) and link_key(step)):
        ops = list(run)
        if isinstance(ops[0], Op) and ops[0].is_residual and ops[0].source.is_handwritten:
            first = next((op for op in ops if op.gradient is None), ops[0])
            ops.insert(0, ops.pop(ops.index(first)))
        yield from ops


def _keys(call: list[Eqn]) -> list[tuple[Eqn, Hashable]]:
    hashes = structural_hashes(call)
    return [(eqn, (eqn.source.call, hashes[eqn.outputs[0]])) for eqn in call if eqn.outputs]


def _likely_result(call: list[Eqn]) -> Eqn:
    """Guesses the value of the last call under `grad`, which only its own derivative reads."""
    sums = [number for number, eqn in enumerate(call) if eqn.name == "reduce_sum"]
    after = call[sums[0] :] if sums else call
    return next((eqn for eqn in after if eqn.name in _READS_OWN_RESULT), after[0])
