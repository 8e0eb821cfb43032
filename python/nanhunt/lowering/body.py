"""Builds the body of an op from symbolic tensors. `docs/primitives.md` lists the nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nanhunt.trace.dtypes import DType
from nanhunt.trace.json_numbers import to_json
from nanhunt.trace.layout import Shape, is_row_major, reshaped_strides, row_major_strides

Scalar = bool | int | float | complex

_GIVE_BOOL = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite", "signbit"}
_GIVE_REAL = {"abs", "real", "imag"}
_ON_BITS = {"not", "and", "or", "xor"}
_ON_ORDERED = {"max", "min", "lt", "le", "gt", "ge"}
_ON_REAL_NUMBERS = {"sign", "rem", "pow"}
_ON_NUMBERS = {"neg", "abs", "add", "sub", "mul", "div"}


class BodyError(Exception):
    """The primitives cannot express what was asked."""


def _accepts(primitive: str, dtype: DType) -> bool:
    if primitive in ("eq", "ne"):
        return True
    if primitive in _ON_ORDERED:
        return not dtype.is_complex
    if primitive in _ON_BITS:
        return not dtype.is_inexact
    if primitive in _ON_NUMBERS:
        return dtype is not DType.BOOL
    if primitive in _ON_REAL_NUMBERS:
        return dtype.is_float or dtype.is_integer
    if primitive in ("shl", "shr"):
        return dtype.is_integer
    if primitive in ("real", "imag"):
        return dtype.is_complex
    if primitive in ("exp", "log", "sqrt"):
        return dtype.is_inexact
    return dtype.is_float


@dataclass(frozen=True)
class _Node:
    primitive: str
    args: tuple[int, ...]
    attributes: dict[str, Any]
    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class FinishedBody:
    json: dict[str, Any]
    # Which of the declared inputs remain, in order. The op's operands must be those.
    used_inputs: tuple[int, ...]


class Body:
    """The primitive nodes of one op, built by computing with symbolic tensors.

    body = Body()
    x = body.input(DType.FLOAT32, [4, 3])
    body.finish([x.transposed() + 1])  # Three nodes: view, constant and add.
    """

    def __init__(self) -> None:
        self._nodes: list[_Node] = []
        self._numbers: dict[tuple[str, tuple[int, ...], str], int] = {}
        self._inputs: list[int] = []

    def input(self, dtype: DType, shape: Sequence[int]) -> Sym:
        self._inputs.append(len(self._nodes))
        self._nodes.append(_Node("input", (), {}, dtype, tuple(shape)))
        return Sym(self, self._inputs[-1], dtype, tuple(shape))

    def constant(self, value: Scalar, dtype: DType, shape: Sequence[int] = ()) -> Sym:
        """The value is stored unrounded, so a report can show that 1e-8 became 0 in float16."""
        if dtype.is_complex:
            value = complex(value)
        elif isinstance(value, complex):
            raise BodyError(f"a complex constant of type {dtype.value}")
        elif dtype.is_float:
            value = float(value)
        else:
            value = bool(value) if dtype is DType.BOOL else int(value)
        attributes: dict[str, Any] = {"dtype": dtype, "value": value}
        if shape:
            attributes["shape"] = tuple(shape)
        return self.node("constant", [], dtype, shape, attributes)

    def iota(self, size: int, dtype: DType = DType.INT64) -> Sym:
        return self.node("iota", [], dtype, [size], {"dtype": dtype, "size": size})

    def node(
        self,
        primitive: str,
        args: Sequence[Sym],
        dtype: DType,
        shape: Sequence[int],
        attributes: dict[str, Any] | None = None,
    ) -> Sym:
        """Adds a node, unless the body has the same one already."""
        numbers = tuple(self._number(arg) for arg in args)
        attributes = {key: item for key, item in (attributes or {}).items() if item is not None}
        key = (primitive, numbers, to_json(attributes))
        if key not in self._numbers:
            self._numbers[key] = len(self._nodes)
            self._nodes.append(_Node(primitive, numbers, attributes, dtype, tuple(shape)))
        return Sym(self, self._numbers[key], dtype, tuple(shape))

    def finish(self, outputs: Sequence[Sym]) -> FinishedBody:
        """Gives the body's JSON, without the nodes and inputs that no output or check needs."""
        results = [self._number(output) for output in outputs]
        live = set(results)
        for number in reversed(range(len(self._nodes))):
            node = self._nodes[number]
            if number in live or node.primitive == "check":
                live.add(number)
                live.update(node.args)
        inputs = [number for number in self._inputs if number in live]
        computed = sorted(live.difference(inputs))
        renumbered = {old: new for new, old in enumerate(inputs + computed)}
        nodes = []
        for number in computed:
            node = self._nodes[number]
            args = {"args": [renumbered[arg] for arg in node.args]} if node.args else {}
            nodes.append({"op": node.primitive, **args, **node.attributes})
        input_nodes = [self._nodes[number] for number in inputs]
        json = {
            "inputs": [{"dtype": node.dtype, "shape": node.shape} for node in input_nodes],
            "nodes": nodes,
            "outputs": [renumbered[number] for number in results],
        }
        used = tuple(position for position, number in enumerate(self._inputs) if number in live)
        return FinishedBody(json, used)

    def _number(self, x: Sym) -> int:
        """The number of the node that holds `x`. Adds a `view` node if `x` rearranges it."""
        plain = x.offset == 0 and is_row_major(x.shape, x.strides)
        if plain and x.shape == self._nodes[x.source].shape:
            return x.source
        source = self._nodes[x.source]
        attributes: dict[str, Any] = {"shape": x.shape}
        if not plain and x.size > 0:
            attributes.update(strides=x.strides, offset=x.offset)
        whole = Sym(self, x.source, source.dtype, source.shape)
        return self.node("view", [whole], x.dtype, x.shape, attributes).source

    def materialize(self, x: Sym) -> Sym:
        """`x` as a node of its own, whose elements are in row-major order."""
        return Sym(self, self._number(x), x.dtype, x.shape)


def unify(*args: Operand) -> list[Sym]:
    """Turns scalars into constants of the one type that the tensors share."""
    tensors = [arg for arg in args if isinstance(arg, Sym)]
    if len({tensor.dtype for tensor in tensors}) != 1:
        raise BodyError(f"arguments must share one type: {args}")
    body, dtype = tensors[0].body, tensors[0].dtype
    return [arg if isinstance(arg, Sym) else body.constant(arg, dtype) for arg in args]


def elementwise(primitive: str, *args: Operand, **attributes: Any) -> Sym:
    tensors = unify(*args)
    dtype = tensors[0].dtype
    if not _accepts(primitive, dtype):
        raise BodyError(f"{primitive} does not take {dtype.value}")
    if primitive in _GIVE_BOOL:
        dtype = DType.BOOL
    elif primitive in _GIVE_REAL:
        dtype = dtype.real_type
    elif primitive == "complex":
        dtype = dtype.complex_type
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tensors[0].body.node(primitive, tensors, dtype, shape, attributes)


class Sym:
    """A symbolic tensor. It is a strided view of a node, so a chain of views costs one node."""

    def __init__(
        self,
        body: Body,
        source: int,
        dtype: DType,
        shape: Shape,
        strides: Shape | None = None,
        offset: int = 0,
    ) -> None:
        self.body = body
        self.source = source
        self.dtype = dtype
        self.shape = shape
        self.strides = row_major_strides(shape) if strides is None else strides
        self.offset = offset

    def __repr__(self) -> str:
        return f"{self.dtype.value}{list(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def axis(self, axis: int) -> int:
        """Counts a negative axis from the end."""
        if not -self.ndim <= axis < self.ndim:
            raise BodyError(f"{self} has no axis {axis}")
        return axis % self.ndim

    def to(self, dtype: DType, *, saturate: bool = False) -> Sym:
        """With `saturate`, a float beyond an integer type's range gives the limit, and NaN 0."""
        if dtype is self.dtype:
            return self
        attributes = {"dtype": dtype, "saturate": saturate or None}
        return self.body.node("convert", [self], dtype, self.shape, attributes)

    def widen(self) -> Sym:
        """Converts the floats narrower than float32 to float32, as most kernels do."""
        return self.to(self.dtype.compute_type)

    def full(self, value: Scalar, shape: Sequence[int] = ()) -> Sym:
        """A constant of this tensor's type."""
        return self.body.constant(value, self.dtype, shape)

    def restride(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Sym:
        """Another view of the same node, with strides in the units of `self.strides`."""
        offset = self.offset + shift
        return Sym(self.body, self.source, self.dtype, tuple(shape), tuple(strides), offset)

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Sym:
        """A strided view of this tensor's elements in row-major order."""
        flat = self if is_row_major(self.shape, self.strides) else self.body.materialize(self)
        return flat.restride(shape, strides, offset)

    def reshape(self, shape: Sequence[int]) -> Sym:
        shape = tuple(shape)
        if math.prod(shape) != self.size:
            raise BodyError(f"cannot reshape {self} to {shape}")
        strides = reshaped_strides(self.shape, self.strides, shape) if self.size else None
        if strides is None:
            return self.view(shape, row_major_strides(shape))
        return self.restride(shape, strides)

    def flatten(self) -> Sym:
        return self.reshape([self.size])

    def permute(self, order: Sequence[int]) -> Sym:
        shape = [self.shape[axis] for axis in order]
        return self.restride(shape, [self.strides[axis] for axis in order])

    def unpermute(self, order: Sequence[int]) -> Sym:
        """Undoes `permute(order)`."""
        return self.permute([order.index(axis) for axis in range(self.ndim)])

    def move_axis(self, source: int, destination: int) -> Sym:
        order = [axis for axis in range(self.ndim) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.permute(order)

    def transposed(self) -> Sym:
        """With the last two axes swapped."""
        return self.move_axis(-1, -2)

    def unsqueeze(self, axis: int) -> Sym:
        axis %= self.ndim + 1
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def squeeze(self, *axes: int) -> Sym:
        dropped = {self.axis(axis) for axis in axes}
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in dropped])

    def along(self, axis: int, ndim: int) -> Sym:
        """A vector, shaped to broadcast along one axis of a tensor with `ndim` axes."""
        return self.reshape([self.size if other == axis % ndim else 1 for other in range(ndim)])

    def broadcast(self, shape: Sequence[int]) -> Sym:
        if np.broadcast_shapes(self.shape, tuple(shape)) != tuple(shape):
            raise BodyError(f"cannot broadcast {self} to {shape}")
        axes = zip(self.shape, self.strides, strict=True)
        strides = [0 if size == 1 else stride for size, stride in axes]
        return self.restride(shape, [0] * (len(shape) - self.ndim) + strides)

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> Sym:
        chosen = range(self.shape[axis])[start:stop:step]
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = len(chosen)
        strides[axis] *= step
        return self.restride(shape, strides, chosen.start * self.strides[axis] if chosen else 0)

    def at(self, axis: int, position: int) -> Sym:
        """Picks one position along the axis, and drops the axis."""
        position %= self.shape[axis]
        return self.slice(axis, position, position + 1).squeeze(axis)

    def reverse(self, *axes: int) -> Sym:
        x = self
        for axis in axes:
            x = x.slice(axis, None, None, -1)
        return x

    def __neg__(self) -> Sym:
        return elementwise("neg", self)

    def __abs__(self) -> Sym:
        return elementwise("abs", self)

    def __invert__(self) -> Sym:
        return elementwise("not", self)

    def __add__(self, other: Operand) -> Sym:
        return elementwise("add", self, other)

    def __radd__(self, other: Scalar) -> Sym:
        return elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Sym:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Scalar) -> Sym:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Sym:
        return elementwise("mul", self, other)

    def __rmul__(self, other: Scalar) -> Sym:
        return elementwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Sym:
        """Rounds integers toward 0."""
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Scalar) -> Sym:
        return elementwise("div", other, self)

    def __and__(self, other: Operand) -> Sym:
        return elementwise("and", self, other)

    def __or__(self, other: Operand) -> Sym:
        return elementwise("or", self, other)

    def __lt__(self, other: Operand) -> Sym:
        return elementwise("lt", self, other)

    def __le__(self, other: Operand) -> Sym:
        return elementwise("le", self, other)

    def __gt__(self, other: Operand) -> Sym:
        return elementwise("gt", self, other)

    def __ge__(self, other: Operand) -> Sym:
        return elementwise("ge", self, other)


Operand = Sym | Scalar
