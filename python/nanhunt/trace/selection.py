"""Chooses which tensors to keep when a trace exceeds its size limit."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nanhunt.trace.dataflow import BadValue, Dataflow
from nanhunt.trace.dtypes import DType
from nanhunt.trace.graph import ValueId

# The most ops that are selected along the trail, and back from each of those.
_MAX_DISTANCE = 64
# For an op with more results, such as a fused update, each result is selected on its own.
_FEW_RESULTS = 4
# Inputs up to this size are kept however far from the birth: indexes and settings tell much.
_SMALL_BYTES = 256 << 10
# Naming a cause needs about this many tensors of the size of the first bad one.
_TENSORS_FOR_A_CAUSE = 8
_MAX_OPS_TO_RECOMPUTE = 16
_STATE = ("parameter", "optimizer")
_NOT_ELEMENTWISE = frozenset(
    """
    iota view fold bitcast concat pad gather scatter nonzero reduce arg_reduce scan argsort dot conv
    conv_input_grad conv_weight_grad cholesky triangular_solve lu qr eigh svd ctc_loss ctc_loss_grad
    fft check
    """.split()  # noqa: SIM905
)

# The bytes that a number of elements of a type take in the file.
Cost = Callable[[DType, int], int]


class TensorSelection:
    """Selects the birth, the batch, small inputs, and then the nearest ops while there is room.

    To take an op is to keep what it reads. Its results then need no room, since the replay
    recomputes them. For `h = x @ w; y = exp(h); z = y / y` with the birth at `exp`, taking `exp`
    keeps h. Taking the division costs nothing more, and taking the product keeps x and w.
    """

    def __init__(self, flow: Dataflow, room: int, cost: Cost) -> None:
        self.kept: set[ValueId] = set()
        # The value that first went bad, the bytes of its op's operands, and whether they fit.
        self.birth: ValueId | None = None
        self.needed_bytes = 0
        self.has_birth = True
        # If set, each value of the birth's size is cut to an excerpt of this many elements.
        self.excerpt_length: int | None = None
        self._flow, self._room, self._cost = flow, room, cost
        self._whole_room = room
        self._computed: set[ValueId] = set()
        # The results whose operands are kept or can be recomputed.
        self._taken: set[ValueId] = set()

        trail, raising = flow.trail(), flow.raising_op()
        birth = next((value for value in trail if trail[value].is_birth), next(iter(trail), None))
        if birth is not None:
            self._take_birth(birth)
        if raising is not None:
            self._take_raising_op(raising)
        self._take_smallest((x for x in flow.stored if flow.roles.get(x) == "batch"), room // 4)
        self._take_smallest((x for x in flow.stored if self._is_small_input(x)), room // 8)
        onward = [] if birth is None else _onward_from(birth, trail)
        factors = (x for value in onward for x in self._factors_if_masked(value))
        self._take_smallest(filter(self._is_obtainable, set(factors)), room // 8)
        reached = set(onward)
        seeds = [
            (distance, each)
            for distance, value in enumerate(onward[:_MAX_DISTANCE])
            for each in _with_sources(value, trail, reached)
        ]
        seeds += [(at + 1, x) for at, value in seeds for x in flow.differentiated_by(value)]
        seeds += [(1, value) for value in (flow.reads(raising) if raising is not None else ())]
        # Ops with large weights come last, since one weight could crowd out many activations.
        self._take_nearest(seeds, trail, takes_weights=False)
        self._take_nearest(seeds, trail, takes_weights=True)

    def is_excerpt(self, value: ValueId) -> bool:
        has_excerpts = self.excerpt_length is not None and self.birth is not None
        return has_excerpts and self._flow.size(value) == self._flow.size(self.birth or 0)

    def _bytes(self, values: Iterable[ValueId]) -> int:
        flow, length = self._flow, self.excerpt_length or 0
        sizes = ((x, length if self.is_excerpt(x) else flow.size(x)) for x in set(values))
        return sum(self._cost(flow.dtype(value), size) for value, size in sizes)

    def _keep(self, values: Iterable[ValueId], freed: Iterable[ValueId] = ()) -> bool:
        new, freed = set(values) - self.kept, set(freed)
        cost = self._bytes(new) - self._bytes(freed)
        if cost > self._room:
            return False
        self._room -= cost
        self.kept = (self.kept | new) - freed
        return True

    def _take_birth(self, value: ValueId) -> None:
        flow, self.birth = self._flow, value
        dtype, size = flow.dtype(value), flow.size(value)
        operands = [value] if value < 0 else [x.value for x in flow.operands_of(value)]
        self.needed_bytes = self._bytes(operands)
        count = 1 if value < 0 else _TENSORS_FOR_A_CAUSE
        if self._cost(dtype, size) * count > self._room and self._is_elementwise(value):
            unit = self._cost(dtype, 1024) / 1024
            length = int(self._room / (4 * _TENSORS_FOR_A_CAUSE * unit))
            self.excerpt_length = length if 0 < length < size else None
        self.has_birth = self._take(value, takes_weights=True)

    def _take_raising_op(self, op: int) -> None:
        """Keeps its smallest operands first: a bad index can be found without the table."""
        reads = self._flow.reads(op)
        for value in sorted(reads, key=lambda value: self._bytes([value])):
            self._keep([value] * self._is_obtainable(value))
        essential = [x for x in reads if self._flow.dtype(x).is_integer] or reads
        lacks_room = any(self._is_obtainable(x) and x not in self.kept for x in essential)
        if self.birth is None and lacks_room:
            self.has_birth, self.needed_bytes = False, self._bytes(essential)

    def _factors_if_masked(self, value: ValueId) -> list[ValueId]:
        """Both factors, if `value` is a product with a mask. They explain a 0 * NaN."""
        flow = self._flow
        op = flow.producer(value)
        body = None if op is None else flow.body(op)
        if op is None or body is None or flow.site(op)["phase"] != "forward":
            return []
        if [x["op"] for x in body["nodes"] if x["op"] not in ("view", "convert")] != ["mul"]:
            return []
        factors = flow.reads(op)
        masks = (x for x in factors if not flow.dtype(x).is_inexact or flow.counts(x).max_abs == 1)
        return factors if any(not flow.counts(x).bad for x in masks) else []

    def _is_small_input(self, value: ValueId) -> bool:
        op = self._flow.producer(value)
        is_pin = op is not None and self._flow.body(op) is not None
        return not is_pin and self._bytes([value]) <= _SMALL_BYTES

    def _take_smallest(self, values: Iterable[ValueId], room: int) -> None:
        chosen = []
        room = min(room, self._room)
        for cost, value in sorted((self._bytes([x]), x) for x in values if not self.is_excerpt(x)):
            room -= cost
            if room >= 0:
                chosen.append(value)
        self._keep(chosen)

    def _take_nearest(
        self, seeds: list[tuple[int, ValueId]], trail: dict[ValueId, BadValue], takes_weights: bool
    ) -> None:
        waiting, seen = sorted(seeds), set()
        while waiting:
            distance, value = heapq.heappop(waiting)
            sources = trail[value].sources if value in trail else ()
            # Blame can pass through a bad value only if all of its bad sources were taken too.
            if value in seen or not self._taken.issuperset(sources):
                continue
            seen.add(value)
            if self._take(value, takes_weights) and value >= 0 and distance < _MAX_DISTANCE:
                for read in self._reads_of(value):
                    heapq.heappush(waiting, (distance + 1, read))

    def _reads_of(self, value: ValueId) -> list[ValueId]:
        flow = self._flow
        op = flow.producer(value)
        assert op is not None
        if len(flow.results(op)) <= _FEW_RESULTS:
            return flow.reads(op)
        bases = (base for base in (flow.base(value),) if base is not None)
        return [*(operand.value for operand in flow.operands_of(value)), *bases]

    def _take(self, value: ValueId, takes_weights: bool, depth: int = 0) -> bool:
        """Keeps what it takes to compute the value, or the value itself if it is a leaf."""
        flow = self._flow
        op = flow.producer(value)
        if value in self._taken:
            return True
        reads = [value] if op is None else self._reads_of(value)
        if any(map(self.is_excerpt, (value, *reads))) and not self._is_elementwise(value):
            return False
        needed = [x for x in reads if x in flow.stored or (x >= 0 and x not in self._computed)]
        has_weights = any(map(self._is_weight, needed))
        if not takes_weights and any(self._is_weight(x) and x not in self.kept for x in needed):
            return False
        for missing in [x for x in needed if not self._is_obtainable(x)]:
            if depth == _MAX_OPS_TO_RECOMPUTE or not self._take(missing, takes_weights, depth + 1):
                return False
            needed = [x for x in needed if x != missing]
        results: Sequence[ValueId] = () if op is None else flow.results(op)
        can_run = op is not None and flow.body(op) is not None and len(results) <= _FEW_RESULTS
        if not can_run:
            results = results if len(results) <= _FEW_RESULTS else [value]
            if not all(map(self._is_obtainable, results)):
                return False
            needed += results
        # The result of an op with large weights stays stored, so the replay can skip that op.
        is_cheap = can_run and not has_weights
        freed = [x for x in results if is_cheap and x in self.kept and x not in flow.stored]
        if not self._keep(needed, freed):
            return False
        self._taken.update((value, *results))
        self._computed.update(results if can_run else ())
        return True

    def _is_obtainable(self, value: ValueId) -> bool:
        source = self._flow.graph.intermediates
        return value in self._flow.stored or (value >= 0 and bool(source and source.has(value)))

    def _is_weight(self, value: ValueId) -> bool:
        is_state = self._flow.roles.get(value) in _STATE
        return is_state and self._bytes([value]) > min(_SMALL_BYTES, self._whole_room // 16)

    def _is_elementwise(self, value: ValueId) -> bool:
        """Whether an excerpt of the value can be computed from the same excerpt of its operands."""
        flow = self._flow
        op = flow.producer(value)
        if op is None:
            return True
        body, layout = flow.body(op), flow.layout(value)
        if (
            body is None
            or flow.base(value) is not None
            or not all(map(_is_elementwise_node, body["nodes"]))
        ):
            return False
        large = (x for x in flow.operands_of(value) if flow.size(x.value) == flow.size(value))
        return all(operand.layout[1:] == layout[1:] for operand in large)


def _onward_from(birth: ValueId, trail: dict[ValueId, BadValue]) -> list[ValueId]:
    """The part of the trail that follows from this birth. One birth is enough to name a fault."""
    reached = {birth: None}
    for value, (sources, _) in trail.items():
        if any(source in reached for source in sources):
            reached[value] = None
    return list(reached)


def _with_sources(
    value: ValueId, trail: dict[ValueId, BadValue], known: set[ValueId]
) -> list[ValueId]:
    """The value and its bad sources outside `known`, such as a -Inf mask, if they are few."""
    found = [value]
    for each in found:
        found += [x for x in trail[each].sources if x not in known and x not in found]
        if len(found) > _MAX_OPS_TO_RECOMPUTE:
            return [value]
    return found


def _is_elementwise_node(node: dict[str, Any]) -> bool:
    repeats_one = node["op"] == "view" and not any(node.get("strides", (1,)))
    return repeats_one or node["op"] not in _NOT_ELEMENTWISE
