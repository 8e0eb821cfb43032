"""Runs a program op by op, which unrolls its loops and follows its branches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, groupby, repeat

import numpy as np

from nanhunt.jax import kernels
from nanhunt.jax.arrays import Host
from nanhunt.jax.export import Export
from nanhunt.jax.program import Block, Cond, Fill, Op, Scan, Var, While, reads
from nanhunt.jax.recomputed import Recomputed
from nanhunt.jax.values import Rows, Value

# From this many ops on, a loop repays being compiled.
_LONG_LOOP_OPS = 5_000
# After this many ops, the rest of a `while_loop` is one opaque op.
_MAX_WHILE_OPS = 300_000

Iteration = tuple[int, ...]
Ahead = Mapping[Op, kernels.Computed]


class Runner:
    def __init__(
        self,
        export: Export,
        leaves: Mapping[Var, Callable[[], Host]],
        watched: set[Var],
        unfused: "Runner | None" = None,
    ) -> None:
        """Keeps the values of `watched`. Given an earlier run as `unfused`, it lets XLA fuse."""
        self.export = export
        self.notes: list[str] = []
        # The results that held NaN or Inf, with whether they held NaN.
        self.bad: dict[tuple[Var, Iteration], bool] = {}
        self._leaves = leaves
        self._watched = watched
        self._unfused = unfused
        self._known: dict[Var, Value | Rows] = {}
        self._seen: dict[Var, Value | Rows] = {}
        self._op_count = 0
        self._trips = 1
        self._last_reads: dict[Block, list[list[Var]]] = {}
        self._scans: dict[Scan, kernels.CompiledScan] = {}
        self._fused: dict[Op, kernels.Fused] = {}
        self._recomputed = Recomputed()

    def run(self, program: Block) -> None:
        self._recomputed.prepare(program)
        self._block(program, ())

    def value(self, var: Var) -> Value | None:
        """Of a watched variable or a leaf. None in a branch that was not taken."""
        if var in self._seen:
            return self._whole(self._seen[var])
        return self._read(var) if var in self._leaves or isinstance(var, Fill) else None

    def _get(self, var: Var) -> Value | Rows:
        known = self._known.get(var)
        if known is None:
            if isinstance(var, Fill):
                known = self.export.constant(var)
            else:
                data = self._leaves[var]() if var.jax_type is not None else np.zeros(0)
                known = self.export.leaf(var, data)
            self._known[var] = known
        return known

    def _whole(self, known: Value | Rows) -> Value:
        return self.export.join(known) if isinstance(known, Rows) else known

    def _read(self, var: Var) -> Value:
        return self._whole(self._get(var))

    def _set(self, variables: Sequence[Var], values: Sequence[Value | Rows]) -> None:
        for var, value in zip(variables, values, strict=True):
            self._known[var] = value
            if var in self._watched:
                # Of the passes of a loop, the first bad one counts, or else the last.
                earlier = self._seen.get(var)
                if not (isinstance(earlier, Value) and earlier.counted().bad):
                    self._seen[var] = value

    def _block(
        self, block: Block, iteration: Iteration, ahead: Ahead | None = None
    ) -> list[Value | Rows]:
        if block not in self._last_reads:
            self._prepare(block)
        ahead = ahead or {}
        for step, finished in zip(block.steps, self._last_reads[block], strict=True):
            if isinstance(step, Op):
                if step not in ahead and step in self._fused:
                    fused = self._fused[step]
                    ahead = fused.run([self._read(var).data for var in fused.inputs])
                self._op(step, iteration, ahead.get(step))
            elif isinstance(step, Scan):
                self._scan(step, iteration)
            elif isinstance(step, While):
                self._while(step, iteration)
            else:
                self._cond(step, iteration)
            for var in finished:
                del self._known[var]
        return [self._get(var) for var in block.results]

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
                    self._fused[ops[0]] = kernels.Fused(ops)

    def _op(self, op: Op, iteration: Iteration, computed: kernels.Computed | None) -> None:
        operands = [self._read(var) for var in op.inputs]
        self._op_count += 1
        if op.kind == "fetch":
            self.export.fetch(op.name, op.source, operands[0], iteration)
            return
        earlier = self._recomputed.find(op, operands)
        if earlier and None not in earlier:
            self._set(op.outputs, [value for value in earlier if value is not None])
            return
        computed = computed or kernels.run_alone(op, [operand.data for operand in operands])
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

    def _compare(self, op: Op, iteration: Iteration, results: Sequence[Value]) -> None:
        """Pins a result that is better fused than not, since a replay would not get it."""
        for var, result in zip(op.outputs, results, strict=True):
            counts = result.counts
            if counts is not None and counts.bad:
                self.bad[var, iteration] = counts.nan > 0
            if self._unfused is not None and (var, iteration) in self._unfused.bad:
                now, before = self.bad.get((var, iteration)), self._unfused.bad[var, iteration]
                if now is None or now < before:
                    self.export.pin(result)

    def _scan(self, scan: Scan, iteration: Iteration) -> None:
        (body,) = scan.blocks
        inputs = [self._get(var) for var in scan.inputs]
        carry, stacks = inputs[: scan.carries], inputs[scan.carries :]
        made: list[list[Value]] = [[] for _ in scan.outputs[scan.carries :]]
        trips, self._trips = self._trips, self._trips * max(scan.length, 1)
        order = range(scan.length)[:: -1 if scan.reverse else 1]
        for index, ahead in zip(order, self._passes(scan, inputs), strict=False):
            self._set(body.params, [*carry, *(stack.row(index) for stack in stacks)])
            results = self._block(body, (*iteration, index), ahead)
            carry = results[: scan.carries]
            for rows, result in zip(made, results[scan.carries :], strict=True):
                rows.append(self._whole(result))
        self._trips = trips
        stacked = [
            Rows(rows[:: order.step], scan, iteration)
            if rows
            else self.export.constant(Fill(var.jax_type, var.shape, 0))
            for rows, var in zip(made, scan.outputs[scan.carries :], strict=True)
        ]
        self._set(scan.outputs, [*carry, *stacked])

    def _passes(self, scan: Scan, inputs: Sequence[Value | Rows]) -> Iterator[Ahead | None]:
        steps = scan.blocks[0].steps
        is_long = self._trips * len(steps) >= _LONG_LOOP_OPS
        if not (is_long and scan.length > 1 and all(map(_is_plain, steps))):
            return repeat(None)
        if scan not in self._scans:
            self._scans[scan] = kernels.CompiledScan(scan)
        compiled = self._scans[scan]
        constants = [self._get(var).data for var in compiled.constants]
        return compiled.passes(constants, [value.data for value in inputs])

    def _while(self, loop: While, iteration: Iteration) -> None:
        test, body = loop.blocks
        carry = [self._get(var) for var in loop.inputs]
        limit = self._op_count + _MAX_WHILE_OPS
        for index in count():
            self._set(body.params, carry)
            if self._op_count > limit and loop.rest is not None:
                self.notes.append(f"A while loop was recorded op by op for {index} passes only.")
                rest = loop.rest
                inputs = [var for var in dict.fromkeys(rest.inputs) if not isinstance(var, Fill)]
                self._op(Op([rest], inputs, rest.outputs, "while_loop"), iteration, None)
                return
            verdict = self._whole(self._block(test, (*iteration, index))[0])
            self.export.fetch("while_loop", loop.source, verdict, (*iteration, index))
            if not verdict.data.any():
                break
            carry = self._block(body, (*iteration, index))
        self._set(loop.outputs, carry)

    def _cond(self, cond: Cond, iteration: Iteration) -> None:
        index = self._read(cond.inputs[0])
        self.export.fetch("cond", cond.source, index, iteration)
        branch = cond.blocks[min(max(int(index.data), 0), len(cond.blocks) - 1)]
        self._set(cond.outputs, self._block(branch, iteration))


def _is_plain(step: object) -> bool:
    return isinstance(step, Op) and step.kind != "fetch"
