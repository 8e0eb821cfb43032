"""A Triton kernel that PyTorch is not told about, as Liger's are."""

import triton
import triton.language as tl


@triton.jit
def _axpb(x, y, a, b, size, KEEP: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = a * tl.load(x + at, mask=at < size) + b
    if KEEP:
        value += tl.load(y + at, mask=at < size)
    tl.store(y + at, value, mask=at < size)


def axpb(x, y, a, keep, b):
    _axpb[(triton.cdiv(x.numel(), 64),)](x, y, a, b, x.numel(), keep, 64)
    return y
