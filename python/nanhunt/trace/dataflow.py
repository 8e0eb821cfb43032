"""Reads a finished graph as a dataflow: what each value comes from, and where NaN and Inf went."""

import heapq
import math
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from nanhunt.trace.counts import Counts, measure_bytes
from nanhunt.trace.dtypes import DType
from nanhunt.trace.graph import NONE, Graph, StoredTensor, ValueId, View
from nanhunt.trace.layout import Layout

# The roles of outputs, in the order in which they count as symptoms.
_ROLES = ("loss", "gradient", "state", "returned", "fetched")
_MAX_CUSTOM_FUNCTION_OPS = 64
_MAX_CONDITION_OPS = 4096


class BadValue(NamedTuple):
    """A value with NaN or Inf on the way to the symptom."""

    sources: list[ValueId]
    is_birth: bool


class Dataflow:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._columns = columns = graph.op_columns
        self._first_operand = [0, *accumulate(columns["op_operands"])]
        self._first_result = [0, *accumulate(columns["op_results"])]
        self._producers = [op for op, n in enumerate(columns["op_results"]) for _ in range(n)]
        self.op_count = len(columns["op_site"])
        self.roles = {entry["view"].value: entry["role"] for entry in graph.inputs}
        # The leaves, pins and opaque results.
        self.stored = {x["value"]: graph.tensors[x["tensor"]] for x in graph.stored}
        for value, leaf in graph.leaves.items():
            if "tensor" in leaf:
                self.stored[value] = graph.tensors[leaf["tensor"]]
        self._measured: dict[ValueId, tuple[Counts, float]] = {}
        self._sizes: list[int] = []
        for value, base in enumerate(columns["result_base"]):
            self._sizes.append(self.layout(value).size if base == NONE else self.size(base))

    def producer(self, value: ValueId) -> int | None:
        return self._producers[value] if value >= 0 else None

    def site(self, op: int) -> dict[str, Any]:
        return self.graph.sites.entries[self._columns["op_site"][op]]

    def body(self, op: int) -> dict[str, Any] | None:
        number = self._columns["op_body"][op]
        return None if number == NONE else self.graph.bodies.entries[number]

    def results(self, op: int) -> range:
        return range(self._first_result[op], self._first_result[op + 1])

    def operands(self, op: int) -> list[View]:
        rows = range(self._first_operand[op], self._first_operand[op + 1])
        return [View(self._columns["operand_value"][x], self._layout("operand", x)) for x in rows]

    def layout(self, result: ValueId) -> Layout:
        return self._layout("result", result)

    def base(self, result: ValueId) -> ValueId | None:
        base = self._columns["result_base"][result]
        return None if base == NONE else base

    def size(self, value: ValueId) -> int:
        return self._sizes[value] if value >= 0 else self.graph.leaves[value]["size"]

    def dtype(self, value: ValueId) -> DType:
        return self.layout(value).dtype if value >= 0 else self.graph.leaves[value]["dtype"]

    def reads(self, op: int) -> list[ValueId]:
        """The op's operands, and the buffers that its results partly overwrite."""
        operands = self._columns["operand_value"][
            self._first_operand[op] : self._first_operand[op + 1]
        ]
        return [*operands, *(x for x in map(self.base, self.results(op)) if x is not None)]

    def operands_of(self, result: ValueId) -> list[View]:
        """The operands that this result depends on. One op may update all parameters at once."""
        op = self._producers[result]
        operands, body = self.operands(op), self.body(op)
        if body is None or len(self.results(op)) == 1:
            return operands
        slots, waiting = set(), [body["outputs"][result - self._first_result[op]]]
        while waiting:
            if (slot := waiting.pop()) not in slots:
                slots.add(slot)
                if slot >= len(operands):
                    waiting += body["nodes"][slot - len(operands)].get("args", ())
        return [operand for slot, operand in enumerate(operands) if slot in slots]

    def differentiated_by(self, value: ValueId) -> list[ValueId]:
        """For a backward op's result: the results of its forward op or custom function."""
        op = self.producer(value)
        if op is None or (first := self._columns["op_forward"][op]) == NONE:
            return []
        found = list(self.results(first))
        is_custom = self.site(op).get("gradient") == "custom"
        for later in range(
            first + 1, min(op, first + _MAX_CUSTOM_FUNCTION_OPS) if is_custom else 0
        ):
            if later in self._differentiated_ops or self.site(later)["phase"] != "forward":
                break
            if any(read in found for read in self.reads(later)):
                found += self.results(later)
        return found

    def ancestors(self, values: Iterable[ValueId]) -> set[ValueId]:
        """The values, and all that they were computed from."""
        found = set(values)
        for op in reversed(range(self.op_count)):
            if not found.isdisjoint(self.results(op)):
                found.update(self.reads(op))
        return found

    def descendants(self, values: Iterable[ValueId]) -> set[ValueId]:
        found = set(values)
        for op in range(self.op_count):
            if not found.isdisjoint(self.reads(op)):
                found.update(self.results(op))
        return found

    def recorded(self, result: ValueId) -> Counts | None:
        nan, posinf, neginf = (
            self._columns[f"result_{kind}"][result] for kind in Counts._fields[:3]
        )
        max_abs = self.graph.max_abs[result]
        return (
            None if nan == NONE else Counts(nan, posinf, neginf, max_abs if max_abs >= 0 else None)
        )

    def counts(self, value: ValueId) -> Counts:
        """The recorded counts. A leaf has none, so its tensor is read and counted."""
        while value >= 0:
            counts, base = self.recorded(value) or Counts(), self.base(value)
            if counts.bad or base is None or base < 0:
                return counts
            value = base
        if value not in self.stored or not self.dtype(value).is_inexact:
            return Counts()
        return self._counts_of_outputs.get(value) or self.measure(value)[0]

    def measure(self, value: ValueId) -> tuple[Counts, float]:
        """The counts and the norm of a stored value."""
        if value not in self._measured:
            tensor: StoredTensor = self.stored[value]
            self._measured[value] = measure_bytes(tensor.read(), tensor.dtype)
        return self._measured[value]

    def raising_op(self) -> int | None:
        """The op that raised. If the user's code raised, the last op that fetched a value."""
        if self.graph.raised is not None:
            return self.graph.raised["op"]
        if (self.graph.summary.get("symptom") or {}).get("kind") != "raised":
            return None
        latest = reversed(range(self.op_count))
        return next((op for op in latest if self.site(op).get("kind") == "fetch"), None)

    def trail(self) -> dict[ValueId, BadValue]:
        """The bad values that lead to the symptom, in the order of their ops.

        It walks back from the symptom by the recorded counts alone. For `y = exp(x)` with Inf,
        `z = y - y` with NaN and `loss = sum(z)`, it gives y and z, which are births, and loss.
        It must agree with `lib/blame/recorded_trail.cpp`.
        """
        found: dict[ValueId, BadValue] = {}
        followed_for_nan = set(self._symptoms())
        # Latest first, so that a value's readers have decided whether its NaN or its Inf matters.
        waiting = sorted(-value for value in followed_for_nan)
        while waiting:
            if (value := -heapq.heappop(waiting)) in found:
                continue
            own = self.counts(value)
            own = own if value in followed_for_nan else own._replace(nan=0)
            if own.bad:
                found[value] = self._bad_value(value, own)
                followed_for_nan.update(found[value].sources if own.nan else ())
                for source in found[value].sources:
                    heapq.heappush(waiting, -source)
        return dict(sorted(found.items()))

    def _layout(self, table: str, row: int) -> Layout:
        entry = self.graph.layouts.entries[self._columns[f"{table}_layout"][row]]
        return Layout(**entry, offset=self._columns[f"{table}_offset"][row])

    @cached_property
    def _differentiated_ops(self) -> set[int]:
        return set(self._columns["op_forward"])

    @cached_property
    def _counts_of_outputs(self) -> dict[ValueId, Counts]:
        """The recorded counts of whole outputs. A leaf that is an output need not be read."""
        return {
            view.value: Counts(**output["recorded"])
            for output in self.graph.outputs
            if "recorded" in output
            and (view := output["view"]).layout.size == self.size(view.value)
        }

    def _symptoms(self) -> list[ValueId]:
        if (op := self.raising_op()) is not None and (tested := self._floats_behind(op)):
            return tested
        symptom = self.graph.summary.get("symptom") or {}
        bad: dict[str, list[ValueId]] = {}
        for output in self.graph.outputs:
            value = output["view"].value
            counts = Counts(**output["recorded"]) if "recorded" in output else self.counts(value)
            is_named = output["role"] in _ROLES[:2] or output["name"] == symptom.get("name")
            if (counts.nan or (counts.bad and is_named)) and not output.get("excused"):
                bad.setdefault(output["role"], []).append(value)
        found = next((bad[role] for role in _ROLES if role in bad), [])
        for collective in self.graph.summary.get("collectives", ()):
            # A rank that sent NaN or Inf is at fault, even if its own outputs are finite.
            if symptom and Counts(**collective.get("sent", {})).bad:
                return [*found, *(x.value for x in self.operands(collective["op"]))]
        return found or [x for x, role in self.roles.items() if symptom and self.counts(x).nan]

    def _floats_behind(self, op: int) -> list[ValueId]:
        """The bad floats that an op read, directly or through a test such as `isnan`."""
        found, ops = [], [op]
        for each in ops:
            for value in self.reads(each):
                if self.dtype(value).is_inexact:
                    found += [value] * self.counts(value).bad
                elif value >= 0 and self._producers[value] not in ops:
                    ops += [self._producers[value]] * (len(ops) < _MAX_CONDITION_OPS)
        return found

    def _bad_value(self, value: ValueId, own: Counts) -> BadValue:
        op = self.producer(value)
        if op is None:
            return BadValue([], own.nan > 0 or self.roles.get(value) == "batch")
        if not (self.recorded(value) or Counts()).bad:
            return BadValue([x for x in (self.base(value),) if x is not None], False)
        bad = [x.value for x in self.operands_of(value) if self.counts(x.value).bad]
        with_nan = [x for x in bad if self.counts(x).nan]
        if own.nan and with_nan:
            # If the incoming gradient is NaN, follow it, and not a NaN in the local derivative.
            return BadValue([x for x in with_nan if self._is_incoming(op, x)] or with_nan, False)
        sources = [x for x in bad if self.counts(x)._replace(nan=0).bad]
        return BadValue(sources, own.nan > 0 or not (sources or self._fills_infinity(op)))

    def _fills_infinity(self, op: int) -> bool:
        nodes = (self.body(op) or {}).get("nodes", ())
        values = (node["value"] for node in nodes if node["op"] == "constant")
        return any(x in ("inf", "-inf", math.inf, -math.inf) for x in values)

    def _is_incoming(self, op: int, value: ValueId, carries: list[bool] | None = None) -> bool:
        """Whether `value` is a backward op's incoming gradient, and not a local derivative."""
        source, forwards = self.producer(value), self._columns["op_forward"]
        if source is None or source <= forwards[op]:
            return False
        if self.site(op)["phase"] != "backward" or self.site(source)["phase"] != "backward":
            return False
        return forwards[source] != forwards[op] or (carries or self._carries_gradient)[source]

    @cached_property
    def _carries_gradient(self) -> list[bool]:
        """For each op, whether it reads an incoming gradient."""
        carries = [False] * self.op_count
        for op in range(self.op_count):
            carries[op] = any(self._is_incoming(op, value, carries) for value in self.reads(op))
        return carries
