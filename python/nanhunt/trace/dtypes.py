"""The element types of a trace."""

from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray


class DType(str, Enum):
    FLOAT64 = "float64"
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    BOOL = "bool"

    @cached_property
    def itemsize(self) -> int:
        return _SIZES_NUMPY_LACKS.get(self) or np.dtype(self.value).itemsize

    @property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def is_complex(self) -> bool:
        return "complex" in self.value

    @property
    def is_integer(self) -> bool:
        return "int" in self.value

    @property
    def is_inexact(self) -> bool:
        """Whether the type can hold a NaN."""
        return self.is_float or self.is_complex

    @property
    def compute_type(self) -> "DType":
        """float32 for the narrower floats, and otherwise the type itself."""
        return DType.FLOAT32 if self.is_float and self.itemsize < 4 else self

    @property
    def real_type(self) -> "DType":
        if not self.is_complex:
            return self
        return DType.FLOAT32 if self is DType.COMPLEX64 else DType.FLOAT64

    @property
    def complex_type(self) -> "DType":
        return DType.COMPLEX128 if self.real_type is DType.FLOAT64 else DType.COMPLEX64


_SIZES_NUMPY_LACKS = {DType.BFLOAT16: 2, DType.FLOAT8_E4M3FN: 1, DType.FLOAT8_E5M2: 1}


def decode(data: NDArray[np.uint8], dtype: DType) -> NDArray[Any]:
    """Reads raw bytes as numbers, widening the types that NumPy lacks."""
    if dtype is DType.BFLOAT16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype is DType.FLOAT8_E5M2:
        return (data.astype(np.uint16) << 8).view(np.float16)
    if dtype is DType.FLOAT8_E4M3FN:
        # Placed in a float16, the bits differ from their meaning by the two exponent biases.
        bits = data.astype(np.uint16)
        scaled = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).view(np.float16)
        return np.where((bits & 0x7F) == 0x7F, np.nan, scaled.astype(np.float32) * 256)
    return data.view(dtype.value)
