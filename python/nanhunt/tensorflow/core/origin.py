"""Where an op comes from: its stack, scope and phase, and the op that it differentiates."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from nanhunt.tensorflow import internals
from nanhunt.trace.source import PACKAGE_FOLDER

if TYPE_CHECKING:
    from nanhunt.tensorflow.capture.eager import EagerLog
    from nanhunt.tensorflow.capture.observers import StepObserver
    from nanhunt.tensorflow.core.values import Call

_PLUMBING = tuple(
    part.replace("/", os.sep)
    for part in (
        *("tensorflow/python/eager/", "tensorflow/python/framework/", "tensorflow/python/util/"),
        *("tensorflow/python/autograph/", "tensorflow/python/ops/gen_", "weak_tensor_ops.py"),
        *("keras/src/utils/traceback_utils.py", "keras/src/ops/operation.py"),
        *("__autograph_generated_file", "/contextlib.py"),
    )
)


def is_plumbing(file: str) -> bool:
    return file.startswith(PACKAGE_FOLDER) or any(part in file for part in _PLUMBING)


class Line(NamedTuple):
    file: str
    number: int
    function: str


# Innermost first. An eager op has what a `StackTable` captured; a graph keeps only lines.
Stack = tuple[int, ...] | tuple[Line, ...]


@dataclass(eq=False, slots=True)
class Run:
    """One execution of an op, which is what a gradient op links to."""

    call: Call | None = None
    # Of a function, a branch or a loop: each pass through its graph.
    passes: list[Pass] | None = None
    is_loop: bool = False


@dataclass(eq=False, slots=True)
class Pass:
    iteration: tuple[int, ...]
    runs: dict[str, Run] = field(default_factory=dict)

    def run_of(self, name: str) -> Run:
        return self.runs.setdefault(name, Run())


class Role(NamedTuple):
    """An op's part in the step. In a graph that is being traced, links are names of nodes."""

    phase: str = "forward"
    gradient: str | None = None
    forward: Run | str | None = None
    # The enclosing function with a hand-written gradient, which is known by its first op.
    function: Run | str | None = None


class Origin(NamedTuple):
    role: Role = Role()
    stack: Stack = ()
    scope: str = ""
    iteration: tuple[int, ...] = ()
    replica: int | None = None


class _Thread(threading.local):
    # Where eager ops are logged. None while nothing records, and during the recorder's own work.
    log: EagerLog | None = None
    role = Role()
    # The graph to which `role` applies, or None for eager ops. A nested graph inherits the role
    # of the node that calls it, and only when it runs, since other nodes may call it too.
    graph: Any = None
    # The watched step that is running.
    step: StepObserver | None = None
    # Whether a graph has called the Python that is running.
    is_called_back = False
    # Which of several replicas the thread runs.
    replica: int | None = None


thread = _Thread()


def role_in(graph: internals.Graph | None) -> Role:
    return thread.role if thread.graph is graph else Role()


@contextmanager
def acting(**changes: Any) -> Iterator[None]:
    """Changes the role of the ops that the block runs or adds to the current graph."""
    before = thread.role, thread.graph
    graph = internals.current_graph()
    thread.role, thread.graph = role_in(graph)._replace(**changes), graph
    try:
        yield
    finally:
        thread.role, thread.graph = before


@contextmanager
def unlogged() -> Iterator[None]:
    log, thread.log = thread.log, None
    try:
        yield
    finally:
        thread.log = log


@contextmanager
def own_work() -> Iterator[None]:
    """The block's ops are eager, and neither a log nor a tape hears of them."""
    with unlogged(), internals.eagerly(), internals.untaped():
        yield
