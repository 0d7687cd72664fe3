"""The types of the elements that the chip stores. formats.py says what they add up to."""

import functools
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

E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
E2M1: DType = np.dtype(ml_dtypes.float4_e2m1fn)  # in a byte of its own
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)  # a power of two
# These are stored only in packed bytes.
INT4: DType = np.dtype(ml_dtypes.int4)
UINT4: DType = np.dtype(ml_dtypes.uint4)
INT2: DType = np.dtype(ml_dtypes.int2)
UINT2: DType = np.dtype(ml_dtypes.uint2)

FLOATS = (FLOAT16, BFLOAT16, FLOAT32)
FLOAT8S = (E4M3, E5M2)
FLOAT_CODES = (*FLOAT8S, E2M1)  # they stand for values only beside a scale
INTEGERS = (INT8, UINT8, INT16, UINT16, INT32, INT64)
STORED = {dtype.name: dtype for dtype in (BOOL, *INTEGERS, *FLOATS, *FLOAT_CODES, E8M0)}
_BITS = {E2M1: 4, INT4: 4, UINT4: 4, INT2: 2, UINT2: 2}
_OWN_FLOATS = frozenset((BFLOAT16, *FLOAT_CODES, E8M0))  # which NumPy does not know as such


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype in _OWN_FLOATS


def bits_of(dtype: DType) -> int:
    """When it is packed."""
    return _BITS.get(dtype, 8 * dtype.itemsize)


def largest_finite(dtype: DType) -> float:
    return float((ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).max)


def value_range(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of a format, infinities included."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == BOOL:
        return 0, 1
    info = np.iinfo(dtype)
    return info.min, info.max


def sum_type(x: DType, w: DType) -> DType:
    """The accumulator of the matrix unit. 16-bit products would overflow 32 bits."""
    if is_float(x):
        return FLOAT32
    return INT32 if x.itemsize == w.itemsize == 1 else INT64


def nearest(values: Array, dtype: DType) -> Array:
    """As codes of a type: ties go to even, and what lies beyond its range to the nearest end."""
    if is_float(dtype):
        return np.asarray(values.clip(-largest_finite(dtype), largest_finite(dtype)), dtype)
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(np.rint(values).clip(limits.min, limits.max).astype(INT32), dtype)


@functools.lru_cache(maxsize=256)
def zeros(dtype: DType, shape: Shape) -> Array:
    """They stand in for weights, and take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)
