"""Finds the dataset element of a run that raised and so returned nothing, by its error."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from nanhunt.tensorflow.capture.datasets import SEARCH_SECONDS, Element, last_stages
from nanhunt.tensorflow.core.errors import is_same_error
from nanhunt.tensorflow.core.graph_annotations import NodeOutput, output_of
from nanhunt.tensorflow.core.op_kinds import STATEFUL_DRAWS
from nanhunt.tensorflow.internals import Operation, Tensor
from nanhunt.tensorflow.sessions.dataflow import Dataflow, Schedule
from nanhunt.tensorflow.sessions.plan import RunPlan

_OTHER_DRAWS = "The run raised before it gave its random draws, so the trace has other ones."
_FOUND = (
    "The run raised before it gave its iterator's element. The trace has the first element of the "
    "dataset that raises the same error."
)
_NOT_FOUND = "The run raised before it gave what it had read, and a search did not find that again."


def recover_inputs(
    plan: RunPlan, error: Exception, inputs: Sequence[Tensor], note: Callable[[str], None]
) -> dict[NodeOutput, Tensor] | None:
    """The iterator outputs that the raising op needs. None if they cannot be found."""
    # The node may lie in a branch that the runtime has inlined.
    paths = [f"{path}/" for path in re.findall(r"\{\{node (.*?)\}\}", str(error))[:1]]
    raising = [name for name in plan.instructions for path in paths if path.startswith(f"{name}/")]
    needed = plan.upstream(NodeOutput(name, 0) for name in raising)
    external = [op for name, op in plan.external_ops.items() if name in needed and op.outputs]
    readers = [op for op in external if op.type not in STATEFUL_DRAWS]
    if len(readers) < len(external):
        note(_OTHER_DRAWS)
    if not readers:
        return {}
    schedule = Schedule(plan, needed)
    for element in _elements_like(readers[0]) if len(readers) == 1 else ():
        kept = dict(zip(map(output_of, readers[0].outputs), element, strict=True))
        try:
            Dataflow(schedule, inputs, kept).run([])
        except tf.errors.OpError as other:
            if is_same_error(other, error):
                note(_FOUND)
                return kept
    note(_NOT_FOUND)
    return None


def _elements_like(op: Operation) -> Iterator[Element]:
    deadline = time.monotonic() + SEARCH_SECONDS
    for stage in last_stages(op.graph) if op.type.startswith("IteratorGetNext") else ():
        with contextlib.suppress(tf.errors.OpError):
            for element in () if stage.has_state else stage.read():
                if time.monotonic() > deadline or not _fits(element, op.outputs):
                    break
                yield element


def _fits(element: Element, outputs: Sequence[Tensor]) -> bool:
    return len(element) == len(outputs) and all(
        tf.TensorSpec(output.shape, output.dtype).is_compatible_with(part)
        for part, output in zip(element, outputs, strict=True)
    )
