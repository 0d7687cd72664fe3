"""Keeps weights narrow that a model dequantizes by a cast, a subtraction and a multiplication."""

from dataclasses import replace

from mlu_bridges.graph.constants import Constant, Narrow
from mlu_bridges.weights.packing import SUB_BYTE
from mlu_sim.dtypes import FLOAT32, FLOAT_CODES, INT8, UINT8, DType, is_float

_CODES = (INT8, UINT8, *FLOAT_CODES, *SUB_BYTE)  # every float holds these exactly


def as_floats(x: Constant, dtype: DType) -> Constant | None:
    if x.quantized and dtype == FLOAT32:
        return x.quantized.codes.dequantized(x.quantized.scale, x.quantized.zero, dtype)
    return Narrow(x).widened(dtype) if x.dtype in _CODES and x.size else None


def shifted(x: Constant, zero: Constant) -> Constant | None:
    """x - zero. In 16 bits the difference would be rounded, unless both are codes of one type."""
    narrow = x.narrow
    if not (narrow and _takes(x, narrow, zero)) or narrow.zero:
        return None
    dtype = narrow.codes.dtype
    is_a_code = zero.narrow and not zero.narrow.parameters and zero.narrow.codes.dtype == dtype
    if x.dtype != FLOAT32 and (is_float(dtype) or not is_a_code):
        return None
    return replace(narrow, zero=_ranked(zero, x)).widened(x.dtype)


def scaled(first: Constant, second: Constant) -> Constant | None:
    scale, x = sorted((first, second), key=lambda own: own.size)
    narrow = x.narrow
    if not (narrow and _takes(x, narrow, scale)):
        return None
    return replace(narrow, scale=_ranked(scale, x)).widened(x.dtype)


def _takes(x: Constant, narrow: Narrow, parameter: Constant) -> bool:
    """Whether it has no scale yet, and this is small and broadcasts to it."""
    sizes = zip(parameter.shape[::-1], x.shape[::-1], strict=False)
    fits = len(parameter.shape) <= len(x.shape) and all(own in (1, whole) for own, whole in sizes)
    return fits and parameter.size < x.size and not narrow.scale and narrow.block_axis is None


def _ranked(parameter: Constant, x: Constant) -> Constant:
    return parameter.reshaped((1,) * (len(x.shape) - len(parameter.shape)) + parameter.shape)
