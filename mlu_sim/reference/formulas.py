"""What each step of a formula means."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from mlu_sim.dtypes import (
    BOOL,
    E2M1,
    E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    UINT8,
    Array,
    DType,
    is_float,
    largest_finite,
)
from mlu_sim.errors import Error
from mlu_sim.formula import Formula, Ref, Step, literal_register, register_of, work_register


def _remainder(a: Array, b: Array) -> Array:
    """With the sign of a. By the integer 0 it is 0."""
    return np.asarray(np.fmod(a, b))


def _quotient(a: Array, b: Array) -> Array:
    """Integers are truncated, and by 0 give 0."""
    return np.asarray(a / b if is_float(a.dtype) else (a - _remainder(a, b)) // b)


def _round_away(x: Array) -> Array:
    return np.asarray(np.trunc(x.astype(FLOAT64) + np.copysign(0.5, x)), FLOAT32)


STEPS: dict[str, Callable[..., Array]] = {
    "copy": np.asarray,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _quotient,
    "rem": _remainder,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,  # a NaN on either side wins, as for max
    "max": np.maximum,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "round_away": _round_away,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "pow": np.power,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, [np.float32]),
    "erfc": np.vectorize(math.erfc, [np.float32]),
}


def widened(array: Array) -> Array:
    """In the register that holds its type."""
    return np.asarray(array, register_of(array.dtype))


def cast(x: Array, dtype: DType) -> Array:
    """As in C. Beyond a register's range, a float gives its nearest end, and a NaN gives 0."""
    if dtype == E8M0:  # it keeps only the exponent
        return np.asarray(x.astype(FLOAT32).view(INT32) >> 23).astype(UINT8).view(E8M0)
    if dtype == E2M1:  # which has no NaN
        x = np.where(np.isnan(x), 0, x)
    if is_float(dtype):
        return x.astype(FLOAT32).astype(dtype)
    if is_float(x.dtype) and dtype != BOOL:
        x = _nearest_integer(np.trunc(x), register_of(dtype))
    return x.astype(dtype)


def saturate(x: Array, dtype: DType) -> Array:
    """The nearest value of the format, with ties to even."""
    if dtype in (BOOL, FLOAT32):
        return x.astype(dtype)
    if not is_float(dtype):
        return _nearest_integer(np.rint(x) if is_float(x.dtype) else x, dtype)
    x = x.astype(FLOAT32)
    top = largest_finite(dtype)
    beyond = (np.isfinite(x) | (dtype not in FLOATS)) & (np.abs(x) > top)
    if dtype == FLOAT16 and beyond.any():
        raise Error("A value overflows float16.")
    return cast(np.where(beyond, np.copysign(top, x), x), dtype)


def _nearest_integer(whole: Array, dtype: DType) -> Array:
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    whole = (
        np.nan_to_num(whole.astype(FLOAT64)) if is_float(whole.dtype) else whole.astype(np.int64)
    )
    inside = np.where((whole <= low) | (whole >= high), 0, whole).astype(dtype)
    return np.where(whole <= low, low, np.where(whole >= high, high, inside)).astype(dtype)


def compute(formula: Formula, inputs: Iterable[Array]) -> Array:
    values = list(map(widened, inputs))
    for step in formula.steps:
        args = [
            values[arg.position] if isinstance(arg, Ref) else np.array(arg, literal_register(arg))
            for arg in step.args
        ]
        values.append(widened(np.asarray(_step(step, args))))
    return values[-1]


def _step(step: Step, args: list[Array]) -> Array:
    if step.dtype is not None:
        return (saturate if step.op == "saturate" else cast)(args[0], step.dtype)
    register = work_register(step.op, [arg.dtype for arg in args])
    if step.op == "select":
        condition, yes, no = args
        return np.where(condition, yes.astype(register), no.astype(register))
    return STEPS[step.op](*(arg.astype(register) for arg in args))
