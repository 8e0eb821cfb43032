"""The stages of tf.data pipelines, whether they were built eagerly or in a session's graph."""

import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.program import instruction_of
from nanhunt.tensorflow.core.traits import Traits, traits_of
from nanhunt.tensorflow.internals import Dataset, Function, Graph, Operation, Tensor

Element = list[Tensor]
# A function, and the tensors that it captured.
Map = tuple[Function, list[Tensor]]

# The time limit for reading a pipeline again in search of an element.
SEARCH_SECONDS = 20.0
_STAGE = re.compile(r"(.+)Dataset(?:V\d)?")
# The session graphs whose iterators have been used, with the feeds that initialised them.
graph_feeds: weakref.WeakKeyDictionary[Graph, dict[str, Any]] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Stage:
    # The name of the transformation, such as `Map`.
    name: str
    inputs: list["Stage"]
    read: Callable[[], Iterator[Element]]
    # The function of a `map`, `flat_map` or similar stage.
    function: Function | None = None
    captures: Callable[[], list[Tensor]] = list
    batch_size: Callable[[], int] = int
    shares_seed: bool = False

    @property
    def depth(self) -> int:
        return 1 + max((each.depth for each in self.inputs), default=0)

    @property
    def has_state(self) -> bool:
        """Whether reading it advances a shuffle's seed, or has other effects."""
        is_own = self.shares_seed or (self.function is not None and has_effects(self.function))
        return is_own or any(each.has_state for each in self.inputs)


def has_effects(function: Function) -> bool:
    """Python and variables may hold the state of a generator, random or not."""
    traits = traits_of(function)
    return traits.calls_python or traits.writes_variables or traits.consumes_input


def live_stages() -> list[tuple[Stage, bool]]:
    """The live pipelines, each with whether it is being read. Those first, then the longest."""
    known: dict[int, Stage] = {}
    read = [internals.dataset_of(each) for each in internals.live_objects(internals.DataIterator)]
    found = [
        (_eager_stage(dataset, known), any(dataset is each for each in read))
        for dataset in (*read, *internals.live_objects(tf.data.Dataset))
        if dataset is not None and internals.identity_of_dataset(dataset) is not None
    ]
    found += [(stage, True) for graph in list(graph_feeds) for stage in last_stages(graph)]
    return sorted(found, key=lambda entry: (not entry[1], -entry[0].depth))


def datasets_opened(traits: Traits, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The datasets among a call's inputs that it may start to read."""
    variants = (x for x in inputs if x.dtype == tf.variant) if traits.opens_dataset else ()
    return [x for x in variants if "Dataset" in internals.describe_handle(x)]


def any_has_state(variants: Iterable[Tensor]) -> bool:
    """Whether one more reading of these datasets could change what the program reads next.

    It searches the heap. A dataset whose Python object is gone is assumed to have state.
    """
    unchecked = set(map(internals.identity_of, variants))
    for dataset in internals.live_objects(tf.data.Dataset) if unchecked else ():
        identity = internals.identity_of_dataset(dataset)
        if identity in unchecked and not _eager_stage(dataset, {}).has_state:
            unchecked.remove(identity)
    return bool(unchecked)


def _eager_stage(dataset: Dataset, known: dict[int, Stage]) -> Stage:
    if id(dataset) not in known:
        name = type(dataset).__name__.strip("_").removesuffix("Dataset")
        inputs = [_eager_stage(each, known) for each in internals.upstream_datasets(dataset)]
        function, captures = internals.map_function(dataset) or (None, [])
        known[id(dataset)] = Stage(
            name,
            inputs,
            lambda: (internals.element_tensors(dataset, element) for element in dataset),
            function,
            lambda: captures,
            partial(internals.batch_size, dataset),
            shares_seed="Shuffle" in name,
        )
    return known[id(dataset)]


def last_stages(graph: Graph) -> list[Stage]:
    """The ends of all pipelines in a graph.

    A one-shot iterator has its own copy of its pipeline, so the graph does not say which are read.
    """
    return [
        _graph_stage(op, graph_feeds.get(graph, {}))
        for op in graph.get_operations()
        if _is_stage(op) and not any(map(_is_stage, op.outputs[0].consumers()))
    ]


def _is_stage(op: Operation) -> bool:
    return bool(_STAGE.fullmatch(op.type) and op.outputs and op.outputs[0].dtype == tf.variant)


def _graph_stage(op: Operation, feeds: Mapping[str, Any]) -> Stage:
    attrs = instruction_of(op.node_def).attrs
    captured = list(op.inputs)[1 : 1 + len(attrs.get("Targuments", ()))]
    types = attrs.get("output_types") or attrs.get("Toutput_types") or [tf.string.as_datatype_enum]
    return Stage(
        _STAGE.sub(r"\1", op.type),
        [_graph_stage(x.op, feeds) for x in op.inputs if _is_stage(x.op)],
        lambda: read(_computed(op.outputs[0], feeds), types),
        internals.function_in(op.graph, attrs["f"]) if "f" in attrs else None,
        lambda: [_computed(tensor, feeds) for tensor in captured],
        lambda: int(_computed(op.inputs[1], feeds)),
    )


def _computed(tensor: Tensor, feeds: Mapping[str, Any]) -> Tensor:
    """Evaluates a graph's tensor eagerly, which leaves the session's iterators and seeds alone."""
    if tensor.name in feeds:
        return tf.constant(feeds[tensor.name], tensor.dtype)
    op, instruction = tensor.op, instruction_of(tensor.op.node_def)
    if op.type == "Const":
        return instruction.constant
    inputs = [_computed(each, feeds) for each in op.inputs]
    results = internals.run_op(op.type, inputs, instruction.flat_attrs, len(op.outputs))
    return results[tensor.value_index]


def read(dataset: Tensor, types: list[int]) -> Iterator[Element]:
    attrs = ("output_types", types, "output_shapes", [None] * len(types))
    iterator = _iterator_over(dataset, attrs)
    while (element := take(iterator, attrs)) is not None:
        yield element


def take(iterator: Tensor, attrs: tuple[Any, ...]) -> Element | None:
    """The next element, or None at the end. `attrs` has the types and then the shapes."""
    try:
        return internals.run_op("IteratorGetNext", [iterator], attrs, len(attrs[1]))
    except tf.errors.OutOfRangeError:
        return None


def iterator_with(element: Sequence[Tensor], attrs: tuple[Any, ...]) -> Tensor:
    (dataset,) = internals.run_op("TensorDataset", element, ("Toutput_types", *attrs[1:]), 1)
    return _iterator_over(dataset, attrs)


def _iterator_over(dataset: Tensor, attrs: tuple[Any, ...]) -> Tensor:
    (iterator,) = internals.run_op("AnonymousIteratorV3", [], attrs, 1)
    internals.run_op("MakeIterator", [dataset, iterator], (), 0)
    return iterator
