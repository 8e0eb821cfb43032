"""Finds the calls of `tf.gradients` that a run computes."""

import re
from collections.abc import Iterator, Mapping

from nanhunt.tensorflow.capture.program import forward_names
from nanhunt.tensorflow.core.graph_annotations import (
    Differentiation,
    NodeOutput,
    annotations_for,
    output_of,
)
from nanhunt.tensorflow.internals import Graph, Operation, Tensor
from nanhunt.tensorflow.sessions.variables import variable_behind

_SEED = re.compile(r"(.*/)grad_ys_\d+")
_SUMS = ("Add", "AddV2", "AddN")


def differentiations_in(
    graph: Graph, ops: Mapping[str, Operation], fed: set[NodeOutput], fetches: list[Tensor]
) -> list[Differentiation]:
    """The calls, with only the gradients that the run computes. A variable is given by its node."""
    annotations = annotations_for(graph)
    seeds: dict[str, list[Operation]] = {}
    for name, op in ops.items():
        if (match := _SEED.fullmatch(name)) and name not in annotations.roles:
            seeds.setdefault(match[1], []).append(op)
    inferred = [_inferred(graph, scope, seeds[scope], ops, fetches) for scope in sorted(seeds)]
    found = []
    for targets, sources, gradients in (*annotations.differentiations, *inferred):
        computed = [
            (_as_source(graph, source), parts)
            for source, parts in zip(sources, gradients, strict=True)
            if isinstance(source, NodeOutput) and parts and None not in parts
            if parts[0].node in ops and parts[0] not in fed
        ]
        if computed:
            sources, gradients = map(list, zip(*computed, strict=True))
            found.append(Differentiation(list(filter(None, targets)), sources, gradients))
    return found


def _as_source(graph: Graph, source: NodeOutput) -> NodeOutput:
    variable = variable_behind(graph.get_operation_by_name(source.node).outputs[source.position])
    return source if variable is None else NodeOutput(variable.name, 0)


def _inferred(
    graph: Graph,
    scope: str,
    seeds: list[Operation],
    ops: Mapping[str, Operation],
    fetches: list[Tensor],
) -> Differentiation:
    """Infers the call from node names, for a graph built before the hooks were installed."""
    fetched = set(map(output_of, fetches))
    leaving = [
        tensor
        for op in graph.get_operations()
        if op.name in ops and op.name.startswith(scope)
        for tensor in op.outputs
        if tensor.dtype.is_floating or tensor.dtype.is_complex
        if output_of(tensor) in fetched
        or any(x.name in ops and not x.name.startswith(scope) for x in tensor.consumers())
    ]
    gradients: dict[NodeOutput, list[NodeOutput]] = {}
    for tensor in leaving:
        sources = (x for x in _sources_of(graph, tensor, scope) if x not in gradients)
        if (source := next(sources, None)) is not None:
            gradients[source] = [output_of(tensor)]
    readers = (reader for seed in seeds for reader in seed.outputs[0].consumers())
    terms = [op.outputs[0] for reader in readers for op in _forward_of(graph, reader)]
    return Differentiation(_sums_of(terms), list(gradients), list(gradients.values()))


def _forward_of(graph: Graph, op: Operation) -> Iterator[Operation]:
    for name in forward_names(op.name) or ():
        try:
            yield graph.get_operation_by_name(name)
        except KeyError:
            continue
        return


def _sources_of(graph: Graph, gradient: Tensor, scope: str) -> list[NodeOutput]:
    """The tensors that `gradient` may be the gradient of, the likeliest first."""
    op = gradient.op
    while (forward := next(_forward_of(graph, op), None)) is None:
        # This op sums or concatenates several gradients, so follow its first input.
        if not op.inputs or not op.inputs[0].op.name.startswith(scope):
            return []
        op = op.inputs[0].op
    ranked = []
    for tensor in forward.inputs:
        variable = variable_behind(tensor)
        shape = tensor.shape if variable is None else variable.get_attr("shape")
        fits = gradient.shape.is_compatible_with(shape)
        if variable is not None and (fits or "Gather" in forward.type):
            ranked.append((0, NodeOutput(variable.name, 0)))
        elif fits and tensor.dtype == gradient.dtype:
            ranked.append((1 + (tensor.op.type == "Const"), output_of(tensor)))
    return [source for _, source in sorted(ranked, key=lambda entry: entry[0])]


def _sums_of(terms: list[Tensor]) -> list[NodeOutput]:
    """Replaces terms by their sum, since the gradient of a sum of scalars has no op."""
    found = {output_of(term): term for term in terms}
    waiting = list(found.values())
    while waiting:
        for reader in waiting.pop().consumers():
            inputs = set(map(output_of, reader.inputs))
            if reader.type in _SUMS and inputs <= found.keys():
                found = {key: term for key, term in found.items() if key not in inputs}
                found[output_of(reader.outputs[0])] = reader.outputs[0]
                waiting.append(reader.outputs[0])
    return list(found)
