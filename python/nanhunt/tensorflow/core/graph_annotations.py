"""What the hooks learn about a graph while it is traced. The graph itself stays as it is."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from nanhunt.tensorflow.core.op_context import OpRole
from nanhunt.tensorflow.internals import EagerTensor, Graph, Tensor

_ATTRIBUTE = "nanhunt_annotations"


class NodeOutput(NamedTuple):
    """A tensor of a graph, by its node's name and its position among the node's outputs."""

    node: str
    position: int


def output_of(tensor: Tensor) -> NodeOutput:
    return NodeOutput(tensor.op.name, tensor.value_index)


class Differentiation(NamedTuple):
    """One call of `tape.gradient` or `tf.gradients`, as eager tensors or `NodeOutput`s."""

    targets: list[Any]
    # The tensors to differentiate by. A variable is given by its handle.
    sources: list[Any]
    # For each source: nothing, a dense tensor, or the values and indices of slices.
    gradients: list[list[Any]]

    @property
    def trains(self) -> bool:
        """Whether a source is a variable. Always false for the variables of a session."""
        return any(isinstance(x, EagerTensor) and x.dtype == tf.resource for x in self.sources)

    def parts(self) -> list[Any]:
        return [*self.targets, *self.sources, *(part for parts in self.gradients for part in parts)]

    def with_parts(self, parts: list[Any]) -> "Differentiation":
        following = iter(parts)
        targets = [next(following) for _ in self.targets]
        sources = [next(following) for _ in self.sources]
        gradients = [[next(following) for _ in gradient] for gradient in self.gradients]
        return Differentiation(targets, sources, gradients)


@dataclass
class GraphAnnotations:
    """The dicts are keyed by node name."""

    # False for a graph whose tracing began before the hooks were installed.
    complete: bool
    roles: dict[str, OpRole] = field(default_factory=dict)
    scopes: dict[str, str] = field(default_factory=dict)
    replicas: dict[str, int] = field(default_factory=dict)
    # The Python values of scalar constants, before they were rounded.
    literals: dict[str, float] = field(default_factory=dict)
    differentiations: list[Differentiation] = field(default_factory=list)


def annotations_for(graph: Graph) -> GraphAnnotations:
    annotations = getattr(graph, _ATTRIBUTE, None)
    if annotations is None:
        annotations = GraphAnnotations(complete=graph.version <= 1)
        setattr(graph, _ATTRIBUTE, annotations)
    return annotations


def complete_annotations(graph: Graph | None) -> GraphAnnotations | None:
    annotations = getattr(graph, _ATTRIBUTE, None)
    return annotations if annotations is not None and annotations.complete else None
