"""Tells data from the other tensors that a step makes out of Python's or NumPy's numbers."""

from collections import deque
from types import CodeType, FrameType

import numpy as np
import torch

from nanhunt.torch.capture.memory import DATASET_BYTES, Memory
from nanhunt.torch.core import tensors
from nanhunt.torch.core.log import CallSite, Lowered, Observed
from nanhunt.trace.source import is_user_file, local_variables

_COMPUTED = Lowered("computed outside PyTorch", "opaque")
# As for `torch.full`, its arguments say that the NaN may be a placeholder.
_FILLED = Lowered("filled in from Python or NumPy", "external", arguments="value=nan")
_MAX_EXPORTS = 8


class Literals:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # The last floats that left PyTorch, and whether a result of the step went to NumPy.
        self._exports: deque[Observed] = deque(maxlen=_MAX_EXPORTS)
        self._exported_result = False

    def note_export(self, observed: Observed, is_array: bool = False) -> None:
        if observed.counts is not None:
            self._exports.append(observed)
        self._exported_result |= is_array and observed.ref.value.producer is not None

    def add(self, tensor: torch.Tensor, site: CallSite, caller: FrameType) -> None:
        """Classifies the result of `torch.tensor`, `from_numpy` or a similar function."""
        counts = tensors.count(tensor) if tensor.nbytes <= DATASET_BYTES else None
        is_bad, has_nan = bool(counts and counts.bad), bool(counts and counts.nan)
        sources = [x.ref for x in self._exports if x.bad]
        is_all_nan = counts is not None and counts.nan == tensor.numel()
        if has_nan and _is_written_out(caller, is_all_nan):
            self._memory.adopt(tensor, site, _FILLED)
        elif is_bad and self._exports and (tensor.ndim or has_nan):
            # Blame goes on to an operand that was bad already.
            self._memory.adopt(tensor, site, _COMPUTED, sources or [self._exports[-1].ref])
        elif self._exported_result and tensor.ndim:
            # It may have been computed from that result, so it is no input of the step.
            self._memory.adopt(tensor, site)
        elif has_nan and _is_in_model(site) and not _was_given_data(caller):
            self._memory.adopt(tensor, site, _FILLED)
        else:
            self._memory.slot(tensor.untyped_storage()).is_literal = True


def _is_written_out(frame: FrameType, is_all_nan: bool) -> bool:
    """Whether the caller has the NaN as a constant. In user code, a few NaN may be planted data."""
    return (is_all_nan or not is_user_file(frame.f_code.co_filename)) and _spells_nan(frame.f_code)


def _spells_nan(code: CodeType) -> bool:
    """Whether the code mentions `math.nan`, `np.nan` or `float("nan")`."""
    texts = (x.lower() for x in code.co_consts if isinstance(x, str))
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return "nan" in code.co_names or "nan" in texts or any(map(_spells_nan, inner))


def _is_in_model(site: CallSite) -> bool:
    return site.scope is not None or site.phase != "forward"


def _was_given_data(frame: FrameType) -> bool:
    """Some models take arrays, and convert them themselves."""
    code, variables = frame.f_code, dict(local_variables(frame))
    given = (variables.get(name) for name in code.co_varnames[: code.co_argcount])
    return any(isinstance(value, np.ndarray | list | dict) for value in given)
