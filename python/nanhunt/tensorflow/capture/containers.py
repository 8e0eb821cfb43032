"""Follows values through tensor lists and optionals, in which loops and branches store tensors.

Inside a function, a `tf.TensorArray` is such a list. Storing and loading an item records no op.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.events import OpEvent
from nanhunt.tensorflow.core.tensors import VARIANT, TensorType
from nanhunt.tensorflow.core.values import Buffer, RecordedOp, Value
from nanhunt.tensorflow.internals import Tensor
from nanhunt.trace.counts import count_array


class _Builder(Protocol):
    """The part of `Builder` that containers use."""

    def lookup(self, tensor: Tensor) -> Any: ...

    def bind(self, tensor: Tensor, value: Any) -> None: ...

    def bind_constants(self, results: Sequence[Tensor]) -> None: ...

    def value_of(self, tensor: Tensor) -> Value | None: ...

    def emit(
        self, event: OpEvent, operands: Sequence[Value | None], results: Sequence[TensorType]
    ) -> RecordedOp: ...


@dataclass(frozen=True)
class Container:
    """Each item is a value, another container, or None for zeros."""

    items: tuple[Any, ...] = ()


class Containers:
    def __init__(self, builder: _Builder) -> None:
        self._builder = builder
        self._handlers: dict[str, Callable[..., None]] = {
            "EmptyTensorList": self._empty,
            "OptionalNone": self._empty,
            "TensorListReserve": self._reserve,
            "OptionalFromValue": self._wrap,
            "TensorListFromTensor": self._from_tensor,
            "TensorListScatterV2": self._scatter_anew,
            "TensorListSplit": self._split,
            "AddN": self._add,
            "AddV2": self._add,
        }
        # The ops whose first input is a container.
        self._methods: dict[str, Callable[..., None]] = {
            "OptionalGetValue": self._unwrap,
            "TensorListPushBack": self._push,
            "TensorListPopBack": self._pop,
            "TensorListSetItem": self._set,
            "TensorListGetItem": self._get,
            "TensorListStack": self._stack,
            "TensorListGather": self._gather,
            "TensorListConcatV2": self._concat,
            "TensorListScatterIntoExistingList": self._scatter,
            "TensorListResize": self._resize,
            "ZerosLike": self._zeros_like,
        }

    def handle(self, event: OpEvent) -> bool:
        """Returns false for any other op, and for a container that came from outside the step."""
        kind = event.kind
        if event.error is not None:
            return False
        if kind in self._handlers and internals.type_number(event.outputs[0]) == VARIANT:
            self._handlers[kind](event, *event.inputs)
            return True
        container = self._builder.lookup(event.inputs[0]) if event.inputs else None
        if not isinstance(container, Container):
            return False
        if kind in self._methods:
            self._methods[kind](event, list(container.items), *event.inputs[1:])
        elif kind in ("TensorListLength", "TensorListElementShape", "OptionalHasValue"):
            self._builder.bind_constants(event.outputs)
        else:
            return False
        return True

    def _give(self, event: OpEvent, items: Sequence[Any]) -> None:
        self._builder.bind(event.outputs[0], Container(tuple(items)))

    def _item(self, tensor: Tensor) -> Any:
        return self._builder.lookup(tensor) or self._builder.value_of(tensor)

    def _take(self, event: OpEvent, item: Any, result: Tensor) -> None:
        kind = tensors.type_of(result)
        if item is None and kind is not None:
            item = self._zeros(event, kind)
        if item is not None:
            self._builder.bind(result, item)

    def _op(
        self, event: OpEvent, kind: str, operands: Sequence[Value], results: Sequence[TensorType]
    ) -> list[Value]:
        attrs = ("axis", 0)
        node = event.node._replace(operand_names=())
        op = self._builder.emit(
            replace(event, kind=kind, attrs=attrs, node=node), operands, results
        )
        op.kind = event.kind
        return [op.add_result(*result) for result in results]

    def _zeros(self, event: OpEvent, kind: TensorType) -> Value:
        like = Value(Buffer(kind.dtype, 0), kind.shape)
        return self._op(event, "ZerosLike", [like], [kind])[0]

    def _rows(self, event: OpEvent, tensor: Tensor) -> list[Any]:
        whole = self._builder.value_of(tensor)
        if whole is None or not whole.shape[0]:
            return [None] * internals.shape_of(tensor)[0]
        kind = TensorType(whole.buffer.dtype, whole.shape[1:])
        rows = self._op(event, "Unpack", [whole], [kind] * whole.shape[0])
        if kind.dtype.is_inexact:
            contents = tensors.array_of(tensor)
            for position, row in enumerate(rows):
                row.buffer.counts = count_array(contents[position, ...])
        return rows

    def _join(self, event: OpEvent, kind: str, items: Sequence[Any]) -> None:
        result = tensors.type_of(event.outputs[0])
        if result is None:
            return
        if items:
            row = TensorType(result.dtype, result.shape[1:])
            zeros: Any = self._zeros(event, row) if None in items else None
            (joined,) = self._op(event, kind, [item or zeros for item in items], [result])
        else:
            joined = self._zeros(event, result)
        joined.buffer.counts = tensors.count(event.outputs[0])
        self._builder.bind(event.outputs[0], joined)

    def _empty(self, event: OpEvent, *_: Tensor) -> None:
        self._give(event, ())

    def _reserve(self, event: OpEvent, _shape: Tensor, count: Tensor) -> None:
        self._give(event, [None] * _integer(count))

    def _wrap(self, event: OpEvent, *parts: Tensor) -> None:
        self._give(event, [self._item(part) for part in parts])

    def _unwrap(self, event: OpEvent, items: list[Any]) -> None:
        for item, result in zip(items, event.outputs, strict=False):
            self._take(event, item, result)

    def _from_tensor(self, event: OpEvent, tensor: Tensor, _shape: Tensor) -> None:
        self._give(event, self._rows(event, tensor))

    def _split(self, event: OpEvent, tensor: Tensor, _shape: Tensor, lengths: Tensor) -> None:
        whole = self._builder.value_of(tensor)
        if whole is not None:
            sizes = tensors.array_of(lengths).tolist()
            pieces = [TensorType(whole.buffer.dtype, (size, *whole.shape[1:])) for size in sizes]
            self._give(event, self._op(event, "SplitRows", [whole], pieces))

    def _scatter_anew(
        self, event: OpEvent, tensor: Tensor, indices: Tensor, _shape: Tensor, count: Tensor
    ) -> None:
        self._scatter(event, [None] * max(_integer(count), 0), tensor, indices)

    def _scatter(self, event: OpEvent, items: list[Any], tensor: Tensor, indices: Tensor) -> None:
        for index, row in zip(tensors.array_of(indices), self._rows(event, tensor), strict=True):
            _place(items, int(index), row)
        self._give(event, items)

    def _push(self, event: OpEvent, items: list[Any], tensor: Tensor) -> None:
        self._give(event, [*items, self._item(tensor)])

    def _pop(self, event: OpEvent, items: list[Any], _shape: Tensor) -> None:
        self._take(event, items.pop(), event.outputs[1])
        self._give(event, items)

    def _set(self, event: OpEvent, items: list[Any], index: Tensor, tensor: Tensor) -> None:
        _place(items, _integer(index), self._item(tensor))
        self._give(event, items)

    def _get(self, event: OpEvent, items: list[Any], index: Tensor, _shape: Tensor) -> None:
        self._take(event, items[_integer(index)], event.outputs[0])

    def _stack(self, event: OpEvent, items: list[Any], _shape: Tensor) -> None:
        self._join(event, "Pack", items)

    def _gather(self, event: OpEvent, items: list[Any], indices: Tensor, _shape: Tensor) -> None:
        self._join(event, "Pack", [items[index] for index in tensors.array_of(indices)])

    def _concat(self, event: OpEvent, items: list[Any], *_: Tensor) -> None:
        if None not in items:
            self._join(event, "JoinRows", items)
        self._builder.bind_constants(event.outputs[1:])

    def _resize(self, event: OpEvent, items: list[Any], count: Tensor) -> None:
        size = _integer(count)
        self._give(event, items[:size] + [None] * (size - len(items)))

    def _zeros_like(self, event: OpEvent, items: list[Any]) -> None:
        self._give(event, [None] * len(items))

    def _add(self, event: OpEvent, *terms: Tensor) -> None:
        containers = [self._builder.lookup(term) for term in terms]
        if all(isinstance(container, Container) for container in containers):
            self._builder.bind(event.outputs[0], self._sum(event, containers))

    def _sum(self, event: OpEvent, terms: Sequence[Any]) -> Any:
        present = [term for term in terms if term is not None]
        if len(present) < 2:
            return present[0] if present else None
        if isinstance(present[0], Container):
            columns = zip(*(term.items for term in present if term.items), strict=False)
            return Container(tuple(self._sum(event, column) for column in columns))
        kind = TensorType(present[0].buffer.dtype, present[0].shape)
        return self._op(event, "AddN", present, [kind])[0]


def _integer(tensor: Tensor) -> int:
    return int(tensors.array_of(tensor).item())


def _place(items: list[Any], index: int, item: Any) -> None:
    items += [None] * (index + 1 - len(items))
    items[index] = item
