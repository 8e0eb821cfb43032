"""Adds ops to the trace's graph as the program runs, with their counts and pins."""

import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nanhunt.jax.capture.values import Birth, StackedRows, Value
from nanhunt.jax.core import arrays, devices, kernels
from nanhunt.jax.core.arrays import Host
from nanhunt.jax.core.program import Fill, Loop, Op, Scan, Var
from nanhunt.jax.core.sources import Frames, Region, Source, Sources
from nanhunt.jax.lowering import lower
from nanhunt.lowering import primitives as p
from nanhunt.lowering.body import Body, BodyError
from nanhunt.step.recorder import RecorderOptions
from nanhunt.trace.counts import Counts
from nanhunt.trace.graph import Graph, Result, View
from nanhunt.trace.layout import Layout

# A scan's rows are joined this many at a time, so that no op has thousands of operands.
_JOINED_ROWS = 64
# A loop may make a harmless infinity in each iteration.
_MAX_PINNED_ITERATIONS = 64

_logger = logging.getLogger("nanhunt")


@dataclass
class _OpTemplate:
    """What all runs of an op share."""

    site: int
    body: int | None
    # The positions of the inputs and outputs that the trace has.
    operands: Sequence[int]
    layouts: list[Layout | None]
    # How many of the op's constants are NaN or Inf, as in `where(mask, x, -inf)`.
    literal_counts: Counts
    numbers: dict[tuple[int, ...], int] = field(default_factory=dict)
    latest: int | None = None
    births: int = 0


class Exporter:
    def __init__(
        self,
        sources: Sources,
        options: RecorderOptions,
        label_readers: set[Op],
        scopes: Mapping[Op, str],
        maps: Mapping[Op, Any],
        may_differ: bool,
    ) -> None:
        """`may_differ`: the step has callbacks or RNG ops that may give other values this time."""
        self.graph = Graph()
        self.unpinned = 0
        # Called with each result as it is made.
        self.on_result: Callable[[Value], None] = lambda value: None
        self._sources, self._may_differ = sources, may_differ
        self._label_readers = label_readers
        self._scopes, self._maps = scopes, maps
        self._pin_room = options.pin_bytes
        self._templates: dict[Op, _OpTemplate] = {}
        self._shared: dict[Hashable, int] = {}
        self._frames: dict[tuple[int, int], int] = {}
        self._regions: dict[Region, int] = {}
        self._leaf_count = 0

    def leaf(self, var: Var, data: Host, role: str | None = None) -> Value:
        """A leaf with a role is also listed as an input, under a made-up name."""
        if var.dtype is None:
            return Value(None, data)
        number = self.graph.add_leaf(var.dtype, var.size, partial(arrays.to_bytes, data))
        view = View(number, Layout.row_major(var.dtype, var.shape))
        if role is not None:
            self._leaf_count += 1
            self.graph.add_input(f"{role}.{self._leaf_count}", role, view)
        return Value(view, data, is_stored=True)

    def constant(self, fill: Fill) -> Value:
        data = kernels.filled(fill)
        scalar = self.leaf(
            Var(fill.jax_type, ()), kernels.filled(Fill(fill.jax_type, (), fill.value))
        )
        if scalar.view is None:
            return Value(None, data)
        layout = scalar.view.layout._replace(shape=fill.shape, strides=(0,) * len(fill.shape))
        return Value(View(scalar.view.value, layout), data, is_stored=True)

    def fetch(
        self, name: str, source: Source, values: Sequence[Value], iteration: tuple[int, ...]
    ) -> int | None:
        """Gives the op's number."""
        if not (views := [value.view for value in values if value.view is not None]):
            return None
        site = self._shared_site(name, source, kind="fetch")
        return self.graph.add_op(site, None, views, [], iteration=iteration)[0]

    def skipped_iterations(
        self, loop: Loop, operands: Sequence[Value], var: Var, data: Host, at: tuple[int, ...]
    ) -> Value:
        """An opaque op for one result of the iterations that are not recorded."""
        if var.dtype is None:
            return Value(None, data)
        name = "scan" if isinstance(loop, Scan) else "while_loop"
        site = self._shared_site(name, loop.source, kind="opaque")
        layout, counts = Layout.row_major(var.dtype, var.shape), arrays.count(data, var.dtype)
        views = [operand.view for operand in operands if operand.view is not None]
        _, ids = self.graph.add_op(site, None, views, [Result(layout, None, counts)], None, at)
        value = Value(View(ids[0], layout), data, counts)
        value.birth = next((operand.birth for operand in operands if operand.birth), None)
        value.store(self.graph)
        return value

    def op(
        self,
        op: Op,
        operands: Sequence[Value],
        computed: kernels.OpResults,
        iteration: tuple[int, ...],
    ) -> list[Value]:
        template = self._templates.get(op) or self._template(op)
        data, counts = computed
        views: list[Any] = [operands[position].view for position in template.operands]
        results = [
            Result(layout, None, own)
            for layout, own in zip(template.layouts, counts, strict=True)
            if layout is not None
        ]
        forward = None if op.forward is None else self._number(op.forward, iteration)
        number, ids = self.graph.add_op(
            template.site, template.body, views, results, forward, iteration
        )
        if op.gradient is None:
            template.numbers[iteration] = template.latest = number
        fresh = iter(ids)
        values = [
            Value(None if layout is None else View(next(fresh), layout), own, counted)
            for layout, own, counted in zip(template.layouts, data, counts, strict=True)
        ]
        for value in values:
            self.on_result(value)
            if template.body is None and value.view is not None:
                value.store(self.graph)
        if bad := [value for value in values if value.counts is not None and value.counts.bad]:
            self._trace_back(bad, operands, template, Birth(op, iteration))
        return values

    def pin(self, value: Value) -> None:
        value = value.whole or value
        if value.is_stored or value.view is None:
            return
        if value.data.nbytes > self._pin_room:
            self.unpinned += self._pin_room > 0
            return
        self._pin_room -= value.data.nbytes
        value.data = value.data.copy()
        value.store(self.graph)

    def join(self, stacked: StackedRows) -> Value:
        """The rows as one value."""
        if stacked.joined is None:
            parts = [_with_leading_axis(row) for row in stacked.rows]
            while len(parts) > 1:
                starts = range(0, len(parts), _JOINED_ROWS)
                parts = [self._concat(parts[at : at + _JOINED_ROWS], stacked) for at in starts]
            stacked.joined = parts[0]
        return stacked.joined

    def _concat(self, parts: list[Value], stacked: StackedRows) -> Value:
        data = np.concatenate([part.data for part in parts])
        views = [part.view for part in parts if part.view is not None]
        if not views:
            return Value(None, data)
        dtype = views[0].layout.dtype
        key = (dtype, *(view.layout.shape for view in views))
        if key not in self._shared:
            body = Body()
            joined = p.concat([body.input(dtype, view.layout.shape) for view in views], 0)
            self._shared[key] = self.graph.bodies.add(body.finish([joined]).json)
        layout, counts = Layout.row_major(dtype, data.shape), arrays.count(data, dtype)
        site = self._shared_site("scan", stacked.scan.source)
        results = [Result(layout, None, counts)]
        _, ids = self.graph.add_op(site, self._shared[key], views, results, None, stacked.iteration)
        value = Value(View(ids[0], layout), data, counts)
        value.birth = next((part.birth for part in parts if part.birth), None)
        self.on_result(value)
        return value

    def _trace_back(
        self, bad: list[Value], operands: Sequence[Value], template: _OpTemplate, here: Birth
    ) -> None:
        """Sets the birth of bad results. If it is this op, the operands are pinned."""
        makes_nan = any(value.counted().nan for value in bad)
        with_nan = [value for value in operands if value.counted().nan]
        with_inf = [value for value in operands if value.counted().inf]
        earlier = with_nan or ([] if makes_nan else with_inf)
        for value in bad:
            value.birth = earlier[0].birth if earlier else here
        if (
            earlier
            or template.literal_counts.nan
            or (template.literal_counts.inf and not makes_nan)
        ):
            return
        template.births += 1
        if template.births <= _MAX_PINNED_ITERATIONS:
            for value in operands:
                self.pin(value)

    def _number(self, forward: Op, iteration: tuple[int, ...]) -> int | None:
        """The forward op's number in the same iteration. JAX may have hoisted either op."""
        template = self._templates.get(forward)
        if template is None:
            return None
        for depth in range(len(iteration), 0, -1):
            if (number := template.numbers.get(iteration[:depth])) is not None:
                return number
        return template.latest

    def _template(self, op: Op) -> _OpTemplate:
        try:
            finished = lower(op, op in self._label_readers)
            flushing = {} if devices.keeps_denormals() else {"flush_denormals": True}
            body, used = self.graph.bodies.add(finished.json | flushing), finished.used_inputs
        except BodyError as reason:
            _logger.debug("%s is opaque: %s", op.name, reason)
            body, used = None, tuple(at for at, var in enumerate(op.inputs) if var.dtype)
        written = op.forward if op.forward is not None and op.gradient == "rule" else op
        site = self._site(
            op.name,
            written.source,
            op.source.region,
            phase=op.phase,
            scope=self._scopes.get(written),
            kind=None if body is not None else "opaque",
            gradient=op.gradient,
            maps=self._maps.get(op),
        )
        layouts = [
            None if var.dtype is None else Layout.row_major(var.dtype, var.shape)
            for var in op.outputs
        ]
        literal_counts = Counts(sum(map(math.isnan, op.fills)), sum(map(math.isinf, op.fills)))
        template = self._templates[op] = _OpTemplate(site, body, used, layouts, literal_counts)
        return template

    def _shared_site(self, name: str, source: Source, kind: str | None = None) -> int:
        key = (name, source, kind)
        if key not in self._shared:
            backward = source.stage == "transposed"
            self._shared[key] = self._site(
                name,
                source,
                source.region,
                phase="backward" if backward else "forward",
                gradient="accumulate" if backward and kind != "fetch" else None,
                maps=[{"kind": "pmap", "index": device} for device in source.devices],
                kind=kind,
            )
        return self._shared[key]

    def _site(self, name: str, source: Source, region: Region | None, **fields: Any) -> int:
        site: dict[str, Any] = {"name": name, "stack": self._stack(source.stack)}
        if region is not None:
            if region not in self._regions:
                stack = self._stack(region.stack)
                self._regions[region] = self.graph.add_region(
                    region.name, "xla", stack, redrawn=self._may_differ
                )
            site["region"] = self._regions[region]
        return self.graph.sites.add(site | {key: text for key, text in fields.items() if text})

    def _stack(self, stack: Frames) -> int:
        for frame in stack:
            if frame not in self._frames:
                self._frames[frame] = self.graph.frames.add(self._sources.describe(*frame))
        frames = [self._frames[frame] for frame in stack]
        return self.graph.stacks.add(frames, tuple(frames))


def _with_leading_axis(row: Value) -> Value:
    view = row.view
    if view is not None:
        dtype, shape, strides, offset = view.layout
        view = View(view.value, Layout(dtype, (1, *shape), (0, *strides), offset))
    value = Value(view, row.data[None], row.counts)
    value.whole, value.birth = row.whole or row, row.birth
    return value
