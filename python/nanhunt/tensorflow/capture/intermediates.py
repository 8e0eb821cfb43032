"""Keeps the values around a birth, for a partial trace that has no room for the model.

An eager step cannot be run again, so they have to be chosen while it runs.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.values import Buffer, RecordedOp, Value
from nanhunt.tensorflow.internals import Tensor

# How many ops are followed from a birth, forwards and backwards.
_MAX_DISTANCE = 48


class IntermediateCache:
    """Caches recent values, and moves those near a birth to `kept`, up to `budget` bytes."""

    def __init__(self, budget: int) -> None:
        self.kept: dict[Buffer, NDArray[Any]] = {}
        self._free_bytes, self._budget = budget, budget
        self._recent: OrderedDict[Buffer, NDArray[Any]] = OrderedDict()
        self._recent_bytes = 0
        self._ops_to_follow = _MAX_DISTANCE

    def add(self, op: RecordedOp, seen: Iterable[tuple[Value | None, Tensor | None]]) -> None:
        """`seen` has the call's operands and results, with their real tensors."""
        for value, tensor in seen:
            if value is not None and tensor is not None and value.buffer.contents is None:
                self._remember(value.buffer, tensor)
        if op.is_birth or _is_first_bad_gradient(op) or not op.results:
            self._ops_to_follow = _MAX_DISTANCE
        is_bad = not op.results or any(value.is_bad for value in op.results)
        if is_bad and self._ops_to_follow > 0:
            self._ops_to_follow -= 1
            self._keep_around(op)
        while self._recent_bytes > self._budget // 2:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes

    def _remember(self, buffer: Buffer, tensor: Tensor) -> None:
        if buffer in self._recent:
            self._recent.move_to_end(buffer)
        elif buffer not in self.kept:
            self._recent[buffer] = contents = tensors.array_of(tensor)
            self._recent_bytes += contents.nbytes

    def _keep_around(self, op: RecordedOp) -> None:
        buffers = [value.buffer for value in (*op.operands, *op.results[: op.is_birth])]
        own = len(buffers)
        for position, buffer in enumerate(buffers):
            # Earlier values may use only half the budget, to leave room for the operands of later
            # ops.
            spare = 0 if position < own else self._budget // 2
            if buffer in self._recent and self._recent[buffer].nbytes <= self._free_bytes - spare:
                self.kept[buffer] = contents = self._recent.pop(buffer)
                self._recent_bytes -= contents.nbytes
                self._free_bytes -= contents.nbytes
                if buffer.producer is not None and len(buffers) < own + _MAX_DISTANCE:
                    buffers += [value.buffer for value in buffer.producer.operands]


def _is_first_bad_gradient(op: RecordedOp) -> bool:
    """Whether this backward op gets its NaN or Inf only from the forward pass."""
    makers = [value.buffer.producer for value in op.operands if value.is_bad]
    phases = {None if maker is None else maker.context.role.phase for maker in makers}
    return op.context.role.phase == "backward" and bool(phases) and "backward" not in phases
