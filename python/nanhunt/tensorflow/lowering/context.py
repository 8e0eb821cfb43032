"""What a rule is given, and the helpers that all rules share.

A rule takes a `Context` and then a `Sym` for each input, where a variable stands for its contents.
It returns the results, and then the new contents of the variables that the op writes. A result may
have any shape of the right size, and may be left in float32: it is rounded once to the real type.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

from nanhunt.lowering.body import Body, BodyError, Sym
from nanhunt.tensorflow.core.tensors import DTYPES, TensorType
from nanhunt.trace.dtypes import DType
from nanhunt.trace.layout import Shape

# Whose kernels ran the op. They differ on bad indexes, and in what they accumulate in.
Kernels = Literal["cpu", "gpu", "xla"]


@dataclass
class Context:
    body: Body
    attrs: Mapping[str, Any]
    # Empty if the op raised.
    results: Sequence[TensorType]
    kernels: Kernels
    # Reads an input's real contents, such as an axis. The body is then valid only for that value.
    array: Callable[[Sym], NDArray[Any]]
    # Reads a result's real contents.
    result_array: Callable[[int], NDArray[Any]]
    stored: list[tuple[DType, NDArray[Any]]] = field(default_factory=list)

    @property
    def result(self) -> TensorType:
        if not self.results:
            raise BodyError("the op has no result")
        return self.results[0]

    @property
    def shape(self) -> Shape:
        return self.result.shape

    def flag(self, name: str) -> bool:
        return bool(self.attrs.get(name))

    def text(self, name: str, default: str = "") -> str:
        value = self.attrs.get(name) or default
        return value.decode() if isinstance(value, bytes) else value

    def dtype(self, name: str) -> DType:
        value = self.attrs[name]
        return DTYPES[getattr(value, "as_datatype_enum", value)]

    def integers(self, x: Sym) -> list[int]:
        return [int(item) for item in self.array(x).reshape(-1)]

    def integer(self, x: Sym) -> int:
        (only,) = self.integers(x)
        return only

    def zeros_from(self, first: int) -> list[Sym]:
        """Zeros for the results from `first` on, which are scratch memory or were not asked for."""
        return [self.body.constant(0, *result) for result in self.results[first:]]

    def store(self, dtype: DType, array: NDArray[Any]) -> Sym:
        """Adds an operand whose contents the trace stores, as it does a random draw."""
        self.stored.append((dtype, array))
        return self.body.input(dtype, array.shape)

    @property
    def gather_policy(self) -> dict[str, Any]:
        if self.kernels == "gpu":
            return {"out_of_range": "fill", "value": 0}
        return {"out_of_range": "clamp"} if self.kernels == "xla" else {}

    @property
    def scatter_policy(self) -> dict[str, Any]:
        return {} if self.kernels == "cpu" else {"out_of_range": "drop"}


def channels_first(op: Context, x: Sym) -> Sym:
    return x if is_channels_first(op) else x.move_axis(-1, 1)


def channels_back(op: Context, x: Sym) -> Sym:
    return x if is_channels_first(op) else x.move_axis(1, -1)


def is_channels_first(op: Context) -> bool:
    return op.text("data_format").startswith("NC")


def spatial(op: Context, per_axis: Sequence[int]) -> Shape:
    """Keeps the entries of the spatial axes, and drops those of the batch and the channels."""
    return tuple(per_axis[2:] if is_channels_first(op) else per_axis[1:-1])


def padding_of(
    op: Context, shape: Shape, sizes: Shape, strides: Shape, dilations: Shape
) -> tuple[Shape, Shape]:
    """The padding before and after each spatial axis of `shape`, for windows of `sizes`."""
    kind = op.text("padding")
    if kind == "EXPLICIT":
        amounts = op.attrs["explicit_paddings"]
        return spatial(op, amounts[::2]), spatial(op, amounts[1::2])
    totals = [
        max((-(-length // stride) - 1) * stride + (size - 1) * dilation + 1 - length, 0)
        for length, size, stride, dilation in zip(shape, sizes, strides, dilations, strict=True)
    ]
    totals = totals if kind == "SAME" else [0] * len(totals)
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
