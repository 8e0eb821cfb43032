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
from nanhunt.torch.collectives.table import Form, Kind, Piece
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import Call, Lowered, Observed, Origin, Ref, Value
from nanhunt.torch.core.operators import OperatorInfo, tensors_in
from nanhunt.trace.counts import Counts
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Layout


class Label(NamedTuple):
    """What names a collective alike on all its ranks."""

    name: str
    group: str
    # None for a group of all ranks.
    members: list[int] | None
    order: int


class Numbering:
    """Counts the collectives of each group. The ranks must start theirs at the same point."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def label(self, info: OperatorInfo, form: Form, arguments: dict[str, Any]) -> Label:
        group = groups.group_in(arguments[str(collectives.group_argument(info))])
        name, members = group.group_name, groups.members_of(group)
        if form.kind in collectives.POINT_TO_POINT:
            ends = [arguments.get("src", group.rank()), arguments.get("dst", group.rank())]
            name = f"{name}:{ends[0]}>{ends[1]}"
            members = members and [members[end] for end in ends]
        elif group.size() == groups.place_in_world().get("world_size"):
            members = None
        self._counts[name] += 1
        return Label(info.name, name, members, self._counts[name] - 1)


@dataclass(eq=False)
class Exchange:
    """One op of a collective."""

    label: Label
    call: Call
    dtype: DType
    sums: bool = False
    sent: Counts | None = None
    received: Counts | None = None
    # What was sent, where part of it is summed on other ranks only.
    scattered: Ref | None = None

    def note_if_scattered(self, given: Ref, received_size: int) -> None:
        if given.layout.size > received_size and self.call.origin.phase == "backward":
            self.scattered = given

    def is_fault(self, counts: Counts | None) -> bool:
        """An infinity that is only passed on may be a mask."""
        return counts is not None and (counts.bad if self.sums else counts.nan > 0)

    def json(self, op: int) -> dict[str, Any]:
        name, group, _, order = self.label
        entry = {"op": op, "name": name, "group": group, "order": order, "dtype": self.dtype}
        counts = {"sent": self.sent, "received": self.received}
        known = {key: value.json() for key, value in counts.items() if value is not None}
        return {**entry, "sums": self.sums, **known}


@dataclass
class Started:
    """A collective that is about to run."""

    label: Label
    form: Form
    arguments: dict[str, Any]
    origin: Origin
    place: int
    reduction: str
    # What each rank's part is multiplied by. None unless the collective is a plain sum or mean.
    scale: float | None
    given: list[Observed]
    # Copies of what is about to be summed.
    summands: list[torch.Tensor]
    old_values: dict[int, Value | None]


class Exchanges:
    def __init__(self, memory: Memory, attribution: Attribution) -> None:
        self.all: list[Exchange] = []
        self._memory = memory
        self._attribution = attribution
        # Only a step that is written needs the leaves that hold the other ranks' parts.
        self._leaves_to_fill: list[Callable[[], None]] = []
        self._needless_pins: list[Value] = []
        # The results that replay can give, and a second run of the kernels cannot.
        self.unpinned: dict[Value, torch.UntypedStorage] = {}

    def scattered_faults(self) -> list[Exchange]:
        """Bad gradients that were sent to be summed, though perhaps not into this rank's shard."""
        scattering = (entry for entry in self.all if entry.scattered is not None)
        return [entry for entry in scattering if entry.is_fault(entry.sent)]

    def begin(
        self, info: OperatorInfo, form: Form, arguments: dict[str, Any], label: Label
    ) -> Started | None:
        given = list(tensors_in(arguments.get(str(form.given))))
        written = collectives.results_of(form, arguments, None)
        if not all(tensors.is_plain(x) and x.numel() for x in (*given, *written)):
            return None
        origin = self._attribution.sight(info)
        observed = [Observed(self._memory.read(x), tensors.count(x)) for x in given]
        if origin.phase == "forward" and any(x.ref.value.owner is not None for x in observed):
            # The program sums its gradients by hand.
            origin.phase = "backward"
        old_values = {id(x): self._memory.prepare_write(x) for x in written}
        group = groups.group_in(arguments[str(collectives.group_argument(info))])
        reduction = groups.reduction_in(arguments.get("reduce_op", ""))
        scale = None
        if form.kind is Kind.REDUCE and given[0].dtype is not torch.bool:
            scale = {"sum": 1, "avg": 1 / group.size()}.get(reduction)
        summands = [x.to("cpu", copy=True) for x in given] if scale else []
        place = group.rank()
        return Started(
            label, form, arguments, origin, place, reduction, scale, observed, summands, old_values
        )

    def finish(self, started: Started, results: list[torch.Tensor]) -> None:
        kind = started.form.kind
        if kind is Kind.RECEIVE:
            for tensor in results:
                lowered = _lowered(started, "opaque")
                arrived = partial(self._note_arrival, started.label)
                self._memory.expect(tensor, lowered, started.origin, arrived)
        elif kind is Kind.OTHER or kind is Kind.SEND or (kind is Kind.REDUCE and not started.scale):
            self._log_opaque(started, results)
        else:
            for piece in collectives.pieces_of(
                started.form, started.arguments, results, started.place
            ):
                self._log_piece(started, piece)

    def fill_leaves(self) -> None:
        while self._leaves_to_fill:
            self._leaves_to_fill.pop()()

    def drop_needless_pins(self) -> None:
        for value in self._needless_pins:
            if value.contents is not None:
                self.unpinned[value], value.contents = value.contents, None

    def _note_arrival(self, label: Label, call: Call) -> None:
        result = call.results[0]
        self.all.append(Exchange(label, call, result.value.dtype, received=result.counts))

    def _log_opaque(self, started: Started, results: list[torch.Tensor]) -> None:
        operands = [observed.ref for observed in started.given]
        sent = _total([observed.counts for observed in started.given])
        if not results and operands:
            call = Call(_lowered(started, "fetch"), started.origin, operands, [])
            self._add(started, call, None).sent = sent
        for result in results:
            call = Call(_lowered(started, "opaque"), started.origin, list(operands), [])
            exchange = self._add(started, call, result)
            exchange.sent = sent
            if started.form.kind is Kind.REDUCE and len(operands) == 1:
                exchange.note_if_scattered(operands[0], result.numel())

    def _log_piece(self, started: Started, piece: Piece) -> None:
        dtype, shape = tensors.DTYPES[piece.result.dtype], tuple(piece.result.shape)
        own = None if piece.given is None else started.given[piece.given]
        own_shape = None if own is None else tuple(own.ref.layout.shape)
        if started.scale:
            body = bodies.sum_body(dtype, own_shape, shape, piece.chunk, started.scale)
        else:
            body = bodies.gather_body(dtype, own_shape, shape, piece.chunk)
        operands = [] if own is None else [own.ref]
        others = Value(DType(body["inputs"][-1]["dtype"]), piece.result.numel())
        if len(operands) < len(body["inputs"]):
            operands.append(Ref(others, Layout.row_major(others.dtype, shape)))
        names = ("this rank", "other ranks")[own is None :][: len(operands)]
        call = Call(_lowered(started, "compute", body, names), started.origin, operands, [])
        exchange = self._add(started, call, piece.result)
        exchange.sent = None if own is None else own.counts

        result = call.results[0]
        result.value.owner = None if own is None else own.ref.value.owner
        assert result.value.contents is not None
        received = tensors.view_of(result.value.contents, result.layout)
        if not started.scale:
            self._leaves_to_fill.append(partial(_fill, others, received, None, 1))
            self._needless_pins += [] if _is_bad(exchange.received) else [result.value]
        elif own is not None and piece.given is not None:
            summand = started.summands[piece.given].reshape(-1, *shape)[piece.chunk]
            self._leaves_to_fill.append(partial(_fill, others, received, summand, started.scale))
            exchange.note_if_scattered(own.ref, others.size)

    def _add(self, started: Started, call: Call, result: torch.Tensor | None) -> Exchange:
        dtype = call.operands[0].layout.dtype if result is None else tensors.DTYPES[result.dtype]
        exchange = Exchange(started.label, call, dtype, started.reduction.endswith(("sum", "avg")))
        if result is not None:
            exchange.received = tensors.count(result)
            old = started.old_values.get(id(result))
            if self.all and self.all[-1].label is started.label:
                # The results may be parts of one storage, which the last op has just written.
                old = self._memory.value_in(result) or old
            call.results.append(self._memory.commit(result, old, call, exchange.received))
            call.results[0].value.contents = tensors.host_copy(result.untyped_storage())
        self._memory.calls.append(call)
        started.origin.call = call
        self.all.append(exchange)
        return exchange


def _lowered(
    started: Started, kind: str, body: dict[str, Any] | None = None, names: tuple[str, ...] = ()
) -> Lowered:
    label = started.label
    reduction = f", reduce_op={started.reduction}" if started.reduction else ""
    text = f"group={label.group}, order={label.order}{reduction}"
    return Lowered(label.name, kind, body, (), names, text)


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


def describe_exchanges(numbered: list[tuple[int, Exchange]]) -> dict[str, Any]:
    """The fields of a trace's summary. Each exchange comes with the number of its op."""
    groups = {entry.label.group: entry.label.members for _, entry in numbered}
    return {
        "collectives": [entry.json(op) for op, entry in numbered],
        "groups": [
            {"name": name, "ranks": members}
            for name, members in groups.items()
            if members is not None
        ],
    }
