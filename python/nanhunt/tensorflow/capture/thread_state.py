"""What each thread is recording or watching, and the role of the ops that it runs now."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol

from nanhunt.step.guard import Guard
from nanhunt.tensorflow import internals
from nanhunt.tensorflow.core.graph_annotations import Differentiation
from nanhunt.tensorflow.core.op_context import Execution, OpRole
from nanhunt.tensorflow.core.traits import FirstRun, Traits
from nanhunt.tensorflow.internals import Function, Original, Tensor


class LoggedStep(Protocol):
    guard: Guard
    threads: set[int]


class Logger(Protocol):
    """What the hooks tell the `EagerLogger` of a step that is being recorded."""

    last_execution: Execution | None

    @property
    def step(self) -> LoggedStep: ...

    def op(self, kind: str, attrs: Any, inputs: Sequence[Tensor], run: Original) -> Any: ...

    def call(
        self, function: Function, inputs: Sequence[Tensor], native: Original, first: FirstRun
    ) -> Any: ...

    def replacement_for(self, function: Function, traits: Traits) -> Original | None: ...

    def constant(self, value: Any, tensor: Tensor, caller: FrameType) -> None: ...

    def fetched(self, tensor: Tensor) -> None: ...

    def all_reduced(
        self, values: Sequence[Any], results: Sequence[Any], terms: int | None
    ) -> None: ...

    def tape_begins(self) -> None: ...

    def differentiated(self, found: Differentiation) -> None: ...

    def raised(self, error: Exception) -> None: ...


class UpdateObserver(Protocol):
    """Looks for the learning rate among the eager ops of a hand-written update."""

    # While this is not None, `after_op` is called for every eager op.
    update: Any

    def after_op(self, kind: str, arguments: Sequence[Any], results: Any) -> None: ...


class StepObserver(Protocol):
    """What the hooks tell `watch` while its step runs."""

    @property
    def scalars(self) -> UpdateObserver: ...

    def before_write(self, inputs: Sequence[Tensor]) -> None: ...

    def after_op(self, kind: str, inputs: Sequence[Tensor], result: Any) -> None: ...

    def before_call(
        self, function: Function, traits: Traits, inputs: Sequence[Tensor]
    ) -> FirstRun: ...

    def after_call(self, traits: Traits, results: Sequence[Tensor]) -> None: ...

    def tape_begins(self) -> None: ...

    def fetched(self, tensor: Tensor) -> None: ...

    def differentiated(self, found: Differentiation) -> None: ...

    def has_all_elements(self) -> bool:
        """Whether this is a re-run that gets all dataset elements from the first run."""

    def run_once(self, kind: str, take: Callable[[], Any]) -> Any:
        """Makes a random draw, an iterator's read or a session's run. A re-run gets the saved
        result.
        """


class _Thread(threading.local):
    # Where eager ops are logged. None while nothing records, and during the recorder's own work.
    log: Logger | None = None
    role = OpRole()
    # The graph to which `role` applies, or None for eager ops. A nested graph inherits the role
    # of the node that calls it, and only when it runs, since other nodes may call it too.
    graph: Any = None
    # The watched step that is running.
    observer: StepObserver | None = None
    # Whether the thread is inside a `tf.py_function` or a dataset's generator.
    is_called_back = False
    # The replica that the thread runs, if there are several.
    replica: int | None = None


thread = _Thread()


def role_in(graph: internals.Graph | None) -> OpRole:
    return thread.role if thread.graph is graph else OpRole()


@contextmanager
def with_role(**changes: Any) -> Iterator[None]:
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
def internal_ops() -> Iterator[None]:
    """For nanhunt's own ops: they run eagerly, and are neither logged nor taped."""
    with unlogged(), internals.eagerly(), internals.tapes_stopped():
        yield
