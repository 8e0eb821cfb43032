"""Leaves out the tensors that a trace can do without, or has no room for."""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanhunt.messages import warn
from nanhunt.trace.counts import first_bad_element, measure_bytes
from nanhunt.trace.dataflow import Dataflow
from nanhunt.trace.dtypes import DType
from nanhunt.trace.graph import Graph, ReadBytes, StoredTensor, ValueId
from nanhunt.trace.selection import Cost, TensorSelection

# Up to this size, an optimizer's state is kept whether or not it is needed.
_NEGLIGIBLE_BYTES = 1 << 20
# The room for tensors when the ops alone exceed the limit.
_MIN_ROOM = 1 << 20
# A recomputed value is accepted if its largest magnitude is within this factor of the recorded one.
_MAGNITUDE_RATIO = 1.25


def without_needless_state(graph: Graph) -> Graph:
    """Omits the optimizer's state, unless the update may be at fault.

    If the trace is too large, it also omits other state that no op reads.
    """
    is_too_large = sum(tensor.nbytes for tensor in graph.tensors) > graph.max_bytes
    moments = {x["view"].value for x in graph.inputs if x["role"] == "optimizer"}
    leaves = [graph.leaves[value] for value in moments]
    nbytes = sum(leaf["size"] * leaf["dtype"].itemsize for leaf in leaves)
    if nbytes <= _NEGLIGIBLE_BYTES and not is_too_large:
        return graph
    flow = Dataflow(graph)
    needless = {x for x, role in flow.roles.items() if is_too_large and role != "batch"} | moments
    needless.difference_update(*map(flow.reads, range(flow.op_count)))
    early = [x["view"].value for x in graph.outputs if x["role"] in ("loss", "gradient")]
    kind = (graph.summary.get("symptom") or {}).get("kind")
    failed_early = kind in ("loss", "gradient", "spike")
    if failed_early and early and graph.raised is None and (graph.is_held or is_too_large):
        needless |= moments - flow.ancestors(early)
    omitted = {
        value
        for value in needless.intersection(flow.stored)
        # float16 moments stay, since one that has underflowed to 0 explains a divergence.
        if flow.size(value) > 1
        and (flow.dtype(value) is not DType.FLOAT16 or is_too_large)
        and not flow.counts(value).bad
    }
    # Pins of the update go too, or the replay would run a part of the update from them.
    omitted = flow.descendants(omitted)
    kept = {value: tensor for value, tensor in flow.stored.items() if value not in omitted}
    return _with_tensors(flow, kept, is_measured=is_too_large)


def without_tensors(graph: Graph) -> Graph:
    return _with_tensors(Dataflow(graph), {}, is_measured=False)


def around_birth(graph: Graph, fixed_bytes: int, cost: Cost) -> Graph:
    """Keeps the tensors nearest to the birth. `fixed_bytes` is the file's size without tensors."""
    flow, room = Dataflow(graph), graph.max_bytes - fixed_bytes
    selection = TensorSelection(flow, room if room > 0 else _MIN_ROOM, cost)
    notes = []
    if room <= 0:
        notes.append(
            f"The trace exceeds max_trace_bytes={graph.max_bytes}, since its ops and their counts "
            f"alone take {fixed_bytes} bytes."
        )
    if not selection.has_birth:
        notes.append(
            f"max_trace_bytes={graph.max_bytes} has no room for the operands of the op at fault. "
            f"With them the trace takes {fixed_bytes + selection.needed_bytes} bytes, and naming "
            "the cause may take a few times that."
        )
    kept: dict[ValueId, StoredTensor] = {}
    try:
        _gather(flow, selection, kept)
    except Exception as problem:
        notes.append(f"The values around the birth could not be computed again: {problem!r}")
    for note in notes:
        warn(f"nanhunt: {note}")
    trimmed = _with_tensors(flow, kept, is_measured=bool(graph.summary.get("symptom")))
    trimmed.summary = {**graph.summary, "notes": [*graph.summary.get("notes", ()), *notes]}
    return trimmed


def _gather(flow: Dataflow, selection: TensorSelection, kept: dict[ValueId, StoredTensor]) -> None:
    """Fills in `kept`. Stored tensors go first, since recomputing the others may raise."""
    whole = (x for x in selection.kept if x in flow.stored and not selection.is_excerpt(x))
    kept.update((value, flow.stored[value]) for value in whole)
    first, length = _excerpt_start(flow, selection), selection.excerpt_length or 0

    def keep(value: ValueId, data: NDArray[np.uint8]) -> None:
        dtype, size, excerpt = flow.dtype(value), flow.size(value), None
        if selection.is_excerpt(value):
            data = data[first * dtype.itemsize : (first + length) * dtype.itemsize]
            size, excerpt = length, {"of": size, "first": first}
        kept[value] = StoredTensor(dtype, size, partial(np.asarray, data.copy()), excerpt)

    _read(flow, selection.kept - kept.keys(), keep)


def _excerpt_start(flow: Dataflow, selection: TensorSelection) -> int:
    """Where the excerpts start: a little before the birth's first bad element."""
    if selection.birth is None or selection.excerpt_length is None:
        return 0
    found = [0]

    def look(value: ValueId, data: NDArray[np.uint8]) -> None:
        found[0] = first_bad_element(data, flow.dtype(value), flow.counts(value).nan > 0)

    _read(flow, [selection.birth], look)
    length = selection.excerpt_length
    return max(min(found[0] - length // 8, flow.size(selection.birth) - length), 0)


def _read(
    flow: Dataflow, values: Collection[ValueId], take: Callable[[ValueId, NDArray[np.uint8]], None]
) -> None:
    """Calls `take` with each value and its bytes. The bytes are valid only during the call."""

    def check(value: ValueId, read: ReadBytes) -> None:
        data = read()
        if _is_as_recorded(flow, value, data):
            take(value, data)

    for value in values:
        if value in flow.stored:
            take(value, flow.stored[value].read())
    computed = {value for value in values if value not in flow.stored}
    if computed and flow.graph.intermediates is not None:
        flow.graph.intermediates.fetch(computed, check)


def _is_as_recorded(flow: Dataflow, value: ValueId, data: NDArray[np.uint8]) -> bool:
    """Whether a recomputed value has the recorded counts. A re-run may take another branch."""
    dtype, recorded = flow.dtype(value), flow.recorded(value)
    if data.nbytes != flow.size(value) * dtype.itemsize:
        return False
    if recorded is None or flow.base(value) is not None or not dtype.is_float:
        return True
    counts, _ = measure_bytes(data, dtype)
    small, large = sorted((counts.max_abs or 0, recorded.max_abs or 0))
    has_same_size = recorded.max_abs is None or large <= small * _MAGNITUDE_RATIO
    return has_same_size and (counts.nan > 0, counts.bad) == (recorded.nan > 0, recorded.bad)


def _with_tensors(flow: Dataflow, kept: Mapping[ValueId, StoredTensor], is_measured: bool) -> Graph:
    """A copy of the graph. Leaves and opaque results that are not `kept` become empty excerpts."""
    graph = copy.copy(flow.graph)
    graph.tensors, graph.stored, graph.leaves = [], [], dict(graph.leaves)
    for value in sorted(kept.keys() | flow.stored.keys(), key=lambda x: (x >= 0, abs(x))):
        op, tensor = flow.producer(value), kept.get(value)
        if tensor is None and op is not None and flow.body(op) is not None:
            continue
        if tensor is None:
            tensor = StoredTensor(flow.dtype(value), 0, _no_bytes, {"of": flow.size(value)})
        if tensor.excerpt is not None and op is None and is_measured:
            facts = {**_leaf_statistics(flow, value), **tensor.excerpt}
            tensor = StoredTensor(tensor.dtype, tensor.size, tensor.read, facts)
        if op is None:
            graph.leaves[value] = {**graph.leaves[value], "tensor": len(graph.tensors)}
        else:
            graph.stored.append({"value": value, "tensor": len(graph.tensors)})
        graph.tensors.append(tensor)
    return graph


def _no_bytes() -> NDArray[np.uint8]:
    return np.empty(0, np.uint8)


def _leaf_statistics(flow: Dataflow, leaf: ValueId) -> dict[str, Any]:
    """The counts and the norm of a leaf, which the diagnosis needs when the leaf is omitted."""
    if not flow.dtype(leaf).is_inexact:
        return {}
    facts: dict[str, Any] = {"recorded": flow.counts(leaf).json()}
    if flow.graph.history and flow.roles.get(leaf) == "parameter":
        norm = flow.measure(leaf)[1]
        facts |= {"norm": norm} if math.isfinite(norm) else {}
    return facts
