"""What the vector unit computes for each element: a short list of steps.

A step works in the widest register among its arguments (bool, int32, int64 or float32).
Narrower formats are widened as they are read, and only `cast` and `saturate` narrow again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from mlu_sim.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, is_float
from mlu_sim.lazy import lazy


class Primitive(NamedTuple):
    arity: int
    passes: int  # over the vector unit; rounding and narrowing ride on the step before
    register: str = "any"  # "float", "number" and "integer" constrain the arguments' register
    in_epilogue: bool = True  # whether the matrix unit's output pipeline has it


PRIMITIVES = {
    **dict.fromkeys(("copy", "cast", "saturate"), Primitive(1, 0)),
    **dict.fromkeys(("round", "round_away"), Primitive(1, 0, "float")),
    **dict.fromkeys(("floor", "ceil"), Primitive(1, 1, "float")),
    **dict.fromkeys(("neg", "abs"), Primitive(1, 1, "number")),
    **dict.fromkeys(
        ("add", "sub", "mul", "min", "max", "eq", "lt", "le"), Primitive(2, 1, "number")
    ),
    **dict.fromkeys(("and", "or", "xor"), Primitive(2, 1, "integer")),
    "select": Primitive(3, 1),
    "div": Primitive(2, 2, "number"),
    "rem": Primitive(2, 4, "number", in_epilogue=False),
    **dict.fromkeys(
        ("sqrt", "exp", "log", "tanh", "erf", "sin", "cos"),
        Primitive(1, 4, "float", in_epilogue=False),
    ),
    "erfc": Primitive(1, 5, "float", in_epilogue=False),  # as erf and a subtraction
    "pow": Primitive(2, 8, "float", in_epilogue=False),
}
NARROWING = ("cast", "saturate")
COMPARISONS = ("eq", "lt", "le")
_REGISTERS = (BOOL, INT32, INT64, FLOAT32, FLOAT64)


@dataclass(frozen=True)
class Ref:
    """An input or the result of a step. Inputs are numbered first."""

    position: int


@dataclass(frozen=True, eq=False)
class Step:
    op: str
    args: tuple[Ref | float, ...]
    dtype: DType | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    @lazy
    def _text(self) -> str:
        """As text, 1 is not 1.0, and 0.0 is not -0.0."""
        args = [f"@{arg.position}" if isinstance(arg, Ref) else arg for arg in self.args]
        return f"{self.op}{args}{self.dtype is not None and self.dtype.char}"


@dataclass(frozen=True)
class Formula:
    """A function of `arity` elements. Its value is that of the last step."""

    arity: int
    steps: tuple[Step, ...]

    @staticmethod
    def of(function: Callable[..., Operand], arity: int) -> Formula:
        """Record what `function` does to `arity` terms."""
        tape = _Tape(arity)
        result = function(*(Term(tape, Ref(i)) for i in range(arity)))
        last = Ref(arity + len(tape.steps) - 1)
        if not (tape.steps and isinstance(result, Term) and result.ref == last):
            tape.steps.append(Step("copy", (_argument(result),)))
        return Formula(arity, tuple(tape.steps))

    def __call__(self, *inputs: Operand) -> Term:
        """Replay the steps on other operands, which is how formulas compose."""
        tape = _tape_of(inputs)
        values = list(inputs)
        for step in self.steps:
            args = [values[arg.position] if isinstance(arg, Ref) else arg for arg in step.args]
            values.append(tape.record(step.op, args, step.dtype))
        assert isinstance(values[-1], Term)
        return values[-1]

    @lazy
    def passes(self) -> int:
        return sum(PRIMITIVES[step.op].passes for step in self.steps)

    @lazy
    def outline(self) -> Formula:
        """With 0.5 for each real literal. It costs the same, and works in the same registers."""
        steps = (
            replace(step, args=tuple(0.5 if isinstance(arg, float) else arg for arg in step.args))
            for step in self.steps
        )
        return Formula(self.arity, tuple(steps))

    def result_register(self, inputs: Sequence[DType]) -> DType:
        registers = [register_of(dtype) for dtype in inputs]
        for step in self.steps:
            args = [
                registers[arg.position] if isinstance(arg, Ref) else literal_register(arg)
                for arg in step.args
            ]
            if step.dtype is not None:
                registers.append(register_of(step.dtype))
            else:
                registers.append(BOOL if step.op in COMPARISONS else work_register(step.op, args))
        return registers[-1]


def register_of(dtype: DType) -> DType:
    if dtype in _REGISTERS:
        return dtype
    return FLOAT32 if is_float(dtype) else INT32


def literal_register(value: float) -> DType:
    if isinstance(value, int):
        return BOOL if isinstance(value, bool) else INT32 if abs(value) < 2**31 else INT64
    return FLOAT32


def work_register(op: str, args: Sequence[DType]) -> DType:
    """The register to which a step widens its arguments."""
    widest = max(args[1:] if op == "select" else args, key=_REGISTERS.index)
    match PRIMITIVES[op].register:
        case "float":
            return FLOAT32
        case "number" if widest == BOOL:
            return INT32
        case "integer" if is_float(widest):
            return BOOL
    return widest


class _Tape:
    def __init__(self, arity: int) -> None:
        self.arity = arity
        self.steps: list[Step] = []
        self._known: dict[Step, Ref] = {}

    def record(self, op: str, args: Sequence[Operand], dtype: DType | None) -> Term:
        if op == "copy" and isinstance(args[0], Term):
            return args[0]
        step = Step(op, tuple(map(_argument, args)), dtype)
        if step not in self._known:
            self._known[step] = Ref(self.arity + len(self.steps))
            self.steps.append(step)
        return Term(self, self._known[step])


def _binary(op: str, swapped: bool = False) -> Callable[[Term, Operand], Term]:
    return lambda a, b: apply(op, b, a) if swapped else apply(op, a, b)


@dataclass(frozen=True, eq=False)
class Term:
    """An element while a formula is being recorded."""

    tape: _Tape
    ref: Ref | float  # a number if the element is a known constant

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    equals, min, max = _binary("eq"), _binary("min"), _binary("max")

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __abs__(self) -> Term:
        return apply("abs", self)

    def __invert__(self) -> Term:
        return apply("xor", self, True)

    def literal(self, value: float) -> Term:
        """A number as a term of the same formula."""
        return Term(self.tape, value)

    def cast(self, dtype: DType) -> Term:
        """As in C: floats truncate to integers, and integers wrap."""
        return self.tape.record("cast", [self], dtype)

    def saturate(self, dtype: DType) -> Term:
        """To the nearest value of the format, with ties to even."""
        return self.tape.record("saturate", [self], dtype)


Operand: TypeAlias = Term | float


def apply(op: str, *args: Operand) -> Term:
    return _tape_of(args).record(op, args, None)


def _tape_of(operands: Iterable[Operand]) -> _Tape:
    return next(operand.tape for operand in operands if isinstance(operand, Term))


def _argument(operand: Operand) -> Ref | float:
    if isinstance(operand, Term):
        return operand.ref
    return operand if isinstance(operand, int) else float(operand)


IDENTITY = Formula.of(lambda x: x, 1)
