"""Products of bfloat16, two terms to a lane, on a host that has an instruction for them.

That instruction takes a subnormal operand or sum for 0. Neither can occur unless an operand is
tiny, so a routine looks for those first, and where it finds one it multiplies in float32.
Otherwise the two ways give the same bits, so the choice changes no value.
"""

from mlu_sim.execution.native.code import (
    FLOAT,
    I16,
    I32,
    LANES,
    Code,
    Value,
    mangled,
    vector,
)

_HALVES = vector(I16, 2 * LANES)
# The bits of 2^-56. From there on a value is a multiple of 2^-63, and so a sum is one of 2^-126.
_LEAST_PLAIN = (127 - 56) << 7


def add_in_one_step(code: Code, x: Value, w: Value, total: Value) -> Value:
    return code.call_llvm(total.type, "x86.avx512bf16.dpbf16ps.512", total, x, w)


def add_in_float32(code: Code, x: Value, w: Value, total: Value) -> Value:
    upper = (code.and_(own, -1 << 16) for own in (x, w))
    lower = (code.shl(own, 16) for own in (x, w))
    for factors in (upper, lower):
        total = code.intrinsic("fmuladd", *(code.reinterpret(own, FLOAT) for own in factors), total)
    return total


class TinyWatch:
    """Looks for values below the least plain one, other than 0."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._least = code.variable(_HALVES(-1))

    def see(self, pairs: Value) -> None:
        code = self._code
        # Doubling drops the sign, and 0 less one is the greatest of all.
        sizes = code.sub(code.shl(code.bitcast(pairs, _HALVES), _HALVES(1)), _HALVES(1))
        code.write(code.intrinsic("umin", code.read(_HALVES, self._least), sizes), self._least)

    def saw_one(self) -> Value:
        code = self._code
        name = f"vector.reduce.umin.{mangled(_HALVES)}"
        least = code.call_llvm(I16, name, code.read(_HALVES, self._least))
        return code.below(code.zext(least, I32), 2 * _LEAST_PLAIN - 1)
