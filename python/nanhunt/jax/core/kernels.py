"""Runs equations with XLA's own kernels: one at a time, or many in one compiled function."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np
from jax import lax

from nanhunt.jax import internals
from nanhunt.jax.core import arrays, devices
from nanhunt.jax.core.arrays import Host
from nanhunt.jax.core.program import Block, Cond, Eqn, Fill, Loop, Op, Scan, Var, While, reads, walk
from nanhunt.trace.counts import Counts

# An op's results, and their counts.
OpResults = tuple[Sequence[Host], Sequence[Counts | None]]

_CHUNK_BYTES = 256 << 20
_ALWAYS_FITS_BYTES = 1 << 20


def _broadcast(x: Host, shape: Any, broadcast_dimensions: Any, **_: Any) -> Host:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(x: Host, new_sizes: Any, dimensions: Any, **_: Any) -> Host:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: Host, start_indices: Any, limit_indices: Any, strides: Any) -> Host:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# These only move data, so NumPy can do them and save a compilation each.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
}


def filled(fill: Fill) -> Host:
    with np.errstate(over="ignore"):
        return np.broadcast_to(np.asarray(fill.value).astype(fill.jax_type), fill.shape)


def _values(variables: Sequence[Var], known: Mapping[Var, Any]) -> list[Any]:
    return [filled(var) if isinstance(var, Fill) else known[var] for var in variables]


def _run(eqn: Eqn, known: Mapping[Var, Any], traced: bool) -> Sequence[Any]:
    operands = _values(eqn.inputs, known)
    if any(var.jax_type == jax.dtypes.float0 for var in eqn.outputs):
        return [np.zeros(var.shape, var.jax_type) for var in eqn.outputs]
    if not traced and eqn.kind == "compute" and eqn.name in _IN_NUMPY:
        return [np.asarray(_IN_NUMPY[eqn.name](*operands, **eqn.params))]
    for number, var in enumerate(eqn.inputs):
        if var.jax_type is None:
            operands[number] = lax.create_token()
        elif var.dtype is None and arrays.is_key_type(var.jax_type):
            operands[number] = internals.wrap_key(operands[number], var.jax_type)
    results = [
        jax.random.key_data(result) if arrays.is_key_type(var.jax_type) else result
        for result, var in zip(eqn.run(*operands), eqn.outputs, strict=True)
    ]
    return results if traced else [np.asarray(result) for result in results]


def run_equations(eqns: Iterable[Eqn], known: dict[Var, Any], traced: bool) -> dict[Var, Any]:
    for eqn in eqns:
        known.update(zip(eqn.outputs, _run(eqn, known, traced), strict=True))
    return known


def _evaluate(ops: Sequence[Op], known: dict[Var, Any], traced: bool) -> list[list[Any]]:
    run_equations((eqn for op in ops for eqn in op.eqns), known, traced)
    return [[known[var] for var in op.outputs] for op in ops]


def _trace_block(block: Block, known: dict[Var, Any]) -> list[Any]:
    for step in block.steps:
        if isinstance(step, Op):
            _evaluate([step], known, traced=True)
        else:
            known.update(zip(step.outputs, _trace_control(step, known), strict=True))
    return _values(block.results, known)


def _trace_control(step: Loop | Cond, known: dict[Var, Any]) -> list[Any]:
    inputs = _values(step.inputs, known)
    if isinstance(step, Cond):
        return lax.switch(inputs[0], [partial(_trace_block, x, dict(known)) for x in step.blocks])
    if not isinstance(step, Scan):
        test, body = partial(trace_test, step, known), partial(trace_iteration, step, known)
        return lax.while_loop(test, body, inputs)

    def one_iteration(carry: Any, rows: Any) -> Any:
        results = trace_iteration(step, known, [*carry, *rows])
        return results[: step.carries], results[step.carries :]

    carry, stacks = inputs[: step.carries], inputs[step.carries :]
    carry, stacks = lax.scan(one_iteration, carry, stacks, step.length, step.reverse)
    return [*carry, *stacks]


def trace_test(loop: Loop, known: dict[Var, Any], carry: Sequence[Any]) -> Any:
    if not isinstance(loop, While):
        return True
    given = dict(zip(loop.body.params, carry, strict=True))
    return _trace_block(loop.blocks[0], known | given)[0].any()


def trace_iteration(loop: Loop, known: dict[Var, Any], params: Sequence[Any]) -> list[Any]:
    known = known | dict(zip(loop.body.params, params, strict=True))
    # Under vmap the body of a `while_loop` reads the result of its test. Any other test is not
    # run again, since it may have an `io_callback`.
    if isinstance(loop, While) and loop.blocks[0].results[0].shape:
        _trace_block(loop.blocks[0], known)
    return _trace_block(loop.body, known)


def free_variables(loop: Loop) -> list[Var]:
    """What a loop reads from outside, beside its inputs."""
    steps = [step for block in loop.blocks for step in walk(block)]
    own = {var for step in steps for var in step.outputs}
    own.update(var for x in (loop, *steps) if isinstance(x, Loop) for var in x.body.params)
    read = dict.fromkeys(islice(reads(loop), len(loop.inputs), None))
    return [var for var in read if var not in own and not isinstance(var, Fill)]


def _counted(op: Op, results: Sequence[Host]) -> OpResults:
    pairs = zip(results, op.outputs, strict=True)
    return results, [arrays.count(result, var.dtype) for result, var in pairs]


def _fit_on_device(variables: Iterable[Var]) -> bool:
    nbytes = sum(var.size * var.dtype.itemsize for var in variables if var.dtype is not None)
    return nbytes < _ALWAYS_FITS_BYTES or devices.has_room(nbytes)


def run_alone(op: Op, operands: Sequence[Host]) -> OpResults:
    """Runs an op unfused and unsharded. If that does not fit the device, the CPU runs it."""
    fits = all(_fit_on_device((*eqn.inputs, *eqn.outputs)) for eqn in op.eqns)
    with nullcontext() if fits else jax.default_device(jax.local_devices(backend="cpu")[0]):
        (results,) = _evaluate([op], dict(zip(op.inputs, operands, strict=True)), traced=False)
    return _counted(op, results)


class FusedOps:
    """Consecutive ops in one compiled function, so that XLA may fuse them as it did in the step."""

    def __init__(self, ops: Sequence[Op]) -> None:
        made = {var for op in ops for var in op.outputs}
        read = dict.fromkeys(var for op in ops for var in op.inputs)
        self.inputs = [var for var in read if var not in made]
        self._ops = ops
        self._compiled = jax.jit(self._trace)

    def _trace(self, operands: Sequence[Any]) -> list[list[Any]]:
        return _evaluate(self._ops, dict(zip(self.inputs, operands, strict=True)), traced=True)

    def run(self, operands: Sequence[Host]) -> dict[Op, OpResults]:
        """Gives nothing if the device has no room for the results of all the ops at once."""
        if not _fit_on_device([*self.inputs, *(var for op in self._ops for var in op.outputs)]):
            return {}
        results = jax.tree.map(np.asarray, self._compiled(operands))
        return {op: _counted(op, own) for op, own in zip(self._ops, results, strict=True)}


class CompiledScan:
    """A loop with no loop or branch inside, compiled so that it also gives every op's results."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        (self._body,) = scan.blocks
        self.constants = free_variables(scan)
        self._compiled = jax.jit(self._trace, static_argnums=0)

    def _trace(self, length: int, constants: Any, carry: Any, rows: Any) -> Any:
        body, carries = self._body, self._scan.carries

        def one_iteration(carry: Any, row: Any) -> Any:
            variables, given = (*self.constants, *body.params), (*constants, *carry, *row)
            known = dict(zip(variables, given, strict=True))
            results = _evaluate(body.steps, known, traced=True)
            return _values(body.results[:carries], known), results

        return lax.scan(one_iteration, carry, rows, length)

    def iterations(
        self, constants: Sequence[Host], inputs: Sequence[Host]
    ) -> Iterator[dict[Op, OpResults]]:
        """The results of each iteration, in the order in which they run."""
        scan, ops = self._scan, self._body.steps
        carry = list(inputs[: scan.carries])
        stacks = [rows[::-1] if scan.reverse else rows for rows in inputs[scan.carries :]]
        iteration_bytes = sum(8 * var.size for op in ops for var in op.outputs)
        chunk = max(_CHUNK_BYTES // max(iteration_bytes, 1), 1)
        for start in range(0, scan.length, chunk):
            length = min(chunk, scan.length - start)
            rows = [stack[start : start + length] for stack in stacks]
            carry, results = self._compiled(length, constants, carry, rows)
            columns = [
                self._by_iteration(op, own, length) for op, own in zip(ops, results, strict=True)
            ]
            for _ in range(length):
                yield {op: next(column) for op, column in zip(ops, columns, strict=True)}

    @staticmethod
    def _by_iteration(op: Op, results: Sequence[Any], length: int) -> Iterator[OpResults]:
        stacks = [np.asarray(result) for result in results]
        pairs = zip(stacks, op.outputs, strict=True)
        counts = [arrays.count_each(stack, var.dtype) for stack, var in pairs]
        for position in range(length):
            yield [stack[position, ...] for stack in stacks], [own[position] for own in counts]
