"""Tells PyTorch's answers to bad numbers from a program's other exceptions."""

import dis
import re

import torch

from nanhunt.trace.source import is_user_file

_KINDS = (RuntimeError, IndexError, ValueError, AssertionError, ArithmeticError)
_ABOUT_NUMBERS = re.compile(r"\bnans?\b|\binf\b|finite", re.IGNORECASE)
_RAISE = dis.opmap["RAISE_VARARGS"]


def is_about_numbers(error: BaseException) -> bool:
    if not isinstance(error, _KINDS) or isinstance(error, torch.OutOfMemoryError):
        return False
    innermost = error.__traceback__
    while innermost is not None and innermost.tb_next is not None:
        innermost = innermost.tb_next
    if innermost is None or _ABOUT_NUMBERS.search(str(error)):
        return True
    if error.__cause__ is not None:
        return is_about_numbers(error.__cause__)
    code = innermost.tb_frame.f_code
    # An operator's exception has no `raise` statement. A library's may wrap an operator's.
    if code.co_code[innermost.tb_lasti] == _RAISE:
        return not is_user_file(code.co_filename) and isinstance(error, RuntimeError | IndexError)
    is_torch_kind = isinstance(error, RuntimeError | IndexError)
    return is_torch_kind and "can't allocate memory" not in str(error)
