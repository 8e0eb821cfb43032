"""Runs a program op by op, which unrolls its loops and follows its branches."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count, groupby, repeat
from typing import NamedTuple

import numpy as np

from nanhunt.jax.capture import long_loops
from nanhunt.jax.capture.analysis.training_loops import TrainedCarries
from nanhunt.jax.capture.calls.value_errors import CallbackRaised
from nanhunt.jax.capture.export import Exporter
from nanhunt.jax.capture.recomputed import RecomputationCache
from nanhunt.jax.capture.values import StackedRows, Value
from nanhunt.jax.core import arrays, kernels
from nanhunt.jax.core.arrays import Host
from nanhunt.jax.core.program import (
    Block,
    Cond,
    Eqn,
    Fill,
    Loop,
    Op,
    Scan,
    Var,
    kept_results_in,
    reads,
)
from nanhunt.step.raises import RaiseSite
from nanhunt.trace.counts import Counts
from nanhunt.trace.graph import View

# From this many ops on, a loop repays being compiled.
_LONG_LOOP_OPS = 5_000
# Of a loop with more ops than these, only some iterations are recorded.
_MAX_TRAINING_OPS = 20_000
_MAX_WHILE_OPS = 300_000
_MAX_SCAN_OPS = 2_000_000

Iteration = tuple[int, ...]
Precomputed = Mapping[Op, kernels.OpResults]


@dataclass
class RunSpec:
    leaves: Mapping[Var, Callable[[], Host]]
    # The variables whose values are kept.
    watched: set[Var]
    training: Mapping[Loop, TrainedCarries]
    losses: Collection[Var]
    # The ancestors of the real step's bad results.
    suspects: Collection[Var]
    # The read whose value made Python raise.
    test: Eqn | None


class FailedTest(NamedTuple):
    """The op that read the tested values, and the exception unless Python raised it later."""

    op: int
    values: Sequence[Value]
    error: Exception | None


class _Stop(Exception):  # noqa: N818 (it is no error)
    """The rest of the program is not recorded."""


class Interpreter:
    def __init__(
        self, export: Exporter, spec: RunSpec, unfused: "Interpreter | None" = None
    ) -> None:
        """Given an earlier run as `unfused`, this one lets XLA fuse, and compares the two."""
        self.export = export
        self.notes: list[str] = []
        # The results that held NaN or Inf, with whether they held NaN.
        self.bad: dict[tuple[Var, Iteration], bool] = {}
        # Where the variables outside loops are in the trace.
        self.views: dict[Var, View] = {}
        self.failed_test: FailedTest | None = None
        self.has_raised = False
        # Whether a training loop made an update from a bad loss.
        self.has_updated_badly = self._has_bad_loss = False
        self._bodies = {loop.body: trained for loop, trained in spec.training.items()}
        # If the run ends with the iteration that spoiled a training: the loop, and the counts of
        # its carries in the compiled run.
        self.spoiled: tuple[Loop, dict[Var, Counts | None]] | None = None
        # {(training loop, position of an input): the leaf that a recorded iteration started from}
        self.starts: dict[tuple[Loop, int], Value] = {}
        self._spec, self._leaves, self._watched = spec, spec.leaves, spec.watched
        self._unfused = unfused
        self._known: dict[Var, Value | StackedRows] = {}
        self._seen: dict[Var, Value | StackedRows] = {}
        self._op_count = 0
        self._trips = 1
        self._last_reads: dict[Block, list[list[Var]]] = {}
        self._scans: dict[Scan, kernels.CompiledScan] = {}
        self._fused: dict[Op, kernels.FusedOps] = {}
        self._recomputed = RecomputationCache()
        self._compiled: dict[Loop, long_loops.CompiledLoop] = unfused._compiled if unfused else {}
        # For each running training loop, whether the current iteration spoils its state.
        self._spoils: list[bool] = []
        self._branches: list[tuple[Cond, Value]] = []

    def run(self, program: Block) -> None:
        self._recomputed.prepare(program)
        for results in kept_results_in(program):
            results.position = 0
        with suppress(_Stop):
            self._block(program, ())

    def value(self, var: Var) -> Value | None:
        """The value of a watched variable or a leaf. None in a branch that was not taken."""
        if var in self._seen:
            return self._whole(self._seen[var])
        return self._read(var) if var in self._leaves or isinstance(var, Fill) else None

    def _get(self, var: Var) -> Value | StackedRows:
        known = self._known.get(var)
        if known is None:
            if isinstance(var, Fill):
                known = self.export.constant(var)
            else:
                data = self._leaves[var]() if var.jax_type is not None else np.zeros(0)
                known = self.export.leaf(var, data)
            self._known[var] = known
        return known

    def _whole(self, known: Value | StackedRows) -> Value:
        return self.export.join(known) if isinstance(known, StackedRows) else known

    def _read(self, var: Var) -> Value:
        return self._whole(self._get(var))

    def _set(self, variables: Sequence[Var], values: Sequence[Value | StackedRows]) -> None:
        for var, value in zip(variables, values, strict=True):
            self._known[var] = value
            if self._spoils and var in self._spec.losses:
                self._has_bad_loss |= self._whole(value).counted().bad
            if var in self._watched:
                # In a loop the first bad value counts, or else the last.
                earlier = self._seen.get(var)
                if not (isinstance(earlier, Value) and earlier.counted().bad):
                    self._seen[var] = value

    def _block(
        self, block: Block, iteration: Iteration, precomputed: Precomputed | None = None
    ) -> list[Value | StackedRows]:
        if block not in self._last_reads:
            self._prepare(block)
        precomputed = precomputed or {}
        for step, finished in zip(block.steps, self._last_reads[block], strict=True):
            if isinstance(step, Op):
                if step not in precomputed and step in self._fused:
                    fused = self._fused[step]
                    precomputed = fused.run([self._read(var).data for var in fused.inputs])
                self._op(step, iteration, precomputed.get(step))
            elif isinstance(step, Loop):
                self._loop(step, iteration)
            else:
                self._cond(step, iteration)
            for var in () if iteration else step.outputs:
                if isinstance(value := self._known.get(var), Value) and value.view is not None:
                    self.views[var] = value.view
            for var in finished:
                del self._known[var]
        if self._has_bad_loss and block in self._bodies:
            self._note_update(block)
        return [self._get(var) for var in block.results]

    def _note_update(self, body: Block) -> None:
        """After a bad loss, sees whether the parameters changed.

        The update may be skipped at any depth of nested loops, or under vmap for one member.
        """
        parameters = (at for at, role in self._bodies[body].items() if role == "parameter")
        pairs = ((self._get(body.params[at]), self._get(body.results[at])) for at in parameters)
        self._has_bad_loss = any((old.data != new.data).all() for old, new in pairs)
        if len(self._spoils) == 1:
            self.has_updated_badly |= self._has_bad_loss
            self._has_bad_loss = False

    def _prepare(self, block: Block) -> None:
        last = {var: at for at, step in enumerate(block.steps) for var in step.outputs}
        for at, step in enumerate(block.steps):
            last.update((var, at) for var in reads(step) if var in last)
        finished: list[list[Var]] = [[] for _ in block.steps]
        for var in last.keys() - set(block.results):
            finished[last[var]].append(var)
        self._last_reads[block] = finished
        if self._unfused is not None:
            for fusable, steps in groupby(block.steps, _is_plain):
                if fusable:
                    ops = list(steps)
                    self._fused[ops[0]] = kernels.FusedOps(ops)

    def _op(self, op: Op, iteration: Iteration, computed: kernels.OpResults | None) -> None:
        operands = [self._read(var) for var in op.inputs]
        self._op_count += 1
        if op.kind == "fetch":
            number = self.export.fetch(op.name, op.source, operands, iteration)
            if op.eqns[0] is self._spec.test and number is not None:
                self.failed_test = FailedTest(number, operands, None)
            return
        earlier = self._recomputed.find(op, operands)
        if earlier and None not in earlier:
            self._set(op.outputs, [value for value in earlier if value is not None])
            return
        try:
            computed = computed or kernels.run_alone(op, [operand.data for operand in operands])
        except CallbackRaised as raised:
            self.has_raised = True
            self.failed_test = self._find_failed_test(op, operands, raised.error, iteration)
            raise _Stop from None
        if not op.outputs:
            return
        if op.kind != "compute":
            pairs = zip(op.outputs, computed[0], strict=True)
            self._set(op.outputs, [self.export.leaf(var, data, op.kind) for var, data in pairs])
            return
        results = self.export.op(op, operands, computed, iteration)
        self._compare(op, iteration, results)
        if earlier:
            results = [first or again for first, again in zip(earlier, results, strict=True)]
        self._recomputed.add(op, operands, results)
        self._set(op.outputs, results)

    def _find_failed_test(
        self, op: Op, operands: list[Value], error: Exception, iteration: Iteration
    ) -> FailedTest | None:
        """What a callback that raised has tested: its operands, or if it always raises, the index
        of the `cond` around it.
        """
        name, source = op.name, op.source
        flags = [x for x in operands if x.data.dtype == bool and not x.data.shape]
        if op.eqns[-1].name == "check":
            tested = [flag for flag in flags if flag.data][:1]
        elif not RaiseSite(error).is_statement:
            return None
        elif self._branches and RaiseSite(error).is_unconditional:
            cond, index = self._branches[-1]
            name, source, tested = "cond", cond.source, [index]
        else:
            tested = [x for x in operands if x.counted().bad][:1] or flags[:1] or operands
        number = self.export.fetch(name, source, tested, iteration)
        return None if number is None else FailedTest(number, tested, error)

    def _compare(self, op: Op, iteration: Iteration, results: Sequence[Value]) -> None:
        """Pins a result that is bad only when unfused, since a replay would get the bad one."""
        for var, result in zip(op.outputs, results, strict=True):
            counts = result.counts
            if counts is not None and counts.bad:
                self.bad[var, iteration] = counts.nan > 0
            if self._unfused is not None and (var, iteration) in self._unfused.bad:
                now, before = self.bad.get((var, iteration)), self._unfused.bad[var, iteration]
                if now is None or now < before:
                    self.export.pin(result)

    def _loop(self, loop: Loop, iteration: Iteration) -> None:
        inputs = [self._get(var) for var in loop.inputs]
        trained = self._spec.training.get(loop)
        limit = _MAX_SCAN_OPS if isinstance(loop, Scan) else _MAX_WHILE_OPS
        limit = _MAX_TRAINING_OPS if trained else limit
        is_long = isinstance(loop, Scan) and loop.length * long_loops.op_count(loop.body) > limit
        if is_long or (self._suspects(loop) and not self._spoils):
            prerun = self._prerun(loop, inputs, 0)
            if is_long or prerun.is_spoiled:
                return self._run_chosen_iterations(loop, inputs, prerun, iteration)
        self._spoils += [False] * bool(trained)
        if isinstance(loop, Scan):
            self._scan(loop, inputs, iteration)
            rest = None
        else:
            rest = self._while(loop, inputs, iteration, self._op_count + limit)
        del self._spoils[len(self._spoils) - bool(trained) :]
        if rest is not None:
            self._run_chosen_iterations(
                loop, rest[1], self._prerun(loop, rest[1], rest[0]), iteration
            )
        return None

    def _suspects(self, loop: Loop) -> list[int]:
        """The trained carries that lead to a bad result of the real step."""
        trained = self._spec.training.get(loop, {}) if all(self._spoils) else {}
        return [at for at in trained if loop.body.params[at] in self._spec.suspects]

    def _prerun(
        self, loop: Loop, inputs: Sequence[Value | StackedRows], first: int
    ) -> long_loops.LoopPrerun:
        if loop not in self._compiled:
            self._compiled[loop] = long_loops.CompiledLoop(loop)
        compiled = self._compiled[loop]
        constants = [self._get(var).data for var in compiled.constants]
        data = [value.data for value in inputs]
        return long_loops.LoopPrerun(compiled, constants, data, first, self._suspects(loop))

    def _run_chosen_iterations(
        self,
        loop: Loop,
        inputs: Sequence[Value | StackedRows],
        prerun: long_loops.LoopPrerun,
        at: Iteration,
    ) -> None:
        """Runs the iterations that the prerun chose, each from the compiled loop's carry."""
        carry = [self._whole(value) for value in inputs[: loop.carries]]
        stacks, is_training = inputs[loop.carries :], loop in self._spec.training
        done, bad_rows = prerun.first, dict[int, Value]()
        if (note := prerun.note(is_training)) not in self.notes:
            self.notes.append(note)
        for iterations in prerun.recorded():
            if iterations > done:
                carry = self._carry_after(
                    loop, prerun, iterations, [*carry, *stacks], at, is_training
                )
            index, done = loop.index(iterations), iterations + 1
            rows = [self._row(loop, place, x, index) for place, x in enumerate(stacks, len(carry))]
            self._set(loop.body.params, [*carry, *rows])
            self._spoils += [prerun.is_spoiled and done == prerun.end] * is_training
            results = [self._block(block, (*at, index)) for block in loop.blocks][-1]
            del self._spoils[len(self._spoils) - is_training :]
            made = [self._whole(result) for result in results]
            carry = made[: loop.carries]
            bad_rows |= {place: row for place, row in enumerate(made) if row.counted().bad}
        if prerun.is_spoiled:
            real = zip(loop.outputs, prerun.carry_after(done), strict=False)
            self.spoiled = loop, {var: arrays.count(data, var.dtype) for var, data in real}
            self._seen.update(zip(loop.outputs, carry, strict=False))
        if prerun.is_spoiled or prerun.has_raised:
            raise _Stop
        if prerun.end > done:
            carry = self._carry_after(loop, prerun, prerun.end, [*carry, *stacks], at, False)
        prerun.finish()
        for place, data in enumerate(prerun.stacked(), loop.carries):
            operands = [bad_rows[place]] if place in bad_rows else carry[: loop.carries]
            carry.append(
                self.export.skipped_iterations(loop, operands, loop.outputs[place], data, at)
            )
        self._set(loop.outputs, carry)

    def _carry_after(
        self,
        loop: Loop,
        prerun: long_loops.LoopPrerun,
        iterations: int,
        inputs: Sequence[Value | StackedRows],
        iteration: Iteration,
        starts_anew: bool,
    ) -> list[Value]:
        """The carry after skipped iterations. A bad value stays linked to its source, for blame.

        With `starts_anew`, the finite values become leaves.
        """
        carry = []
        for at, data in enumerate(prerun.carry_after(iterations)):
            var, old = loop.outputs[at], self._whole(inputs[at])
            is_bad = (arrays.count(data, var.dtype) or arrays.FINITE).bad
            if starts_anew and not is_bad:
                old = self.starts[loop, at] = self.export.leaf(var, data)
            elif old.data.tobytes() != data.tobytes():
                others = chain(inputs, map(self._get, self._compiled[loop].constants))
                operands = [old] if is_bad and old.counted().bad else list(map(self._whole, others))
                old = self.export.skipped_iterations(loop, operands, var, data, iteration)
            carry.append(old)
        return carry

    def _row(self, loop: Loop, at: int, stack: Value | StackedRows, index: int) -> Value:
        """One row of a scanned input. In a training loop it is the batch, and becomes a leaf."""
        row = stack.row(index)
        is_given = loop.inputs[at] in self._leaves or stack in self.starts.values()
        if is_given and loop in self._spec.training:
            row = self.starts[loop, at] = self.export.leaf(loop.body.params[at], row.data)
        return row

    def _scan(
        self, scan: Scan, inputs: Sequence[Value | StackedRows], iteration: Iteration
    ) -> None:
        body = scan.body
        carry, stacks = inputs[: scan.carries], inputs[scan.carries :]
        made: list[list[Value]] = [[] for _ in scan.outputs[scan.carries :]]
        trips, self._trips = self._trips, self._trips * max(scan.length, 1)
        order = range(scan.length)[:: -1 if scan.reverse else 1]
        for index, precomputed in zip(
            order, self._precomputed_iterations(scan, inputs), strict=False
        ):
            self._set(body.params, [*carry, *(stack.row(index) for stack in stacks)])
            results = self._block(body, (*iteration, index), precomputed)
            carry = results[: scan.carries]
            for rows, result in zip(made, results[scan.carries :], strict=True):
                rows.append(self._whole(result))
        self._trips = trips
        stacked = [
            StackedRows(rows[:: order.step], scan, iteration)
            if rows
            else self.export.constant(Fill(var.jax_type, var.shape, 0))
            for rows, var in zip(made, scan.outputs[scan.carries :], strict=True)
        ]
        self._set(scan.outputs, [*carry, *stacked])

    def _precomputed_iterations(
        self, scan: Scan, inputs: Sequence[Value | StackedRows]
    ) -> Iterator[Precomputed | None]:
        steps = scan.blocks[0].steps
        is_long = self._trips * len(steps) >= _LONG_LOOP_OPS
        if not (is_long and scan.length > 1 and all(map(_is_plain, steps))):
            return repeat(None)
        if scan not in self._scans:
            self._scans[scan] = kernels.CompiledScan(scan)
        compiled = self._scans[scan]
        constants = [self._get(var).data for var in compiled.constants]
        return compiled.iterations(constants, [value.data for value in inputs])

    def _while(
        self, loop: Loop, carry: Sequence[Value | StackedRows], iteration: Iteration, limit: int
    ) -> tuple[int, Sequence[Value | StackedRows]] | None:
        """Gives None, or at the limit on ops, the number of iterations so far and the carry."""
        test, body = loop.blocks
        for index in count():
            self._set(body.params, carry)
            if self._op_count > limit:
                return index, carry
            goes_on = self._whole(self._block(test, (*iteration, index))[0])
            self.export.fetch("while_loop", loop.source, [goes_on], (*iteration, index))
            if not goes_on.data.any():
                break
            carry = self._block(body, (*iteration, index))
        self._set(loop.outputs, carry)
        return None

    def _cond(self, cond: Cond, iteration: Iteration) -> None:
        index = self._read(cond.inputs[0])
        self.export.fetch("cond", cond.source, [index], iteration)
        branch = cond.blocks[min(max(int(index.data), 0), len(cond.blocks) - 1)]
        self._branches.append((cond, index))
        self._set(cond.outputs, self._block(branch, iteration))
        self._branches.pop()


def _is_plain(step: object) -> bool:
    eqns = step.eqns if isinstance(step, Op) else ()
    return bool(eqns) and not any(eqn.kind == "fetch" or eqn.is_callback for eqn in eqns)
