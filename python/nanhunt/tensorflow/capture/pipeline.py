"""Follows a batch that holds NaN or Inf back into the map functions of its tf.data pipeline.

Nothing watches a pipeline while it runs. After a failure, its source is read again in search of
the elements that give the batch's bad rows, and the map functions are interpreted on those.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.builder import Builder, leaf_of
from nanhunt.tensorflow.capture.datasets import (
    SEARCH_SECONDS,
    Element,
    Map,
    Stage,
    has_effects,
    live_stages,
)
from nanhunt.tensorflow.capture.interpreter import Interpreter
from nanhunt.tensorflow.capture.outcome import Outcome, StepInput
from nanhunt.tensorflow.capture.program import programs
from nanhunt.tensorflow.capture.raising_op import RaisingOp
from nanhunt.tensorflow.capture.recorded_step import RecordedStep
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.errors import is_same_error, raised_for_value
from nanhunt.tensorflow.core.events import OpEvent, VariableTracker
from nanhunt.tensorflow.core.op_context import Execution, OpContext, OpRole
from nanhunt.tensorflow.core.traits import FirstRun, traits_of
from nanhunt.tensorflow.core.values import Value
from nanhunt.tensorflow.internals import Function, Tensor
from nanhunt.trace.source import is_user_file

_MAX_ROWS = 64
# If the batch's own bad rows cannot be found, as with a random map function, try this many other
# elements that give NaN or Inf.
_MAX_SUBSTITUTES = 8
# Stages that only select and reorder elements.
_PASSING = frozenset(
    {
        *("Shuffle", "Repeat", "Prefetch", "Cache", "Take", "Skip", "Shard", "Options", "Filter"),
        *("AssertCardinality", "ShuffleAndRepeat", "Finalize", "Name", "TakeWhile", "IgnoreErrors"),
    }
)
_RAISING_ELEMENTS = (
    "The trace has the first elements of the dataset's source for which a map function raises this "
    "error. Their rows are those of an unshuffled batch."
)
_INPUT = OpContext(OpRole("input"))
_logger = logging.getLogger("nanhunt")

Apply = Callable[[Map, Element], Element]


@dataclass
class _Pipeline:
    """A source, the map functions on its elements, a batching, and the map functions on batches."""

    source: Stage
    before: list[Map]
    batch_size: int | None
    after: list[Map]

    @property
    def maps(self) -> list[Map]:
        return self.before + self.after

    @property
    def is_random(self) -> bool:
        return any(traits_of(function).has_draws for function, _ in self.maps)

    @property
    def has_state(self) -> bool:
        return self.source.has_state or any(has_effects(function) for function, _ in self.maps)

    def groups(self, deadline: float) -> Iterator[list[Element]]:
        group: list[Element] = []
        for element in self.source.read():
            group.append(element)
            if len(group) == (self.batch_size or 1):
                yield group
                group = []
            if time.monotonic() > deadline:
                return
        if group:
            yield group

    def run(
        self, group: Sequence[Element], apply: Apply, run_op: Callable[..., Any], rows: Any
    ) -> Element:
        """Makes a batch. `apply` runs the maps on `rows` and the batch; the rest is native."""
        mapped = []
        for row, element in enumerate(group):
            for stage in self.before:
                element = (apply if row in rows else _natively)(stage, element)
            mapped.append(element)
        batch = mapped[0]
        if self.batch_size is not None:
            batch = [_stack(parts, run_op) for parts in zip(*mapped, strict=True)]
        for stage in self.after:
            batch = apply(stage, batch)
        return batch


def _natively(stage: Map, element: Element) -> Element:
    return list(internals.call(stage[0], *element, *stage[1]))


def _stack(parts: Sequence[Tensor], run_op: Callable[..., Any]) -> Tensor:
    attrs = ("N", len(parts), "T", internals.type_number(parts[0]), "axis", 0)
    return run_op("Pack", list(parts), attrs, 1)[0]


def _pipelines_of(stage: Stage) -> Iterator[_Pipeline]:
    maps: list[Map] = []
    after: list[Map] = []
    size = None
    while len(stage.inputs) == 1:
        if stage.name in ("Map", "ParallelMap"):
            maps.insert(0, (stage.function, stage.captures()))
        elif stage.name in ("Batch", "ParallelBatch") and size is None:
            size, after, maps = stage.batch_size(), maps, []
        elif stage.name not in _PASSING:
            break
        (stage,) = stage.inputs
    if any(_is_users(function) for function, _ in maps + after):
        yield _Pipeline(stage, maps, size, after)
    for branch in stage.inputs if stage.name == "Zip" else ():
        for inner in _pipelines_of(branch):
            # This finds a match only if the maps after the zip leave this component unchanged.
            yield _Pipeline(inner.source, inner.before, inner.batch_size or size, inner.after)


def _is_users(function: Function) -> bool:
    """Whether the user wrote the map function. Keras has its own, which only pick rows."""
    program = programs.of(function)
    for instruction in program.instructions:
        for line in program.stack(instruction.name):
            if "structured_function" in line.file:
                break
            if is_user_file(line.file) or "layers" in line.file:
                return True
    return False


def _live_pipelines() -> Iterator[tuple[_Pipeline, bool]]:
    """The pipelines with a map function, each with whether the program is reading it."""
    seen = set()
    for stage, is_read in live_stages():
        try:
            pipelines = list(_pipelines_of(stage))
        except Exception:
            _logger.debug("cannot follow a pipeline", exc_info=True)
            continue
        for pipeline in pipelines:
            key = (pipeline.source, pipeline.batch_size, *(id(each) for each, _ in pipeline.maps))
            if key not in seen:
                seen.add(key)
                yield pipeline, is_read


def _bad_rows(array: NDArray[Any]) -> list[int]:
    finite = np.isfinite(array.astype(np.complex128 if array.dtype.kind == "c" else np.float64))
    return np.flatnonzero(~finite.reshape(len(array), -1).all(1)).tolist()


def _are_alike(first: NDArray[Any], second: NDArray[Any]) -> bool:
    first, second = (each.astype(np.complex128) for each in (first, second))
    return bool(np.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True))


class _Candidate(NamedTuple):
    # A source element for each row of the batch.
    group: list[Element]
    # Which of the pipeline's tensors is the one that was searched for.
    component: int
    is_exact: bool


class _Search:
    """Searches a pipeline for one tensor of the batch. An unbatched tensor counts as one row."""

    def __init__(self, pipeline: _Pipeline, batch: Value, deadline: float) -> None:
        self.pipeline = pipeline
        self._batch = batch
        self._deadline = deadline
        assert batch.buffer.contents is not None
        self._wanted = self._as_rows(batch.buffer.contents.reshape(batch.shape))
        self.rows = _bad_rows(self._wanted)[:_MAX_ROWS]

    def _as_rows(self, array: NDArray[Any]) -> NDArray[Any]:
        return array if self.pipeline.batch_size is not None and array.ndim else array[None]

    def candidates(self) -> Iterator[_Candidate]:
        """The elements that give the batch's bad rows, or else others that fail there."""
        found: dict[int, Element] = {}
        substitutes: list[_Candidate] = []
        for group, component, made in self._bad_groups():
            found.update(self._matches(group, made, set(self.rows) - found.keys()))
            if found.keys() >= set(self.rows):
                yield _Candidate(self._arranged(group, found), component, is_exact=True)
                return
            if len(substitutes) < _MAX_SUBSTITUTES:
                bad_elements = dict.fromkeys(self.rows, group[_bad_rows(made)[0]])
                substitutes.append(
                    _Candidate(self._arranged(group, bad_elements), component, False)
                )
            elif self.pipeline.is_random:
                break
        yield from substitutes

    def _matches(
        self, group: list[Element], made: NDArray[Any], rows: set[int]
    ) -> Iterator[tuple[int, Element]]:
        if made.shape == self._wanted.shape and _are_alike(made, self._wanted):
            yield from enumerate(group)
            return
        for position in _bad_rows(made):
            alike = (row for row in rows if _are_alike(made[position], self._wanted[row]))
            yield from ((row, group[position]) for row in alike)

    def _arranged(self, group: list[Element], placed: dict[int, Element]) -> list[Element]:
        return [placed.get(row, group[row % len(group)]) for row in range(len(self._wanted))]

    def _bad_groups(self) -> Iterator[tuple[list[Element], int, NDArray[Any]]]:
        for group in self.pipeline.groups(self._deadline):
            batch = self.pipeline.run(group, _natively, internals.run_op, ())
            fitting = {place: tensor for place, tensor in enumerate(batch) if self._fits(tensor)}
            if not fitting:
                return
            for component, tensor in fitting.items():
                if tensors.is_bad(tensor):
                    yield group, component, self._as_rows(tensors.array_of(tensor))

    def _fits(self, tensor: Tensor) -> bool:
        kind, skipped = tensors.type_of(tensor), int(self.pipeline.batch_size is not None)
        if kind is None or kind.dtype is not self._batch.buffer.dtype:
            return False
        return (
            len(kind.shape) == len(self._batch.shape)
            and kind.shape[skipped:] == self._batch.shape[skipped:]
        )


def trace_bad_batch(outcome: Outcome, step: RecordedStep) -> None:
    """Puts the map functions' ops in front of the step, if they made the batch's NaN or Inf."""
    bad = [each for each in outcome.inputs if each.role == "batch" and each.value.is_bad]
    deadline = time.monotonic() + SEARCH_SECONDS
    pipelines = list(_live_pipelines()) if bad and internals.names.has(internals.PIPELINES) else []
    if not step.failure_ends_training and any(each.has_state for each, _ in pipelines):
        pipelines = [entry for entry in pipelines if not entry[0].has_state]
        step.note(
            "A tf.data pipeline was not searched for the birth of the batch's NaN or Inf: running "
            "it again would change what the training gets next."
        )
    for entry in bad:
        for pipeline, is_read in pipelines:
            try:
                if _trace_into_pipeline(
                    entry, _Search(pipeline, entry.value, deadline), is_read, outcome, step
                ):
                    break
            except Exception:
                _logger.debug("cannot search a pipeline", exc_info=True)
        else:
            if time.monotonic() > deadline:
                step.note(
                    f"A search of {SEARCH_SECONDS:g} s did not find the bad rows of {entry.name} "
                    "in the tf.data pipeline, so they may have been born in a map function."
                )


def trace_raising_element(outcome: Outcome, step: RecordedStep) -> None:
    """If an iterator raised, replaces it in the trace with the map function's op that raised."""
    is_unexplained = outcome.raised is None or outcome.raised.name.startswith("Iterator")
    if not (
        is_unexplained and raised_for_value(step.error) and "IteratorGetNext" in str(step.error)
    ):
        return
    deadline = time.monotonic() + SEARCH_SECONDS
    for pipeline, _ in _live_pipelines() if internals.names.has(internals.PIPELINES) else ():
        if pipeline.source.has_state or (pipeline.has_state and not step.failure_ends_training):
            continue
        builder = Builder(step.options, set(), step.note)
        with contextlib.suppress(tf.errors.OpError):
            if (group := _raising_group(pipeline, step.error, deadline)) is not None:
                sources = _add_sources(builder, group, pipeline.batch_size is not None)
                _interpret(builder, pipeline, group, range(len(group)))
        if builder.failed is not None:
            outcome.builder.ops += builder.ops
            outcome.raised = RaisingOp(*builder.failed)
            outcome.inputs = [each for each in outcome.inputs if each.role != "batch"]
            _add_inputs(sources, outcome)
            step.note(_RAISING_ELEMENTS)
            return


def _raising_group(pipeline: _Pipeline, error: Any, deadline: float) -> list[Element] | None:
    for group in pipeline.groups(deadline):
        try:
            pipeline.run(group, _natively, internals.run_op, ())
        except tf.errors.OpError as own:
            if is_same_error(own, error):
                return group
    return None


def _add_inputs(sources: list[Value], outcome: Outcome) -> None:
    outcome.inputs += [StepInput(outcome.input_names.take("dataset"), "batch", x) for x in sources]


def _trace_into_pipeline(
    entry: StepInput, search: _Search, is_read: bool, outcome: Outcome, step: RecordedStep
) -> bool:
    # A deterministic pipeline must give the batch's own rows, or it is not the batch's pipeline.
    may_differ = search.pipeline.after or search.pipeline.is_random
    for group, component, is_exact in search.candidates():
        if not (is_exact or (is_read and may_differ)):
            return False
        builder = Builder(step.options, set(), step.note)
        sources = _add_sources(builder, group, search.pipeline.batch_size is not None)
        made = builder.value_of(_interpret(builder, search.pipeline, group, search.rows)[component])
        assert made is not None
        if made.is_bad and any(op.is_birth for op in builder.ops):
            _splice(entry, made, search, builder, outcome)
            _add_inputs(sources, outcome)
            if not is_exact:
                entry.value.buffer.counts = None
                step.note(
                    "The pipeline's random draws or batches could not be repeated, so the trace "
                    f"shows another element whose {entry.name} its map functions make NaN or Inf."
                )
            return True
    return False


def _add_sources(builder: Builder, group: list[Element], is_batched: bool) -> list[Value]:
    """Stacks the elements into one leaf for each component, so that a report can name rows."""
    sources = []
    for position, parts in enumerate(zip(*group, strict=True)):
        if tensors.type_of(parts[0]) is None or len({tensors.type_of(part) for part in parts}) > 1:
            continue
        whole = leaf_of(_stack(parts, internals.run_op) if is_batched else parts[0], "data")
        assert whole is not None
        sources.append(whole)
        for row, part in enumerate(parts):
            # One element may fill several rows, and each needs its own identity.
            own = tf.identity(part)
            group[row] = [*group[row][:position], own, *group[row][position + 1 :]]
            offset = row * whole.buffer.size // len(parts)
            builder.bind(own, Value(whole.buffer, internals.shape_of(part), offset))
    return sources


def _interpret(builder: Builder, pipeline: _Pipeline, group: list[Element], rows: Any) -> Element:
    tracker = VariableTracker(builder.feed)

    def apply(stage: Map, element: Element) -> Element:
        inputs = [*element, *stage[1]]
        return Interpreter(tracker, builder.note, FirstRun(0, has_run=True)).call(
            stage[0], inputs, _INPUT, Execution()
        )

    def run_op(kind: str, inputs: list[Tensor], attrs: tuple[Any, ...], count: int) -> Element:
        return _logged(builder, kind, inputs, attrs)

    return pipeline.run(group, apply, run_op, rows)


def _logged(builder: Builder, kind: str, inputs: list[Tensor], attrs: tuple[Any, ...]) -> Element:
    outputs = internals.run_op(kind, inputs, attrs, 1)
    builder.feed(OpEvent(kind, attrs, inputs, _INPUT, Execution(), outputs=outputs))
    return outputs


def _splice(
    entry: StepInput, made: Value, search: _Search, builder: Builder, outcome: Outcome
) -> None:
    """Makes the batch's tensor the result of an op: `where(bad_rows, made, stored_rows)`."""
    buffer, shape = entry.value.buffer, entry.value.shape
    assert buffer.contents is not None
    is_traced = np.ones(shape, bool)
    if search.pipeline.batch_size is not None and shape:
        is_traced[np.setdiff1d(np.arange(shape[0]), search.rows)] = False
    others = np.where(
        is_traced, np.zeros((), buffer.contents.dtype), buffer.contents.reshape(shape)
    )
    mask, rest = leaf_of(tf.constant(is_traced), "constant"), leaf_of(tf.constant(others), "data")
    assert rest is not None
    event = OpEvent("SelectV2", (), [], _INPUT, Execution())
    op = builder.emit(event, [mask, made, rest], [tensors.TensorType(buffer.dtype, shape)])
    op.kind, op.results = "IteratorGetNext", [Value(buffer, shape)]
    buffer.producer, buffer.contents = op, None
    outcome.builder.ops[:0] = builder.ops
    outcome.inputs[outcome.inputs.index(entry)] = entry._replace(value=rest)
