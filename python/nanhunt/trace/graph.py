"""A trace in memory, as a recorder builds it."""

from array import array
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanhunt.trace.counts import Counts
from nanhunt.trace.crop import slices_of, without_unread
from nanhunt.trace.dtypes import DType
from nanhunt.trace.json_numbers import to_json
from nanhunt.trace.layout import Layout
from nanhunt.trace.names import matches
from nanhunt.trace.statements import with_statements

FORMAT_VERSION = 1
NONE = -1
MAX_TRACE_BYTES = 4_000_000_000

# The file numbers leaves before results, but recorders meet them in any order. Until the graph is
# written, results count up from 0 and leaves count down from -2.
ValueId = int
_FIRST_LEAF = -2

_INTEGER_COLUMNS = (
    *("op_site", "op_body", "op_forward", "op_iteration", "op_operands", "op_results"),
    *("operand_value", "operand_layout", "operand_offset"),
    *("result_layout", "result_offset", "result_base"),
    *("result_nan", "result_posinf", "result_neginf"),
)

# Gives a tensor's bytes. A writer asks for one tensor at a time, and drops it before the next.
ReadBytes = Callable[[], NDArray[np.uint8]]


class View(NamedTuple):
    value: ValueId
    layout: Layout


class Result(NamedTuple):
    layout: Layout
    base: ValueId | None = None
    recorded: Counts | None = None


class Samples(NamedTuple):
    """What a loader batched into an input."""

    # The data set's index of each sample; empty if it has none.
    ids: Sequence[int] = ()
    # How many rows each sample takes, as a graph takes one for each edge; empty if each takes one.
    rows: Sequence[int] = ()


@dataclass(frozen=True)
class StoredTensor:
    dtype: DType
    size: int
    read: ReadBytes
    # Set if only a part of the buffer is stored. See "Omitted tensors" in docs/trace-format.md.
    excerpt: Mapping[str, Any] | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def json(self) -> dict[str, Any]:
        excerpt = {} if self.excerpt is None else {"excerpt": dict(self.excerpt)}
        return {"dtype": self.dtype, "size": self.size, **excerpt}


class Intermediates(NamedTuple):
    """Recomputes op results. A trace with no room for its leaves stores those near the birth."""

    # Calls the callback with each value. The bytes are valid only during that call.
    fetch: Callable[[Collection[ValueId], Callable[[ValueId, ReadBytes], None]], None]
    has: Callable[[ValueId], bool] = lambda value: True


class Table:
    """A list that holds each entry once."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self._numbers: dict[Hashable, int] = {}

    def add(self, entry: Any, key: Hashable | None = None) -> int:
        key = to_json(entry) if key is None else key
        number = self._numbers.setdefault(key, len(self.entries))
        if number == len(self.entries):
            self.entries.append(entry)
        return number


class Graph:
    def __init__(self) -> None:
        self.summary: dict[str, Any] = {"format": FORMAT_VERSION}
        self.history: list[Mapping[str, Any]] = []
        # The optimizers' hyperparameters in this step, as names and values.
        self.settings: list[tuple[str, float]] = []
        self.max_bytes = MAX_TRACE_BYTES
        # Whether the update was held back. It then cannot be at fault, even if its ops are here.
        self.is_held = False
        self.intermediates: Intermediates | None = None
        self.frames = Table()
        self.stacks = Table()
        self.sites = Table()
        self.bodies = Table()
        self.layouts = Table()
        self.iterations = Table()
        self.tensors: list[StoredTensor] = []
        self.leaves: dict[ValueId, dict[str, Any]] = {}
        self.inputs: list[dict[str, Any]] = []
        self.outputs: list[dict[str, Any]] = []
        self.stored: list[dict[str, Any]] = []
        self.regions: list[dict[str, Any]] = []
        # For each leaf that no op has read whole, the parts that were read. The rest is zeroed.
        self._reads: dict[ValueId, list[tuple[Layout, Any]]] = {}
        self.raised: dict[str, Any] | None = None
        self.op_columns = {name: array("q") for name in _INTEGER_COLUMNS}
        self.max_abs = array("d")

    def add_leaf(self, dtype: DType, size: int, read: ReadBytes | None) -> ValueId:
        """Without `read`, the leaf is memory that nothing has written."""
        leaf: dict[str, Any] = {"dtype": dtype, "size": size}
        value = _FIRST_LEAF - len(self.leaves)

        def read_used() -> NDArray[np.uint8]:
            assert read is not None
            reads = self._reads.get(value, [])
            is_sliced = any(slices is not None for _, slices in reads)
            return without_unread(read(), reads) if is_sliced else read()

        if read is not None:
            leaf["tensor"] = self._add_tensor(dtype, size, read_used)
            self._reads[value] = []
        self.leaves[value] = leaf
        return value

    def add_op(
        self,
        site: int,
        body: int | None,
        operands: Sequence[View],
        results: Sequence[Result],
        forward: int | None = None,
        iteration: Sequence[int] = (),
    ) -> tuple[int, range]:
        """Returns the op's number and the values of its results."""
        columns = self.op_columns
        number, first_value = len(columns["op_site"]), len(self.max_abs)
        columns["op_site"].append(site)
        columns["op_body"].append(NONE if body is None else body)
        columns["op_forward"].append(NONE if forward is None else forward)
        passes = tuple(iteration)
        columns["op_iteration"].append(self.iterations.add(passes, passes) if passes else NONE)
        columns["op_operands"].append(len(operands))
        columns["op_results"].append(len(results))
        for position, (value, layout) in enumerate(operands):
            if value in self._reads:
                slices = None if body is None else slices_of(self.bodies.entries[body], position)
                self._note_read(View(value, layout), slices)
            columns["operand_value"].append(value)
            columns["operand_layout"].append(self._add_layout(layout))
            columns["operand_offset"].append(layout.offset)
        for result in results:
            self._add_result(result)
            if result.recorded is not None and result.recorded.bad:
                self.summary.setdefault("first_bad_op", number)
        return number, range(first_value, first_value + len(results))

    def store(self, value: ValueId, dtype: DType, size: int, read: ReadBytes) -> None:
        """Keeps the real contents of a result: a pin, or the result of an opaque op."""
        self.stored.append({"value": value, "tensor": self._add_tensor(dtype, size, read)})

    def add_input(
        self,
        name: str,
        role: str,
        view: View,
        batch_axis: int = 0,
        *,
        guessed: bool = False,
        samples: Samples | None = None,
    ) -> None:
        if role != "batch":
            self._note_read(view)
        optional: dict[str, Any] = {"batch_axis": batch_axis, "guessed": guessed}
        if samples is not None:
            optional |= {"sample_ids": samples.ids, "sample_rows": samples.rows}
        given = {key: value for key, value in optional.items() if value}
        self.inputs.append({"name": name, "role": role, "view": view, **given})

    def add_output(
        self, name: str, role: str, view: View, recorded: Counts | None, excused: bool = False
    ) -> None:
        self._note_read(view)
        output: dict[str, Any] = {"name": name, "role": role, "view": view}
        if recorded is not None:
            output["recorded"] = recorded.json()
        if excused:
            output["excused"] = True
        self.outputs.append(output)

    def add_region(
        self, name: str, compiler: str, stack: int | None = None, *, redrawn: bool = False
    ) -> int:
        """Adds a compiled function. Returns the number that its sites take as their `region`."""
        region: dict[str, Any] = {"name": name, "compiler": compiler, "results": []}
        if stack is not None:
            region["stack"] = stack
        if redrawn:
            region["redrawn"] = True
        self.regions.append(region)
        return len(self.regions) - 1

    def add_compiled_result(self, region: int, name: str, view: View, recorded: Counts) -> None:
        """Notes the counts of a value in the compiled run, to compare with those of its ops."""
        self._note_read(view)
        result = {"name": name, "view": view, "recorded": recorded.json()}
        self.regions[region]["results"].append(result)

    def set_raised(self, op: int, error: BaseException) -> None:
        self.raised = {"op": op, "type": type(error).__name__, "message": str(error)}

    def amend(
        self, summary: Mapping[str, Any] | None, history: Sequence[Mapping[str, Any]]
    ) -> None:
        """Merges a watcher's fields into the summary. Notes are added; other fields replace.

        Three fields are not stored. The patterns under `ignored` excuse the outputs that they
        match, and `max_bytes` and `is_held` say which tensors to write.
        """
        fields = dict(summary or {})
        ignored = fields.pop("ignored", ())
        self.max_bytes = fields.pop("max_bytes", MAX_TRACE_BYTES)
        self.is_held = fields.pop("is_held", False)
        self.summary.update(
            fields, notes=[*self.summary.get("notes", ()), *fields.get("notes", ())]
        )
        self.history = list(history)
        for output in self.outputs:
            if output["role"] not in ("loss", "gradient") and matches(output["name"], ignored):
                output["excused"] = True

    def json(self) -> dict[str, Any]:
        """The fields that both forms of the file share."""
        frames, statements = with_statements(self.frames.entries, self.stacks.entries)
        graph = {
            "leaves": list(self.leaves.values()),
            "inputs": [self._with_view_json(entry) for entry in self.inputs],
            "outputs": [self._with_view_json(entry) for entry in self.outputs],
            "stored": [{**entry, "value": self._number(entry["value"])} for entry in self.stored],
            "frames": frames,
            "stacks": self.stacks.entries,
            "sites": self.sites.entries,
            "bodies": self.bodies.entries,
        }
        history = [dict(step) for step in self.history]
        optional = {
            "statements": statements,
            "regions": [
                {**region, "results": [self._with_view_json(x) for x in region["results"]]}
                for region in self.regions
            ],
            "raised": self.raised,
            "history": history,
            "settings": [{"name": x, "value": value} for x, value in dict.fromkeys(self.settings)],
        }
        return graph | {name: value for name, value in optional.items() if value}

    def columns(self) -> dict[str, NDArray[Any]]:
        """The ops, with values numbered as in the file."""
        columns: dict[str, NDArray[Any]] = {
            name: np.array(column, np.int64) for name, column in self.op_columns.items()
        }
        for name in ("operand_value", "result_base"):
            ids = columns[name]
            numbers = np.where(ids >= 0, ids + len(self.leaves), _FIRST_LEAF - ids)
            columns[name] = np.where(ids == NONE, NONE, numbers)
        columns["result_max_abs"] = np.array(self.max_abs, np.float64)
        return columns

    def _note_read(self, view: View, slices: Any = None) -> None:
        if view.value in self._reads:
            size = self.leaves[view.value]["size"]
            if slices is None and view.layout.is_dense and view.layout.size == size:
                del self._reads[view.value]
            else:
                self._reads[view.value].append((view.layout, slices))

    def _number(self, value: ValueId) -> int:
        return value + len(self.leaves) if value >= 0 else _FIRST_LEAF - value

    def _with_view_json(self, entry: dict[str, Any]) -> dict[str, Any]:
        value, (_, shape, strides, offset) = entry["view"]
        view = {"value": self._number(value), "shape": shape, "strides": strides, "offset": offset}
        return {**entry, "view": view}

    def _add_tensor(self, dtype: DType, size: int, read: ReadBytes) -> int:
        self.tensors.append(StoredTensor(dtype, size, read))
        return len(self.tensors) - 1

    def _add_layout(self, layout: Layout) -> int:
        entry = {"dtype": layout.dtype, "shape": layout.shape, "strides": layout.strides}
        return self.layouts.add(entry, layout[:3])

    def _add_result(self, result: Result) -> None:
        columns = self.op_columns
        self._reads.pop(NONE if result.base is None else result.base, None)
        counts = result.recorded or Counts(NONE, NONE, NONE)
        columns["result_layout"].append(self._add_layout(result.layout))
        columns["result_offset"].append(result.layout.offset)
        columns["result_base"].append(NONE if result.base is None else result.base)
        columns["result_nan"].append(counts.nan)
        columns["result_posinf"].append(counts.posinf)
        columns["result_neginf"].append(counts.neginf)
        self.max_abs.append(NONE if counts.max_abs is None else counts.max_abs)
