"""The floats of 16 bits and fewer, as bits in memory, to float32 and back."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from mlu_sim.dtypes import BFLOAT16, E2M1, E5M2, E8M0, FLOAT8S, FLOAT16, FLOAT_CODES, UINT8, DType
from mlu_sim.execution.native.code import FLOAT, HALF, I8, I16, I32, Code, Value, splat
from mlu_sim.execution.native.processor import processor

_REBIAS = 127 - 15  # between the exponents of float32 and float16
_DROPPED_BITS = 13
_INFINITY, _NAN = 0x7C00, 0x7E00
_FLOAT32_NAN = 0x7FC00000


def _with_carry(code: Code, bits: Value, dropped: int) -> Value:
    """Dropping its low bits then rounds to the nearest, with ties to even."""
    odd = code.and_(code.lshr(bits, dropped), 1)
    return code.add(code.add(bits, (1 << dropped - 1) - 1), odd)


def _rounded_shift(code: Code, bits: Value, dropped: int) -> Value:
    return code.lshr(_with_carry(code, bits, dropped), dropped)


def _from_bfloat16(code: Code, raw: Value) -> Value:
    return code.reinterpret(code.shl(code.zext(raw, I32), 16), FLOAT)


def _to_bfloat16(code: Code, value: Value) -> Value:
    bits = _with_carry(code, code.reinterpret(value, I32), 16)
    kept = code.select(code.is_nan(value), splat(I32, _FLOAT32_NAN), bits)
    return code.trunc(code.lshr(kept, 16), I16)


def _from_float16(code: Code, raw: Value) -> Value:
    if processor().converts_float16:
        return code.fpext(code.reinterpret(raw, HALF), FLOAT)
    bits = code.sext(raw, I32)
    size = code.and_(bits, 0x7FFF)
    shifted = code.shl(size, _DROPPED_BITS)
    finite = code.fmul(code.reinterpret(shifted, FLOAT), 2.0**_REBIAS)
    special = code.reinterpret(code.or_(shifted, 0x7F800000), FLOAT)
    magnitude = code.select(code.compare(size, "<", _INFINITY), finite, special)
    return code.intrinsic("copysign", magnitude, code.reinterpret(bits, FLOAT))


def _to_float16(code: Code, value: Value) -> Value:
    if processor().converts_float16:
        return code.reinterpret(code.fptrunc(value, HALF), I16)
    magnitude = code.intrinsic("fabs", value)
    rebiased = code.sub(code.reinterpret(magnitude, I32), _REBIAS << 23)
    normal = code.intrinsic(
        "smin", _rounded_shift(code, rebiased, _DROPPED_BITS), splat(I32, _INFINITY)
    )
    # Beside 0.5, the last bit of a float32 is worth as much as that of a subnormal float16.
    subnormal = code.and_(code.reinterpret(code.fadd(magnitude, 0.5), I32), 0x7FF)
    size = code.select(code.compare(magnitude, "<", 2.0**-14), subnormal, normal)
    size = code.select(code.is_nan(value), splat(I32, _NAN), size)
    sign = code.and_(code.lshr(code.reinterpret(value, I32), 16), 0x8000)
    return code.trunc(code.or_(size, sign), I16)


class _Fields(NamedTuple):
    """Of a float that fits a byte. Codes are those of positive values."""

    sign_place: int
    mantissa_bits: int
    rebias: int  # between its exponent and float32's
    least_normal: float
    largest: int
    overflow: int  # what a value beyond the largest becomes
    nan: int

    @staticmethod
    def of(dtype: DType) -> "_Fields":
        info = ml_dtypes.finfo(dtype)
        edges = np.array([info.max, math.inf, 0 if dtype == E2M1 else math.nan], np.float32)
        codes = edges.astype(dtype).view(UINT8).tolist()
        rebias = 126 + int(info.minexp)
        return _Fields(info.bits - 1, info.nmant, rebias, float(info.smallest_normal), *codes)


def _from_float8(dtype: DType, code: Code, raw: Value) -> Value:
    """Through float16, which has the layout of E5M2, and one more bit of exponent than E4M3."""
    if not processor().converts_float16:
        return _from_code(dtype, code, raw)
    bits = code.shl(code.zext(raw, I16), 8)
    if dtype == E5M2:
        return _from_float16(code, bits)
    is_nan = code.compare(code.and_(bits, 0x7F00), "==", 0x7F00)
    half = code.or_(code.and_(code.ashr(bits, 1), ~0x4000), code.sext(is_nan, I16))
    return code.fmul(_from_float16(code, half), 2.0 ** (15 - 7))


def _from_code(dtype: DType, code: Code, raw: Value) -> Value:
    fields, bits = _Fields.of(dtype), code.zext(raw, I32)
    size = code.and_(bits, (1 << fields.sign_place) - 1)
    normal = code.add(code.shl(size, 23 - fields.mantissa_bits), fields.rebias << 23)
    subnormal = code.fmul(code.sitofp(size, FLOAT), fields.least_normal / 2**fields.mantissa_bits)
    is_subnormal = code.compare(size, "<", 1 << fields.mantissa_bits)
    magnitude = code.select(is_subnormal, subnormal, code.reinterpret(normal, FLOAT))
    beyond = splat(FLOAT, math.nan)
    if dtype == E5M2:
        is_infinite = code.compare(size, "==", fields.overflow)
        beyond = code.select(is_infinite, splat(FLOAT, math.inf), beyond)
    magnitude = code.select(code.compare(size, ">", fields.largest), beyond, magnitude)
    sign = code.reinterpret(code.shl(bits, 31 - fields.sign_place), FLOAT)
    return code.intrinsic("copysign", magnitude, sign)


def _to_code(dtype: DType, code: Code, value: Value) -> Value:
    fields = _Fields.of(dtype)
    if dtype == E2M1:  # which has no NaN
        value = code.select(code.is_nan(value), splat(FLOAT, 0), value)
    magnitude = code.intrinsic("fabs", value)
    rebiased = code.sub(code.reinterpret(magnitude, I32), fields.rebias << 23)
    normal = _rounded_shift(code, rebiased, 23 - fields.mantissa_bits)
    normal = code.intrinsic("smin", normal, splat(I32, fields.overflow))
    # Beside this, the last bit of a float32 is worth as much as that of a subnormal code.
    anchor = fields.least_normal * 2 ** (23 - fields.mantissa_bits)
    subnormal = code.and_(code.reinterpret(code.fadd(magnitude, anchor), I32), 0xFF)
    size = code.select(code.compare(magnitude, "<", fields.least_normal), subnormal, normal)
    size = code.select(code.is_nan(value), splat(I32, fields.nan), size)
    sign = code.shl(code.lshr(code.reinterpret(value, I32), 31), fields.sign_place)
    return code.trunc(code.or_(size, sign), I8)


def _from_exponent(code: Code, raw: Value) -> Value:
    """The first is a subnormal float32 and the last is NaN. Both have the top bit of a mantissa."""
    exponent = code.zext(raw, I32)
    is_inner = code.below(code.sub(exponent, 1), 254)
    bits = code.shl(exponent, 23)
    return code.reinterpret(code.select(is_inner, bits, code.or_(bits, 1 << 22)), FLOAT)


def _to_exponent(code: Code, value: Value) -> Value:
    return code.trunc(code.lshr(code.reinterpret(value, I32), 23), I8)


WIDENINGS: dict[DType, Callable[[Code, Value], Value]] = {
    FLOAT16: _from_float16,
    BFLOAT16: _from_bfloat16,
    E8M0: _from_exponent,
    E2M1: functools.partial(_from_code, E2M1),
    **{dtype: functools.partial(_from_float8, dtype) for dtype in FLOAT8S},
}
NARROWINGS: dict[DType, Callable[[Code, Value], Value]] = {
    FLOAT16: _to_float16,
    BFLOAT16: _to_bfloat16,
    E8M0: _to_exponent,
    **{dtype: functools.partial(_to_code, dtype) for dtype in FLOAT_CODES},
}
