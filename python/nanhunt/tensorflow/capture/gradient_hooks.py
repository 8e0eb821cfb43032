"""Links gradient ops to their forward ops, and annotates graphs as they are traced.

These hooks stay for the life of the process, since a function may be traced long before the step
that is recorded. They change no graph and no result.
"""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.capture import op_hooks
from nanhunt.tensorflow.capture.thread_state import role_in, thread, with_role
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.graph_annotations import Differentiation, annotations_for, output_of
from nanhunt.tensorflow.core.op_context import Execution, OpRole
from nanhunt.tensorflow.internals import Original, Tensor
from nanhunt.trace.source import is_user_file

_custom_numbers = itertools.count()


class _LinkedAttrs(tuple[Any, ...]):
    """An op's attributes plus its link. The tape passes the attributes to the gradient rule."""

    forward: Execution | str | None


def _is_unwatched() -> bool:
    return thread.log is None and tf.executing_eagerly()


def _producer(outputs: Sequence[Tensor]) -> Execution | str | None:
    """The op that has just made `outputs`."""
    if not tf.executing_eagerly():
        return next((tensor.op.name for tensor in outputs if tf.is_symbolic_tensor(tensor)), None)
    return None if thread.log is None else thread.log.last_execution


def graph_op(original: Original, graph: internals.Graph, op: Any, *args: Any, **kwargs: Any) -> Any:
    annotations = annotations_for(graph)
    role, scope = role_in(graph), internals.keras_scope()
    if role != OpRole():
        annotations.roles[op.name] = role
    if scope:
        annotations.scopes[op.name] = scope
    if thread.replica is not None:
        annotations.replicas[op.name] = thread.replica
    return original(graph, op, *args, **kwargs)


def graph_constant(original: Original, value: Any, *args: Any, **kwargs: Any) -> Tensor:
    tensor = original(value, *args, **kwargs)
    if isinstance(value, int | float | np.floating) and tensor.dtype.is_floating:
        annotations_for(tensor.graph).literals[tensor.op.name] = float(value)
    return tensor


def tape_op(original: Original, kind: str, inputs: Any, attrs: Any, outputs: Any) -> Any:
    if isinstance(attrs, tuple) and not _is_unwatched():
        attrs = _LinkedAttrs(attrs)
        attrs.forward = _producer(outputs)
    return original(kind, inputs, attrs, outputs)


def gradient_rule(original: Original, kind: str, attrs: Any, *args: Any) -> Any:
    if _is_unwatched():
        return original(kind, attrs, *args)
    file = internals.gradient_rule_file(kind)
    gradient = "custom" if file is not None and is_user_file(file) else "rule"
    with with_role(phase="backward", gradient=gradient, forward=getattr(attrs, "forward", None)):
        return original(kind, attrs, *args)


def tape_call(
    original: Original,
    kind: str,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    backward_function: Original,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Links a traced function's backward function, which the tape is given with each call."""
    if _is_unwatched() or kind in ("captured_value", "ReadVariableOp"):
        return original(kind, outputs, inputs, backward_function, *args, **kwargs)
    forward = _producer(outputs)

    def linked(*gradients: Any) -> Any:
        with with_role(phase="backward", gradient="rule", forward=forward):
            return backward_function(*gradients)

    return original(kind, outputs, inputs, linked, *args, **kwargs)


def custom_gradient(original: Original, function: Original, *args: Any, **kwargs: Any) -> Any:
    if _is_unwatched():
        return original(function, *args, **kwargs)
    link: Execution | str = (
        Execution() if tf.executing_eagerly() else f"custom gradient {next(_custom_numbers)}"
    )

    def forward(*inputs: Any, **named_inputs: Any) -> tuple[Any, Any]:
        with with_role(function=link):
            result, backward = function(*inputs, **named_inputs)
        role = _role_of_backward(function, link)

        def linked(*gradients: Any, **variables: Any) -> Any:
            with with_role(**role):
                return backward(*gradients, **variables)

        return result, internals.with_signature_of(backward, linked)

    forward.__name__ = getattr(function, "__name__", "custom_gradient")
    return original(forward, *args, **kwargs)


def _role_of_backward(function: Original, link: Execution | str) -> dict[str, Any]:
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    if not file.startswith(internals.FOLDER):
        return {"phase": "backward", "gradient": "custom", "forward": link}
    if os.path.basename(file) == "custom_gradient.py" and "recompute" in function.__qualname__:
        return {"phase": "forward", "gradient": "recompute", "forward": None}
    return {"phase": "backward", "gradient": "rule", "forward": link}


def _differentiate(work: Callable[[], Any], targets: Any, sources: Any) -> Any:
    graph = internals.current_graph()
    # A gradient rule may use a tape itself. Those gradients are not the step's.
    is_outermost = role_in(graph).gradient is None
    with with_role(phase="backward", gradient=None, forward=None):
        gradients = work()
    if not is_outermost:
        return gradients
    found = Differentiation(
        list(targets),
        list(map(_as_tensor, sources)),
        [_parts_of(gradient) for gradient in gradients],
    )
    handles = (each for each in found.sources if isinstance(each, internals.EagerTensor))
    tensors.trained.update(filter(None, map(tensors.variable_key, handles)))
    if graph is not None:
        parts = [_in_graph(part, graph) for part in found.parts()]
        annotations_for(graph).differentiations.append(found.with_parts(parts))
        return gradients
    if thread.observer is not None:
        thread.observer.differentiated(found)
    if thread.log is not None:
        thread.log.differentiated(found)
    return gradients


def _as_tensor(source: Any) -> Tensor:
    """A reference variable has no handle."""
    source = getattr(source, "handle", source)
    return source.op.outputs[0] if isinstance(source, tf.Variable) else source


def _parts_of(gradient: Any) -> list[Tensor]:
    if isinstance(gradient, tf.IndexedSlices):
        return [gradient.values, gradient.indices]
    return [] if gradient is None else [gradient]


def _in_graph(tensor: Tensor, graph: internals.Graph) -> Any:
    if not tf.is_symbolic_tensor(tensor):
        return tensor if isinstance(tensor, internals.EagerTensor) else None
    return output_of(tensor) if tensor.graph is graph else None


def tape_gradient(
    original: Original, tape: Any, targets: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    if _is_unwatched() and thread.observer is None:
        op_hooks.unseen_gradients()
        return original(tape, targets, sources, *args, **kwargs)
    return _differentiate(
        lambda: original(tape, targets, sources, *args, **kwargs), targets, sources
    )


def graph_gradient(original: Original, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
    # With `src_graph`, TensorFlow is building the backward function of a call, branch or loop.
    if kwargs.get("src_graph") is not None or tf.executing_eagerly():
        return original(ys, xs, *args, **kwargs)
    targets, sources = tf.nest.flatten(ys), tf.nest.flatten(xs)
    return _differentiate(lambda: original(ys, xs, *args, **kwargs), targets, sources)


HOOKS: dict[str, Original] = {
    "graph_op": graph_op,
    "graph_constant": graph_constant,
    "tape_op": tape_op,
    "gradient_rule": gradient_rule,
    "tape_call": tape_call,
    "eager_custom_gradient": custom_gradient,
    "graph_custom_gradient": custom_gradient,
    "tape_gradient": tape_gradient,
    "graph_gradient": graph_gradient,
}
