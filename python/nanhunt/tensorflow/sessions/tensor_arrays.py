"""Emulates the tensor arrays and stacks of TensorFlow 1's loops, which last for only one run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nanhunt.tensorflow import internals
from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.internals import Tensor


class OpRunner(NamedTuple):
    attrs: Mapping[str, Any]
    # Takes an op's type, its inputs, the number of its results, and its attributes by name.
    run: Callable[..., list[Tensor]]
    constant: Callable[[Any, Any], Tensor]


@dataclass
class _Array:
    size: int
    type_number: int
    element_shape: Any
    items: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[bytes, "_Array"] = field(default_factory=dict)
    # For a gradient array: its forward array. Writes to a gradient array accumulate.
    forward: "_Array | None" = None

    def put(self, runner: OpRunner, index: int, item: Tensor) -> None:
        if self.forward is not None and index in self.items:
            (item,) = runner.run("AddN", [self.items[index], item], N=2, T=self.type_number)
        self.items[index], self.size = item, max(self.size, index + 1)

    def get(self, runner: OpRunner, index: int) -> Tensor:
        if index in self.items:
            return self.items[index]
        if not 0 <= index < self.size:
            message = f"Tried to read from index {index} but array size is: {self.size}"
            raise tf.errors.InvalidArgumentError(None, None, message)
        known = (self.forward or self).items
        like = known.get(index, next(iter(known.values()), None))
        shape = self.element_shape if like is None else internals.shape_of(like)
        return runner.constant(np.zeros(shape), self.type_number)


def _integers(tensor: Tensor) -> Any:
    return tensors.array_of(tensor).tolist()


def _new(runner: OpRunner, size: Tensor) -> list[Any]:
    array = _Array(_integers(size), runner.attrs["dtype"], runner.attrs["element_shape"])
    return [array, runner.constant(0, "float32")]


def _gradient(runner: OpRunner, array: _Array, flow: Tensor) -> list[Any]:
    new = _Array(array.size, array.type_number, array.element_shape, forward=array)
    return [array.gradients.setdefault(runner.attrs["source"], new), flow]


def _write(runner: OpRunner, array: _Array, index: Tensor, item: Tensor, flow: Tensor) -> list[Any]:
    array.put(runner, _integers(index), item)
    return [flow]


def _scatter(
    runner: OpRunner, array: _Array, indices: Tensor, whole: Tensor, flow: Tensor
) -> list[Any]:
    count = len(_integers(indices))
    rows = runner.run("Unpack", [whole], count, num=count, T=array.type_number, axis=0)
    for index, row in zip(_integers(indices), rows, strict=True):
        array.put(runner, index, row)
    return [flow]


def _gather(runner: OpRunner, array: _Array, indices: Tensor, _flow: Tensor) -> list[Any]:
    items = [array.get(runner, index) for index in _integers(indices)]
    if not items:
        return [runner.constant(np.zeros([0, *runner.attrs["element_shape"]]), array.type_number)]
    return runner.run("Pack", items, N=len(items), T=array.type_number, axis=0)


def _split(
    runner: OpRunner, array: _Array, whole: Tensor, lengths: Tensor, flow: Tensor
) -> list[Any]:
    count, inputs = len(_integers(lengths)), [whole, lengths, runner.constant(0, "int32")]
    types = {"T": array.type_number, "Tlen": internals.type_number(lengths)}
    for index, piece in enumerate(runner.run("SplitV", inputs, count, num_split=count, **types)):
        array.put(runner, index, piece)
    return [flow]


def _concat(runner: OpRunner, array: _Array, _flow: Tensor) -> list[Any]:
    items, axis = (
        [array.get(runner, index) for index in range(array.size)],
        runner.constant(0, "int32"),
    )
    lengths = runner.constant([internals.shape_of(item)[0] for item in items], "int64")
    if len(items) > 1:
        types = {"T": array.type_number, "Tidx": internals.type_number(axis)}
        items = runner.run("ConcatV2", [*items, axis], N=len(items), **types)
    return [*items, lengths]


def _push(_runner: OpRunner, stack: list[Tensor], item: Tensor) -> list[Any]:
    stack.append(item)
    return [item]


OPS: dict[str, Callable[..., list[Any]]] = {
    "TensorArrayV3": _new,
    "TensorArrayGradV3": _gradient,
    "TensorArrayWriteV3": _write,
    "TensorArrayReadV3": lambda runner, array, index, _: [array.get(runner, _integers(index))],
    "TensorArrayScatterV3": _scatter,
    "TensorArrayGatherV3": _gather,
    "TensorArraySplitV3": _split,
    "TensorArrayConcatV3": _concat,
    "TensorArraySizeV3": lambda runner, array, _: [runner.constant(array.size, "int32")],
    "TensorArrayCloseV3": lambda runner, array: [],
    "StackV2": lambda runner, size: [[]],
    "StackPushV2": _push,
    "StackPopV2": lambda runner, stack: [stack.pop()],
    "StackCloseV2": lambda runner, stack: [],
}
