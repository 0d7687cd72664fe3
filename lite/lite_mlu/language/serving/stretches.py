"""Between which compiled sizes a step is interpolated.

A step's time is no smooth curve: it bends where the array takes over from DRAM as the bound, and
jumps where a tensor outgrows the SRAM. So a stretch is halved until its middle lies on its line.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lite_mlu.language.serving.requests import MOST_TOKENS
from mlu_sim.dtypes import Array

# A few rows take much the same time as one, so those stretches start longer.
_FIRST_ENDS = [1, 4, *(1 << n for n in range(4, MOST_TOKENS.bit_length() + 1))]
# How far off the line a middle may be. One jump or bend then puts no size over twice as far off.
_STRAIGHT = 0.01


class Stretch(NamedTuple):
    low: int
    high: int
    granule: int = 1  # between two sizes that can occur

    @staticmethod
    def first_around(size: int) -> "Stretch":
        position = bisect.bisect_left(_FIRST_ENDS, size)
        return Stretch(
            _FIRST_ENDS[position - (_FIRST_ENDS[position] > size)], _FIRST_ENDS[position]
        )

    @property
    def middle(self) -> int:
        low, high, granule = self
        middle = math.isqrt(low * high) if high > 2 * low else (low + high) // 2
        return low + granule * max((middle - low) // granule, 1)

    def half_around(self, size: int) -> "Stretch":
        middle = self.middle
        low = self.low if size < middle else middle
        high = self.high if size > middle else middle
        return Stretch(low, high, self.granule)

    def on_a_line(self, size: float, cost_at: Callable[[int], Array]) -> Array:
        if self.low == self.high:
            return cost_at(self.low)
        share = (size - self.low) / (self.high - self.low)
        return np.asarray(cost_at(self.low) * (1 - share) + cost_at(self.high) * share)

    def on_a_power(self, size: float, cost_at: Callable[[int], Array]) -> Array:
        """For a cost that grows as some power of the size."""
        if self.low == self.high:
            return cost_at(self.low)
        share = math.log(size / self.low, self.high / self.low)
        return np.asarray(cost_at(self.low) ** (1 - share) * cost_at(self.high) ** share)


def straight_stretch(
    size: int, costs: Callable[[Stretch, int], Sequence[Array]], within: Stretch | None = None
) -> Stretch:
    """`costs` are those of some steps of a size, as they are interpolated within a stretch."""

    def seconds(stretch: Stretch, size: int) -> Array:
        return np.array([cost[:-1].sum() for cost in costs(stretch, size)])

    stretch = within or Stretch.first_around(size)
    while stretch.low < size < stretch.high:
        middle = stretch.middle
        errors = seconds(stretch, middle) / seconds(Stretch(middle, middle), middle) - 1
        stretch = stretch.half_around(size)
        if abs(errors).max() <= _STRAIGHT:
            break
    return stretch
