"""Loops that are not unrolled whole: a training in one loop, and any that is too long.

Such a loop first runs compiled, to find the passes in which it goes bad. Only those are recorded.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanhunt.jax.capture import gradients, kernels, refusals
from nanhunt.jax.capture.state import distances, is_differentiated
from nanhunt.jax.core.arrays import Host
from nanhunt.jax.core.program import Block, Control, Flow, Loop, Op, Scan, Var, walk

# The passes in one call of the compiled loop.
_CHUNK = 512
# Beside the pass that spoils a training, so many are recorded in which anything else goes bad.
_MAX_RECORDED = 4

# For a loop that trains, the roles of the carries that its updates change, by their positions.
Trained = dict[int, str]


def find_training(program: Block, flow: Flow) -> dict[Loop, Trained]:
    """The loops that carry parameters from one update to the next."""
    if not any(op.phase == "backward" for op in flow.steps):
        return {}
    loops = [step for step in walk(program) if isinstance(step, Loop)]
    found = {loop: trained for loop in loops if (trained := _trained(loop, flow))}
    inside = {step for loop in found for step in walk(loop.body)}
    later = [op for op in flow.steps if is_differentiated(op) and op not in inside]
    # An inner optimisation, as in meta-learning, is part of the forward pass of its step.
    prepared = flow.ancestors([var for op in later for var in op.inputs], lambda op: True)
    return {loop: trained for loop, trained in found.items() if prepared.isdisjoint(loop.outputs)}


def _trained(loop: Loop, flow: Flow) -> Trained:
    ops = {step for step in walk(loop.body) if isinstance(step, Op)}
    made = {var for op in ops if op.phase == "backward" and not op.is_factor for var in op.outputs}
    read = [var for op in ops if is_differentiated(op) for var in op.inputs] if made else []
    needed = flow.ancestors(read, ops.__contains__)
    parameters = flow.ancestors(read, gradients.only_moves)
    trained = {}
    for at, old in enumerate(loop.body.params[: loop.carries]):
        if old.is_inexact and old in needed:
            new = loop.body.results[at]
            near = distances(flow, new, lambda op: op in ops and op.phase != "backward")
            if old in near and not made.isdisjoint(near) and made.isdisjoint(flow.origins(new)):
                trained[at] = "parameter" if old in parameters else "optimizer"
    return trained


def op_count(block: Block) -> int:
    """As far as it is known before the run."""
    return sum(
        getattr(step, "length", 1) * sum(map(op_count, step.blocks))
        if isinstance(step, Control)
        else 1
        for step in block.steps
    )


class _Mark(NamedTuple):
    """The carry after so many passes."""

    passes: int
    carry: Sequence[Any]


class CompiledLoop:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.constants = kernels.free_variables(loop)
        self.advance = jax.jit(self._advance)
        ops = (step for block in loop.blocks for step in walk(block) if isinstance(step, Op))
        self.has_callbacks = any(op.eqns[0].is_callback for op in ops)

    def _advance(self, constants: Any, stacks: Any, start: _Mark, stop: Any) -> Any:
        """Also gives the rows that the passes stack up, and the levels of each one's results."""
        loop, known = self.loop, dict(zip(self.constants, constants, strict=True))
        size = min(_CHUNK, getattr(loop, "length", _CHUNK))

        def goes_on(state: Any) -> Any:
            passes, carry = state[0]
            return (passes < stop) & kernels.trace_test(loop, known, carry)

        def one_pass(state: Any) -> Any:
            (passes, carry), tables = state
            rows = [stack[loop.index(passes)] for stack in stacks]
            results = kernels.trace_pass(loop, known, [*carry, *rows])
            added = [_levels(loop.body.results, results), *results[loop.carries :]]
            pairs = zip(tables, added, strict=True)
            tables = [table.at[passes - start.passes].set(row) for table, row in pairs]
            return _Mark(passes + 1, results[: loop.carries]), tables

        first = [*start.carry, *(stack[0] for stack in stacks)]
        types = jax.eval_shape(lambda given: kernels.trace_pass(loop, known, given), first)
        types = [jax.ShapeDtypeStruct((len(types),), "int8"), *types[loop.carries :]]
        tables = [jnp.zeros((size, *each.shape), each.dtype) for each in types]
        return lax.while_loop(goes_on, one_pass, (start, tables))


def _levels(variables: Sequence[Var], values: Sequence[Any], xp: Any = jnp) -> Any:
    """For each value 0 if it is finite, 2 if it holds NaN, and else 1."""
    levels = [
        xp.where(xp.isnan(value).any(), 2, xp.isinf(value).any()) if var.is_inexact else 0
        for var, value in zip(variables, values, strict=False)
    ]
    return xp.array(levels, "int8")


class Survey:
    """One compiled run of a loop, from the pass `first` on."""

    def __init__(
        self,
        compiled: CompiledLoop,
        constants: Sequence[Host],
        inputs: Sequence[Host],
        first: int,
        trained: Sequence[int],
    ) -> None:
        """It ends at the pass in which one of the carries `trained` goes bad."""
        loop = self._loop = compiled.loop
        self._advance = compiled.advance
        # JAX also logs what a callback raises.
        self._quietly = refusals.quietly if compiled.has_callbacks else nullcontext
        self._given = jax.device_put((list(constants), list(inputs[loop.carries :])))
        self._marks = [_Mark(first, list(inputs[: loop.carries]))]
        self._levels = np.zeros(len(loop.body.results), "int8")
        self._levels[: loop.carries] = _levels(loop.body.params, self._marks[0].carry, np)
        # For each result of the body, the last pass that made it worse.
        self._rises = np.full(len(self._levels), -1)
        self._rows: list[list[Host]] = []
        self.is_spoiled = bool((self._levels[list(trained)] == 2).any())
        self.first, self.has_raised = first, False
        # The number of passes, up to the one that ended the run.
        with self._quietly():
            self.end = first + 1 if self.is_spoiled else self._run(list(trained))

    def recorded(self) -> list[int]:
        """The passes that made the NaN and Inf which the loop ends with, or else the last."""
        is_cut = self.is_spoiled or self.has_raised
        count = self._loop.carries if self.is_spoiled else None
        rises = self._rises[:count][self._levels[:count] > 0].tolist()
        passes = sorted({*rises} - {-1})[:_MAX_RECORDED]
        has_last = self.end > self.first and (is_cut or not passes)
        return sorted({*passes, *[self.end - 1] * has_last})

    def note(self, is_training: bool) -> str:
        passes = ", ".join(str(self._loop.index(passes)) for passes in self.recorded())
        before = f"the first {self.first} iterations and " * bool(self.first)
        held = f"the trace holds only {before}iteration {passes}"
        if self.is_spoiled:
            last = self._loop.index(self.end - 1)
            return f"The training is one loop, and iteration {last} spoils its state: {held}."
        return f"Of a {'training' if is_training else 'long'} loop, {held}."

    def carry_after(self, passes: int) -> list[Host]:
        mark = next(mark for mark in reversed(self._marks) if mark.passes <= passes)
        with self._quietly():
            while mark.passes < passes:
                mark = self._call(mark, min(mark.passes + _CHUNK, passes))[0]
        return list(map(np.asarray, mark.carry))

    def stacked(self) -> list[Host]:
        order = -1 if isinstance(self._loop, Scan) and self._loop.reverse else 1
        return [np.concatenate(parts)[::order].copy() for parts in zip(*self._rows, strict=True)]

    def _call(self, start: _Mark, stop: int) -> tuple[_Mark, list[Host]]:
        (passes, carry), tables = self._advance(*self._given, start, stop)
        done = int(passes) - start.passes
        return _Mark(int(passes), carry), [np.asarray(table)[:done] for table in tables]

    def _run(self, trained: list[int]) -> int:
        stride, length = _CHUNK, getattr(self._loop, "length", sys.maxsize)
        while (start := self._marks[-1]).passes < length:
            try:
                mark, (levels, *rows) = self._call(start, min(start.passes + stride, length))
            except jax.errors.JaxRuntimeError:
                self.has_raised, stride = stride == 1, stride // 2
                if self.has_raised:
                    return start.passes + 1
                continue
            done = self._follow(levels, start.passes, trained)
            self._rows.append(rows)
            self._marks = [self._marks[0], start, mark]
            if self.is_spoiled or done < stride:
                return start.passes + done
        return start.passes

    def _follow(self, levels: Host, first: int, trained: list[int]) -> int:
        """Takes in the levels of some passes, and says how many of them count."""
        levels, carries = np.vstack([self._levels, levels]), self._loop.carries
        # What is stacked stays in the results.
        levels[:, carries:] = np.maximum.accumulate(levels[:, carries:])
        rises = levels[1:] > levels[:-1]
        spoiling = np.flatnonzero(rises[:, trained].any(axis=1))
        self.is_spoiled = len(spoiling) > 0
        done = int(spoiling[0]) + 1 if self.is_spoiled else len(rises)
        passes, results = np.nonzero(rises[:done])
        np.maximum.at(self._rises, results, first + passes)
        self._levels = levels[done]
        return done
