"""The context of an op: its stack, scope and phase, and the op that it differentiates."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanhunt.trace.source import PACKAGE_FOLDER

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
    """Whether frames of this file are left out of stacks, as dispatch code that tells nothing."""
    return file.startswith(PACKAGE_FOLDER) or any(part in file for part in _INTERNAL_PATHS)


class SourceLine(NamedTuple):
    file: str
    number: int
    function: str


# Innermost frame first. An eager op has ids from a `StackTable`; a graph's op has source lines.
Stack = tuple[int, ...] | tuple[SourceLine, ...]


@dataclass(eq=False, slots=True)
class Execution:
    """One execution of an op. A gradient op links to the execution that it differentiates."""

    # The `RecordedOp` that the builder has made of it, if any.
    op: Any = None
    # For a call, a branch or a loop: each pass through its graph.
    passes: list[GraphPass] | None = None
    is_loop: bool = False


@dataclass(eq=False, slots=True)
class GraphPass:
    """One pass through a graph, with the executions of its nodes by name."""

    iteration: tuple[int, ...]
    executions: dict[str, Execution] = field(default_factory=dict)

    def execution_of(self, name: str) -> Execution:
        return self.executions.setdefault(name, Execution())


class OpRole(NamedTuple):
    """An op's part in the step. While a graph is traced, the links are node names."""

    phase: str = "forward"
    gradient: str | None = None
    forward: Execution | str | None = None
    # The enclosing `tf.custom_gradient` function, represented by its first op.
    function: Execution | str | None = None


class OpContext(NamedTuple):
    role: OpRole = OpRole()
    stack: Stack = ()
    scope: str = ""
    iteration: tuple[int, ...] = ()
    replica: int | None = None
