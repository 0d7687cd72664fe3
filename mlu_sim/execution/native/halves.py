"""The 16-bit floats, as bits in memory, to float32 and back."""

from mlu_sim.execution.native.code import FLOAT, HALF, I16, I32, Code, Value, splat
from mlu_sim.execution.native.processor import processor

_REBIAS = 127 - 15  # between the exponents of float32 and float16
_DROPPED_BITS = 13
_INFINITY, _NAN = 0x7C00, 0x7E00


def _rounded_shift(code: Code, bits: Value, dropped: int) -> Value:
    """Without the low bits, and with ties to even."""
    odd = code.and_(code.lshr(bits, dropped), 1)
    return code.lshr(code.add(code.add(bits, (1 << dropped - 1) - 1), odd), dropped)


def from_bfloat16(code: Code, raw: Value) -> Value:
    return code.reinterpret(code.shl(code.zext(raw, I32), 16), FLOAT)


def to_bfloat16(code: Code, value: Value) -> Value:
    bits = code.reinterpret(value, I32)
    quiet_nan = code.or_(code.lshr(bits, 16), 1 << 6)
    kept = code.select(code.is_nan(value), quiet_nan, _rounded_shift(code, bits, 16))
    return code.trunc(kept, I16)


def from_float16(code: Code, raw: Value) -> Value:
    if processor().converts_float16:
        return code.fpext(code.reinterpret(raw, HALF), FLOAT)
    bits = code.sext(raw, I32)
    size = code.and_(bits, 0x7FFF)
    shifted = code.shl(size, _DROPPED_BITS)
    finite = code.fmul(code.reinterpret(shifted, FLOAT), 2.0**_REBIAS)
    special = code.reinterpret(code.or_(shifted, 0x7F800000), FLOAT)
    magnitude = code.select(code.compare(size, "<", _INFINITY), finite, special)
    return code.intrinsic("copysign", magnitude, code.reinterpret(bits, FLOAT))


def to_float16(code: Code, value: Value) -> Value:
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
