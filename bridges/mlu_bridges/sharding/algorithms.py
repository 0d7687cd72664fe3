"""The ways to reduce a tensor over all cards. Each further step sends less, and waits once more."""

from collections.abc import Iterator
from typing import NamedTuple

from mlu_sim.chip import Chip
from mlu_sim.isa import Pattern
from mlu_sim.timing.interconnect import among


class Step(NamedTuple):
    pattern: Pattern
    cards: int
    spacing: int
    size: int  # of its result, in elements

    @property
    def message(self) -> int:
        """The elements for each peer."""
        return self.size // self.cards if self.pattern == "all_gather" else self.size


class Algorithm(NamedTuple):
    cycles: int
    steps: list[Step]


def fastest_all_reduce(size: int, itemsize: int, cards: int, chip: Chip) -> Algorithm:
    def cycles(step: Step) -> int:
        return among(step.cards, step.spacing, step.message * itemsize, chip).cycles(chip)

    ways = list(_among_equals(size, cards, spacing=1))
    together = chip.interconnect.cards_per_server
    if 1 < together < cards and size % together == 0:  # each card takes a part through the network
        between = _among_equals(size // together, cards // together, spacing=together)
        ways += [_in_parts(size, together, 1, steps) for steps in between]
    return min((Algorithm(sum(map(cycles, own)), own) for own in ways), key=lambda own: own.cycles)


def _among_equals(size: int, cards: int, spacing: int) -> Iterator[list[Step]]:
    yield [Step("all_reduce", cards, spacing, size)]
    if size % cards == 0:
        yield _in_parts(size, cards, spacing, [])


def _in_parts(size: int, cards: int, spacing: int, between: list[Step]) -> list[Step]:
    first = Step("reduce_scatter", cards, spacing, size // cards)
    return [first, *between, Step("all_gather", cards, spacing, size)]
