"""Finds the NaN and Inf that a program has tested, as in `if (y > 0).all()`."""

from collections.abc import Sequence
from typing import Any

from nanhunt.torch.capture.memory import Memory
from nanhunt.torch.core.log import Call, Observed, Value
from nanhunt.torch.core.operators import OperatorInfo, tensors_in
from nanhunt.trace.dtypes import DType

_TESTS = {
    *("eq", "ne", "lt", "le", "gt", "ge", "equal", "allclose", "isclose"),
    *("isnan", "isinf", "isfinite", "isposinf", "isneginf"),
}


class Tested:
    def __init__(self, memory: Memory) -> None:
        # What lay behind the last such test that Python read.
        self.found: Observed | None = None
        self._memory = memory
        # For each bool that comes of testing a result with NaN or Inf: that result.
        self._behind: dict[Value, Observed] = {}

    def concerns(self, info: OperatorInfo) -> bool:
        return bool(self._behind) or info.base_name in _TESTS

    def note(self, call: Call, info: OperatorInfo | None = None, args: Sequence[Any] = ()) -> None:
        behind = [self._behind[x.value] for x in call.operands if x.value in self._behind]
        if info is not None and info.base_name in _TESTS and not info.written:
            values = ((x, self._memory.value_in(x)) for x in tensors_in(args))
            computed = (x for x, value in values if value is not None and value.producer)
            behind += [x for x in map(self._memory.observe, computed) if x is not None and x.bad]
        if behind and not call.results:
            self.found = behind[0]
        for result in call.results if behind else ():
            if result.value.dtype is DType.BOOL:
                self._behind[result.value] = behind[0]
