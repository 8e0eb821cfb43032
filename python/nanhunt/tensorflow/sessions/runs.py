"""The hooks on a session's runs.

A run stays as the program made it, but for further fetches of its draws and elements. Fetching
the loss or a gradient too would change what Grappler may fuse, and so the training's last bits.
"""

import contextlib
import functools
import re
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nanhunt.catch.sandbox import replaying
from nanhunt.messages import warn_unchecked
from nanhunt.tensorflow import internals, observers, tensors
from nanhunt.tensorflow.datasets import SEARCH_SECONDS, Element, graph_feeds, last_stages
from nanhunt.tensorflow.internals import Operation, Tensor
from nanhunt.tensorflow.interpreter import Interpreter
from nanhunt.tensorflow.log import ArgumentsEvent, Tap
from nanhunt.tensorflow.notes import Output, output_of
from nanhunt.tensorflow.origin import Origin, thread, unlogged
from nanhunt.tensorflow.sessions.dataflow import Dataflow, Schedule
from nanhunt.tensorflow.sessions.plan import Plan
from nanhunt.tensorflow.sessions.variables import Mirror, mirrors
from nanhunt.tensorflow.traits import STATEFUL_DRAWS, FirstRun, Subgraph

Original = Callable[..., Any]

_OTHER_DRAWS = "The run raised before it gave its random draws, so the trace has other ones."
_FOUND_AGAIN = (
    "The run raised before it gave its iterator's element. The trace has the first element of the "
    "dataset that raises the same error."
)
_NOT_FOUND = "The run raised before it gave what it had read, and a search did not find that again."

_plans: weakref.WeakKeyDictionary[Any, dict[Any, "_Known"]] = weakref.WeakKeyDictionary()


class _Known:
    """What all runs with the same feeds and fetches share."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        shown = set(map(output_of, (*plan.feeds, *plan.fetches)))
        self.extra = [
            x for op in plan.taken.values() for x in op.outputs if output_of(x) not in shown
        ]
        self.for_check = Schedule(plan, plan.upstream(plan.unfetched), differentiates=False)

    @functools.cached_property
    def whole(self) -> Schedule:
        return Schedule(self.plan, self.plan.instructions, differentiates=True)


class SessionRun(Subgraph):
    """The session runs once. A later call puts the same results and variables in place."""

    def __init__(
        self,
        known: _Known,
        mirror: Mirror,
        arrays: list[Any],
        native: Callable[[list[Tensor]], Any],
    ) -> None:
        plan = self.plan = known.plan
        self.traits = plan.traits
        self._known, self._mirror = known, mirror
        self._native: Callable[[list[Tensor]], Any] | None = native
        # What the program gets.
        self.arrays: list[Any] = []
        self.error: Exception | None = None
        self.inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._kept: dict[Output, Tensor] = {}
        self._written: list[tuple[Tensor, Tensor | None]] = []
        if plan.is_observed:
            mirror.add(plan.variables, plan.names)
            self.inputs = [
                *map(_copy_of, arrays, plan.feeds),
                *map(mirror.handles.get, plan.variables),
            ]
            handles = dict(zip(plan.variables, self.inputs[len(arrays) :], strict=True))
            sources = {source.node for each in plan.differentiations for source in each.sources}
            keys = (tensors.variable_key(x) for op, x in handles.items() if op.name in sources)
            tensors.trained.update(filter(None, keys))

    def call_flat(self, *inputs: Tensor) -> Any:
        return observers.call_function(lambda *_: self._run(), self, *inputs)

    def run_unobserved(self) -> None:
        """To the hooks, what it writes is assigned from outside."""
        self._run(lambda handle, value: tf.raw_ops.AssignVariableOp(resource=handle, value=value))

    def interpret(
        self, interpreter: Interpreter, inputs: Sequence[Tensor], origin: Origin
    ) -> list[Tensor]:
        plan = self.plan
        named = [(plan.name_of(output_of(x)), y) for x, y in zip(plan.feeds, inputs, strict=False)]
        if self.error is not None:
            self._kept = self._recovered(self.error, inputs, interpreter.note)
        for output, tensor in self._kept.items():
            kind = plan.instructions[output.node].kind
            if kind not in STATEFUL_DRAWS and not plan.instructions[output.node].inputs:
                named.append((plan.name_of(output), tensor))
        interpreter.tap.sink(ArgumentsEvent(named, ()))
        wanted = [*map(output_of, plan.fetches), *plan.unfetched]
        results = self._flow(self._known.whole, interpreter, inputs, self._kept, wanted, origin)
        return [y if x is None else x for x, y in zip(results, self._outputs, strict=False)]

    def _flow(
        self,
        schedule: Schedule,
        interpreter: Interpreter,
        inputs: Sequence[Tensor],
        kept: Mapping[Output, Tensor],
        wanted: list[Output],
        origin: Origin,
    ) -> list[Tensor | None]:
        plan = self.plan
        fed = dict(zip(map(output_of, plan.feeds), inputs, strict=False))
        handles = dict(zip((op.name for op in plan.variables), inputs[len(fed) :], strict=True))
        known = fed | dict(kept)
        taken = {
            name: [known[output_of(tensor)] for tensor in op.outputs]
            for name, op in plan.taken.items()
            if all(output_of(tensor) in known for tensor in op.outputs)
        }
        return Dataflow(schedule, interpreter, handles, taken).run(fed, wanted, origin)

    def _recovered(
        self, error: Exception, inputs: Sequence[Tensor], note: Callable[[str], None]
    ) -> dict[Output, Tensor]:
        """A run that raises returns nothing, so its element is searched for by the same error."""
        plan = self.plan
        needed = plan.upstream(Output(name, 0) for name in plan.nodes_named_in(str(error)))
        lost = [op for name, op in plan.taken.items() if name in needed and op.outputs]
        iterators = [op for op in lost if op.type not in STATEFUL_DRAWS]
        if len(iterators) < len(lost):
            note(_OTHER_DRAWS)
        if not iterators:
            return {}
        schedule, outputs = (
            Schedule(plan, needed, False),
            list(map(output_of, iterators[0].outputs)),
        )
        for element in _elements_like(iterators[0]) if len(iterators) == 1 else ():
            kept = dict(zip(outputs, element, strict=True))
            try:
                self._flow(schedule, _quiet(), inputs, kept, [], Origin())
            except tf.errors.OpError as other:
                if _gist(other) in str(error):
                    note(_FOUND_AGAIN)
                    return kept
        note(_NOT_FOUND)
        raise error

    def _run(self, write: Callable[[Tensor, Tensor], Any] = tensors.write_variable) -> list[Tensor]:
        if (native := self._native) is not None:
            self._native = None
            try:
                arrays = native(self._known.extra)
            except tf.errors.OpError as error:
                arrays, self.error = None, error
            self.arrays = (arrays or [])[: len(self.plan.fetches)]
            with unlogged(), _guarded():
                self._take_stock(arrays)
        for handle, value in self._written:
            if value is not None:
                write(handle, value)
        if self.error is not None:
            raise self.error
        return self._outputs

    def _take_stock(self, arrays: list[Any] | None) -> None:
        plan, mirror = self.plan, self._mirror
        written = [op for op in plan.written if op in mirror.handles]
        self._written = list(
            zip(map(mirror.handles.get, written), mirror.read(written), strict=True)
        )
        if arrays is None or not plan.is_observed:
            return
        fetched = [*plan.fetches, *self._known.extra]
        copies = list(map(_copy_of, arrays, fetched))
        pairs = zip(map(output_of, fetched), copies, strict=True)
        self._kept = {output: copy for output, copy in pairs if output.node in plan.taken}
        # The check needs a loss in its place, even where none can be computed.
        self._outputs = copies[: len(plan.fetches)] + [tf.constant(False)] * len(plan.unfetched)
        if plan.unfetched:
            # The mirror still holds the variables from before the run.
            with contextlib.suppress(tf.errors.OpError):
                values = self._flow(
                    self._known.for_check,
                    _quiet(),
                    self.inputs,
                    self._kept,
                    plan.unfetched,
                    Origin(),
                )
                for place, value in enumerate(values, len(plan.fetches)):
                    self._outputs[place] = self._outputs[place] if value is None else value


class _Unheard(Tap):
    def __init__(self) -> None:
        super().__init__(lambda event: None)

    def accesses(self, inputs: Sequence[Tensor]) -> dict[int, Any]:
        return {}


def _quiet() -> Interpreter:
    return Interpreter(_Unheard(), lambda note: None, FirstRun(0, is_over=True))


def _gist(error: Any) -> str:
    """Without the names of nodes and source files that TensorFlow puts around it."""
    return re.sub(r"\{\{.*?\}\}|\[Op:.*", "", error.message).strip().partition("\n")[0].strip()


def _elements_like(op: Operation) -> Iterator[Element]:
    deadline = time.monotonic() + SEARCH_SECONDS
    for stage in last_stages(op.graph) if op.type.startswith("IteratorGetNext") else ():
        with contextlib.suppress(tf.errors.OpError):
            for element in () if stage.has_state else stage.read():
                pairs = zip(op.outputs, element, strict=False)
                fits = all(
                    x.dtype == y.dtype and x.shape.is_compatible_with(y.shape) for x, y in pairs
                )
                if not fits or len(element) != len(op.outputs) or time.monotonic() > deadline:
                    break
                yield element


def _copy_of(array: Any, like: Tensor) -> Tensor:
    """The program may fill its array again."""
    if like.dtype in (tf.resource, tf.variant):
        return tf.constant("")
    return tf.constant(np.array(array), like.dtype.base_dtype)


def replay(runs: Sequence[SessionRun], raises: bool) -> None:
    """Stands in for a step of Python that did nothing but these."""
    for run in runs:
        try:
            _call(run)
        except tf.errors.OpError:
            if raises and run is runs[-1]:
                raise


def _call(run: SessionRun) -> None:
    if run.plan.is_observed:
        run.call_flat(*run.inputs)
    else:
        run.run_unobserved()


@functools.cache
def _admit(reason: str) -> None:
    warn_unchecked(f"nanhunt cannot check a session's run: {reason}", "tensorflow")


@contextlib.contextmanager
def _guarded() -> Any:
    try:
        yield
    except Exception as problem:
        _admit(repr(problem))


def _begin(original: Original, session: Any, *args: Any) -> SessionRun | None:
    options, feeds, fetches, targets, metadata = args
    if replaying():
        raise RuntimeError("the step makes more runs of its session than it made the first time")

    def native(extra: list[Tensor]) -> Any:
        more = [*fetches, *map(internals.session_output, extra)]
        return original(session, options, feeds, more, targets, metadata)

    with unlogged(), _guarded():
        key = internals.session_names(feeds, fetches, targets)
        known = _plans.setdefault(session, {})
        if key not in known:
            elements = ([session.graph.as_graph_element(x) for x in names] for names in key)
            known[key] = _Known(Plan(session.graph, *elements))
        if known[key].plan.uses_iterators:
            fed = zip(key[0], feeds.values(), strict=True)
            graph_feeds.setdefault(session.graph, {}).update(
                () if known[key].plan.is_observed else fed
            )
        mirror = mirrors.setdefault(session, Mirror(session))
        return SessionRun(known[key], mirror, list(feeds.values()), native)
    return None


def session_run(original: Original, session: Any, *args: Any) -> Any:
    step = thread.step
    is_heard = step is not None or thread.log is not None or observers.listeners
    if (
        thread.is_called_back
        or not (is_heard or session in mirrors)
        or not internals.names.has(internals.SESSIONS)
    ):
        return original(session, *args)
    with internals.eagerly():
        begin = functools.partial(_begin, original, session, *args)
        run = begin() if step is None else step.take_once("Session", begin)
        if run is not None:
            _call(run)
            return run.arrays
    return original(session, *args)


def partial_run(original: Original, *args: Any) -> Any:
    if thread.step is not None or thread.log is not None:
        _admit("it is made with partial_run")
    return original(*args)


def make_callable(original: Original, session: Any, options: Any) -> Any:
    """The graph mode of `tf_keras` calls these. They become runs like any other."""
    native = original(session, options)
    if options.tensor_connection or options.feed_devices or options.fetch_devices:
        _admit("it connects tensors, or keeps them on a device")
        return native
    fetches, feeds = (list(options.fetch), list(options.target)), list(options.feed)
    settings = options.run_options if options.HasField("run_options") else None

    def run(*values: Any, run_metadata: Any = None) -> list[Any]:
        fed = dict(zip(feeds, values, strict=True))
        return session.run(fetches, fed, settings, run_metadata)[0]

    return run


HOOKS: dict[str, Original] = {
    "session_run": session_run,
    "session_partial_run": partial_run,
    "session_callable": make_callable,
}
