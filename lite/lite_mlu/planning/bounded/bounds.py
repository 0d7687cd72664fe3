"""The lengths of the past that one plan serves, and the parameters that say which it is."""

from __future__ import annotations

from dataclasses import dataclass

from mlu_bridges.graph import Parameter
from mlu_sim.isa.index import Index, Variable, round_up
from mlu_sim.isa.notation import Name

PAST_LENGTH = "past_length"  # the label of an input, for masks that the chip computes
_PAST, _EXTENT = Name("past"), Name("extent")
_LEAST_GRANULE = 32
_MOST_GRANULES = 256


class Unbounded(Exception):
    """The graph does not show that one plan is exact for several lengths."""


@dataclass(frozen=True)
class Bounds:
    low: int
    high: int  # the walk has the shapes of this length
    new: int  # tokens in the step
    # The windows whose caches are rings, which hold only what the step's tokens see.
    rings: frozenset[int] = frozenset()

    @property
    def capacity(self) -> int:
        return self.high + self.new

    @property
    def is_fixed(self) -> bool:
        return self.low == self.high

    @property
    def past(self) -> Index:
        return self.high if self.is_fixed else Variable(_PAST)

    @property
    def extent(self) -> Index:
        """How many keys attention goes through: all that are filled, in whole granules."""
        return self.capacity if self.is_fixed else Variable(_EXTENT)

    def places(self, window: int | None) -> int:
        """How many tokens a cache has room for."""
        return window + self.new - 1 if window and window in self.rings else self.capacity

    def origin(self, window: int | None, past: int) -> int:
        """A token that lies at place 0. Several new ones must not wrap round a ring."""
        return past - window + 1 if window and window in self.rings and self.new > 1 else 0

    def slot(self, window: int) -> Index:
        """Where in a ring the first new token goes."""
        if self.new > 1:
            return window - 1
        return self.high % window if self.is_fixed else Variable(f"slot{window}")

    @property
    def parameters(self) -> list[Parameter]:
        slots = (Parameter(Name(f"slot{window}"), 0, window - 1) for window in sorted(self.rings))
        extent = Parameter(_EXTENT, self.low + self.new, self.capacity)
        return [Parameter(_PAST, self.low, self.high), extent, *slots]

    def arguments(self, past: int) -> dict[str, int]:
        slots = {f"slot{window}": past % window for window in self.rings}
        return {_PAST: past, _EXTENT: keys_visited(past + self.new, self.capacity), **slots}


def granule_of_keys(capacity: int) -> int:
    return max(_LEAST_GRANULE, capacity // _MOST_GRANULES)


def keys_visited(filled: int, capacity: int) -> int:
    """In whole granules, so that not every length is timed afresh."""
    return int(min(round_up(filled, granule_of_keys(capacity)), capacity))
