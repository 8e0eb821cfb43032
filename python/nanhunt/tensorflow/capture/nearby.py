"""Holds the values around a birth, for a trace that has no room for the model.

An eager step cannot be run again, so they have to be chosen as it goes.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from nanhunt.tensorflow.core import tensors
from nanhunt.tensorflow.core.values import Buffer, Call, Value
from nanhunt.tensorflow.internals import Tensor

# How many ops are followed from a birth, onward and back.
_REACH = 48


class Nearby:
    def __init__(self, room: int) -> None:
        self.held: dict[Buffer, NDArray[Any]] = {}
        self._room, self._whole_room = room, room
        self._recent: OrderedDict[Buffer, NDArray[Any]] = OrderedDict()
        self._recent_bytes = 0
        self._ops_to_follow = _REACH

    def note(self, call: Call, seen: Iterable[tuple[Value | None, Tensor | None]]) -> None:
        """`seen` has the call's operands and results, with their real tensors."""
        for value, tensor in seen:
            if value is not None and tensor is not None and value.buffer.contents is None:
                self._remember(value.buffer, tensor)
        if call.is_birth or _meets_gradient(call) or not call.results:
            self._ops_to_follow = _REACH
        is_bad = not call.results or any(value.is_bad for value in call.results)
        if is_bad and self._ops_to_follow > 0:
            self._ops_to_follow -= 1
            self._hold_around(call)
        while self._recent_bytes > self._whole_room // 2:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes

    def _remember(self, buffer: Buffer, tensor: Tensor) -> None:
        if buffer in self._recent:
            self._recent.move_to_end(buffer)
        elif buffer not in self.held:
            self._recent[buffer] = contents = tensors.array_of(tensor)
            self._recent_bytes += contents.nbytes

    def _hold_around(self, call: Call) -> None:
        buffers = [value.buffer for value in (*call.operands, *call.results[: call.is_birth])]
        own = len(buffers)
        for position, buffer in enumerate(buffers):
            # What lies further back leaves room for the operands of later ops.
            spare = 0 if position < own else self._whole_room // 2
            if buffer in self._recent and self._recent[buffer].nbytes <= self._room - spare:
                self.held[buffer] = contents = self._recent.pop(buffer)
                self._recent_bytes -= contents.nbytes
                self._room -= contents.nbytes
                if buffer.producer is not None and len(buffers) < own + _REACH:
                    buffers += [value.buffer for value in buffer.producer.operands]


def _meets_gradient(call: Call) -> bool:
    """Whether a gradient op is the first to be spoiled by a value of the forward pass."""
    makers = [value.buffer.producer for value in call.operands if value.is_bad]
    phases = {None if maker is None else maker.origin.role.phase for maker in makers}
    return call.origin.role.phase == "backward" and bool(phases) and "backward" not in phases
