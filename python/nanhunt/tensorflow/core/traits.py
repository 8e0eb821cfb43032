"""What a traced function does, as far as its graph and those that it calls can tell."""

import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.core.collectives import local_collectives
from nanhunt.tensorflow.core.graph_annotations import (
    Differentiation,
    NodeOutput,
    complete_annotations,
    output_of,
)
from nanhunt.tensorflow.core.op_kinds import (
    CALLEES,
    DATASET_LOOP_CALLEES,
    FINITENESS_TESTS,
    OUTPUT_PREFIXES,
    STATEFUL_DRAWS,
    writes_variable,
)
from nanhunt.tensorflow.core.tensors import RESOURCE
from nanhunt.tensorflow.internals import Function, FunctionCache, Operation, Tensor

_CONSUMING_PREFIXES = (
    *("IteratorGetNext", "MultiDeviceIteratorGetNext", "Queue"),
    *("LookupTableInsert", "LookupTableRemove", "LookupTableImport"),
)
# How TensorFlow names the ops of `tape.gradient` and of `tf.gradients`.
_GRADIENT_NODE = re.compile(r"(^|/)(gradient_tape/|gradients(_\d+)?/.*_grad(_\d+)?/)")
_DISTRIBUTED_INPUT = os.path.join("distribute", "input_lib.py")
_HALF_TYPES = (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)


@dataclass
class FirstRun:
    """What a re-run of a function call needs from its first run."""

    earlier_calls: int
    # The results of its `tf.py_function`s, by their tokens.
    python_results: dict[str, list[Any]] = field(default_factory=dict)
    has_run: bool = False
    consumes_input: bool = False
    # By the position of an iterator argument: the element that was prefetched from it.
    elements: dict[int, list[Tensor]] = field(default_factory=dict)


@dataclass
class Traits:
    # The positions of the arguments that are resource handles.
    handle_positions: list[int]
    # The positions of the handles that it may write.
    written_positions: list[int]
    # The position of the result that it differentiates, if that is returned directly.
    loss_position: int | None
    # Whether it is a session's run. Only such a run has names for its results.
    is_session: bool = False
    result_names: Sequence[str] = ()
    has_gradients: bool = False
    tests_finiteness: bool = False
    has_output: bool = False
    prints: bool = False
    has_half_constants: bool = False
    writes_variables: bool = False
    # Whether it reads from an iterator, or changes a queue or a table.
    consumes_input: bool = False
    # By position: the iterators that give exactly one element per call, with its types and shapes.
    iterator_reads: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    calls_python: bool = False
    python_tokens: set[str] = field(default_factory=set)
    loops_over_dataset: bool = False
    # Whether it starts reading a dataset itself, by a loop or by making an iterator.
    opens_dataset: bool = False
    # Whether it builds a shuffled dataset itself.
    shuffles: bool = False
    has_replicas: bool = False
    # Whether it has collectives that cannot be interpreted, such as those with other processes.
    has_collectives: bool = False
    has_seeded_draws: bool = False
    has_unseeded_draws: bool = False
    # How many calls the hooks have seen, which gives the position in a seeded op's random stream.
    calls: int = 0
    # The expressions for its loss and learning rate. None until needed, False if the search failed.
    expressions: Any = None
    # Its `HiddenLoss`. None until needed.
    hidden_loss: Any = None

    @property
    def has_draws(self) -> bool:
        return self.has_seeded_draws or self.has_unseeded_draws

    @property
    def can_rerun_natively(self) -> bool:
        return self.is_session or not (self.calls_python or self.has_output or self.has_draws)

    def handles(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[position] for position in self.handle_positions]

    def add(self, node: Any) -> None:
        kind = node.op
        self.has_gradients |= _GRADIENT_NODE.search(node.name) is not None
        self.tests_finiteness |= kind in FINITENESS_TESTS
        self.prints |= kind.startswith("Print")
        self.has_output |= kind.startswith(OUTPUT_PREFIXES)
        self.python_tokens.update([node.attr["token"].s.decode()] if "PyFunc" in kind else ())
        self.writes_variables |= writes_variable(kind)
        self.consumes_input |= kind.startswith(_CONSUMING_PREFIXES)
        self.calls_python |= "PyFunc" in kind or kind == "GeneratorDataset"
        self.loops_over_dataset |= kind == "ReduceDataset"
        self.opens_dataset |= kind in ("ReduceDataset", "MakeIterator")
        self.shuffles |= kind.startswith("Shuffle")
        self.has_replicas |= "replica_1/" in node.name
        if kind == "Const":
            self.has_half_constants |= node.attr["dtype"].type in _HALF_TYPES
        elif kind in STATEFUL_DRAWS:
            is_seeded = any(name in node.attr and node.attr[name].i for name in ("seed", "seed2"))
            self.has_seeded_draws |= is_seeded
            self.has_unseeded_draws |= not is_seeded


class Subgraph(ABC):
    """The part of a graph that a session runs. It is accepted wherever a traced function is."""

    name = b"__inference_Session.run_0"
    traits: Traits

    @abstractmethod
    def losses(self) -> dict[Any, Tensor | None]:
        """Its gradient targets, or else its fetches, keyed by node and size of the fed batch."""

    @abstractmethod
    def structure(self) -> tuple[list[Operation], list[NodeOutput], Sequence[Differentiation]]:
        """Its ops in topological order, its arguments, and its gradient calls."""

    @abstractmethod
    def interpret(
        self, interpreter: Any, inputs: Sequence[Tensor], context: Any
    ) -> list[Tensor]: ...


def traits_of(function: Function) -> Traits:
    return function.traits if isinstance(function, Subgraph) else _TRAITS.of(function)


def callee_names(node: Any, attribute: str) -> list[str]:
    value = node.attr[attribute]
    return [entry.name for entry in value.list.func] or [value.func.name]


def _functions_under(function: Function, seen: set[str]) -> Iterator[Function]:
    yield function
    for node in internals.definition_of(function).node_def:
        for attribute in CALLEES.get(node.op) or DATASET_LOOP_CALLEES.get(node.op, ()):
            for name in set(callee_names(node, attribute)) - seen:
                seen.add(name)
                yield from _functions_under(internals.callee(function, name), seen)


def nodes_under(function: Function) -> Iterator[Any]:
    for each in _functions_under(function, set()):
        yield from internals.definition_of(each).node_def


def _loss_position(function: Function) -> int | None:
    graph = internals.graph_of(function)
    annotations = complete_annotations(graph)
    differentiations = annotations.differentiations if annotations else ()
    targets = [target for found in differentiations if found.trains for target in found.targets]
    for position, tensor in enumerate(graph.outputs if targets else ()):
        while output_of(tensor) not in targets:
            if tensor.op.type != "Identity":
                break
            tensor = tensor.op.inputs[0]
        else:
            return position
    return None


def _iterator_reads(
    function: Function, uses: Counter[str]
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    definition, graph = internals.definition_of(function), internals.graph_of(function)
    positions = {each.name: place for place, each in enumerate(definition.signature.input_arg)}
    for node in definition.node_def if graph is not None else ():
        if node.op == "If" and not positions.keys().isdisjoint(node.input):
            # A distributed iterator's second read only raises at the end of the data, so it does
            # not count.
            frames = graph.get_operation_by_name(node.name).traceback or ()
            if any(frame.filename.endswith(_DISTRIBUTED_INPUT) for frame in frames):
                uses = uses - Counter(node.input)
    for node in definition.node_def:
        name = node.input[0] if node.op.startswith("IteratorGetNext") else ""
        if name in positions and uses[name] == 1:
            types = list(node.attr["output_types"].list.type)
            shapes = list(map(tf.TensorShape, node.attr["output_shapes"].list.shape))
            yield positions[name], ("output_types", types, "output_shapes", shapes)


def _analyse(function: Function) -> Traits:
    definition = internals.definition_of(function)
    uses = Counter(name for node in definition.node_def for name in node.input)
    arguments = enumerate(definition.signature.input_arg)
    handles = [place for place, each in arguments if each.type == RESOURCE and uses[each.name]]
    written = sorted(set(handles).difference(internals.read_only_positions(function)))
    annotations = complete_annotations(internals.graph_of(function))
    traits = Traits(handles, written, _loss_position(function))
    traits.has_gradients = bool(annotations and annotations.differentiations)
    traits.iterator_reads = dict(_iterator_reads(function, uses))
    for each in _functions_under(function, set()):
        nodes = internals.definition_of(each).node_def
        traits.has_collectives |= local_collectives(nodes) is None
        for node in nodes:
            traits.add(node)
    return traits


_TRAITS = FunctionCache(_analyse)
