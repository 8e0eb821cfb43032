"""Where an op comes from: its stack, scope and phase, and the op that it differentiates."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from nanhunt.trace.source import PACKAGE_FOLDER

if TYPE_CHECKING:
    from nanhunt.tensorflow.core.values import RecordedOp

_INTERNAL_PATHS = tuple(
    part.replace("/", os.sep)
    for part in (
        *("tensorflow/python/eager/", "tensorflow/python/framework/", "tensorflow/python/util/"),
        *("tensorflow/python/autograph/", "tensorflow/python/ops/gen_", "weak_tensor_ops.py"),
        *("keras/src/utils/traceback_utils.py", "keras/src/ops/operation.py"),
        *("__autograph_generated_file", "/contextlib.py"),
    )
)


def is_internal_file(file: str) -> bool:
    return file.startswith(PACKAGE_FOLDER) or any(part in file for part in _INTERNAL_PATHS)


class SourceLine(NamedTuple):
    file: str
    number: int
    function: str


# Innermost first. An eager op has what a `StackTable` captured; a graph keeps only lines.
Stack = tuple[int, ...] | tuple[SourceLine, ...]


@dataclass(eq=False, slots=True)
class Execution:
    """One execution of an op, which is what a gradient op links to."""

    op: RecordedOp | None = None
    # Of a function, a branch or a loop: each pass through its graph.
    passes: list[GraphPass] | None = None
    is_loop: bool = False


@dataclass(eq=False, slots=True)
class GraphPass:
    iteration: tuple[int, ...]
    executions: dict[str, Execution] = field(default_factory=dict)

    def execution_of(self, name: str) -> Execution:
        return self.executions.setdefault(name, Execution())


class OpRole(NamedTuple):
    """An op's part in the step. In a graph that is being traced, links are names of nodes."""

    phase: str = "forward"
    gradient: str | None = None
    forward: Execution | str | None = None
    # The enclosing function with a hand-written gradient, which is known by its first op.
    function: Execution | str | None = None


class OpContext(NamedTuple):
    role: OpRole = OpRole()
    stack: Stack = ()
    scope: str = ""
    iteration: tuple[int, ...] = ()
    replica: int | None = None
