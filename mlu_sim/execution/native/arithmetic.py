"""The steps of a formula as vector instructions."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from llvmlite import ir

from mlu_sim.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    DType,
    is_float,
    largest_finite,
    value_range,
)
from mlu_sim.execution.native import functions
from mlu_sim.execution.native.code import (
    DOUBLE,
    FLOAT,
    I1,
    I32,
    I64,
    Code,
    Type,
    Value,
    element_of,
    is_real,
    mangled,
    splat,
    vector,
)
from mlu_sim.execution.native.small_floats import NARROWINGS, WIDENINGS
from mlu_sim.formula import Formula, Ref, Step, register_of, work_register

REGISTERS = {BOOL: I1, INT32: I32, INT64: I64, FLOAT32: FLOAT, FLOAT64: DOUBLE}
_DTYPES = {element: dtype for dtype, element in REGISTERS.items()}
_INTRINSICS = {"round": "roundeven", "round_away": "round", "abs": "fabs"} | {
    name: name for name in ("floor", "ceil", "sqrt", "log", "sin", "cos", "pow")
}
_FUNCTIONS = {
    "exp": functions.exp,
    "tanh": functions.tanh,
    "erf": functions.erf,
    "erfc": functions.erfc,
}
_RELATIONS: dict[str, Literal["==", "<", "<="]] = {"eq": "==", "lt": "<", "le": "<="}
_ON_FLOATS = {
    "add": Code.fadd,
    "sub": Code.fsub,
    "mul": Code.fmul,
    "div": Code.fdiv,
    "rem": Code.frem,
}
_ON_INTEGERS = {
    "add": Code.add,
    "sub": Code.sub,
    "mul": Code.mul,
    "and": Code.and_,
    "or": Code.or_,
    "xor": Code.xor,
}


def stored_element(dtype: DType) -> Type:
    floats = {FLOAT32: FLOAT, FLOAT64: DOUBLE}
    return floats.get(dtype, ir.IntType(8 * dtype.itemsize))


class Arithmetic:
    """`overflow` is told which lanes held a finite value too large for float16."""

    def __init__(self, code: Code, overflow: Callable[[Value], None], fused: bool = False) -> None:
        self.code, self._overflow = code, overflow
        self._flags = ["contract"] if fused else []

    def literals(self, words: Sequence[Value], registers: Sequence[DType]) -> list[Value]:
        """From the bits of a routine's arguments."""
        code = self.code

        def scalar(word: Value, register: DType) -> Value:
            if register == FLOAT32:
                return code.reinterpret(code.trunc(word, I32), FLOAT)
            return code.trunc(word, REGISTERS[register])

        return list(map(code.broadcast, map(scalar, words, registers)))

    def widen(self, raw: Value, dtype: DType) -> Value:
        """From memory to a register."""
        code = self.code
        if dtype == BOOL:
            return code.compare(raw, "!=", 0)
        if dtype in WIDENINGS:
            return WIDENINGS[dtype](code, raw)
        extend = {"f": code.fpext, "i": code.sext, "u": code.zext}[dtype.kind]
        return extend(raw, REGISTERS[register_of(dtype)])

    def narrow(self, value: Value, dtype: DType) -> Value:
        """From any register to memory, as a cast."""
        code = self.code
        element = stored_element(dtype)
        if dtype == BOOL:
            return code.zext(self.promote(value, BOOL), element)
        if is_float(dtype):
            value = self.promote(value, register_of(dtype))
            return NARROWINGS[dtype](code, value) if dtype in NARROWINGS else value
        if is_real(value):
            value = self._truncate(value, register_of(dtype))
        if element_of(value).width >= element.width:
            return code.trunc(value, element)
        return (code.zext if element_of(value) == I1 else code.sext)(value, element)

    def promote(self, value: Value, register: DType) -> Value:
        code = self.code
        element = REGISTERS[register]
        if element_of(value) == element:
            return value
        if register == BOOL:
            return code.compare(value, "!=", 0)
        if is_real(value):
            return (code.fpext if register == FLOAT64 else code.fptrunc)(value, element)
        if element_of(value) == I1:
            return (code.uitofp if is_float(register) else code.zext)(value, element)
        return (code.sitofp if is_float(register) else code.sext)(value, element)

    def evaluate(self, formula: Formula, inputs: Sequence[Value]) -> Value:
        """The formula has no literals: they have become inputs."""
        values = list(inputs)
        for step in formula.steps:
            args = [values[arg.position] for arg in step.args if isinstance(arg, Ref)]
            values.append(self._step(step, args))
        return values[-1]

    def _step(self, step: Step, args: list[Value]) -> Value:
        if step.dtype is not None:
            if step.op == "saturate":
                return self._saturate(args[0], step.dtype)
            return self.widen(self.narrow(args[0], step.dtype), step.dtype)
        register = work_register(step.op, [_DTYPES[element_of(arg)] for arg in args])
        if step.op == "select":
            yes, no = (self.promote(arg, register) for arg in args[1:])
            return self.code.select(self.promote(args[0], BOOL), yes, no)
        return self.apply(step.op, *(self.promote(arg, register) for arg in args))

    def apply(self, op: str, a: Value, *rest: Value) -> Value:
        """A step on arguments that are in the same register."""
        if op == "copy":
            return a
        if op in _RELATIONS:
            return self.code.compare(a, _RELATIONS[op], *rest)
        return self._on_floats(op, a, *rest) if is_real(a) else self._on_integers(op, a, *rest)

    def _on_floats(self, op: str, a: Value, *rest: Value) -> Value:
        code = self.code
        if op in _INTRINSICS:
            return code.intrinsic(_INTRINSICS[op], a, *rest)
        if op in _FUNCTIONS:
            return _FUNCTIONS[op](code, a)
        if op == "neg":
            return code.fneg(a)
        (b,) = rest
        if op in ("min", "max"):  # a NaN on either side wins
            better = code.compare(b, "<" if op == "min" else ">", a)
            return code.select(code.is_nan(b), b, code.select(better, b, a))
        return _ON_FLOATS[op](code, a, b, flags=self._flags)

    def _on_integers(self, op: str, a: Value, *rest: Value) -> Value:
        code = self.code
        if op in ("neg", "abs"):
            negated = code.sub(splat(element_of(a), 0), a)
            return negated if op == "neg" else code.intrinsic("smax", a, negated)
        (b,) = rest
        if op in ("min", "max"):
            return code.intrinsic(f"s{op}", a, b)
        if op in ("div", "rem"):
            # The host traps on x / 0 and on the least integer / -1. There, x * b is the answer.
            risky = code.below(code.add(b, 1), 2)
            divide = code.sdiv if op == "div" else code.srem
            result = divide(a, code.select(risky, splat(element_of(b), 1), b))
            return code.select(risky, code.mul(result, b), result)
        return _ON_INTEGERS[op](code, a, b)

    def _saturate(self, value: Value, dtype: DType) -> Value:
        code = self.code
        if dtype in (BOOL, FLOAT32):
            return self.promote(value, dtype)
        if is_float(dtype):
            value = self.promote(value, FLOAT32)
            top = largest_finite(dtype)
            size = code.intrinsic("fabs", value)
            beyond = code.compare(size, ">", top)
            if dtype in FLOATS:  # these keep an infinity
                beyond = code.and_(beyond, code.compare(size, "<", np.inf))
            if dtype == FLOAT16:
                self._overflow(beyond)
            edge = code.intrinsic("copysign", splat(FLOAT, top), value)
            return self.widen(self.narrow(code.select(beyond, edge, value), dtype), dtype)
        low, high = value_range(dtype)
        if is_real(value):
            value = code.intrinsic("roundeven", value)
            if dtype.itemsize >= 4:
                return self._truncate(value, dtype)
            value = code.select(code.is_nan(value), splat(FLOAT, 0), value)
            value = code.select(code.compare(value, "<", low), splat(FLOAT, low), value)
            value = code.select(code.compare(value, ">", high), splat(FLOAT, high), value)
            return code.fptosi(value, I32)
        is_wide = element_of(value) == I64 or dtype == INT64
        value = self.promote(value, INT64 if is_wide else INT32)
        value = code.intrinsic("smax", value, splat(element_of(value), low))
        value = code.intrinsic("smin", value, splat(element_of(value), high))
        return code.trunc(value, REGISTERS[register_of(dtype)])

    def _truncate(self, value: Value, register: DType) -> Value:
        """Towards zero, to the nearest integer that the register holds. NaN becomes 0."""
        type_ = vector(REGISTERS[register])
        name = f"fptosi.sat.{mangled(type_)}.{mangled(value.type)}"
        return self.code.call_llvm(type_, name, value)
