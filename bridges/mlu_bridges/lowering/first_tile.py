"""Moves the load of a kernel's first tile of weights into an earlier kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mlu_sim import isa
from mlu_sim.isa.index import Index, Variable, bounds, combine
from mlu_sim.isa.notation import Name
from mlu_sim.isa.program import Let, Loop, Statement
from mlu_sim.trace import Region


class FirstTile(NamedTuple):
    """Launches are known by their turns."""

    loader: int
    holder: int
    buffer: Name


class Moved(NamedTuple):
    ahead: tuple[Statement, ...]  # the first load, in its loops
    rest: tuple[Statement, ...]  # the body, in which that load is held


def first_load(body: Sequence[Statement], region: Region, iterations: Index = 0) -> Moved | None:
    """Of the buffer in this region. `iterations` is 0 in the first turn of the outer loops."""
    for position, statement in enumerate(body):
        if isinstance(statement, Loop):
            inner = first_load(statement.body, region, iterations + Variable(statement.variable))
            if inner is None:
                continue
            once = combine("min", 1, statement.count)
            ahead: Statement = Loop(statement.variable, once, inner.ahead)
            rest: Statement = replace(statement, body=inner.rest)
        elif isinstance(statement, isa.Load) and _fills(statement, region):
            ahead = statement
            rest = replace(statement, held=1 - combine("min", 1, iterations))
        else:
            continue
        lets = (earlier for earlier in body[:position] if isinstance(earlier, Let))
        return Moved((*lets, ahead), (*body[:position], rest, *body[position + 1 :]))
    return None


def _fills(load: isa.Load, region: Region) -> bool:
    start, _ = bounds(load.out.offset, {})
    return load.out.memory == region.memory and region.start <= start < region.end
