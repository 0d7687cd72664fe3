"""Which iterations stand for all, in a kernel that is too long to go through.

A loop keeps its first and last iterations, in which the pipeline fills and drains. In between its
state recurs, so a few iterations are kept, each weighted by the stretch that it stands for.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.isa import Instruction, Load
from mlu_sim.isa.index import CORE, Ints, bounds
from mlu_sim.isa.program import Kernel, Let, Loop, Statement, instructions_in

# An outer iteration outlasts the pipeline. An inner one is short beside it, so more are needed.
_FEWEST_OUTER = 4
_FEWEST_INNER = 16


class Sample(NamedTuple):
    """Of the iterations of one loop."""

    values: Array
    firsts: Array  # of the stretch for which each stands

    def weights(self, counts: Ints, rank: int) -> Array:
        """By sample, then as `counts`, which has `rank` axes. Each count's weights add up to it."""
        values, firsts = (own.reshape(-1, *[1] * rank) for own in self)
        following = np.append(self.values[1:], np.iinfo(np.int64).max).reshape(values.shape)
        stops = np.where(following < counts, np.roll(firsts, -1, 0), counts)
        return np.where(values < counts, stops - firsts, 0)


def sample(count: int, most: int) -> Sample | None:
    """None if all are kept. Kept iterations are even and odd in turn, as the banks need."""
    kept = most + (count - most) % 2
    if count < 2 * kept:
        return None
    edge = max(kept // 4, 1)
    middle = kept - 2 * edge
    pairs_skipped = (count - kept) // 2
    skipped = 2 * (np.arange(1, 2 * middle, 2) * pairs_skipped // (2 * middle))
    values = np.arange(kept) + np.r_[[0] * edge, skipped, [count - kept] * edge]
    firsts = values.copy()
    firsts[edge] = edge
    between = slice(edge + 1, edge + middle)
    firsts[between] = (values[edge : edge + middle - 1] + values[between]) // 2 + 1
    return Sample(values, firsts)


@dataclass
class _Nest:
    loop: Loop | None
    count: int  # at most
    instructions: int
    inner: list["_Nest"]
    kept: int

    @property
    def steps(self) -> int:
        return self.kept * (self.instructions + sum(nest.steps for nest in self.inner))

    @property
    def all(self) -> list["_Nest"]:
        return [self, *(nest for inner in self.inner for nest in inner.all)]

    @property
    def surplus(self) -> float:
        """How many times more iterations it keeps than it has to."""
        if self.loop is None or not any(map(_computes_or_stores, instructions_in(self.loop.body))):
            return 1  # it loads tiles that a later kernel holds, and each has a place of its own
        return self.kept / (_FEWEST_OUTER if self.inner else _FEWEST_INNER)


def _computes_or_stores(instruction: Instruction) -> bool:
    return not isinstance(instruction, Load)


def _nest(
    loop: Loop | None, body: Sequence[Statement], count: int, known: dict[str, tuple[int, int]]
) -> _Nest:
    nest = _Nest(loop, count, 0, [], kept=count)
    for statement in body:
        if isinstance(statement, Let):
            known = known | {statement.name: bounds(statement.value, known)}
        elif not isinstance(statement, Loop):
            nest.instructions += 1
        elif (most := bounds(statement.count, known)[1]) > 0:
            inside = known | {statement.variable: (0, most - 1)}
            nest.inner.append(_nest(statement, statement.body, most, inside))
    return nest


class Budget(NamedTuple):
    """In instructions, over all cores."""

    whole: int  # a kernel with no more is not abridged
    abridged: int


def iterations_kept(kernel: Kernel, arguments: Mapping[str, int], budget: Budget) -> dict[int, int]:
    """By the `id` of each loop that is to be cut short."""
    known = {name: (value, value) for name, value in arguments.items()}
    known |= {name: (min(own), max(own)) for name, own in kernel.table_variables.items()}
    root = _nest(None, kernel.body, 1, known | {CORE.name: (0, kernel.cores - 1)})
    holds_tiles = (
        isinstance(own, Load) and own.held is True for own in instructions_in(kernel.body)
    )
    if root.steps * kernel.cores <= budget.whole or any(holds_tiles):
        return {}
    nests = root.all
    while root.steps * kernel.cores > budget.abridged:
        longest = max(nests, key=lambda nest: nest.surplus)
        if longest.surplus <= 1:
            break
        fewest = round(longest.kept / longest.surplus)
        longest.kept = max(min(longest.kept * 3 // 4, longest.count // 2 - 1), fewest)
    return {id(nest.loop): nest.kept for nest in nests if nest.kept < nest.count}
