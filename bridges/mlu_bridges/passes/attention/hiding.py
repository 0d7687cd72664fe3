"""Shows from the formula of the scores that a value of a mask leaves a key without weight."""

import math
import operator
from collections.abc import Callable, Sequence

from mlu_sim.dtypes import BOOL, is_float
from mlu_sim.formula import Formula, Ref, Step

# Beside any score that float16 can tell from it, one this low has the weight 0.
_HIDING = -60_000
_KNOWN_STEPS: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "lt", "le")},
    "copy": lambda value: value,
    "min": min,
    "max": max,
}


def hides(scores: Formula, masks: Sequence[float | None]) -> bool:
    """None stands for a mask that is not known.

    Such a one could hide a whole row, and then any finite score has its weight.
    """
    score = known_score(scores, masks)
    return score is not None and score <= (-math.inf if None in masks else _HIDING)


def known_score(scores: Formula, masks: Sequence[float | None]) -> float | None:
    """Whatever the product is. A hiding value swallows what is added to it."""
    values = [None, *masks]
    for step in scores.steps:
        args = [values[arg.position] if isinstance(arg, Ref) else arg for arg in step.args]
        values.append(_result(step, args))
    return values[-1]


def _result(step: Step, args: Sequence[float | None]) -> float | None:
    known = [arg for arg in args if arg is not None]
    first = args[0]
    if step.op == "select" and first is not None:
        return args[1] if first else args[2]
    if step.op == "select":
        return args[1] if args[1] == args[2] else None
    if step.dtype is not None:
        if first is None or is_float(step.dtype):
            return first
        return bool(first) if step.dtype == BOOL else None
    if step.op in ("and", "or", "xor"):
        return _logical(step.op, known) if all(isinstance(arg, bool) for arg in known) else None
    if len(known) == len(args) and step.op in _KNOWN_STEPS:
        return _KNOWN_STEPS[step.op](*known)
    return known[0] if step.op == "add" and known and known[0] <= _HIDING else None


def _logical(op: str, known: Sequence[float]) -> bool | None:
    if op == "xor":
        return known[0] != known[1] if len(known) == 2 else None
    decisive = op == "or"
    if decisive in known:
        return decisive
    return not decisive if len(known) == 2 else None
