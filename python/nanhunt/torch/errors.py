"""Tells PyTorch's answers to bad numbers from a program's other exceptions."""

import dis
import re

import torch

from nanhunt.trace.source import is_user_file

_KINDS = (RuntimeError, IndexError, ValueError, AssertionError, ArithmeticError)
_ABOUT_NUMBERS = re.compile(r"\bnans?\b|\binf\b|finite|the (constraint|support)", re.IGNORECASE)
# What an operator says of a mistake that no value is to blame for.
_ABOUT_CODE = re.compile(
    r"can't allocate memory|shapes? .*(multiplied|invalid|broadcast)|[Ss]izes? of tensor|"
    r"same (dtype|device)|expected scalar type|require grad|a second time|inplace operation"
)
_RAISE = dis.opmap["RAISE_VARARGS"]


def is_about_numbers(error: BaseException) -> bool:
    if not isinstance(error, _KINDS) or isinstance(error, torch.OutOfMemoryError):
        return False
    innermost = error.__traceback__
    while innermost is not None and innermost.tb_next is not None:
        innermost = innermost.tb_next
    if innermost is None:
        return True
    if error.__cause__ is not None:
        return is_about_numbers(error.__cause__)
    code = innermost.tb_frame.f_code
    # An operator's exception has no `raise` statement. A library's may wrap an operator's.
    if code.co_code[innermost.tb_lasti] == _RAISE:
        if is_user_file(code.co_filename):
            return False
        if _ABOUT_NUMBERS.search(str(error)):
            return True
    return isinstance(error, RuntimeError | IndexError) and not _ABOUT_CODE.search(str(error))
