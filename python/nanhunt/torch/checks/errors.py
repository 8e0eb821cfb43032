"""Tells an exception about a bad value from the program's other exceptions."""

import re

import torch

from nanhunt.step.raises import RaiseSite, chain_of
from nanhunt.torch import internals
from nanhunt.torch.core import tensors
from nanhunt.torch.core.device_asserts import DeviceAssertError

# The messages of errors in shapes, types or memory, for which no value is to blame.
_ABOUT_CODE = re.compile(
    r"can't allocate memory|shapes? .*(multiplied|invalid|broadcast)|[Ss]izes? of tensor|"
    r"same (dtype|device)|expected scalar type|require grad|a second time|inplace operation"
)


def is_value_error(error: BaseException, is_in_step: bool = True) -> bool:
    return isinstance(error, Exception) and any(
        _rejects_value(x, is_in_step) for x in chain_of(error)
    )


def _rejects_value(error: BaseException, is_in_step: bool) -> bool:
    if isinstance(error, DeviceAssertError):
        return True
    site = RaiseSite(error)
    if site.is_statement:
        is_followed = site.follows_noted_test(is_in_step) or site.gives_up_on(torch.Tensor)
        # `torch.equal` and `torch.allclose` read a tensor where no hook sees it.
        variables = site.tested_variables() if site.counts(is_in_step) else ()
        return is_followed or any(map(_holds_nan, variables))
    is_kind = isinstance(error, RuntimeError | IndexError)
    is_kind &= not isinstance(error, torch.OutOfMemoryError)
    return is_kind and not _ABOUT_CODE.search(str(error))


def _holds_nan(value: object) -> bool:
    with internals.unrecorded():
        is_plain = isinstance(value, torch.Tensor) and tensors.is_plain(value)
        counts = tensors.count(value) if is_plain else None
    return counts is not None and counts.nan > 0
