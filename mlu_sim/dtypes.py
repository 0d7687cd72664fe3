"""The number formats that the chip stores."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
UINT16: DType = np.dtype(np.uint16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

FLOATS = (FLOAT16, BFLOAT16, FLOAT32)
INTEGERS = (INT8, UINT8, INT16, UINT16, INT32, INT64)
STORED = {dtype.name: dtype for dtype in (BOOL, *INTEGERS, *FLOATS)}

# uint8 and uint16 go through the same multipliers as their signed twins.
MATRIX_FORMATS = {
    INT8: "int8",
    UINT8: "int8",
    INT16: "int16",
    UINT16: "int16",
    FLOAT16: "float16",
    BFLOAT16: "bfloat16",
    FLOAT32: "float32",
}


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def value_range(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of a format, infinities included."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == BOOL:
        return 0, 1
    info = np.iinfo(dtype)
    return info.min, info.max


def matrix_format(x: DType, w: DType) -> str | None:
    """The format in which the matrix unit multiplies two operands, if it can."""
    if x not in MATRIX_FORMATS or w not in MATRIX_FORMATS:
        return None
    if x != w and (is_float(x) or is_float(w)):
        return None
    return MATRIX_FORMATS[x if x.itemsize >= w.itemsize else w]


def sum_type(x: DType, w: DType) -> DType:
    """The accumulator of the matrix unit. 16-bit products would overflow 32 bits."""
    if is_float(x):
        return FLOAT32
    return INT32 if x.itemsize == w.itemsize == 1 else INT64
