"""Logs the collectives of a step, with what this rank sent and received."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from nanhunt.torch.capture.attribution import Attribution
from nanhunt.torch.capture.memory import Memory
from nanhunt.torch.collectives import bodies, groups
from nanhunt.torch.collectives import table as collectives
from nanhunt.torch.collectives.table import Kind, ResultPart, Signature
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import CallSite, Lowered, Observed, OpCall, Ref, Value
from nanhunt.torch.core.operators import OperatorInfo, tensors_in
from nanhunt.trace.counts import Counts
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Layout


class CollectiveKey(NamedTuple):
    """Identifies a collective in the same way on all its ranks."""

    name: str
    group: str
    # None for a group of all ranks.
    members: list[int] | None
    order: int


class Numbering:
    """Numbers the collectives of each group. All ranks must start counting at the same point."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def next_key(
        self, info: OperatorInfo, signature: Signature, arguments: dict[str, Any]
    ) -> CollectiveKey:
        group = groups.group_in(arguments[str(collectives.group_argument(info))])
        name, members = group.group_name, groups.members_of(group)
        if signature.kind in collectives.POINT_TO_POINT:
            ends = [arguments.get("src", group.rank()), arguments.get("dst", group.rank())]
            name = f"{name}:{ends[0]}>{ends[1]}"
            members = members and [members[end] for end in ends]
        elif group.size() == groups.rank_fields().get("world_size"):
            members = None
        self._counts[name] += 1
        return CollectiveKey(info.name, name, members, self._counts[name] - 1)


@dataclass(eq=False)
class CollectiveOp:
    """One op of the log. A collective with several results has one for each."""

    key: CollectiveKey
    call: OpCall
    dtype: DType
    sums: bool = False
    sent: Counts | None = None
    received: Counts | None = None
    # For a reduce-scatter of gradients: all that was sent, since other ranks sum a part of it.
    scattered: Ref | None = None

    def note_if_scattered(self, given: Ref, received_size: int) -> None:
        if given.layout.size > received_size and self.call.site.phase == "backward":
            self.scattered = given

    def is_fault(self, counts: Counts | None) -> bool:
        """NaN always is. Inf is only in a sum, since one that is merely passed on may be a mask."""
        return counts is not None and (counts.bad if self.sums else counts.nan > 0)

    def json(self, op: int) -> dict[str, Any]:
        name, group, _, order = self.key
        entry = {"op": op, "name": name, "group": group, "order": order, "dtype": self.dtype}
        counts = {"sent": self.sent, "received": self.received}
        known = {field: value.json() for field, value in counts.items() if value is not None}
        return {**entry, "sums": self.sums, **known}


@dataclass
class StartedCollective:
    """A collective that is about to run."""

    key: CollectiveKey
    signature: Signature
    arguments: dict[str, Any]
    site: CallSite
    rank: int
    reduction: str
    # What each rank's part is multiplied by. None unless the collective is a plain sum or mean.
    scale: float | None
    given: list[Observed]
    # Copies of what is about to be summed.
    summands: list[torch.Tensor]
    old_values: dict[int, Value | None]


class CollectiveLog:
    def __init__(self, memory: Memory, attribution: Attribution) -> None:
        self.all: list[CollectiveOp] = []
        self._memory = memory
        self._attribution = attribution
        # Only a step that is written needs the leaves that hold the other ranks' parts.
        self._leaves_to_fill: list[Callable[[], None]] = []
        self._needless_pins: list[Value] = []
        # Results that the trace need not store, since a replay computes them. Re-execution cannot.
        self.unpinned: dict[Value, torch.UntypedStorage] = {}

    def scattered_faults(self) -> list[CollectiveOp]:
        """Bad gradients that were sent to be summed, though perhaps not into this rank's shard."""
        scattering = (entry for entry in self.all if entry.scattered is not None)
        return [entry for entry in scattering if entry.is_fault(entry.sent)]

    def begin(
        self,
        info: OperatorInfo,
        signature: Signature,
        arguments: dict[str, Any],
        key: CollectiveKey,
    ) -> StartedCollective | None:
        given = list(tensors_in(arguments.get(str(signature.given))))
        written = collectives.results_of(signature, arguments, None)
        if not all(tensors.is_plain(x) and x.numel() for x in (*given, *written)):
            return None
        site = self._attribution.attribute_op(info)
        observed = [Observed(self._memory.read(x), tensors.count(x)) for x in given]
        if site.phase == "forward" and any(x.ref.value.owner is not None for x in observed):
            # The program sums its gradients by hand.
            site.phase = "backward"
        old_values = {id(x): self._memory.prepare_write(x) for x in written}
        group = groups.group_in(arguments[str(collectives.group_argument(info))])
        reduction = groups.reduction_in(arguments.get("reduce_op", ""))
        scale = None
        if signature.kind is Kind.REDUCE and given[0].dtype is not torch.bool:
            scale = {"sum": 1, "avg": 1 / group.size()}.get(reduction)
        summands = [x.to("cpu", copy=True) for x in given] if scale else []
        rank = group.rank()
        return StartedCollective(
            key, signature, arguments, site, rank, reduction, scale, observed, summands, old_values
        )

    def finish(self, started: StartedCollective, results: list[torch.Tensor]) -> None:
        kind = started.signature.kind
        if kind is Kind.RECEIVE:
            for tensor in results:
                lowered = _lowered(started, "opaque")
                arrived = partial(self._note_arrival, started.key)
                self._memory.expect(tensor, lowered, started.site, arrived)
        elif kind is Kind.OTHER or kind is Kind.SEND or (kind is Kind.REDUCE and not started.scale):
            self._log_opaque(started, results)
        else:
            for part in collectives.parts_of(
                started.signature, started.arguments, results, started.rank
            ):
                self._log_part(started, part)

    def fill_leaves(self) -> None:
        while self._leaves_to_fill:
            self._leaves_to_fill.pop()()

    def drop_needless_pins(self) -> None:
        for value in self._needless_pins:
            if value.contents is not None:
                self.unpinned[value], value.contents = value.contents, None

    def _note_arrival(self, key: CollectiveKey, call: OpCall) -> None:
        result = call.results[0]
        self.all.append(CollectiveOp(key, call, result.value.dtype, received=result.counts))

    def _log_opaque(self, started: StartedCollective, results: list[torch.Tensor]) -> None:
        operands = [observed.ref for observed in started.given]
        sent = _total([observed.counts for observed in started.given])
        if not results and operands:
            call = OpCall(_lowered(started, "fetch"), started.site, operands, [])
            self._add(started, call, None).sent = sent
        for result in results:
            call = OpCall(_lowered(started, "opaque"), started.site, list(operands), [])
            collective = self._add(started, call, result)
            collective.sent = sent
            if started.signature.kind is Kind.REDUCE and len(operands) == 1:
                collective.note_if_scattered(operands[0], result.numel())

    def _log_part(self, started: StartedCollective, part: ResultPart) -> None:
        dtype, shape = tensors.DTYPES[part.result.dtype], tuple(part.result.shape)
        own = None if part.given is None else started.given[part.given]
        own_shape = None if own is None else tuple(own.ref.layout.shape)
        if started.scale:
            body = bodies.sum_body(dtype, own_shape, shape, part.chunk, started.scale)
        else:
            body = bodies.gather_body(dtype, own_shape, shape, part.chunk)
        operands = [] if own is None else [own.ref]
        others = Value(DType(body["inputs"][-1]["dtype"]), part.result.numel())
        if len(operands) < len(body["inputs"]):
            operands.append(Ref(others, Layout.row_major(others.dtype, shape)))
        names = ("this rank", "other ranks")[own is None :][: len(operands)]
        call = OpCall(_lowered(started, "compute", body, names), started.site, operands, [])
        collective = self._add(started, call, part.result)
        collective.sent = None if own is None else own.counts

        result = call.results[0]
        result.value.owner = None if own is None else own.ref.value.owner
        assert result.value.contents is not None
        received = tensors.view_of(result.value.contents, result.layout)
        if not started.scale:
            self._leaves_to_fill.append(partial(_fill, others, received, None, 1))
            self._needless_pins += [] if _is_bad(collective.received) else [result.value]
        elif own is not None and part.given is not None:
            summand = started.summands[part.given].reshape(-1, *shape)[part.chunk]
            self._leaves_to_fill.append(partial(_fill, others, received, summand, started.scale))
            collective.note_if_scattered(own.ref, others.size)

    def _add(
        self, started: StartedCollective, call: OpCall, result: torch.Tensor | None
    ) -> CollectiveOp:
        dtype = call.operands[0].layout.dtype if result is None else tensors.DTYPES[result.dtype]
        collective = CollectiveOp(
            started.key, call, dtype, started.reduction.endswith(("sum", "avg"))
        )
        if result is not None:
            collective.received = tensors.count(result)
            old = started.old_values.get(id(result))
            if self.all and self.all[-1].key is started.key:
                # The results may be parts of one storage, which the last op has just written.
                old = self._memory.value_in(result) or old
            call.results.append(self._memory.commit(result, old, call, collective.received))
            call.results[0].value.contents = tensors.host_copy(result.untyped_storage())
        self._memory.calls.append(call)
        started.site.call = call
        self.all.append(collective)
        return collective


def _lowered(
    started: StartedCollective,
    kind: str,
    body: dict[str, Any] | None = None,
    names: tuple[str, ...] = (),
) -> Lowered:
    key = started.key
    reduction = f", reduce_op={started.reduction}" if started.reduction else ""
    text = f"group={key.group}, order={key.order}{reduction}"
    return Lowered(key.name, kind, body, (), names, text)


def _fill(leaf: Value, received: torch.Tensor, own: torch.Tensor | None, scale: float) -> None:
    others = received
    if own is not None:
        wide = tensors.TORCH_DTYPES[leaf.dtype]
        others = received.to(wide) - (own.to(wide) if scale == 1 else own.to(wide) * scale)
    others = bodies.finite_part(others)
    is_whole = others.untyped_storage().nbytes() == others.nbytes
    leaf.contents = (others if is_whole else others.clone()).untyped_storage()


def _is_bad(counts: Counts | None) -> bool:
    return counts is not None and counts.bad


def _total(parts: list[Counts | None]) -> Counts | None:
    known = [part for part in parts if part is not None]
    if not known:
        return None
    nan, posinf, neginf = (sum(part[field] or 0 for part in known) for field in range(3))
    return Counts(int(nan), int(posinf), int(neginf), max(part.max_abs or 0.0 for part in known))


def describe_collectives(numbered: list[tuple[int, CollectiveOp]]) -> dict[str, Any]:
    """The fields of a trace's summary. Each collective comes with the number of its op."""
    groups = {entry.key.group: entry.key.members for _, entry in numbered}
    return {
        "collectives": [entry.json(op) for op, entry in numbered],
        "groups": [
            {"name": name, "ranks": members}
            for name, members in groups.items()
            if members is not None
        ],
    }
