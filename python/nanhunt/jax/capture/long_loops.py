"""Loops that are too long to unroll, or that hold a whole training.

Such a loop first runs compiled, to find the iterations that go bad. Only those are recorded.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanhunt.jax.capture.calls import value_errors
from nanhunt.jax.core import kernels
from nanhunt.jax.core.arrays import Host
from nanhunt.jax.core.program import Block, Control, Loop, Op, Scan, Var, kept_results_in, walk

# The iterations in one call of the compiled loop.
_CHUNK = 512
# The limit on recorded iterations, beside the one that spoils a training's state.
_MAX_RECORDED = 4


def op_count(block: Block) -> int:
    """The ops of a block once its scans are unrolled. A `while_loop` counts once."""
    return sum(
        getattr(step, "length", 1) * sum(map(op_count, step.blocks))
        if isinstance(step, Control)
        else 1
        for step in block.steps
    )


class _LoopState(NamedTuple):
    """The carry after a number of iterations."""

    iterations: int
    carry: Sequence[Any]


class CompiledLoop:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.constants = kernels.free_variables(loop)
        self.advance = jax.jit(self._advance)
        ops = (step for block in loop.blocks for step in walk(block) if isinstance(step, Op))
        self.has_callbacks = any(op.eqns[0].is_callback for op in ops)

    def _advance(self, constants: Any, stacks: Any, start: _LoopState, stop: Any) -> Any:
        """Runs up to iteration `stop`. It also gives each one's severities and stacked results."""
        loop, known = self.loop, dict(zip(self.constants, constants, strict=True))
        size = min(_CHUNK, getattr(loop, "length", _CHUNK))

        def goes_on(state: Any) -> Any:
            iterations, carry = state[0]
            # The test of iteration `stop` belongs to the next call.
            test = partial(kernels.trace_test, loop, known, carry)
            return lax.cond(iterations < stop, test, lambda: False)

        def one_iteration(state: Any) -> Any:
            (iterations, carry), tables = state
            rows = [stack[loop.index(iterations)] for stack in stacks]
            results = kernels.trace_iteration(loop, known, [*carry, *rows])
            added = [_severities(loop.body.results, results), *results[loop.carries :]]
            pairs = zip(tables, added, strict=True)
            tables = [table.at[iterations - start.iterations].set(row) for table, row in pairs]
            return _LoopState(iterations + 1, results[: loop.carries]), tables

        first = [*start.carry, *(stack[0] for stack in stacks)]
        types = jax.eval_shape(lambda given: kernels.trace_iteration(loop, known, given), first)
        types = [jax.ShapeDtypeStruct((len(types),), "int8"), *types[loop.carries :]]
        tables = [jnp.zeros((size, *each.shape), each.dtype) for each in types]
        return lax.while_loop(goes_on, one_iteration, (start, tables))


def _severities(variables: Sequence[Var], values: Sequence[Any], xp: Any = jnp) -> Any:
    """For each value 0 if it is finite, 2 if it holds NaN, and else 1."""
    severities = [
        xp.where(xp.isnan(value).any(), 2, xp.isinf(value).any()) if var.is_inexact else 0
        for var, value in zip(variables, values, strict=False)
    ]
    return xp.array(severities, "int8")


class LoopPrerun:
    """One compiled run of a loop, from iteration `first` on."""

    def __init__(
        self,
        compiled: CompiledLoop,
        constants: Sequence[Host],
        inputs: Sequence[Host],
        first: int,
        trained: Sequence[int],
    ) -> None:
        """The run ends with the iteration in which a carry in `trained` goes bad."""
        loop = self._loop = compiled.loop
        self._advance = compiled.advance
        # JAX also logs what a callback raises.
        self._quietly = value_errors.quietly if compiled.has_callbacks else nullcontext
        self._given = jax.device_put((list(constants), list(inputs[loop.carries :])))
        self._states = [_LoopState(first, list(inputs[: loop.carries]))]
        # After each number of iterations: how far the results of each `io_callback` were read.
        self._kept = kept_results_in(*loop.blocks)
        self._positions = {first: [each.position for each in self._kept]}
        self._severities = np.zeros(len(loop.body.results), "int8")
        self._severities[: loop.carries] = _severities(loop.body.params, self._states[0].carry, np)
        # For each result of the body, the last iteration in which its severity rose.
        self._rises = np.full(len(self._severities), -1)
        self._rows: list[list[Host]] = []
        self.is_spoiled = bool((self._severities[list(trained)] == 2).any())
        self.first, self.has_raised = first, False
        # The number of iterations, including the one that ended the run.
        with self._quietly():
            self.end = first + 1 if self.is_spoiled else self._run(list(trained))
        self._end_positions = [each.position for each in self._kept]
        self._seek(self._positions[first])

    def recorded(self) -> list[int]:
        """The iterations that made the NaN and Inf which the loop ends with, or else the last."""
        is_cut = self.is_spoiled or self.has_raised
        count = self._loop.carries if self.is_spoiled else None
        rises = self._rises[:count][self._severities[:count] > 0].tolist()
        iterations = sorted({*rises} - {-1})[:_MAX_RECORDED]
        has_last = self.end > self.first and (is_cut or not iterations)
        return sorted({*iterations, *[self.end - 1] * has_last})

    def note(self, is_training: bool) -> str:
        iterations = ", ".join(str(self._loop.index(iterations)) for iterations in self.recorded())
        before = f"the first {self.first} iterations and " * bool(self.first)
        held = f"the trace holds only {before}iteration {iterations}"
        if self.is_spoiled:
            last = self._loop.index(self.end - 1)
            return f"The training is one loop, and iteration {last} spoils its state: {held}."
        return f"Of a {'training' if is_training else 'long'} loop, {held}."

    def carry_after(self, iterations: int) -> list[Host]:
        reached = next(
            reached for reached in reversed(self._states) if reached.iterations <= iterations
        )
        with self._quietly():
            while reached.iterations < iterations:
                reached = self._call(reached, min(reached.iterations + _CHUNK, iterations))[0]
        self._seek(self._positions[iterations])
        return list(map(np.asarray, reached.carry))

    def finish(self) -> None:
        """Makes each `io_callback` go on as it did after the loop's last test."""
        self._seek(self._end_positions)

    def _seek(self, positions: Sequence[int]) -> None:
        for each, position in zip(self._kept, positions, strict=True):
            each.position = position

    def stacked(self) -> list[Host]:
        order = -1 if isinstance(self._loop, Scan) and self._loop.reverse else 1
        return [np.concatenate(parts)[::order].copy() for parts in zip(*self._rows, strict=True)]

    def _call(self, start: _LoopState, stop: int) -> tuple[_LoopState, list[Host]]:
        self._seek(self._positions[start.iterations])
        (iterations, carry), tables = jax.block_until_ready(
            self._advance(*self._given, start, stop)
        )
        self._positions[int(iterations)] = [each.position for each in self._kept]
        done = int(iterations) - start.iterations
        return _LoopState(int(iterations), carry), [np.asarray(table)[:done] for table in tables]

    def _run(self, trained: list[int]) -> int:
        stride, length = _CHUNK, getattr(self._loop, "length", sys.maxsize)
        while (start := self._states[-1]).iterations < length:
            try:
                reached, (severities, *rows) = self._call(
                    start, min(start.iterations + stride, length)
                )
            except jax.errors.JaxRuntimeError:
                self.has_raised, stride = stride == 1, stride // 2
                if self.has_raised:
                    return start.iterations + 1
                continue
            done = self._follow(severities, start.iterations, trained)
            self._rows.append(rows)
            self._states = [self._states[0], start, reached]
            if self.is_spoiled or done < stride:
                return start.iterations + done
        return start.iterations

    def _follow(self, severities: Host, first: int, trained: list[int]) -> int:
        """Notes the severities of some iterations. Gives how many of them ran before the end."""
        severities, carries = np.vstack([self._severities, severities]), self._loop.carries
        # A bad row of a stacked result stays bad.
        severities[:, carries:] = np.maximum.accumulate(severities[:, carries:])
        rises = severities[1:] > severities[:-1]
        spoiling = np.flatnonzero(rises[:, trained].any(axis=1))
        self.is_spoiled = len(spoiling) > 0
        done = int(spoiling[0]) + 1 if self.is_spoiled else len(rises)
        iterations, results = np.nonzero(rises[:done])
        np.maximum.at(self._rises, results, first + iterations)
        self._severities = severities[done]
        return done
