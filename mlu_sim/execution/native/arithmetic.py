"""The steps of a formula as vector instructions."""

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from mlu_sim.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    is_float,
    value_range,
)
from mlu_sim.execution.native import functions, halves
from mlu_sim.execution.native.code import Code, Value, mangled, splat, vector
from mlu_sim.formula import Formula, Ref, Step, register_of, work_register

REGISTERS = {BOOL: "i1", INT32: "i32", INT64: "i64", FLOAT32: "float", FLOAT64: "double"}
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
_WIDENINGS = {FLOAT16: halves.from_float16, BFLOAT16: halves.from_bfloat16}
_NARROWINGS = {FLOAT16: halves.to_float16, BFLOAT16: halves.to_bfloat16}
_PREDICATES = {"eq": ("oeq", "eq"), "lt": ("olt", "slt"), "le": ("ole", "sle")}


def stored_element(dtype: DType) -> str:
    floats = {FLOAT32: "float", FLOAT64: "double"}
    return floats.get(dtype, f"i{8 * dtype.itemsize}")


def _real(value: Value) -> bool:
    return value.element in ("float", "double")


class Arithmetic:
    """`overflow` is told which lanes held a finite value too large for float16."""

    def __init__(self, code: Code, overflow: Callable[[Value], None], fused: bool = False) -> None:
        self.code, self._overflow = code, overflow
        self._flags = " contract" if fused else ""

    def widen(self, raw: Value, dtype: DType) -> Value:
        """From memory to a register."""
        code = self.code
        if dtype == BOOL:
            return code.op("icmp ne", raw, 0)
        if dtype in _WIDENINGS:
            return _WIDENINGS[dtype](code, raw)
        opcode = {"f": "fpext", "i": "sext", "u": "zext"}[dtype.kind]
        return code.convert(opcode, raw, REGISTERS[register_of(dtype)])

    def narrow(self, value: Value, dtype: DType) -> Value:
        """From any register to memory, as a cast."""
        code, element = self.code, stored_element(dtype)
        if dtype == BOOL:
            return code.convert("zext", self.promote(value, BOOL), element)
        if is_float(dtype):
            value = self.promote(value, register_of(dtype))
            return _NARROWINGS[dtype](code, value) if dtype in _NARROWINGS else value
        if _real(value):
            value = self._truncate(value, register_of(dtype))
        wider = int(value.element[1:]) < 8 * dtype.itemsize
        opcode = ("zext" if value.element == "i1" else "sext") if wider else "trunc"
        return code.convert(opcode, value, element)

    def promote(self, value: Value, register: DType) -> Value:
        code, element = self.code, REGISTERS[register]
        if value.element == element:
            return value
        if register == BOOL:
            return code.op("fcmp une" if _real(value) else "icmp ne", value, 0)
        if _real(value):
            return code.convert("fpext" if register == FLOAT64 else "fptrunc", value, element)
        if value.element == "i1":
            return code.convert("uitofp" if is_float(register) else "zext", value, element)
        return code.convert("sitofp" if is_float(register) else "sext", value, element)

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
        register = work_register(step.op, [_DTYPES[arg.element] for arg in args])
        if step.op == "select":
            yes, no = (self.promote(arg, register) for arg in args[1:])
            return self.code.select(self.promote(args[0], BOOL), yes, no)
        return self.apply(step.op, *(self.promote(arg, register) for arg in args))

    def apply(self, op: str, a: Value, *rest: Value) -> Value:
        """A step on arguments that are in the same register."""
        code, real = self.code, _real(a)
        if op == "copy":
            return a
        if op in _PREDICATES:
            ordered, signed = _PREDICATES[op]
            return code.op(f"fcmp {ordered}" if real else f"icmp {signed}", a, *rest)
        return self._on_floats(op, a, *rest) if real else self._on_integers(op, a, *rest)

    def _on_floats(self, op: str, a: Value, *rest: Value) -> Value:
        code = self.code
        if op in _INTRINSICS:
            return code.intrinsic(_INTRINSICS[op], a, *rest)
        if op in _FUNCTIONS:
            return _FUNCTIONS[op](code, a)
        if op == "neg":
            return code.emit(a.type, f"fneg {a}")
        (b,) = rest
        if op in ("min", "max"):  # a NaN on either side wins
            better = code.op("fcmp olt" if op == "min" else "fcmp ogt", b, a)
            return code.select(code.op("fcmp uno", b, b), b, code.select(better, b, a))
        return code.op(f"f{op}{self._flags}", a, b)

    def _on_integers(self, op: str, a: Value, *rest: Value) -> Value:
        code = self.code
        if op in ("neg", "abs"):
            negated = code.op("sub", splat(a.element, 0), a)
            return negated if op == "neg" else code.intrinsic("smax", a, negated)
        (b,) = rest
        if op in ("min", "max"):
            return code.intrinsic(f"s{op}", a, b)
        if op in ("div", "rem"):
            # The host traps on x / 0 and on the least integer / -1. There, x * b is the answer.
            risky = code.op("icmp ult", code.op("add", b, 1), 2)
            result = code.op(f"s{op}", a, code.select(risky, splat(b.element, 1), b))
            return code.select(risky, code.op("mul", result, b), result)
        return code.op(op, a, b)

    def _saturate(self, value: Value, dtype: DType) -> Value:
        code = self.code
        if dtype in (BOOL, FLOAT32):
            return self.promote(value, dtype)
        if is_float(dtype):
            value, top = self.promote(value, FLOAT32), float(ml_dtypes.finfo(dtype).max)
            size = code.intrinsic("fabs", value)
            beyond = code.op(
                "and", code.op("fcmp ogt", size, top), code.op("fcmp olt", size, np.inf)
            )
            if dtype == FLOAT16:
                self._overflow(beyond)
            edge = code.intrinsic("copysign", splat("float", top), value)
            return self.widen(self.narrow(code.select(beyond, edge, value), dtype), dtype)
        low, high = value_range(dtype)
        if _real(value):
            value = code.intrinsic("roundeven", value)
            if dtype.itemsize >= 4:
                return self._truncate(value, dtype)
            value = code.select(code.op("fcmp uno", value, value), splat("float", 0), value)
            for predicate, bound in (("olt", low), ("ogt", high)):
                outside = code.op(f"fcmp {predicate}", value, bound)
                value = code.select(outside, splat("float", bound), value)
            return code.convert("fptosi", value, "i32")
        value = self.promote(
            value, INT64 if "i64" in (value.element, f"i{8 * dtype.itemsize}") else INT32
        )
        value = code.intrinsic("smax", value, splat(value.element, low))
        value = code.intrinsic("smin", value, splat(value.element, high))
        return code.convert("trunc", value, REGISTERS[register_of(dtype)])

    def _truncate(self, value: Value, register: DType) -> Value:
        """Towards zero, to the nearest integer that the register holds. NaN becomes 0."""
        type_ = vector(REGISTERS[register])
        return self.code.call(
            type_, f"llvm.fptosi.sat.{mangled(type_)}.{mangled(value.type)}", value
        )
