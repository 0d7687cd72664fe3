"""Formulas that can work on each card's share of a sum, before the shares are added."""

from collections.abc import Collection
from typing import NamedTuple

from mlu_sim.dtypes import FLOATS
from mlu_sim.formula import NARROWING, Formula, Operand, Ref, Step, Term, apply
from mlu_sim.isa.notation import Name

IS_FIRST_CARD = Name("is_first_card")  # what an operator calls that input


class OnShares(NamedTuple):
    formula: Formula
    asks_for_first: bool  # whether it takes one more input, which is true on the first card alone


def on_shares(formula: Formula, shares: Collection[int]) -> OnShares | None:
    """One whose results add up to what `formula` gives for the totals of the inputs `shares`.

    The results are floats. What it adds to a share, only the first card adds.
    """
    is_share = [position in shares for position in range(formula.arity)]
    adding_once = set()
    for number, step in enumerate(formula.steps):
        given = [isinstance(arg, Ref) and is_share[arg.position] for arg in step.args]
        if step.op in ("add", "sub") and sum(given) == 1:
            adding_once.add(number)
        elif any(given) and not _is_linear(step, given):
            return None
        is_share.append(any(given))

    def with_first(*terms: Term) -> Operand:
        *values, is_first = terms
        for number, step in enumerate(formula.steps):
            args = [values[arg.position] if isinstance(arg, Ref) else arg for arg in step.args]
            for place, arg in enumerate(step.args if number in adding_once else ()):
                if not (isinstance(arg, Ref) and is_share[arg.position]):
                    args[place] = apply("select", is_first, args[place], 0.0)
            values.append(is_first.tape.record(step.op, args, step.dtype))
        return values[-1]

    if not is_share[-1]:
        return None
    if adding_once:
        return OnShares(Formula.of(with_first, formula.arity + 1), asks_for_first=True)
    return OnShares(formula, asks_for_first=False)


def _is_linear(step: Step, given: list[bool]) -> bool:
    if step.op in NARROWING:
        return step.dtype in FLOATS
    if step.op == "mul":
        return not all(given)
    if step.op == "div":
        return given == [True, False]
    return step.op in ("add", "sub", "neg", "copy")
