"""The formula that turns a softmax into the codes of an integer product."""

from dataclasses import replace
from typing import NamedTuple

from mlu_sim.dtypes import FLOAT32, INT8, UINT8, value_range
from mlu_sim.formula import Formula, Ref, Step


class Rounding(NamedTuple):
    """The codes are formula(gain * power / total), so that a row needs only one division."""

    formula: Formula
    gain: float


def rounding_in(weights: Formula) -> Rounding | None:
    """Of a formula of a power and the total, which has to start with their quotient."""
    if weights.arity != 2 or weights.steps[0] != Step("div", (Ref(0), Ref(1))):
        return None
    gain, latest = 1.0, 2
    for step in weights.steps[1:]:
        match step:
            case Step("div", (Ref(position), float(divisor))) if position == latest and divisor:
                gain /= divisor
            case Step("cast" | "saturate", (Ref(position),), dtype) if (position, dtype) == (
                latest,
                FLOAT32,
            ):
                pass
            case _:
                break
        latest += 1
    rest = weights.steps[latest - 1 :]
    used = (arg.position for step in rest for arg in step.args if isinstance(arg, Ref))
    if not rest or rest[-1].dtype is None or min(used, default=latest) < latest:
        return None

    def moved(arg: Ref | float) -> Ref | float:
        return Ref(arg.position - latest) if isinstance(arg, Ref) else arg

    steps = tuple(replace(step, args=tuple(map(moved, step.args))) for step in rest)
    return Rounding(Formula(1, steps), gain)


def without_zero_point(rounding: Rounding, zero: int) -> Rounding | None:
    """The codes less their zero point, which saves a pass. No weight is negative."""
    rounded, shifted = Step("round", (Ref(0),)), Step("add", (Ref(1), float(zero)))
    *steps, last = rounding.formula.steps
    if steps != [rounded, shifted] or last.op != "saturate" or last.dtype not in (INT8, UINT8):
        return None
    room = value_range(last.dtype)[1] - zero
    saturates_alike = room == value_range(UINT8)[1] or rounding.gain <= room
    if rounding.gain <= 0 or not saturates_alike:
        return None
    formula = Formula(1, (rounded, Step("saturate", (Ref(1),), UINT8)))
    return Rounding(formula, rounding.gain)
