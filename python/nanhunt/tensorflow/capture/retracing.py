"""Annotates a graph that was traced before the hooks were installed, by tracing it again."""

import logging
from typing import Any

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture.thread_state import unlogged
from nanhunt.tensorflow.core.graph_annotations import (
    GraphAnnotations,
    NodeOutput,
    complete_annotations,
)
from nanhunt.tensorflow.core.traits import traits_of
from nanhunt.tensorflow.internals import Function, Graph

_logger = logging.getLogger("nanhunt")


class Retrace:
    """A second tracing, with the same ops in the same order.

    Node names may differ, for example if the first tracing also built the layers.
    """

    def __init__(self, original: Graph, graph: Graph) -> None:
        self._graph = graph
        pairs = list(zip(original.get_operations(), graph.get_operations(), strict=True))
        self._ops = {first.name: second for first, second in pairs}
        self._original_names = {second.name: first.name for first, second in pairs}

    def callee_graph(self, name: str, attribute: str, position: int) -> Graph | None:
        return internals.callee_graph(self._graph, self._ops[name], attribute, position)

    def annotations(self) -> GraphAnnotations | None:
        """Its annotations, under the original's node names."""
        own, names = complete_annotations(self._graph), self._original_names
        if own is None:
            return None

        def renamed(item: Any) -> Any:
            if isinstance(item, NodeOutput):
                return item._replace(node=names[item.node])
            return names.get(item, item) if isinstance(item, str) else item

        return GraphAnnotations(
            complete=True,
            roles={
                names[name]: role._replace(forward=renamed(role.forward))
                for name, role in own.roles.items()
            },
            scopes={names[name]: scope for name, scope in own.scopes.items()},
            replicas={names[name]: replica for name, replica in own.replicas.items()},
            literals={names[name]: literal for name, literal in own.literals.items()},
            differentiations=[
                found.with_parts(list(map(renamed, found.parts())))
                for found in own.differentiations
            ],
        )


def find_retrace(function: Function, candidate: Graph | None) -> Retrace | None:
    """`candidate` is this function's counterpart in the retrace of the calling graph, if any."""
    graph = internals.graph_of(function)
    if graph is None or complete_annotations(graph) is not None:
        return None
    traits = traits_of(function)
    is_worth_it = traits.has_gradients or traits.has_half_constants or traits.has_replicas
    if complete_annotations(candidate) is None and is_worth_it:
        try:
            with unlogged(), internals.tapes_resumed():
                candidate = internals.trace_again(graph)
        except Exception:
            _logger.debug("cannot trace %s again", graph.name, exc_info=True)
            return None
    if candidate is None or _structure(candidate) != _structure(graph):
        return None
    return Retrace(graph, candidate)


def _structure(graph: Graph) -> list[tuple[str, list[tuple[int, int]]]]:
    ops = graph.get_operations()
    numbers = {op.name: number for number, op in enumerate(ops)}
    return [(op.type, [(numbers[x.op.name], x.value_index) for x in op.inputs]) for op in ops]
