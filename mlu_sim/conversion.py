"""The arithmetic of the `convert` and `axpy` instructions, written as formulas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mlu_sim.dtypes import FLOAT32, INT64, DType, is_float
from mlu_sim.formula import Formula, Term, apply


@dataclass(frozen=True)
class Conversion:
    """out = saturate(round(alpha*(in - in_zero) + beta*old + shift) + out_zero), in float32.

    With `divide`, alpha divides. `low` and `high` narrow the range, and `away` rounds ties away
    from zero. The old value is a second input, which exists only if beta is not 0.
    """

    alpha: float = 1.0
    beta: float = 0.0
    in_zero: int = 0
    shift: float = 0.0
    out_zero: int = 0
    divide: bool = False
    away: bool = False
    low: int | None = None
    high: int | None = None

    def formula(self, source: DType, target: DType) -> Formula:
        exact = not is_float(source) and not is_float(target)
        exact &= (self.alpha, self.beta, self.shift) == (1, 0, 0)

        def convert(x: Term, *old: Term) -> Term:
            if exact:
                x = x.cast(INT64) + (self.out_zero - self.in_zero)
            else:
                x = self._scaled(x if is_float(source) else x.cast(FLOAT32), old)
                if not is_float(target):
                    x = apply("round_away" if self.away else "round", x)
                x = x + float(self.out_zero) if self.out_zero else x
            x = x if self.low is None else x.max(self.low)
            x = x if self.high is None else x.min(self.high)
            return x.saturate(target)

        return Formula.of(convert, 2 if self.beta else 1)

    def _scaled(self, x: Term, old: Sequence[Term]) -> Term:
        x = x - float(self.in_zero) if self.in_zero else x
        if self.alpha != 1:
            x = x / float(self.alpha) if self.divide else x * float(self.alpha)
        x = x + old[0] * float(self.beta) if old else x
        return x + float(self.shift) if self.shift else x


@dataclass(frozen=True)
class Axpy:
    """out = alpha*x + y, in float32."""

    alpha: float = 1.0


Function: TypeAlias = Formula | Conversion | Axpy
# Functions that have a mnemonic of their own.
NAMED_FUNCTIONS: dict[str, type[Conversion | Axpy]] = {"convert": Conversion, "axpy": Axpy}


def as_formula(function: Function, source: DType, target: DType) -> Formula:
    """The steps of a function whose first input is of type `source`."""
    match function:
        case Conversion():
            return function.formula(source, target)
        case Axpy(alpha=1):
            return Formula.of(lambda x, y: x + y, 2)
        case Axpy(alpha):
            return Formula.of(lambda x, y: x * float(alpha) + y, 2)
    return function
