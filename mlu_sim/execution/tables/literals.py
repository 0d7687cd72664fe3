"""A formula's literals become arguments, so one routine serves every scale."""

import functools
from dataclasses import replace

import numpy as np

from mlu_sim.formula import Formula, Ref


@functools.lru_cache(maxsize=1024)
def without_literals(formula: Formula) -> tuple[Formula, tuple[float, ...]]:
    """They follow its inputs."""
    literals = [arg for step in formula.steps for arg in step.args if not isinstance(arg, Ref)]
    arity = formula.arity
    places = iter(range(formula.arity, formula.arity + len(literals)))

    def renumbered(arg: Ref | float) -> Ref:
        if not isinstance(arg, Ref):
            return Ref(next(places))
        return arg if arg.position < arity else Ref(arg.position + len(literals))

    steps = [replace(step, args=tuple(map(renumbered, step.args))) for step in formula.steps]
    return Formula(arity + len(literals), tuple(steps)), tuple(literals)


def bits_of(literal: float) -> int:
    if isinstance(literal, int):
        return int(literal)
    with np.errstate(over="ignore"):
        return int(np.float32(literal).view(np.int32))
