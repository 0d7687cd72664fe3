"""The 16-bit floats, as bits in memory, to float32 and back."""

from mlu_sim.execution.native.code import Code, Value, splat
from mlu_sim.execution.native.processor import processor

_REBIAS = 127 - 15  # between the exponents of float32 and float16
_DROPPED_BITS = 13
_INFINITY, _NAN = 0x7C00, 0x7E00


def _rounded_shift(code: Code, bits: Value, dropped: int) -> Value:
    """Without the low bits, and with ties to even."""
    odd = code.op("and", code.op("lshr", bits, dropped), 1)
    return code.op(
        "lshr", code.op("add", code.op("add", bits, (1 << dropped - 1) - 1), odd), dropped
    )


def from_bfloat16(code: Code, raw: Value) -> Value:
    return code.convert("bitcast", code.op("shl", code.convert("zext", raw, "i32"), 16), "float")


def to_bfloat16(code: Code, value: Value) -> Value:
    bits = code.convert("bitcast", value, "i32")
    quiet_nan = code.op("or", code.op("lshr", bits, 16), 1 << 6)
    kept = code.select(code.op("fcmp uno", value, value), quiet_nan, _rounded_shift(code, bits, 16))
    return code.convert("trunc", kept, "i16")


def from_float16(code: Code, raw: Value) -> Value:
    if processor().converts_float16:
        return code.convert("fpext", code.convert("bitcast", raw, "half"), "float")
    bits = code.convert("sext", raw, "i32")
    size = code.op("and", bits, 0x7FFF)
    shifted = code.op("shl", size, _DROPPED_BITS)
    finite = code.op("fmul", code.convert("bitcast", shifted, "float"), 2.0**_REBIAS)
    special = code.convert("bitcast", code.op("or", shifted, 0x7F800000), "float")
    magnitude = code.select(code.op("icmp slt", size, _INFINITY), finite, special)
    return code.intrinsic("copysign", magnitude, code.convert("bitcast", bits, "float"))


def to_float16(code: Code, value: Value) -> Value:
    if processor().converts_float16:
        return code.convert("bitcast", code.convert("fptrunc", value, "half"), "i16")
    magnitude = code.intrinsic("fabs", value)
    rebiased = code.op("sub", code.convert("bitcast", magnitude, "i32"), _REBIAS << 23)
    normal = code.intrinsic(
        "smin", _rounded_shift(code, rebiased, _DROPPED_BITS), splat("i32", _INFINITY)
    )
    # Beside 0.5, the last bit of a float32 is worth as much as that of a subnormal float16.
    subnormal = code.op(
        "and", code.convert("bitcast", code.op("fadd", magnitude, 0.5), "i32"), 0x7FF
    )
    size = code.select(code.op("fcmp olt", magnitude, 2.0**-14), subnormal, normal)
    size = code.select(code.op("fcmp uno", value, value), splat("i32", _NAN), size)
    sign = code.op("and", code.op("lshr", code.convert("bitcast", value, "i32"), 16), 0x8000)
    return code.convert("trunc", code.op("or", size, sign), "i16")
