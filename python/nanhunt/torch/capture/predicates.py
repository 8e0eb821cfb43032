"""Finds the NaN and Inf that a program has tested, as in `if (y > 0).all()`."""

from collections.abc import Sequence
from typing import Any

from nanhunt.torch.capture.memory import Memory
from nanhunt.torch.core.log import Observed, OpCall, Value
from nanhunt.torch.core.operators import FINITENESS_TESTS, OperatorInfo, tensors_in
from nanhunt.trace.dtypes import DType

_PREDICATES = {
    *("eq", "ne", "lt", "le", "gt", "ge", "equal", "allclose", "isclose"),
    *FINITENESS_TESTS,
}


class Predicates:
    """Follows a comparison of a bad tensor through boolean ops, to where Python reads it."""

    def __init__(self, memory: Memory) -> None:
        # The bad tensor behind the last test that Python read.
        self.found: Observed | None = None
        self._memory = memory
        # Maps each boolean value that depends on a bad tensor to that tensor.
        self._bad_source: dict[Value, Observed] = {}

    def concerns(self, info: OperatorInfo) -> bool:
        return bool(self._bad_source) or info.base_name in _PREDICATES

    def note(
        self, call: OpCall, info: OperatorInfo | None = None, args: Sequence[Any] = ()
    ) -> None:
        sources = [self._bad_source[x.value] for x in call.operands if x.value in self._bad_source]
        if info is not None and info.base_name in _PREDICATES and not info.written:
            values = ((x, self._memory.value_in(x)) for x in tensors_in(args))
            computed = (x for x, value in values if value is not None and value.producer)
            sources += [x for x in map(self._memory.observe, computed) if x is not None and x.bad]
        if sources and not call.results:
            self.found = sources[0]
        for result in call.results if sources else ():
            if result.value.dtype is DType.BOOL:
                self._bad_source[result.value] = sources[0]
