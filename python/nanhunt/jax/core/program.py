"""A step as one program: every call inlined, and only loops and branches left nested."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nanhunt.jax import internals
from nanhunt.jax.core.arrays import trace_type
from nanhunt.jax.core.sources import Source
from nanhunt.trace.dtypes import DType


class Var:
    __slots__ = ("dtype", "jax_type", "shape")

    def __init__(self, jax_type: Any, shape: Sequence[int]) -> None:
        self.jax_type = jax_type
        self.dtype: DType | None = trace_type(jax_type)
        self.shape = tuple(map(int, shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_inexact(self) -> bool:
        return self.dtype is not None and self.dtype.is_inexact

    @property
    def original(self) -> Var:
        """The variable itself, or the constant that it is a broadcast or cast of."""
        return self


class Fill(Var):
    """An array with the same value in every element. Bodies hold it as a constant."""

    __slots__ = ("_repeats", "value")

    def __init__(
        self, jax_type: Any, shape: Sequence[int], value: Any, repeats: Fill | None = None
    ) -> None:
        super().__init__(jax_type, shape)
        self.value, self._repeats = value, repeats

    @property
    def original(self) -> Var:
        return self if self._repeats is None else self._repeats.original


@dataclass(eq=False)
class Eqn:
    """One JAX primitive.

    `kind` is `compute`, `fetch` (Python reads the inputs), or the role of the leaves that its
    results become in the trace, such as `random`.
    """

    name: str
    inputs: list[Var]
    outputs: list[Var]
    source: Source
    run: Callable[..., Sequence[Any]]
    params: Mapping[str, Any] = field(default_factory=dict)
    kind: str = "compute"
    # For an `io_callback`: the `CallbackResults` that `run` gives one by one.
    kept_results: Any = None

    @property
    def is_callback(self) -> bool:
        return self.name in internals.RAISING


@dataclass(eq=False)
class Op:
    """The equations of one call, or of its derivative."""

    eqns: list[Eqn]
    inputs: list[Var]
    outputs: list[Var]
    name: str
    phase: str = "forward"
    gradient: str | None = None
    # Whether it is the part of a derivative that JAX computes during the forward pass, such as the
    # cos(x) of sin(x).
    is_residual: bool = False
    forward: Op | None = None

    @property
    def source(self) -> Source:
        return self.eqns[0].source

    @property
    def kind(self) -> str:
        return self.eqns[0].kind

    @property
    def fills(self) -> list[float]:
        """The magnitudes of its constants."""
        return [abs(var.value) for eqn in self.eqns for var in eqn.inputs if isinstance(var, Fill)]

    def inputs_behind(self, output: Var) -> list[Var]:
        """The inputs that one output depends on. One op may handle many unrelated tensors."""
        if len(self.outputs) == 1:
            return self.inputs
        needed = {output}
        for eqn in reversed(self.eqns):
            if not needed.isdisjoint(eqn.outputs):
                needed.update(eqn.inputs)
        return [var for var in self.inputs if var in needed]


@dataclass(eq=False)
class Block:
    """Steps may also read the variables of the blocks around them."""

    params: list[Var] = field(default_factory=list)
    steps: list[Any] = field(default_factory=list)
    results: list[Var] = field(default_factory=list)


@dataclass(eq=False)
class Control:
    inputs: list[Var]
    outputs: list[Var]
    blocks: list[Block]
    source: Source

    def edges(self) -> Iterator[tuple[Var, Var]]:
        """Pairs (from, to) for each value that enters, repeats in or leaves the blocks."""
        raise NotImplementedError


@dataclass(eq=False)
class Loop(Control):
    """The carries come first among the inputs, outputs, and the body's params and results."""

    carries: int

    @property
    def body(self) -> Block:
        return self.blocks[-1]

    def index(self, iterations: Any) -> Any:
        """The loop index after that many iterations. A reversed scan counts down."""
        return iterations


@dataclass(eq=False)
class Scan(Loop):
    length: int
    reverse: bool

    def index(self, iterations: Any) -> Any:
        return self.length - 1 - iterations if self.reverse else iterations

    def edges(self) -> Iterator[tuple[Var, Var]]:
        (body,) = self.blocks
        yield from zip(self.inputs, body.params, strict=True)
        yield from zip(body.results[: self.carries], body.params, strict=False)
        yield from zip(body.results, self.outputs, strict=True)


@dataclass(eq=False)
class While(Loop):
    """The blocks are the test and the body. They share their params."""

    def edges(self) -> Iterator[tuple[Var, Var]]:
        body = self.blocks[1]
        yield from zip(self.inputs, body.params, strict=True)
        yield from zip(body.results, body.params, strict=True)
        yield from zip(body.params, self.outputs, strict=True)


@dataclass(eq=False)
class Cond(Control):
    """The one input is the number of the block to run."""

    def edges(self) -> Iterator[tuple[Var, Var]]:
        for branch in self.blocks:
            yield from zip(branch.results, self.outputs, strict=True)


def walk(block: Block) -> Iterator[Any]:
    """All steps in the order of the text, each loop or branch before those inside it."""
    for step in block.steps:
        yield step
        if isinstance(step, Control):
            for inner in step.blocks:
                yield from walk(inner)


def reads(step: Any) -> Iterator[Var]:
    """All that a step reads, also inside its blocks."""
    yield from step.inputs
    for block in step.blocks if isinstance(step, Control) else ():
        yield from block.results
        for inner in block.steps:
            yield from reads(inner)


def _any_step(step: Any) -> bool:
    return True


class DataFlow:
    """The producer and the readers of each variable, looking through loops and branches."""

    def __init__(self, block: Block) -> None:
        self.steps: list[Any] = []
        self.producer: dict[Var, Any] = {}
        self.controlling: set[Var] = set()
        self._readers: dict[Var, list[Any]] = defaultdict(list)
        self._receivers: dict[Var, list[Var]] = defaultdict(list)
        self._givers: dict[Var, list[Var]] = defaultdict(list)
        for step in walk(block):
            if isinstance(step, Control):
                self._add_control(step)
                continue
            self.steps.append(step)
            self.producer.update(dict.fromkeys(step.outputs, step))
            for var in step.inputs:
                self._readers[var].append(step)

    def _add_control(self, step: Control) -> None:
        self.controlling.update(step.inputs)
        self.controlling.update(var for block in step.blocks for var in block.results)
        for giver, receiver in step.edges():
            self._receivers[giver].append(receiver)
            self._givers[receiver].append(giver)

    def passed_to(self, var: Var) -> list[Var]:
        """The variable, and those that a loop or branch passes its value to."""
        return _closure(var, self._receivers)

    def passed_from(self, var: Var) -> list[Var]:
        """The variable, and those that a loop or branch may take its value from."""
        return _closure(var, self._givers)

    def readers(self, var: Var) -> list[Any]:
        return [step for alias in self.passed_to(var) for step in self._readers.get(alias, ())]

    def producers(self, var: Var) -> list[Any]:
        return [
            self.producer[origin] for origin in self.passed_from(var) if origin in self.producer
        ]

    def descendants(
        self, starts: Sequence[Var], through: Callable[[Any], bool] = _any_step
    ) -> set[Var]:
        """All that is computed from `starts` by the steps that pass the test."""
        found, waiting = set(starts), list(starts)
        while waiting:
            var = waiting.pop()
            steps = filter(through, self._readers.get(var, ()))
            fresh = {out for step in steps for out in step.outputs}.union(
                self._receivers.get(var, ())
            )
            waiting += fresh - found
            found |= fresh
        return found

    def ancestors(
        self, starts: Sequence[Var], through: Callable[[Any], bool] = _any_step
    ) -> set[Var]:
        """All that `starts` are computed from by the steps that pass the test."""
        found, waiting = set(starts), list(starts)
        while waiting:
            var = waiting.pop()
            fresh = set(self._givers.get(var, ()))
            if var in self.producer and through(self.producer[var]):
                fresh.update(self.producer[var].inputs)
            waiting += fresh - found
            found |= fresh
        return found


def _closure(var: Var, edges: Mapping[Var, list[Var]]) -> list[Var]:
    found = [var]
    for known in found:
        found += [other for other in edges.get(known, ()) if other not in found]
    return found


def kept_results_in(*blocks: Block) -> list[Any]:
    ops = (step for block in blocks for step in walk(block) if isinstance(step, Op))
    return [eqn.kept_results for op in ops for eqn in op.eqns if eqn.kept_results]
